"""Chooses the root cause among a log's hits, and leaves out the secondary errors."""

import itertools
from collections.abc import Sequence

from trtd._causes import Cause
from trtd._explain import locations, log_events, stacks
from trtd._explain.causes import CAUSES
from trtd._explain.phrases import LogEvent, Strength
from trtd._explain.search import Hit
from trtd._findings import Severity

_SAME_MOMENT = 12  # lines within which the order of several processes' output is chance
# These also follow when a process has already failed for a reason of its own.
_SECONDARY_CAUSES = (Cause.RANK_KILLED, Cause.SHUTDOWN_TIMEOUT, Cause.LAUNCHER_EXITED_EARLY)
# The other ranks report these once one rank has gone.
_LOST_PEER = (Cause.NETWORK_INTERFACE_WRONG, Cause.RDMA_PATH_FAILED, Cause.INFERENCE_HANG)
_PEER_WORDS = ("nccl", "mpi", "ucx", "gloo", "socket", "connect", "timeout", "timed out", "worker")
_CRASH_WORDS = ("signal (11)", "signal 11", "segmentation fault", "segfault")
# Healthy logs have hints too, so one is blamed only for an error on its own subject.
_SUBJECTS: dict[Cause, tuple[str, ...]] = {
    Cause.SLURM_PMIX_MISMATCH: ("mpi", "srun", "orte", "opal"),
    Cause.NETWORK_INTERFACE_WRONG: _PEER_WORDS,
    Cause.RDMA_PATH_FAILED: _PEER_WORDS,
    Cause.MEMLOCK_TOO_LOW: (*_PEER_WORDS, "ibv_", "memory"),
    Cause.INFERENCE_HANG: ("timeout", "timed out", "cancel", "dead"),
    Cause.ENGINE_FILE_MISSING: ("path", "file", "json", "director"),
    Cause.GPU_DRIVER_NOT_READY: ("cuda", "gpu", "nvml", "driver", "device"),
    Cause.RANK_GPU_MAPPING: ("cuda", "gpu", "nccl", "device"),
}
_RUNTIME_FAILURES = (
    "CUDA error",
    "what():",
    "[ERROR] Assertion failed",
    "[ERROR] CUDA runtime error",
    "TllmException",
)
_TRACEBACK_LINES = 150  # within which two hits count as parts of one report
# Triton puts the model's own error in the same line.
_TRITON_WRAPPERS = (Cause.MODEL_LOAD_FAILED, Cause.MODEL_CONFIG_INVALID)
_BARE_FAILURE_WORDS = (*log_events.LOAD_FAILURES, "exception", 'file "')
_CRASH_CAUSES = (Cause.RANK_SEGFAULT, Cause.RANK_CRASHED)
_LAST_ERROR_WITHIN = 5  # lines
_SAME_WORDS = 25  # characters at the end of an error that is said twice


def choose(hits: Sequence[Hit]) -> list[tuple[Severity, Hit]]:
    """Return the hits to report, the most important first. `hits` are in the log's order.

    A proved cause goes before a likely one. With neither, the innermost error is reported under
    its family: as an error if the server has failed, and else as a warning.
    """
    named = [hit for hit in hits if hit.cause != Cause.UNKNOWN]
    suspects = _deduplicated([hit for hit in named if hit.strength <= Strength.WARNING])
    unknown = _first_error(hits)
    unnamed = _innermost(hits, unknown) if unknown else []
    errors = _proved(named) or _guessed(named) or _crash_in_service(hits) or _early_exit(hits)
    if errors and _is_secondary(errors[0], hits):
        errors = []
    if errors and _is_kill_after_slow_stop(errors[0], hits):
        errors = [errors[0]._replace(cause=Cause.SHUTDOWN_TIMEOUT)]
    if errors and _is_liveness_kill(errors[0], hits):
        errors = [errors[0]._replace(cause=Cause.INFERENCE_HANG)]
    if errors:
        underlying = [hit for hit in suspects if errors[0].cause in CAUSES[hit.cause].explains]
        errors = [
            _at_origin_of_crash(hit, hits) if hit.cause == Cause.EXECUTOR_CRASHED else hit
            for hit in _without_secondaries([*underlying[:1], *errors])
        ]
    elif unknown and _has_failed(hits):
        errors = _deduplicated([*_blamed_warning(suspects, unknown, hits), *unnamed])
    reported = {hit.cause for hit in errors}
    warnings = [
        hit for hit in suspects if hit.strength is Strength.WARNING and hit.cause not in reported
    ]
    if errors:
        warnings = [hit for hit in warnings if hit.cause != Cause.REQUEST_REJECTED]
    else:
        warnings += unnamed[:1]
    return [*(("error", hit) for hit in errors), *(("warning", hit) for hit in warnings)]


