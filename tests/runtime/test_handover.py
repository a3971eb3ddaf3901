"""A successor attaches to a real keeper and goes on. Scripts stand in for mpirun and the server."""

import asyncio
import dataclasses
import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.host.support import is_held_by_pidfd, until
from tests.runtime.rig import HOST, IDLE, MPIRUN, SECRET, released
from trtd._core import actions, events
from trtd._core.incidents import Weight
from trtd._findings import TrtdError
from trtd._host import locks
from trtd._launchers.mpirun.launcher import MpirunJob
from trtd._planning.names import SHARED_MEMORY
from trtd._runtime import (
    handover,
    keeper_channel,
    keeper_client,
    keeper_lease,
    logs,
    manifest,
    stack_dump,
)
from trtd._runtime.manifest import Manifest, Notes
from trtd._servers.triton import drain
from trtd._servers.triton.health.watcher import TritonWatcher

# The keeper's first daemon never reaps it.
pytestmark = pytest.mark.filterwarnings("ignore:subprocess .* is still running")

SNAPSHOTS = Path(__file__).with_name("snapshots")
WHEN_ON = "until [ -e {} ]; do sleep 0.02; done"


@pytest.fixture
def rig(rig):
    with rig.supervised():
        yield rig


def keeper_of(pid):
    return next(p for p in psutil.Process(pid).parents() if "keeper.py" in " ".join(p.cmdline()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def files_of(rig):
    return list(SHARED_MEMORY.glob(f"{rig.context.scratch.prefix}*"))


def verdicts(rig):
    return [(each.finding.cause, each.rank, each.weight) for each in rig.seen(events.Faulted)]


async def notes_show(rig, condition):
    """Wait until the keeper has such notes."""
    for _ in range(3000):
        kept = await rig.find()
        kept.connection.close()
        kept.process.close()
        if condition(kept.notes):
            return
        await asyncio.sleep(0.01)
    raise TimeoutError(kept.notes)


@released
async def test_a_successor_has_the_context_of_the_launch_though_its_files_have_gone(rig):
    pid, first = await rig.start(), rig.context
    await rig.lose_daemon()
    shutil.rmtree(first.spec.model_repository)
    first.spec.path.unlink()
    await rig.attach()

    later = rig.launch.context
    assert (later.spec, later.layout, later.job) == (first.spec, first.layout, first.job)
    assert later.launcher_environment() == first.launcher_environment()
    then, now = first.launch_inputs, later.launch_inputs
    assert (now.secrets, now.programs) == (then.secrets, then.programs)
    assert (now.snapshot.revision, now.model.probe) == (then.snapshot.revision, then.model.probe)
    assert (await rig.event(events.RankStarted)).pid == pid
    assert rig.events == [events.Prepared(first.generation), *rig.seen(events.RankStarted)]
    assert rig.launch.log_folder == rig.log.parent
    assert keeper_client.has_ranks(first.spec.path, HOST)

    keeper = keeper_of(pid)
    files = [path for top in (*files_of(rig), rig.folder) for path in (top, *top.rglob("*"))]
    texts = [each.read_bytes() for each in files if each.is_file()]
    assert SECRET not in str([texts, keeper.cmdline(), keeper.environ()])

    assert rig.launch.kill(0)
    await rig.event(events.Faulted)
    assert verdicts(rig) == [("rank-killed", 0, Weight.KILLED)]
    await rig.release()
    assert (psutil.pid_exists(pid), files_of(rig), rig.crashes) == (False, [], [])


@released
async def test_a_context_with_bytes_that_are_no_text_is_kept(rig):
    folder = rig.folder / os.fsdecode(b"\xff")
    rig.context = dataclasses.replace(rig.context, log_root=folder)
    await rig.start()
    await rig.lose_daemon()
    await rig.attach()
    assert rig.launch.log_folder == folder / "g1"


@pytest.mark.parametrize(
    ("number", "verdict"),
    [
        (signal.SIGKILL, ("rank-killed", 0, Weight.KILLED)),
        (signal.SIGUSR1, ("rank-exited", 0, Weight.CRASH)),
    ],
)
@released
async def test_a_death_while_away_keeps_its_cause_though_the_launcher_has_cleared_up(
    rig, number, verdict
):
    rig.script("mpirun", MPIRUN.replace("exec ", ""))
    server = psutil.Process(await rig.start())
    rig.launch.perform(actions.Loaded())
    await rig.lose_daemon()
    keeper = keeper_of(server.pid)
    server.send_signal(number)
    await until(lambda: has_ended(server))
    server.parent().terminate()
    await until(lambda: not keeper.children())

    await rig.attach()
    await until(lambda: len(verdicts(rig)) == 3)
    assert verdicts(rig)[0] == verdict
    assert {weight for _, _, weight in verdicts(rig)[1:]} == {Weight.SECONDARY}
    assert rig.seen(events.Faulted)[0].ago > 0


@released
async def test_a_vital_process_is_watched_while_no_daemon_is_there(rig):
    (package := rig.folder / "tensorrt_llm/llmapi").mkdir(parents=True)
    (package / "mgmn_worker_node.py").write_text("import time\ntime.sleep(300)\n")
    pid = await rig.start(f"{sys.executable} -m tensorrt_llm.llmapi.mgmn_worker_node\nexit 1")
    (node,) = await until(psutil.Process(pid).children)
    await until(lambda: is_held_by_pidfd(node.pid))
    rig.launch.perform(actions.Loaded())
    await rig.lose_daemon()
    psutil.Process(pid).suspend()  # a server outlives its vital process for a moment
    node.kill()
    await until(lambda: has_ended(node))
    await notes_show(rig, lambda _: True)  # so the keeper has had a turn
    psutil.Process(pid).resume()
    await until(lambda: has_ended(psutil.Process(pid)))

    await rig.attach()
    await rig.release()
    assert verdicts(rig) == [("python-stub-dead", 0, Weight.KILLED)]


@released
async def test_a_fatal_line_from_while_away_is_told_once_by_each_daemon(rig):
    await rig.start()
    rig.launch.perform(actions.Loaded())
    await rig.lose_daemon()
    rig.log_fatal(f"the hub refused {SECRET}")
    await rig.attach()
    fault = await rig.event(events.Faulted)
    assert (fault.finding.cause, SECRET in repr(fault)) == ("executor-crashed", False)
    await notes_show(rig, lambda notes: notes.told)

    await rig.lose_daemon()
    await rig.attach()
    os.truncate(rig.log, logs.MAX_BYTES + 1)
    await until(lambda: rig.log.stat().st_size == 0)  # so it has been searched again
    await rig.release()
    assert [dataclasses.replace(each, ago=0) for each in rig.seen(events.Faulted)] == [fault]


@released
async def test_what_an_earlier_daemon_has_read_is_not_searched_again_and_is_no_cause(rig):
    pid = await rig.start()
    rig.log.write_text("error: survived\n")
    rig.launch.perform(actions.Loaded())
    await notes_show(rig, lambda notes: notes.sizes)
    await notes_show(rig, lambda notes: notes.positions[0].offset == rig.log.stat().st_size)
    await rig.lose_daemon()
    await rig.attach()
    assert rig.launch._reporter._followers[0].position.offset == rig.log.stat().st_size
    os.kill(pid, signal.SIGUSR1)
    fault = await rig.event(events.Faulted)
    assert "survived" not in fault.finding.message
    assert fault.finding.message.startswith("The server of rank 0 was killed by SIGUSR1.")


@released
async def test_a_launch_that_was_only_prepared_is_begun_by_the_successor(rig):
    rig.script("server", f'#!/bin/sh\necho "$TOKEN"\n{IDLE}\n')
    rig.prepare()
    await rig.event(events.Prepared)
    await rig.lose_daemon()
    await rig.attach()
    rig.launch.perform(actions.StartLauncher())
    assert await until(rig.log.read_text) == f"{SECRET}\n"


@released
async def test_a_half_begun_launch_goes_on_and_nothing_starts_twice(rig, monkeypatch):
    on, scratch = rig.folder / "on", rig.context.scratch
    asking = f"echo up\n{WHEN_ON.format(on)}\nsh {scratch.agent} far its command &\nshift"
    rig.script("mpirun", MPIRUN.replace("shift", asking))
    rig.script("server", f"#!/bin/sh\necho $$\n{IDLE}\n")
    monkeypatch.setattr(MpirunJob, "host_named", lambda _, name: name)
    rig.prepare()
    await rig.event(events.Prepared)
    rig.launch.perform(actions.StartLauncher())
    output = rig.log.with_name("mpirun.log")
    await until(lambda: output.exists() and output.read_text())
    await rig.lose_daemon()
    on.touch()
    pid = int(await until(rig.log.read_text))  # it has needed no daemon

    await rig.attach()
    rig.launch.perform(actions.StartLauncher())
    wanted = await rig.event(events.RemoteCommandWanted)
    assert (wanted.host, wanted.command) == ("far", "its command")
    assert (await rig.event(events.RankStarted)).pid == pid
    (agent,) = [each for each in psutil.Process(pid).parent().children() if each.pid != pid]
    await until(lambda: has_ended(agent))
    await rig.release()
    assert (output.read_text(), verdicts(rig)) == ("up\n", [])


@released
async def test_a_drain_goes_on_with_its_connection_and_no_second_signal(rig, monkeypatch):
    async def stay_busy(*_):
        await asyncio.Event().wait()

    looks = []
    monkeypatch.setattr(TritonWatcher, "activity", stay_busy)
    monkeypatch.setattr(drain.idle_connections, "clients", lambda *_: looks.append(1) or {"one"})
    await rig.start(f"trap 'echo stopping' TERM; echo up; {WHEN_ON.format('finished')}")
    await until(rig.log.read_text)
    loop = asyncio.get_running_loop()
    with socket.create_server((HOST, rig.context.spec.ports.http)) as listener:
        listener.setblocking(False)
        rig.launch._watcher.server_name = HOST
        rig.launch.perform(actions.DrainRequests())
        with (await loop.sock_accept(listener))[0] as held:
            assert b"GET" in await loop.sock_recv(held, 1000)
            held.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            await until(lambda: "stopping" in rig.log.read_text())
            await rig.lose_daemon()
            await rig.attach()
            looks.clear()
            rig.launch.perform(actions.DrainRequests())
            await until(lambda: len(looks) > 2)
            with pytest.raises(BlockingIOError):
                held.recv(1)
            with pytest.raises(BlockingIOError):
                listener.accept()

            (rig.folder / "finished").touch()
            assert (await rig.event(events.StepDone)).step == "drain"
            assert held.recv(1) == b""
    assert rig.log.read_text() == "up\nstopping\n"

    await rig.lose_daemon()
    await rig.attach()
    rig.launch.perform(actions.DrainRequests())
    assert (await rig.event(events.StepDone)).step == "drain"


@released
async def test_a_successor_names_a_frozen_rank_and_saves_its_stack(rig, monkeypatch):
    monkeypatch.setattr(stack_dump, "_NATIVE_TOOLS", ())
    server = psutil.Process(await rig.start())
    await rig.lose_daemon()
    server.suspend()
    await until(lambda: server.status() == psutil.STATUS_STOPPED)
    await rig.attach()
    rig.launch.perform(actions.SaveStacks())
    await rig.event(events.StepDone)
    assert f"pid {server.pid}" in rig.log.with_name("rank0-state.log").read_text()
    assert (await rig.event(events.Faulted)).finding.cause == "inference-hang"


@released
async def test_a_release_ends_the_ranks_of_a_frozen_keeper(rig):
    server = psutil.Process(await rig.start())
    (keeper := keeper_of(server.pid)).suspend()
    await until(lambda: keeper.status() == psutil.STATUS_STOPPED)
    await rig.release()
    assert (server.is_running(), files_of(rig)) == (False, [])


@released
async def test_a_successor_needs_no_whole_answer_to_see_progress(rig, monkeypatch):
    async def watch(watcher):
        watcher.take_over(counts_iterations=True)
        yield None

    monkeypatch.setattr(TritonWatcher, "watch", watch)
    await rig.start()
    rig.launch.perform(actions.SetProbing(on=True))
    await notes_show(rig, lambda notes: notes.has_served)
    await rig.lose_daemon()
    await rig.attach()
    watcher = rig.launch._watcher
    assert (watcher.counts_iterations, watcher._tracker.has_served) == (True, True)
    assert watcher._tracker.sample is None  # so what the counters gained meanwhile proves nothing


@pytest.mark.parametrize("is_away", [False, True], ids=["attached", "away"])
@released
async def test_a_killed_keeper_ends_the_generation_and_leaves_nothing(rig, is_away):
    server = psutil.Process(await rig.start())
    keeper = keeper_of(server.pid)
    await rig.lose_daemon()
    if not is_away:
        await rig.attach()
        await rig.event(events.RankStarted)
    keeper.kill()
    await until(lambda: has_ended(server))
    if is_away:
        rig.events.append(await rig.find())
    await rig.event(events.Faulted)
    await rig.release()
    assert (verdicts(rig), files_of(rig)) == ([("keeper-dead", None, Weight.KILLED)], [])
    assert not keeper_client.has_ranks(rig.context.spec.path, HOST)


@pytest.mark.parametrize("is_away", [False, True], ids=["frozen", "away"])
@released
async def test_the_ranks_end_with_the_lease_and_the_gpus_are_free(rig, monkeypatch, is_away):
    server = psutil.Process(await rig.start())
    keeper, gpu = keeper_of(server.pid), rig.context.placement.gpus[0]
    lock = keeper_client.gpus.lock_name(HOST, rig.context.spec.hosts[HOST], gpu)
    await rig.lose_daemon()
    assert locks.is_held(lock)
    # Only the successor's one renewal makes the lease short, so it cannot run out too soon.
    monkeypatch.setattr(keeper_lease, "length", lambda *_, **__: 1.5)
    monkeypatch.setattr(keeper_lease, "RENEWAL_INTERVAL", 3600)
    await rig.attach()
    await rig.event(events.RankStarted)
    if is_away:
        await rig.lose_daemon()
    await until(lambda: has_ended(keeper))
    assert (server.is_running(), files_of(rig), locks.is_held(lock)) == (False, [], False)
    if is_away:
        rig.events.append(await rig.find())
    await rig.event(events.Faulted)
    await rig.release()
    assert verdicts(rig) == [("lease-expired", None, Weight.LOST)]


@released
async def test_a_death_before_the_end_of_the_lease_keeps_its_cause(rig, monkeypatch):
    server = psutil.Process(await rig.start())
    keeper = keeper_of(server.pid)
    rig.launch.perform(actions.Loaded())
    await notes_show(rig, lambda notes: notes.has_loaded)
    await rig.launch._tasks.cancel()  # so that nothing renews the lease
    server.kill()
    await until(lambda: has_ended(server))
    monkeypatch.setattr(keeper_lease, "length", lambda *_, **__: 0.1)
    rig.launch.use_timeouts(rig.context.spec.timeouts)
    await rig.lose_daemon()
    await until(lambda: has_ended(keeper))
    (journal,) = rig.folder.glob("*journal.json")
    assert SECRET not in journal.read_text()
    rig.events.append(fault := await rig.find())
    assert verdicts(rig) == [("rank-killed", 0, Weight.KILLED)]
    assert (fault.ago > 0, journal.exists(), files_of(rig)) == (True, False, [])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda patch: patch.setattr(keeper_channel, "OLDEST_READ", 2), "it has version 1"),
        (lambda patch: patch.setattr(handover, "Notes", dict[str, bytes]), "it differs at"),
    ],
    ids=["version", "field"],
)
@released
async def test_a_release_that_cannot_read_the_keeper_says_so_and_changes_nothing(rig, change, said):
    server, spec = psutil.Process(await rig.start()), rig.context.spec
    await handover.check(spec, HOST)
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        for attempt in (lambda: handover.check(spec, HOST), rig.find):
            with pytest.raises(TrtdError, match=said) as raised:
                await attempt()
            assert raised.value.findings[0].cause == "keeper-unreadable"
    server.kill()
    await rig.event(events.Faulted)
    assert verdicts(rig) == [("rank-killed", 0, Weight.KILLED)]


