"""A process dies: the verdict names it and none of its echoes, and a new generation serves."""

import contextlib
import os
import signal
from functools import partial

import pytest

from tests.cluster import faults
from tests.cluster.daemon_clock import DaemonClock
from tests.cluster.loopback import causes
from tests.hosts import mpi5, needs, waiting
from trtd._demo import setup
from trtd._demo.namespaces import Namespaces
from trtd._findings import ConditionError

pytestmark = pytest.mark.cluster

HEAD, WORKER = "127.0.0.2", "127.0.0.3"
ROUNDS = int(os.environ.get("TRTD_TEST_ROUNDS", "1"))  # raise it to hunt for a rare wrong verdict
tokenizer = partial(faults.stub, model="preprocessing")

# How to find the victim, on the host of which rank, and the cause and rank that must be named.
RANKS = [
    (faults.server, 1, "rank-killed", 1),
    (faults.server, 0, "rank-killed", 0),
    (faults.stub, 1, "python-stub-dead", 1),
    (faults.stub, 0, "python-stub-dead", 0),
    (tokenizer, 0, "python-stub-dead", 0),
]
MPI = [
    (faults.mpi_daemon, 1, "mpi-daemon-dead", None),
    (faults.mpirun, 0, "mpirun-exited", None),
    (faults.wrapper, 1, "rank-aborted", 1),
    (faults.wrapper, 0, "rank-aborted", 0),
]
KEEPER = (faults.keeper, 1, "keeper-dead", None)  # test_daemon_restarts.py kills the head's


@pytest.fixture(scope="module")
def answer(tiny):
    """What a model that was never harmed says."""
    return faults.expected_answer(tiny)


def kill_each(deployment, victims):
    status = deployment.serving()
    answer = deployment.ask(status)
    for find, place, cause, rank in victims * ROUNDS:
        find(status, place).kill()
        status, incident = faults.recovery(deployment, status, answer)
        assert faults.verdict(incident) == (cause, deployment.hosts[place], rank), incident[
            "message"
        ]
        assert find is not tokenizer or "preprocessing" in incident["message"]
    assert len(deployment.incidents()) == len(victims) * ROUNDS


@pytest.mark.parametrize("victims", [RANKS, [*MPI, KEEPER]], ids=["ranks", "mpi"])
def test_a_killed_process_is_named_and_replaced(deploy, victims):
    # The third rank is a bystander, whose echoes race with the victim's own report.
    kill_each(deploy(ranks=3, max_backoff=0).start(), victims)


def test_a_crash_in_the_middle_of_a_request_is_named_and_not_the_ranks_that_trip_over_it(deploy):
    deployment = deploy(ranks=3, max_backoff=0).start()
    status = deployment.serving()
    answer = deployment.ask(status)
    for rank in (2, 0) * ROUNDS:
        with faults.connect(status) as client:
            faults.send(client, 8000, stream=True)
            assert b"text_output" in client.getresponse().readline()
            faults.stub(status, rank).send_signal(signal.SIGSEGV)
            status, incident = faults.recovery(deployment, status, answer)
        assert faults.verdict(incident) == ("python-stub-dead", deployment.hosts[rank], rank)


def test_a_killed_process_is_named_and_replaced_under_open_mpi_5(deploy):
    mpirun = str(mpi5.prefix() / "bin/mpirun")
    deployment = deploy(
        ranks=2,
        max_backoff=0,
        mpirun=mpirun,
        interface=Namespaces.interface,
        env=setup.mpi_library(mpirun),
    )
    with contextlib.ExitStack() as stack:
        try:
            namespaces = stack.enter_context(Namespaces([(HEAD, deployment.port_base)]))
        except ConditionError as error:
            needs.skip_outside_ci(str(error))
        status = deployment.start(wrap=namespaces.wrap).serving()
        assert faults.mpi_daemon(status, 1).name() == "prted"
        kill_each(deployment, [RANKS[0], RANKS[3], *MPI[:3]])


@pytest.mark.parametrize(
    ("model", "rank"), [(faults.LLM, 1), (faults.LLM, 0), ("preprocessing", 0)]
)
def test_a_rank_that_fails_to_load_is_named_with_its_own_error(deploy, answer, model, rank):
    deployment = deploy(ranks=2)
    broken = faults.Switch(deployment, "broken")
    fail_once = f"os.unlink({str(broken.path)!r}); raise MemoryError('no room for the weights')"
    faults.before_loading(deployment, f"if RANK == {rank} and {broken.is_on}: {fail_once}", model)
    broken.on()
    status = deployment.start().serving()

    (incident,) = deployment.incidents()
    assert faults.verdict(incident) == ("model-load-failed", deployment.hosts[rank], rank), (
        incident["message"]
    )
    assert "MemoryError: no room for the weights" in incident["message"]
    assert (status["generation"], deployment.leftovers(1)) == (2, [])
    assert deployment.ask(status) == answer


