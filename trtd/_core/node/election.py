"""The election, and the heartbeats and reports from which it follows.

A member that hears from no head makes itself head after a delay, which is shortest for the first
host in the list, and sends heartbeats to all the others. Of two heads, the one with the lower
priority yields, and the one left hands over to the first host of the best plan. Safety does not
rest on there being one head, but on each member granting its GPUs to one generation at a time.
"""

from dataclasses import replace

from trtd._core.config import SILENCE
from trtd._core.head import heartbeats, leader, transitions
from trtd._core.head import state as head_state
from trtd._core.head.membership import Heard
from trtd._core.head.state import Gathering, Head, Leading
from trtd._core.member import head_messages
from trtd._core.member import state as member_state
from trtd._core.member.state import Member
from trtd._core.messages import HeadHeartbeat, MemberReport, Resignation
from trtd._core.node.state import earliest_lead, election_delay
from trtd._core.node.transition import Transition


def on_tick(turn: Transition, before: Member) -> None:
    """Become head if none has been heard for long enough. `before` is from before the tick."""
    node, config, now = turn.node, turn.config, turn.now
    if node.member.followed:
        turn.node = replace(node, lead_at=now + election_delay(config))
        return
    if before.followed:
        replicas = before.view.replicas if before.view else ()
        lead_at = max(node.lead_at, earliest_lead(node.member, config))
        turn.node = replace(node, expected=_survivors(before), lead_at=lead_at, replicas=replicas)
    if now >= turn.node.lead_at:
        _lead(turn, turn.node.expected or frozenset(config.hosts))


def deliver_to_self(turn: Transition) -> None:
    """Pass messages between the node's own head and member until neither has more to say."""
    while turn.to_self:
        on_body(turn, turn.config.host, turn.config.incarnation, turn.to_self.pop(0))


def on_body(
    turn: Transition, sender: str, incarnation: int, body: HeadHeartbeat | MemberReport
) -> None:
    """Act on a heartbeat or a report."""
    # A sender that has announced its restart counts as heard until the end of that time.
    heard_at = turn.node.peers_away.get(sender, turn.now)
    if isinstance(body, MemberReport):
        if head := turn.node.head:
            heard = Heard(body, incarnation, heard_at)
            turn.update_head(transitions.on_report(head, turn.config, sender, heard, turn.now))
    elif body.resignation:
        _on_resignation(turn, sender, incarnation, body, body.resignation)
    else:
        _on_heartbeat(turn, sender, incarnation, body)
        member = turn.node.member
        if heard_at > turn.now and member.followed and member.followed.host == sender:
            member = replace(member, followed=replace(member.followed, heard_at=heard_at))
            turn.node = replace(turn.node, member=member)


def _on_heartbeat(turn: Transition, sender: str, incarnation: int, beat: HeadHeartbeat) -> None:
    config, head, now = turn.config, turn.node.head, turn.now
    is_rival = sender != config.host
    if head and is_rival and beat.priority > head_state.priority(head, config):
        turn.update_head(head_state.outranked(head, config, sender, now))
    member = turn.node.member
    if not (is_rival and turn.node.head):
        if head_messages.would_follow(member, sender, beat.priority):
            obeyed = head_messages.on_heartbeat(member, config, sender, incarnation, beat, now)
            member = obeyed[0]
            turn.todo += obeyed[1]
        else:
            member = replace(member, rival_heard_at=now)
        turn.node = replace(turn.node, member=member)
    turn.send(sender, member_state.report(member, config))


def _on_resignation(
    turn: Transition, sender: str, incarnation: int, beat: HeadHeartbeat, resignation: Resignation
) -> None:
    member, config, now = turn.node.member, turn.config, turn.now
    if member.followed is None or member.followed.host != sender:
        return
    turn.update_member(head_messages.on_heartbeat(member, config, sender, incarnation, beat, now))
    wait = election_delay(config) + (SILENCE if resignation.successor else 0.0)
    turn.node = replace(turn.node, lead_at=now + wait, expected=None)
    if resignation.successor == config.host:
        _lead(turn, frozenset(resignation.present))


def _lead(turn: Transition, expected: frozenset[str]) -> None:
    if turn.node.member.outcome is None:
        phase: Gathering | Leading = Gathering(expected=expected)
        if turn.config.replicas:
            phase = leader.begin(expected, turn.node.replicas, turn.now)
        head = Head(phase=phase, since=turn.now)
        turn.node = replace(turn.node, head=head, replicas=())
        turn.send(turn.config.host, heartbeats.heartbeat(head, turn.config, turn.config.host))


def _survivors(member: Member) -> frozenset[str] | None:
    """Return the hosts that the successor of a lost head waits for: those that were present."""
    if not (member.has_served and member.view and member.followed):
        return None
    present = frozenset(each.host for each in member.view.members if each.pid)
    return present - {member.followed.host}
