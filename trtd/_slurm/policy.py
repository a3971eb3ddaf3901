"""The decisions of a job's tasks, as functions of values. Nothing here does I/O or reads a clock.

No task coordinates the others, since any node may die. Each reads the job's folder, decides here,
and writes the outcome back.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._core.view import View
from trtd._findings import Finding

ORPHAN_GRACE_SECONDS = 5.0  # for the batch node's task to notice the job's end
SIGNAL_GRACE_SECONDS = 0.5  # in which the task hears of a scancel that reached its member first
_LONGEST_STEP = 3.0
_HEARTBEATS_PER_TIMEOUT = 10
_FROZEN_AFTER = 3  # host timeouts, which by default is as long as the unit's watchdog waits
_SHORTEST_FREEZE = 15.0  # so that a supervisor has time to replace its daemon, or to give up


# The rendezvous: before any daemon starts, the tasks vote on one question after another.


class Vote(enum.Enum):
    """Where the vote on one question stands."""

    OPEN = enum.auto()
    CLOSED = enum.auto()  # the votes so far count, and only those nodes vote from now on
    ALONE = enum.auto()  # no other node's vote has appeared, so the folder is not shared


def vote_state(
    voters: Sequence[str], votes: Mapping[str, bool], waited: float, timeout: float
) -> Vote:
    """Close a vote once all voters have voted, or without the late ones at the timeout."""
    if all(node in votes for node in voters):
        return Vote.CLOSED
    if waited < timeout:
        return Vote.OPEN
    return Vote.CLOSED if len(votes) > 1 else Vote.ALONE


# A task's member. Its supervisor restarts the daemon, and nothing restarts the supervisor.


def ends_job(state: str | None, findings: tuple[Finding, ...], *, has_served: bool) -> bool:
    """Whether the job ends with a member, or goes on without it. The rest is its exit record's."""
    if state == "refused":
        return not has_served
    is_own_fault = any(each.cause == Cause.INTERNAL_ERROR for each in findings)
    return state == "failed" and not is_own_fault  # the restart budget is spent


def is_frozen(silence: float, host_timeout: float) -> bool:
    """Whether a member that has not answered for so long is to be killed."""
    return silence >= max(_FROZEN_AFTER * host_timeout, _SHORTEST_FREEZE)


def counted(seconds: float) -> float:
    """Return how much of one step of a wait counts. A long step means a suspended job."""
    return min(seconds, _LONGEST_STEP)


# The idle timeout: a dead node never comes back into the job, so no wait may be endless.


class JobHeartbeat(msgspec.Struct, frozen=True, kw_only=True):
    """A head's sign that the job is not idle. It keeps a cut-off node from ending the job."""

    version: Literal[1]
    head: str
    at: float


@dataclass(frozen=True)
class IdleTimer:
    """One task's count of how long its job has been unable to launch."""

    node: str
    timeout: float
    idle_for: float = 0.0
    last_heartbeat: JobHeartbeat | None = None
    next_heartbeat_in: float = 0.0
    owes_heartbeat: bool = False

    @property
    def has_expired(self) -> bool:
        return self.idle_for >= self.timeout


def is_idle(view: View | None) -> bool:
    """Whether a node waits for something that may never come. None means that it has no daemon.

    A wait for a download does not count, nor one for a drained host, which the operator chose.
    """
    if view is None:
        return True
    roles = {member.host: member.role for member in view.members}
    if view.state == "stalled":
        return any(roles.get(rank.host) == "absent" for rank in view.ranks)
    is_downloading = any(each.cause == Cause.MODEL_DOWNLOADING for each in view.findings)
    return view.state == "waiting" and "drained" not in roles.values() and not is_downloading


def advance(
    timer: IdleTimer, view: View | None, heartbeat: JobHeartbeat | None, elapsed: float
) -> IdleTimer:
    """Return the timer `elapsed` seconds later. The folder's `heartbeat` matters only when idle."""
    elapsed, timer = counted(elapsed), replace(timer, owes_heartbeat=False)
    if view is None or is_idle(view):
        if heartbeat and heartbeat != timer.last_heartbeat:
            return replace(timer, idle_for=0.0, last_heartbeat=heartbeat)
        return replace(timer, idle_for=timer.idle_for + elapsed)
    if timer.node not in (view.head, view.coordinator):
        return replace(timer, idle_for=0.0)
    left = timer.next_heartbeat_in - elapsed
    return replace(timer, idle_for=0.0, next_heartbeat_in=left, owes_heartbeat=left <= 0)


def after_heartbeat(timer: IdleTimer) -> IdleTimer:
    """Return the timer once its heartbeat is written. One that could not be is owed again."""
    interval = timer.timeout / _HEARTBEATS_PER_TIMEOUT
    return replace(timer, next_heartbeat_in=interval, owes_heartbeat=False)


# The job's end. A job is orphaned if its batch script has died with its node: Slurm then keeps it
# even when its last task has gone, so that task cancels it.


@dataclass(frozen=True, kw_only=True)
class TaskProgress:
    """The nodes whose tasks have started, know of the job's end, and are done."""

    started: frozenset[str]
    stopping: frozenset[str]
    done: frozenset[str]


def may_be_orphaned(tasks: TaskProgress, nodes: int) -> bool:
    """Whether to ask Slurm: only the last task does, and only if some node is missing."""
    return len(tasks.stopping) != nodes and tasks.stopping == tasks.done


def is_orphaned(tasks: TaskProgress, batch_node: str | None) -> bool:
    """Whether all tasks that know of the end are done, and the batch node's is not among them."""
    is_lost = batch_node in tasks.started and batch_node not in tasks.stopping
    return is_lost and bool(tasks.done) and tasks.stopping == tasks.done