def _proved(named: Sequence[Hit]) -> list[Hit]:
    """Return the proved causes, and an earlier guess if the first proof may follow from it."""
    proofs = _deduplicated([hit for hit in named if hit.strength is Strength.PROOF])
    if len(proofs) > 1 and _opens_a_traceback(proofs[0], proofs[1]):
        del proofs[0]
    if not proofs or not CAUSES[proofs[0].cause].may_follow:
        return _without_secondaries(proofs)
    first = proofs[0]
    earlier = [
        hit
        for hit in named
        if hit.strength is Strength.LIKELY
        and hit.line_number < first.line_number
        and all(hit.cause != proof.cause for proof in proofs)
        # A client's timeout may come of anything.
        and (hit.cause != Cause.INFERENCE_HANG or first.cause == Cause.SHUTDOWN_TIMEOUT)
    ]
    return _without_secondaries([*earlier[:1], *proofs])


def _opens_a_traceback(hit: Hit, then: Hit) -> bool:
    """Whether `hit` is an executor's crash, and `then` the reason in its traceback."""
    opens = hit.cause == Cause.EXECUTOR_CRASHED and "Traceback" in hit.location.line
    return (
        opens
        and not CAUSES[then.cause].may_follow
        and then.line_number - hit.line_number < _TRACEBACK_LINES
    )


def _guessed(named: Sequence[Hit]) -> list[Hit]:
    """Return the best of the likely causes that come at about the same time as the first."""
    guesses = [hit for hit in named if hit.strength is Strength.LIKELY]
    close = [hit for hit in guesses if hit.line_number - guesses[0].line_number <= _SAME_MOMENT]
    primary = [hit for hit in close if hit.cause not in _SECONDARY_CAUSES] or close[:1]
    return sorted(primary, key=lambda hit: hit.precedence)[:1]


def _is_secondary(hit: Hit, hits: Sequence[Hit]) -> bool:
    """Whether the hit only follows from another failure in the log."""
    if hit.cause == Cause.INFERENCE_HANG and hit.strength is Strength.LIKELY:
        ended = _first(hits, LogEvent.FATAL, LogEvent.DEATH)
        return bool(ended and ended.at < hit.at)
    if hit.cause == Cause.EXECUTOR_CRASHED and not _first(hits, LogEvent.SERVING):
        return bool(_failed_loads(hits))
    if hit.cause == Cause.PYTHON_STUB_DEAD and "not healthy" in hit.location.line:
        earlier = (each for each in _failed_loads(hits) if each.line_number < hit.line_number)
        return any("Stub process" not in each.location.line for each in earlier)
    if hit.cause in _LOST_PEER or (hit.cause, hit.strength) == (
        Cause.SLURM_PMIX_MISMATCH,
        Strength.LIKELY,
    ):
        return any(_is_local_failure(each) and each.line_number < hit.line_number for each in hits)
    fatal = _first(hits, LogEvent.FATAL)
    by_oom_killer = hit.cause == Cause.RANK_KILLED and hit.strength is Strength.PROOF
    return bool(
        fatal and hit.cause in _SECONDARY_CAUSES and not by_oom_killer and fatal.at < hit.at
    )


def _failed_loads(hits: Sequence[Hit]) -> list[Hit]:
    fatal = (hit for hit in hits if hit.event is LogEvent.FATAL)
    return [
        hit
        for hit in fatal
        if any(text in hit.location.line.lower() for text in log_events.LOAD_FAILURES)
    ]


def _is_local_failure(hit: Hit) -> bool:
    line = hit.location.line.lower()
    if hit.event is LogEvent.FATAL:
        return not any(word in line for word in _PEER_WORDS)
    return hit.event is LogEvent.DEATH and any(text in line for text in _CRASH_WORDS)


def _is_liveness_kill(hit: Hit, hits: Sequence[Hit]) -> bool:
    """Whether Kubernetes killed a server that had started and no longer answered."""
    seen = _first(hits, LogEvent.PROBE_KILL) and _first(hits, LogEvent.SERVING)
    return bool(seen) and hit.cause == Cause.RANK_KILLED and hit.strength is Strength.LIKELY


