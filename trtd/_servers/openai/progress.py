"""The rules of health: what counts as progress, which probe errors count, and when to probe.

They take samples and times and return values. Only output is progress: a request that arrives,
an error and the answer to a health check prove nothing.
"""

import math
from dataclasses import dataclass, field, replace

from trtd._core.config import PROBE_INTERVAL
from trtd._servers import probe_rules
from trtd._servers.openai import traffic
from trtd._servers.openai.metrics import Counts

# Seconds. Counters show the engine's work, and only a probe shows that its answers get out.
_LONGEST_WITHOUT_PROBE = 10.0


@dataclass(frozen=True, kw_only=True)
class Sample:
    """What could be seen of the server at one moment."""

    counts: Counts | None = None  # None if there are no metrics, or they could not be read
    connections: traffic.Connections = field(default_factory=dict)  # seen only on the head
    closed: traffic.Connections = field(default_factory=dict)  # since the last sample


@dataclass(frozen=True, kw_only=True)
class ProgressTracker:
    """All that the rules remember of one generation. Times are on the monotonic clock."""

    has_served: bool  # until then only a whole answer counts
    counts_tokens: bool = False  # a counter is relied on only once it has moved
    counts_answers: bool = False
    last: Sample = field(default_factory=Sample)
    uncounted_probes: int = 0  # answered since the counters were last read
    holds_client_requests: bool = False
    # The last probe's error came late. So a client's late answer may be an error too.
    errors_come_late: bool = False
    # The last probe was taken and then failed. So the counters may show work that reaches nobody.
    answers_fail: bool = False
    progress_at: float = -math.inf
    client_progress_at: float = -math.inf
    proof_at: float = -math.inf  # of the last progress for a client that cannot have been an error
    asked_at: float = -math.inf


def resumed(tracker: ProgressTracker) -> ProgressTracker:
    """Return the state after a pause in the watch. What the counters have gained may be old."""
    return ProgressTracker(
        has_served=tracker.has_served,
        counts_tokens=tracker.counts_tokens,
        counts_answers=tracker.counts_answers,
    )


def after_sample(
    tracker: ProgressTracker, sample: Sample, now: float, *, open_probes: int
) -> tuple[ProgressTracker, bool]:
    """Return the new state, and whether the sample shows progress for clients."""
    last, own = tracker.last, tracker.uncounted_probes
    tokens = answers = 0.0
    if last.counts and sample.counts:
        tokens = sample.counts.tokens - last.counts.tokens
        answers = sample.counts.answers - last.counts.answers
    held = max(
        sample.counts.requests if sample.counts else 0, traffic.waiting_requests(sample.connections)
    )
    tracker = replace(
        tracker,
        has_served=tracker.has_served or answers > own,
        counts_tokens=tracker.counts_tokens or tokens > 0,
        counts_answers=tracker.counts_answers or answers > 0,
        # Counts from before a failed read are dropped: what they have gained since may be old.
        last=sample,
        uncounted_probes=0,
        # An open probe may or may not be among those held, so in doubt the last value stays.
        holds_client_requests=held > (0 if tracker.holds_client_requests else open_probes),
    )
    if not tracker.has_served:
        return tracker, False
    has_counts = _has_counts(tracker, last) and bool(sample.counts)
    is_proven, is_likely = has_counts and max(tokens, answers) > own, False
    after = {**sample.connections, **sample.closed}
    if not (has_counts and tracker.counts_tokens):
        is_proven |= traffic.shows_stream(last.connections, after)
        if not (has_counts and tracker.counts_answers) and not tracker.errors_come_late:
            is_likely = traffic.shows_late_answer(last.connections, after)
    if not (is_proven or is_likely):
        return tracker, False
    proof_at = now if is_proven else tracker.proof_at
    return replace(tracker, progress_at=now, client_progress_at=now, proof_at=proof_at), True


def wants_closed_connections(tracker: ProgressTracker) -> bool:
    """Whether only a connection can show a waiting request's answer. It may close right after."""
    is_counted = tracker.counts_tokens or tracker.counts_answers
    is_waiting = traffic.waiting_requests(tracker.last.connections) > 0
    return is_waiting and not (is_counted and _has_counts(tracker, tracker.last))


def _has_counts(tracker: ProgressTracker, sample: Sample) -> bool:
    return bool(sample.counts) and not tracker.answers_fail


def after_token(tracker: ProgressTracker, now: float) -> ProgressTracker:
    """Return the state after the probe's answer, which is always progress."""
    return replace(
        tracker,
        has_served=True,
        uncounted_probes=tracker.uncounted_probes + 1,
        errors_come_late=False,
        answers_fail=False,
        progress_at=now,
    )


def after_error(
    tracker: ProgressTracker,
    now: float,
    *,
    seconds: float,
    is_full_queue: bool,
    is_failed_answer: bool,
) -> tuple[ProgressTracker, bool]:
    """Return the new state, and whether an error that came after `seconds` counts.

    A model that is at work for clients is shedding load, whatever its words.
    """
    has_worked = now - tracker.client_progress_at < probe_rules.SHEDDING_GRACE
    is_late = 1000 * seconds >= traffic.LATE_MS
    tracker = replace(tracker, errors_come_late=is_late, answers_fail=is_failed_answer)
    if not tracker.has_served:  # the engine may have counted this probe as answered
        tracker = replace(tracker, uncounted_probes=tracker.uncounted_probes + 1)
    return tracker, not (has_worked or tracker.holds_client_requests or is_full_queue)


def after_asking(tracker: ProgressTracker, now: float) -> ProgressTracker:
    return replace(tracker, asked_at=now)


def wants_probe(tracker: ProgressTracker, now: float, *, open_probes: int) -> bool:
    """Whether to send a probe now. Ask just after each attempt to take a sample."""
    waited = now - tracker.asked_at
    if open_probes:
        return probe_rules.may_be_lost(
            open_probes=open_probes, since_asking=waited, since_progress=now - tracker.progress_at
        )
    if waited >= _LONGEST_WITHOUT_PROBE:
        return True
    return min(waited, now - tracker.proof_at) >= PROBE_INTERVAL / 2
