"""A stand-in for all that a launch runs: the keeper, mpirun and the servers. It starts no process.

It takes the actions and gives the events of `trtd._runtime.launch.Launch`. A rank "loads" by
reading its engine file, and the model's answer is a digest of what all its ranks have read.
"""

import asyncio
import contextvars
import hashlib
import itertools
import zipfile
from dataclasses import dataclass

from trtd._aio import Tasks, in_thread
from trtd._causes import Cause
from trtd._core import actions, events
from trtd._core.config import PROBE_INTERVAL
from trtd._core.incidents import Weight
from trtd._findings import Finding, TrtdError
from trtd._runtime import faults, keeper_lease, logs
from trtd._servers.registry import launcher_for

SERVER = "stand-in-server"  # any other program exits at once
_FAULT_FILE = "tensorrt_llm/1/stand-in-load-error"
_LOAD_SECONDS = 0.5
_PIDS = itertools.count(1 << 23)  # above any real one


def answer_of(folder):
    """Return what ranks answer once they have loaded the engines in `folder`/engine."""
    return _answer(map(_load, sorted(folder.glob("engine/rank*.engine"))))


def break_model(repository, error):
    """Change the model's files, and so its revision, to one whose last rank fails to load."""
    (repository / _FAULT_FILE).write_text(error)


@dataclass
class Rank:
    number: int
    pid: int
    launch: "StandInLaunch"
    weights: str | None = None  # once it has loaded


class StandInRanks:
    """The ranks of one deployment on all its hosts, which a test may look at, kill or hold up."""

    def __init__(self):
        self.launches = []  # those that are not yet released
        self.loads = 0  # that rank 0 has begun
        self.drains = 0  # that have let rank 0's requests finish
        self.output = ""  # what each rank logs as it starts
        self.damaged_hosts = set()  # on which no rank loads
        self.holds_loads = False  # while it is set, no load ends
        self.holds_drains = False  # likewise
        self.is_hung = False  # the generation that serves gives no token

    def running(self, generation=None):
        return [
            rank
            for launch in self.launches
            for rank in launch.ranks.values()
            if generation in (None, launch.context.generation.number)
        ]

    def find(self, status, number):
        pid = status["ranks"][number]["pid"]
        (rank,) = [each for each in self.running() if each.pid == pid]
        return rank

    def kept(self, spec, host, generation, _run_folder):
        """Return what `handover.find` does, with the launch itself in place of its keeper."""
        for launch in self.launches:
            if (launch.context.host, launch.context.generation) == (host, generation):
                return launch
        fault = faults.of_lease(launcher_for(spec))
        return events.Faulted(generation, fault.finding, fault.weight)

    def end(self, host, keep=()):
        for launch in list(self.launches):
            if launch.context.host == host and launch.context.generation not in keep:
                launch.vanish()

    def answer_at(self, endpoint):
        for launch in list(self.launches):
            context = launch.context
            is_there = endpoint == f"{context.host}:{context.spec.ports.http}"
            if is_there and 0 in launch.ranks and (answer := launch.answer()):
                return answer
        raise ConnectionRefusedError(f"No model answers at {endpoint}.")


