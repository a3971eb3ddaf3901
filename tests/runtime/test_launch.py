"""A launch with its real keeper and wrapper, and scripts in the places of mpirun and the server.

Whatever fails in it, the core gets the event that it waits for.
"""

import dataclasses
import functools
import itertools
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests import pythons
from tests.cluster.slow_model import slow_death
from tests.host.support import is_held_by_pidfd, until
from tests.hosts import needs
from tests.hosts.waiting import TIMEOUT
from tests.runtime.rig import IDLE, SECRET, released
from trtd._core import actions, events
from trtd._core.incidents import Weight
from trtd._launchers.mpirun import launch_agent
from trtd._launchers.mpirun.command import HWLOC_DEFAULTS
from trtd._launchers.mpirun.launcher import MpirunJob
from trtd._runtime import faults, logs, rank_wrapper, stack_dump
from trtd._runtime.keeper_client import KeeperClient
from trtd._runtime.launch_context import LaunchContext
from trtd._runtime.log_follower import LogFollower
from trtd._runtime.rank_monitor import RankMonitor
from trtd._servers.triton import drain
from trtd._servers.triton.health.watcher import TritonWatcher
from trtd._servers.triton.server import TritonServer

KILL = "import os; os.kill(os.getpid(), 9)"


def break_it(monkeypatch, owner, name, *, times=None):
    """Make a function raise, always or only so many times."""
    inner, calls = getattr(owner, name), itertools.count()

    def broken(*arguments, **options):
        if times is None or next(calls) < times:
            raise RuntimeError("injected")
        return inner(*arguments, **options)

    monkeypatch.setattr(owner, name, broken)


def was_reported(rig):
    return {str(each) for each in rig.crashes} == {"injected"}


@pytest.fixture
def patient_flush(monkeypatch):
    """A wrapper that is slow to copy the last lines must not pass for a frozen one."""
    monkeypatch.setattr("trtd._runtime.launcher_monitor._FLUSH_DEADLINE", TIMEOUT)


@pytest.mark.usefixtures("patient_flush")
@pytest.mark.parametrize(
    "code",
    ['print("last words")', 'import ctypes; ctypes.CDLL(None).printf(b"last words\\n")'],
    ids=["Python", "C"],
)
@released
async def test_a_killed_rank_keeps_its_last_line(rig, code):
    # With -I, Python ignores PYTHONUNBUFFERED, as Triton's stub does.
    await rig.start(f"exec {sys.executable} -I -c '{code}; {KILL}'")
    fault = await rig.event(events.Faulted)
    assert (fault.finding.cause, fault.lines) == ("rank-killed", ("last words",))


@pytest.mark.usefixtures("patient_flush")
@released
async def test_an_unfinished_line_is_kept_too(rig):
    await rig.start(
        "printf first; until [ -e on ]; do sleep 0.02; done; printf ' last'; kill -9 $$"
    )
    await until(lambda: rig.log.read_text() == "first")
    (rig.folder / "on").touch()
    assert (await rig.event(events.Faulted)).lines == ("first last",)


@pytest.mark.usefixtures("patient_flush")
@released
async def test_a_flood_of_output_reaches_the_log_unchanged(rig):
    await rig.start(r"seq 500000; printf 'a\tb\r\003\023\n'; kill -9 $$")
    await rig.event(events.Faulted)
    numbers = "".join(f"{number}\n" for number in range(1, 500_001))
    assert rig.log.read_bytes() == numbers.encode() + b"a\tb\r\x03\x13\n"


@released
async def test_a_death_is_told_though_the_wrapper_is_frozen(rig):
    pid = await rig.start()
    psutil.Process(pid).parent().suspend()
    os.kill(pid, signal.SIGKILL)
    assert (await rig.event(events.Faulted)).finding.cause == "rank-killed"


@released
async def test_a_fatal_line_is_a_fault_that_shows_no_secret(rig):
    await rig.start()
    rig.launch.perform(actions.Loaded())
    rig.log_fatal(f"the hub refused {SECRET} and key-in-the-spec")
    fault = await rig.event(events.Faulted)
    assert (fault.finding.cause, fault.rank, fault.weight) == ("executor-crashed", 0, Weight.CRASH)
    assert "the hub refused" in fault.finding.message
    assert (SECRET in repr(fault), "key-in-the-spec" in repr(fault)) == (False, False)


