"""A launch of the stand-in for vLLM with two ranks on each of two hosts, and no daemons."""

import contextlib
import signal
from multiprocessing import shared_memory

import aiohttp
import psutil
import pytest

from tests import free_ports
from tests.host.support import in_loop, until
from tests.huggingface.support import spec_for, write_model
from tests.runtime.rig import end_daemon
from tests.stand_ins.openai_http import HttpSwitches
from tests.vllm.support import STAND_IN, is_there, mapped_files
from trtd._aio import Tasks
from trtd._core import actions, events
from trtd._core.incidents import Weight
from trtd._daemon import log_parts
from trtd._daemon.protocol import GetLog
from trtd._host import connections
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.names import Generation
from trtd._planning.planner import plan
from trtd._runtime import handover
from trtd._runtime.launch import Launch
from trtd._runtime.launch_context import LaunchContext
from trtd._survey.surveyor import Surveyor

HEAD, WORKER = HOSTS = ["127.0.0.2", "127.0.0.3"]


class Gang:
    """Does for both hosts' launches what the core would."""

    def __init__(self):
        self.launches, self.seen, self.crashes = {}, [], []

    def of(self, kind):
        return [each for each in self.seen if isinstance(each, kind)]

    def on_event(self, event):
        self.seen.append(event)
        if isinstance(event, events.RemoteCommandWanted):
            self.launches[event.host].perform(actions.RunRemoteCommand(event.command))

    def process(self, rank):
        return psutil.Process({each.rank: each.pid for each in self.of(events.RankStarted)}[rank])

    async def replace_daemons(self):
        for old in self.launches.values():
            await end_daemon(old, old._owner)
        self.seen.clear()  # only now, since a successor repeats what an old daemon has reported
        for host, old in self.launches.items():
            kept = await handover.find(old.context.spec, host, old.context.generation)
            new = Launch(kept.context, old._owner, self.on_event, lambda _: None, kept)
            self.launches[host] = new
        self.launches[HEAD].perform(actions.StartLauncher())

    async def serve(self):
        self.launches[HEAD].perform(actions.SetProbing(on=True))
        await until(lambda: self.of(events.ProgressSeen))
        for launch in self.launches.values():
            launch.perform(actions.Loaded())
        # Each rank is reported twice, and the last scan ends after the last of those.
        await until(lambda: len(self.of(events.RankStarted)) == 8)
        await until(lambda: len(self.noted()) == 6)

    def noted(self):
        lists = (each.context.scratch for each in self.launches.values())
        texts = (s.folder.with_name(f"{s.prefix}stray").read_text() for s in lists)
        return {entry for text in texts for entry in text.split("\0")[:-1]}

    async def first_fault(self):
        fault, *_ = await until(lambda: self.of(events.Faulted))
        return fault.finding.cause, fault.rank, fault.weight

    async def cause(self, weight):
        """The first of the heaviest faults, once one weighs so much. Lighter ones may be faster."""
        await until(lambda: any(each.weight >= weight for each in self.of(events.Faulted)))
        fault = max(self.of(events.Faulted), key=lambda each: each.weight)
        return fault.finding.cause, fault.rank, fault.weight


@contextlib.asynccontextmanager
async def launched(folder, **keys):
    """Afterwards, no process or file of the generation may be left."""
    with free_ports.reserved() as base:
        keys |= {"hosts": HOSTS, "declared_gpus": [f"a{base}", f"b{base}"], "port_base": base}
        keys |= {"vllm": str(STAND_IN), "tensor_parallel": 2, "pipeline_parallel": 2}
        spec, gang = spec_for(write_model(folder / "llama"), **keys), Gang()
        surveys = {host: await Surveyor(spec, host).survey(()) for host in HOSTS}
        inventories = {host: each.inventory for host, each in surveys.items()}
        for host in HOSTS:
            context = LaunchContext(
                spec=spec,
                host=host,
                generation=Generation(1, HEAD, 1),
                layout=plan(inventories, PlacementConstraints()).layout,
                launch_inputs=surveys[host].launch_inputs,
                log_root=folder / host,
            )
            tasks = Tasks(gang.crashes.append)
            gang.launches[host] = Launch(context, tasks, gang.on_event, lambda _: None)
        try:
            await until(lambda: len(gang.of(events.Prepared)) == 2)
            gang.launches[HEAD].perform(actions.StartLauncher())
            yield gang
        finally:
            for launch in gang.launches.values():
                launch.perform(actions.Release())
            await until(lambda: len(gang.of(events.Released)) == 2)
    assert gang.crashes == []


