"""One daemon: always a member, and at times a head too. `step` is the only way in.

The election: a member that hears from no head makes itself head after a delay, which is shortest
for the first host in the list, and sends heartbeats to all the others. Of two heads, the one with
the lower priority yields, and the one left hands over to the first host of the best plan. Safety
does not rest on there being one head, but on each member granting its GPUs to one generation at
a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from trtd._core import actions, describe_replicas, events, first_copy, inbox, suspects, targets
from trtd._core.config import HEARTBEAT, RESTART_PATIENCE, SILENCE, TEARDOWN_TIMEOUT, Config
from trtd._core.describe import describe, describe_alone
from trtd._core.head import heartbeats, leader, transitions
from trtd._core.head import state as head_state
from trtd._core.head.membership import Heard
from trtd._core.head.state import Gathering, Head, Leading, Resigned
from trtd._core.inbox import Inbox
from trtd._core.member import head_messages, hosting, late_faults, local_events
from trtd._core.member import state as member_state
from trtd._core.member.state import Member
from trtd._core.messages import Adopt, HeadHeartbeat, MemberReport, Message, Resignation
from trtd._core.persistent_state import PersistentState, ReloadRecord
from trtd._core.reload import commit, decision, interruption, outcome
from trtd._core.reload.commit import Commits, Coordination
from trtd._core.reload.messages import Decision, ReloadChecks
from trtd._core.reload.outcome import Trial
from trtd._core.replicas.copies import Copy
from trtd._core.targets import Target
from trtd._core.view import ReplicaView, View
from trtd._findings import Finding, by_importance

# Long enough for a head that is already up to reconnect and send a heartbeat.
_ELECTION_DELAY = 0.4
_ELECTION_DELAY_PER_PLACE = 0.02
_PAUSE = 3 * HEARTBEAT  # with no tick for this long, the daemon itself was held up


@dataclass(frozen=True, kw_only=True)
class Node:
    """The whole state of one daemon's state machines."""

    config: Config
    member: Member
    head: Head | None = None
    view: View | None = None  # the last that this head built
    keeps_view_until: float = float("-inf")  # at the latest, if it is that of an earlier daemon
    lead_at: float  # when it makes itself head, unless it has heard from one by then
    expected: frozenset[str] | None = None  # the hosts that it would then wait for. None: all
    replicas: tuple[ReplicaView, ...] = ()  # as the last leader showed them
    stepped_at: float
    paused: float = 0.0  # time in which the daemon did not run, and which counts against no one
    restarts: int = 0  # of the daemon, within this incarnation
    away_until: float = float("-inf")  # if it has announced its restart
    peers_away: Mapping[str, float] = field(default_factory=dict)  # the same of others, by host
    sequence: int = 0
    inbox: Inbox = field(default_factory=Inbox)
    commits: Commits = field(default_factory=Commits)
    trial: Trial | None = None


def start(config: Config, persistent: PersistentState, now: float) -> Node:
    member = member_state.start(persistent, config, now)
    return Node(config=config, member=member, lead_at=now + _election_delay(config), stepped_at=now)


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
    turn = _Transition(replace(node, config=config, stepped_at=now, paused=paused), now - paused)
    turn.run(event)
    return turn.node, turn.todo


def status(node: Node, now: float) -> View:
    """Return the head's view while that is fresh, and else what this member knows by itself."""
    now -= node.paused
    view, followed = node.member.view, node.member.followed
    if view is None or followed is None or now - followed.heard_at >= SILENCE:
        alone = describe_replicas.of_member if node.config.replicas else describe_alone
        view = alone(node.member, node.config)
    elif view.wanted_replicas != node.config.replicas:  # the leader's view lags behind a reload
        view = msgspec.structs.replace(view, wanted_replicas=node.config.replicas)
    causes = {finding.cause for finding in view.findings}
    news = [each for each in inbox.warnings(node.inbox, now) if each.cause not in causes]
    # The head's copy of the quarantine lags, and an operator clears what is shown.
    own, quarantine = node.config.host, node.member.persistent.quarantine
    members = tuple(
        msgspec.structs.replace(each, quarantine=quarantine) if each.host == own else each
        for each in view.members
    )
    findings = by_importance([*view.findings, *news])
    return msgspec.structs.replace(view, members=members, findings=findings)


