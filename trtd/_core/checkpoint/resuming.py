"""Makes a node of a checkpoint. To its peers, the daemon has only been silent for a while.

The time in which no daemon ran counts against no peer, and not as time without progress. It does
count towards the timeouts of a load and of a drain, since the ranks went on with those.
"""

from collections.abc import Mapping
from dataclasses import replace

from trtd._core import actions, node
from trtd._core.checkpoint.format import (
    Checkpoint,
    GangPhaseName,
    SavedCoordination,
    SavedGang,
    SavedGrant,
    SavedHead,
    SavedMember,
    SavedTicket,
)
from trtd._core.config import SILENCE, Config
from trtd._core.head import leader
from trtd._core.head import state as head_state
from trtd._core.head.gangs import Gang
from trtd._core.head.membership import Heard, Membership
from trtd._core.head.state import Gathering, Head
from trtd._core.inbox import Inbox, Latest
from trtd._core.member import grants
from trtd._core.member import state as member_state
from trtd._core.member.grants import Grant
from trtd._core.member.state import FollowedHead, Member
from trtd._core.member.surveys import InventoryCache
from trtd._core.messages import GrantStatus, MemberReport
from trtd._core.node import Node
from trtd._core.reload.commit import CONFIRM_TIMEOUT, RESEND_INTERVAL, Commits, Coordination, Ticket
from trtd._core.reload.outcome import Trial
from trtd._core.view import View
from trtd._planning.planner import Plan

_MESSAGES_PER_DAEMON = 1 << 40  # more than one sends in its life


def resume(saved: Checkpoint, config: Config, staged: Mapping[str, Config], now: float) -> Node:
    """Return the node that carries on. `staged` has the config of each of its tickets.

    `config` and `now` are as for `node.start`.
    """
    fresh = node.start(config, saved.member.persistent, now)
    now -= saved.paused
    config = replace(
        config, incarnation=saved.incarnation, epoch=config.epoch + saved.paused, resumed_at=now
    )
    away = {host: until for host, until in saved.peers_away.items() if until > now}
    member, coordination = _member(saved.member, config, away, now), saved.coordination
    latest = {
        host: Latest(incarnation, now, heartbeat, report)
        for host, (incarnation, heartbeat, report) in saved.sequences.items()
    }
    return replace(
        fresh,
        config=config,
        member=member,
        head=_head(saved.head, member, config, away, now) if saved.head else None,
        view=member.view if saved.head else None,
        keeps_view_until=now + SILENCE,
        lead_at=max(fresh.lead_at - saved.paused, node.earliest_lead(member, config)),
        paused=saved.paused,
        restarts=saved.restarts + 1,
        peers_away=away,
        sequence=(saved.restarts + 1) * _MESSAGES_PER_DAEMON,
        inbox=Inbox(latest),
        commits=Commits(
            tickets=tuple(_ticket(each, staged[each.id], coordination) for each in saved.tickets),
            coordination=_coordination(coordination, now) if coordination else None,
            resend_at=now + RESEND_INTERVAL,
        ),
        trial=Trial(saved.trial, now) if saved.trial else None,
    )


def unfinished(resumed: Node) -> list[actions.Action]:
    """Return what the shell must do first, once it has attached to any ranks.

    A checkpoint is written before its actions are performed, so some of these may have been done.
    """
    config, member = resumed.config, resumed.member
    todo: list[actions.Action] = [
        actions.Persist(member.persistent),
        actions.Reserve(member.locked_gpus),
    ]
    if resumed.head:
        todo.append(actions.Dial(tuple(host for host in config.hosts if host != config.host)))
    for each in (each for each in member.copies if not each.is_queued):
        todo.append(actions.StartCopy(each.copy))
        if each.is_retiring:
            todo.append(actions.RetireCopy(each.copy.id, at_once=False))
    return [*todo, *(_of_grant(member.grant, config) if member.grant else ())]


def _of_grant(grant: Grant, config: Config) -> list[actions.HostAction]:
    is_head, is_open = grant.layout.head == config.host, grant.done != grant.step
    match grant.stage, grant.step:
        case "preparing", _:
            return [actions.Prepare(grant.generation, grant.layout)]
        case "releasing", _:
            return [actions.Release()]
        case "launched", "launch" if is_head:
            return [actions.StartLauncher()]
        case "launched", "examine" if is_open:
            return [actions.SaveStacks()]
        case "launched", "drain" if is_head and is_open:
            return [actions.Loaded(), actions.DrainRequests()]
        case "launched", "serve" | "drain":
            return [actions.Loaded()]
    return []


