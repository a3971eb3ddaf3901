"""The shell around the state machines: it feeds them events and performs their actions."""

import asyncio
import collections
import dataclasses
import os
import time
from collections.abc import Callable, Mapping

import msgspec

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core import actions, events, node, targets
from trtd._core.config import HEARTBEAT, Config, endpoints_of
from trtd._core.member import state as member_state
from trtd._core.messages import Outcome
from trtd._core.targets import LaunchConfig
from trtd._core.view import View
from trtd._daemon import log, protocol
from trtd._daemon.gpu_guard import GpuGuard
from trtd._daemon.mesh_manager import MeshManager
from trtd._daemon.protocol import Status
from trtd._daemon.snapshot_cache import SnapshotCache
from trtd._daemon.store import Store
from trtd._daemon.supervisor import Supervisor
from trtd._findings import Finding, errors
from trtd._host import builds, gpus, locks
from trtd._mesh.keys import ClusterKey
from trtd._planning.inventory import Gpu, Inventory
from trtd._runtime import keeper_client
from trtd._runtime.launch import Launch
from trtd._runtime.launch_context import LaunchContext
from trtd._servers.snapshot import ModelSnapshot
from trtd._spec.schema import Spec
from trtd._survey import snapshots
from trtd._survey.surveyor import LaunchInputs


