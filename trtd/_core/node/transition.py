"""One step in the making: the node as it changes, and the messages that tell others of that."""

from dataclasses import replace

import msgspec

from trtd._core import actions, describe_replicas
from trtd._core.config import Config
from trtd._core.describe import describe
from trtd._core.head import heartbeats, leader, transitions
from trtd._core.head.state import Head, Leading, Resigned
from trtd._core.member import state as member_state
from trtd._core.messages import HeadHeartbeat, MemberReport, Message
from trtd._core.node.state import Node
from trtd._core.reload.commit import Commits
from trtd._core.view import View
from trtd._findings import Finding


class Transition:
    """The node and the actions of one step. Each `update_` method also sends what has changed."""

    def __init__(self, node: Node, now: float) -> None:
        self.node = node
        self.now = now
        self.todo: list[actions.Action] = []
        self.to_self: list[HeadHeartbeat | MemberReport] = []

    @property
    def config(self) -> Config:
        return self.node.config

    def advance(self, head: Head) -> None:
        """Let the head take any step that is due, and send heartbeats."""
        self.update_head(transitions.on_tick(head, self.config, self.now), announce=True)

    def update_head(self, head: Head, *, announce: bool = False) -> None:
        """Keep the head's new state. Send heartbeats if it has news, or with `announce`."""
        before, config = self.node.head, self.config
        if isinstance(head.phase, Resigned):
            self.node = replace(self.node, head=None, view=None)
            self.to_self.clear()
            last = heartbeats.last_heartbeat(head, config, head.phase.resignation)
            for host in head.membership.heard:
                self.send(host, last)
        elif announce or before is None or _news(head) != _news(before):
            self._announce(head, is_news=before is None or _news(head) != _news(before))
        else:
            self.node = replace(self.node, head=head)

    def _announce(self, head: Head, *, is_news: bool) -> None:
        config = self.config
        if leader.is_new(head, self.now):
            self.node = replace(self.node, head=head)
            for host in config.hosts:
                self.send(host, heartbeats.heartbeat(head, config, host))
            return
        view = self._view_of(head, is_news=is_news)
        sent = heartbeats.view_to_send(head, config, view, self.node.view)
        self.node, sent_id = replace(self.node, head=head, view=view), hash(sent)
        for host in config.hosts:
            told = (view, hash(view)) if host == config.host else (sent, sent_id)
            self.send(host, heartbeats.heartbeat(head, config, host, *told))

    def _view_of(self, head: Head, *, is_news: bool) -> View:
        """Describe the deployment. A successor keeps the old view until the members report."""
        old, persistent = self.node.view, self.node.member.persistent
        if isinstance(head.phase, Leading):
            return describe_replicas.of_leader(head, head.phase, self.config, persistent, self.now)
        if old and self.now < self.node.keeps_view_until:
            present = (each.host for each in old.members if each.pid)
            if not is_news and not all(map(head.membership.has_heard, present)):
                return old
            self.node = replace(self.node, keeps_view_until=self.now)
        return describe(head, self.config, persistent, self.now)

    def update_member(self, result: member_state.Result) -> None:
        """Keep the member's new state and actions. Send its report if that has changed."""
        before = member_state.report(self.node.member, self.config)
        member, todo = result
        self.node = replace(self.node, member=member)
        self.todo += todo
        report = member_state.report(member, self.config)
        if member.followed and report != before:
            self.send(member.followed.host, report)

    def update_commits(
        self, commits: Commits, orders: list[actions.SendOrder] | None = None
    ) -> None:
        if commits is not self.node.commits:
            self.node = replace(self.node, commits=commits)
        self.todo += orders or []

    def note_trouble(self, host: str, trouble: Finding | None) -> None:
        """Have the head remember why it cannot talk to that host, or that it can again."""
        if head := self.node.head:
            membership = head.membership.with_trouble(host, trouble)
            self.node = replace(self.node, head=replace(head, membership=membership))

    def send(self, host: str, body: HeadHeartbeat | MemberReport) -> None:
        config = self.config
        if host == config.host:
            self.to_self.append(body)
            return
        if isinstance(body, HeadHeartbeat):
            body = msgspec.structs.replace(body, at=self.now + config.epoch)
        self.node = replace(self.node, sequence=self.node.sequence + 1)
        message = Message(
            sender=config.host,
            incarnation=config.incarnation,
            sequence=self.node.sequence,
            identity=config.identity,
            body=body,
            adopted=self.node.commits.adopted,
            away_for=max(self.node.away_until - self.now, 0.0),
        )
        self.todo.append(actions.Send(host, message))


def _news(head: Head) -> tuple[object, ...]:
    """Return what members hear of at once, and not at the next heartbeat."""
    phase = head.phase
    of_copies = (
        (phase.has_gathered, phase.orders, phase.copies) if isinstance(phase, Leading) else ()
    )
    return type(phase), head.ready, head.membership.target, of_copies
