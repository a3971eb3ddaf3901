"""What members tell each other.

A head sends each host a heartbeat, and the host answers with a report. Both carry the sender's
whole present state, never a change to it, so the next message makes good one that was lost.
A field with a `name` has that name on the wire, where no name may change.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import field

from trtd._core.incidents import Fault, Incident, IncidentVersion
from trtd._core.persistent_state import Quarantined
from trtd._core.replicas.copies import Copy, CopyOrders, HostedCopy
from trtd._core.suspects import Suspect
from trtd._core.targets import LaunchConfig, Target, TargetVersion
from trtd._core.view import Ending, View
from trtd._findings import Finding
from trtd._planning.inventory import Inventory
from trtd._planning.layout import Layout
from trtd._planning.names import Generation
from trtd._planning.read_ahead import ReadAhead

# What a head has a host do with its ranks. "examine" is to save their stacks.
Step = Literal["claim", "launch", "serve", "examine", "drain"]
GrantStage = Literal["preparing", "granted", "launched", "releasing"]
# How long rank 0 has shown no progress. It is "none" before the first token.
Health = Literal["none", "steady", "overdue", "stalled", "hung"]
# Text that is remembered and shown even if it comes from a member of another deployment.
_Brief = Annotated[str, msgspec.Meta(max_length=1000)]


class ClusterIdentity(msgspec.Struct, frozen=True, kw_only=True):
    """What members must agree on to elect the same head."""

    deployment: _Brief
    digest: _Brief  # of the host list and the placement constraints
    text: _Brief  # the same for people, cut short


class ElectionPriority(msgspec.Struct, frozen=True, order=True):
    """A head's claim to its role. Of two heads that meet, the one of lower priority yields."""

    stage: int = field(name="progress")  # 2 ready, 1 launched, 0 neither
    generation: int
    seniority: int  # minus the place in the host list


class Outcome(msgspec.Struct, frozen=True):
    """How a daemon ends, and why."""

    state: Ending
    findings: tuple[Finding, ...] = ()


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    """What a head wants one host to do for a generation."""

    generation: Generation
    step: Step
    layout: Layout | None = None  # only with a claim that the member has yet to take up
    command: str | None = None  # the launcher's remote command for this host


class Resignation(msgspec.Struct, frozen=True, kw_only=True):
    """A head's notice that it gives up its role, perhaps to the first host of the best plan."""

    successor: str | None = None
    present: tuple[str, ...] = ()  # so that the successor need not wait for the other hosts again


class HeadHeartbeat(msgspec.Struct, frozen=True, kw_only=True, tag="call"):
    """What a head tells one host, twice a second and at each change."""

    priority: ElectionPriority = field(name="standing")
    incarnation: int | None = None  # of the member meant. Another one obeys none of the rest
    assignment: Assignment | None = None  # None: end the ranks, and hold no GPUs
    # The head has no plan, so hosts that failed to prepare may try again.
    unschedulable: bool = field(default=False, name="stranded")
    outcome: Outcome | None = None  # the deployment has ended
    resignation: Resignation | None = None
    view_id: int = 0
    incident_version: IncidentVersion = field(default=IncidentVersion(), name="mark")
    newest_target: TargetVersion = (0, 0)  # of all members' reports
    at: float | None = None  # Unix time, so that all who lose this head record the same time
    restarted_after: int = 0  # the highest of all members' reports
    # Each of these is sent only to a member that lacks it.
    copy_orders: CopyOrders | None = None
    view: View | None = None
    incident: Incident | None = None
    target: Target | None = field(default=None, name="pin")


class GrantStatus(msgspec.Struct, frozen=True, kw_only=True):
    """How far a member is with its part in a generation."""

    generation: Generation
    stage: GrantStage
    pids: tuple[tuple[int, int], ...] = ()  # (rank, pid)
    health: Health = field(default="none", name="pulse")  # on the head only
    hung_since: float | None = None  # Unix time of the last progress, once the health is "hung"
    done: Step | None = None  # an "examine" or a "drain" that has ended


class SilentHead(msgspec.Struct, frozen=True, kw_only=True):
    """A head that a spare no longer hears. Its generation may still be serving."""

    generation: Generation
    at: float  # Unix time of its last heartbeat
    overdue: bool = False  # it has been silent for `host_timeout`


class MemberReport(msgspec.Struct, frozen=True, kw_only=True, tag="report"):
    """What a member tells a head, in answer to each heartbeat and at each change."""

    following: str | None
    pid: int
    supervisor_pid: int | None = None
    version: _Brief | None = None  # of trtd. The inventory's may be that of an earlier daemon
    inventory: Inventory | None = None
    fresh: bool = False  # the inventory was taken since the last generation
    lingering: bool = False  # the last generation's ranks, or their GPU memory, may still be there
    highest_generation: int = 0
    grant_status: GrantStatus | None = field(default=None, name="holding")
    last_launched: int = 0
    silent_head: SilentHead | None = field(default=None, name="missed")
    has_served: bool = False
    leaving: bool = False
    drained: bool = False
    quarantine: tuple[Quarantined, ...] = ()
    warnings: tuple[Finding, ...] = ()
    read_ahead: ReadAhead | None = None  # None if this host reads nothing ahead
    fault: Fault | None = None  # the weightiest on this host. It outlasts the grant
    view_id: int = 0
    incident_version: IncidentVersion = field(default=IncidentVersion(), name="mark")
    incident: Incident | None = None  # only if the head lacks it
    # A member that is stopping sends no target, or it would outlive a stop of all members.
    target: Target | None = field(default=None, name="pin")
    newest_target: TargetVersion = (0, 0)  # that the member has known, also before its last start
    # With replicas only:
    copies: tuple[HostedCopy, ...] = ()
    set_aside: Suspect | None = None
    restarted_after: int = 0
    # What the inventory was taken for. More than the key is sent only by the head's own member,
    # and with replicas by each member that has no target.
    launch_config_key: str = field(default="", name="edition_key")
    launch_config: LaunchConfig | None = field(default=None, name="edition")


class Adopt(msgspec.Struct, frozen=True, tag="adopt"):
    """The commit of a reload: put into effect what was staged under that ticket."""

    ticket: str
    key: str | None  # of the launch config under which to keep the staged model, if there is one
    result: Literal["unchanged", "applied", "switching"] = "switching"
    target: Target | None = None  # not within a Message, whose body brings the target
    first_copy: Copy | None = None  # what the gang becomes, if the reload adds `replicas`


class Message(msgspec.Struct, frozen=True, kw_only=True):
    """A heartbeat or a report, with what its receiver needs to put it in order."""

    sender: _Brief
    incarnation: int  # grows with each start of the sender, unless it resumes from a checkpoint
    sequence: int  # grows within an incarnation
    identity: ClusterIdentity = field(name="terms")
    body: HeadHeartbeat | MemberReport
    adopted: tuple[Adopt, ...] = ()  # recent reloads, for a member that has missed their commit
    # The sender is about to restart, and may be silent for this many seconds.
    away_for: Annotated[float, msgspec.Meta(ge=0, le=600)] = 0.0
    copy: _Brief = ""  # the id of the copy whose hosts exchange it, if it is not the deployment's
