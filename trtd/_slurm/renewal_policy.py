"""When a job submits its successor, tries again, and hands over. Nothing here does I/O.

A job submits only once it has served and its own predecessor has gone, and has one successor at a
time. So a chain never has more than two jobs, and one that cannot serve runs out.
"""

import enum
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

from trtd._causes import Cause
from trtd._core.view import View
from trtd._findings import Finding, errors
from trtd._spec.schema import Timeouts

MAX_TRIES = 5  # successors of one job that end without taking over
_RETRY_SECONDS = 15.0  # before the third submission, and twice as long before each later one
_LONGEST_RETRY_SECONDS = 240.0
_SAFETY_FACTOR = 2  # on the measured load and wait in the queue
_STEADY_SECONDS = 3.0  # the least for which a successor serves first, so a balancer has seen it
_STEADY_PART_OF_LOAD = 0.1
_SIGNAL_SECONDS = 60.0  # before the time limit, as the batch script has it
_SIGNAL_EARLY_SECONDS = 60.0  # by which Slurm may send that signal early
_TEARDOWN_SECONDS = 25.0


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the decisions need to know of a job that has served."""

    number: int
    started_at: float
    ends_at: float  # its time limit
    queued_for: float
    load_seconds: float  # from its start to its first token
    queue_time: float  # the spec's allowance
    timeouts: Timeouts
    view: View
    revision: str  # the last that served
    has_predecessor: bool  # that still runs, on the ports that a successor would take

    @property
    def stops_at(self) -> float:
        """The earliest time at which Slurm's warning of the time limit may end the job."""
        return self.ends_at - stop_seconds(self.timeouts) - _SIGNAL_EARLY_SECONDS

    @property
    def steady_seconds(self) -> float:
        """How long a successor must serve before it takes over."""
        of_load = _STEADY_PART_OF_LOAD * self.load_seconds
        return max(_STEADY_SECONDS, self.timeouts.drain_delay, of_load)

    @property
    def last_start(self) -> float:
        """The time after which a successor that starts may not serve before the job stops."""
        return self.stops_at - _SAFETY_FACTOR * self.load_seconds - self.steady_seconds

    @property
    def due_at(self) -> float:
        """When to submit. The queue gets at most half of the time that there is to serve.

        Otherwise short jobs would follow each other as fast as they can load.
        """
        queue = max(self.queue_time, _SAFETY_FACTOR * self.queued_for)
        to_serve = max(self.last_start - self.started_at - self.load_seconds, 0.0)
        return self.last_start - min(queue, to_serve / 2)


@dataclass(frozen=True, kw_only=True)
class Successor:
    """What a job sees of its successor."""

    view: View
    inherited: str | None = None  # the revision that it was given, once it has started


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    """How far a job is with its successor. It is stored, for status and for the next head."""

    version: Literal[1] = 1
    submissions: int = 0  # that are accounted for, those that sbatch refused included
    failures: int = 0  # of successors
    setbacks: int = 0  # failures, and submissions that sbatch refused
    has_given_up: bool = False
    not_before: float = 0.0
    due_at: float | None = None  # of the next submission, if there is to be one
    successor: int | None = None
    summary: str | None = None  # the successor's own
    is_dismissed: bool = False  # it was told to make way for one with a newer revision
    steady: tuple[int, float] | None = None  # its generation that serves, and since when
    last_setback: tuple[Finding, ...] = ()
    concerns: tuple[Finding, ...] = ()  # that hold now

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.concerns, *self.last_setback)


class Step(enum.Enum):
    """What a job does next about its successor."""

    WAIT = enum.auto()
    SUBMIT = enum.auto()
    DISMISS = enum.auto()
    HAND_OVER = enum.auto()


def stop_seconds(timeouts: Timeouts) -> float:
    """Return the longest that a job takes to stop."""
    return max(_SIGNAL_SECONDS, timeouts.drain_delay + timeouts.stop + _TEARDOWN_SECONDS)


def decide(
    progress: Progress, job: Job, successor: Successor | None, now: float
) -> tuple[Progress, Step]:
    """Return the next step. `successor` is the one that `progress` names."""
    progress = replace(progress, concerns=())
    if successor is None:
        return _without_successor(progress, job, now)
    if successor.view.state in ("stopped", "failed", "refused"):
        return _without_successor(_ended(progress, job, successor.view, now), job, now)
    progress = replace(progress, summary=successor.view.summary)
    has_time = now < job.last_start
    is_outdated = successor.inherited not in (None, job.revision)
    if progress.is_dismissed or (is_outdated and has_time):
        return replace(progress, is_dismissed=True), Step.DISMISS
    if not _can_take_over(job.view, successor.view):
        concerns = _concerns(progress, job, successor, now)
        return replace(progress, steady=None, concerns=concerns), Step.WAIT
    generation, since = progress.steady or (-1, now)
    since = since if generation == successor.view.generation else now
    is_reloading = job.view.rollout or job.view.revision not in (None, job.revision)
    is_steady = now - since >= job.steady_seconds and not (is_reloading and has_time)
    progress = replace(progress, steady=(successor.view.generation, since))
    return progress, Step.HAND_OVER if is_steady else Step.WAIT


def submitted(progress: Progress, number: int, successor: int) -> Progress:
    """Return the progress once submission `number` has made that job."""
    return replace(_vacant(progress), submissions=number, successor=successor, due_at=None)


