"""The daemon's side of the collective test. The state machines know nothing of it.

The NCCL test needs GPUs. It marks them as taken, which keeps them out of plans until it ends. A
launch that the head decided before it heard of that gets them at once, and the test ends.
"""

import asyncio

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._collective import coordinator
from trtd._collective.messages import HostProgress, Order
from trtd._collective.participant import Participant
from trtd._collective.result import Result
from trtd._core.head.state import Head, Leading
from trtd._daemon.shell import Shell
from trtd._findings import Finding, TrtdError, refusal
from trtd._host import gpu_readings, gpus
from trtd._planning.layout import HostPlacement, Layout
from trtd._planning.planner import plan
from trtd._servers.registry import launcher_for
from trtd._servers.snapshot import ModelOutline


class Collective:
    """Coordinates a test if this member is the head, and takes part in the head's."""

    def __init__(self, shell: Shell, tasks: Tasks, ask: coordinator.Ask) -> None:
        self._shell = shell
        self._tasks = tasks
        self._ask = ask
        self._leading: asyncio.Task[None] | None = None
        self._result: Result | None = None
        self._participant: Participant | None = None
        self._changed = asyncio.Event()
        shell.observers += [self._changed.set, self._give_way]

    def start(self) -> None:
        """Start a test. If one is running, its result serves this caller too."""
        if self._leading and not self._leading.done():
            return
        self._result = None
        self._leading = self._tasks.start(self._lead())

    def result(self) -> Result | None:
        """Return the test's result, or None while it runs."""
        if self._leading is None:
            raise _refusal("The head has started again since the test began.")
        if self._result is None and self._leading.done():
            raise _refusal("The test has failed in trtd itself. The head's log says how.")
        return self._result

    async def obey(self, order: Order) -> HostProgress:
        await self._shell.has_resumed.wait()
        participant, shell = self._participant, self._shell
        if participant is None or participant.generation != order.generation:
            if order.end:
                return HostProgress(released=True)
            inputs = shell.launch_manager.inputs
            if inputs is None or (participant and not participant.is_over):
                raise _refusal(
                    "This host is not ready for a test, or is still in another.", shell.host
                )
            if isinstance(inputs.model, ModelOutline):
                raise _refusal("This host no longer has the files of its model.", shell.host)
            if order.nccl and self._has_grant():
                return HostProgress(released=True, no_gpus=_IN_USE)
            participant = self._participant = Participant(
                shell.launch_spec, shell.host, inputs, order, self._tasks
            )
            if order.nccl:
                self._tasks.start(self._take_gpus(participant, order.layout.placement(shell.host)))
        return await participant.obey(order)

    async def _take_gpus(self, participant: Participant, placement: HostPlacement) -> None:
        shell = self._shell
        gpu_readings.forget()  # a drained host has only its last reading
        inventory = await shell.inventory()
        free = {gpu.id for gpu in inventory.free_gpus} if inventory else set()
        if not participant.needs_gpus:  # a launch has begun meanwhile
            return
        settings = shell.spec.hosts[shell.host]
        are_free = all(gpu.id in free for gpu in placement.gpus)
        if are_free and (held := gpus.hold_for_test(shell.host, settings, placement.gpus)):
            participant.use_gpus(held)
            await shell.inventory()  # so that the head hears of it
        else:
            participant.give_up_gpus(_NOT_FREE)

    def _give_way(self) -> None:
        if self._participant and self._participant.needs_gpus and self._has_grant():
            self._participant.give_up_gpus(_IN_USE)

    def _has_grant(self) -> bool:
        return any(each.node.member.grant for each in (self._shell, *self._shell.copies.values()))

    async def _lead(self) -> None:
        if not launcher_for(self._shell.launch_spec).uses_mpi:
            self._result = Result(findings=(_NO_MPI,))
        elif layouts := await self._layouts():
            self._result = await coordinator.run_each(layouts, self._ask)
        else:
            error = _refusal(f"There is no plan to test. {self._shell.view().summary}")
            self._result = Result(findings=error.findings)

    async def _layouts(self) -> list[Layout]:
        """Return the layout to test, or that of each replica. It waits for a plan that is due.

        A model that keeps failing is the usual reason to test, and has no plan between its tries.
        """
        while head := self._shell.node.head:
            if layouts := _planned(head):
                return layouts
            phase = head.phase
            if (
                phase.wait.shortage is not None
                if isinstance(phase, Leading)
                else head.unschedulable
            ):
                return self._with_drained_hosts(head)
            self._changed.clear()
            await self._changed.wait()
        return []

    def _with_drained_hosts(self, head: Head) -> list[Layout]:
        """Return the layout after a `resume`. A host may be drained to free GPUs for the test."""
        config = self._shell.node.config
        reports = head.membership.answering(config, self._shell.now())
        inventories = {host: each.inventory for host, each in reports.items() if each.inventory}
        layout = plan(inventories, head.membership.constraints(config)).layout
        return [layout] if layout else []


def _planned(head: Head) -> list[Layout]:
    """Return the head's layout, or a leader's one for each set of hosts that has a copy."""
    if isinstance(head.phase, Leading):
        layouts = (each.copy.layout for each in head.phase.copies if not each.is_retiring)
        return list({layout.hosts: layout for layout in layouts}.values())
    layout = head.gang.layout if head.gang else head.plan.layout
    return [layout] if layout else []


def _refusal(message: str, where: str = "") -> TrtdError:
    remedy = "Fix what `trtctl status` shows, and try again."
    return refusal(Cause.COLLECTIVE_FAILED, message, remedy, where)


_NO_MPI = Finding(
    cause=Cause.COLLECTIVE_SKIPPED,
    severity="note",
    message="The collective test was skipped: it runs under MPI, and this server has none.",
    remedy="Use `trtctl accept`, whose tokens pass through all ranks. To see NCCL's choice of "
    "network in `trtctl logs`, set NCCL_DEBUG to INFO in the spec's [env].",
)
_IN_USE = Finding(
    cause=Cause.NCCL_NOT_TESTED,
    severity="note",
    message="NCCL was not tested, since the model has the GPUs.",
    remedy="Run the test during a back-off, or stop the model with `trtctl drain HOST --force`, "
    "test, and `trtctl resume HOST`.",
)
_NOT_FREE = Finding(
    cause=Cause.NCCL_NOT_TESTED,
    severity="note",
    message="NCCL was not tested, since a planned GPU is no longer free.",
    remedy="See what holds it with `trtctl check`, and try again.",
)
