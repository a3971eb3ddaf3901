"""The shell around the state machines: it feeds them events and performs their actions."""

import asyncio
import collections
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping

import msgspec

from trtd._aio import Tasks, with_timeout
from trtd._core import actions, events, node, targets
from trtd._core.checkpoint import resuming
from trtd._core.config import HEARTBEAT, RESTART_GRACE, Config, endpoints_of
from trtd._core.member import state as member_state
from trtd._core.messages import Outcome
from trtd._core.targets import LaunchConfig
from trtd._core.view import View
from trtd._daemon import protocol, staging
from trtd._daemon.checkpointer import Checkpointer, ShellState
from trtd._daemon.gpu_guard import GpuGuard
from trtd._daemon.launch_manager import LaunchManager
from trtd._daemon.mesh_manager import MeshManager
from trtd._daemon.protocol import Status
from trtd._daemon.snapshot_cache import SnapshotCache
from trtd._daemon.store import Store
from trtd._daemon.supervisor import Supervisor
from trtd._daemon.surveys import Surveys
from trtd._findings import Finding, TrtdError
from trtd._host import builds, gpus, locks
from trtd._mesh.keys import ClusterKey
from trtd._planning.inventory import Gpu, Inventory
from trtd._runtime.launch import Launch
from trtd._servers.registry import server_for
from trtd._servers.snapshot import ModelSnapshot
from trtd._spec.schema import Spec

_SEND_SECONDS = 0.2  # for the announcement of a restart to be sent


