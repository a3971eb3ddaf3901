"""The shell around the state machines: it feeds them events and performs their actions."""

import asyncio
import collections
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import msgspec

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core import actions, events, node, targets
from trtd._core.checkpoint import resuming
from trtd._core.config import HEARTBEAT, RESTART_PATIENCE, Config, endpoints_of
from trtd._core.member import state as member_state
from trtd._core.member.grants import Grant
from trtd._core.messages import Outcome
from trtd._core.targets import LaunchConfig
from trtd._core.view import View
from trtd._daemon import log, protocol, staging
from trtd._daemon.checkpointer import Checkpointer, ShellState
from trtd._daemon.gpu_guard import GpuGuard
from trtd._daemon.mesh_manager import MeshManager
from trtd._daemon.protocol import Status
from trtd._daemon.snapshot_cache import SnapshotCache
from trtd._daemon.store import Store
from trtd._daemon.supervisor import Supervisor
from trtd._findings import Finding, TrtdError, errors
from trtd._host import builds, gpus, locks
from trtd._mesh.keys import ClusterKey
from trtd._planning.inventory import Gpu, Inventory
from trtd._runtime import handover, keeper_client
from trtd._runtime.launch import Launch
from trtd._runtime.launch_context import LaunchContext, Supervision
from trtd._servers.registry import server_for
from trtd._servers.snapshot import ModelSnapshot
from trtd._spec.schema import Spec
from trtd._survey import snapshots
from trtd._survey.surveyor import LaunchInputs

