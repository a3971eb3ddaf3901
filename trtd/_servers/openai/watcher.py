"""Samples rank 0's metrics and traffic, and sends it probes. `progress` says what they mean."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from time import monotonic

from trtd._aio import in_thread
from trtd._host import connections
from trtd._planning.model_facts import Probe
from trtd._servers.interface import ProbeError, Prober
from trtd._servers.openai import progress
from trtd._servers.openai.completion import FailedAnswerError, FullQueueError
from trtd._servers.openai.metrics import Counts, MetricNames, parse
from trtd._servers.openai.progress import Sample
from trtd._servers.watching import SamplingWatcher
from trtd._spec.addresses import listen_address
from trtd._spec.schema import Spec


class OpenAiWatcher(SamplingWatcher[progress.ProgressTracker, Sample]):
    """Looks for output to clients, and asks for a completion whenever it sees none."""

    _rules = progress

    def __init__(
        self, spec: Spec, head: str, host: str, *, probe: Probe, metric_names: MetricNames, key: str
    ) -> None:
        self._port = spec.ports.http
        self._local_address = listen_address(spec, head) if head == host else None
        self._probe, self._metric_names, self._key = probe, metric_names, key
        self._route = metric_names.route
        self._closed: connections.ClosedConnections | None = None
        # Another member asks only about a generation that has served.
        tracker = progress.ProgressTracker(has_served=head != host)
        super().__init__(spec, head, host, spec.ports.http, tracker)

    @property
    def counts_iterations(self) -> bool:
        return self._tracker.counts_tokens

    async def watch(self) -> AsyncGenerator[str | None, None]:
        try:
            async with contextlib.aclosing(super().watch()) as signs:
                async for sign in signs:
                    yield sign
        finally:
            self._hear_closed(wanted=False)

    def take_over(self, *, counts_iterations: bool) -> None:
        self._tracker = replace(self._tracker, has_served=True, counts_tokens=counts_iterations)

    async def connections(self) -> dict[int, connections.Connection] | None:
        """Return the server's open connections, or None if they cannot be seen from here."""
        if self._local_address is None:
            return None
        return await in_thread(partial(connections.to_port, self._local_address, self._port))

    def _import_prober(self) -> Callable[[str, int], Prober]:
        from trtd._servers.openai.client import HttpProber  # most members never probe

        return partial(HttpProber, key=self._key)

    def _read(self, address: str) -> "asyncio.Future[Sample | None]":
        return asyncio.create_task(self._sample(address))

    async def _sample(self, address: str) -> Sample | None:
        counts = await self._counts(address)
        still_open = await self.connections() or {}
        closed = self._closed.take() if self._closed else {}
        return Sample(counts=counts, connections=still_open, closed=closed)

    def _take_sample(self, sample: Sample) -> bool:
        has_progressed = super()._take_sample(sample)
        self._hear_closed(wanted=progress.wants_closed_connections(self._tracker))
        return has_progressed

    def _hear_closed(self, *, wanted: bool) -> None:
        """Start or stop hearing of closed connections. The kernel reports all of the host's."""
        if self._closed and not wanted:
            self._closed.close()
            self._closed = None
        elif wanted and self._closed is None and self._local_address:
            with contextlib.suppress(OSError):
                self._closed = connections.ClosedConnections(self._local_address, self._port)

    async def _counts(self, address: str) -> Counts | None:
        from trtd._servers.openai import client

        if self._route is None:
            return None
        try:
            text = await client.read_text(f"http://{address}:{self._port}{self._route}", self._key)
        except client.NoSuchRouteError:
            self._route = text = None  # it will not appear, and each try is a line in the log
        with contextlib.suppress(ValueError):
            return None if text is None else parse(text, self._metric_names)
        return None

    def _next_probe(self) -> Probe:
        return self._probe

    def _take_token(self) -> bool:
        self._tracker = progress.after_token(self._tracker, monotonic())
        return True

    def _take_error(self, error: ProbeError, seconds: float) -> bool:
        self._tracker, counts = progress.after_error(
            self._tracker,
            monotonic(),
            seconds=seconds,
            is_full_queue=isinstance(error, FullQueueError),
            is_failed_answer=isinstance(error, FailedAnswerError),
        )
        return counts