class Shell:
    """One daemon's state machines, together with all that they act on."""

    def __init__(
        self, spec: Spec, host: str, store: Store, tasks: Tasks, supervisor: Supervisor
    ) -> None:
        self.supervisor = supervisor
        self.spec = spec
        self.host = host
        self.store = store
        self.mesh_manager = self._new_mesh_manager(tasks)
        self.checkpointer = Checkpointer(spec, supervisor)
        inheritance = self.checkpointer.inheritance
        before = inheritance.shell if inheritance else None
        if before:
            store.launch_settings = {**store.launch_settings, **before.served_settings}
        self.snapshots = SnapshotCache(
            host,
            self._needed_launch_configs,
            store.launch_settings,
            before.launch_settings if before else None,
        )
        self.staged = dict(before.staged) if before else {}  # for reloads, by ticket
        self.runs = before.runs if before else ()  # of the reloads that this member coordinates
        self.has_resumed = asyncio.Event()  # set once the last daemon's snapshots are read again
        self._adopted: staging.StagedSettings | None = None  # the mesh takes up its key a bit later
        self.reload_followed_at = float("-inf")  # when a command here last asked about a reload
        self.launch_manager = LaunchManager(
            host,
            store,
            supervisor,
            tasks,
            emit=self.emit,
            warn=self.warn,
            on_released=self.reserve_again,
        )
        self.surveys = Surveys(self, tasks, may_find_old_ranks=not inheritance)
        self.copies: dict[str, Shell] = {}  # of replicas on this host, by their ids
        self.observers: list[Callable[[], None]] = []  # called after each change
        self.perform_for_reload: Callable[[actions.SendOrder | actions.UseStaged], None]
        self.perform_for_copies: Callable[[actions.CopyAction], None]
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        config = Config.of(spec, host, incarnation=store.incarnation, pid=os.getpid())
        config = dataclasses.replace(config, version=builds.VERSION, supervisor_pid=supervisor.pid)
        self.now = asyncio.get_running_loop().time  # monotonic, and the same as the tasks' timers
        now = self.now()
        self.node = self._new_node(config.at(time.time(), now), now)
        if inheritance:
            staged = {key: self.config_for(each.settings.spec) for key, each in self.staged.items()}
            self.node = resuming.resume(inheritance.node, self.node.config, staged, now)
            store.incarnation = self.node.config.incarnation
        self.last_node = self.node  # before the present step
        self._tasks = tasks
        self._queue: collections.deque[events.Event] = collections.deque()
        self._warnings: dict[str, tuple[Finding, ...]] = {}
        self.observers.append(lambda: self.warn("checkpoint", self.checkpointer.trouble))
        self._guard_gpus()

    async def announce_restart(self) -> None:
        """Have the peers and the keeper wait longer for the successor than after a crash."""
        self.emit(events.RestartAnnounced())
        if self.launch:
            self.launch.extend_lease(RESTART_GRACE + self.spec.timeouts.host)
        await asyncio.sleep(_SEND_SECONDS)

    def save(self) -> None:
        """Write the checkpoint, if anything in it has changed."""
        state = ShellState(
            host=self.host,
            settings=self._adopted or staging.StagedSettings(self.spec, self.mesh_manager.key),
            launch_settings=self.snapshots.in_use,
            served_settings=self.store.launch_settings,
            staged=dict(self.staged),
            runs=self.runs,
            corrections=self._warnings.get("overlay", ()),
        )
        with self._tasks.reporting():
            self.checkpointer.save(self.node, state)

    async def listen(self) -> None:
        """Listen on the mesh once its port is free. On a host with ranks, no survey does that."""
        while obstacles := await self.mesh_manager.listen():
            self.warn("mesh", *(each.as_warning() for each in obstacles))
            await asyncio.sleep(HEARTBEAT)
        self.warn("mesh")

    def start(self) -> None:
        self.store.remember(self.node.member.persistent)
        self._tasks.supervise(lambda: self.store.tell_of_damage(self.warn))
        self._tasks.supervise(lambda: self.store.keep(self.warn))
        self._tasks.supervise(self._tick)

    @property
    def launch_spec(self) -> Spec:
        """The spec for a launch: today's hosts and timeouts, and the revision's other settings."""
        return self.launch_manager.launch_spec(self.spec)

    @property
    def launch(self) -> Launch | None:
        return self.launch_manager.launch

    @property
    def secrets(self) -> Mapping[str, str]:
        return self.launch_manager.secrets

    @property
    def with_copies(self) -> list["Shell"]:
        """This shell, and those of its copies."""
        return [self, *self.copies.values()]

    def launches(self, replica: int | None = None) -> list[Launch]:
        """Return what runs on this host, of that replica or of any."""
        meant = (each for each in self.with_copies if replica in (None, each.spec.replica))
        return [each.launch for each in meant if each.launch]

    def occupied(self) -> staging.Occupied:
        """Return the GPUs and ports that are this deployment's, also between a copy's launches."""
        gpus = {gpu for each in self.node.member.copies for gpu in each.copy.gpus_on(self.host)}
        gpus |= {gpu.id for each in self.launches() for gpu in each.context.placement.gpus}
        heads = [each.launch_spec for each in self.copies.values() if each.spec.head == self.host]
        heads += (e.context.spec for e in self.launches() if e.context.layout.head == self.host)
        ports = {port for spec in heads for port in server_for(spec).ports(spec)}
        return staging.Occupied(frozenset(gpus), frozenset(ports))

    def snapshot_in_use(self) -> ModelSnapshot | None:
        """Return the snapshot of the target, or with no target that of the last launch."""
        inputs = self.launch.context.launch_inputs if self.launch else self.launch_manager.inputs
        last = inputs.snapshot if inputs else None
        if (target_config := self.node.member.target_config) is None:
            return last
        # A successor has only the keeper's outline, if the files have changed since the launch.
        is_launched = self.launch and last and last.revision == target_config.revision
        return self.snapshots.get(target_config.key) or (last if is_launched else None)

    def config_for(self, spec: Spec) -> Config:
        """Return what the state machines would be told of that spec."""
        old = self.node.config
        new = Config.of(spec, self.host, incarnation=old.incarnation, pid=old.pid)
        return new.with_daemon_of(old)

    def use_settings(self, settings: staging.StagedSettings) -> None:
        """Take up the spec of a reload that the state machines have committed."""
        self.spec, self._adopted = settings.spec, settings
        if self.launch:
            self.launch.use_timeouts(self.spec.timeouts)
        self.update_endpoints()
        self._tasks.start(self.surveys.refresh())
        for each in self.copies.values():
            each.use_limits(self.spec)

    def update_endpoints(self) -> None:
        """Tell the state machines the ports of the revision in use, whatever the spec says now."""
        spec = self.launch.context.spec if self.launch else self.launch_spec
        if (endpoints := endpoints_of(spec, self.host)) != self.node.config.endpoints:
            self.emit(events.EndpointsChanged(endpoints))

    def use_limits(self, of_member: Spec) -> None:
        """Give a copy the settings of a reload that need no launch."""
        timeouts, restarts = of_member.timeouts, of_member.restarts
        self.spec = dataclasses.replace(
            self.spec, timeouts=timeouts, restarts=restarts, waive=of_member.waive
        )
        if self.launch:
            self.launch.use_timeouts(timeouts)
        self.deliver(events.LimitsChanged(timeouts, restarts))

    async def ask(
        self,
        host: str,
        request: protocol.Request,
        seconds: float,
        *,
        trusted: bool = True,
        key: ClusterKey | None = None,
        asker: protocol.Asker | None = None,
    ) -> bytes:
        """Return another member's answer. Raises OSError if none has come in those seconds."""
        question = protocol.question(
            request,
            host=host,
            deployment=self.spec.name,
            trusted=trusted,
            seconds=seconds,
            asker=asker,
        )
        try:
            return await with_timeout(self.mesh_manager.ask(host, question, key), seconds)
        except asyncio.TimeoutError as error:
            raise OSError from error

    def view(self) -> View:
        return node.status(self.node, self.now())

    def status(self) -> Status:
        spec = self.spec
        return Status.of(self.view(), deployment=spec.name, spec=str(spec.path), host=self.host)

    async def whole_status(self, seconds: float) -> Status:
        """Return the status. For an outline, that is the leader's if it answers within so long."""
        status = self.status()
        if status.is_outline and status.leader:
            with contextlib.suppress(OSError, TrtdError):
                answer = await self.ask(status.leader, protocol.GetStatus(), seconds)
                whole = protocol.body_of(answer, Status)
                return msgspec.structs.replace(whole, spec=status.spec, host=status.host)
        return status

    async def inventory(self) -> Inventory | None:
        """Return a fresh inventory. A host with ranks returns the one from before their launch."""
        await self.surveys.refresh()
        return member_state.report(self.node.member, self.node.config).inventory

    def emit(self, event: events.Event) -> None:
        """Step the state machines with an event, and perform their actions before returning."""
        self._queue.append(event)
        if len(self._queue) > 1:
            return  # an action has caused it, and the loop below will come to it
        while self._queue and not self.outcome.done():
            try:
                self.last_node = self.node
                self.node, todo = node.step(self.node, self._queue[0], self.now())
            except Exception as error:  # noqa: BLE001 - the one failure that ends the daemon
                self.outcome.set_exception(error)
                return
            self._perform_all(each for each in todo if _precedes_checkpoint(each))
            self.save()
            self._perform_all(each for each in todo if not _precedes_checkpoint(each))
            self._queue.popleft()
        for observer in self.observers:
            with self._tasks.reporting():
                observer()

    def perform(self, action: actions.Action) -> None:
        match action:
            case actions.Send(host, message):
                self.mesh_manager.send(host, message)
            case actions.Dial(hosts):
                self.mesh_manager.dial(hosts)
            case actions.Survey(target_config):
                self.surveys.start(target_config)
            case actions.Prepare():
                self.launch_manager.prepare(self.spec, action)
            case actions.Release() if self.launch is None and (grant := self.node.member.grant):
                self.emit(events.Released(grant.generation))  # nothing was started, or is left
            case actions.Persist(persistent):
                self.store.remember(persistent)
                self.store_served_settings(persistent.served)
            case actions.Reserve(reserved):
                self._reserve(reserved)
            case actions.SendOrder() | actions.UseStaged():
                self.perform_for_reload(action)
            case actions.StartCopy() | actions.RetireCopy():
                self.perform_for_copies(action)
            case actions.Exit(outcome):
                self.outcome.set_result(outcome)
            case _ if self.launch and isinstance(action, actions.LaunchAction):
                self.launch.perform(action)

    def deliver(self, event: events.Event) -> None:
        """Emit an event from outside this shell. A copy's shell holds it back until it starts."""
        self.emit(event)

    def emit_with_copies(self, event: events.Event) -> None:
        """Emit an event that concerns the member and each of its copies."""
        for each in self.with_copies:
            each.deliver(event)

    def store_served_settings(self, served: Iterable[LaunchConfig]) -> None:
        """Store this host's settings for the launch configs that have served, for a rollback."""
        self.store.remember_settings(self.snapshots.settings(served))

    def reserve_again(self) -> None:
        """Take the GPUs' locks again, since an inherited keeper may have been their only holder."""
        self._reserve(self.node.member.locked_gpus)

    def warn(self, subject: str, *findings: Finding | None) -> None:
        """Replace the warnings about one subject. With no findings, withdraw them."""
        present = tuple(filter(None, findings))
        if self._warnings.get(subject, ()) != present:
            self._warnings[subject] = present
            self.emit(events.Warned(tuple(f for each in self._warnings.values() for f in each)))

    def _new_mesh_manager(self, tasks: Tasks) -> MeshManager:
        return MeshManager(self.host, tasks, self.emit)

    def _new_node(self, config: Config, now: float) -> node.Node:
        return node.start(config, self.store.persistent, now)

    def _guard_gpus(self) -> None:
        guard = GpuGuard(self._tasks, self.emit_with_copies, self.warn)

        def observe() -> None:
            of_copies = (each.node.member for each in self.copies.values())
            guard.observe(self.node.member, self.spec, of_copies)

        self.observers.append(observe)

    def _perform_all(self, todo: Iterable[actions.Action]) -> None:
        for action in todo:
            with self._tasks.reporting():
                self.perform(action)

    def _reserve(self, reserved: tuple[Gpu, ...]) -> None:
        """Hold the locks of just these GPUs. If another deployment has one, the launch says so."""
        settings = self.launch_spec.hosts[self.host]
        names = {gpus.lock_name(self.host, settings, gpu) for gpu in reserved}
        locks.release(keep=names)
        for name in names:
            locks.reserve(name)

    def _needed_launch_configs(self) -> set[str]:
        own = self.node.member
        configs = (*own.persistent.served, *(each.copy.launch_config for each in own.copies))
        return targets.needed(own.target) | {each.key for each in configs}

    async def _tick(self) -> None:
        while True:
            self.emit(events.Tick(time.time()))
            await asyncio.sleep(HEARTBEAT)


def _precedes_checkpoint(action: actions.Action) -> bool:
    """Whether the checkpoint relies on this action. All others must find it written.

    The checkpoint names the settings in use. And it may leave out ranks that a copy has taken over
    only once that copy's own checkpoint has them.
    """
    is_takeover = isinstance(action, actions.StartCopy) and action.takes_over
    return is_takeover or isinstance(action, actions.UseStaged)