@in_loop
async def test_each_rank_gets_its_worker_its_gpu_and_its_hosts_log_and_nothing_is_left(tmp_path):
    async with launched(tmp_path) as gang:
        another = shared_memory.SharedMemory(create=True, size=1)  # of the same kind of name
        await gang.serve()
        titles = [gang.process(rank).cmdline()[0] for rank in range(4)]
        assert titles == [f"VLLM::Worker_PP{pp}_TP{tp}" for pp in (0, 1) for tp in (0, 1)]
        request = GetLog(kind="output", rank=3, generation=1, older=False, offset=0)
        log = await until(
            lambda: log_parts.read(tmp_path / WORKER / "g1", request, "", {}, is_over=False).text
        )
        assert "rank 3 has device b" in log
        keepers = {gang.process(0).parents()[3], gang.process(2).parents()[2]}
        processes = [each for keeper in keepers for each in keeper.children(recursive=True)]
        files = mapped_files(processes)
        assert len(files) == 6
        files += gang.launches[HEAD].context.scratch.temporary.iterdir()
        assert len(files) > 6
        assert gang.of(events.Faulted) == []

        assert gang.launches[WORKER].kill(3)
        assert await gang.first_fault() == ("rank-killed", 3, Weight.KILLED)
    another.unlink()  # which fails if it has gone
    assert list(filter(is_there, [*processes, *files])) == []


@pytest.mark.filterwarnings("ignore:subprocess .* is still running")
@in_loop
async def test_successors_in_a_load_find_the_workers_and_their_files(tmp_path):
    async with launched(tmp_path) as gang:
        await gang.replace_daemons()
        await gang.serve()
        workers = [gang.process(rank) for rank in range(4)]
        files = mapped_files([*workers, *workers[0].parents()[:2], workers[2].parent()])
        await gang.replace_daemons()
        await until(lambda: len(gang.of(events.RankStarted)) == 8)
        assert [gang.process(rank) for rank in range(4)] == workers
        assert gang.launches[WORKER].kill(3)
        assert await gang.first_fault() == ("rank-killed", 3, Weight.KILLED)
    assert (len(files), list(filter(is_there, [*workers, *files]))) == (6, [])


@pytest.mark.parametrize(
    ("rank", "parents", "number", "verdict"),
    [
        (1, 0, signal.SIGKILL, ("rank-killed", 1, Weight.KILLED)),
        (3, 0, signal.SIGTERM, ("rank-exited", 3, Weight.CRASH)),  # with status 0
        (0, 1, signal.SIGKILL, ("engine-core-dead", 0, Weight.KILLED)),
        (0, 0, signal.SIGUSR1, ("executor-crashed", 0, Weight.CRASH)),  # it stays alive
    ],
)
@in_loop
async def test_a_fault_has_its_rank_and_cause(tmp_path, rank, parents, number, verdict):
    async with launched(tmp_path) as gang:
        await gang.serve()
        worker = gang.process(rank)
        [worker, *worker.parents()][parents].send_signal(number)
        assert await gang.cause(verdict[-1]) == verdict


