"""From the hosts' checks of a reload or a rollback to the decision: refuse, apply, or switch."""

from collections.abc import Iterator, Mapping
from functools import reduce

import msgspec

from trtd._causes import Cause
from trtd._core import targets
from trtd._core.member.state import Member
from trtd._core.reload import launch_check
from trtd._core.reload.messages import (
    Candidate,
    Decision,
    LaunchChecked,
    ReloadChecks,
    RollbackChecks,
    Staged,
)
from trtd._core.targets import LaunchConfig, Target
from trtd._findings import Finding, by_importance, errors
from trtd._planning.planner import merge, plan
from trtd._spec.hostlist import fold

_NAMED_PARTS = 3


def decide(
    checks: ReloadChecks | RollbackChecks | tuple[Finding, ...], member: Member, *, is_staged: bool
) -> Decision:
    """Return the decision of the member that coordinates. Nothing has been changed before it."""
    if isinstance(checks, tuple):
        return Decision(result="refused", findings=checks)
    if member.outcome:
        return interrupted("The head is stopping.")
    if isinstance(checks, RollbackChecks):
        return _of_rollback(checks, member)
    decided = of_reload(checks)
    if decided.result != "refused" and not is_staged:
        return interrupted("Other reloads have overtaken this one.")
    return decided


def is_rolling_back(member: Member) -> bool:
    """Whether a rollback is under way, which a second command follows and does not repeat."""
    return member.target is not None and member.target.is_rollback


def _of_rollback(checks: RollbackChecks, member: Member) -> Decision:
    if is_rolling_back(member):
        return Decision(result="switching", target=member.target)
    if checks.previous is None:
        return Decision(result="refused", findings=(_NONE_BEFORE,))
    if obstacles := launch_check.obstacles(checks.answers, checks.previous, ()):
        return Decision(result="refused", findings=obstacles)
    if member.launch_config and member.launch_config.key != checks.present.key:
        return interrupted("The revision has changed during the check.")
    known = (each.generation for each in checks.answers.values() if isinstance(each, LaunchChecked))
    generation = max(member.persistent.highest_generation, *known)
    target = targets.rolled_back(member.target, checks.present, checks.previous, generation)
    return Decision(result="switching", target=target)


def interrupted(message: str) -> Decision:
    remedy = "See `trtctl status`, and try again."
    finding = Finding(cause=Cause.RELOAD_INTERRUPTED, message=message, remedy=remedy)
    return Decision(result="refused", findings=(finding,))


def of_reload(checks: ReloadChecks) -> Decision:
    """Return what a reload would do, by the hosts' answers alone."""
    staged = {host: each for host, each in checks.answers.items() if isinstance(each, Staged)}
    candidates = {
        host: each.candidate for host, each in staged.items() if each.candidate and not each.drained
    }
    findings = [*_of_hosts(checks, staged), *_disagreements(staged, candidates)]
    if errors(findings):
        return Decision(result="refused", findings=by_importance(findings))

    target = reduce(targets.newer, (each.target for each in staged.values()), None)
    launch_config = next((each.launch_config for each in candidates.values()), None)
    has_changed = any(each.has_changed for each in staged.values())
    if launch_config:
        needs_launch = _needs_launch(launch_config, target, [staged[host] for host in candidates])
        planned = plan(
            {host: each.inventory for host, each in candidates.items()}, launch_config.constraints
        )
        if planned.layout and needs_launch:
            return _switch(launch_config, target, staged, [*findings, *planned.findings])
        if planned.layout is None:
            # Even with no relaunch now, the next fault would find the deployment unable to launch.
            findings += planned.findings
            is_launched = any(each.has_ranks for each in staged.values())
            is_broken = any(
                errors(each.inventory.findings)
                for h, each in candidates.items()
                if staged[h].has_ranks
            )
            is_harmful = is_broken or (is_launched and (needs_launch or has_changed))
            if is_harmful or (target and _differs(launch_config, target.launch_config)):
                return Decision(result="refused", findings=by_importance([*findings, _NO_PLAN]))
            findings = [f.as_warning() if f.severity == "error" else f for f in findings]

    renewed = targets.renewed(target, launch_config) if target and launch_config else target
    if target and target.on_trial:
        return Decision(result="switching", findings=by_importance(findings), target=target)
    return Decision(
        result="applied" if has_changed else "unchanged",
        findings=by_importance(findings),
        target=renewed,
    )


def _differs(one: LaunchConfig, other: LaunchConfig) -> bool:
    return (one.revision, one.constraints) != (other.revision, other.constraints)


def _needs_launch(launch_config: LaunchConfig, target: Target | None, staged: list[Staged]) -> bool:
    concerned = [each for each in staged if each.has_ranks] or staged
    if any(each.needs_launch for each in concerned):
        return True
    if target:
        return _differs(launch_config, target.launch_config)
    return any(each.revision != launch_config.revision for each in concerned)


