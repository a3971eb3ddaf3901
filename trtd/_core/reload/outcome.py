"""How a reload or a rollback ended. Every member judges that itself, and keeps a record.

So the record does not depend on a command that waits, nor on the head that began the reload.
"""

from dataclasses import dataclass, replace

import msgspec

from trtd._causes import Cause
from trtd._core import targets
from trtd._core.persistent_state import PersistentState, ReloadRecord, ReloadResult
from trtd._core.targets import Target
from trtd._core.view import View
from trtd._findings import Finding, errors

_WAIT_TIMEOUT = 15.0  # for hosts that cannot launch the old revision either
KEPT_RECORDS = 10
_KEPT_FINDINGS = 20  # of each record


@dataclass(frozen=True)
class Trial:
    """A target that is on trial, from when a member hears of it until its end is recorded."""

    target: Target
    busy_at: float  # when the deployment last did more than wait after a failure


def judge(
    trial: Trial, target: Target | None, view: View, now: float, unix_time: float
) -> Trial | ReloadRecord:
    """Return the record of the trial if it has ended, by the present target and view."""
    tried = trial.target
    # With no target, every daemon has restarted since, and they launch what the spec leads to.
    is_forgotten, target = target is None, target or tried
    if view.state != "waiting" or not target.findings:
        trial = replace(trial, busy_at=now)

    def ended(result: ReloadResult, findings: tuple[Finding, ...]) -> ReloadRecord:
        return ReloadRecord(
            id=tried.trial_id,
            command="rollback" if tried.rejected else "reload",
            result=result,
            at=unix_time,
            findings=findings,
        )

    if is_forgotten and view.state == "backoff":
        return ended("failed", errors(view.findings))
    if targets.newer(tried, target) is tried:
        return trial
    is_kept = target.launch_config.key in (tried.launch_config.key, tried.launch_config.revision)
    if target.on_trial or not (is_kept or target.findings):
        return ended("failed", (_OVERTAKEN,))
    if view.rollout:
        is_stuck = bool(target.findings) and view.rollout.is_stuck
        return ended("failed", (*target.findings, *view.findings)) if is_stuck else trial
    if view.state == "serving" and view.revision == target.launch_config.revision:
        return ended("rolled-back" if target.findings else "switched", target.findings)
    is_stuck = view.lacks_its_files or now - trial.busy_at >= _WAIT_TIMEOUT
    if target.findings and (is_kept or is_stuck or view.state == "backoff"):
        return ended("failed", (*target.findings, *errors(view.findings)))
    return trial


def find(persistent: PersistentState, record_id: str) -> ReloadRecord | None:
    return next((each for each in persistent.reloads if each.id == record_id), None)


def recorded(persistent: PersistentState, record: ReloadRecord) -> PersistentState:
    """Add the record to the last few that a member keeps."""
    brief = msgspec.structs.replace(record, findings=record.findings[:_KEPT_FINDINGS])
    return replace(persistent, reloads=(*persistent.reloads, brief)[-KEPT_RECORDS:])


_OVERTAKEN = Finding(
    cause=Cause.RELOAD_INTERRUPTED,
    message="Another reload has overtaken this one.",
    remedy="See `trtctl status`.",
)
