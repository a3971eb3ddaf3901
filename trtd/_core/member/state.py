"""A member's state and its report. `head_messages` and `local_events` move it on.

A member grants its GPUs to one generation at a time, and takes them back only when the shell says
that the generation's processes are gone.
"""

from dataclasses import dataclass, field, replace

import msgspec

from trtd._core import actions, incidents, targets
from trtd._core.config import Config
from trtd._core.incidents import Fault, Incident, IncidentVersion
from trtd._core.member import surveys
from trtd._core.member.grants import Grant
from trtd._core.member.surveys import InventoryCache
from trtd._core.messages import ElectionPriority, MemberReport, Outcome, SilentHead
from trtd._core.persistent_state import PersistentState
from trtd._core.replicas.copies import HostedCopy
from trtd._core.suspects import Suspect
from trtd._core.targets import LaunchConfig, Target
from trtd._core.view import View
from trtd._findings import Finding
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.names import Generation
from trtd._planning.read_ahead import ReadAhead


@dataclass(frozen=True)
class FollowedHead:
    """The head that a member obeys, as of its last heartbeat."""

    host: str
    incarnation: int
    priority: ElectionPriority
    incident_version: IncidentVersion
    heard_at: float
    sent_at: float  # the same moment in Unix time, by the head's clock


@dataclass(frozen=True, kw_only=True)
class Member:
    """The state of one host's daemon: whom it follows, what it offers, and what it runs."""

    persistent: PersistentState
    host: str = ""
    started_at: float = 0.0
    is_successor: bool = False  # it carries on from an earlier daemon's checkpoint

    followed: FollowedHead | None = None
    rival_heard_at: float = float("-inf")  # the last heartbeat of a head that it does not follow
    silent_head: SilentHead | None = None
    silent_since: float = 0.0
    view: View | None = None  # the followed head's
    view_id: int = 0
    has_served: bool = False  # the deployment has, since this daemon started
    target: Target | None = None

    inventory_cache: InventoryCache = field(default_factory=InventoryCache)
    copies: tuple[HostedCopy, ...] = ()  # with replicas, which leave the member itself no grant
    grant: Grant | None = None
    last_launched: int = 0  # the number of the last generation that this daemon has run
    last_gpus: tuple[Gpu, ...] = ()  # of that generation
    reserved: tuple[Gpu, ...] = ()  # the same, for as long as it keeps them for the next
    reserved_until: float = 0.0
    fault: Fault | None = None
    late_fault: Fault | None = None  # one that happened while no daemon ran here
    warnings: tuple[Finding, ...] = ()
    read_ahead: ReadAhead | None = None

    outcome: Outcome | None = None  # set once the daemon is on its way out
    leave_by: float = float("inf")

    @property
    def launched(self) -> bool:
        return self.grant is not None and self.grant.stage == "launched"

    @property
    def is_idle(self) -> bool:
        """Whether nothing of the deployment runs on this host, or is about to."""
        return self.grant is None and not self.copies

    @property
    def inventory(self) -> Inventory | None:
        return self.inventory_cache.inventory

    @property
    def target_config(self) -> LaunchConfig | None:
        return self.target.launch_config if self.target else None

    @property
    def launch_config(self) -> LaunchConfig | None:
        """The target's launch config, or else the one that the spec led to at the last survey."""
        surveyed = self.inventory_cache.launch_config
        return self.target_config or (surveyed if surveyed and surveyed.revision else None)

    @property
    def is_fresh(self) -> bool:
        """Whether the inventory was taken since the last generation, and for the target."""
        cache = self.inventory_cache
        return cache.fresh and surveys.is_for(cache, self.target_config)

    @property
    def offer(self) -> Inventory | None:
        return surveys.offer(self.inventory_cache, self.persistent.quarantine)

    @property
    def locked_gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that no other deployment may take: the reserved ones, and those in use."""
        placements = self.grant.layout.placements if self.grant else ()
        placements += tuple(each.copy.layout.placement(self.host) for each in self.copies)
        granted = (gpu for placement in placements for gpu in placement.gpus)
        return tuple({gpu.id: gpu for gpu in (*self.reserved, *granted)}.values())

    def persisting(self, persistent: PersistentState) -> "Member":
        """Return the member with that state for its disk. The node has the shell write it."""
        return replace(self, persistent=persistent)


Result = tuple[Member, list[actions.HostAction]]


def start(persistent: PersistentState, config: Config, now: float) -> Member:
    """Return a new daemon's member. If the last daemon left ranks, that is an incident."""
    member = Member(persistent=persistent, host=config.host, started_at=now)
    message = (
        "This host's trtd ended without stopping its ranks: it was killed, or the host failed."
    )
    member = with_lost_host(member, config.host, message, config, now)
    return member.persisting(replace(member.persistent, running=None))


def with_target(member: Member, target: Target) -> Member:
    """Take up a target unless a newer one is known, and store what must outlast the daemon."""
    persistent = member.persistent
    current = targets.unless_outdated(target, persistent.newest_target)
    if targets.newer(member.target, current) is not target:
        return member
    served = targets.with_served(persistent.served, target)
    persistent = replace(
        persistent,
        served=served,
        set_aside=_still_set_aside(persistent.set_aside, target, served),
        rolled_back=target if target.rejected or target.inherited else None,
        newest_target=max(persistent.newest_target, target.version),
    )
    return replace(member, target=target, persistent=persistent)


