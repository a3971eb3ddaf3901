"""A head's state, and the moves between its phases. `transitions` decides when to make them.

docs/architecture.md has a picture of the phases.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from trtd._core import suspects
from trtd._core.config import Config
from trtd._core.head import gangs
from trtd._core.head.gangs import Gang
from trtd._core.head.membership import Membership
from trtd._core.incidents import Incident
from trtd._core.messages import ElectionPriority, GrantStatus, Outcome, Resignation
from trtd._core.persistent_state import Running
from trtd._core.replicas.copies import Copy, CopyOrders, ObservedCopy
from trtd._core.replicas.rollout import Wait
from trtd._findings import errors
from trtd._planning.inventory import Inventory
from trtd._planning.names import Generation
from trtd._planning.planner import Plan, plan

_APPROVAL_SECONDS = 10.0  # in which the drain of a host, once approved, must reach that host


@dataclass(frozen=True, kw_only=True)
class Gathering:
    """The head collects inventories until it has a plan, and sits out any back-off."""

    expected: frozenset[str]  # once these hosts have answered, no better plan is worth waiting for
    unschedulable: bool = False  # there is no plan, and no awaited inventory could give one
    possible_since: float | None = None  # when the hosts present were first enough for a plan
    lingered_at: float = float("-inf")  # when old ranks or their GPU memory were last awaited
    retry_at: float | None = None  # the end of the back-off


@dataclass(frozen=True)
class Claiming:
    """The head has asked each host of the plan for its GPUs, and waits for all the grants."""

    gang: Gang


@dataclass(frozen=True)
class Loading:
    """The ranks are launched, and the model has yet to give its first token."""

    gang: Gang


@dataclass(frozen=True)
class Serving:
    """The model has given a token. It is `ready` for as long as tokens keep coming."""

    gang: Gang
    ready: bool


@dataclass(frozen=True)
class SavingStacks:
    """The model is hung, and members save the stacks of its ranks before any is killed."""

    gang: Gang


@dataclass(frozen=True)
class Unready:
    """/ready has fallen, and the server goes on serving until load balancers have seen that."""

    gang: Gang


@dataclass(frozen=True)
class Draining:
    """The server finishes the requests that it has taken."""

    gang: Gang


@dataclass(frozen=True)
class Stopping:
    """Every host ends its ranks, and the head waits until they are gone."""

    gang: Gang


@dataclass(frozen=True)
class FailedLaunch:
    """When a host last could not launch a copy, which has the leader avoid it for a while."""

    at: float
    change: str | None  # the latest at that time. None if the copy was itself a planned one


@dataclass(frozen=True, kw_only=True)
class Leading:
    """The head of a deployment with replicas. It tells the hosts which copies to run.

    Another leader needs none of this: it learns from the members all that it must know.
    """

    expected: frozenset[str]  # the hosts to hear from before the first step
    has_gathered: bool = False
    copies: tuple[ObservedCopy, ...] = ()
    generation: int = 0  # the newest of any copy
    wait: Wait = field(default_factory=Wait)  # why no further step was taken
    orders: Mapping[str, CopyOrders] = field(default_factory=dict)  # by host
    # Steps that the reports may not show yet, by the copy's id and with their times.
    ordered: Mapping[str, tuple[Copy, float]] = field(default_factory=dict)
    retired: Mapping[str, float] = field(default_factory=dict)
    stepped_at: float = float("-inf")  # when it last took a step
    made: int = 0  # how many copies it has made, which goes into their ids
    running: Mapping[int, Running] = field(default_factory=dict)  # as each replica was last seen
    unfit: Mapping[str, FailedLaunch] = field(default_factory=dict)  # by host
    # While it hears at most half of the hosts, the others, each with its last incarnation.
    cut_off_from: Mapping[str, int] = field(default_factory=dict)
    healing_since: float = float("-inf")  # when a partition last began to heal
    busy_at: float = 0.0  # when a trial last made progress
    # The replicas that there were before the trial. None if this leader took over during it.
    before_trial: frozenset[int] | None = None
    had_room_for: str | None = None  # the last change for which a second copy was started


@dataclass(frozen=True)
class Exiting:
    """The deployment cannot go on, and the head tells its members to exit with that outcome."""

    outcome: Outcome


@dataclass(frozen=True)
class Resigned:
    """The head has given up its role. The node tells the members, and drops this state."""

    resignation: Resignation


GangPhase = Claiming | Loading | Serving | SavingStacks | Unready | Draining | Stopping
Phase = Gathering | GangPhase | Leading | Exiting | Resigned


@dataclass(frozen=True, kw_only=True)
class Head:
    """The state of the member that coordinates the deployment and runs rank 0."""

    phase: Phase
    since: float  # when this phase began
    membership: Membership = field(default_factory=Membership)
    plan: Plan = field(default_factory=lambda: Plan(None, ()))  # the latest, with its findings
    incident: Incident | None = None  # the newest that any member knows

    @property
    def gang(self) -> Gang | None:
        phase = self.phase
        return phase.gang if isinstance(phase, GangPhase) else None

    @property
    def ready(self) -> bool:
        return isinstance(self.phase, Serving) and self.phase.ready

    @property
    def unschedulable(self) -> bool:
        return isinstance(self.phase, Gathering) and self.phase.unschedulable

    @property
    def outcome(self) -> Outcome | None:
        return self.phase.outcome if isinstance(self.phase, Exiting) else None


def enter(head: Head, phase: Phase, now: float) -> Head:
    """Begin a new phase. To change only the data of the present one, replace `phase`."""
    return replace(head, phase=phase, since=now)


def priority(head: Head, config: Config) -> ElectionPriority:
    """Return what this head compares with a rival's, to see which of them yields."""
    gang, phase = head.gang, head.phase
    if isinstance(phase, Leading) and phase.has_gathered:
        return ElectionPriority(1, phase.generation, -config.place)
    if gang is None or not gang.launched:
        return ElectionPriority(0, 0, -config.place)
    return ElectionPriority(2 if head.ready else 1, gang.generation.number, -config.place)