def could_do_without(node: Node, host: str) -> bool:
    """Whether this is the head, and knows a plan that gives the host no ranks."""
    head, now = node.head, node.stepped_at - node.paused
    return head is not None and head_state.could_do_without(head, node.config, [host], now)


def would_interrupt(node: Node, drained: str | None) -> bool:
    """Whether this is the leader, and a change or that host's drain would stop all service."""
    head, now = node.head, node.stepped_at - node.paused
    if head is None or not isinstance(head.phase, Leading):
        return False
    return leader.would_interrupt(head, head.phase, node.config, set(filter(None, [drained])), now)


def with_interruption(node: Node, ticket: str, checks: ReloadChecks, decided: Decision) -> Decision:
    """Return the decision on a reload, with a warning if it would stop the only replica."""
    staged, now = node.commits.ticket(ticket), node.stepped_at - node.paused
    if node.head is None or staged is None:
        return decided
    return interruption.warned(decided, checks, node.head, node.config, staged.config, now)


def is_drain_approved(node: Node, host: str) -> bool | None:
    """Return the answer to the last HostDrainProposed for that host. None if this is no head."""
    return host in node.head.membership.draining if node.head else None


def reload_decision(node: Node, ticket: str) -> Decision | None:
    """Return the decision on a reload that this member coordinates, once it can be given."""
    return commit.decision(node.commits, ticket, node.stepped_at - node.paused)


def earliest_lead(member: Member, config: Config) -> float:
    """Return when a spare whose head has fallen silent may first make itself head.

    It could launch nothing before `host_timeout`, and the head's daemon may only be restarting.
    """
    if member.silent_head is None or config.replicas:  # a new leader launches nothing too soon
        return float("-inf")
    return member.silent_since + config.timeouts.host - SILENCE + _election_delay(config)


def _news(head: Head) -> tuple[object, ...]:
    """Return what members hear of at once, and not at the next heartbeat."""
    phase = head.phase
    of_copies = (
        (phase.has_gathered, phase.orders, phase.copies) if isinstance(phase, Leading) else ()
    )
    return type(phase), head.ready, head.membership.target, of_copies


def _election_delay(config: Config) -> float:
    return _ELECTION_DELAY + _ELECTION_DELAY_PER_PLACE * config.place if config.place else 0.0


def _survivors(member: Member) -> frozenset[str] | None:
    """Return the hosts that the successor of a lost head waits for: those that were present."""
    if not (member.has_served and member.view and member.followed):
        return None
    present = frozenset(each.host for each in member.view.members if each.pid)
    return present - {member.followed.host}


