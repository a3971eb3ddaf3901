"""The head's side of the collective test: it gives each host orders until the ranks are done."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from trtd._collective import pairs
from trtd._collective.messages import HostProgress, Order
from trtd._collective.mpi_diagnosis import Evidence
from trtd._collective.nccl_diagnosis import NcclEvidence
from trtd._collective.result import Result
from trtd._findings import TrtdError, errors
from trtd._planning.layout import Layout
from trtd._planning.names import Generation

Ask = Callable[[str, Order], Awaitable[HostProgress]]
STEP_DEADLINE = 15.0
_INTERVAL = 0.2


async def run_each(layouts: Sequence[Layout], ask: Ask) -> Result:
    """Test one layout after another, until one fails. Of NCCL's results, the slowest counts."""
    results: list[Result] = []
    for layout in layouts:
        results.append(await run(layout, ask))
        if errors(results[-1].findings):
            break
    passed = (each.nccl for each in results if each.nccl)
    return Result(
        findings=tuple(dict.fromkeys(finding for each in results for finding in each.findings)),
        links=tuple(link for each in results for link in each.links),
        nccl=min(passed, key=lambda each: each.bus_bytes_per_second, default=None),
    )


async def run(layout: Layout, ask: Ask) -> Result:
    """Test MPI, and then NCCL if MPI works and the model would use NCCL."""
    mpi = await _Job(layout, ask, nccl=False).run()
    if errors(mpi.findings) or not layout.uses_nccl:
        return mpi
    nccl = await _Job(layout, ask, nccl=True).run()
    return msgspec.structs.replace(mpi, findings=mpi.findings + nccl.findings, nccl=nccl.nccl)


class _Job:
    """One launch of the MPI or the NCCL program on all hosts."""

    def __init__(self, layout: Layout, ask: Ask, *, nccl: bool) -> None:
        self._layout = layout
        self._ask = ask
        self._nccl = nccl
        # No real generation has the number 0, so none shares a file with it.
        self._generation = Generation(0, layout.head, time.time_ns() // 1000)
        self._progress = dict.fromkeys(layout.hosts, HostProgress())

    async def run(self) -> Result:
        try:
            return await self._follow()
        except TrtdError as error:
            return Result(findings=error.findings)
        finally:
            with contextlib.suppress(TrtdError):  # a host that is not told ends its part by itself
                await self._end()

    async def _follow(self) -> Result:
        for step, seconds in self._deadlines().items():
            deadline = time.monotonic() + seconds
            while not (evidence := self._evidence()).all_reached(step):
                if evidence.is_broken() or time.monotonic() >= deadline:
                    await self._round()  # to get every host's last state
                    return self._evidence().result()
                await self._round()
        return evidence.result()

    def _deadlines(self) -> dict[str, float]:
        if not self._nccl:
            return dict.fromkeys(("started", "joined", "reduced", "done"), STEP_DEADLINE)
        return {
            "started": 2 * STEP_DEADLINE,  # each host surveys its GPUs first
            "joined": STEP_DEADLINE,
            "tried": STEP_DEADLINE + pairs.ALL_DEADLINE,
            "done": STEP_DEADLINE + pairs.PAIR_DEADLINE * len(pairs.rounds(self._layout)),
        }

    def _evidence(self) -> Evidence:
        return (NcclEvidence if self._nccl else Evidence)(self._layout, self._progress)

    async def _end(self) -> None:
        deadline = time.monotonic() + STEP_DEADLINE
        while time.monotonic() < deadline and not all(p.released for p in self._progress.values()):
            await self._round(end=True)

    async def _round(self, *, end: bool = False) -> None:
        """Send each host its order, and keep its answer."""
        await asyncio.sleep(_INTERVAL)
        layout, progress = self._layout, self._progress
        launch = all(p.prepared and (p.has_gpus or not self._nccl) for p in progress.values())
        commands = progress[layout.head].commands

        async def order(host: str) -> None:
            wanted = Order(
                generation=self._generation,
                layout=layout,
                nccl=self._nccl,
                launch=launch,
                command=commands.get(host),
                end=end,
            )
            progress[host] = await self._ask(host, wanted)

        hosts = [host for host in layout.hosts if not progress[host].released]
        for outcome in await asyncio.gather(*map(order, hosts), return_exceptions=True):
            if outcome:
                raise outcome
