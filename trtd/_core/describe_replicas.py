"""The status of a deployment with replicas, made from the views of its copies."""

from collections.abc import Iterator, Sequence

import msgspec

from trtd._causes import Cause
from trtd._core import describe, suspects
from trtd._core.config import Config
from trtd._core.head import leader
from trtd._core.head.state import Head, Leading
from trtd._core.member.state import Member
from trtd._core.messages import MemberReport
from trtd._core.persistent_state import PersistentState
from trtd._core.replicas import rollout
from trtd._core.replicas.copies import ObservedCopy, Stage
from trtd._core.replicas.rollout import Goal
from trtd._core.targets import Target
from trtd._core.view import (
    Endpoints,
    LiveState,
    MemberView,
    RankView,
    ReplicaView,
    Role,
    RolloutView,
    View,
)
from trtd._findings import Finding, by_importance, errors
from trtd._planning.inventory import Gpu
from trtd._planning.planner import merge
from trtd._spec.hostlist import fold
from trtd._words import count, sentences, spans

# The deployment's state is that of its replica which comes first here.
_BEST_FIRST: tuple[LiveState, ...] = (
    "serving",
    "stalled",
    "loading",
    "stopping",
    "backoff",
    "waiting",
)
_STATES: dict[Stage, LiveState] = {
    Stage.IDLE: "waiting",
    Stage.LOADING: "loading",
    Stage.STOPPING: "stopping",
}
# The leader says these of all hosts, so a copy's head need not say them again.
_OF_THE_DEPLOYMENT = (Cause.HOST_ABSENT, Cause.GPU_QUARANTINED, Cause.HOST_SET_ASIDE)


def of_leader(
    head: Head, phase: Leading, config: Config, persistent: PersistentState, now: float
) -> View:
    """Return the deployment's status as its leader knows it."""
    goal = leader.goal_of(head, phase, config, now)
    answering = head.membership.answering(config, now)
    copies = phase.copies
    views = {_replica(each, goal): each for each in copies}
    replicas = _with_missing(list(views), goal.replicas)
    first = best(replicas)
    shown = views.get(first)
    off = head.membership.switched_off(config, persistent.drained_hosts, now)
    progress = _rollout(goal, phase, copies)
    findings = by_importance(
        [
            *describe.of_reload(goal.target),
            *describe.of_hosts(head, config, answering, off, now),
            *(suspects.finding(each.set_aside) for each in answering.values() if each.set_aside),
            *_of_the_pool(phase, copies, answering, goal),
            *_of_copies(copies),
        ]
    )
    findings = by_importance(map(describe.as_shown, findings))
    if first.state == "serving":  # an error would say that the deployment is down
        findings = by_importance(f.as_warning() if f.severity == "error" else f for f in findings)
    incidents = (each.last_incident for each in replicas if each.last_incident)
    target = goal.target.launch_config if goal.target else None
    launch_config = shown.copy.launch_config if shown and first.state == "serving" else target
    return View(
        state=first.state,
        summary=_sentence(replicas, first, progress, goal, findings),
        generation=first.generation if shown else phase.generation,
        head=first.head or config.host,
        leader=config.host,
        endpoints=first.endpoints,
        parallelism=str(shown.copy.layout.shape) if shown else None,
        gpus_per_node=shown.copy.layout.gpus_per_node if shown else None,
        revision=launch_config.revision if launch_config else None,
        repository=describe.origin(launch_config.source) if launch_config else None,
        ranks=first.ranks,
        members=tuple(
            MemberView(host=each.host, role="drained") if each.host in off else each
            for each in _members(head, config, answering, copies)
        ),
        findings=findings,
        last_incident=max(incidents, key=lambda each: each.at, default=None),
        failures=first.failures,
        retry_at=first.retry_at,
        last_reload=describe.reload_view(persistent.reloads),
        replicas=tuple(replicas),
        wanted_replicas=goal.replicas,
        ready_replicas=_ready(replicas),
        rollout=progress,
    )