class _Transition:
    """One step. It passes messages between a node's own head and member until both are still."""

    def __init__(self, node: Node, now: float) -> None:
        self.node = node
        self.now = now
        self.todo: list[actions.Action] = []
        self._to_self: list[HeadHeartbeat | MemberReport] = []

    @property
    def config(self) -> Config:
        return self.node.config

    def run(self, event: events.Event) -> None:
        before = self.node
        self._on_event(event)
        self._deliver_to_self()
        if self.node.member.is_successor:
            told = late_faults.told(self.node.member, self.config, self.now)
            self.node = replace(self.node, member=told)
        if self.node.member.outcome and self.node.member.copies:
            self._update_member(hosting.retire_if_leaving(self.node.member))
            self._deliver_to_self()
        old, new = before.member, self.node.member
        if isinstance(event, events.Tick) or new.target != old.target or new.view_id != old.view_id:
            self._follow_trial(new.target)

        has_new_hosts = self.node.head and before.config.hosts != self.config.hosts
        if has_new_hosts or (before.head is None) != (self.node.head is None):
            others = tuple(host for host in self.config.hosts if host != self.config.host)
            self.todo.append(actions.Dial(others if self.node.head else ()))
        member = self.node.member
        is_late = self.now >= member.leave_by + TEARDOWN_TIMEOUT
        if is_late:
            member = local_events.with_ranks_left(member, self.config)
            self.node = replace(self.node, member=member)
        if member.locked_gpus != old.locked_gpus:
            self.todo.append(actions.Reserve(member.locked_gpus))
        if member.persistent is not old.persistent and member.persistent != old.persistent:
            self.todo.append(actions.Persist(member.persistent))
        if member.outcome and (is_late or (member.is_idle and self.node.head is None)):
            self.todo.append(actions.Exit(member.outcome))

    def _on_event(self, event: events.Event) -> None:
        member, config, now = self.node.member, self.config, self.now
        if isinstance(event, events.Tick):
            self._on_tick()
        elif isinstance(event, events.Received):
            self._on_message(event.message)
        elif isinstance(event, events.EndpointsChanged):
            self._reconfigure(replace(config, endpoints=event.endpoints))
        elif isinstance(event, events.RestartAnnounced):
            self._announce_restart()
        elif isinstance(event, events.LimitsChanged):
            self._reconfigure(replace(config, timeouts=event.timeouts, restarts=event.restarts))
        elif isinstance(event, events.HostEvent):
            self._update_member(local_events.on_host_event(member, config, event, now))
        elif isinstance(event, events.GrantEvent):
            self._update_member(local_events.on_grant_event(member, config, event, now))
        elif isinstance(event, events.CopyEvent):
            self._update_member(hosting.on_event(member, config, event, now))
        elif isinstance(event, events.ReloadEvent):
            self._on_reload_event(event)
        elif self.node.head:
            self._on_head_event(self.node.head, event)

    def _on_tick(self) -> None:
        before, config, now = self.node.member, self.config, self.now
        member, todo = head_messages.on_tick(before, config, now)
        member, more = local_events.on_tick(member, config, now)
        self._update_member((member, todo + more))
        self._deliver_to_self()
        if self.node.head:
            self._advance(self.node.head)
        elif self.node.member.followed:
            self.node = replace(self.node, lead_at=now + _election_delay(config))
        else:
            if before.followed:
                replicas = before.view.replicas if before.view else ()
                lead_at = max(self.node.lead_at, earliest_lead(self.node.member, config))
                self.node = replace(
                    self.node, expected=_survivors(before), lead_at=lead_at, replicas=replicas
                )
            if now >= self.node.lead_at:
                self._lead(self.node.expected or frozenset(config.hosts))
        followed = self.node.member.followed
        head = followed.host if followed else None
        commits = commit.with_target(self.node.commits, self.node.member.target)
        self._update_commits(*commit.on_tick(commits, config, head, now))

    def _on_head_event(self, head: Head, event: events.HeadEvent) -> None:
        config, now = self.config, self.now
        match event:
            case events.LinkChanged(host, trouble):
                self._note_trouble(host, trouble)
                if trouble is None:
                    self._send(host, heartbeats.heartbeat(head, config, host))
            case events.RemoteCommandWanted(generation, host, command):
                head = head_state.with_command(head, generation, host, command)
                self._update_head(head)
                self._send(host, heartbeats.heartbeat(head, config, host))
            case events.RestartAsked() if isinstance(head.phase, Leading):
                self._advance(leader.restarted(head, head.phase))
            case events.RestartAsked():
                self._update_head(head_state.restarted(head, config, now), announce=True)
            case events.RetryAsked():
                self._advance(head_state.retried(head))
            case events.HostDrainProposed(host):
                is_approved = (
                    leader.may_drain(head, head.phase, config, host, now)
                    if isinstance(head.phase, Leading)
                    else head_state.may_drain_host(head, config, host, now)
                )
                self._update_head(
                    head_state.with_drain_verdict(head, host, now, is_approved=is_approved)
                )
            case events.SetAsideCleared(host) if head.incident:
                kept = suspects.without(head.incident.suspects, host)
                self._advance(head_state.with_suspects(head, kept))

    # Messages and the election

    def _on_message(self, message: Message) -> None:
        sender = message.sender
        if message.identity != self.config.identity:
            self._hear_of_commits(message)  # one of them may bring the sender's host list
        if message.identity != self.config.identity:  # again, since ours may have changed
            if not inbox.is_lagging(self.node.inbox, message, self.now):
                self._on_stranger(message)
            return
        is_peer = sender != self.config.host and sender in self.config.hosts
        if is_peer and (admitted := inbox.admit(self.node.inbox, message, self.now)):
            self.node = replace(self.node, inbox=admitted)
            if message.away_for or sender in self.node.peers_away:
                others = {host: at for host, at in self.node.peers_away.items() if host != sender}
                own = {sender: self.now + message.away_for} if message.away_for else {}
                self.node = replace(self.node, peers_away=others | own)
            self._hear_of_commits(message)
            self._on_body(sender, message.incarnation, message.body)

    def _on_stranger(self, message: Message) -> None:
        sender, finding = message.sender, inbox.disagreement(self.config.identity, message.identity)
        placed = msgspec.structs.replace(finding, where=sender)
        noted = inbox.with_stranger(self.node.inbox, sender, placed, self.now)
        self.node = replace(self.node, inbox=noted)
        if sender in self.config.hosts:
            self._note_trouble(sender, finding)
        if isinstance(message.body, HeadHeartbeat):  # answer, so that it sees the difference too
            # A head that adopts our host list before this arrives takes it for a report.
            is_ours = message.identity.deployment == self.config.identity.deployment
            report = member_state.report(self.node.member, self.config)
            self._send(sender, report if is_ours else MemberReport(following=None, pid=report.pid))

    def _deliver_to_self(self) -> None:
        while self._to_self:
            self._on_body(self.config.host, self.config.incarnation, self._to_self.pop(0))

    def _on_body(self, sender: str, incarnation: int, body: HeadHeartbeat | MemberReport) -> None:
        heard_at = self.node.peers_away.get(sender, self.now)
        if isinstance(body, MemberReport):
            if head := self.node.head:
                heard = Heard(body, incarnation, heard_at)
                self._update_head(transitions.on_report(head, self.config, sender, heard, self.now))
        elif body.resignation:
            self._on_resignation(sender, incarnation, body, body.resignation)
        else:
            self._on_heartbeat(sender, incarnation, body)
            member = self.node.member
            if heard_at > self.now and member.followed and member.followed.host == sender:
                member = replace(member, followed=replace(member.followed, heard_at=heard_at))
                self.node = replace(self.node, member=member)

    def _on_heartbeat(self, sender: str, incarnation: int, beat: HeadHeartbeat) -> None:
        config, head, now = self.config, self.node.head, self.now
        is_rival = sender != config.host
        if head and is_rival and beat.priority > head_state.priority(head, config):
            self._update_head(head_state.outranked(head, config, sender, now))
        member = self.node.member
        if not (is_rival and self.node.head):
            if head_messages.would_follow(member, sender, beat.priority):
                obeyed = head_messages.on_heartbeat(member, config, sender, incarnation, beat, now)
                member = obeyed[0]
                self.todo += obeyed[1]
            else:
                member = replace(member, rival_heard_at=now)
            self.node = replace(self.node, member=member)
        self._send(sender, member_state.report(member, config))

    def _on_resignation(
        self, sender: str, incarnation: int, beat: HeadHeartbeat, resignation: Resignation
    ) -> None:
        member, config, now = self.node.member, self.config, self.now
        if member.followed is None or member.followed.host != sender:
            return
        self._update_member(
            head_messages.on_heartbeat(member, config, sender, incarnation, beat, now)
        )
        wait = _election_delay(config) + (SILENCE if resignation.successor else 0.0)
        self.node = replace(self.node, lead_at=now + wait, expected=None)
        if resignation.successor == config.host:
            self._lead(frozenset(resignation.present))

    def _lead(self, expected: frozenset[str]) -> None:
        if self.node.member.outcome is None:
            phase: Gathering | Leading = Gathering(expected=expected)
            if self.config.replicas:
                phase = leader.begin(expected, self.node.replicas, self.now)
            head = Head(phase=phase, since=self.now)
            self.node = replace(self.node, head=head, replicas=())
            self._send(self.config.host, heartbeats.heartbeat(head, self.config, self.config.host))

    # Reloads

    def _on_reload_event(self, event: events.ReloadEvent) -> None:
        commits = self.node.commits
        match event:
            case events.SettingsStaged(ticket, config):
                self._update_commits(commit.staged(commits, ticket, config))
            case events.ChecksEnded():
                self._decide(event)
            case events.AdoptAsked(order):
                self._adopt(order)
            case events.OrderAnswered(ticket, host, obeyed):
                self._update_commits(commit.answered(commits, ticket, host, obeyed=obeyed))
            case events.TrialFollowed(trial):
                if self.node.trial is None:
                    self._follow_trial(trial)

    def _decide(self, event: events.ChecksEnded) -> None:
        """Refuse a reload or a rollback that this member coordinates, or else commit it."""
        ticket, checks, member = event.ticket, event.checks, self.node.member
        is_staged = self.node.commits.ticket(ticket) is not None
        decided = decision.decide(checks, member, is_staged=is_staged)
        if isinstance(checks, ReloadChecks):
            decided = with_interruption(self.node, ticket, checks, decided)
        staged = self.node.commits.ticket(ticket)
        adds_replicas = bool(staged and staged.config.replicas and not self.config.replicas)
        if (
            adds_replicas
            and decided.result != "refused"
            and not first_copy.is_possible(self.node.head)
        ):
            decided = decision.interrupted("`replicas` cannot be added while ranks start or stop.")
        coordination = Coordination(ticket=ticket, decision=decided)
        if decided.result == "refused":
            record = ReloadRecord(
                id=ticket,
                command=event.command,
                result="refused",
                at=self.now + self.config.epoch,
                findings=decided.findings,
            )
            self._record(record)
        elif isinstance(checks, ReloadChecks):
            copy = first_copy.of_gang(self.node.head) if adds_replicas else None
            key = targets.key(decided.target)
            self._adopt(Adopt(ticket, key, decided.result, decided.target, copy))
            others = (host for host in checks.answers if host != self.config.host)
            coordination = replace(
                coordination,
                awaited=(*others, *checks.dropped_without_ranks),
                retiring=tuple(checks.dropped_without_ranks),
                deadline=self.now + commit.CONFIRM_TIMEOUT,
            )
        else:
            self._set_target(decided.target)
        commits = replace(self.node.commits, coordination=coordination)
        own = filter(None, [commits.ticket(ticket)])
        self._update_commits(*commit.send(commits, own, self.config, self.now))

    def _hear_of_commits(self, message: Message) -> None:
        for order in message.adopted:
            self._adopt(order)
        followed = self.node.member.followed
        is_from_head = followed is not None and followed.host == message.sender
        self._update_commits(commit.heard(self.node.commits, message, is_from_head=is_from_head))

    def _adopt(self, order: Adopt) -> None:
        """Put into effect what this host has staged for a reload, unless that has been done."""
        ticket = self.node.commits.ticket(order.ticket)
        if ticket and ticket.order is None:
            self._update_commits(commit.adopted(self.node.commits, ticket, order, self.now))
            self.todo.append(actions.UseStaged(order, with_settings=not ticket.superseded))
            if order.result != "switching":
                at = self.now + self.config.epoch
                record = ReloadRecord(id=ticket.id, command="reload", result=order.result, at=at)
                self._record(record)
            if ticket.config.replicas and not self.config.replicas and not ticket.superseded:
                self._add_replicas(order.first_copy, ticket.config)
            # The target goes first, so that no heartbeat names the ticket and lacks its target.
            self._set_target(order.target)
            self._deliver_to_self()
            if not ticket.superseded:
                noted = inbox.after_change(self.node.inbox, self.config.identity, self.now)
                self.node = replace(self.node, inbox=noted)
                # The endpoints stay those of the ranks that run.
                self._reconfigure(replace(ticket.config, endpoints=self.config.endpoints))
        elif ticket:
            self._set_target(order.target)

    def _add_replicas(self, copy: Copy | None, config: Config) -> None:
        """Leave any ranks to the first copy. Those of no copy end at the next heartbeat."""
        node, member = self.node, self.node.member
        if copy and first_copy.is_member_of(copy, member):
            member = first_copy.without_ranks(member, copy)
            self.todo.append(actions.StartCopy(copy, takes_over=True))
        head = first_copy.as_leader(node.head, self.config, self.now) if node.head else None
        config = replace(self.config, replicas=config.replicas, slots=config.slots)
        self.node = replace(node, member=member, head=head, config=config)

    def _reconfigure(self, config: Config) -> None:
        node, hosts = self.node, frozenset(config.hosts)
        self.node = replace(
            node,
            config=config.with_daemon_of(node.config),
            expected=node.expected and node.expected & hosts,
        )
        if head := node.head:
            if isinstance(head.phase, Gathering | Leading):
                phase = replace(head.phase, expected=head.phase.expected & hosts)
                head = replace(head, phase=phase)
            self._update_head(head, announce=True)

    def _set_target(self, target: Target | None) -> None:
        if target:
            member = member_state.with_target(self.node.member, target)
            self._update_member(member_state.survey(member, self.now))

    def _follow_trial(self, target: Target | None) -> None:
        """Record the end of the open trial if it has come. Open `target`'s, if it is on trial."""
        node, now = self.node, self.now
        if node.trial:
            view, unix_time = status(node, now + node.paused), now + self.config.epoch
            judged = outcome.judge(node.trial, node.member.target, view, now, unix_time)
            self.node = replace(node, trial=judged if isinstance(judged, Trial) else None)
            if isinstance(judged, ReloadRecord):
                self._record(judged)
        is_new = self.node.trial is None and target is not None and target.on_trial
        if target and is_new and not outcome.find(self.node.member.persistent, target.trial_id):
            self.node = replace(self.node, trial=Trial(target, now))

    def _record(self, record: ReloadRecord) -> None:
        member = self.node.member
        member = member.persisting(outcome.recorded(member.persistent, record))
        self.node = replace(self.node, member=member)

    def _update_commits(
        self, commits: Commits, orders: list[actions.SendOrder] | None = None
    ) -> None:
        if commits is not self.node.commits:
            self.node = replace(self.node, commits=commits)
        self.todo += orders or []

    # Telling others of a change

    def _announce_restart(self) -> None:
        self.node = replace(self.node, away_until=self.now + RESTART_PATIENCE)
        if self.node.head:
            self._update_head(self.node.head, announce=True)
        elif followed := self.node.member.followed:
            self._send(followed.host, member_state.report(self.node.member, self.config))

    def _advance(self, head: Head) -> None:
        self._update_head(transitions.on_tick(head, self.config, self.now), announce=True)

    def _update_head(self, head: Head, *, announce: bool = False) -> None:
        before, config = self.node.head, self.config
        if isinstance(head.phase, Resigned):
            self.node = replace(self.node, head=None, view=None)
            self._to_self.clear()
            last = heartbeats.last_heartbeat(head, config, head.phase.resignation)
            for host in head.membership.heard:
                self._send(host, last)
        elif announce or before is None or _news(head) != _news(before):
            self._announce(head, is_news=before is None or _news(head) != _news(before))
        else:
            self.node = replace(self.node, head=head)

    def _announce(self, head: Head, *, is_news: bool) -> None:
        config = self.config
        if leader.is_new(head, self.now):
            self.node = replace(self.node, head=head)
            for host in config.hosts:
                self._send(host, heartbeats.heartbeat(head, config, host))
            return
        view = self._view_of(head, is_news=is_news)
        sent = heartbeats.view_to_send(head, config, view, self.node.view)
        self.node, sent_id = replace(self.node, head=head, view=view), hash(sent)
        for host in config.hosts:
            told = (view, hash(view)) if host == config.host else (sent, sent_id)
            self._send(host, heartbeats.heartbeat(head, config, host, *told))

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

    def _update_member(self, result: member_state.Result) -> None:
        before = member_state.report(self.node.member, self.config)
        member, todo = result
        self.node = replace(self.node, member=member)
        self.todo += todo
        report = member_state.report(member, self.config)
        if member.followed and report != before:
            self._send(member.followed.host, report)

    def _note_trouble(self, host: str, trouble: Finding | None) -> None:
        if head := self.node.head:
            membership = head.membership.with_trouble(host, trouble)
            self.node = replace(self.node, head=replace(head, membership=membership))

    def _send(self, host: str, body: HeadHeartbeat | MemberReport) -> None:
        config = self.config
        if host == config.host:
            self._to_self.append(body)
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