@released
async def test_a_rank_that_kills_itself_after_a_fatal_line_has_ended_of_that(rig):
    pid = await rig.start()
    rig.launch.perform(actions.Loaded())
    rig.log_fatal("no more")
    os.kill(pid, signal.SIGKILL)
    await until(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    await rig.release()
    causes = {
        each.finding.cause for each in rig.seen(events.Faulted) if each.weight > Weight.SECONDARY
    }
    assert causes == {"executor-crashed"}


@pytest.mark.parametrize(
    "part",
    [
        (LaunchContext, "prepare_launcher"),
        (KeeperClient, "start"),
        (LaunchContext, "write_files"),
        (LaunchContext, "make_logs"),
        (LaunchContext, "commands"),
        (KeeperClient, "open"),
    ],
    ids=lambda part: part[1],
)
@released
async def test_any_failure_to_prepare_is_answered(rig, monkeypatch, part):
    break_it(monkeypatch, *part)
    rig.prepare()
    (finding,) = (await rig.event(events.NotPrepared)).findings
    assert (finding.cause, "RuntimeError: injected" in finding.message) == ("launch-failed", True)
    assert was_reported(rig)
    assert not rig.seen(events.Prepared)


@pytest.mark.parametrize(
    ("part", "cause"),
    [((MpirunJob, "head_command"), "launch-failed"), ((RankMonitor, "take"), "launch-failed")],
    ids=["command", "rank"],
)
@released
async def test_a_failure_to_start_is_a_fault(rig, monkeypatch, part, cause):
    break_it(monkeypatch, *part)
    rig.script("server", f"#!/bin/sh\n{IDLE}\n")
    rig.prepare()
    await rig.event(events.Prepared)
    rig.launch.perform(actions.StartLauncher())
    assert (await rig.event(events.Faulted)).finding.cause == cause
    assert was_reported(rig)


@released
async def test_the_logs_are_still_followed_and_capped_after_failures(rig, monkeypatch):
    break_it(monkeypatch, LogFollower, "look", times=2)
    break_it(monkeypatch, logs, "cap", times=2)
    await rig.start()
    rig.launch.perform(actions.Loaded())
    os.truncate(rig.log, logs.MAX_BYTES + 1)
    await until(lambda: rig.log.stat().st_size == 0)
    assert not rig.seen(events.Faulted)
    with rig.log.open("a") as log:
        log.write("\n")
    rig.log_fatal("no more")
    assert (await rig.event(events.Faulted)).finding.cause == "executor-crashed"
    assert [str(each) for each in rig.crashes] == ["injected"] * 4


@released
async def test_a_node_is_found_after_a_failed_scan_and_its_forks_are_no_nodes(rig, monkeypatch):
    break_it(monkeypatch, TritonServer, "find_vital_processes", times=1)
    (package := rig.folder / "tensorrt_llm/llmapi").mkdir(parents=True)
    (package / "mgmn_worker_node.py").write_text("import os, time\nos.fork()\ntime.sleep(300)\n")
    pid = await rig.start(f"{sys.executable} -m tensorrt_llm.llmapi.mgmn_worker_node &\n{IDLE}")
    family = functools.partial(psutil.Process(pid).children, recursive=True)
    await until(lambda: len(family()) == 2)
    node, _ = family()
    await until(lambda: rig.crashes)
    assert [each.pid for each in TritonServer().find_vital_processes({}, {0: pid})] == [node.pid]
    await until(lambda: is_held_by_pidfd(node.pid))
    node.kill()
    fault = await rig.event(events.Faulted)
    assert (fault.finding.cause, fault.weight) == ("python-stub-dead", Weight.KILLED)


@released
async def test_the_probe_is_started_again_after_a_failure(rig, monkeypatch):
    break_it(monkeypatch, TritonWatcher, "watch")
    await rig.start()
    rig.launch.perform(actions.SetProbing(on=True))
    await until(lambda: len(rig.crashes) > 1)
    assert was_reported(rig)
    assert not rig.seen(events.Faulted)


@pytest.mark.parametrize(
    "part",
    [(faults, "with_first_error"), (logs, "tail_since"), (LogFollower, "look")],
    ids=lambda part: part[1],
)
@released
async def test_a_death_is_told_though_its_log_cannot_be_explained(rig, monkeypatch, part):
    break_it(monkeypatch, *part)
    await rig.start("exit 3")
    assert "status 3" in (await rig.event(events.Faulted)).finding.message
    assert was_reported(rig)


@released
async def test_a_log_is_explained_beside_the_loop(rig, monkeypatch):
    threads = set()
    monkeypatch.setattr(faults, "explain", lambda _: threads.add(threading.get_ident()) or ())
    monkeypatch.setattr(stack_dump, "_NATIVE_TOOLS", ())
    pid = await rig.start()
    rig.launch.perform(actions.SaveStacks())
    await rig.event(events.StepDone)
    os.kill(pid, signal.SIGHUP)
    await rig.event(events.Faulted)
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.parametrize(
    "part",
    [
        (stack_dump, "is_stopped"),
        (stack_dump, "describe"),
        (logs, "save"),
        (faults, "with_proven_cause"),
    ],
    ids=lambda part: part[1],
)
@released
async def test_an_examination_that_fails_is_done(rig, monkeypatch, part):
    monkeypatch.setattr(stack_dump, "_NATIVE_TOOLS", ())  # a debugger takes seconds
    await rig.start()
    break_it(monkeypatch, *part)
    rig.launch.perform(actions.SaveStacks())
    assert (await rig.event(events.StepDone)).step == "examine"
    await until(lambda: was_reported(rig))


@released
async def test_a_drain_that_fails_still_waits_for_the_server(rig, monkeypatch):
    break_it(monkeypatch, drain, "drain")
    await rig.start(
        "trap 'echo stopping' TERM; echo up; until [ -e finished ]; do sleep 0.02; done"
    )
    await until(lambda: "up" in rig.log.read_text())
    rig.launch.perform(actions.DrainRequests())
    await until(lambda: "stopping" in rig.log.read_text())
    assert not rig.seen(events.StepDone)
    (rig.folder / "finished").touch()
    assert (await rig.event(events.StepDone)).step == "drain"
    assert was_reported(rig)


@pytest.mark.parametrize(
    ("part", "times"),
    [
        ((RankMonitor, "close"), None),
        ((KeeperClient, "end"), 2),
        ((KeeperClient, "reports"), 2),
    ],
    ids=["close", "end", "reports"],
)
@released
async def test_a_release_ends_the_processes_whatever_fails(rig, monkeypatch, part, times):
    break_it(monkeypatch, *part, times=times)
    pid = await rig.start()
    await rig.release()
    assert not psutil.pid_exists(pid)
    assert len(rig.seen(events.Released)) == 1
    assert was_reported(rig)


@released
async def test_a_release_ends_the_processes_though_no_report_can_be_read(rig, monkeypatch):
    break_it(monkeypatch, KeeperClient, "reports")
    monkeypatch.setattr("trtd._runtime.launch._LAST_REPORTS", 0.1)
    monkeypatch.setattr(MpirunJob, "remote_command", lambda job, _: job.head_command())
    rig.script("server", f"#!/bin/sh\necho $$\n{IDLE}\n")
    rig.prepare()
    await rig.event(events.Prepared)
    rig.launch.perform(actions.RunRemoteCommand(""))
    pid = int(await until(rig.log.read_text))
    await rig.release()
    assert (psutil.pid_exists(pid), was_reported(rig)) == (False, True)


@released
async def test_a_slow_death_only_delays_the_release(rig):
    pid = await rig.start()
    with slow_death(pid) as dying:
        rig.launch.perform(actions.Release())
        await until(dying.is_set)
        await until(lambda: "keeper.py" in " ".join(psutil.Process(pid).parent().cmdline()))
        assert not rig.seen(events.Released)
    await rig.event(events.Released)
    assert (psutil.pid_exists(pid), rig.crashes) == (False, [])


@pytest.mark.parametrize("of_site", [None, "-gl"])
@released
async def test_only_mpirun_has_trtds_settings_for_hwloc(rig, monkeypatch, of_site):
    for name in HWLOC_DEFAULTS:
        monkeypatch.delenv(name, raising=False)
    if of_site:
        monkeypatch.setenv("HWLOC_COMPONENTS", of_site)
    server = psutil.Process(await rig.start())
    await until(lambda: server.name() == "sleep" and server.environ())
    of_ranks = {"HWLOC_COMPONENTS": of_site} if of_site else {}
    for process, expected in ((server, of_ranks), (server.parent(), HWLOC_DEFAULTS | of_ranks)):
        assert {k: v for k, v in process.environ().items() if k in HWLOC_DEFAULTS} == expected


@pytest.mark.parametrize("program", [rank_wrapper, launch_agent])
def test_the_programs_that_a_launch_waits_for_import_no_slow_module(program):
    code = f"import sys; exec(open({program.__file__!r}).read(), {{}}); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-ISc", code], text=True).split())
    assert imported & {"_socket", "re", "enum", "functools"} == {"_socket"}


@pytest.mark.index
@released
async def test_the_keeper_and_the_wrapper_start_a_rank_on_the_latest_python(rig, monkeypatch):
    """They need no library, so they are tested on a Python that some libraries lack a wheel for."""
    if not (prefix := pythons.from_conda("3.15")):
        needs.skip_outside_ci("Python 3.15 is installed with micromamba, which is not on PATH.")
    monkeypatch.setattr(sys, "executable", str(prefix / "bin/python"))
    server = psutil.Process(await rig.start())
    await until(lambda: server.name() == "sleep")
    assert server.parent().exe() == str(prefix / "bin/python3.15")


@released
async def test_a_long_order_with_any_text_reaches_the_server(rig):
    secrets = {f"TEXT{number}": 'é"\\\n\U0001f600' * 5000 for number in range(3)}
    inputs = dataclasses.replace(rig.context.launch_inputs, secrets=secrets)
    rig.context = dataclasses.replace(rig.context, launch_inputs=inputs)
    server = psutil.Process(await rig.start())
    await until(lambda: server.name() == "sleep" and server.environ())
    assert secrets.items() <= server.environ().items()
