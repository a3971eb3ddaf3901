"""Makes the view of a deployment from a daemon's state."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import msgspec

from trtd._causes import Cause
from trtd._core import summaries, suspects
from trtd._core.config import Config
from trtd._core.head import spares
from trtd._core.head import state as head_state
from trtd._core.head.state import Gathering, Head, avoided, grant_statuses
from trtd._core.incidents import Incident
from trtd._core.member.state import Member
from trtd._core.messages import MemberReport
from trtd._core.persistent_state import PersistentState, ReloadRecord
from trtd._core.targets import ModelSource, Target
from trtd._core.view import (
    Endpoints,
    GpuView,
    IncidentView,
    MemberView,
    RankView,
    ReloadView,
    Role,
    View,
)
from trtd._findings import Finding, by_importance, errors
from trtd._planning.checks import versions
from trtd._planning.inventory import Gpu
from trtd._planning.layout import HostPlacement
from trtd._planning.planner import merge
from trtd._words import printable


def describe(head: Head, config: Config, persistent: PersistentState, now: float) -> View:
    """Return the deployment's status as its head knows it."""
    answering = head.membership.answering(config, now)
    gang, last, target = head.gang, head.incident, head.membership.target
    placements = {placement.host: placement for placement in gang.layout.placements} if gang else {}
    pids = {rank: pid for each in grant_statuses(head).values() for rank, pid in each.pids}
    off = head.membership.switched_off(config, persistent.drained_hosts, now) - placements.keys()

    planning = head.plan.findings
    prospects = head.membership.prospects(config, now)
    if gang is None and (
        len(prospects) < len(config.hosts) or head.membership.lingers(config, now)
    ):
        # That the hosts present have too few GPUs is no news while others are awaited.
        planning = tuple(finding for finding in planning if finding.where)
    layout = gang.layout if gang else head.plan.layout
    left_out = (
        each for each in avoided(head, prospects) if layout and each.host not in layout.hosts
    )
    aside = [each for each in left_out if not each.excused]
    unfit = {}
    if gang and isinstance(head.phase, head_state.Loading | head_state.Serving):
        unfit = spares.unfit(gang.layout, answering, head.membership.constraints(config))
    no_spares = {*unfit, *(each.host for each in aside)}
    others = (
        *of_hosts(head, config, answering, off, now),
        *map(suspects.finding, aside),
        *merge(unfit),
    )
    retry_at = head.phase.retry_at if isinstance(head.phase, Gathering) else None
    source = target.launch_config.source if target else None
    state, summary = summaries.of_head(head, config, (*others, *errors(planning)), now)
    return View(
        state=state,
        summary=summary,
        generation=gang.generation.number if gang else head.membership.highest_generation(),
        head=config.host,
        endpoints=config.endpoints if gang else Endpoints(),
        parallelism=str(gang.layout.shape) if gang else None,
        gpus_per_node=gang.layout.gpus_per_node if gang else None,
        revision=target.launch_config.revision if target else None,
        repository=origin(source) if source else None,
        ranks=tuple(
            RankView(rank=rank, host=host, pid=pids.get(rank))
            for host, placement in placements.items()
            for rank in placement.ranks
        ),
        members=tuple(
            MemberView(host=host, role="drained")
            if host in off
            else _member(
                host, config, answering.get(host), placements, can_take_over=host not in no_spares
            )
            for host in config.hosts
        ),
        findings=by_importance(
            map(as_shown, [*_failures(last), *of_reload(target), *planning, *others])
        ),
        last_incident=incident_view(last),
        failures=last.streak if last and not last.settled else 0,
        retry_at=None if retry_at is None else round(retry_at + config.epoch, 1),
        last_reload=reload_view(persistent.reloads),
    )


def of_hosts(
    head: Head,
    config: Config,
    answering: Mapping[str, MemberReport],
    off: Collection[str],
    now: float,
) -> tuple[Finding, ...]:
    """Return the findings about absent hosts, and those that the members report of themselves.

    The hosts in `off` are drained, so their absence is only a note.
    """
    own = merge({host: _own_findings(report) for host, report in answering.items()})
    own += merge({host: [_SWITCHED_OFF] for host in config.hosts if host in off})
    return *head.membership.absences(config, now, off), *own, *_other_releases(answering)


def origin(source: ModelSource) -> str:
    """Return a revision's folder, or its name and commit on the hub."""
    return printable(source.location)


def describe_alone(member: Member, config: Config) -> View:
    """Return what a member knows of the deployment when it has no view from a head."""
    persistent, outcome = member.persistent, member.outcome
    role: Role = "drained" if persistent.drained else "waiting"
    own = MemberView(
        host=config.host,
        role=role,
        pid=config.pid,
        supervisor_pid=config.supervisor_pid,
        version=config.version,
        quarantine=persistent.quarantine,
    )
    return View(
        state="stopping" if outcome else "waiting",
        summary=summaries.of_member(member, config),
        generation=persistent.highest_generation,
        members=(own,),
        findings=outcome.findings if outcome else (),
        last_incident=incident_view(persistent.incident),
        last_reload=reload_view(persistent.reloads),
    )


