"""The whole state of one daemon's state machines, and what the shell can ask of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from trtd._core import describe_replicas, inbox
from trtd._core.config import SILENCE, Config
from trtd._core.describe import describe_alone
from trtd._core.head import leader
from trtd._core.head import state as head_state
from trtd._core.head.state import Head, Leading
from trtd._core.inbox import Inbox
from trtd._core.member import state as member_state
from trtd._core.member.state import Member
from trtd._core.persistent_state import PersistentState
from trtd._core.reload import commit, interruption
from trtd._core.reload.commit import Commits
from trtd._core.reload.messages import Decision, ReloadChecks
from trtd._core.reload.outcome import Trial
from trtd._core.view import ReplicaView, View
from trtd._findings import by_importance

# Long enough for a head that is already up to reconnect and send a heartbeat.
_ELECTION_DELAY = 0.4
_ELECTION_DELAY_PER_PLACE = 0.02


@dataclass(frozen=True, kw_only=True)
class Node:
    """The whole state of one daemon's state machines."""

    config: Config
    member: Member
    head: Head | None = None
    view: View | None = None  # the last that this head built
    keeps_view_until: float = float("-inf")  # a successor shows the inherited view until then
    lead_at: float  # when it makes itself head, unless it has heard from one by then
    expected: frozenset[str] | None = None  # the hosts that it would then wait for. None: all
    replicas: tuple[ReplicaView, ...] = ()  # as the last leader showed them
    stepped_at: float
    paused: float = 0.0  # time in which the daemon did not run, and which counts against no one
    restarts: int = 0  # of the daemon, within this incarnation
    away_until: float = float("-inf")  # may be silent until then, having announced a restart
    peers_away: Mapping[str, float] = field(default_factory=dict)  # the same of others, by host
    sequence: int = 0
    inbox: Inbox = field(default_factory=Inbox)
    commits: Commits = field(default_factory=Commits)
    trial: Trial | None = None

    @property
    def now(self) -> float:
        """The state machines' time at the last step."""
        return self.stepped_at - self.paused


def start(config: Config, persistent: PersistentState, now: float) -> Node:
    member = member_state.start(persistent, config, now)
    return Node(config=config, member=member, lead_at=now + election_delay(config), stepped_at=now)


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
    head, now = node.head, node.now
    return head is not None and head_state.could_do_without(head, node.config, [host], now)


def would_interrupt(node: Node, drained: str | None) -> bool:
    """Whether this is the leader, and a change or that host's drain would stop all service."""
    head, now = node.head, node.now
    if head is None or not isinstance(head.phase, Leading):
        return False
    return leader.would_interrupt(head, head.phase, node.config, set(filter(None, [drained])), now)


def with_interruption(node: Node, ticket: str, checks: ReloadChecks, decided: Decision) -> Decision:
    """Return the decision on a reload, with a warning if it would stop the only replica."""
    staged, now = node.commits.ticket(ticket), node.now
    if node.head is None or staged is None:
        return decided
    return interruption.warned(decided, checks, node.head, node.config, staged.config, now)


def is_drain_approved(node: Node, host: str) -> bool | None:
    """Return the answer to the last HostDrainProposed for that host. None if this is no head."""
    return host in node.head.membership.draining if node.head else None


def reload_decision(node: Node, ticket: str) -> Decision | None:
    """Return the decision on a reload that this member coordinates, once it can be given."""
    return commit.decision(node.commits, ticket, node.now)


def pid_on(node: Node, host: str) -> int | None:
    """Return the pid of that host's daemon, if the host is present."""
    members = node.member.view.members if node.member.view else ()
    return next((each.pid for each in members if each.host == host), None)


def may_return(node: Node, host: str) -> bool:
    """Whether a host that does not answer was there so lately that it may only be restarting."""
    member, now = node.member, node.now
    if node.head:
        if heard := node.head.membership.heard.get(host):
            return not heard.report.leaving and now - heard.at < node.config.timeouts.host
        return now < node.keeps_view_until
    if member.followed is None:
        silent = member.silent_head
        return silent is not None and not silent.overdue and silent.generation.head == host
    has_ranks = member.view is not None and any(each.host == host for each in member.view.ranks)
    return has_ranks or pid_on(node, host) is not None


def election_delay(config: Config) -> float:
    """Return how long this member waits for a heartbeat before it makes itself head."""
    return _ELECTION_DELAY + _ELECTION_DELAY_PER_PLACE * config.place if config.place else 0.0


def earliest_lead(member: Member, config: Config) -> float:
    """Return when a spare whose head has fallen silent may first make itself head.

    It could launch nothing before `host_timeout`, and the head's daemon may only be restarting.
    """
    if member.silent_head is None or config.replicas:  # a new leader launches nothing too soon
        return float("-inf")
    return member.silent_since + config.timeouts.host - SILENCE + election_delay(config)
