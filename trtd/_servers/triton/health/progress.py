"""The rules of health: what counts as progress, which probe errors count, and when to probe.

They take samples and times and return values. Only output is progress: a request that arrives,
an error, a cached answer and an iteration with nothing scheduled prove nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trtd._core.config import PROBE_INTERVAL
from trtd._servers.probe_rules import SHEDDING_GRACE, is_full_queue, may_be_lost
from trtd._servers.triton.health.counters import CounterSample, Counts
from trtd._servers.triton.health.pipeline import Pipeline, Routes, routes

# In seconds.
PUBLISHING_DELAY = 0.4  # a response or an iteration shows in the metrics within this time
_UNUSED_ROUTE = 10.0  # with no client in the probe's steps, after which a probe tries them
_FAILING_TIME = 5.0  # for which a step off the probe's route stays broken after its last error

_STEP_ERRORS = 5  # with no output between them, which show a step after the LLM to be broken


@dataclass(frozen=True, kw_only=True)
class ModelWork:
    """What a model other than the LLM has done since its last output."""

    taken: float = 0  # requests that have come to wait for it
    errors: float = 0
    error_at: float = -math.inf  # of its last error
    backlog: float = 0  # what is left of the requests that it held at the LLM's last output


@dataclass(frozen=True, kw_only=True)
class ProgressTracker:
    """All that the rules remember of one generation. Times are on the monotonic clock."""

    pipeline: Pipeline
    has_served: bool  # until then only a whole answer counts, and no iteration
    sample: CounterSample | None = None
    read_at: float = -math.inf
    steps: Mapping[str, ModelWork] = field(default_factory=dict)
    counter_has_moved: bool = False  # the LLM's counter of iterations
    has_unreported_output: bool = False  # the LLM gave it while a step was stuck
    engines_are_idle: bool = False
    holds_client_requests: bool = False
    progress_at: float = -math.inf
    client_progress_at: float = -math.inf
    probed_steps_used_at: float = -math.inf
    asked_at: float = -math.inf
    token_at: float = -math.inf
    error_at: float = -math.inf  # of the last probe that may have failed after passing the LLM

    @property
    def counts_iterations(self) -> bool:
        """Whether even one long answer shows progress all the time."""
        return self.counter_has_moved and self.pipeline.has_short_iterations

    @property
    def routes(self) -> Routes:
        return routes(self.pipeline, self.sample.bls_calls if self.sample else {})


def resumed(tracker: ProgressTracker) -> ProgressTracker:
    """Return the state after a pause in the watch. What the counters have gained may be old."""
    return ProgressTracker(
        pipeline=tracker.pipeline,
        has_served=tracker.has_served,
        counter_has_moved=tracker.counter_has_moved,
    )


def after_sample(
    tracker: ProgressTracker, sample: CounterSample, now: float, *, open_probes: int
) -> tuple[ProgressTracker, bool]:
    """Return the new state, and whether the sample shows progress for clients."""
    before, pipeline = tracker.sample or sample, tracker.pipeline
    found = routes(pipeline, sample.bls_calls)
    outputs = {name: _outputs(before.of(name), each) for name, each in sample.models.items()}
    llm_before, llm = before.of(pipeline.llm), sample.of(pipeline.llm)
    iterations = _rise(llm_before.iterations, llm.iterations)

    own = int(_shows_probe(tracker, before, sample, found))  # answers that were to the probe
    has_answered = outputs.get(pipeline.llm, 0) > own
    has_iterated = iterations > own * pipeline.probe_iterations
    # With pipeline stages, single iterations of a healthy executor have nothing scheduled.
    has_worked = has_answered or (has_iterated and (llm_before.scheduled, llm.scheduled) != (0, 0))
    has_cleared_backlog = any(
        step.backlog and outputs.get(name) for name, step in tracker.steps.items()
    )
    steps = _steps(tracker, sample, found, now, llm_has_worked=has_worked)
    if llm.running is None:
        llm_is_idle = tracker.counts_iterations and not has_iterated
    else:
        llm_is_idle = llm.running <= open_probes
    others_are_idle = all(_is_idle(before.of(n), sample.of(n)) for n in pipeline.other_engines)
    on_route = (pipeline.llm, *steps)
    is_used = any(outputs.get(name) for name in found.probed & found.steps.keys())
    tracker = replace(
        tracker,
        sample=sample,
        read_at=now,
        steps=steps,
        counter_has_moved=tracker.counter_has_moved or iterations > 0,
        has_served=tracker.has_served or (has_answered and outputs.get(pipeline.probed, 0) > own),
        has_unreported_output=tracker.has_unreported_output or has_worked or has_cleared_backlog,
        engines_are_idle=llm_is_idle and others_are_idle,
        holds_client_requests=any((sample.of(n).running or 0) > open_probes for n in on_route),
        probed_steps_used_at=now if is_used else tracker.probed_steps_used_at,
    )
    if not tracker.has_served:
        return replace(tracker, has_unreported_output=False), False
    if not tracker.has_unreported_output or _is_held_up(tracker, found):
        return tracker, False
    tracker = replace(tracker, has_unreported_output=False, progress_at=now, client_progress_at=now)
    return tracker, True


def after_token(tracker: ProgressTracker, now: float) -> tuple[ProgressTracker, bool]:
    """Return the new state, and whether the probe's answer is progress.

    It is none if it may have come from the cache while the LLM has requests, or if clients are
    stuck in a model that the probe does not pass.
    """
    found, pipeline = tracker.routes, tracker.pipeline
    tracker = replace(tracker, has_served=True, token_at=now)
    stuck = _stuck_steps(tracker, found) | _broken_steps(tracker, found)
    if tracker.engines_are_idle:  # so a BLS that gives no output is not waiting for one
        stuck |= {name for name in found.callers if tracker.steps.get(name, ModelWork()).taken > 1}
    llm = tracker.sample.of(pipeline.llm) if tracker.sample else Counts()
    if stuck - found.probed or (pipeline.probe_may_be_cached and llm.held):
        return tracker, False
    return replace(tracker, progress_at=now), True


def after_error(tracker: ProgressTracker, error: str, now: float) -> tuple[ProgressTracker, bool]:
    """Return the new state, and whether the probe's error counts against the model.

    A model that is at work for clients is shedding load, whatever its words.
    """
    is_at_work = tracker.holds_client_requests or now - tracker.client_progress_at < SHEDDING_GRACE
    is_broken = bool(_broken_steps(tracker, tracker.routes))
    counts = is_broken or not (is_at_work or is_full_queue(error))
    return tracker if is_full_queue(error) else replace(tracker, error_at=now), counts


def after_asking(tracker: ProgressTracker, now: float) -> ProgressTracker:
    return replace(tracker, asked_at=now)


def wants_probe(tracker: ProgressTracker, now: float, *, open_probes: int) -> bool:
    """Whether to send a probe now. Ask just after each attempt to read the metrics."""
    waited = now - tracker.asked_at
    if open_probes:
        return may_be_lost(
            open_probes=open_probes, since_asking=waited, since_progress=now - tracker.progress_at
        )
    if now - tracker.client_progress_at >= PROBE_INTERVAL / 2:
        return waited >= PROBE_INTERVAL / 2
    found = tracker.routes
    unused = min(waited, now - tracker.probed_steps_used_at)
    return bool(found.probed & found.steps.keys()) and unused >= _UNUSED_ROUTE


def _shows_probe(
    tracker: ProgressTracker, before: CounterSample, sample: CounterSample, found: Routes
) -> bool:
    """Whether one of the LLM's answers since the last sample was to the probe."""
    since, pipeline = tracker.read_at - PUBLISHING_DELAY, tracker.pipeline
    if tracker.token_at > since:
        return not pipeline.probe_may_be_cached
    has_refused = sample.of(pipeline.llm).errors > before.of(pipeline.llm).errors
    has_delivered = any(_outputs(before.of(name), sample.of(name)) for name in found.callers)
    may_have_passed = pipeline.probed != pipeline.llm and not has_refused and not has_delivered
    return tracker.error_at > since and may_have_passed


