"""Passes each event to the rule for it, and works out the actions that follow from the step."""

from dataclasses import replace

import msgspec

from trtd._core import actions, events, inbox, suspects
from trtd._core.config import HEARTBEAT, RESTART_GRACE, SILENCE, TEARDOWN_TIMEOUT
from trtd._core.head import heartbeats, leader
from trtd._core.head import state as head_state
from trtd._core.head.state import Head, Leading
from trtd._core.member import head_messages, hosting, late_faults, local_events
from trtd._core.member import state as member_state
from trtd._core.messages import HeadHeartbeat, MemberReport, Message
from trtd._core.node import election, reloads
from trtd._core.node.state import Node
from trtd._core.node.transition import Transition
from trtd._core.reload import commit

_PAUSE = 3 * HEARTBEAT  # with no tick for this long, the daemon itself was held up


def step(node: Node, event: events.Event, now: float) -> tuple[Node, list[actions.Action]]:
    """Return the node after the event, and what the shell must do. `now` is monotonic."""
    gap = now - node.stepped_at
    pause = gap - HEARTBEAT if gap > _PAUSE else 0.0
    paused, config = node.paused + pause, node.config
    if isinstance(event, events.Tick):
        config = config.at(event.unix_time, now - paused)
    elif pause:
        config = replace(config, epoch=config.epoch + pause)
    if gap >= SILENCE:
        config = replace(config, resumed_at=now - paused)
    turn = Transition(replace(node, config=config, stepped_at=now, paused=paused), now - paused)
    _run(turn, event)
    return turn.node, turn.todo


def _run(turn: Transition, event: events.Event) -> None:
    before = turn.node
    _on_event(turn, event)
    election.deliver_to_self(turn)
    if turn.node.member.is_successor:
        told = late_faults.told(turn.node.member, turn.config, turn.now)
        turn.node = replace(turn.node, member=told)
    if turn.node.member.outcome and turn.node.member.copies:
        turn.update_member(hosting.retire_if_leaving(turn.node.member))
        election.deliver_to_self(turn)
    old, new = before.member, turn.node.member
    if isinstance(event, events.Tick) or new.target != old.target or new.view_id != old.view_id:
        reloads.follow_trial(turn, new.target)
    _act_on_changes(turn, before)


def _act_on_changes(turn: Transition, before: Node) -> None:
    """Add the actions that keep links, locks and disk in line with the node, and that end it."""
    old = before.member
    has_new_hosts = turn.node.head and before.config.hosts != turn.config.hosts
    if has_new_hosts or (before.head is None) != (turn.node.head is None):
        others = tuple(host for host in turn.config.hosts if host != turn.config.host)
        turn.todo.append(actions.Dial(others if turn.node.head else ()))
    member = turn.node.member
    is_late = turn.now >= member.leave_by + TEARDOWN_TIMEOUT
    if is_late:
        member = local_events.with_ranks_left(member, turn.config)
        turn.node = replace(turn.node, member=member)
    if member.locked_gpus != old.locked_gpus:
        turn.todo.append(actions.Reserve(member.locked_gpus))
    if member.persistent is not old.persistent and member.persistent != old.persistent:
        turn.todo.append(actions.Persist(member.persistent))
    if member.outcome and (is_late or (member.is_idle and turn.node.head is None)):
        turn.todo.append(actions.Exit(member.outcome))


def _on_event(turn: Transition, event: events.Event) -> None:
    member, config, now = turn.node.member, turn.config, turn.now
    if isinstance(event, events.Tick):
        _on_tick(turn)
    elif isinstance(event, events.Received):
        _on_message(turn, event.message)
    elif isinstance(event, events.EndpointsChanged):
        reloads.reconfigure(turn, replace(config, endpoints=event.endpoints))
    elif isinstance(event, events.RestartAnnounced):
        _announce_restart(turn)
    elif isinstance(event, events.LimitsChanged):
        reloads.reconfigure(turn, replace(config, timeouts=event.timeouts, restarts=event.restarts))
    elif isinstance(event, events.HostEvent):
        turn.update_member(local_events.on_host_event(member, config, event, now))
    elif isinstance(event, events.GrantEvent):
        turn.update_member(local_events.on_grant_event(member, config, event, now))
    elif isinstance(event, events.CopyEvent):
        turn.update_member(hosting.on_event(member, config, event, now))
    elif isinstance(event, events.ReloadEvent):
        reloads.on_event(turn, event)
    elif turn.node.head:
        _on_head_event(turn, turn.node.head, event)


