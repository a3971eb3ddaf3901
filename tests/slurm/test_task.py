"""The parts of a job that need no Slurm: its variables, the rendezvous, and the task."""

import asyncio
import errno
import os
import re
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cli.support import as_json, run, trtctl
from tests.repositories import engine_repository
from trtd._aio import Tasks
from trtd._api import check
from trtd._causes import Cause
from trtd._core.config import DRAIN_MARGIN, TEARDOWN_TIMEOUT
from trtd._core.view import View
from trtd._daemon.client import ControlClient
from trtd._findings import Finding, TrtdError
from trtd._host import pidfd
from trtd._runtime import keeper
from trtd._slurm import policy, queue, rendezvous, task
from trtd._slurm.allocation import Allocation
from trtd._slurm.folder import ABLE, DONE, STOPPING, JobFolder
from trtd._slurm.member_process import MemberExit, MemberProcess
from trtd._spec.schema import Timeouts

SCRIPT = Path(__file__).parents[2] / "slurm/serve.sbatch"
STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "gpu[09-10],big1",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURMD_NODENAME": "gpu10",
}


@pytest.fixture
def agree(tmp_path, monkeypatch):
    """As node a, which has a model and its programs."""
    # It tries each port of a block by binding it, so it keeps below those of tests/free_ports.py.
    monkeypatch.setattr(rendezvous, "PORT_BASES", rendezvous.PORT_BASES[:20])
    engine_repository(tmp_path, tp=1)
    server = tmp_path / "tritonserver"
    server.touch(0o755)

    triton = f'model_repository = "repository"\ntritonserver = "{server}"'

    def agree(job, keys="", *, model=triton, nodes=("a",), has_gpus=True, votes=()):
        spec = tmp_path / f"m{job}.toml"
        spec.write_text(f"{model}\n{keys}")
        folder = JobFolder(tmp_path / str(job) / "0-attempt")
        folder.make()
        for subject, node, yes in votes:
            folder.mark(subject, node, yes=yes)
        allocation = Allocation(job=job, attempt="", nodes=nodes, node="a", has_gpus=has_gpus)
        return rendezvous.agree(allocation, folder, spec)

    return agree


def refusal(function, *arguments, **options):
    with pytest.raises(TrtdError) as raised:
        function(*arguments, **options)
    (finding,) = raised.value.findings
    return finding


def stand_in(folder, program, line):
    (folder / program).write_text(f"#!/bin/sh\n{line}\n")
    (folder / program).chmod(0o755)


def test_the_nodes_keep_slurms_order_and_each_attempt_has_its_own_name():
    first = Allocation.of(STEP)
    assert (first.job, first.nodes, first.node) == (7, ("gpu09", "gpu10", "big1"), "gpu10")
    assert Allocation.of(STEP | {"SLURMD_NODENAME": "big1"}).attempt == first.attempt
    for change in ({"SLURM_RESTART_COUNT": "1"}, {"SLURM_STEP_ID": "1"}):
        assert Allocation.of(STEP | change).attempt != first.attempt


@pytest.mark.parametrize(("visible", "has"), [("0,1", True), ("", False), ("NoDevFiles", False)])
def test_gpus_are_those_that_slurm_names(visible, has):
    assert Allocation.of(STEP | {"CUDA_VISIBLE_DEVICES": visible}).has_gpus is has


@pytest.mark.parametrize(
    "change", [{"SLURM_STEP_NUM_TASKS": "6"}, {"SLURM_STEP_NODELIST": "a["}, {"SLURM_JOB_ID": "x"}]
)
def test_a_step_of_another_shape_is_refused(change):
    assert refusal(Allocation.of, STEP | change).cause == "job-step-wrong"


def test_the_task_says_how_to_start_it(tmp_path):
    done = run(tmp_path, "trtd", "job", "m.toml")
    assert (done.returncode, "serve.sbatch" in done.stderr) == (1, True)


@pytest.mark.parametrize("arguments", [[], ["a.toml", "--nodes=2"]])
def test_the_script_says_what_to_pass(arguments):
    env = {"PATH": os.defpath}
    done = subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, check=False)
    assert (done.returncode, b"TRTD_SPEC" in done.stderr) == (2, True)


def test_the_script_keeps_slurm_from_binding_a_nodes_ranks_to_one_cpu(tmp_path):
    stand_in(tmp_path, "srun", 'printf "%s\\n" "$@"')
    env = {"PATH": str(tmp_path), "SLURM_JOB_NUM_NODES": "2"}
    words = subprocess.check_output([SCRIPT, "my $spec.toml"], env=env, text=True).splitlines()
    assert "--cpu-bind=none" in words
    assert words[-4:] == ["trtd", "job", "--", "my $spec.toml"]


