"""Makes a node's checkpoint. It runs at each step, so its cost does not grow with the hosts."""

import math

import msgspec

from trtd._core.checkpoint.format import (
    Checkpoint,
    GangPhaseName,
    SavedCoordination,
    SavedFollowing,
    SavedGang,
    SavedGrant,
    SavedHead,
    SavedMember,
    SavedTicket,
)
from trtd._core.head import state as head_state
from trtd._core.head.gangs import Gang
from trtd._core.head.state import Gathering, Head
from trtd._core.member.grants import Grant
from trtd._core.member.state import Member
from trtd._core.node import Node
from trtd._core.reload.commit import Commits, Coordination, Ticket

_PHASE_NAMES: dict[type[head_state.Phase], GangPhaseName] = {
    head_state.Claiming: "claiming",
    head_state.Loading: "loading",
    head_state.Serving: "serving",
    head_state.SavingStacks: "saving-stacks",
    head_state.Unready: "unready",
    head_state.Draining: "draining",
    head_state.Stopping: "stopping",
}


def checkpoint(node: Node, last: Checkpoint | None = None) -> Checkpoint:
    """Return the node's checkpoint. If nothing has changed since `last`, that very object."""
    now, coordination = node.now, node.commits.coordination
    new = Checkpoint(
        incarnation=node.config.incarnation,
        restarts=node.restarts,
        paused=node.paused,
        member=_member(node.member, now),
        head=_head(node.head) if node.head else None,
        tickets=tuple(map(_ticket, node.commits.tickets)),
        coordination=_coordination(coordination, node.commits, now) if coordination else None,
        trial=node.trial.target if node.trial else None,
        peers_away=node.peers_away,
        sequences=last.sequences if last else {},
    )
    if last and new == last:
        return last
    latest = node.inbox.latest.items()
    sequences = {host: (each.incarnation, each.heartbeat, each.report) for host, each in latest}
    return msgspec.structs.replace(new, sequences=sequences)


def _member(member: Member, now: float) -> SavedMember:
    following = None
    if followed := member.followed:
        following = SavedFollowing(
            host=followed.host,
            incarnation=followed.incarnation,
            priority=followed.priority,
            incident_version=followed.incident_version,
        )
    return SavedMember(
        persistent=member.persistent,
        target=member.target,
        has_served=member.has_served,
        following=following,
        view=member.view,
        silent_head=member.silent_head,
        silent_since=member.silent_since,
        inventory=member.inventory,
        surveyed_for=member.inventory_cache.launch_config,
        grant=_grant(member.grant, now) if member.grant else None,
        last_launched=member.last_launched,
        last_gpus=member.last_gpus,
        reserved=member.reserved,
        fault=member.fault,
        late_fault=member.late_fault,
        outcome=member.outcome,
        copies=member.copies,
        leave_by=member.leave_by if member.outcome else None,
    )


def _grant(grant: Grant, now: float) -> SavedGrant:
    quiet_for = None
    if grant.progress_at is not None and grant.health != "none":
        # It adds up over daemons that see no progress, so that restarts cannot hide a hang.
        is_flowing = grant.health == "steady" and not grant.is_progress_assumed
        quiet_for = 0 if is_flowing else math.ceil(round(now - grant.progress_at, 3))
    return SavedGrant(
        generation=grant.generation,
        layout=grant.layout,
        stage=grant.stage,
        step=grant.step,
        done=grant.done,
        pids=grant.pids,
        counts_iterations=grant.counts_iterations,
        quiet_for=quiet_for,
    )


def _head(head: Head) -> SavedHead:
    return SavedHead(
        gang=_gang(head, head.gang) if head.gang else None,
        expected=head.phase.expected if isinstance(head.phase, Gathering) else frozenset(),
        target=head.membership.target,
        incident=head.incident,
        draining=dict(head.membership.draining),
    )


def _gang(head: Head, gang: Gang) -> SavedGang:
    return SavedGang(
        phase=_PHASE_NAMES[type(head.phase)],
        since=head.since,
        generation=gang.generation,
        layout=gang.layout,
        launch_config=gang.launch_config,
        incarnations=gang.incarnations,
        findings=head.plan.findings,
        launched=gang.launched,
        has_served=gang.has_served,
        ready=head.ready,
        was_cut=gang.cut_at > gang.steady_at,
        fault=gang.fault,
        noticed_at=gang.noticed_at,
        reason=gang.reason,
    )


def _ticket(ticket: Ticket) -> SavedTicket:
    return SavedTicket(
        id=ticket.id,
        superseded=ticket.superseded,
        order=ticket.order,
        adopted_at=ticket.adopted_at,
        unable=ticket.unable,
    )


def _coordination(coordination: Coordination, commits: Commits, now: float) -> SavedCoordination:
    ticket = commits.ticket(coordination.ticket)
    return SavedCoordination(
        ticket=coordination.ticket,
        decision=coordination.decision,
        awaited=coordination.awaited,
        retiring=coordination.retiring,
        retired=tuple(
            host for host in coordination.retiring if ticket and host in ticket.confirmed
        ),
        is_waiting=now < coordination.deadline,
    )
