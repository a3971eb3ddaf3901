"""The loop that every watcher runs: take a sample, probe if it shows no progress, and wait."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from trtd._aio import in_thread
from trtd._core.config import PROBE_INTERVAL
from trtd._host import network
from trtd._planning.model_facts import Probe
from trtd._servers import probe_rules
from trtd._servers.interface import ProbeError, Prober
from trtd._spec.addresses import ALL_ADDRESSES, listen_address
from trtd._spec.schema import Spec

TrackerT = TypeVar("TrackerT")
SampleT = TypeVar("SampleT")
SampleT_contra = TypeVar("SampleT_contra", contravariant=True)

# In seconds.
_PORT_INTERVAL = 0.02  # a server opens its port only once the model has loaded
_SAMPLE_WAIT = PROBE_INTERVAL / 4  # slower metrics do not hold up the probe


class ProgressRules(Protocol[TrackerT, SampleT_contra]):
    """A server's module `progress`. A tracker is all that it remembers of one generation."""

    def resumed(self, tracker: TrackerT) -> TrackerT:
        """Return the state after a pause in the watch."""

    def after_sample(
        self, tracker: TrackerT, sample: SampleT_contra, now: float, *, open_probes: int
    ) -> tuple[TrackerT, bool]:
        """Return the new state, and whether the sample shows progress for clients."""

    def wants_probe(self, tracker: TrackerT, now: float, *, open_probes: int) -> bool: ...

    def after_asking(self, tracker: TrackerT, now: float) -> TrackerT: ...


class SamplingWatcher(ABC, Generic[TrackerT, SampleT]):
    """Keeps the probes and their connections. A subclass brings the samples and the rules."""

    _rules: ProgressRules[TrackerT, SampleT]

    def __init__(
        self, spec: Spec, head: str, host: str, probe_port: int, tracker: TrackerT
    ) -> None:
        self._probe_port, self._tracker = probe_port, tracker
        self._asking: dict[asyncio.Task[None], float] = {}  # unanswered probes, with their times
        self._idle_prober: Prober | None = None
        self._latency: float | None = None
        self.server_name = listen_address(spec, head)
        if self.server_name == ALL_ADDRESSES:
            self.server_name = "127.0.0.1" if head == host else head

    @property
    def latency(self) -> float | None:
        """The probe's time to its token, in seconds. It grows while a probe is unanswered."""
        return probe_rules.probe_latency(self._latency, list(self._asking.values()), monotonic())

    async def watch(self) -> AsyncGenerator[str | None, None]:
        """Yield None for each sign of progress, and the text of each probe error that counts."""
        connect = await in_thread(self._import_prober)  # while the model loads
        address = await self._open_address()
        self._tracker = self._rules.resumed(self._tracker)
        sample: asyncio.Future[SampleT | None] | None = None
        asked_at = monotonic()
        try:
            while True:
                began, sample = monotonic(), sample or self._read(address)
                if (await asyncio.wait([sample], timeout=_SAMPLE_WAIT))[0]:
                    found, sample = sample.result(), None
                    if found and self._take_sample(found):
                        yield None
                if self._rules.wants_probe(
                    self._tracker, monotonic(), open_probes=len(self._asking)
                ):
                    asked_at = monotonic()
                    self._tracker = self._rules.after_asking(self._tracker, asked_at)
                    self._asking[asyncio.create_task(self._ask(connect, address))] = asked_at
                if self._asking:
                    began = asked_at
                    first = asyncio.FIRST_COMPLETED
                    await asyncio.wait(self._asking, timeout=PROBE_INTERVAL / 2, return_when=first)
                for sign in self._collect_answers():
                    yield sign
                if not self._asking:
                    await asyncio.sleep(began + PROBE_INTERVAL - monotonic())
        finally:
            asking, self._asking = self._asking, {}
            unfinished: list[asyncio.Future[Any]] = [*asking, *([sample] if sample else [])]
            for each in unfinished:
                each.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
            await self._keep_prober(None)

    @abstractmethod
    def _import_prober(self) -> Callable[[str, int], Prober]:
        """Return what connects to an address and a port. It blocks."""

    @abstractmethod
    def _read(self, address: str) -> "asyncio.Future[SampleT | None]":
        """Start to take a sample."""

    @abstractmethod
    def _next_probe(self) -> Probe: ...

    @abstractmethod
    def _take_token(self) -> bool:
        """Return whether the probe's answer is progress."""

    @abstractmethod
    def _take_error(self, error: ProbeError, seconds: float) -> bool:
        """Return whether an error, which took so long to come, counts against the model."""

    def _take_sample(self, sample: SampleT) -> bool:
        """Return whether it shows progress."""
        self._tracker, has_progressed = self._rules.after_sample(
            self._tracker, sample, monotonic(), open_probes=len(self._asking)
        )
        return has_progressed

    def _collect_answers(self) -> Iterator[str | None]:
        for task in [each for each in self._asking if each.done()]:
            asked_at = self._asking.pop(task)
            if task.cancelled():
                continue
            if isinstance(error := task.exception(), ProbeError):
                if self._take_error(error, monotonic() - asked_at):
                    yield str(error)
                continue
            task.result()
            self._latency = monotonic() - asked_at
            for lost in [each for each, at in self._asking.items() if at < asked_at]:
                lost.cancel()
            if self._take_token():
                yield None

    async def _ask(self, connect: Callable[[str, int], Prober], address: str) -> None:
        """Send one probe. A connection is used again only after it has brought a token."""
        prober = self._idle_prober or connect(address, self._probe_port)
        self._idle_prober = None
        try:
            await prober.ask(self._next_probe())
        except BaseException:
            await prober.close()
            raise
        await self._keep_prober(prober)

    async def _keep_prober(self, prober: Prober | None) -> None:
        replaced, self._idle_prober = self._idle_prober, prober
        if replaced:
            await replaced.close()

    def _ports_to_await(self) -> tuple[int, ...]:
        """Return the ports that must be open before a probe is sent."""
        return (self._probe_port,)

    async def _open_address(self) -> str:
        """Return the server's address, once its ports are open."""
        while True:
            try:
                address = await in_thread(lambda: network.resolve(self.server_name))
                for port in self._ports_to_await():
                    await _wait_for_port(address, port)
            except OSError:
                await asyncio.sleep(PROBE_INTERVAL)
            else:
                return address


async def _wait_for_port(address: str, port: int) -> None:
    while True:
        try:
            _, writer = await asyncio.open_connection(address, port)
        except ConnectionRefusedError:
            await asyncio.sleep(_PORT_INTERVAL)
        else:
            writer.close()
            return