def of_member(member: Member, config: Config) -> View:
    """Return what a member with no leader knows of the deployment: the copies on its host."""
    alone, own_views = describe.describe_alone(member, config), hosted(member, config)
    view = msgspec.structs.replace(
        alone, replicas=tuple(own_views), wanted_replicas=config.replicas
    )
    first = next((each for each in own_views if each.state == "serving"), None)
    if first is None or member.outcome:
        return view
    return msgspec.structs.replace(
        view,
        state="serving",
        summary=f"Replica {first.replica} serves. Waiting to hear of the others from a leader.",
        generation=first.generation,
        head=first.head,
        endpoints=first.endpoints,
        revision=first.revision,
        ranks=first.ranks,
        ready_replicas=_ready(own_views),
    )


def hosted(member: Member, config: Config) -> list[ReplicaView]:
    """Return the copies on this host, as far as the host knows them by itself."""
    goal = Goal(replicas=config.replicas or 1, target=member.target)
    seen = (
        ObservedCopy(
            copy=each.copy,
            stage=each.state.stage,
            is_retiring=each.is_retiring,
            view=each.state.view,
        )
        for each in member.copies
    )
    return [_replica(each, goal, is_heard=True) for each in seen]


def best(replicas: Sequence[ReplicaView]) -> ReplicaView:
    """Return the first of those that are nearest to serving."""
    return min(replicas, key=lambda each: (_BEST_FIRST.index(each.state), each.is_retiring))


def _replica(each: ObservedCopy, goal: Goal, *, is_heard: bool = False) -> ReplicaView:
    """Return a copy's entry. With `is_heard`, a ready one serves even without its head's view."""
    copy, view = each.copy, each.view
    state = _STATES.get(
        each.stage, "serving" if is_heard and each.stage >= Stage.READY else "stalled"
    )
    summary = "Stopping." if each.stage is Stage.STOPPING else "Starting."
    if each.silent:
        summary = f"Waiting for {fold(each.silent)}."
    if view and view.head == copy.layout.head and view.state in _BEST_FIRST:
        state, summary = view.state, view.summary
    if each.is_retiring and state not in ("serving", "stopping"):
        state, summary = "stopping", "Stopping."
    ranks = (
        RankView(rank=rank, host=placement.host, pid=None)
        for placement in copy.layout.placements
        for rank in placement.ranks
    )
    last = view.last_incident if view else describe.incident_view(each.incident)
    return ReplicaView(
        replica=copy.replica,
        state=state,
        summary=summary,
        generation=view.generation if view else each.running.number if each.running else 0,
        revision=copy.layout.revision,
        head=copy.layout.head,
        slot=copy.slot,
        hosts=copy.layout.hosts,
        endpoints=view.endpoints if view else Endpoints(),
        ranks=view.ranks if view and view.ranks else tuple(ranks),
        is_updated=goal.is_current(each),
        is_retiring=each.is_retiring,
        last_incident=last and msgspec.structs.replace(last, replica=copy.replica),
        failures=view.failures if view else 0,
        retry_at=view.retry_at if view else None,
    )


def _with_missing(replicas: list[ReplicaView], wanted: int) -> list[ReplicaView]:
    """Add an entry for each replica that has no hosts."""
    present = {each.replica for each in replicas if not each.is_retiring}
    unused = (number for number in range(1, wanted + 1) if number not in present)
    missing = [
        ReplicaView(replica=number, state="waiting", summary="Waiting for hosts.")
        for number, _ in zip(unused, range(wanted - len(present)), strict=False)
    ]
    return sorted([*replicas, *missing], key=lambda each: each.replica)


def _ready(replicas: Sequence[ReplicaView]) -> int:
    return len({each.replica for each in replicas if each.state == "serving"})


def _rollout(goal: Goal, phase: Leading, copies: Sequence[ObservedCopy]) -> RolloutView | None:
    if goal.target is None or not (goal.is_on_trial or rollout.is_under_way(goal, copies)):
        return None
    live = [each for each in copies if not each.is_retiring]
    current = [each for each in live if goal.is_current(each)]
    is_moving = any(
        each.stage not in (Stage.IDLE, Stage.PROVEN) and not each.is_broken for each in copies
    )
    has_failed = any(
        each.copy.is_planned and each.failure and not each.has_served for each in current
    )
    is_held = bool(phase.wait.held_by) or phase.wait.no_room is not None
    return RolloutView(
        revision=goal.target.launch_config.revision,
        updated=len({each.copy.replica for each in current if each.stage >= Stage.READY}),
        is_going_back=_is_going_back(goal, goal.target, copies),
        is_stuck=has_failed or (is_held and not is_moving),
    )


