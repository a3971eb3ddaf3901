"""Stand-ins for a generation's processes: the MPI job as a whole, and each host's part in it."""

from dataclasses import dataclass

from trtd._core import actions, events
from trtd._core.config import PROBE_INTERVAL
from trtd._core.incidents import Weight
from trtd._findings import Finding

_SOON = (0.001, 0.05)


@dataclass
class Model:
    """How the ranks behave. Times are ranges, in seconds."""

    load: tuple[float, float] = (0.5, 2.0)
    drain: tuple[float, float] = (0.05, 1.0)
    teardown: tuple[float, float] = (0.02, 0.3)
    counts_iterations: bool = True
    crashes: bool = False  # its last rank, while loading
    bad_revisions: tuple[str, ...] = ()  # which do so always


def finding(cause, **more):
    return Finding(cause=cause, message=f"Simulated: {cause}.", remedy="Fix it.", **more)


def command_for(generation, host):
    return f"orted {generation} {host}"


class Job:
    def __init__(self, world, generation, layout):
        self.generation = generation
        self.layout = layout
        self.hosts = dict.fromkeys(layout.hosts)
        self.launches = {}
        self.launched_at = None
        self.loaded = False
        self.broken = False  # a process has gone
        self.hung = False
        self.frozen_rank = None
        self.probe_error = None
        self.progress_at = None  # when its head last saw some
        self._world = world
        self._clock = world.clock
        self._joined = set()
        self._aborted = False

    @property
    def flows(self):
        stands = self.broken or self.hung or self.frozen_rank is not None or self.probe_error
        return self.loaded and not stands and not self._world.network.parts_ranks(self.hosts)

    @property
    def has_begun_to_load(self):
        return len(self._joined) == len(self.hosts)

    def launch_of(self, rank):
        return self.launches[
            next(placement.host for placement in self.layout.placements if rank in placement.ranks)
        ]

    def join(self, host):
        """mpirun starts no rank before all its daemons have called back."""
        if host in self._joined:
            return
        self._joined.add(host)
        if len(self._joined) == len(self.hosts) and not self.broken:
            for launch in self.launches.values():
                self._clock.after(_SOON, launch.start_ranks)
            self._clock.after(self._world.model.load, self._load)

    def lose_rank(self, rank, cause, weight):
        launch = self.launch_of(rank)
        launch.fault(cause, weight, rank)
        self.abort(launch.placement.host)

    def abort(self, origin):
        """MPI ends the other ranks that it can reach, and their hosts tell of it in any order."""
        self.broken = True
        unseen = self._world.network.parts_ranks((origin, self.layout.head))
        if self._aborted or unseen or origin not in self._joined:
            return
        self._aborted = True
        for host, launch in self.launches.items():
            if self._world.network.parts_ranks((host, self.layout.head)):
                continue
            if host == self.layout.head:
                launch.fault("mpirun-exited", Weight.SECONDARY, None)
            elif host in self._joined:
                launch.fault("rank-aborted", Weight.SECONDARY, launch.placement.first_rank)

    def _load(self):
        model = self._world.model
        if (model.crashes or self.layout.revision in model.bad_revisions) and not self.broken:
            self.lose_rank(self.layout.shape.world_size - 1, "rank-exited", Weight.CRASH)
        for placement in self.layout.placements:
            if self._world.hosts[placement.host].fails_loads and not self.broken:
                self.lose_rank(placement.first_rank, "engine-file-missing", Weight.CRASH)
        self.loaded = True