@released
async def test_keepers_that_no_checkpoint_names_are_ended(rig):
    server, spec = psutil.Process(await rig.start()), rig.context.spec
    await rig.lose_daemon()
    await handover.end(spec, HOST, keep=[rig.context.generation])
    await handover.end(spec, "127.0.0.3")
    await notes_show(rig, lambda _: True)
    await handover.end(spec, HOST)
    await until(lambda: not server.is_running())
    assert files_of(rig) == []


@released
async def test_a_keeper_whose_launch_was_never_prepared_is_ended(rig, monkeypatch):
    monkeypatch.setattr(keeper_client.KeeperClient, "open", lambda *_: None)
    rig.prepare()
    await rig.event(events.Prepared)
    await rig.lose_daemon()
    assert (await rig.find()).finding.cause == "keeper-dead"
    await until(lambda: not keeper_client.has_ranks(rig.context.spec.path, HOST))
    assert files_of(rig) == []


def test_the_snapshot_of_each_version_is_read():
    """The samples never change. Add one with each new version."""
    for version in range(keeper_channel.OLDEST_READ, keeper_channel.VERSION + 1):
        snapshot = json.loads((SNAPSHOTS / f"{version}.json").read_text())
        context = manifest.context_of(manifest.decode(snapshot["manifest"], Manifest))
        assert str(context.job.port) in " ".join(context.job.head_command())
        model = context.launch_inputs.model
        assert context.server.watcher(context.spec, model, HOST, HOST, {}).latency is None
        assert manifest.decode(snapshot["notes"], Notes).told[0].event.weight is Weight.KILLED