def _is_going_back(goal: Goal, target: Target, copies: Sequence[ObservedCopy]) -> bool:
    """Whether the rollout leaves a revision that was given up, and is no later restart or drain."""
    if not (target.rejected or target.findings):
        return False
    if target.on_trial or not all(goal.is_target(each.copy) for each in copies):
        return True
    # The copy that failed has gone, and the one in its place has yet to serve.
    replaced = (each.copy.incident for each in copies if not each.has_served)
    return any(each and each.revision in target.rejected for each in replaced)


def _of_copies(copies: Sequence[ObservedCopy]) -> Iterator[Finding]:
    """Yield what the copies' heads have found, each once and with the replicas that it concerns."""
    replicas: dict[Finding, set[int]] = {}
    for each in copies:
        for finding in each.view.findings if each.view and not each.is_retiring else ():
            if finding.cause not in _OF_THE_DEPLOYMENT:
                replicas.setdefault(finding, set()).add(each.copy.replica)
    for finding, numbers in replicas.items():
        whose = f"replica{'s' * (len(numbers) > 1)} {spans(sorted(numbers))}"
        message = sentences(finding.message, f"This concerns {whose}.")
        yield msgspec.structs.replace(finding, message=message)


def _of_the_pool(
    phase: Leading, copies: Sequence[ObservedCopy], answering: dict[str, MemberReport], goal: Goal
) -> Iterator[Finding]:
    """Yield why a replica has no hosts or a change cannot go on, and what is wrong with spares."""
    wait, used = phase.wait, {host for each in copies for host in each.copy.layout.hosts}
    placed = {each.copy.replica for each in copies if not (each.is_retiring or each.is_broken)}
    if wait.shortage is not None:
        yield from wait.shortage if not placed else (each for each in wait.shortage if each.where)
    if wait.shortage is not None and placed:
        yield rollout.too_few(len(placed), goal.replicas)
    if not any(each.is_about_to_serve for each in copies) and (held := rollout.held(wait)):
        yield held.as_warning()
    yield from (each.as_warning() for each in errors(wait.no_room or ()))
    spares = {
        host: errors(report.inventory.findings)
        for host, report in answering.items()
        if report.inventory and report.fresh and host not in used and not report.drained
    }
    yield from (each.as_warning() for each in merge(spares) if placed)


def _members(
    head: Head, config: Config, answering: dict[str, MemberReport], copies: Sequence[ObservedCopy]
) -> Iterator[MemberView]:
    heads = {each.copy.layout.head for each in copies}
    used: dict[str, dict[Gpu, None]] = {}
    for placement in (one for each in copies for one in each.copy.layout.placements):
        used.setdefault(placement.host, {}).update(dict.fromkeys(placement.gpus))
    for host in config.hosts:
        report = answering.get(host)
        role: Role = "absent"
        if report and host in used:
            role = "head" if host in heads else "worker"
        elif report:
            role = "drained" if report.drained else "spare"
        is_fit = bool(
            report
            and report.inventory
            and not (errors(report.inventory.findings) or report.set_aside)
        )
        yield describe.member_view(host, role, report, used.get(host, ()), can_take_over=is_fit)


def _sentence(
    replicas: Sequence[ReplicaView],
    first: ReplicaView,
    progress: RolloutView | None,
    goal: Goal,
    findings: Sequence[Finding],
) -> str:
    """Return how many replicas serve, any rollout's progress, and what one of the others does."""
    ready = min(_ready(replicas), goal.replicas)
    parts = [
        f"Serving with {ready} of {count(goal.replicas, 'replica')}."
        if ready
        else "No replica serves."
    ]
    if progress:
        doing = "Replacing the replicas"
        if progress.is_going_back:
            doing = f"Going back to revision {progress.revision}"
        elif goal.is_on_trial:
            doing = f"Rolling out revision {progress.revision}"
        stuck = ", and stuck" if progress.is_stuck else ""
        done = f"{progress.updated} of {goal.replicas} done{stuck}"
        parts.append(f"{doing}: {done}.")
    other = next((each for each in replicas if each.state != "serving"), None) if ready else first
    if other and other.head:
        parts.append(f"Replica {other.replica}: {other.summary}")
    elif other:
        parts += map(str, [each for each in findings if each.severity != "note"][:2])
    return sentences(*parts)
