"""What a head tells each host. Large parts go only to a host that lacks them."""

import msgspec

from trtd._core import incidents
from trtd._core.config import FEW_HOSTS, Config
from trtd._core.head import state
from trtd._core.head.state import Head
from trtd._core.messages import Assignment, HeadHeartbeat, MemberReport, Resignation, Step
from trtd._core.targets import Target
from trtd._core.view import MemberView, View

# A phase that is not here gives no assignment, which is the order to end the ranks.
_STEPS: dict[type[state.Phase], Step] = {
    state.Claiming: "claim",
    state.Loading: "launch",
    state.Serving: "serve",
    state.SavingStacks: "examine",
    state.Unready: "serve",
    state.Draining: "drain",
}


def view_to_send(head: Head, config: Config, view: View, before: View | None) -> View:
    """Return the view for other hosts. While many hosts launch, it has no ranks and no GPUs.

    Telling each host of every rank at every change would take quadratic time. So they get the
    whole view once the model serves, or once the view has lasted a heartbeat.
    """
    if len(config.hosts) > FEW_HOSTS and config.replicas:
        # With replicas something changes all the time, so `trtctl status` fetches the rest.
        drained = (each for each in view.members if each.role == "drained")  # for a later leader
        members = tuple(MemberView(host=each.host, role=each.role) for each in drained)
        return msgspec.structs.replace(
            view, ranks=(), members=members, replicas=(), findings=(), is_outline=True
        )
    has_lasted = view == before and not isinstance(head.phase, state.Claiming)
    if len(config.hosts) <= FEW_HOSTS:
        return view
    if head.ready or has_lasted:  # but not how warm each is, which may change every second
        members = tuple(msgspec.structs.replace(each, warm_percent=None) for each in view.members)
        return msgspec.structs.replace(view, members=members)
    members = tuple(
        MemberView(host=each.host, role=each.role, pid=each.pid) for each in view.members
    )
    return msgspec.structs.replace(view, ranks=(), members=members)


def heartbeat(
    head: Head, config: Config, host: str, view: View | None = None, view_id: int = 0
) -> HeadHeartbeat:
    heard, version = head.membership.heard.get(host), incidents.version(head.incident)
    priority = state.priority(head, config)
    if heard is None:
        return HeadHeartbeat(priority=priority, outcome=head.outcome, incident_version=version)
    return HeadHeartbeat(
        priority=priority,
        incarnation=heard.incarnation,
        assignment=_assignment(head, host),
        unschedulable=head.unschedulable,
        outcome=head.outcome,
        view=view if heard.report.view_id != view_id else None,
        view_id=view_id,
        incident_version=version,
        incident=head.incident if heard.report.incident_version < version else None,
        target=_target_for(head, config, heard.report),
        newest_target=head.membership.newest_target,
        restarted_after=head.membership.restarted_after,
        copy_orders=head.phase.orders.get(host) if isinstance(head.phase, state.Leading) else None,
    )


def last_heartbeat(head: Head, config: Config, resignation: Resignation) -> HeadHeartbeat:
    """Return what a head that resigns tells all its members."""
    return HeadHeartbeat(
        priority=state.priority(head, config),
        resignation=resignation,
        incident_version=incidents.version(head.incident),
        incident=head.incident,
    )


def _target_for(head: Head, config: Config, report: MemberReport) -> Target | None:
    """Return the target if that member lacks it.

    A head that is stopping sends none, or the target would outlive a stop of all members.
    """
    own, target = head.membership.heard.get(config.host), head.membership.target
    is_leaving = own is not None and own.report.leaving
    return None if is_leaving or report.target == target else target


def _assignment(head: Head, host: str) -> Assignment | None:
    gang, step = head.gang, _STEPS.get(type(head.phase))
    if gang is None or step is None or host not in gang.incarnations:
        return None
    is_new = step == "claim" and state.grant_status(head, host) is None
    return Assignment(
        generation=gang.generation,
        step=step,
        layout=gang.outline.with_placement(gang.layout.placement(host)) if is_new else None,
        command=gang.commands.get(host),
    )
