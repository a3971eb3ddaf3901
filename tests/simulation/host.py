"""A simulated host, and its daemon: the real state machines in a stand-in for the shell."""

import time
from dataclasses import dataclass

import msgspec

from tests.simulation.job import Launch, finding
from tests.simulation.reloader import Reloader, Settings
from trtd._core import actions, events, incidents, node
from trtd._core.checkpoint import resuming, saving
from trtd._core.checkpoint.format import Checkpoint
from trtd._core.config import HEARTBEAT, RESTART_GRACE, Config
from trtd._core.incidents import Weight
from trtd._core.messages import ClusterIdentity
from trtd._core.persistent_state import PersistentState
from trtd._core.targets import LaunchConfig
from trtd._core.view import Endpoints
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.names import short_hash

LONGEST_WRITE = 0.3
_UNIX_TIME = 1.8e9
_ROUTINE = (events.Tick, events.Received, events.ProgressSeen, events.LinkChanged, events.Surveyed)


@dataclass(frozen=True)
class Inheritance:
    """What a daemon has left in its supervisor's care."""

    checkpoint: bytes
    settings: Settings
    staged: dict
    origin: float  # of the host's monotonic clock


class Host:
    def __init__(self, world, name, gpus):
        self.name = name
        self.gpus = tuple(Gpu(id=f"GPU-{name}-{index}", index=index) for index in range(gpus))
        self.revision = "first"  # what its spec leads to
        self.kept_revisions = ()  # whose files it has too
        self.has_other_server = False  # its spec names another `tritonserver` than the one in use
        self.edited_settings = None  # if its files are not those that the world began with
        self.condition = None  # a finding that a survey makes
        self.hidden_condition = None  # one that only preparing runs into
        self.refusal = None
        self.prepare_time = (0.001, 0.05)
        self.stuck = False  # its processes outlive SIGKILL
        self.fails_loads = False  # its first rank crashes in each, as over a damaged file
        self.memory_lag = 0.0  # for which its GPUs' memory stays held after their ranks
        self.memory_free_at = 0.0
        self.reserved = ()  # the GPUs that its daemon keeps other deployments off
        self.skew = 0.0  # of its wall clock
        self.is_older = False  # its release has no supervisor, and ignores what it does not know
        self.daemon = None
        self.inheritance = None  # while its supervisor has no daemon
        self.launch = None
        self.outcome = None  # of its last daemon
        self.saved = PersistentState()
        self.saved_incarnation = 0
        self.incidents = {}  # every one that it has kept, by generation
        self._world = world

    @property
    def unix_time(self):
        return _UNIX_TIME + self._world.clock.now + self.skew

    @property
    def settings(self):
        return self.edited_settings or Settings(self._world.names, self._world.timeouts)

    @property
    def launch_config(self):
        """The one that its spec leads to."""
        constraints = self._world.constraints
        return LaunchConfig(key=self.revision, revision=self.revision, constraints=constraints)

    def has_files(self, launch_config):
        return launch_config.revision in (self.revision, *self.kept_revisions)

    def inventory(self, launch_config, held=0):
        gone = None if self.has_files(launch_config) else finding("revision-changed")
        return Inventory(
            gpus=tuple(msgspec.structs.replace(gpu, held=held) for gpu in self.gpus),
            shape=self._world.shape,
            revision=launch_config.revision,
            findings=tuple(filter(None, [self.refusal, self.condition, gone])),
        )

    def lose_daemon(self):
        """Its supervisor stays, and so do its ranks until their lease runs out."""
        daemon = self.daemon
        if self.is_older:
            self.end_daemon(quietly=False)
            return
        daemon.alive = False
        self._world.referee.on_death(daemon)
        self.daemon, self.inheritance, self.reserved = None, daemon.inheritance(), ()
        if self.launch:
            extra = RESTART_GRACE if daemon.has_announced else 0
            self.launch.detach(lease=0.9 * self._world.timeouts.host + extra)

    def end_daemon(self, *, quietly):
        """Its supervisor and its ranks end too. A power cut ends them with no word to anyone."""
        if self.daemon:
            self.daemon.alive = False
            self._world.referee.on_death(self.daemon)
        self.inheritance = None
        if launch := self.launch:
            launch.over = launch.job.broken = True
            if not quietly:
                launch.job.abort(self.name)
        self.daemon = self.launch = None
        self.reserved = ()


