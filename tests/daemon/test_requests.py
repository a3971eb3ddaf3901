"""No request and no side task ends the daemon, and none that is abandoned goes on."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import free_ports
from tests.hosts import waiting
from tests.inprocess.stand_in_supervisor import StandInSupervisor
from trtd._aio import Tasks, with_timeout
from trtd._core import events
from trtd._daemon import connection_limits, protocol
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._daemon.control import ControlServer
from trtd._daemon.shell import Shell
from trtd._daemon.store import Store
from trtd._spec.reader import read_spec


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="trtd-") as name:  # short enough for a socket
        yield Path(name)


def with_server(folder, answer, scenario):
    async def run():
        crashes = []
        tasks = Tasks(crashes.append)
        supervisor = StandInSupervisor(1).welcome()
        async with ControlServer(lambda: folder / "socket", supervisor, tasks, answer):
            await scenario(lambda: asyncio.open_unix_connection(folder / "socket"))
        await tasks.cancel()
        assert crashes == []

    asyncio.run(with_timeout(run(), waiting.TIMEOUT))


@pytest.mark.parametrize("size", [0, 250_000, 20 << 20])
def test_an_answer_of_any_size_arrives_whole_even_if_the_client_has_half_closed(folder, size):
    async def answer(question, trusted, user):
        await asyncio.sleep(0.01)
        return b"x" * size

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"?\n")
        writer.write_eof()
        assert await reader.read() == b"x" * size + b"\n"
        writer.close()

    with_server(folder, answer, scenario)


@pytest.mark.parametrize("how", ["hangs up", "outwaits the deadline", "is pushed out"])
def test_the_work_for_a_client_that_has_gone_is_cancelled(folder, monkeypatch, how):
    deadline = waiting.TIMEOUT / 2 if how == "outwaits the deadline" else 1e6
    monkeypatch.setattr(connection_limits, "_DEADLINE", deadline)
    monkeypatch.setattr(connection_limits, "_MAX_CONNECTIONS", 1)
    begun, ended = asyncio.Event(), asyncio.Event()

    async def answer(question, trusted, user):
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def scenario(connect):
        _, writer = await connect()
        writer.write(b"?\n")
        await begun.wait()
        if how == "hangs up":
            writer.close()
        elif how == "is pushed out":
            (await connect())[1].close()
        else:  # only now, since a deadline that passed sooner would leave no work to cancel
            loop = asyncio.get_running_loop()
            monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + deadline)
        await ended.wait()
        writer.close()

    with_server(folder, answer, scenario)


def waiting_spec(folder, port_base=8000):
    """Of a daemon that waits for its model, and so launches nothing."""
    spec = folder / "demo.toml"
    keys = f'model_repository = "absent"\nhosts = "127.0.0.2"\nport_base = {port_base}\n'
    spec.write_text(f"{keys}declared_gpus = 1\n")
    return spec


def test_requests_for_the_inventory_share_a_survey_with_the_state_machines(folder):
    async def scenario():
        tasks, surveys, may_end = Tasks(pytest.fail), [], asyncio.Event()
        store, supervisor = (
            Store(folder / "state"),
            StandInSupervisor(1).welcome(run_folder=str(folder)),
        )
        shell = Shell(read_spec(waiting_spec(folder)), "127.0.0.2", store, tasks, supervisor)
        survey = shell.snapshots.survey

        async def slow_survey(*arguments):
            surveys.append(arguments)
            await may_end.wait()
            return await survey(*arguments)

        shell.snapshots.survey = slow_survey
        shell.emit(events.SurveyAsked())
        asking = asyncio.gather(*(shell.inventory() for _ in range(50)))
        await asyncio.sleep(0)
        may_end.set()
        assert all(inventory.gpus for inventory in await asking)
        assert len(surveys) == 2  # the one under way, and one that began after the requests

    asyncio.run(with_timeout(scenario(), waiting.TIMEOUT))


_BREAK = """
import itertools, pkgutil, sys
from trtd._cli.trtd import main

for name in sys.argv[1].split():
    place, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(place)
    def broken(*given, name=name, real=getattr(owner, attribute), calls=itertools.count(), **keys):
        if next(calls) < 3:
            raise ZeroDivisionError(name)
        return real(*given, **keys)
    broken.__code__ = broken.__code__.replace(co_filename=name)  # each is a fault of its own
    setattr(owner, attribute, broken)
main(sys.argv[2:])
"""


@contextlib.contextmanager
def daemon(folder, *broken):
    """A real daemon, in which the first three calls of each of these functions fail."""
    env = {"TRTD_RUNTIME_DIR": str(folder / "run"), "XDG_STATE_HOME": str(folder / "state")}
    with free_ports.reserved() as base, (folder / "log").open("wb") as log:
        words = ["run", waiting_spec(folder, base), "--host", "127.0.0.2"]
        command = [sys.executable, "-c", _BREAK, " ".join(broken), *words]
        with subprocess.Popen(command, env=env, stderr=log) as process:
            try:
                yield process, base
            finally:
                process.terminate()


def status(folder):
    with contextlib.suppress(NoDaemonError):
        for path in folder.glob("run/*.sock"):
            return ControlClient(path).status()
    return None


def test_a_side_task_that_fails_is_reported_once_and_started_again(folder):
    broken = [
        "trtd._daemon.metrics:Metrics.observe",
        "trtd._daemon.log:Narrator.tell",
        "trtd._daemon.store:Store._write",
        "trtd._daemon.snapshot_cache:SnapshotCache.survey",
        "trtd._daemon.http:HealthServer.serve",
        "trtd._daemon.supervisor:Supervisor.ping",
    ]

    def findings():
        found = status(folder)
        return found.findings if found else ()

    def listens(port):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.2", port)) == 0

    with daemon(folder, *broken) as (process, base):
        waiting.until(lambda: any(f.cause == "model-path-missing" for f in findings()), "a survey")
        waiting.until(lambda: listens(base + 4), "the health port")
        waiting.until(lambda: list(folder.glob("state/**/state.json")), "the state to be saved")
        shown = [each for each in findings() if each.cause == "internal-error"]
        assert {each.severity for each in shown} == {"warning"}
        assert [name for name in broken if name not in str(shown)] == [broken[-1]]  # came too early
    assert process.returncode == 0
    log = (folder / "log").read_text()
    assert [log.count(f"ZeroDivisionError: {name}") for name in broken] == [1] * len(broken)


def test_state_machines_that_fail_in_every_daemon_end_the_member(folder):
    with daemon(folder, "trtd._core.node.step") as (process, _):
        assert process.wait(waiting.TIMEOUT) == 1
    (record,) = folder.glob("state/**/exit.json")
    assert json.loads(record.read_text())["findings"][0]["cause"] == "internal-error"


def test_a_control_socket_that_a_cleaner_has_removed_is_made_again(folder):
    with daemon(folder):
        waiting.until(lambda: status(folder), "the daemon")
        (path,) = folder.glob("run/*.sock")
        path.parent.rename(folder / "removed")  # in one step, since the daemon may look at any time
        waiting.until(lambda: status(folder), "the socket to come back")
        assert ControlClient(path).ask(protocol.HasRanks(), bool) is False