_FAREWELL_SECONDS = 0.2  # for the announcement of a restart to leave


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
        self.has_resumed = asyncio.Event()  # it has all that the last daemon had read of the model
        self._adopted: staging.StagedSettings | None = None  # the mesh takes up its key a bit later
        self.reload_followed_at = float("-inf")  # when a command here last asked about a reload
        self.launch: Launch | None = None
        self._heir: Shell | None = None  # the copy that has taken over the launch
        self.copies: dict[str, Shell] = {}  # of replicas on this host, by their ids
        self.secrets: Mapping[str, str] = {}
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
        self._surveying: asyncio.Task[None] | None = None
        # Whether ranks that an earlier daemon has killed may still be ending.
        self._inherits_ranks = not inheritance
        self.launch_inputs: LaunchInputs | None = None
        self._warnings: dict[str, tuple[Finding, ...]] = {}
        self.observers.append(lambda: self.warn("checkpoint", self.checkpointer.trouble))
        self._guard_gpus()

    async def resume(self) -> None:
        """Carry on from the last daemon's checkpoint, if there is one. Call it before `start`."""
        if (inheritance := self.checkpointer.inheritance) is None:
            self.has_resumed.set()
            return
        grant = self.node.member.grant
        lost = await self._attach(grant) if grant and grant.stage != "preparing" else None
        self.save()
        self._tasks.supervise(self.listen)
        self._tasks.start(self._read_models())
        for action in resuming.unfinished(self.node):
            if isinstance(action, actions.Prepare):
                self._tasks.start(self._prepare_again(action))
            elif isinstance(action, actions.StartCopy):
                self._perform(
                    action
                )  # its failure must end this daemon, as that of the member's does
            else:
                self._perform_all([action])
        if lost:
            self.emit(lost)
        self.warn("overlay", *(inheritance.shell.corrections if self.launch else ()))
        self._update_endpoints()

    async def announce_restart(self) -> None:
        """Have the peers and the keeper wait longer for the successor than after a crash."""
        self.emit(events.RestartAnnounced())
        if self.launch:
            self.launch.extend_lease(RESTART_PATIENCE + self.spec.timeouts.host)
        await asyncio.sleep(_FAREWELL_SECONDS)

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
        """Listen on the mesh as soon as its port is free. A survey does that only without ranks."""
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
        if self.launch_inputs is None:
            return self.spec
        return snapshots.for_launch(self.spec, self.launch_inputs.snapshot, self.host)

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
        launch_inputs = self.launch.context.launch_inputs if self.launch else self.launch_inputs
        last = launch_inputs.snapshot if launch_inputs else None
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
        self._update_endpoints()
        self._tasks.start(self._survey_anew())
        for each in self.copies.values():
            each.use_limits(self.spec)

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
            return await asyncio.wait_for(self.mesh_manager.ask(host, question, key), seconds)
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
        await self._survey_anew()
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

    def deliver(self, event: events.Event) -> None:
        """Emit an event that comes from outside this shell."""
        self.emit(event)

    def emit_with_copies(self, event: events.Event) -> None:
        """Emit an event that concerns the member and each of its copies."""
        for each in self.with_copies:
            each.deliver(event)

    def hand_launch_to(self, heir: "Shell") -> None:
        """Have a copy's shell carry on with this one's launch, and get its events."""
        heir.launch, heir.launch_inputs, heir.secrets = (
            self.launch,
            self.launch_inputs,
            self.secrets,
        )
        self.launch, self._heir = None, heir

    def reserve_again(self) -> None:
        """Take any of the GPUs' locks that an inherited keeper has held."""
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
                self._perform(action)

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
                self.emit(events.Released(grant.generation))  # nothing was started, or is left
            case actions.Persist(persistent):
                self.store.remember(persistent)
                self.store.remember_settings(self.snapshots.settings(persistent.served))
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

    def _prepare(self, action: actions.Prepare) -> None:
        assert self.launch_inputs  # a host without them reports an error, and so is in no plan
        context = LaunchContext(
            spec=self.launch_spec,
            host=self.host,
            generation=action.generation,
            layout=action.layout,
            launch_inputs=self.launch_inputs,
            log_root=self.store.log_root,
            supervisor=Supervision(
                pid=self.supervisor.pid,
                lifeline=self.supervisor.lifeline,
                run_folder=self.supervisor.run_folder,
            ),
        )
        self.launch = Launch(context, self._tasks, self._on_launch_event, self._on_logs_lost)
        if action.layout.head == self.host:
            gpus_per_node = action.layout.gpus_per_node
            found = tuple(context.server.corrections(context.launch_inputs.model, gpus_per_node))
            self.warn("overlay", *(each for each in found if each.severity != "note"))
            for each in found:
                if each.severity == "note":  # nothing needs doing, so it stays out of the status
                    log.finding(each, self.spec.replica)

    async def _attach(self, grant: Grant) -> events.Faulted | None:
        """Take over the ranks from their keeper. If they have gone unasked, return why."""
        kept = await handover.find(
            self.spec, self.host, grant.generation, self.supervisor.run_folder
        )
        if isinstance(kept, events.Faulted):
            return None if grant.stage == "releasing" else kept
        self.launch_inputs = kept.context.launch_inputs  # a survey comes before the next launch
        self.secrets = self.launch_inputs.secrets
        self.launch = Launch(
            kept.context, self._tasks, self._on_launch_event, self._on_logs_lost, kept
        )
        self.launch.use_timeouts(self.spec.timeouts)
        return None

    async def _prepare_again(self, action: actions.Prepare) -> None:
        """Prepare what the last daemon had only begun to. That takes a survey's launch inputs."""
        await self._survey(self.node.member.launch_config)
        grant, inputs = self.node.member.grant, self.launch_inputs
        if grant is None or (grant.generation, grant.stage) != (action.generation, "preparing"):
            return
        if inputs and inputs.snapshot.revision == action.layout.revision:
            self._prepare(action)
        else:
            self.emit(events.NotPrepared(action.generation, ()))

    async def _read_models(self) -> None:
        """Read the snapshots that the last daemon had, as far as their files are still there."""
        member = self.node.member
        needed = (member.launch_config, member.target.fallback if member.target else None)
        try:
            for each in filter(None, needed) if member.target or member.grant else ():
                with contextlib.suppress(TrtdError):
                    found = await staging.snapshot_of(partial(self.snapshots.find, self.spec, each))
                    self.snapshots.put(each.key, self.snapshots.get(each.key) or found)
                    inputs = self.launch_inputs
                    if inputs and inputs.snapshot.revision == found.revision:  # only its outline
                        self.launch_inputs = dataclasses.replace(inputs, snapshot=found)
        finally:
            self.has_resumed.set()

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

    def _on_launch_event(self, event: events.Event) -> None:
        if self._heir:
            self._heir._on_launch_event(event)
            return
        if isinstance(event, events.Warned):
            self.warn("launch", *event.warnings)
            return
        if isinstance(event, events.Released):
            self.launch = None
            self.reserve_again()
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
        own = self.occupied() if self.spec.replicas else staging.Occupied()
        survey, launch_config = await self.snapshots.survey(
            self.spec, target_config, conditions, rejected, own.ports
        )
        self.store.remember_settings(self.snapshots.settings(self.node.member.persistent.served))
        if survey.launch_inputs and not errors(survey.inventory.findings):
            self.launch_inputs = survey.launch_inputs
            self.secrets = {**self.secrets, **survey.launch_inputs.secrets}
            self._update_endpoints()
        inventory = survey.inventory
        if self.spec.replicas:  # the leader knows which GPUs its copies have
            inventory = staging.without_ranks(inventory, own.gpus | self.occupied().gpus)
        if _OLD_RANKS in conditions:  # it is they that hold the locks, and no other deployment
            inventory = msgspec.structs.replace(inventory, gpus=())
        self.emit(events.Surveyed(inventory, launch_config, survey.refusal))

    def _update_endpoints(self) -> None:
        """Tell the state machines the ports of the revision in use, whatever the spec says now."""
        spec = self.launch.context.spec if self.launch else self.launch_spec
        if (endpoints := endpoints_of(spec, self.host)) != self.node.config.endpoints:
            self.emit(events.EndpointsChanged(endpoints))


def _precedes_checkpoint(action: actions.Action) -> bool:
    """Whether the checkpoint relies on this action. All others must find it written.

    It names the settings in use, and gives up ranks only once a copy's own checkpoint has them.
    """
    is_takeover = isinstance(action, actions.StartCopy) and action.takes_over
    return is_takeover or isinstance(action, actions.UseStaged)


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