@in_loop
async def test_a_worker_whose_exit_code_the_kernel_has_lost_gets_it_from_the_log(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("trtd._runtime.rank_monitor._KeptProcess.exit_code", lambda _: None)
    monkeypatch.setattr("trtd._runtime.fault_reporter._CODE_LOOKS", 1000)
    async with launched(tmp_path) as gang:
        await gang.serve()
        gang.process(3).kill()
        assert await gang.first_fault() == ("rank-killed", 3, Weight.KILLED)


@in_loop
async def test_of_workers_that_are_found_dead_together_the_log_names_the_first(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("trtd._runtime.fault_reporter._CODE_LOOKS", 1000)
    async with launched(tmp_path) as gang:
        await gang.serve()
        first, second = gang.process(3), gang.process(2)
        (keeper := first.parents()[2]).suspend()  # as a busy host would
        try:
            first.terminate()
            await until(lambda: not first.is_running())
            second.terminate()
            await until(lambda: not is_there(second))
        finally:
            keeper.resume()
        await until(lambda: any(each.rank in (2, 3) for each in gang.of(events.Faulted)))
        assert next(each.rank for each in gang.of(events.Faulted) if each.rank in (2, 3)) == 3


@in_loop
async def test_an_engine_core_that_is_found_dead_with_its_server_is_the_cause(tmp_path):
    async with launched(tmp_path) as gang:
        await gang.serve()
        core, server, _, keeper = gang.process(0).parents()[:4]
        keeper.suspend()
        try:
            await until(lambda: keeper.status() == psutil.STATUS_STOPPED)
            core.kill()
            await until(lambda: not is_there(server))
        finally:
            keeper.resume()
        assert await gang.cause(Weight.KILLED) == ("engine-core-dead", 0, Weight.KILLED)


@contextlib.asynccontextmanager
async def draining(folder, **keys):
    """Yield the gang in a drain, with a stream that is held until `gang.switches.resume()`."""
    switches = HttpSwitches(folder / "switches")
    env = {"STAND_IN_SWITCHES": switches.folder}
    async with launched(folder, env=env, **keys) as gang, aiohttp.ClientSession() as session:
        await gang.serve()
        gang.switches, head = switches, gang.launches[HEAD]
        head.perform(actions.SetProbing(on=False))
        switches.hang()
        url = f"http://{HEAD}:{head.context.spec.ports.http}/v1/completions"
        body = {"model": "llama", "prompt": "Count", "stream": True}
        async with session.post(url, json=body, headers={"Connection": "close"}) as gang.stream:
            head.perform(actions.DrainRequests())
            yield gang


@in_loop
async def test_in_a_drain_the_kill_of_one_of_the_heads_workers_cuts_no_stream(tmp_path):
    async with draining(tmp_path) as gang:
        log = gang.launches[HEAD].log_folder / "rank0.log"
        await until(lambda: "draining in-flight requests" in log.read_text())
        gang.process(1).kill()
        await until(lambda: any(each.rank == 1 for each in gang.of(events.Faulted)))
        assert max(each.weight for each in gang.of(events.Faulted)) < Weight.LOST


@in_loop
async def test_several_api_servers_get_their_signal_only_after_the_last_answer(
    tmp_path, monkeypatch
):
    looks, to_port = [], connections.to_port
    monkeypatch.setattr(connections, "to_port", lambda *at: looks.append(at) or to_port(*at))
    async with draining(tmp_path, server_args=["--api-server-count=2"]) as gang:
        looks.clear()
        await until(lambda: len(looks) > 2)
        assert gang.of(events.Faulted) == []
        gang.switches.resume()
        assert '"finish_reason": "length"' in await gang.stream.text()
        await until(lambda: gang.of(events.StepDone))


@in_loop
async def test_a_frozen_worker_is_named_and_its_state_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("trtd._runtime.stack_dump._NATIVE_TOOLS", ())
    async with launched(tmp_path) as gang:
        await gang.serve()
        (worker := gang.process(3)).suspend()
        await until(lambda: worker.status() == psutil.STATUS_STOPPED)
        gang.launches[WORKER].perform(actions.SaveStacks())
        assert await gang.first_fault() == ("inference-hang", 3, Weight.LOST)
        await until(lambda: gang.of(events.StepDone))
        saved = (tmp_path / WORKER / "g1/rank3-state.log").read_text()
        assert saved.startswith(f"== the worker process, pid {worker.pid}\n")
