"""Runs the copies that the leader has given this host, each in a shell of its own."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import msgspec

from trtd._aio import Tasks
from trtd._core import actions, copy_node, events
from trtd._core.config import Config
from trtd._core.node import Node
from trtd._core.persistent_state import PersistentState
from trtd._core.replicas.copies import Copy, CopyState
from trtd._daemon import successor
from trtd._daemon.mesh_manager import MeshManager
from trtd._daemon.shell import Shell
from trtd._daemon.store import Store
from trtd._planning.inventory import Gpu
from trtd._runtime import logs
from trtd._spec.schema import CopySettings, HostSettings, Spec


class Copies:
    """Performs the member's actions on copies, and tells it what becomes of them."""

    def __init__(self, shell: Shell, tasks: Tasks) -> None:
        self._shell = shell
        self._tasks = tasks
        self._incarnation = 0
        self._starting: set[asyncio.Future[None]] = set()
        shell.perform_for_copies = self._perform

    async def resumed(self) -> None:
        """Return once each inherited copy has attached to its ranks. Raises what one has raised."""
        outcome: asyncio.Future[Any] = self._shell.outcome
        for started in list(self._starting):
            await asyncio.wait([started, outcome], return_when=asyncio.FIRST_COMPLETED)
        if outcome.done():
            outcome.result()

    def _perform(self, action: actions.CopyAction) -> None:
        shell = self._shell
        if isinstance(action, actions.RetireCopy):
            if running := shell.copies.get(action.copy):
                running.deliver(events.StopAsked(action.at_once))
            return
        # Each copy of a host has its own, since that tells their generations apart.
        self._incarnation = max(self._incarnation + 1, time.time_ns() // 1_000_000)
        copy, tasks = action.copy, Tasks(self._tasks.on_crash)
        shell.copies[copy.id] = started = CopyShell(copy, shell, self._incarnation, tasks)
        if action.takes_over:
            started.take_over()
        self._starting.add(started.has_started)
        started.has_started.add_done_callback(self._starting.discard)
        self._tasks.start(self._run(copy, started, tasks))

    async def _run(self, copy: Copy, started: "CopyShell", tasks: Tasks) -> None:
        shell = self._shell
        try:
            await successor.resume(started, tasks)
            started.start()
            await started.outcome
        except Exception as error:  # noqa: BLE001 - as in the member's own state machines
            if not shell.outcome.done():
                shell.outcome.set_exception(error)
            return
        finally:
            await tasks.cancel()
        started.checkpointer.remove()
        shell.mesh_manager.close_channel(copy.id)
        del shell.copies[copy.id]
        shell.emit(events.CopyEnded(copy.id))


class CopyShell(Shell):
    """The shell of one copy. The mesh, the disk, the GPUs' locks and NVML are the member's."""

    def __init__(self, copy: Copy, member: Shell, incarnation: int, tasks: Tasks) -> None:
        self._copy = copy
        self._member = member
        self._early: list[events.Event] | None = []  # until it has resumed
        self._told: CopyState | None = None
        self.has_started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        spec, store = _spec_of(copy, member.spec, member.host), _CopyStore(copy, member.store)
        store.incarnation = incarnation
        super().__init__(spec, member.host, store, tasks, member.supervisor)
        self.surveys.may_find_old_ranks = False  # those that run here are another copy's
        key = copy.launch_config.key
        if snapshot := member.snapshots.get(key):
            self.snapshots.put(key, snapshot)

    def take_over(self) -> None:
        """Carry on with the ranks that the member has had until now."""
        self.checkpointer.inheritance = None  # of a daemon that died in this very step
        self.node = copy_node.taken_over(self._copy, self.node.config, self._member.last_node)
        self._member.launch_manager.hand_over(self.launch_manager)
        self.save()
        if self.node.head:
            self.mesh_manager.dial(self._copy.layout.hosts[1:])

    def start(self) -> None:
        self.observers.append(self._tell_member)
        early, self._early = self._early or [], None
        for event in early:
            self.emit(event)
        self._tasks.supervise(self._tick)
        self.has_started.set_result(None)

    def deliver(self, event: events.Event) -> None:
        if self._early is None:
            self.emit(event)
        else:
            self._early.append(event)

    def _new_mesh_manager(self, _: Tasks) -> MeshManager:
        return self._member.mesh_manager.open_channel(self._copy.id, self.deliver)

    def _new_node(self, config: Config, now: float) -> Node:
        return copy_node.start(self._copy, config, self._member.node.member.persistent, now)

    def _guard_gpus(self) -> None:
        """Leave that to the member, which passes on what it finds."""

    def _reserve(self, _: tuple[Gpu, ...]) -> None:
        """Have the member hold the locks of all its copies' GPUs."""
        self._member.reserve_again()

    def _tell_member(self) -> None:
        of_member = self._member.node.member.persistent
        self.node = copy_node.with_highest_generation(self.node, of_member.highest_generation)
        state = copy_node.state_of(self._copy, self.node, self.now())
        if state == self._told or self.outcome.done():
            return
        self._told = state
        self._member.emit(events.CopyChanged(self._copy.id, state))


class _CopyStore(Store):
    """Keeps a copy's incidents and logs with the member's. The rest ends with the copy."""

    def __init__(self, copy: Copy, of_member: Store) -> None:
        super().__init__(of_member.folder)
        self.log_root = logs.root_of(of_member.folder, copy.replica)
        self.launch_settings = of_member.launch_settings
        self._replica = copy.replica
        self._of_member = of_member

    def remember(self, persistent: PersistentState) -> None:
        incident = persistent.incident
        if incident and incident != self.persistent.incident:
            own = msgspec.structs.replace(incident, replica=self._replica)
            self._of_member.add_incidents([own])
        self.persistent = persistent


def _spec_of(copy: Copy, spec: Spec, host: str) -> Spec:
    """Return the spec of a deployment that has just the copy's hosts, and no other layout."""
    layout = copy.layout
    gpus = tuple(gpu.id for gpu in layout.placement(host).gpus)
    return replace(
        spec,
        hosts={name: spec.hosts.get(name, HostSettings()) for name in layout.hosts},
        head=layout.head,
        ranks_per_host=layout.gpus_per_node,
        replicas=None,
        copy=CopySettings(id=copy.id, replica=copy.replica, slot=copy.slot, gpus=gpus),
    )
