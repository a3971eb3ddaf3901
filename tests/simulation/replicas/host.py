"""A host with replicas: the real state machines of its member and of each copy that it runs."""

import time
from dataclasses import dataclass, replace

import msgspec

from tests.simulation import reloader
from tests.simulation.job import finding
from tests.simulation.replicas.ranks import Ranks
from trtd._core import actions, copy_node, events, node
from trtd._core.checkpoint import resuming, saving
from trtd._core.config import HEARTBEAT, Config
from trtd._core.messages import ClusterIdentity
from trtd._core.persistent_state import PersistentState
from trtd._core.targets import LaunchConfig
from trtd._core.view import Endpoints
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.names import short_hash

_UNIX_TIME = 1.8e9


@dataclass(frozen=True)
class Settings(reloader.Settings):
    replicas: int = 1


class Host:
    def __init__(self, world, name, gpus):
        self.name = name
        self.gpus = tuple(Gpu(id=f"GPU-{name}-{index}", index=index) for index in range(gpus))
        self.revision = "first"  # what its spec leads to. It keeps the files of all others
        self.settings = world.settings
        self.condition = None  # a finding that a survey makes
        self.fails_loads = False
        self.fails_prepares = False  # which no survey foresees
        self.taken = set()  # the indexes of the GPUs that another deployment has
        self.has_other_server = False
        self.daemon = self.outcome = None
        self.ranks = []
        self.saved = PersistentState()
        self.incarnation = 0
        self._world = world

    @property
    def launch(self):
        return self.ranks or None

    @property
    def launch_config(self):
        return LaunchConfig(key=self.revision, revision=self.revision)

    def has_files(self, _launch_config):
        return True

    def inventory(self, launch_config, gpus=None):
        """Of a copy's `gpus`, or else of all, where those of this host's copies count as free."""
        copies = self.daemon.node.member.copies if self.daemon and gpus is None else ()
        own = {gpu for each in copies for gpu in each.copy.gpus_on(self.name)}
        return Inventory(
            gpus=tuple(
                msgspec.structs.replace(gpu, taken=gpu.index in self.taken and gpu.id not in own)
                for gpu in self.gpus
                if gpus is None or gpu.id in gpus
            ),
            shape=self._world.shapes.get(launch_config.revision, self._world.shape),
            revision=launch_config.revision,
            findings=(finding(self.condition),) if self.condition else (),
        )

    def next_incarnation(self):
        self.incarnation = max(self.incarnation + 1, int(self._world.now * 1000))
        return self.incarnation


class Shell:
    """A stand-in for the shell of one node."""

    def __init__(self, world, daemon):
        self.node = None
        self.dialled = ()
        self.alive = True
        self._world, self._clock, self._daemon = world, world.clock, daemon
        self._queue = []

    def status(self):
        return node.status(self.node, self._clock.now)

    def emit(self, event):
        if not (self.alive and self._daemon.alive):
            return
        if self._daemon.frozen:
            self._daemon.backlog.append((self.emit, event))
            return
        self._queue.append(event)
        if len(self._queue) > 1:
            return
        while self._queue and self.alive:
            started = time.process_time()
            self.node, todo = node.step(self.node, self._queue[0], self._clock.now)
            self._world.seconds_deciding += time.process_time() - started
            for action in todo:
                self.perform(action)
            self._queue.pop(0)
        if self.alive:
            self.on_change()

    def tick(self):
        if self._daemon.frozen:
            self._daemon.backlog.append((self.tick,))
        elif self.alive and self._daemon.alive:
            self.emit(events.Tick(_UNIX_TIME + self._clock.now))
            self._clock.after((HEARTBEAT, HEARTBEAT + 0.005), self.tick)

    def survey(self, launch_config, gpus=None):
        host = self._daemon.host
        launch_config = launch_config or host.launch_config
        found = events.Surveyed(host.inventory(launch_config, gpus), launch_config)
        self._clock.after((0.005, 0.1), self.emit, found)

    def restart(self):
        """Carry on from a checkpoint, as a daemon's successor does."""
        kind = saving.Checkpoint
        saved = msgspec.json.decode(msgspec.json.encode(saving.checkpoint(self.node)), type=kind)
        config = self.node.config.at(_UNIX_TIME + self._clock.now, self._clock.now)
        staged = {each.id: each.config for each in self.node.commits.tickets}
        self.node = resuming.resume(saved, config, staged, self._clock.now)