def _member(saved: SavedMember, config: Config, away: Mapping[str, float], now: float) -> Member:
    followed = None
    if head := saved.following:
        followed = FollowedHead(
            head.host,
            head.incarnation,
            head.priority,
            head.incident_version,
            heard_at=away.get(head.host, now),
            sent_at=now + config.epoch,
        )
    has_grant = saved.grant is not None
    return Member(
        persistent=saved.persistent,
        host=config.host,
        copies=saved.copies,
        started_at=now,
        is_successor=True,
        followed=followed,
        silent_head=saved.silent_head,
        silent_since=saved.silent_since,
        view=saved.view,
        has_served=saved.has_served,
        target=saved.target,
        inventory_cache=InventoryCache(
            inventory=saved.inventory,
            launch_config=saved.surveyed_for,
            fresh=has_grant,
            is_inherited=not has_grant,
        ),
        grant=_grant(saved.grant, config, now) if saved.grant else None,
        last_launched=saved.last_launched,
        last_gpus=saved.last_gpus,
        reserved=saved.reserved,
        reserved_until=now + config.timeouts.wait,
        fault=saved.fault,
        late_fault=saved.late_fault,
        outcome=saved.outcome,
        leave_by=float("inf") if saved.leave_by is None else saved.leave_by,
    )


def _grant(saved: SavedGrant, config: Config, now: float) -> Grant:
    grant = Grant(
        saved.generation,
        saved.layout,
        stage=saved.stage,
        step=saved.step,
        done=saved.done,
        pids=saved.pids,
        remote_command_started=bool(saved.pids),
        progress_at=None if saved.quiet_for is None else now - saved.quiet_for,
        is_progress_assumed=True,
        counts_iterations=saved.counts_iterations,
    )
    return grants.with_health(grant, config, now)


def _head(
    saved: SavedHead, member: Member, config: Config, away: Mapping[str, float], now: float
) -> Head:
    own = Heard(member_state.report(member, config), config.incarnation, now)
    assumed = _assumed_reports(saved.gang, member.view, away, now) if saved.gang else {}
    membership = Membership(heard=assumed, target=saved.target, draining=saved.draining)
    expected = saved.expected or frozenset(config.hosts)
    replicas = member.view.replicas if member.view else ()
    head = Head(
        phase=leader.begin(expected, replicas, now)
        if config.replicas
        else Gathering(expected=expected),
        since=now,
        membership=membership.with_report(config.host, own),
        incident=saved.incident,
    )
    return _with_gang(head, saved.gang, now) if saved.gang else head


def _with_gang(head: Head, saved: SavedGang, now: float) -> Head:
    gang = Gang(
        saved.generation,
        saved.layout,
        saved.layout.outline(),
        saved.launch_config,
        saved.incarnations,
        launched=saved.launched,
        steady_at=now if saved.has_served else float("-inf"),
        cut_at=now if saved.was_cut else float("-inf"),
        fault=saved.fault,
        noticed_at=saved.noticed_at,
        reason=saved.reason,
    )
    phases: dict[GangPhaseName, head_state.GangPhase] = {
        "claiming": head_state.Claiming(gang),
        "loading": head_state.Loading(gang),
        "serving": head_state.Serving(gang, saved.ready),
        "saving-stacks": head_state.SavingStacks(gang),
        "unready": head_state.Unready(gang),
        "draining": head_state.Draining(gang),
        "stopping": head_state.Stopping(gang),
    }
    return replace(
        head,
        phase=phases[saved.phase],
        since=saved.since if saved.phase in ("loading", "serving", "draining") else now,
        plan=Plan(saved.layout, saved.findings),
    )


def _assumed_reports(
    gang: SavedGang, view: View | None, away: Mapping[str, float], now: float
) -> dict[str, Heard]:
    """Return for each host of the gang a report that all is well, until it sends its own.

    A head that knew nothing of a host would assign it nothing, which is the order to stop.
    """
    daemons = {each.host: each.pid for each in view.members} if view else {}
    pids = {each.rank: each.pid for each in view.ranks if each.pid} if view else {}
    heard = {}
    for placement in gang.layout.placements:
        own = tuple((rank, pids[rank]) for rank in placement.ranks if rank in pids)
        status = GrantStatus(generation=gang.generation, stage="launched", pids=own)
        report = MemberReport(
            following=gang.generation.head,
            pid=daemons.get(placement.host) or 0,
            grant_status=None if gang.phase == "claiming" else status,
        )
        incarnation, at = gang.incarnations[placement.host], away.get(placement.host, now)
        heard[placement.host] = Heard(report, incarnation, at, is_assumed=True)
    return heard


def _ticket(saved: SavedTicket, config: Config, last: SavedCoordination | None) -> Ticket:
    return Ticket(
        id=saved.id,
        config=config,
        superseded=saved.superseded,
        order=saved.order,
        adopted_at=saved.adopted_at,
        confirmed=frozenset(last.retired if last and last.ticket == saved.id else ()),
        unable=saved.unable,
    )


def _coordination(saved: SavedCoordination, now: float) -> Coordination:
    return Coordination(
        ticket=saved.ticket,
        decision=saved.decision,
        awaited=saved.awaited,
        retiring=saved.retiring,
        deadline=now + CONFIRM_TIMEOUT if saved.is_waiting else 0.0,
    )
