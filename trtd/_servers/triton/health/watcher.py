"""Reads rank 0's metrics and sends it probes. `progress` and `activity` say what they mean."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from trtd._aio import in_thread, with_timeout
from trtd._core.config import PROBE_INTERVAL
from trtd._host import network
from trtd._planning.model_facts import Probe, Tensor
from trtd._servers.interface import ProbeError
from trtd._servers.probe_rules import is_full_queue
from trtd._servers.snapshot import ModelOutline
from trtd._servers.triton.health import activity, counters, progress, variation
from trtd._servers.triton.health.activity import Activity
from trtd._servers.triton.health.counters import CounterSample
from trtd._servers.triton.health.pipeline import Pipeline, pipeline_of
from trtd._servers.triton.repository.model import Model
from trtd._servers.watching import SamplingWatcher
from trtd._spec.schema import Spec

if TYPE_CHECKING:
    from trtd._servers.triton.health.prober import GrpcProber

_PROBE_DEADLINE_IN_STOP = 10.0  # seconds


@dataclass(frozen=True)
class _Details:
    pipeline: Pipeline
    varied_input: Tensor | None


def outline_of(model: Model) -> ModelOutline:
    details = msgspec.to_builtins(_Details(pipeline_of(model), variation.input_to_vary(model)))
    return ModelOutline(shape=model.shape, probe=model.probe, details=details)


class TritonWatcher(SamplingWatcher[progress.ProgressTracker, CounterSample]):
    """Samples Triton's counters, and sends a probe whenever they show no progress."""

    _rules = progress

    def __init__(self, spec: Spec, head: str, host: str, model: Model | ModelOutline) -> None:
        outline = model if isinstance(model, ModelOutline) else outline_of(model)
        details = msgspec.convert(outline.details, _Details)
        self._ports = spec.ports
        self._probe = model.probe
        self._varied_input = details.varied_input
        self._pipeline = details.pipeline
        # Another member asks only about a generation that has served.
        tracker = progress.ProgressTracker(pipeline=self._pipeline, has_served=head != host)
        super().__init__(spec, head, host, spec.ports.grpc, tracker)

    @property
    def counts_iterations(self) -> bool:
        return self._tracker.counts_iterations

    def take_over(self, *, counts_iterations: bool) -> None:
        self._tracker = replace(self._tracker, has_served=True, counter_has_moved=counts_iterations)

    async def activity(self) -> Activity:
        """Return whether the model has requests. It takes a few seconds to tell."""
        if await self._watch_counters() is Activity.BUSY:
            return Activity.BUSY
        try:
            # The first may wait out a stall. The second takes as long as an iteration does.
            await with_timeout(self._wait_for_answer(), _PROBE_DEADLINE_IN_STOP)
            began = monotonic()
            await with_timeout(self._wait_for_answer(), _PROBE_DEADLINE_IN_STOP)
        except asyncio.TimeoutError:
            return Activity.BUSY
        latency = monotonic() - began
        await asyncio.sleep(progress.PUBLISHING_DELAY)
        return await self._watch_counters(latency)

    def _import_prober(self) -> type["GrpcProber"]:
        return prober_class()

    def _take_token(self) -> bool:
        self._tracker, has_progressed = progress.after_token(self._tracker, monotonic())
        return has_progressed

    def _take_error(self, error: ProbeError, seconds: float) -> bool:
        self._tracker, counts = progress.after_error(self._tracker, str(error), monotonic())
        return counts

    def _next_probe(self) -> Probe:
        if self._varied_input is None:
            return self._probe
        return variation.varied(self._probe, self._varied_input, secrets.randbits(31))

    async def _watch_counters(self, probe_latency: float = 0) -> Activity:
        before = await self._read(self.server_name)
        await asyncio.sleep(activity.time_to_watch(before, self._pipeline, probe_latency))
        if before and (after := await self._read(self.server_name)):
            counts = self.counts_iterations
            return activity.activity(before, after, self._pipeline, counts_iterations=counts)
        return Activity.BUSY if self._tracker.sample else Activity.UNKNOWN

    async def _wait_for_answer(self) -> None:
        """Wait for a token or a refusal. Triton refuses once it has stopped its models."""
        with contextlib.suppress(OSError):
            address = await in_thread(lambda: network.resolve(self.server_name))
            prober = (await in_thread(prober_class))(address, self._ports.grpc)
            try:
                while await _is_queue_full(prober, self._next_probe()):  # noqa: ASYNC110
                    await asyncio.sleep(PROBE_INTERVAL)
            finally:
                await prober.close()

    def _read(self, address: str) -> "asyncio.Future[CounterSample | None]":
        return in_thread(partial(counters.read, address, self._ports.metrics, self._pipeline))

    def _ports_to_await(self) -> tuple[int, ...]:
        """Triton opens its HTTP port last, and the first token makes the model ready."""
        ports = self._ports
        return (ports.grpc,) if self._tracker.has_served else (ports.grpc, ports.http)


def prober_class() -> type["GrpcProber"]:
    """Import the prober. gRPC would add a fifth to a member's memory, and most never probe."""
    from trtd._servers.triton.health.prober import GrpcProber

    return GrpcProber


async def _is_queue_full(prober: "GrpcProber", probe: Probe) -> bool:
    try:
        await prober.ask(probe)
    except ProbeError as error:
        return is_full_queue(str(error))
    return False
