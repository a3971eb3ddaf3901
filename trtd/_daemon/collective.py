"""A daemon's share of the collective test. The state machines know nothing of it."""

import asyncio

from trtd._collective import lead
from trtd._collective.messages import Order, Progress
from trtd._collective.part import Part
from trtd._collective.result import Result
from trtd._daemon.shell import Shell
from trtd._findings import TrtdError, refusal
from trtd._host.tasks import Tasks
from trtd._plan.layout import Layout


class Collective:
    def __init__(self, shell: Shell, tasks: Tasks, ask: lead.Ask) -> None:
        self._shell = shell
        self._tasks = tasks
        self._ask = ask
        self._leading: asyncio.Task[None] | None = None
        self._result: Result | None = None
        self._part: Part | None = None
        self._changed = asyncio.Event()
        shell.observers.append(self._changed.set)

    def start(self) -> None:
        """A test that is running serves this caller too."""
        if self._leading and not self._leading.done():
            return
        self._result = None
        self._leading = self._tasks.start(self._lead())

    def result(self) -> Result | None:
        if self._leading is None:
            raise _refusal("The head has started again since the test began.")
        return self._result

    async def obey(self, order: Order) -> Progress:
        part, shell = self._part, self._shell
        if part is None or part.generation != order.generation:
            if order.end:
                return Progress(released=True)
            if shell.supplies is None or (part and not part.is_over):
                raise _refusal("It is not ready for a test, or is still in another.", shell.host)
            part = self._part = Part(
                shell.launch_spec, shell.host, shell.supplies, order, self._tasks
            )
        return await part.obey(order)

    async def _lead(self) -> None:
        if layout := await self._layout():
            self._result = await lead.run(layout, self._ask)
        else:
            error = _refusal(f"There is no plan to test. {self._shell.view().summary}")
            self._result = Result(findings=error.findings)

    async def _layout(self) -> Layout | None:
        """A model that keeps failing is the usual reason to test, and has no plan between tries."""
        while head := self._shell.node.head:
            layout = head.gang.layout if head.gang else head.plan.layout
            if layout or head.stranded:
                return layout
            self._changed.clear()
            await self._changed.wait()
        return None


def _refusal(message: str, where: str = "") -> TrtdError:
    remedy = "Mend what `trtctl status` shows, and try again."
    return refusal("collective-failed", message, remedy, where)