def test_the_script_keeps_one_ranks_lack_of_memory_from_ending_every_task(tmp_path):
    stand_in(tmp_path, "srun", 'echo "$SLURM_OOM_KILL_STEP"')
    env = {"PATH": str(tmp_path), "SLURM_OOM_KILL_STEP": "1"}
    assert subprocess.check_output([SCRIPT, "m.toml"], env=env) == b"0\n"


def test_the_scripts_warning_of_the_time_limit_leaves_time_for_the_longest_usual_stop():
    usual, seconds = Timeouts(), int(re.search(r"--signal=28@(\d+)", SCRIPT.read_text())[1])
    assert seconds > usual.drain_delay + usual.stop + DRAIN_MARGIN + TEARDOWN_TIMEOUT


@pytest.mark.parametrize(
    ("state", "why", "said"),
    [
        ("PENDING", "Priority", "queue: Priority."),
        ("PENDING", "None", "Slurm's queue."),
        ("RUNNING", "None", "not started trtd yet"),
    ],
)
def test_an_acceptance_run_says_that_its_job_has_not_started(
    tmp_path, monkeypatch, state, why, said
):
    stand_in(
        tmp_path, "squeue", f"echo '7|{state}|{os.geteuid()}|me|1|n/a|{why}|N/A|N/A|N/A|trtd|/s|'"
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    done = trtctl(tmp_path, "accept", "--job=7")
    assert (done.returncode, said in done.stderr, "trtctl wait" in done.stderr) == (1, True, True)


def test_jobs_that_start_together_and_prefer_the_same_ports_get_different_ones(agree, monkeypatch):
    monkeypatch.setattr(rendezvous, "PORT_BASES", rendezvous.PORT_BASES[:10])
    with ThreadPoolExecutor(8) as pool:
        agreements = list(pool.map(agree, range(1, 9)))
    assert len({each.spec.ports.http for each in agreements}) == 8
    assert len({each.key for each in agreements}) == 8


def test_a_block_is_taken_only_if_it_is_free_on_every_node(agree):
    only = rendezvous.PORT_BASES[17]
    votes = [(ABLE, "b", True), *((base, "b", base == only) for base in rendezvous.PORT_BASES)]
    agreement = agree(1, nodes=("a", "b"), votes=votes)
    assert agreement.spec.ports.http == only
    agreement.port_lock.close()
    with socket.create_server(("127.0.0.1", only + 41)):
        assert refusal(agree, 2, nodes=("a", "b"), votes=votes).cause == "port-in-use"


def test_the_specs_own_ports_are_kept(agree):
    ports = agree(1, "http_port = 8080").spec.ports
    assert (ports.http, ports.grpc - 1 in rendezvous.PORT_BASES) == (8080, True)
    assert agree(2, "port_base = 9000").spec.ports.mesh == 9003


def test_a_folder_that_the_nodes_do_not_share_is_named(agree):
    finding = refusal(agree, 1, "wait_timeout = 3", nodes=("a", "b"))
    assert (finding.cause, "TRTD_JOBS_DIR" in finding.remedy) == ("job-folder-not-shared", True)


def test_a_node_that_cannot_serve_refuses_the_job_only_if_none_can(agree):
    assert refusal(agree, 1, has_gpus=False).cause == "not-enough-gpus"
    assert agree(2, "gpus = [0]", has_gpus=False).spec.job == 2
    votes = [(subject, "b", True) for subject in (ABLE, *rendezvous.PORT_BASES)]
    assert list(agree(3, nodes=("a", "b"), has_gpus=False, votes=votes).spec.hosts) == ["a", "b"]


@pytest.mark.parametrize(
    ("server", "programs"), [("vllm", ["vllm"]), ("trtllm-serve", ["trtllm-serve", "mpirun"])]
)
def test_a_job_of_another_server_needs_only_its_own_programs(agree, tmp_path, server, programs):
    """A model on the hub is no obstacle either, since the daemons download it."""
    (folder := tmp_path / "bin").mkdir()
    model = f'server = "{server}"\nmodel = "org/llama"'
    keys = f'[env]\nPATH = "{folder}"\nHF_HOME = "{tmp_path}"'
    for job, program in enumerate(reversed(programs), start=1):
        with pytest.raises(TrtdError, match=f"named {program} on PATH"):
            agree(job, keys, model=model)
        stand_in(folder, program, "echo 'mpirun (Open MPI) 4.1.4'")
    assert agree(3, keys, model=model).spec.server == server


class Node:
    """A node's idle timer on a real folder."""

    def __init__(self, path, name, timeout):
        self._folder, self._timer = JobFolder(path), policy.IdleTimer(name, timeout)

    def lasts(self, view, elapsed):
        self._timer = task.advance_idle_timer(self._folder, self._timer, view, elapsed)
        return not self._timer.has_expired


def test_a_node_that_is_cut_off_waits_for_as_long_as_a_head_has_ranks(tmp_path):
    head, cut_off = (Node(tmp_path, name, timeout=20) for name in "ab")
    serving, waiting = (View(state=each, summary="", head="a") for each in ("serving", "waiting"))
    for _ in range(50):
        assert head.lasts(serving, 1)
        assert cut_off.lasts(None, 1)
    assert [head.lasts(waiting, 1) for _ in range(21)] == [True] * 20 + [False]
    assert not all(cut_off.lasts(None, 1) for _ in range(20))
    assert [path.name for path in tmp_path.iterdir()] == ["pulse.json"]


def test_a_wait_starts_anew_after_a_launch_and_a_suspension_does_not_count(tmp_path):
    node = Node(tmp_path, "b", timeout=10)
    for _ in range(3):
        assert all(node.lasts(None, seconds) for seconds in (3, 3600, 3))
        assert node.lasts(View(state="loading", summary="", head="a"), 1)
    assert list(tmp_path.iterdir()) == []  # only a head writes a heartbeat


@pytest.mark.parametrize(
    ("state", "batch_node", "cancelled"),
    [("RUNNING", "a", [7]), ("RUNNING", "b", []), ("COMPLETING", "a", [])],
)
def test_the_last_task_cancels_a_job_whose_batch_node_has_died(
    tmp_path, monkeypatch, state, batch_node, cancelled
):
    folder, calls = JobFolder(tmp_path / "7" / "0"), []
    folder.make()
    for subject, node in ((ABLE, "a"), (ABLE, "b"), (STOPPING, "b"), (DONE, "b")):
        folder.mark(subject, node)
    monkeypatch.setattr(policy, "ORPHAN_GRACE_SECONDS", 0)
    monkeypatch.setattr(queue, "look_up", lambda *_: queue.QueueEntry(state, 0, "", batch_node, ""))
    monkeypatch.setattr(queue, "cancel", calls.append)
    allocation = Allocation(job=7, attempt="0", nodes=("a", "b"), node="b", has_gpus=True)
    task.cancel_if_orphaned(folder, allocation)
    assert calls == cancelled


def test_a_full_disk_is_the_end_of_one_member_and_not_of_the_job(agree, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    allocation = Allocation(job=1, attempt="", nodes=("a",), node="a", has_gpus=True)
    member = MemberProcess(agree(1).spec, allocation, print, Tasks(print))
    monkeypatch.setattr(tempfile, "mkdtemp", full)
    ended = asyncio.run(member.run(asyncio.Event()))
    assert (ended.record, "No space left" in ended.how) == (None, True)


def test_a_node_without_pidfds_is_refused_in_plain_words(agree, monkeypatch):
    monkeypatch.setattr(pidfd, "_OPEN", 99_999)  # a call that no kernel has
    finding = refusal(agree, 1)
    assert (finding.cause, "not implemented" in finding.message) == ("pidfd-unavailable", True)


@pytest.mark.parametrize(
    ("owner", "method"),
    [(task._Task, "_look_in_folder"), (task, "advance_idle_timer")],
    ids=["end", "wait"],
)
def test_a_side_task_that_fails_starts_again_and_the_member_lives_on(
    agree, tmp_path, monkeypatch, owner, method
):
    agreement, failures, stops = agree(1), [], []

    def fail(*_):
        failures.append(method)
        raise RuntimeError("A bug.")

    async def live(_, stop):
        while len(failures) < 3 and not stop.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        stops.append(stop.is_set())
        signal.raise_signal(signal.SIGWINCH)
        await stop.wait()
        return MemberExit("exited with status 0")

    monkeypatch.setenv("TRTD_JOBS_DIR", str(tmp_path / "jobs"))
    monkeypatch.setattr(keeper, "adopt_orphans", lambda: None)
    monkeypatch.setattr(rendezvous, "agree", lambda *_: agreement)
    monkeypatch.setattr(MemberProcess, "run", live)
    monkeypatch.setattr(owner, method, fail)
    allocation = Allocation(job=1, attempt="0", nodes=("a",), node="a", has_gpus=True)
    assert (asyncio.run(task.run(tmp_path / "m1.toml", allocation)), stops) == (0, [False])


def test_a_watch_or_a_clean_up_that_fails_is_reported_and_the_daemon_still_stops(
    agree, monkeypatch
):
    allocation = Allocation(job=1, attempt="", nodes=("a",), node="a", has_gpus=True)
    start, reported = asyncio.create_subprocess_exec, []

    def fail(*_):
        raise RuntimeError("A bug.")

    async def live():
        stop = asyncio.Event()

        def report(error):
            reported.append(error)
            if len(reported) == 2:
                stop.set()

        return await MemberProcess(agree(1).spec, allocation, fail, Tasks(report)).run(stop)

    monkeypatch.setattr(asyncio, "create_subprocess_exec", lambda *_, **__: start("sleep", "90"))
    monkeypatch.setattr(ControlClient, "status", lambda _: None)
    monkeypatch.setattr(MemberProcess, "_clean_up", fail)
    assert (asyncio.run(live()).how, len(reported) > 2) == ("was killed by signal 15", True)


def test_a_spec_without_hosts_has_a_plan_and_passes_the_check_and_is_no_member(tmp_path):
    engine_repository(tmp_path, tp=8, pp=2)
    (tmp_path / "m.toml").write_text('model_repository = "repository"\nhead = "gpu07"')
    code, plan = as_json(tmp_path, "plan", "m.toml", "--assume-gpus=6")
    assert (code, plan["sbatch"], plan["spares"]) == (0, ["--nodes=4", "--gpus-per-node=4"], [])
    shown = trtctl(tmp_path, "plan", "m.toml", "--assume-gpus=8").stdout
    assert "sbatch --nodes=2 --gpus-per-node=8\n" in shown
    for flags in ([], ["--offline"]):
        code, checked = as_json(tmp_path, "check", "m.toml", *flags)
        assert (code, checked["hosts"]) == (0, {"checked": [], "unseen": []})


def test_the_allocation_reaches_the_gpus_that_the_spec_picks(tmp_path):
    engine_repository(tmp_path, tp=8)
    (tmp_path / "m.toml").write_text('model_repository = "repository"\ngpus = [2, 3, 4, 5]')
    _, plan = as_json(tmp_path, "plan", "m.toml", "--assume-gpus=8")
    assert plan["sbatch"] == ["--nodes=2", "--gpus-per-node=6"]


def test_a_units_spec_without_hosts_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr("trtd._spec.locate.SPEC_FOLDER", tmp_path)
    engine_repository(tmp_path, tp=8)
    (tmp_path / "m.toml").write_text('model_repository = "repository"')
    (finding,) = check.check("m", offline=True, deep=False, host=None).findings
    assert (finding.cause, finding.severity) == ("spec-invalid", "error")


def test_a_plain_run_in_an_allocation_takes_nothing_from_slurm(tmp_path, monkeypatch):
    for name, value in STEP.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "m.toml").write_text('model_repository = "repository"')
    done = run(tmp_path, "trtd", "run", "m.toml")
    assert (done.returncode, "no `hosts`" in done.stderr) == (78, True)


@pytest.mark.parametrize(
    "words",
    [
        *(["status", "m", "--job=1"], ["incidents", "show", "m", "--job", "1"]),
        *(["wait", "--job=0"], ["wait", "--job=a/b"], ["stop"], ["plan"], ["check"]),
    ],
)
def test_wrong_calls(tmp_path, words):
    assert trtctl(tmp_path, *words).returncode == 2


def test_a_member_that_stays_silent_is_killed(agree, monkeypatch):
    allocation = Allocation(job=1, attempt="", nodes=("a",), node="a", has_gpus=True)
    start = asyncio.create_subprocess_exec

    def silent(_):
        raise TrtdError(Finding(cause=Cause.DAEMON_SILENT, message="", remedy=""))

    monkeypatch.setattr(asyncio, "create_subprocess_exec", lambda *_, **__: start("sleep", "90"))
    monkeypatch.setattr(ControlClient, "status", silent)
    monkeypatch.setattr(policy, "is_frozen", lambda silence, _: silence > 0)
    monkeypatch.setattr(MemberProcess, "_clean_up", lambda _: None)
    member = MemberProcess(agree(1).spec, allocation, print, Tasks(pytest.fail))
    assert asyncio.run(member.run(asyncio.Event())).how == "was frozen, and has been killed"