class Shell:
    """One daemon's state machines, together with all that they act on."""

    def __init__(
        self, spec: Spec, host: str, store: Store, tasks: Tasks, supervisor: Supervisor
    ) -> None:
        self.supervisor = supervisor
        self.spec = spec
        self.host = host
        self.store = store
        self.mesh_manager = MeshManager(host, tasks, self.emit)
        self.snapshots = SnapshotCache(host, self._needed_launch_configs, store.launch_settings)
        self.launch: Launch | None = None
        self.copies: dict[str, Shell] = {}  # of replicas on this host, by their ids
        self.secrets: Mapping[str, str] = {}
        self.observers: list[Callable[[], None]] = []  # called after each change
        self.perform_for_reload: Callable[[actions.SendOrder | actions.UseStaged], None]
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        config = Config.of(spec, host, incarnation=store.incarnation, pid=os.getpid())
        config = dataclasses.replace(config, version=builds.VERSION, supervisor_pid=supervisor.pid)
        self.now = asyncio.get_running_loop().time  # monotonic, and the same as the tasks' timers
        now = self.now()
        self.node = node.start(config.at(time.time(), now), store.persistent, now)
        self._tasks = tasks
        self._queue: collections.deque[events.Event] = collections.deque()
        self._surveying: asyncio.Task[None] | None = None
        self._inherits_ranks = True  # from an earlier daemon, until they are seen to have ended
        self.launch_inputs: LaunchInputs | None = None
        self._warnings: dict[str, tuple[Finding, ...]] = {}
        gpu_guard = GpuGuard(tasks, self.emit, self.warn)
        self.observers.append(lambda: gpu_guard.observe(self.node.member, self.spec))

    def start(self) -> None:
        self.store.remember(self.node.member.persistent)
        self._tasks.supervise(lambda: self.store.tell_of_damage(self.warn))
        self._tasks.supervise(lambda: self.store.keep(self.warn))
        self._tasks.supervise(self._tick)

    @property
    def launch_spec(self) -> Spec:
        """The spec for a launch: today's hosts and timeouts, and the revision's other settings."""
        if self.launch_inputs is None:
            return self.spec
        return snapshots.for_launch(self.spec, self.launch_inputs.snapshot, self.host)

    def snapshot_in_use(self) -> ModelSnapshot | None:
        if target_config := self.node.member.target_config:
            return self.snapshots.get(target_config.key)
        launch_inputs = self.launch.context.launch_inputs if self.launch else self.launch_inputs
        return launch_inputs.snapshot if launch_inputs else None

    def config_for(self, spec: Spec) -> Config:
        """Return what the state machines would be told of that spec."""
        old = self.node.config
        new = Config.of(spec, self.host, incarnation=old.incarnation, pid=old.pid)
        return new.with_daemon_of(old)

    def use_spec(self, spec: Spec) -> None:
        """Take up the spec of a reload that the state machines have committed."""
        self.spec = spec
        self._update_endpoints()
        self._tasks.start(self._survey_anew())

    async def ask(
        self,
        host: str,
        request: protocol.Request,
        seconds: float,
        *,
        trusted: bool = True,
        key: ClusterKey | None = None,
    ) -> bytes:
        """Return another member's answer. Raises OSError if none has come in those seconds."""
        question = protocol.question(
            request, host=host, deployment=self.spec.name, trusted=trusted, seconds=seconds
        )
        try:
            return await asyncio.wait_for(self.mesh_manager.ask(host, question, key), seconds)
        except asyncio.TimeoutError as error:
            raise OSError from error

    def view(self) -> View:
        return node.status(self.node, self.now())

    def status(self) -> Status:
        spec = self.spec
        return Status.of(self.view(), deployment=spec.name, spec=str(spec.path), host=self.host)

    async def inventory(self) -> Inventory | None:
        """Return a fresh inventory. A host with ranks returns the one from before their launch."""
        await self._survey_anew()
        return member_state.report(self.node.member, self.node.config).inventory

    def emit(self, event: events.Event) -> None:
        """Step the state machines with an event, and perform their actions before returning."""
        self._queue.append(event)
        if len(self._queue) > 1:
            return  # an action has caused it, and the loop below will come to it
        while self._queue and not self.outcome.done():
            try:
                self.node, todo = node.step(self.node, self._queue[0], self.now())
            except Exception as error:  # noqa: BLE001 - the one failure that ends the daemon
                self.outcome.set_exception(error)
                return
            for action in todo:
                with self._tasks.reporting():
                    self._perform(action)
            self._queue.popleft()
        for observer in self.observers:
            with self._tasks.reporting():
                observer()

    def warn(self, subject: str, *findings: Finding | None) -> None:
        """Replace the warnings about one subject. With no findings, withdraw them."""
        present = tuple(filter(None, findings))
        if self._warnings.get(subject, ()) != present:
            self._warnings[subject] = present
            self.emit(events.Warned(tuple(f for each in self._warnings.values() for f in each)))

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Send(host, message):
                self.mesh_manager.send(host, message)
            case actions.Dial(hosts):
                self.mesh_manager.dial(hosts)
            case actions.Survey(target_config):
                self._surveying = self._tasks.supervise(lambda: self._survey(target_config))
            case actions.Prepare():
                self._prepare(action)
            case actions.Release() if self.launch is None and (grant := self.node.member.grant):
                self.emit(events.Released(grant.generation))  # `_prepare` failed at its start
            case actions.Persist(persistent):
                self.store.remember(persistent)
                self.store.remember_settings(self.snapshots.settings(persistent.served))
            case actions.Reserve(reserved):
                self._reserve(reserved)
            case actions.SendOrder() | actions.UseStaged():
                self.perform_for_reload(action)
            case actions.Exit(outcome):
                self.outcome.set_result(outcome)
            case _ if self.launch and isinstance(action, actions.LaunchAction):
                self.launch.perform(action)

    def _prepare(self, action: actions.Prepare) -> None:
        assert self.launch_inputs  # a host without them reports an error, and so is in no plan
        context = LaunchContext(
            spec=self.launch_spec,
            host=self.host,
            generation=action.generation,
            layout=action.layout,
            launch_inputs=self.launch_inputs,
            log_root=self.store.log_root,
        )
        self.launch = Launch(context, self._tasks, self._on_launch_event, self._on_logs_lost)
        if action.layout.head == self.host:
            gpus_per_node = action.layout.gpus_per_node
            found = tuple(context.server.corrections(context.launch_inputs.model, gpus_per_node))
            self.warn("overlay", *(each for each in found if each.severity != "note"))
            for each in found:
                if each.severity == "note":  # nothing needs doing, so it stays out of the status
                    log.finding(each)

    def _reserve(self, reserved: tuple[Gpu, ...]) -> None:
        """Hold the locks of just these GPUs. If another deployment has one, the launch says so."""
        settings = self.launch_spec.hosts[self.host]
        names = {gpus.lock_name(self.host, settings, gpu) for gpu in reserved}
        locks.release(keep=names)
        for name in names:
            locks.reserve(name)

    def _needed_launch_configs(self) -> set[str]:
        own = self.node.member
        return targets.needed(own.target) | {each.key for each in own.persistent.served}

    def _on_launch_event(self, event: events.Event) -> None:
        if isinstance(event, events.Warned):
            self.warn("launch", *event.warnings)
            return
        if isinstance(event, events.Released):
            self.launch = None
            self.warn("launch")
            self.warn("overlay")
        self.emit(event)

    def _on_logs_lost(self, error: OSError | None) -> None:
        self.warn("logs", _logs_lost(str(self.store.log_root), error) if error else None)

    async def _tick(self) -> None:
        while True:
            self.emit(events.Tick(time.time()))
            await asyncio.sleep(HEARTBEAT)

    async def _survey_anew(self) -> None:
        """Wait for a survey that begins after now. A host with ranks makes none.

        All who wait share the state machines' own, so that none queues ahead of a recovery.
        """
        if self._surveying:
            await asyncio.wait([self._surveying])
        self.emit(events.SurveyAsked())
        if self._surveying:
            await asyncio.wait([self._surveying])

    async def _survey(self, target_config: LaunchConfig | None) -> None:
        conditions, rolled_back = (
            await self.mesh_manager.listen(),
            self.node.member.persistent.rolled_back,
        )
        self._inherits_ranks &= keeper_client.has_ranks(self.spec.path, self.host)
        if self._inherits_ranks:
            conditions += (_OLD_RANKS,)
        rejected = rolled_back.rejected if rolled_back else ()
        survey, launch_config = await self.snapshots.survey(
            self.spec, target_config, conditions, rejected
        )
        self.store.remember_settings(self.snapshots.settings(self.node.member.persistent.served))
        if survey.launch_inputs and not errors(survey.inventory.findings):
            self.launch_inputs = survey.launch_inputs
            self.secrets = {**self.secrets, **survey.launch_inputs.secrets}
            self._update_endpoints()
        inventory = survey.inventory
        if _OLD_RANKS in conditions:  # it is they that hold the locks, and no other deployment
            inventory = msgspec.structs.replace(inventory, gpus=())
        self.emit(events.Surveyed(inventory, launch_config, survey.refusal))

    def _update_endpoints(self) -> None:
        """Tell the state machines the ports of the revision in use, whatever the spec says now."""
        spec = self.launch.context.spec if self.launch else self.launch_spec
        if (endpoints := endpoints_of(spec, self.host)) != self.node.config.endpoints:
            self.emit(events.EndpointsChanged(endpoints))


_OLD_RANKS = Finding(
    cause=Cause.RANKS_NOT_ENDED,
    message="Ranks that an earlier trtd of this deployment has killed are still ending.",
    remedy="Wait: a driver can take minutes to free a GPU. If `ps` shows them in state D for good, "
    "reboot the host.",
)


def _logs_lost(folder: str, error: OSError) -> Finding:
    return Finding(
        cause=Cause.STATE_UNWRITABLE,
        severity="warning",
        where=folder,
        message=f"The ranks' logs cannot be kept here: {error.strerror or 'it does not answer'}. "
        "They are in /dev/shm until the ranks end.",
        remedy="Free some room there, or make the folder writable.",
    )
