"""Stand-ins for the processes of the copies' generations, of which a host may run several."""

from tests.simulation.job import finding
from trtd._core import actions, events
from trtd._core.config import PROBE_INTERVAL
from trtd._core.incidents import Weight

_SOON = (0.001, 0.05)


class Job:
    """One generation of one copy, on all its hosts."""

    def __init__(self, world, copy, generation, layout):
        self.copy, self.generation, self.layout = copy, generation, layout
        self.parts = {}
        self.is_launched = self.is_loaded = self.is_broken = False
        self.was_cut_short = True  # before its load had ended
        self.ready_at = float("-inf")  # when its head last said so
        self._world = world

    @property
    def flows(self):
        is_cut = self._world.network.parts_ranks(self.layout.hosts)
        return self.is_loaded and not self.is_broken and not is_cut

    @property
    def is_ready(self):
        """Whether a load balancer would send it requests, and they would be answered."""
        head = self.parts.get(self.layout.head)
        view = head.shell.node.member.view if head and self.flows else None
        return view is not None and view.state == "serving"

    def launch(self):
        if not self.is_launched:
            self.is_launched = True
            self._world.loads.append(self)
            for part in self.parts.values():
                self._world.clock.after(_SOON, part.start)
            self._world.clock.after(self._world.load_time, self._load)

    def crash(self, host=None, cause="rank-exited", weight=Weight.CRASH):
        if not self.is_broken:
            self.parts[host or self.layout.hosts[-1]].fault(cause, weight)
            self.abort(host or self.layout.hosts[-1])

    def abort(self, origin):
        """MPI ends the ranks that it can reach."""
        was_broken, self.is_broken = self.is_broken, True
        for host, part in self.parts.items() if self.is_launched and not was_broken else ():
            if host != origin and not self._world.network.parts_ranks((origin, host)):
                part.fault("rank-aborted", Weight.SECONDARY)

    def _load(self):
        world, revision = self._world, self.layout.revision
        self.was_cut_short = self.is_broken
        for host in self.layout.hosts:
            if world.hosts[host].fails_loads:
                self.crash(host, "engine-file-missing")
        if revision.startswith("bad"):
            self.crash()
        elif revision.startswith("brief"):
            world.clock.after((0.5, world.settings.timeouts.min_ready_time - 1), self.crash)
        self.is_loaded = True


class Ranks:
    """One host's part of a job. It answers each action as `trtd._runtime.launch.Launch` does."""

    def __init__(self, world, host, shell, generation, layout):
        self.shell, self.placement = shell, layout.placement(host.name)
        self._world, self._clock, self._host = world, world.clock, host
        key = shell.copy.id, generation
        if key not in world.jobs:
            world.jobs[key] = Job(world, shell.copy, generation, layout)
        self.job = world.jobs[key]
        world.referee.on_grant(host, self)
        self.job.parts[host.name] = self
        host.ranks.append(self)
        self._probing = None
        self._is_releasing = False
        failed = events.NotPrepared(generation, (finding("shm-too-small"),))
        prepared = failed if host.fails_prepares else events.Prepared(generation)
        self._clock.after(_SOON, self._emit, prepared)

    def perform(self, action):
        generation = self.job.generation
        match action:
            case actions.StartLauncher():
                self.job.launch()
            case actions.SetProbing(on):
                self._probing = object() if on else None
                self._clock.after(_SOON, self._probe, self._probing)
            case actions.SaveStacks():
                self._clock.after((0.05, 1.0), self._emit, events.StepDone(generation, "examine"))
            case actions.DrainRequests() if self.job.flows:
                drain_time = self._world.drain_time
                self._clock.after(drain_time, self._emit, events.StepDone(generation, "drain"))
            case actions.Release() if not self._is_releasing:
                self._is_releasing = True
                self.job.abort(self._host.name)
                self._clock.after((0.06, 0.3), self._release)

    def start(self):
        for rank in self.placement.ranks:
            self._emit(events.RankStarted(self.job.generation, rank, 1000 + rank))

    def fault(self, cause, weight):
        rank = self.placement.first_rank
        fault = events.Faulted(self.job.generation, finding(cause), weight, rank)
        if not self._is_releasing:  # it is told before the release, whenever that was asked for
            self._clock.after(_SOON, self.shell.emit, fault)

    def vanish(self, *, quietly):
        self._is_releasing = True
        self._host.ranks.remove(self)
        if quietly:
            self.job.is_broken = True
        self.job.abort(self._host.name)

    def _emit(self, event):
        if not self._is_releasing:
            self.shell.emit(event)

    def _probe(self, probing):
        if probing and probing is self._probing and not self._is_releasing:
            if self.job.flows and not self._host.daemon.frozen:
                self._emit(events.ProgressSeen(self.job.generation, counts_iterations=True))
            self._clock.after(PROBE_INTERVAL if self.job.is_loaded else 0.25, self._probe, probing)

    def _release(self):
        if self in self._host.ranks:
            self._host.ranks.remove(self)
            self.shell.ranks = None
            self.shell.emit(events.Released(self.job.generation))