def _is_kill_after_slow_stop(hit: Hit, hits: Sequence[Hit]) -> bool:
    """Whether a supervisor asked for a stop and then killed the server."""
    first = _first(hits, LogEvent.STOP_ASKED, LogEvent.STOPPING, LogEvent.DEATH)
    asked = first is not None and first.event is not LogEvent.DEATH and first.at < hit.at
    by_supervisor = any(text in hit.location.line for text in ("137", "9/KILL"))
    by_supervisor &= "exited on" not in hit.location.line
    return (
        asked
        and by_supervisor
        and hit.cause == Cause.RANK_KILLED
        and hit.strength is Strength.LIKELY
    )


def _crash_in_service(hits: Sequence[Hit]) -> list[Hit]:
    started = _first(hits, LogEvent.SERVING)
    errors = (hit for hit in hits if hit.event in (LogEvent.ERROR, LogEvent.FATAL))
    first = next(errors, None)
    if not started or not first or first.at < started.at:
        return []
    if not any(text in first.location.line for text in _RUNTIME_FAILURES):
        return []
    return [first._replace(cause=Cause.EXECUTOR_CRASHED, strength=Strength.LIKELY)]


def _without_secondaries(found: Sequence[Hit]) -> list[Hit]:
    causes = [
        hit
        for hit in found
        if not any(hit.cause in CAUSES[other.cause].explains for other in found)
    ]
    return [hit for at, hit in enumerate(causes) if not (at and CAUSES[hit.cause].may_follow)]


def _deduplicated(hits: Sequence[Hit]) -> list[Hit]:
    """Keep the first hit of each line, and of those the first of each cause."""
    by_line: dict[int, Hit] = {}
    for hit in hits:
        by_line.setdefault(hit.line_number, hit)
    by_cause: dict[Cause, Hit] = {}
    for hit in by_line.values():
        by_cause.setdefault(hit.cause, hit)
    return list(by_cause.values())


def _early_exit(hits: Sequence[Hit]) -> list[Hit]:
    """Return the clean exit of a launch that never served and that nobody stopped."""
    end = _first(hits, LogEvent.CLEAN_EXIT)
    if not end or not _first(hits, LogEvent.LAUNCH):
        return []
    reasons = [LogEvent.SERVING, LogEvent.STOP_ASKED, LogEvent.FATAL]
    # Once the script has returned, systemd signals the servers that it left.
    reasons += [] if _first(hits, LogEvent.SCRIPT) else [LogEvent.STOPPING]
    reason = _first(hits, *reasons)
    if reason and reason.at < end.at:
        return []
    return [end._replace(cause=Cause.LAUNCHER_EXITED_EARLY, strength=Strength.LIKELY)]


def _first_error(hits: Sequence[Hit]) -> Hit | None:
    errors = [hit for hit in hits if hit.event in (LogEvent.ERROR, LogEvent.FATAL)]
    errors += [hit for hit in _family_hits(hits) if hit.strength > Strength.SECONDARY]
    ends = [hit for hit in hits if hit.event is LogEvent.DEATH] + _family_hits(hits)
    found = min(errors or ends, key=lambda hit: hit.line_number, default=None)
    return found._replace(cause=Cause.UNKNOWN, strength=Strength.PROOF) if found else None


def _has_failed(hits: Sequence[Hit]) -> bool:
    """Whether the server died or never started. A running server survives many errors."""
    ended = _first(hits, LogEvent.FATAL, LogEvent.DEATH)
    return bool(ended or not _first(hits, LogEvent.SERVING))


def _blamed_warning(suspects: Sequence[Hit], error: Hit, hits: Sequence[Hit]) -> list[Hit]:
    """Return the warning or hint that may explain an error without a known cause."""
    started = _first(hits, LogEvent.SERVING)
    blamed = [
        hit
        for hit in suspects
        if hit.cause == Cause.ENGINE_LOADED_TWICE
        or (hit.strength is Strength.HINT and hit.cause != Cause.GPU_MEMORY_HELD)
        or (hit.cause == Cause.MEMLOCK_TOO_LOW and not started)
    ]
    return [hit for hit in blamed if _may_have_caused(hit, error)][:1]


def _may_have_caused(suspect: Hit, error: Hit) -> bool:
    if suspect.cause not in _SUBJECTS or suspect.line_number == error.line_number:
        return True
    return any(word in error.location.line.lower() for word in _SUBJECTS[suspect.cause])


def _first(hits: Sequence[Hit], *events: LogEvent) -> Hit | None:
    return next((hit for hit in hits if hit.event in events), None)