class Launch:
    """It answers each action with the events that `trtd._runtime.launch.Launch` does."""

    def __init__(self, world, daemon, job):
        self.job = job
        self.placement = job.layout.placement(daemon.name)
        self.revision = daemon.surveyed_revision
        self.prepared = False
        self.examined = False
        self.drained = False
        self.releasing = False
        self.over = False
        self._world = world
        self._clock = world.clock
        self._daemon = daemon
        self._generation = job.generation
        self._probing = None
        self._untold = []
        self._kept = []  # what the keeper tells each new daemon
        self._clock.after(daemon.host.prepare_time, self._prepare)

    def perform(self, action):
        match action:
            case actions.StartLauncher() if self.job.launched_at is None:
                self.job.launched_at = self._clock.now
                self._clock.after(_SOON, self._start_mpirun)
            case actions.RunRemoteCommand():
                self._clock.after(_SOON, self.job.join, self.placement.host)
            case actions.SetProbing(on):
                self._probing = object() if on else None
                self._clock.after(_SOON, self._probe, self._probing)
            case actions.SaveStacks():
                self._clock.after((0.05, 1.0), self._examine)
            case actions.DrainRequests():
                self._clock.after(self._world.model.drain, self._drain)
            case actions.Release():
                self.releasing = True
                self.job.abort(self.placement.host)
                self._clock.after(self._world.model.teardown, self._release)

    def detach(self, lease):
        self._probing = None
        self._clock.after(lease, self._expire, self._daemon)

    def attach(self, daemon):
        self._daemon = daemon

    def tell_again(self):
        for event in list(self._kept):
            if not self.over:
                self._daemon.emit(event)

    def _expire(self, daemon):
        if self._daemon is daemon and not self.over and not self.releasing:
            self._clock.note(daemon.name, "! the lease of its ranks runs out")
            self.perform(actions.Release())

    def start_ranks(self):
        for rank in self.placement.ranks:
            self._emit(events.RankStarted(self._generation, rank, 1000 + rank))

    def fault(self, cause, weight, rank, told_after=_SOON):
        if not self.releasing:
            event = events.Faulted(self._generation, finding(cause), weight, rank)
            self._untold.append(event)
            self._kept.append(event)
            self._clock.after(told_after, self._tell, event)

    def _tell(self, event):
        if event in self._untold and not self.over:
            self._untold.remove(event)
            self._daemon.emit(event)

    def _emit(self, event):
        if not self.releasing and not self.over:
            if isinstance(event, events.RankStarted | events.RemoteCommandWanted):
                self._kept.append(event)
            self._daemon.emit(event)

    def _prepare(self):
        if obstacle := self._daemon.host.condition or self._daemon.host.hidden_condition:
            self._emit(events.NotPrepared(self._generation, (obstacle,)))
        else:
            self.prepared = True
            self._emit(events.Prepared(self._generation))

    def _start_mpirun(self):
        self.job.join(self.placement.host)
        for host in self.job.layout.hosts[1:]:
            command = command_for(self._generation, host)
            self._emit(events.RemoteCommandWanted(self._generation, host, command))

    def _probe(self, probing):
        if probing is None or probing is not self._probing or self.releasing or self.over:
            return
        # An address says nothing of the generation that answers there.
        head = self.job.layout.head
        there = self._world.hosts[head].launch
        job = there.job if there and there.job.layout.head == head else None
        reachable = not self._world.network.parts_ranks((head, self.placement.host))
        if job and job.loaded and reachable and not self._daemon.frozen:
            if job.flows:
                job.progress_at = self._clock.now if there is self else job.progress_at
                counts = self._world.model.counts_iterations
                self._emit(events.ProgressSeen(self._generation, counts))
            elif job.probe_error:
                self._emit(events.ProbeFailed(self._generation, job.probe_error))
        self._clock.after(PROBE_INTERVAL if self.job.loaded else 0.25, self._probe, probing)

    def _examine(self):
        self.examined = not self.releasing
        if (rank := self.job.frozen_rank) in self.placement.ranks:
            frozen = finding("inference-hang")
            self._emit(events.Faulted(self._generation, frozen, Weight.LOST, rank))
        self._emit(events.StepDone(self._generation, "examine"))

    def _drain(self):
        if self.drained:
            self._emit(events.StepDone(self._generation, "drain"))
        elif self.job.flows:
            self.drained = True
            self.job.lose_rank(0, "rank-exited", Weight.CRASH)
            self._clock.after(_SOON, self._emit, events.StepDone(self._generation, "drain"))

    def _release(self):
        if self.over:
            return
        if self._daemon.host.stuck:
            self._clock.after(1.0, self._release)
            return
        for event in list(self._untold):
            self._tell(event)
        self.over = True
        host = self._daemon.host
        host.launch, host.memory_free_at = None, self._clock.now + host.memory_lag
        self._daemon.emit(events.Released(self._generation))