def grant_status(head: Head, host: str) -> GrantStatus | None:
    """Return what the host last reported of its grant to this head's generation."""
    return gangs.grant_status(head.gang, head.membership, host) if head.gang else None


def grant_statuses(head: Head) -> dict[str, GrantStatus]:
    return gangs.grant_statuses(head.gang, head.membership) if head.gang else {}


def could_do_without(head: Head, config: Config, hosts: Collection[str], now: float) -> bool:
    """Whether the other hosts would have a plan once the present generation has ended."""
    prospects = head.membership.prospects(config, now)
    others = {host: each for host, each in prospects.items() if host not in hosts}
    return plan(others, head.membership.constraints(config)).layout is not None


def avoided(head: Head, inventories: Mapping[str, Inventory]) -> suspects.Suspects:
    """Return the hosts that are set aside for the revisions which these inventories offer."""
    if head.incident is None or not head.incident.suspects:
        return ()
    revisions = {each.revision for each in inventories.values()}
    return suspects.avoided(head.incident.suspects, revisions)


def with_suspects(head: Head, kept: suspects.Suspects) -> Head:
    if head.incident is None or head.incident.suspects == kept:
        return head
    return replace(head, incident=head.incident.with_suspects(kept))


def with_drain_verdict(head: Head, host: str, now: float, *, is_approved: bool) -> Head:
    """Answer the proposal to drain a host. Later proposals count an approved host as gone."""
    draining = {each: at for each, at in head.membership.draining.items() if each != host}
    if is_approved:
        draining[host] = now
    return replace(head, membership=replace(head.membership, draining=draining))


def pending_drains(head: Head, now: float) -> list[str]:
    """Return the hosts whose drain has been approved, and which have yet to report it."""
    return [host for host, at in head.membership.draining.items() if now - at < _APPROVAL_SECONDS]


def may_drain_host(head: Head, config: Config, host: str, now: float) -> bool:
    """Whether the drain of that host costs no service."""
    membership, gang = head.membership, head.gang
    prospects = membership.prospects(config, now)
    pending = pending_drains(head, now)
    gone = {*pending, *(each.host for each in avoided(head, prospects) if each.confirmed)}
    if gang and host in gang.incarnations:
        if membership.heard[host].report.drained:
            return True
        gone = {*pending, *(gone - gang.incarnations.keys())}
    elif host not in prospects or _is_useless(prospects[host]):
        return True
    elif head.unschedulable and not membership.lingers(config, now):
        return True  # nothing can be launched with this host either
    elif head.ready and not pending:
        return True  # a spare, which nothing is about to need
    return could_do_without(head, config, {*gone, host}, now)


def _is_useless(inventory: Inventory) -> bool:
    return bool(errors(inventory.findings)) or all(gpu.taken for gpu in inventory.gpus)


def with_command(head: Head, generation: Generation, host: str, command: str) -> Head:
    """Record the command that the launcher wants run on a host, for the heartbeats to carry."""
    phase = head.phase
    if not isinstance(phase, GangPhase) or phase.gang.generation != generation:
        return head
    gang = replace(phase.gang, commands={**phase.gang.commands, host: command})
    return replace(head, phase=replace(phase, gang=gang))


def outranked(head: Head, config: Config, rival: str, now: float) -> Head:
    """Make way for a head of higher priority. A launched generation is ended first."""
    if isinstance(head.phase, Gathering | Claiming | Leading):
        return enter(head, Resigned(Resignation()), now)
    return wind_down(head, config, f"the gang of {rival} takes over", now)


def restarted(head: Head, config: Config, now: float) -> Head:
    """Obey `trtctl restart`: end the generation, or else the back-off."""
    return wind_down(retried(head), config, "an operator asked for a restart", now)


def retried(head: Head) -> Head:
    """Obey `trtctl retry`: end the back-off, if there is one."""
    is_backing_off = isinstance(head.phase, Gathering) and head.phase.retry_at is not None
    if not is_backing_off or head.incident is None:
        return head
    return replace(head, incident=head.incident.as_retried())


def wind_down(head: Head, config: Config, reason: str, now: float) -> Head:
    """Begin a planned end of the generation.

    A generation that has served is drained even if it is stalled, since it may only be busy.
    """
    phase = head.phase
    if not isinstance(phase, Claiming | Loading | Serving):
        return head
    gang = replace(phase.gang, reason=reason)
    if not isinstance(phase, Serving):
        return enter(head, Stopping(gang), now)
    return enter(head, Unready(gang) if config.timeouts.drain_delay else Draining(gang), now)