def test_a_load_that_is_killed_or_never_ends_is_tried_again(deploy, answer):
    deployment = deploy(ranks=2, load_timeout=20, host_timeout=600, max_backoff=0)
    clock = DaemonClock(deployment)
    stuck = faults.Switch(deployment, "stuck")
    stick = "from . import ranks; print('stuck', flush=True); time.sleep(3600)"
    faults.before_loading(deployment, f"if RANK and {stuck.is_on}: {stick}")
    stuck.on()
    deployment.start()

    def stuck_in(generation):
        status = deployment.until(
            lambda status: status["generation"] == generation and len(pids(status)) == 2, "ranks"
        )
        log = deployment.state_folder(WORKER) / f"logs/g{generation}/rank1.log"
        waiting.until(lambda: "stuck" in log.read_text(), "rank 1 to reach its weights")
        return status

    faults.stub(stuck_in(1), 1).kill()
    faults.server(stuck_in(2), 1).kill()
    stuck_in(3)
    stuck.off()
    with clock.hurried(10):
        waiting.until(lambda: "generation 3, which has failed" in deployment.log(HEAD), "the end")
    status = deployment.serving()

    assert list(map(faults.verdict, deployment.incidents())) == [
        ("python-stub-dead", WORKER, 1),
        ("rank-killed", WORKER, 1),
        ("load-timeout", None, None),
    ]
    assert "SIGKILL" in deployment.incidents()[0]["message"]
    assert "the Python process of tensorrt_llm" in deployment.trtctl(
        "logs", deployment.spec, "--state", "--rank", 1
    )
    assert status["generation"] == 4
    assert [deployment.leftovers(number) for number in (1, 2, 3)] == [[], [], []]
    assert deployment.ask(status) == answer


def pids(status):
    return [rank["pid"] for rank in status["ranks"] if rank["pid"]]


def test_a_model_that_crashes_at_each_start_backs_off_until_it_is_retried(deploy, answer):
    deployment = deploy(ranks=1, restart_budget=3, max_backoff=3600)
    broken, first = faults.Switch(deployment, "broken"), faults.Switch(deployment, "first")
    # As a segmentation fault in the server does, this leaves it no time for an orderly stop.
    crash = "os.kill(os.getppid(), 6); time.sleep(60)"
    faults.before_loading(deployment, f"if {broken.is_on}: print('error: later', flush=1); {crash}")
    faults.before_loading(
        deployment,
        f"if {first.is_on}: os.unlink({str(first.path)!r}); print('error: the root', flush=1)",
    )
    broken.on()
    first.on()
    status = deployment.start().until(
        lambda status: status["state"] == "backoff" and status["failures"] == 4, "the longest wait"
    )
    assert "3600 s" in status["summary"]
    assert "error: the root" in status["summary"]
    assert deployment.leftovers() == []
    incidents = deployment.incidents()
    assert list(map(faults.verdict, incidents)) == [("model-load-failed", HEAD, 0)] * 4
    assert "error: later" in incidents[-1]["message"]
    # A short back-off can be over before the next survey is, and then no status or log tells of it.
    for incident, seconds in zip(incidents[1:3], (0.5, 1), strict=True):
        assert round(incident["phases"]["replan"], 2) >= seconds

    deployment.trtctl("retry", deployment.spec)
    status = deployment.until(
        lambda status: status["state"] == "backoff" and status["failures"] == 5, "one more try"
    )
    assert "error: the root" in status["summary"]
    broken.off()
    deployment.trtctl("retry", deployment.spec)
    status = deployment.serving()
    assert (status["generation"], deployment.ask(status)) == (6, answer)
    assert "model-load-failed" not in causes(status)


def test_a_probe_that_keeps_failing_ends_the_generation(deploy):
    deployment = deploy(ranks=2)
    broken = faults.Switch(deployment, "broken")
    code = f"""
def execute(self, requests, inner=TritonPythonModel.execute):
    if {broken.is_on}:
        os.unlink({str(broken.path)!r})
        self.broken = True
    if hasattr(self, "broken"):
        raise KeyError("the vocabulary is damaged")
    return inner(self, requests)
TritonPythonModel.execute = execute
"""
    faults.plant(deployment, code, "postprocessing")
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    answer = deployment.ask(status)
    broken.on()
    with clock.hurried():
        waiting.until(lambda: "which has failed" in deployment.log(HEAD), "the verdict")
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("probe-failed", HEAD, 0)
    assert "the vocabulary is damaged" in incident["message"]


def test_a_killed_supervisor_takes_its_ranks_along_and_rejoins_with_its_memory(deploy):
    deployment = deploy(ranks=2, max_backoff=0).start()
    status = deployment.serving()
    answer = deployment.ask(status)
    for failures, host in enumerate((WORKER, HEAD), start=1):
        rank = deployment.hosts.index(host)
        own = [faults.keeper(status, rank), *faults.keeper(status, rank).children(recursive=True)]
        if host == HEAD:  # then its keeper is one that the supervisor has inherited
            faults.replace_daemons(deployment, [host])
        deployment.daemons[host].kill()
        deployment.daemons[host].wait()
        waiting.until(lambda own=own: not set(own) & set(deployment.processes()), "its ranks' end")
        deployment.start(host)
        status, incident = faults.recovery(deployment, status, answer)
        assert faults.verdict(incident) == ("host-lost", host, None), incident
        assert status["failures"] == failures

    for host in deployment.hosts:
        deployment.signal_member(host, signal.SIGSTOP)  # so that none sees another die
    for daemon in deployment.daemons.values():
        daemon.kill()
        daemon.wait()
    waiting.until(lambda: not deployment.leftovers(), "all ranks to end")
    status, incident = faults.recovery(deployment.start(), status, answer)
    assert (incident["cause"], status["generation"], status["failures"]) == ("host-lost", 4, 3)


def test_ranks_end_even_if_the_keeper_is_killed_together_with_the_supervisor(deploy, answer):
    deployment = deploy(ranks=1).start()
    status = deployment.serving()
    keeper = faults.keeper(status, 0)
    keeper.suspend()
    deployment.daemons[HEAD].kill()
    keeper.kill()
    deployment.daemons[HEAD].wait()
    waiting.until(lambda: not deployment.processes(), "the ranks to end")
    _, incident = faults.recovery(deployment.start(), status, answer)
    assert faults.verdict(incident) == ("host-lost", HEAD, None)
