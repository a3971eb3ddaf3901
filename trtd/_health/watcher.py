"""Looks for signs that rank 0 works: a token, or while that is slow, counters that move."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from trtd._gang.config import PROBE_INTERVAL
from trtd._health import counters
from trtd._health.counters import Activity, Counters, Pipeline, Progress
from trtd._health.errors import ProbeError
from trtd._host import network
from trtd._host.background import in_thread
from trtd._model.repository import Model
from trtd._plan.ranks import ALL_ADDRESSES, listen_address
from trtd._spec.schema import Spec

if TYPE_CHECKING:
    from trtd._health.probe import Prober

_KNOCK_INTERVAL = 0.02  # Triton opens its ports only once the models have loaded
_COUNTER_INTERVAL = 0.4  # longer than TensorRT-LLM takes to publish an iteration
_LONGEST_ITERATION = 2.0
_BUSY = re.compile(r"maximum queue size|queue is full|Request timeout expired", re.IGNORECASE)


class Watcher:
    def __init__(self, spec: Spec, head: str, host: str, model: Model) -> None:
        self._ports = spec.ports
        self._probe = model.probe
        self._pipeline = _pipeline(model)
        self._is_head = head == host
        self._has_counters = False
        self.server_name = listen_address(spec, head)
        if self.server_name == ALL_ADDRESSES:
            self.server_name = "127.0.0.1" if self._is_head else head
        self.counts_iterations = False
        self.latency: float | None = None  # of the last token, in seconds

    async def watch(self) -> AsyncGenerator[str | None, None]:
        """None for each sign of progress, and each error of the probe. A full queue is neither."""
        make_prober = await in_thread(_prober_class)  # while the model loads
        prober = make_prober(await self._open_address(), self._ports.grpc, self._probe)
        asking: asyncio.Task[None] | None = None
        clock = asyncio.get_running_loop().time
        try:
            while True:
                asked_at, asking = clock(), asyncio.create_task(_ask_until_admitted(prober))
                progress = Progress()  # anew, since the last probe has moved the counters itself
                while not (await asyncio.wait([asking], timeout=_COUNTER_INTERVAL))[0]:
                    if await self._has_moved(progress):
                        yield None
                if isinstance(error := asking.exception(), ProbeError):
                    yield str(error)
                else:
                    asking.result()
                    await self._note_token(clock() - asked_at)
                    yield None
                await asyncio.sleep(max(asked_at + PROBE_INTERVAL - clock(), 0))
        finally:
            if asking:
                asking.cancel()
            await prober.close()

    async def activity(self) -> Activity:
        """Whether the model has work. It takes a few seconds to tell."""
        if self.counts_iterations:
            # Its counter stands still in a stall too, and a token shows that there is none.
            await self._wait_for_answer()
            await asyncio.sleep(_COUNTER_INTERVAL)
        before = await self._read()
        await asyncio.sleep(_LONGEST_ITERATION)
        if before and (after := await self._read()):
            return counters.activity(before, after)
        return Activity.BUSY if self._has_counters else Activity.UNKNOWN

    async def _wait_for_answer(self) -> None:
        """A refusal will do: Triton gives one once it has stopped its models."""
        with contextlib.suppress(ProbeError, OSError):
            address = await in_thread(lambda: network.resolve(self.server_name))
            prober = (await in_thread(_prober_class))(address, self._ports.grpc, self._probe)
            try:
                await _ask_until_admitted(prober)
            finally:
                await prober.close()

    async def _note_token(self, latency: float) -> None:
        if self.latency is None:
            await self._read()  # to learn whether there is an iteration counter
        self.latency = latency

    async def _has_moved(self, progress: Progress) -> bool:
        if self.latency is None and self._is_head:
            return False  # only a token makes a model ready
        found = await self._read()
        return found is not None and progress.note(found)

    async def _read(self) -> Counters | None:
        found = await in_thread(
            lambda: counters.read(self.server_name, self._ports.metrics, self._pipeline)
        )
        if found:
            self._has_counters = True
            self.counts_iterations |= found.iterations is not None
        return found

    async def _open_address(self) -> str:
        while True:
            try:
                address = await in_thread(lambda: network.resolve(self.server_name))
                return await self._knock(address)
            except OSError:
                await asyncio.sleep(PROBE_INTERVAL)

    async def _knock(self, address: str) -> str:
        while True:
            try:
                _, writer = await asyncio.open_connection(address, self._ports.grpc)
            except ConnectionRefusedError:
                await asyncio.sleep(_KNOCK_INTERVAL)
            else:
                writer.close()
                return address


def _prober_class() -> type["Prober"]:
    """gRPC would add a fifth to a member's memory, and most members never probe."""
    from trtd._health.probe import Prober

    return Prober


async def _ask_until_admitted(prober: "Prober") -> None:
    while True:
        try:
            return await prober.ask()
        except ProbeError as error:
            if not _BUSY.search(str(error)):
                raise
        await asyncio.sleep(PROBE_INTERVAL)


def _pipeline(model: Model) -> Pipeline:
    asked = next(each.config for each in model.folders if each.config.name == model.probe.model)
    return Pipeline(model.name, asked.name if asked.steps else None, asked.steps)