class CopyShell(Shell):
    def __init__(self, world, daemon, copy):
        super().__init__(world, daemon)
        self.copy = copy
        self.ranks = None
        self._told = None
        hosts = copy.layout.hosts
        config = replace(
            daemon.node.config,
            incarnation=daemon.host.next_incarnation(),
            hosts=hosts,
            identity=ClusterIdentity(deployment="model", digest=copy.id, text=""),
            replicas=None,
            is_copy=True,
            endpoints=Endpoints(http=f"{daemon.name}:{8000 + copy.slot}"),
        )
        config = config.at(_UNIX_TIME + world.now, world.now)
        self.node = copy_node.start(copy, config, daemon.node.member.persistent, world.now)
        world.clock.after(0, self.tick)

    def perform(self, action):
        world, daemon = self._world, self._daemon
        match action:
            case actions.Send(to, message):
                world.network.send(daemon, to, msgspec.structs.replace(message, copy=self.copy.id))
            case actions.Dial(hosts):
                self.dialled = hosts
                daemon.dial()
            case actions.Survey(launch_config):
                self.survey(launch_config, self.copy.gpus_on(daemon.name))
            case actions.Persist(persistent):
                world.note_incident(self.copy, persistent.incident)
            case actions.Prepare(generation, layout):
                self.ranks = Ranks(world, daemon.host, self, generation, layout)
            case actions.Exit():
                self.alive = False
                del daemon.copies[self.copy.id]
                daemon.dial()
                daemon.emit(events.CopyEnded(self.copy.id))
            case _ if isinstance(action, actions.LaunchAction) and self.ranks:
                self.ranks.perform(action)

    def on_change(self):
        highest = self._daemon.node.member.persistent.highest_generation
        self.node = copy_node.with_highest_generation(self.node, highest)
        state = copy_node.state_of(self.copy, self.node, self._clock.now)
        if state != self._told:
            if state.view and (not self._told or state.view != self._told.view):
                who = f"{self._daemon.name}/{self.copy.replica}"
                self._clock.note(who, f"{self.copy.id[:4]} {state.view.summary}")
            self._told = state
            self._daemon.emit(events.CopyChanged(self.copy.id, state))


class Daemon(Shell):
    def __init__(self, world, host):
        super().__init__(world, self)
        self.host, self.name = host, host.name
        self.frozen, self.backlog = False, []
        self.links, self.callers = {}, set()
        self.copies = {}
        self.settings, self.key = host.settings, host.settings.key
        self.incarnation = host.next_incarnation()
        self.reloader = reloader.Reloader(world, self, {})
        self._summary = None
        config = self.config_for(self.settings).at(_UNIX_TIME + world.now, world.now)
        self.node = node.start(config, host.saved, world.now)
        world.clock.after(0, self.tick)

    def config_for(self, settings):
        digest = short_hash(*settings.hosts, str(settings.replicas))
        return Config(
            host=self.name,
            incarnation=self.incarnation,
            pid=100,
            hosts=settings.hosts,
            constraints=PlacementConstraints(),
            identity=ClusterIdentity(deployment="model", digest=digest, text="its hosts"),
            timeouts=settings.timeouts,
            restarts=self._world.restarts,
            replicas=settings.replicas,
            slots=min(settings.replicas + 1, 8),
            endpoints=Endpoints(),
        )

    def rekey(self):
        """The key never changes here."""

    def emit(self, event):
        if isinstance(event, events.Received) and event.message.copy:
            if copy := self.copies.get(event.message.copy):
                copy.emit(event)
            return
        super().emit(event)
        if isinstance(event, events.LinkChanged):
            for copy in [each for each in self.copies.values() if event.host in each.dialled]:
                copy.emit(event)

    def dial(self):
        shells = (self, *self.copies.values())
        hosts = tuple(dict.fromkeys(host for each in shells for host in each.dialled))
        if hosts != tuple(self.links):
            self._world.network.dial(self, hosts)

    def perform(self, action):
        world = self._world
        match action:
            case actions.Send(to, message):
                world.network.send(self, to, message)
            case actions.Dial(hosts):
                self.dialled = hosts
                self.dial()
            case actions.Survey(launch_config):
                self.survey(launch_config)
            case actions.Persist(persistent):
                self.host.saved = persistent
            case actions.SendOrder() | actions.UseStaged():
                self.reloader.perform(action)
            case actions.StartCopy(copy) if copy.id not in self.copies:
                self._clock.note(self.name, f"> starts {copy.id[:4]} of replica {copy.replica}")
                self.copies[copy.id] = CopyShell(world, self, copy)
            case actions.RetireCopy(key, at_once) if key in self.copies:
                self._clock.note(self.name, f"> retires {key[:4]}")
                world.referee.on_retire(self, self.copies[key].copy)
                if at_once:
                    world.aborted.add(key)
                self.copies[key].emit(events.StopAsked(at_once))
            case actions.Exit(outcome):
                self.host.outcome = outcome
                self.end(quietly=False)

    def on_change(self):
        if (view := self.node.view) and view.summary != self._summary:
            self._summary = view.summary
            self._clock.note(self.name, f"leads: {view.summary}")

    def end(self, *, quietly):
        self.alive, self.host.daemon = False, None
        for ranks in list(self.host.ranks):
            ranks.vanish(quietly=quietly)

    def thaw(self, *, as_successor):
        """Run again. A successor has lost the messages, but a keeper has kept the ranks' news."""
        self.frozen, backlog, self.backlog = False, self.backlog, []
        if as_successor:
            lost = (events.Received, events.Surveyed)
            backlog = [each for each in backlog if not isinstance(each[-1], lost)]
            for shell in (*self.copies.values(), self):
                shell.restart()
                if shell is not self and shell.ranks:
                    shell.ranks.perform(actions.SetProbing(on=False))
                for action in resuming.unfinished(shell.node):
                    if not isinstance(action, actions.Prepare):
                        shell.perform(action)
        for call, *arguments in backlog:
            call(*arguments)
        self._world.network.reconnect(self.name)
