"""A simulated deployment with replicas, and the rules that hold for it at every moment."""

from dataclasses import replace

from tests.simulation.clock import Clock
from tests.simulation.network import LONGEST_DELAY, Network
from tests.simulation.referee import require
from tests.simulation.replicas.host import Daemon, Host, Settings
from trtd._core import events, incidents, node
from trtd._core.config import SILENCE
from trtd._planning.model_facts import Shape
from trtd._spec.schema import Restarts, Timeouts

_GLANCE = 0.1
_STALE = SILENCE + LONGEST_DELAY  # the oldest news on which a leader can act


class Referee:
    def __init__(self, world):
        self._world = world
        self._retired = set()

    def on_grant(self, host, new):
        for ranks in host.ranks:
            twice = set(ranks.placement.gpus) & set(new.placement.gpus)
            require(not twice, f"No GPU is granted twice, but one of {host.name} was.")
            slots = {(each.job.layout.head, each.job.copy.slot) for each in (ranks, new)}
            is_shared = len(slots) == 1 and new.job.layout.head == host.name
            require(not is_shared, f"A slot has one server, but one of {host.name} has two.")

    def on_retire(self, daemon, copy):
        """A copy that serves retires for its successor, or else while all other replicas serve."""
        world = self._world
        is_first = copy.id not in self._retired
        self._retired.add(copy.id)
        is_leaving = any(world.hosts[host].saved.drained for host in copy.layout.hosts)
        is_serving = any(job.copy.id == copy.id for job in world.ready)
        if not is_first or not is_serving or is_leaving or daemon.node.member.outcome:
            return
        recent = (job for job in world.jobs.values() if world.now - job.ready_at < _STALE)
        others = {job.copy.replica for job in recent if job.copy.id != copy.id}
        promised = min(world.least_wanted, world.fits) - 1
        require(
            copy.replica in others or len(others) >= promised,
            f"A planned change leaves {promised} replicas ready, but left {len(others)}.",
        )


