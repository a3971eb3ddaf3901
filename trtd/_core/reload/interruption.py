"""Foresees that a reload will stop the only replica, by the hosts' checks of the new spec."""

from dataclasses import replace

import msgspec

from trtd._core import first_copy
from trtd._core.config import Config
from trtd._core.head import leader
from trtd._core.head.state import Head, Leading
from trtd._core.reload.messages import Decision, ReloadChecks, Staged
from trtd._core.replicas import placement, rollout
from trtd._core.replicas.copies import Copy, Stage
from trtd._core.replicas.placement import Pool, Room
from trtd._findings import by_importance


def warned(
    decided: Decision, checks: ReloadChecks, head: Head, old: Config, new: Config, now: float
) -> Decision:
    """Return the decision, with a warning if its rollout costs a load with no service."""
    target = decided.target
    if decided.result != "switching" or target is None or not new.replicas:
        return decided
    copies = _copies(head)[: new.replicas]  # the others retire first
    if len(copies) != 1 or not _serves(head):
        return decided
    pool = Pool(
        inventories={
            host: each.candidate.inventory
            for host, each in checks.answers.items()
            if isinstance(each, Staged) and each.candidate and not each.drained
        },
        constraints=target.launch_config.constraints,
        slots=new.slots,
    )
    if isinstance(head.phase, Leading):
        present = leader.pool_for_a_change(head, head.phase, old, now)
        pool = replace(pool, set_aside=present.set_aside, unfit=present.unfit)
    if isinstance(placement.find(pool, copies, (), replica=0), Room):
        return decided
    findings = by_importance([rollout.INTERRUPTS, *decided.findings])
    return msgspec.structs.replace(decided, findings=findings)


def _copies(head: Head) -> list[Copy]:
    """Return the copies that stay, those that serve first. Without `replicas`, it is the gang's."""
    if not isinstance(head.phase, Leading):
        return list(filter(None, [first_copy.of_gang(head)]))
    live = (each for each in head.phase.copies if not each.is_retiring)
    return [each.copy for each in sorted(live, key=lambda each: each.stage < Stage.READY)]


def _serves(head: Head) -> bool:
    copies = head.phase.copies if isinstance(head.phase, Leading) else ()
    return head.ready or any(each.stage >= Stage.READY for each in copies if not each.is_retiring)