def incident_view(last: Incident | None) -> IncidentView | None:
    if last is None:
        return None
    fault = last.fault
    return IncidentView(
        generation=fault.generation.number,
        at=fault.at,
        cause=fault.finding.cause,
        host=fault.host,
        rank=fault.rank,
    )


def reload_view(reloads: tuple[ReloadRecord, ...]) -> ReloadView | None:
    if not reloads:
        return None
    return ReloadView(command=reloads[-1].command, result=reloads[-1].result, at=reloads[-1].at)


def _failures(last: Incident | None) -> tuple[Finding, ...]:
    """Return the latest error of a streak, and its first, which may have caused the others."""
    if last is None or last.recovered_by is not None:
        return ()
    return last.fault.finding, last.first_error


def of_reload(target: Target | None) -> Iterator[Finding]:
    """Yield warnings if the target is a fallback, or an operator has rolled back to it."""
    if target is None:
        return
    yield from (finding.as_warning() for finding in target.findings)
    if target.rejected and not target.findings:
        yield Finding(
            cause=Cause.REVISION_ROLLED_BACK,
            severity="warning",
            message=f"An operator has rolled revision {target.rejected[-1]} back. The deployment "
            f"keeps {target.launch_config.revision}, though the spec may still lead to the other.",
            remedy="Once the spec leads to the revision that should serve, run `trtctl reload`.",
        )


def as_shown(finding: Finding) -> Finding:
    """Return the finding as a status shows it. A download is an error only to the planner."""
    is_progress = finding.cause == Cause.MODEL_DOWNLOADING
    return msgspec.structs.replace(finding, severity="note") if is_progress else finding


def _other_releases(answering: Mapping[str, MemberReport]) -> Iterator[Finding]:
    """Yield a finding for hosts with another release of trtd. A spare may join at any time."""
    return versions.of_trtd({host: _version(report) for host, report in answering.items()})


def _version(report: MemberReport) -> str | None:
    """Return the version that a member runs. 0.2.0 has it only in its inventory."""
    return report.version or (report.inventory.versions.trtd if report.inventory else None)


def _own_findings(report: MemberReport) -> Iterator[Finding]:
    yield from report.warnings
    for gpu in report.quarantine:
        yield Finding(
            cause=Cause.GPU_QUARANTINED,
            severity="warning",
            message=f"GPU {gpu.index} is in quarantine. {gpu.reason}",
            remedy="Once it is repaired, run `trtctl quarantine clear`.",
        )
    if report.drained:
        yield _DRAINED


def _member(
    host: str,
    config: Config,
    report: MemberReport | None,
    placements: Mapping[str, HostPlacement],
    *,
    can_take_over: bool,
) -> MemberView:
    used = placements[host].gpus if host in placements else ()
    role = _role(host, config, report, placements) if report else "absent"
    return member_view(host, role, report, used, can_take_over=can_take_over)


def member_view(
    host: str, role: Role, report: MemberReport | None, used: Iterable[Gpu], *, can_take_over: bool
) -> MemberView:
    """Return a host's entry in the status. A spare that could not take over is shown as waiting."""
    gpus = tuple(GpuView(index=gpu.index, id=gpu.id) for gpu in used)
    member = MemberView(host=host, role=role, gpus=gpus)
    if report is None:
        return member
    offered = report.inventory.free_gpus if report.inventory else ()
    every = report.inventory.gpus if report.inventory else ()
    taken = (gpu for gpu in every if gpu.taken and all(gpu.id != own.id for own in gpus))
    return msgspec.structs.replace(
        member,
        role="waiting" if role == "spare" and not (can_take_over and offered) else role,
        pid=report.pid,
        supervisor_pid=report.supervisor_pid,
        version=_version(report),
        warm_percent=report.read_ahead.percent if report.read_ahead else None,
        offered_gpus=tuple(gpu.index for gpu in offered),
        taken_gpus=tuple(gpu.index for gpu in taken),
        gpu_name=", ".join(dict.fromkeys(gpu.name for gpu in offered)),
        quarantine=report.quarantine,
    )


def _role(
    host: str, config: Config, report: MemberReport, placements: Mapping[str, HostPlacement]
) -> Role:
    if report.drained and host not in placements:
        return "drained"
    if host == config.host:
        return "head"
    if not placements:
        return "waiting"
    return "worker" if host in placements else "spare"


_DRAINED = Finding(
    cause=Cause.HOST_DRAINED,
    severity="note",
    message="This host is drained, and takes no ranks.",
    remedy="When its maintenance is over, run `trtctl resume` for it.",
)
_SWITCHED_OFF = msgspec.structs.replace(
    _DRAINED,
    message="This host is drained, and its trtd does not answer.",
    remedy="When its maintenance is over and its trtd runs, run `trtctl resume` for it.",
)
