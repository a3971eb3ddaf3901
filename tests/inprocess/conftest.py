"""Fixtures for tests of daemons in this process. A failure shows the end of every log."""

import contextlib
import subprocess
import tempfile

import pytest
import structlog

from tests.cluster.conftest import DEPLOYMENTS, pytest_runtest_makereport, tiny  # noqa: F401
from tests.inprocess import simulated_time, stand_in_ranks
from tests.inprocess.deployment import CURRENT, DaemonLoop, InProcessDeployment, route_log
from trtd._cli.trtctl import main as trtctl
from trtd._core.config import Config
from trtd._daemon import launch_manager, log, records
from trtd._demo.reference import repository
from trtd._demo.triton import InstalledTriton
from trtd._host import heap, listeners, locks
from trtd._mesh import link, sockets
from trtd._runtime import handover, keeper

_RELEASE_LOCKS = locks.release


@pytest.fixture(scope="session")
def stand_in_programs(tmp_path_factory):
    """A server and an mpirun that a survey accepts. Neither is ever launched."""
    folder = tmp_path_factory.mktemp("stand-in-programs")
    for name, line in ((stand_in_ranks.SERVER, "exit 1"), ("mpirun", "echo '(Open MPI) 4.1.6'")):
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    return InstalledTriton(folder / stand_in_ranks.SERVER, (), {"PATH": str(folder)})


@pytest.fixture
def loop(monkeypatch):
    """The daemons' loop. Their ranks are stand-ins, and they leave this process as it is."""
    loop = DaemonLoop()
    monkeypatch.setattr(subprocess, "run", loop.unhurried(subprocess.run))
    monkeypatch.setattr(link, "dealer", _dealer_that_reconnects_in_time)
    monkeypatch.setattr(launch_manager, "Launch", lambda *given: CURRENT.get().new_launch(*given))
    monkeypatch.setattr(handover, "find", lambda *given: CURRENT.get().find_keeper(*given))
    monkeypatch.setattr(handover, "end", lambda *a, **k: CURRENT.get().end_keepers(*a, **k))
    monkeypatch.setattr(Config, "of", _with_own_pid(Config.of))
    monkeypatch.setattr(records, "write", _only_while_alive(records.write))
    for module, name in ((keeper, "adopt_orphans"), (heap, "keep_one_heap"), (heap, "give_back")):
        monkeypatch.setattr(module, name, lambda: None)
    _release_only_own_locks(monkeypatch)
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    logging = structlog.get_config()
    structlog.configure(
        processors=[structlog.processors.format_exc_info, log.pass_on_copy, route_log]
    )
    yield loop
    loop.finish()
    structlog.configure(**logging)
    _RELEASE_LOCKS()
    assert loop.errors == []


@pytest.fixture
def clock(loop, monkeypatch):
    """The time of the daemons and the commands, with the functions of the module `time`."""
    clock = simulated_time.SimulatedTime(loop)
    list(trtctl.commands.values())  # which imports them, so that they get this clock too
    clock.install(monkeypatch)
    # A command's own loop keeps the real time, in which a pause would hide a port's refusal.
    monkeypatch.setattr(listeners, "_SECONDS", 10.0)
    return clock


@pytest.fixture
def deploy(loop, clock, stand_in_programs, tiny, tmp_path, monkeypatch, request):  # noqa: F811
    """`deploy(ranks=3, spares=0, **spec_keys)` gives a deployment with a model of its own."""
    deployments = request.node.stash.setdefault(DEPLOYMENTS, [])
    with contextlib.ExitStack() as stack:
        # Not in tmp_path, which may be too long for a socket.
        runtime = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-run-"))
        monkeypatch.setenv("TRTD_RUNTIME_DIR", runtime)
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

        def deploy(*, ranks=3, spares=0, size=None, name="demo", **keys):
            tp, pp = repository.parallelism(tiny, ranks)
            models = repository.build(tiny, tmp_path / f"{name}-model", tp=tp, pp=pp)
            keys |= {"size": size or ranks + spares, "runtime": runtime, "name": name}
            made = InProcessDeployment(loop, tmp_path, stand_in_programs, models, **keys)
            stack.callback(made.close)
            deployments.append(made)
            return made

        yield deploy
    for made in deployments:
        assert not [host for host in made.daemons if "Traceback" in made.log(host)]


def _dealer_that_reconnects_in_time(context, key):
    """ZeroMQ keeps the real time."""
    socket = sockets.dealer(context, key)
    socket.reconnect_ivl //= simulated_time.SPEED
    return socket


def _release_only_own_locks(monkeypatch):
    """All daemons share this process's locks. A survey can find one taken while it is released."""
    holders, reserve = {}, locks.reserve

    def reserve_for_host(name):
        holders[name] = CURRENT.get().host
        return reserve(name)

    def release_own(*, keep=()):
        of_others = [name for name, host in holders.items() if host != CURRENT.get().host]
        _RELEASE_LOCKS(keep={*keep, *of_others})

    monkeypatch.setattr(locks, "reserve", reserve_for_host)
    monkeypatch.setattr(locks, "release", release_own)


def _only_while_alive(write):
    """A killed daemon's threads go on in this process, and must not write over what comes next."""

    def write_if_alive(*arguments):
        if (daemon := CURRENT.get()) is None:
            write(*arguments)
            return
        with daemon.writing:
            if not daemon.is_killed:
                write(*arguments)

    return write_if_alive


def _with_own_pid(config_of):
    def of(spec, host, *, incarnation, pid):
        return config_of(spec, host, incarnation=incarnation, pid=CURRENT.get().pid)

    return of