def _family_hits(hits: Sequence[Hit]) -> list[Hit]:
    """Return one family hit for each line, without secondary errors that follow a stop."""
    stop = next((hit for hit in hits if hit.event is LogEvent.STOPPING), None)
    found: dict[int, Hit] = {}
    for hit in sorted(hits, key=lambda hit: (hit.line_number, hit.cause in _TRITON_WRAPPERS)):
        if hit.strength.is_family:
            found.setdefault(hit.line_number, hit)
    return [
        hit
        for hit in found.values()
        if not (stop and hit.strength is Strength.SECONDARY and stop.at < hit.at)
    ]


def _innermost(hits: Sequence[Hit], first: Hit) -> list[Hit]:
    """Return the error that the others wrap, and `first` too if that is a separate error."""
    found = _family_hits(hits)
    inner = next((hit for hit in found if hit.strength > Strength.SECONDARY), None)
    if inner is None:
        secondary = _leading_secondary(found, hits, first) or first
        return [_at_frame(secondary) if secondary.cause in _CRASH_CAUSES else secondary]
    if inner.cause in _CRASH_CAUSES:
        return _crash_and_earlier_error(inner, first)
    if inner.strength is Strength.WRAPPER:
        # A traceback is how NCCL's or MPI's error comes out, and is not inside it.
        nested = (hit for hit in _origins_near(inner, found) if hit.cause != Cause.PYTHON_EXCEPTION)
        inner = next(nested, None) or _at_last_error(inner)
    has_a_family = any(hit.line_number == first.line_number for hit in found)
    if has_a_family or first.line_number >= inner.line_number or _adds_nothing(first, inner):
        return [inner]
    return [inner, first]


def _at_origin_of_crash(crash: Hit, hits: Sequence[Hit]) -> Hit:
    """Return an executor's crash, located at the error that brought it on."""
    started = next((hit.at for hit in hits if hit.event is LogEvent.SERVING), -1)
    found = [hit for hit in _family_hits(hits) if hit.at > started]
    signals = (hit for hit in found if hit.cause in _CRASH_CAUSES and _is_near(hit, crash))
    origin = next(iter(_origins_near(crash, found)), None) or next(map(_at_frame, signals), crash)
    return (
        crash
        if origin.line_number == crash.line_number
        else crash._replace(location=origin.location)
    )


def _leading_secondary(secondaries: Sequence[Hit], hits: Sequence[Hit], first: Hit) -> Hit | None:
    """Return a secondary error, but only one that no other sign of a failure precedes."""
    deaths = (hit.line_number for hit in hits if hit.event is LogEvent.DEATH)
    earliest = min([first.line_number, *deaths])
    for hit in secondaries:
        is_the_error = hit.line_number == first.line_number and hit.cause != Cause.MODEL_LOAD_FAILED
        if is_the_error or hit.line_number <= earliest:
            return hit
    return None


def _origins_near(hit: Hit, found: Sequence[Hit]) -> list[Hit]:
    return [each for each in found if each.strength is Strength.ORIGIN and _is_near(each, hit)]


def _is_near(one: Hit, other: Hit) -> bool:
    return abs(one.line_number - other.line_number) < _TRACEBACK_LINES


def _at_last_error(wrapper: Hit) -> Hit:
    """Move the hit to NCCL's own message, which PyTorch repeats after `Last error:`."""
    rows = wrapper.location.after.split("\n")[:_LAST_ERROR_WITHIN]
    for lines_on, (row, reason) in enumerate(itertools.pairwise(rows), 1):
        prefix, says_so, _ = row.partition("Last error:")
        if says_so and reason.removeprefix(prefix.rstrip()).strip():
            return wrapper._replace(
                location=locations.later_line(wrapper.location, reason, lines_on)
            )
    return wrapper


def _adds_nothing(error: Hit, inner: Hit) -> bool:
    """Whether a line only says that something failed, or repeats the inner error."""
    line = error.location.line
    return inner.location.line[-_SAME_WORDS:] in line or any(
        map(line.lower().count, _BARE_FAILURE_WORDS)
    )


def _crash_and_earlier_error(crash: Hit, first: Hit) -> list[Hit]:
    """Return an earlier error, which may be the reason, and the crash at its first frame."""
    earlier = [first] if first.line_number < crash.line_number else []
    if earlier and not stacks.frames_after(crash.location):
        return earlier
    return [*earlier, _at_frame(crash)]


def _at_frame(crash: Hit) -> Hit:
    for frame in stacks.frames_after(crash.location):
        return crash._replace(
            location=locations.later_line(crash.location, frame.text, frame.lines_on)
        )
    return crash
