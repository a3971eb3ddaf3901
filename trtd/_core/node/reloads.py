"""Applies the rules of `trtd._core.reload` to a node: it decides, adopts, and records the end."""

from dataclasses import replace

from trtd._core import actions, events, first_copy, inbox, targets
from trtd._core.config import Config
from trtd._core.head.state import Gathering, Leading
from trtd._core.member import state as member_state
from trtd._core.messages import Adopt, Message
from trtd._core.node import election
from trtd._core.node.state import status, with_interruption
from trtd._core.node.transition import Transition
from trtd._core.persistent_state import ReloadRecord
from trtd._core.reload import commit, decision, outcome
from trtd._core.reload.commit import Coordination
from trtd._core.reload.messages import ReloadChecks
from trtd._core.reload.outcome import Trial
from trtd._core.replicas.copies import Copy
from trtd._core.targets import Target


def on_event(turn: Transition, event: events.ReloadEvent) -> None:
    commits = turn.node.commits
    match event:
        case events.SettingsStaged(ticket, config):
            turn.update_commits(commit.staged(commits, ticket, config))
        case events.ChecksEnded():
            _decide(turn, event)
        case events.AdoptAsked(order):
            _adopt(turn, order)
        case events.OrderAnswered(ticket, host, obeyed):
            turn.update_commits(commit.answered(commits, ticket, host, obeyed=obeyed))
        case events.TrialFollowed(trial):
            if turn.node.trial is None:
                follow_trial(turn, trial)


def _decide(turn: Transition, event: events.ChecksEnded) -> None:
    """Refuse a reload or a rollback that this member coordinates, or else commit it."""
    ticket, checks, member = event.ticket, event.checks, turn.node.member
    is_staged = turn.node.commits.ticket(ticket) is not None
    decided = decision.decide(checks, member, is_staged=is_staged)
    if isinstance(checks, ReloadChecks):
        decided = with_interruption(turn.node, ticket, checks, decided)
    staged = turn.node.commits.ticket(ticket)
    adds_replicas = bool(staged and staged.config.replicas and not turn.config.replicas)
    if adds_replicas and decided.result != "refused" and not first_copy.is_possible(turn.node.head):
        decided = decision.interrupted("`replicas` cannot be added while ranks start or stop.")
    coordination = Coordination(ticket=ticket, decision=decided)
    if decided.result == "refused":
        record = ReloadRecord(
            id=ticket,
            command=event.command,
            result="refused",
            at=turn.now + turn.config.epoch,
            findings=decided.findings,
        )
        if not decided.downloads:  # the reload has not ended: its command asks again
            _record(turn, record)
    elif isinstance(checks, ReloadChecks):
        copy = first_copy.of_gang(turn.node.head) if adds_replicas else None
        key = targets.key(decided.target)
        _adopt(turn, Adopt(ticket, key, decided.result, decided.target, copy))
        others = (host for host in checks.answers if host != turn.config.host)
        coordination = replace(
            coordination,
            awaited=(*others, *checks.dropped_without_ranks),
            retiring=tuple(checks.dropped_without_ranks),
            deadline=turn.now + commit.CONFIRM_TIMEOUT,
        )
    else:
        _set_target(turn, decided.target)
    commits = replace(turn.node.commits, coordination=coordination)
    own = filter(None, [commits.ticket(ticket)])
    turn.update_commits(*commit.send(commits, own, turn.config, turn.now))


def hear_of_commits(turn: Transition, message: Message) -> None:
    """Adopt the reloads that the sender has adopted, and note that it has."""
    for order in message.adopted:
        _adopt(turn, order)
    followed = turn.node.member.followed
    is_from_head = followed is not None and followed.host == message.sender
    turn.update_commits(commit.heard(turn.node.commits, message, is_from_head=is_from_head))


def _adopt(turn: Transition, order: Adopt) -> None:
    """Put into effect what this host has staged for a reload, unless that has been done."""
    ticket = turn.node.commits.ticket(order.ticket)
    if ticket and ticket.order is None:
        turn.update_commits(commit.adopted(turn.node.commits, ticket, order, turn.now))
        turn.todo.append(actions.UseStaged(order, with_settings=not ticket.superseded))
        if order.result != "switching":
            at = turn.now + turn.config.epoch
            record = ReloadRecord(id=ticket.id, command="reload", result=order.result, at=at)
            _record(turn, record)
        if ticket.config.replicas and not turn.config.replicas and not ticket.superseded:
            _add_replicas(turn, order.first_copy, ticket.config)
        # The target goes first, so that no heartbeat names the ticket and lacks its target.
        _set_target(turn, order.target)
        election.deliver_to_self(turn)
        if not ticket.superseded:
            noted = inbox.after_change(turn.node.inbox, turn.config.identity, turn.now)
            turn.node = replace(turn.node, inbox=noted)
            # The endpoints stay those of the ranks that run.
            reconfigure(turn, replace(ticket.config, endpoints=turn.config.endpoints))
    elif ticket:
        _set_target(turn, order.target)


def _add_replicas(turn: Transition, copy: Copy | None, config: Config) -> None:
    """Hand this host's ranks to the first copy. Any other ranks end at the next heartbeat."""
    node, member = turn.node, turn.node.member
    if copy and first_copy.is_member_of(copy, member):
        member = first_copy.without_ranks(member, copy)
        turn.todo.append(actions.StartCopy(copy, takes_over=True))
    head = first_copy.as_leader(node.head, turn.config, turn.now) if node.head else None
    config = replace(turn.config, replicas=config.replicas, slots=config.slots)
    turn.node = replace(node, member=member, head=head, config=config)


def reconfigure(turn: Transition, config: Config) -> None:
    """Use a new config from now on, and stop waiting for the hosts that it leaves out."""
    node, hosts = turn.node, frozenset(config.hosts)
    turn.node = replace(
        node,
        config=config.with_daemon_of(node.config),
        expected=node.expected and node.expected & hosts,
    )
    if head := node.head:
        if isinstance(head.phase, Gathering | Leading):
            phase = replace(head.phase, expected=head.phase.expected & hosts)
            head = replace(head, phase=phase)
        turn.update_head(head, announce=True)


def _set_target(turn: Transition, target: Target | None) -> None:
    if target:
        member = member_state.with_target(turn.node.member, target)
        turn.update_member(member_state.survey(member, turn.now))


def follow_trial(turn: Transition, target: Target | None) -> None:
    """Record the end of the open trial if it has come. Open `target`'s, if it is on trial."""
    node, now = turn.node, turn.now
    if node.trial:
        view, unix_time = status(node, now + node.paused), now + turn.config.epoch
        judged = outcome.judge(node.trial, node.member.target, view, now, unix_time)
        turn.node = replace(node, trial=judged if isinstance(judged, Trial) else None)
        if isinstance(judged, ReloadRecord):
            _record(turn, judged)
    is_new = turn.node.trial is None and target is not None and target.on_trial
    if target and is_new and not outcome.find(turn.node.member.persistent, target.trial_id):
        turn.node = replace(turn.node, trial=Trial(target, now))


def _record(turn: Transition, record: ReloadRecord) -> None:
    member = turn.node.member
    member = member.persisting(outcome.recorded(member.persistent, record))
    turn.node = replace(turn.node, member=member)
