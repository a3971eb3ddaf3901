"""What the leader makes of its members' reports: each copy's condition, from all its hosts."""

from collections.abc import Collection, Iterable, Mapping
from functools import reduce

from trtd._core import incidents
from trtd._core.config import SILENCE, Config
from trtd._core.head.membership import Membership
from trtd._core.incidents import Incident
from trtd._core.replicas.copies import Copy, CopyState, HostedCopy, ObservedCopy, Stage
from trtd._planning.names import Generation


def observe(
    membership: Membership,
    ordered: Iterable[Copy],
    retired: Collection[str],
    config: Config,
    since: float,
    now: float,
) -> list[ObservedCopy]:
    """Return every copy that a host reports or that has just been `ordered`, by replica.

    The leader has `retired` some, which the reports may not show yet. `since` is when it began to
    listen. A silent host counts with its last report, unless that is all that is left of a
    copy that retires.
    """
    copies, heard = {copy.id: copy for copy in ordered}, membership.heard
    parts: dict[str, dict[str, HostedCopy]] = {}
    for host in config.hosts:
        for each in heard[host].report.copies if host in heard else ():
            copies[each.copy.id] = each.copy
            parts.setdefault(each.copy.id, {})[host] = each
    in_order = sorted(copies.values(), key=lambda copy: (copy.replica, copy.after, copy.id))
    leaving = {*retired}
    leaving |= {key for key, own in parts.items() if any(e.is_retiring for e in own.values())}
    return [
        _observe(copy, parts.get(copy.id, {}), leaving, membership, config, since, now)
        for copy in in_order
        if copy.id not in leaving
        or any(now - heard[h].at < SILENCE for h in parts.get(copy.id, ()))
    ]


def _observe(
    copy: Copy,
    parts: Mapping[str, HostedCopy],
    leaving: Collection[str],
    membership: Membership,
    config: Config,
    since: float,
    now: float,
) -> ObservedCopy:
    hosts, heard = copy.layout.hosts, membership.heard
    heard_at = {host: heard[host].at if host in heard else since - SILENCE for host in hosts}
    silent = tuple(host for host in hosts if now - heard_at[host] >= SILENCE)
    reports = {host: heard[host].report for host in hosts if host not in silent}
    states = {host: each.state for host, each in parts.items() if host in reports}
    of_head = states.get(copy.layout.head)
    stage = (
        of_head.stage if of_head else max((s.stage for s in states.values()), default=Stage.IDLE)
    )
    if silent:
        stage = min(stage, Stage.READY)
    overdue = (host for host in silent if now - heard_at[host] >= config.timeouts.host)
    lost = tuple(overdue) if stage < Stage.READY else ()
    if not states and not lost:  # it may well serve on while its daemons are away
        last = max((each.state.stage for each in parts.values()), default=Stage.IDLE)
        stage = min(last, Stage.STALLED)
    incident = reduce(incidents.newer, (each.state.incident for each in parts.values()), None)
    running = next(filter(None, (each.state.generation for each in parts.values())), None)
    if lost and running and not incidents.is_past(running, incident):
        at = heard_at[lost[0]] + config.epoch
        incident = loss(running, copy.layout.revision, lost[0], at, incident, config, now)
    is_stuck = stage is Stage.IDLE and any(each.is_stuck for each in states.values())
    return ObservedCopy(
        copy=copy,
        stage=stage,
        is_retiring=copy.id in leaving,
        has_served=any(each.state.has_served for each in parts.values()),
        running=running,
        failure=next(filter(None, (each.state.failure for each in parts.values())), None),
        incident=incident if parts else copy.incident,
        is_lingering=any(each.is_lingering for each in states.values()),
        lacks_ranks=any(host not in states or not states[host].generation for host in reports),
        silent=silent,
        lost=lost,
        unfit=tuple(
            host
            for host, each in states.items()
            if (is_stuck and each.is_unfit) or _is_cut_off(copy, host, states)
        ),
        is_unplaced=stage is Stage.IDLE
        and any(_is_unplaced(copy, host, leaving, membership) for host in reports),
        taken_gpus=tuple(
            (host, gpu)
            for host, each in states.items()
            if is_stuck or copy.id in leaving
            for gpu in each.taken_gpus
        ),
        drained=tuple(host for host, report in reports.items() if report.drained),
        view=of_head.view if of_head else None,
    )


def loss(
    generation: Generation,
    revision: str,
    host: str,
    at: float,
    previous: Incident | None,
    config: Config,
    now: float,
) -> Incident:
    """Return the incident for a copy that has lost a host. Its own head may be unable to."""
    fault = incidents.host_lost(generation, host, "This host's trtd fell silent.", at)
    noticed = now + config.epoch
    return incidents.record(fault, previous, author=config.host, revision=revision, noticed=noticed)


def _is_cut_off(copy: Copy, host: str, states: Mapping[str, CopyState]) -> bool:
    """Whether that worker and the copy's head do not hear each other, though the leader does."""
    of_head = states.get(copy.layout.head)
    if of_head is None or of_head.stage >= Stage.READY:
        return False
    return host in of_head.unheard and copy.layout.head in states[host].unheard


def _is_unplaced(copy: Copy, host: str, leaving: Collection[str], membership: Membership) -> bool:
    """Whether one of its GPUs there is in quarantine, or has gone to another copy."""
    report = membership.heard[host].report
    if any(each.id in copy.gpus_on(host) for each in report.quarantine):
        return True
    staying = [each.copy for each in report.copies if each.copy.id not in leaving]
    return copy not in staying and any(other.collides(copy, host) for other in staying)
