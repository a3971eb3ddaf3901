"""Makes the surveys that the state machines order, and gives them the inventory."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

import msgspec

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core import events
from trtd._core.node import Node
from trtd._core.targets import LaunchConfig
from trtd._daemon import staging
from trtd._daemon.launch_manager import LaunchManager
from trtd._daemon.mesh_manager import MeshManager
from trtd._daemon.snapshot_cache import SnapshotCache
from trtd._findings import Finding, errors
from trtd._runtime import keeper_client
from trtd._spec.schema import Spec

_OLD_RANKS = Finding(
    cause=Cause.RANKS_NOT_ENDED,
    message="Ranks that an earlier trtd of this deployment has killed are still ending.",
    remedy="Wait: a driver can take minutes to free a GPU. If `ps` shows them in state D for good, "
    "reboot the host.",
)


class _Shell(Protocol):
    """What a survey uses of its shell."""

    host: str
    spec: Spec
    node: Node
    mesh_manager: MeshManager
    launch_manager: LaunchManager
    snapshots: SnapshotCache

    def emit(self, event: events.Event) -> None: ...
    def occupied(self) -> staging.Occupied: ...
    def store_served_settings(self, served: Iterable[LaunchConfig]) -> None: ...
    def update_endpoints(self) -> None: ...


class Surveys:
    """One shell's surveys."""

    def __init__(self, shell: _Shell, tasks: Tasks, *, may_find_old_ranks: bool) -> None:
        self.may_find_old_ranks = may_find_old_ranks  # killed by an earlier daemon, but not gone
        self._shell = shell
        self._tasks = tasks
        self._running: asyncio.Task[None] | None = None

    def start(self, target_config: LaunchConfig | None) -> None:
        self._running = self._tasks.supervise(lambda: self.run(target_config))

    async def refresh(self) -> None:
        """Wait for a survey that begins after now. A host with ranks makes none.

        The state machines order it, and all callers share it. So no caller delays a recovery.
        """
        if self._running:
            await asyncio.wait([self._running])
        self._shell.emit(events.SurveyAsked())
        if self._running:
            await asyncio.wait([self._running])

    async def run(self, target_config: LaunchConfig | None) -> None:
        """Survey the host for that launch config, keep the launch inputs, and emit `Surveyed`."""
        shell = self._shell
        conditions = await shell.mesh_manager.listen()
        self.may_find_old_ranks &= keeper_client.has_ranks(shell.spec.path, shell.host)
        if self.may_find_old_ranks:
            conditions += (_OLD_RANKS,)
        rolled_back = shell.node.member.persistent.rolled_back
        rejected = rolled_back.rejected if rolled_back else ()
        own = shell.occupied() if shell.spec.replicas else staging.Occupied()
        survey, launch_config = await shell.snapshots.survey(
            shell.spec, target_config, conditions, rejected, own.ports
        )
        shell.store_served_settings(shell.node.member.persistent.served)
        if survey.launch_inputs and not errors(survey.inventory.findings):
            shell.launch_manager.use_inputs(survey.launch_inputs)
            shell.update_endpoints()
        inventory = survey.inventory
        if shell.spec.replicas:  # the leader knows which GPUs its copies have
            inventory = staging.without_ranks(inventory, own.gpus | shell.occupied().gpus)
        if _OLD_RANKS in conditions:  # those hold the GPUs' locks, so blame no other deployment
            inventory = msgspec.structs.replace(inventory, gpus=())
        shell.emit(events.Surveyed(inventory, launch_config, survey.refusal))