def _on_tick(turn: Transition) -> None:
    before, config, now = turn.node.member, turn.config, turn.now
    member, todo = head_messages.on_tick(before, config, now)
    member, more = local_events.on_tick(member, config, now)
    turn.update_member((member, todo + more))
    election.deliver_to_self(turn)
    if turn.node.head:
        turn.advance(turn.node.head)
    else:
        election.on_tick(turn, before)
    followed = turn.node.member.followed
    head = followed.host if followed else None
    commits = commit.with_target(turn.node.commits, turn.node.member.target)
    turn.update_commits(*commit.on_tick(commits, config, head, now))


def _on_head_event(turn: Transition, head: Head, event: events.HeadEvent) -> None:
    config, now = turn.config, turn.now
    match event:
        case events.LinkChanged(host, trouble):
            turn.note_trouble(host, trouble)
            if trouble is None:
                turn.send(host, heartbeats.heartbeat(head, config, host))
        case events.RemoteCommandWanted(generation, host, command):
            head = head_state.with_command(head, generation, host, command)
            turn.update_head(head)
            turn.send(host, heartbeats.heartbeat(head, config, host))
        case events.RestartAsked() if isinstance(head.phase, Leading):
            turn.advance(leader.restarted(head, head.phase))
        case events.RestartAsked():
            turn.update_head(head_state.restarted(head, config, now), announce=True)
        case events.RetryAsked():
            turn.advance(head_state.retried(head))
        case events.HostDrainProposed(host):
            is_approved = (
                leader.may_drain(head, head.phase, config, host, now)
                if isinstance(head.phase, Leading)
                else head_state.may_drain_host(head, config, host, now)
            )
            turn.update_head(
                head_state.with_drain_verdict(head, host, now, is_approved=is_approved)
            )
        case events.SetAsideCleared(host) if head.incident:
            kept = suspects.without(head.incident.suspects, host)
            turn.advance(head_state.with_suspects(head, kept))


def _on_message(turn: Transition, message: Message) -> None:
    sender = message.sender
    if message.identity != turn.config.identity:
        reloads.hear_of_commits(turn, message)  # one of them may bring the sender's host list
    if message.identity != turn.config.identity:  # again, since ours may have changed
        if not inbox.is_lagging(turn.node.inbox, message, turn.now):
            _on_stranger(turn, message)
        return
    is_peer = sender != turn.config.host and sender in turn.config.hosts
    if is_peer and (admitted := inbox.admit(turn.node.inbox, message, turn.now)):
        turn.node = replace(turn.node, inbox=admitted)
        if message.away_for or sender in turn.node.peers_away:
            others = {host: at for host, at in turn.node.peers_away.items() if host != sender}
            own = {sender: turn.now + message.away_for} if message.away_for else {}
            turn.node = replace(turn.node, peers_away=others | own)
        reloads.hear_of_commits(turn, message)
        election.on_body(turn, sender, message.incarnation, message.body)


def _on_stranger(turn: Transition, message: Message) -> None:
    sender, finding = message.sender, inbox.disagreement(turn.config.identity, message.identity)
    placed = msgspec.structs.replace(finding, where=sender)
    noted = inbox.with_stranger(turn.node.inbox, sender, placed, turn.now)
    turn.node = replace(turn.node, inbox=noted)
    if sender in turn.config.hosts:
        turn.note_trouble(sender, finding)
    if isinstance(message.body, HeadHeartbeat):  # answer, so that it sees the difference too
        # A head that adopts our host list before this arrives takes it for a report.
        is_ours = message.identity.deployment == turn.config.identity.deployment
        report = member_state.report(turn.node.member, turn.config)
        turn.send(sender, report if is_ours else MemberReport(following=None, pid=report.pid))


def _announce_restart(turn: Transition) -> None:
    turn.node = replace(turn.node, away_until=turn.now + RESTART_GRACE)
    if turn.node.head:
        turn.update_head(turn.node.head, announce=True)
    elif followed := turn.node.member.followed:
        turn.send(followed.host, member_state.report(turn.node.member, turn.config))