def _still_set_aside(
    suspect: Suspect | None, target: Target, served: tuple[LaunchConfig, ...]
) -> Suspect | None:
    """Clear a host that failed with a revision which is given up, and which served nowhere."""
    if suspect is None or suspect.confirmed:
        return suspect
    if any(each.revision == suspect.revision for each in served):
        return msgspec.structs.replace(suspect, confirmed=True)
    return suspect if suspect.revision == target.launch_config.revision else None


def with_drained_hosts(member: Member, view: View) -> Member:
    """Store which hosts the head shows as drained, in case this member is the next head."""
    hosts = tuple(each.host for each in view.members if each.role == "drained")
    if hosts == member.persistent.drained_hosts:
        return member
    return member.persisting(replace(member.persistent, drained_hosts=hosts))


def without_outdated_target(member: Member, newest: targets.TargetVersion) -> Member:
    """Forget a stored rollback that a reload has ended while this member was down."""
    if member.target is None or targets.unless_outdated(member.target, newest):
        return member
    cache = replace(member.inventory_cache, fresh=False, surveyed_at=float("-inf"))
    persistent = replace(member.persistent, rolled_back=None, newest_target=newest)
    return replace(member, target=None, inventory_cache=cache, persistent=persistent)


def report(member: Member, config: Config) -> MemberReport:
    """Return the member's whole present state, as a head is told it."""
    persistent, followed = member.persistent, member.followed
    incident, surveyed = persistent.incident, member.inventory_cache.launch_config
    is_head = followed is not None and followed.host == config.host
    return MemberReport(
        following=followed.host if followed else None,
        pid=config.pid,
        supervisor_pid=config.supervisor_pid,
        version=config.version,
        inventory=member.offer,
        fresh=member.is_fresh,
        lingering=_lingers(member),
        highest_generation=persistent.highest_generation,
        grant_status=member.grant.status if member.grant else None,
        last_launched=member.last_launched,
        silent_head=member.silent_head,
        has_served=member.has_served,
        leaving=member.outcome is not None,
        drained=persistent.drained,
        quarantine=persistent.quarantine,
        warnings=member.warnings,
        read_ahead=member.read_ahead,
        fault=member.fault,
        view_id=member.view_id,
        incident_version=incidents.version(incident),
        incident=incident if followed and _is_news(incident, followed) else None,
        target=None if member.outcome else member.target,
        newest_target=persistent.newest_target,
        launch_config_key=surveyed.key if surveyed else "",
        launch_config=surveyed if is_head or (config.replicas and not member.target) else None,
        copies=member.copies,
        set_aside=persistent.set_aside,
        restarted_after=persistent.restarted_after,
    )


def _lingers(member: Member) -> bool:
    """Whether the last generation's ranks, or their GPU memory, may still be there."""
    if member.grant or not member.last_gpus or member.inventory is None:
        return member.grant is not None
    own = {gpu.id for gpu in member.last_gpus}
    return not member.is_fresh or any(gpu.held for gpu in member.inventory.gpus if gpu.id in own)


def _is_news(incident: Incident | None, followed: FollowedHead) -> bool:
    """Whether the head lacks this incident and should have it.

    A head that still runs the generation will judge it, and knows more than a new daemon does.
    """
    if incident is None or incidents.version(incident) <= followed.incident_version:
        return False
    running = Generation(followed.priority.generation, followed.host, followed.incarnation)
    return not (incident.provisional and incident.generation == running)


def with_lost_host(member: Member, host: str, message: str, config: Config, now: float) -> Member:
    """Record the loss of a host as the running generation's incident, since its head may not."""
    running, previous = member.persistent.running, member.persistent.incident
    if running is None or incidents.is_past(running.generation, previous):
        return member
    since = member.followed.sent_at if member.followed else now + config.epoch
    lost = incidents.host_lost(running.generation, host, message, since)
    incident = incidents.record(
        incidents.weightiest([lost, member.fault]) or lost,
        previous,
        author=config.host,
        revision=running.revision,
        noticed=now + config.epoch,
        provisional=member.followed is None,  # this daemon has just started
    )
    return member.persisting(replace(member.persistent, incident=incident))


def survey(member: Member, now: float, interval: float = 0.0) -> Result:
    """Begin a survey if the last is older than `interval`. A host with a grant makes none."""
    if member.grant or member.outcome:
        return member, []
    cache, todo = surveys.start(member.inventory_cache, member.target_config, interval, now)
    return replace(member, inventory_cache=cache), todo


def survey_anew(member: Member, now: float) -> Result:
    """Keep the host out of plans until a survey has ended, since its GPUs may have changed."""
    if member.grant:
        return member, []
    stale = replace(member.inventory_cache, fresh=False)
    return survey(replace(member, inventory_cache=stale), now)


def survey_if_outdated(member: Member, now: float) -> Result:
    is_for_target = surveys.is_for(member.inventory_cache, member.target_config)
    return (member, []) if is_for_target else survey(member, now)


def release(member: Member) -> Result:
    """Have the shell end this host's ranks. The grant stays until they are gone."""
    if member.grant is None or member.grant.stage == "releasing":
        return member, []
    return replace(member, grant=replace(member.grant, stage="releasing")), [actions.Release()]


def leaving(member: Member, outcome: Outcome, leave_by: float) -> Member:
    """Put the daemon on its way out. Its ranks may stay until `leave_by`, to be drained."""
    return member if member.outcome else replace(member, outcome=outcome, leave_by=leave_by)