def _steps(
    tracker: ProgressTracker,
    sample: CounterSample,
    found: Routes,
    now: float,
    *,
    llm_has_worked: bool,
) -> dict[str, ModelWork]:
    """Return the new record of each model around the LLM that counts its outputs."""
    before, steps = tracker.sample or sample, {}
    for name in (*found.steps, *found.callers):
        if sample.of(name).outputs is not None:
            last = tracker.steps.get(name, ModelWork())
            step = _step(last, name, before, sample, found, llm_has_worked)
            has_failed = sample.of(name).errors > before.of(name).errors
            steps[name] = replace(step, error_at=now) if has_failed else step
    return steps


def _step(
    step: ModelWork,
    name: str,
    before: CounterSample,
    sample: CounterSample,
    found: Routes,
    llm_has_worked: bool,
) -> ModelWork:
    then, counts = before.of(name), sample.of(name)
    outputs = _outputs(then, counts)
    backlog = counts.held if llm_has_worked else min(step.backlog - outputs, counts.held)
    backlog = max(backlog, 0) if name in found.steps else 0
    if outputs:
        return ModelWork(backlog=backlog)
    # A BLS that waits for this step keeps further requests in its own queue.
    callers = found.steps.get(name, frozenset())
    holders = (name, *callers)
    arrived = max(sample.of(each).held - before.of(each).held for each in holders)
    # A caller that still answers does not need this step for every request.
    is_bypassed = any(_outputs(before.of(each), sample.of(each)) for each in callers)
    return ModelWork(
        taken=step.taken + max(arrived, 0) if counts.held else 0,
        errors=0 if is_bypassed else step.errors + _rise(then.errors, counts.errors),
        error_at=step.error_at,
        backlog=backlog,
    )