def not_submitted(progress: Progress, number: int, complaint: str, now: float) -> Progress:
    """Return the progress once sbatch has failed. That costs no nodes, so it spends no try."""
    finding = Finding(
        cause=Cause.SUCCESSOR_NOT_SUBMITTED,
        severity="warning",
        message=f"The job could not submit its successor, and will try again. {complaint}",
        remedy="If Slurm refuses an option, correct it with `renew_args` in the spec.",
    )
    return _set_back(replace(_vacant(progress), submissions=number), (finding,), now)


def retried(progress: Progress) -> Progress:
    """Return the progress after `trtctl retry`, which gives all tries back."""
    return replace(progress, failures=0, setbacks=0, has_given_up=False, not_before=0.0)


def blocked(progress: Progress, obstacles: tuple[Finding, ...]) -> Progress:
    """Return the progress while Slurm cannot be asked, or the job cannot be submitted again."""
    finding = Finding(
        cause=Cause.SUCCESSOR_NOT_SUBMITTED,
        severity="warning",
        message=f"The job cannot renew itself at present. {obstacles[0].message}",
        remedy="`renew` needs a plain batch job, and Slurm's commands on its nodes.",
    )
    return replace(progress, concerns=(finding,), steady=None)


def nothing_due(progress: Progress) -> Progress:
    """Return the progress of a job that has yet to serve, or has no time limit."""
    return replace(progress, concerns=(), due_at=None)


def handover_reason(job: Job, number: int, successor: View) -> str:
    """Return the reason with which a job ends as it hands over."""
    reason = f"Job {number} has taken over, with revision {successor.revision}."
    if successor.revision != job.revision:
        reason += f" That is not the revision that this job served, {job.revision}."
    return reason


def passes_on(state: str, reason: str) -> bool | None:
    """Whether the chain goes on after a job that Slurm ends, or None if Slurm is not ending it.

    The arguments are squeue's. A cancel, a preemption and a requeue end the chain: a job that is
    requeued carries the service on itself.
    """
    if state in ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING"):
        return None
    return reason == "TimeLimit" or state in ("TIMEOUT", "NODE_FAIL", "FAILED", "OUT_OF_MEMORY")


def _without_successor(progress: Progress, job: Job, now: float) -> tuple[Progress, Step]:
    if progress.has_given_up:
        return replace(progress, due_at=None), Step.WAIT
    due_at = max(job.due_at, progress.not_before)
    is_due = now >= due_at and not job.has_predecessor
    return replace(progress, due_at=due_at), Step.SUBMIT if is_due else Step.WAIT


def _can_take_over(own: View, successor: View) -> bool:
    """Whether it has as many replicas serving as this job has, or all of its own."""
    enough = min(own.ready_replicas, successor.wanted_replicas or 0)
    return successor.state == "serving" and successor.ready_replicas >= enough


def _ended(progress: Progress, job: Job, last: View, now: float) -> Progress:
    if progress.is_dismissed:
        return _vacant(progress)
    failures = progress.failures + 1
    has_given_up = last.state == "refused" or failures >= MAX_TRIES
    outlook = f"Try {failures + 1} of {MAX_TRIES} follows."
    remedy = f"See `trtctl status --job {progress.successor}`."
    if has_given_up:
        why = "A refusal" if last.state == "refused" else f"Failure number {failures}"
        outlook = f"{why} ends the chain, so the service ends at this job's time limit."
        remedy += f" Once that is fixed, run `trtctl retry --job {job.number}`."
    finding = Finding(
        cause=Cause.SUCCESSOR_FAILED,
        severity="warning",
        message=f"The successor has not taken over. {last.summary} {outlook}",
        remedy=remedy,
    )
    progress = replace(_vacant(progress), failures=failures, has_given_up=has_given_up)
    return _set_back(progress, (finding, *_first_error(last)), now)


def _first_error(view: View) -> tuple[Finding, ...]:
    causes = (each for each in errors(view.findings) if each.cause != Cause.JOB_UNKNOWN)
    return tuple(each.as_warning() for each in causes)[:1]


def _set_back(progress: Progress, findings: tuple[Finding, ...], now: float) -> Progress:
    """Count a setback, and delay the next submission. After the first, there is no delay."""
    earlier = progress.setbacks
    delay = min(_RETRY_SECONDS * 2 ** min(earlier - 1, 16), _LONGEST_RETRY_SECONDS)
    not_before = now + delay if earlier else now
    return replace(progress, setbacks=earlier + 1, not_before=not_before, last_setback=findings)


def _vacant(progress: Progress) -> Progress:
    return replace(progress, successor=None, summary=None, is_dismissed=False, steady=None)


def _concerns(
    progress: Progress, job: Job, successor: Successor, now: float
) -> tuple[Finding, ...]:
    view, remedy = successor.view, f"See `trtctl status --job {progress.successor}`."
    if any(each.failures for each in view.every_replica if each.state != "serving"):
        message = f"The successor, job {progress.successor}, fails to load, and tries again."
        cause = Cause.SUCCESSOR_FAILED
    elif now >= job.stops_at - (job.load_seconds if successor.inherited is None else 0):
        message = (
            f"The successor, job {progress.successor}, is late, so the service may have a gap "
            "after this job's time limit."
        )
        cause, remedy = Cause.SUCCESSOR_LATE, f"{remedy} For later jobs, raise `renew_queue_time`."
    else:
        return ()
    return (Finding(cause=cause, severity="warning", message=message, remedy=remedy),)