def _switch(
    launch_config: LaunchConfig,
    target: Target | None,
    staged: Mapping[str, Staged],
    findings: list[Finding],
) -> Decision:
    fallback = targets.way_back(target)
    if fallback and (unable := _unable_to_go_back(staged)):
        findings = [*findings, _no_way_back(fallback, unable)]
        fallback = None
    generation = max(each.generation for each in staged.values())
    new = targets.switched(target, launch_config, fallback, generation)
    return Decision(result="switching", findings=by_importance(findings), target=new)


def _unable_to_go_back(staged: Mapping[str, Staged]) -> list[str]:
    """Return the hosts with ranks that no longer have the old revision's files.

    While no host has ranks, one host that has the files is reason enough to try.
    """
    unable = [host for host, each in staged.items() if not each.can_go_back]
    if any(each.has_ranks for each in staged.values()):
        return [host for host in unable if staged[host].has_ranks]
    return unable if len(unable) == len(staged) else []


def _of_hosts(checks: ReloadChecks, staged: Mapping[str, Staged]) -> tuple[Finding, ...]:
    found = {host: each for host, each in checks.answers.items() if isinstance(each, tuple)}
    found |= {host: each.faults for host, each in staged.items() if not each.drained}
    serving_on = dict.fromkeys(host for each in staged.values() for host in each.serving_on)
    listed = {*checks.answers, *checks.absent}
    dropped = [*checks.dropped_with_ranks, *(host for host in serving_on if host not in listed)]
    found |= dict.fromkeys(dropped, (_DROPPED,))
    for host in checks.absent:
        found[host] = (_SILENT if host in serving_on else _ABSENT,)
    return merge(found)


def _disagreements(
    staged: Mapping[str, Staged], candidates: Mapping[str, Candidate]
) -> Iterator[Finding]:
    for odd, most in _minorities({host: each.identity for host, each in staged.items()}):
        theirs, ours = staged[odd[0]].identity.text, staged[most[0]].identity.text
        message = f"The spec on this host lists {theirs}, and that of {fold(most)} has {ours}."
        yield _disagreement(Cause.HOST_LIST_MISMATCH, odd, message, "spec and hostfile")
    for odd, most in _minorities({host: each.public_key for host, each in staged.items()}):
        message = f"The key file on this host holds another key than that of {fold(most)}."
        yield _disagreement(Cause.MESH_KEY_MISMATCH, odd, message, "key")
    for odd, most in _minorities(
        {h: each.launch_config.revision for h, each in candidates.items()}
    ):
        names = _different_parts(candidates[odd[0]].parts, candidates[most[0]].parts)
        message = f"The model on this host differs from that on {fold(most)}, in {names}."
        yield _disagreement(Cause.REVISION_MISMATCH, odd, message, "model and spec")


def _minorities(values: Mapping[str, object]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each smaller group of hosts that agree on a value, together with the largest group."""
    groups: dict[object, list[str]] = {}
    for host, value in values.items():
        groups.setdefault(value, []).append(host)
    by_size = sorted(groups.values(), key=lambda hosts: -len(hosts))
    return ((odd, by_size[0]) for odd in by_size[1:])


def _different_parts(one: Mapping[str, str], other: Mapping[str, str]) -> str:
    names = sorted(name for name in {*one, *other} if one.get(name) != other.get(name))
    more = len(names) - _NAMED_PARTS
    shown = ", ".join(names[:_NAMED_PARTS]) + (f" and {more} more" if more > 0 else "")
    return shown or "one of its many files"


def _disagreement(cause: Cause, hosts: list[str], message: str, what: str) -> Finding:
    remedy = f"Copy the same {what} to every host, and reload again."
    return Finding(cause=cause, where=fold(hosts), message=message, remedy=remedy)


def _no_way_back(old: LaunchConfig, hosts: list[str]) -> Finding:
    return Finding(
        cause=Cause.RELOAD_NO_WAY_BACK,
        severity="warning",
        where=fold(hosts),
        message=f"The files of revision {old.revision} have been changed or removed, so there is "
        "nothing to go back to if the new one fails.",
        remedy=targets.KEEP_VERSIONS,
    )


_NONE_BEFORE = Finding(
    cause=Cause.RELOAD_NO_WAY_BACK,
    message="No member knows of a revision that served before this one.",
    remedy="Point the spec at the revision that you want, and run `trtctl reload`.",
)
_ABSENT = Finding(
    cause=Cause.HOST_ABSENT,
    severity="warning",
    message="No trtd of this deployment answers there, so it was not checked.",
    remedy="Give it the same spec, key and model before its trtd starts. If that runs already, "
    "restart it.",
)
_SILENT = msgspec.structs.replace(
    _ABSENT,
    severity="error",
    message="This host has ranks, but its trtd does not answer.",
    remedy="Check it with `trtctl status`, and reload again.",
)
_DROPPED = Finding(
    cause=Cause.RELOAD_DROPS_RANKS,
    message="This host has ranks, and the new host list leaves it out.",
    remedy="Move them with `trtctl drain`, or stop its trtd. Then reload again.",
)
_NO_PLAN = Finding(
    cause=Cause.RELOAD_NO_PLAN,
    message="The hosts that answered could not launch the model after this change.",
    remedy="Fix what the other findings name, and reload again.",
)
