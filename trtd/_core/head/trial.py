"""A head's part in a reload: it ends the old generation, and gives the new target one launch."""

from dataclasses import replace

from trtd._core import targets
from trtd._core.config import FAILED_CLAIMS, Config
from trtd._core.head.gangs import Gang
from trtd._core.head.state import Gathering, Head
from trtd._findings import Finding, errors


def is_outdated(head: Head, gang: Gang) -> bool:
    """Whether the gang must make way for the target's launch config."""
    target = head.membership.target
    if target is None or gang.launch_config.key == target.launch_config.key:
        return False
    return target.on_trial or gang.generation.number <= target.after


def on_token(head: Head, gang: Gang) -> Head:
    """Make what the gang serves the target, which ends any trial of it."""
    if is_outdated(head, gang):
        return head  # it serves on only while its hosts read the target's files ahead
    target = targets.settled(head.membership.target, gang.launch_config, gang.generation.number)
    return head if target is head.membership.target else _with_target(head, target)


def judged(head: Head, phase: Gathering, config: Config, now: float) -> tuple[Head, Gathering]:
    """End a trial that has had its launch or cannot get one, and go back to the fallback.

    Whatever made that launch fail, going back is the safe side.
    """
    membership, last, timeouts = head.membership, head.incident, config.timeouts
    target = membership.target
    if target is None or not target.on_trial:
        return head, phase
    revision = target.launch_config.revision
    if last and last.generation.number > target.after and last.revision == revision:
        reasons: tuple[Finding, ...] = (last.fault.finding,)
        back = targets.given_up(target, reasons, last.generation.number, launched=True)
        return _with_target(head, back), phase
    # The old revision could not launch either while its ranks, or their memory, are still there.
    if membership.lingers(config, now) and now - head.since < timeouts.load:
        phase = replace(phase, lingered_at=now)
        return replace(head, phase=phase), phase
    highest = membership.highest_generation()
    has_waited = now - max(head.since, phase.lingered_at) >= timeouts.gather + timeouts.host
    if phase.unschedulable and (has_waited or highest >= target.after + FAILED_CLAIMS):
        reasons = (*errors(head.plan.findings), *membership.absences(config, now))
        return _with_target(head, targets.given_up(target, reasons, highest, launched=False)), phase
    return head, phase


def _with_target(head: Head, target: targets.Target) -> Head:
    return replace(head, membership=replace(head.membership, target=target))