class StandInLaunch:
    """One generation on one host."""

    probe_latency = None

    def __init__(self, all_ranks, context, owner, emit, _on_logs_lost):
        self.context = context
        self.log_folder = logs.folder_of(context.log_root, context.generation.number)
        self.ranks = {}  # those that are alive
        self._all = all_ranks
        self._generation = context.generation
        self._told = []  # all that a successor is told again
        self._running = None  # the ranks' task, which is no daemon's
        self._lease = None
        self._extension = 0.0
        self.use_timeouts(context.spec.timeouts)
        self.attach(owner, emit)
        all_ranks.launches.append(self)
        self._tasks.start(self._prepare())

    def attach(self, owner, emit):
        if self._lease:
            self._lease.cancel()
        self._owner = owner
        self._emit = emit
        self._tasks = Tasks(owner.on_crash)
        self._probing = None
        self._untold = asyncio.Queue()  # so that this host's own task tells of each
        for event in self._told:
            self._untold.put_nowait(event)
        self._tasks.start(self._report())
        return self

    def detach(self):
        """Go on without a daemon, until the lease runs out."""
        if self._lease:
            self._lease.cancel()
        seconds, self._extension = max(self._lease_seconds, self._extension), 0.0
        self._lease = asyncio.get_running_loop().call_later(seconds, self.vanish)

    def use_timeouts(self, timeouts):
        self._lease_seconds = keeper_lease.length(timeouts.host)

    def extend_lease(self, seconds):
        self._extension = seconds

    def perform(self, action):
        match action:
            case actions.StartLauncher():
                for host in self.context.layout.hosts:
                    self._tell(events.RemoteCommandWanted(self._generation, host, "stand-in"))
            case actions.RunRemoteCommand() if self._running is None:
                self._running = contextvars.Context().run(asyncio.create_task, self._run_ranks())
            case actions.SetProbing(on):
                if self._probing:
                    self._probing.cancel()
                self._probing = self._tasks.start(self._probe()) if on else None
            case actions.SaveStacks():
                self._tell(events.StepDone(self._generation, "examine"))
            case actions.DrainRequests():
                self._tasks.start(self._drain())
            case actions.Release():
                self._owner.start(self._release())

    def kill(self, rank):
        if is_here := rank in self.ranks:
            self._fail(rank, Cause.RANK_KILLED, "was killed by SIGKILL", Weight.KILLED)
        return is_here

    def vanish(self):
        """End the ranks with no word to the daemon. As under MPI, the other hosts' end too."""
        self._end_keeper()
        if self.ranks:
            self.ranks.clear()
            self._abort_the_rest()

    def answer(self):
        weights = {n: rank.weights for each in self._gang() for n, rank in each.ranks.items()}
        ordered = [weights.get(number) for number in range(self.context.layout.shape.world_size)]
        return _answer(ordered) if all(ordered) and not self._all.is_hung else None

    def _end_keeper(self):
        if self in self._all.launches:
            self._all.launches.remove(self)
        for pending in filter(None, (self._running, self._lease)):
            pending.cancel()

    def _gang(self):
        return [each for each in self._all.launches if each.context.generation == self._generation]

    def _tell(self, event):
        self._told.append(event)
        self._untold.put_nowait(event)

    async def _prepare(self):
        try:
            await in_thread(self.context.launch_inputs.snapshot.intact)
        except TrtdError as error:
            self._emit(events.NotPrepared(self._generation, error.findings))
        else:
            self._emit(events.Prepared(self._generation))

    async def _run_ranks(self):
        for number in self.context.placement.ranks:
            rank = self.ranks[number] = Rank(number, next(_PIDS), self)
            if self._all.output:
                self.log_folder.mkdir(parents=True, exist_ok=True)
                logs.path_of(self.log_folder, logs.rank_log(number)).write_text(self._all.output)
            self._tell(events.RankStarted(self._generation, number, rank.pid))
        if 0 in self.ranks:
            self._all.loads += 1
            self._all.is_hung = False
        await asyncio.sleep(_LOAD_SECONDS)
        while self._all.holds_loads:  # noqa: ASYNC110 - the test's thread sets it
            await asyncio.sleep(_LOAD_SECONDS)
        for number, rank in list(self.ranks.items()):
            try:
                rank.weights = self._read_weights(number)
            except (OSError, zipfile.BadZipFile) as error:
                self._fail(number, Cause.MODEL_LOAD_FAILED, f"failed: {error}", Weight.CRASH)
                return

    async def _drain(self):
        while self._all.holds_drains:  # noqa: ASYNC110 - the test's thread sets it
            await asyncio.sleep(_LOAD_SECONDS)
        self._all.drains += self.ranks.pop(0, None) is not None
        self._tell(events.StepDone(self._generation, "drain"))

    def _read_weights(self, rank):
        context, model = self.context, self.context.launch_inputs.model
        if context.spec.server != "triton":
            return f"{model.location} {rank}"
        is_last = rank == context.layout.shape.world_size - 1
        if not context.spec.tritonserver.endswith(SERVER):
            raise OSError(f"{context.spec.tritonserver} is no server")
        if context.host in self._all.damaged_hosts:
            raise OSError("the host is damaged")
        if is_last and (fault := model.repository / _FAULT_FILE).exists():
            raise OSError(fault.read_text())
        return _load(model.engines[0].tree.root / f"rank{rank}.engine")

    async def _probe(self):
        while True:
            if self.answer():
                self._emit(events.ProgressSeen(self._generation, True))
            await asyncio.sleep(PROBE_INTERVAL / 2)

    def _fail(self, rank, cause, what, weight):
        self._end(rank, cause, what, weight)
        self._abort_the_rest()

    def _abort_the_rest(self):
        for launch in self._gang():
            for rank in list(launch.ranks):
                launch._end(rank, Cause.RANK_ABORTED, "ended with the others", Weight.SECONDARY)

    def _end(self, rank, cause, what, weight):
        del self.ranks[rank]
        message = f"The stand-in for rank {rank} {what}."
        finding = Finding(cause=cause, message=message, remedy="Nothing: it is a stand-in.")
        self._tell(events.Faulted(self._generation, finding, weight, rank))

    async def _report(self):
        while True:
            self._emit(await self._untold.get())

    async def _release(self):
        self.ranks.clear()
        await self._tasks.cancel()
        while not self._untold.empty():
            self._emit(self._untold.get_nowait())
        self._end_keeper()
        self._emit(events.Released(self._generation))


def _load(engine):
    with zipfile.ZipFile(engine) as archive:
        return " ".join(f"{each.CRC:x}" for each in archive.infolist())


def _answer(weights):
    return hashlib.sha256("\n".join(weights).encode()).hexdigest()[:12]