class Daemon:
    def __init__(self, world, host):
        self.host = host
        self.name = host.name
        self.alive = True
        self.frozen = False
        self.running_since = world.clock.now
        self.links = {}  # the hosts that it dials, each with the daemon that it has reached there
        self.callers = set()
        self.surveyed_revision = None
        self.incarnation = max(int(host.unix_time * 1000), host.saved_incarnation + 1)
        self._world = world
        self._clock = world.clock
        self._origin = self._clock.random.uniform(0, 1e5)  # of its monotonic clock
        self._backlog = []
        self._summary = None
        self.has_announced = False
        self.last_act = None  # is called in place of the rest of its next step with actions
        inheritance, host.inheritance = host.inheritance, None
        self.is_successor = inheritance is not None
        self.settings = inheritance.settings if inheritance else host.settings
        self.key = self.settings.key
        self.reloader = Reloader(world, self, inheritance.staged if inheritance else {})
        if inheritance:
            saved = msgspec.json.decode(inheritance.checkpoint, type=Checkpoint)
            self.incarnation, self._origin = saved.incarnation, inheritance.origin
        config = self.config_for(self.settings).at(host.unix_time, self._now)
        if inheritance:
            staged = {
                ticket: self.config_for(new) for ticket, (new, _) in inheritance.staged.items()
            }
            self.node = resuming.resume(saved, config, staged, self._now)
        else:
            self.node = node.start(config, host.saved, self._now)
        self.checkpoint = saving.checkpoint(self.node)
        self.checkpoints_written = 1
        self._remember(self.node.member.persistent)
        self._clock.after(0, self._tick)

    def inheritance(self):
        written = msgspec.json.encode(self.checkpoint)
        return Inheritance(written, self.settings, dict(self.reloader.staged), self._origin)

    def resume(self):
        """Attach to the ranks, and do what the daemon before may have left undone."""
        host, grant = self.host, self.node.member.grant
        if grant and grant.stage == "preparing":
            self.surveyed_revision = grant.layout.revision
            if host.launch:
                host.launch.over, host.launch = True, None
        if host.launch:
            host.launch.attach(self)
        for action in resuming.unfinished(self.node):
            self._perform(action, is_repeat=True)
        if host.launch:
            host.launch.tell_again()
        elif grant and grant.stage != "releasing":
            self.emit(events.Faulted(grant.generation, finding("host-lost"), Weight.LOST))

    @property
    def _now(self):
        return self._origin + self._clock.now

    def status(self):
        return node.status(self.node, self._now)

    def config_for(self, settings):
        hosts = " ".join(settings.hosts)
        return Config(
            host=self.name,
            incarnation=self.incarnation,
            pid=100,
            hosts=settings.hosts,
            constraints=self._world.constraints,
            identity=ClusterIdentity(
                deployment="model", digest=short_hash(hosts), text="its hosts"
            ),
            timeouts=settings.timeouts,
            restarts=self._world.restarts,
            gives_up=self._world.gives_up,
            endpoints=Endpoints(http=f"{self.name}:8000"),
        )

    def rekey(self):
        """A new key is a new mesh, with none of the old connections."""
        if self.frozen:
            self._backlog.append((self.rekey,))
        elif self.alive and self.key != self.settings.key:
            self.key, self.callers = self.settings.key, set()
            self._world.network.rekeyed(self)

    def thaw(self):
        self.frozen, self.running_since = False, self._clock.now
        backlog, self._backlog = self._backlog, []
        for call, *arguments in backlog:
            call(*arguments)

    def emit(self, event):
        if not self.alive:
            return
        if self.frozen:
            self._backlog.append((self.emit, event))
            return
        if self.host.is_older and isinstance(event, events.Received):
            event = events.Received(msgspec.structs.replace(event.message, away_for=0.0))
        if not isinstance(event, _ROUTINE):
            self._clock.note(self.name, f"< {_brief(event)}")
        before, started = self.node, time.process_time()
        self.node, todo = node.step(before, event, self._now)
        self._world.seconds_deciding += time.process_time() - started
        self._world.referee.on_step(self, before, event, todo)
        if (view := self.node.view) and view.summary != self._summary:
            self._summary = view.summary
            self._clock.note(self.name, view.summary)
        self._act(todo)

    def _act(self, todo):
        """As the shell does: what only changes memory, then the checkpoint, then the rest."""
        for action in [each for each in todo if isinstance(each, actions.UseStaged)]:
            self._perform(action)
            todo.remove(action)
        last, self.checkpoint = self.checkpoint, saving.checkpoint(self.node, self.checkpoint)
        self.checkpoints_written += self.checkpoint is not last
        is_cut_short = self.last_act and todo and self.checkpoint is not last
        for action in todo[: self._clock.random.randrange(len(todo))] if is_cut_short else todo:
            self._perform(action)
        if is_cut_short and self.alive:
            self.last_act()

    def _tick(self):
        if self.frozen:
            self._backlog.append((self._tick,))
        elif self.alive:
            self.emit(events.Tick(self.host.unix_time))
            self._clock.after((HEARTBEAT, HEARTBEAT + 0.005), self._tick)

    def _perform(self, action, *, is_repeat=False):
        world, host = self._world, self.host
        match action:
            case actions.Send(to, message):
                world.network.send(self, to, message)
            case actions.Persist(persistent):
                self._remember(persistent)
            case actions.Reserve(gpus):
                host.reserved = gpus
            case actions.Survey(launch_config):
                self._survey(launch_config)
            case actions.SendOrder() | actions.UseStaged():
                world.referee.on_action(self, action)
                self.reloader.perform(action)
            case actions.Dial(hosts):
                said = "leads on" if is_repeat else "leads" if hosts else "leads no more"
                self._clock.note(self.name, f"> {said}")
                world.network.dial(self, hosts)
            case _:
                self._clock.note(self.name, f"> {_brief(action)}")
                world.referee.on_action(self, action, is_repeat=is_repeat)
                if isinstance(action, actions.Prepare):
                    job = world.job_of(action.generation, action.layout)
                    host.launch = job.launches[self.name] = Launch(world, self, job)
                elif isinstance(action, actions.Exit):
                    self.flush()
                    host.outcome = action.outcome
                    host.end_daemon(quietly=False)
                elif host.launch:
                    host.launch.perform(action)
                elif isinstance(action, actions.Release) and (grant := self.node.member.grant):
                    self._clock.after(0, self.emit, events.Released(grant.generation))

    def _survey(self, target_config):
        host = self.host
        launch_config = target_config or host.launch_config
        held = 1 << 30 if self._clock.now < host.memory_free_at else 0
        inventory = host.inventory(launch_config, held)
        event = events.Surveyed(inventory, launch_config, (host.refusal,) if host.refusal else ())
        self._clock.after(self._world.survey_time, self._surveyed, event)

    def _surveyed(self, event):
        self.surveyed_revision = event.inventory.revision
        self.emit(event)

    def _remember(self, persistent):
        if persistent.incident:
            kept, generation = self.host.incidents, persistent.incident.generation
            kept[generation] = incidents.newer(kept.get(generation), persistent.incident)
        self._clock.after((0.001, LONGEST_WRITE), self.flush)

    def flush(self):
        if self.alive:
            self.host.saved = self.node.member.persistent
            self.host.saved_incarnation = self.incarnation


def _brief(item):
    words = [type(item).__name__]
    for name, value in vars(item).items():
        if name == "generation":
            words.append(f"{value.number}@{value.head}")
        elif name == "finding":
            words.append(value.cause)
        elif name in ("ticket", "obeyed", "rank", "step", "on", "drained", "host"):
            words.append(f"{name}={value}")
    return " ".join(words)