class World:
    """Hosts h1, h2 and so on, and a model that needs `ranks` GPUs."""

    def __init__(self, hosts, replicas, *, ranks=2, gpus=1, seed=0):
        self.names = tuple(f"h{number + 1}" for number in range(hosts))
        self.shape = Shape(tp=1, pp=ranks, kind="other")
        self.shapes = {}  # of the revisions that have another
        self.settings = Settings(self.names, Timeouts(min_ready_time=5), replicas=replicas)
        self.least_wanted = replicas
        self.restarts = Restarts(max_backoff=8)
        self.load_time = (4.0, 8.0)
        self.drain_time = (0.05, 1.0)
        self.clock = Clock(seed)
        self.hosts = {name: Host(self, name, gpus) for name in self.names}
        self.network = Network(self.clock, self.hosts)
        self.referee = Referee(self)
        self.jobs, self.loads, self.incidents = {}, [], {}
        self.aborted = set()  # the ids of copies that were not let finish their requests
        self.least_ready = replicas
        self.seconds_deciding = 0.0

    @property
    def now(self):
        return self.clock.now

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.clock.run(_GLANCE)
            ready = self.ready
            for job in ready:
                job.ready_at = self.now
            self.least_ready = min(self.least_ready, len({job.copy.replica for job in ready}))

    def until(self, condition, within=300.0, rule="What was awaited comes"):
        """The seconds that it took."""
        start = self.now
        while not condition():
            require(self.now - start < within, f"{rule}, but did not in {within:g} s.")
            self.run(_GLANCE)
        return self.now - start

    def settle(self, within=300.0):
        """The jobs that serve, once as many do as fit and nothing else goes on."""
        self.until(self._is_settled, within, "The replicas come to serve, and nothing else runs")
        return sorted(self.ready, key=lambda job: job.copy.replica)

    def watch(self):
        """Begin to count the loads, and the least number of replicas that are ready."""
        self.loads, self.least_ready = [], len(self.ready)

    # What is so

    @property
    def daemons(self):
        return [host.daemon for host in self.hosts.values() if host.daemon]

    @property
    def running(self):
        return list({ranks.job: None for host in self.hosts.values() for ranks in host.ranks})

    @property
    def ready(self):
        return [job for job in self.running if job.is_ready]

    @property
    def leader(self):
        return next((each for each in self.daemons if each.node.head and not each.frozen), None)

    @property
    def fits(self):
        """How many copies the hosts that run could hold."""
        usable = [each.host for each in self.daemons]
        usable = [h for h in usable if not (h.saved.drained or h.condition or h.fails_loads)]
        gpus = len(self.hosts["h1"].gpus)
        if gpus >= self.shape.world_size:
            return len(usable) * (gpus // self.shape.world_size)
        return len(usable) * gpus // self.shape.world_size

    def status(self):
        return self.leader.status()

    def would_interrupt(self):
        return node.would_interrupt(self.leader.node, None)

    def note_incident(self, copy, incident):
        if incident:
            key = copy.replica, incident.generation
            self.incidents[key] = incidents.newer(self.incidents.get(key), incident)

    def _is_settled(self):
        wanted = min(self.settings.replicas, self.fits)
        if len(self.running) != wanted or len(self.ready) != wanted:
            return False
        views = [daemon.status() for daemon in self.daemons]
        targets = {daemon.node.member.target for daemon in self.daemons}
        is_agreed = all(not view.rollout and view.ready_replicas == wanted for view in views)
        return is_agreed and len(targets) == 1 and not any(t and t.on_trial for t in targets)

    # What can be done

    def start(self, *names):
        for name in names or self.names:
            if (host := self.hosts[name]).daemon is None:
                self.clock.note(name, "! starts")
                host.daemon = Daemon(self, host)
                self.network.reconnect(name)

    def tell(self, name, event):
        self.clock.note(name, f"! {event}")
        if daemon := self.hosts[name].daemon:
            daemon.emit(event)

    def cut_power(self, name):
        self.clock.note(name, "! loses power")
        if daemon := self.hosts[name].daemon:
            daemon.end(quietly=True)

    def interrupt_daemon(self, name, seconds, *, as_successor=True):
        """Have its daemon away for those seconds, and then carry on from its checkpoints."""
        if (daemon := self.hosts[name].daemon) and not daemon.frozen:
            self.clock.note(name, "! its daemon is away")
            daemon.frozen = True
            self.clock.after(
                seconds, lambda: daemon.alive and daemon.thaw(as_successor=as_successor)
            )

    def reload(self, revision=None, replicas=None):
        """The decision, if a leader has made one."""
        self.clock.note("operator", f"! reloads {revision} with {replicas} replicas")
        self.settings = replace(self.settings, replicas=replicas or self.settings.replicas)
        self.least_wanted = min(self.least_wanted, self.settings.replicas)
        for host in self.hosts.values():
            host.revision, host.settings = revision or host.revision, self.settings
        if (leader := self.leader) is None:
            return None
        leader.reloader.coordinate(0, lambda: None)
        self.run(3 * _GLANCE)
        return leader.node.commits.coordination.decision

    def roll_back(self):
        self.clock.note("operator", "! rolls back")
        if leader := self.leader:
            leader.reloader.roll_back()
            self.run(3 * _GLANCE)

    def restart(self):
        if leader := self.leader:
            self.tell(leader.name, events.RestartAsked())
            self.run(3 * _GLANCE)

    def drain(self, name):
        """As `trtctl drain` does without --force. Returns whether the leader has approved it."""
        if (leader := self.leader) is None:
            return False
        leader.emit(events.HostDrainProposed(name))
        if is_approved := node.is_drain_approved(leader.node, name):
            self.tell(name, events.HostDrainAsked(drained=True))
            self.run(3 * _GLANCE)
        return is_approved

    def split(self, side):
        others = [name for name in self.names if name not in side]
        self.clock.note("network", f"! splits {side} from the others")
        self.network.cut(side, others, ranks_too=True)
        self.network.cut(others, side, ranks_too=True)

    def heal(self):
        self.clock.note("network", "! heals")
        self.network.heal()