def _is_idle(before: Counts, engine: Counts) -> bool:
    """Whether an engine is known to have no request."""
    if engine.running is not None:
        return not engine.running
    return bool(engine.iterations) and engine.iterations == before.iterations


def _is_held_up(tracker: ProgressTracker, found: Routes) -> bool:
    """Whether a step keeps the LLM's output from the clients."""
    return any(rule(tracker, found) for rule in (_stuck_steps, _broken_steps, _has_only_failed))


def _stuck_steps(tracker: ProgressTracker, found: Routes) -> set[str]:
    """Return the steps that take requests and finish none.

    Off the probe's route, a step with only one request may just be slow.
    """
    return {
        name
        for name, step in tracker.steps.items()
        if name in found.steps and step.taken > (0 if name in found.probed else 1)
    }


def _broken_steps(tracker: ProgressTracker, found: Routes) -> set[str]:
    """Return the steps that turn the LLM's output into errors.

    A step before the LLM does not count, since it may rightly refuse many requests. No probe can
    show that a step off its route has recovered, so there errors count only while they go on.
    """
    return {
        name
        for name, step in tracker.steps.items()
        if name in found.after_llm and step.errors >= _STEP_ERRORS
        if name in found.probed or tracker.read_at - step.error_at < _FAILING_TIME
    }


def _has_only_failed(tracker: ProgressTracker, found: Routes) -> bool:
    """Whether a step that the probe passes after the LLM gave only errors in the last sample.

    Too few to call it broken, they still show that the LLM's output has reached no client.
    """
    return any(
        step.errors and step.error_at == tracker.read_at
        for name, step in tracker.steps.items()
        if name in found.after_llm and name in found.probed
    )


def _outputs(before: Counts, after: Counts) -> float:
    """Return the outputs between two samples. A Python model has no count before its first."""
    return _rise(before.outputs or 0, after.outputs)


def _rise(before: float | None, after: float | None) -> float:
    return 0 if before is None or after is None else max(after - before, 0)
