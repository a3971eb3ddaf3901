"""The checkpoint: all that a daemon's successor cannot find out again, and must not forget.

It is a stored format. The next release reads it, and so does the one before if an upgrade goes
back. So a field may be added with a default, and none may be renamed or change its meaning.

It holds nothing that changes with each heartbeat or with each host's answer, since a head of
hundreds of hosts takes tens of milliseconds to write it. Its times are those of the state machines:
the host's monotonic clock, less `paused`.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec

from trtd._core.incidents import Fault, Incident, IncidentVersion
from trtd._core.messages import Adopt, ElectionPriority, GrantStage, Outcome, SilentHead, Step
from trtd._core.persistent_state import PersistentState
from trtd._core.reload.messages import Decision
from trtd._core.replicas.copies import HostedCopy
from trtd._core.targets import LaunchConfig, Target
from trtd._core.view import View
from trtd._findings import Finding
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.layout import Layout
from trtd._planning.names import Generation

GangPhaseName = Literal[
    "claiming", "loading", "serving", "saving-stacks", "unready", "draining", "stopping"
]
# By sender: its incarnation, and the sequence of the last heartbeat and report that were heeded.
Sequences = dict[str, tuple[int, int, int]]


class SavedGrant(msgspec.Struct, frozen=True, kw_only=True):
    """This host's part in a generation."""

    generation: Generation
    layout: Layout
    stage: GrantStage
    step: Step
    done: Step | None = None
    pids: tuple[tuple[int, int], ...] = ()
    counts_iterations: bool = False
    quiet_for: int | None = None  # seconds without progress. 0 while it flows, None before any


class SavedFollowing(msgspec.Struct, frozen=True, kw_only=True):
    """The head that the member obeys."""

    host: str
    incarnation: int
    priority: ElectionPriority
    incident_version: IncidentVersion


class SavedMember(msgspec.Struct, frozen=True, kw_only=True):
    """The member's state."""

    persistent: PersistentState  # state.json may lag, or be unwritable
    target: Target | None = None
    has_served: bool = False
    following: SavedFollowing | None = None
    view: View | None = None
    silent_head: SilentHead | None = None
    silent_since: float = 0.0
    inventory: Inventory | None = None
    surveyed_for: LaunchConfig | None = None
    grant: SavedGrant | None = None
    last_launched: int = 0
    last_gpus: tuple[Gpu, ...] = ()
    reserved: tuple[Gpu, ...] = ()
    fault: Fault | None = None
    late_fault: Fault | None = None
    outcome: Outcome | None = None
    leave_by: float | None = None
    copies: tuple[HostedCopy, ...] = ()  # each one that runs has a checkpoint of its own


class SavedGang(msgspec.Struct, frozen=True, kw_only=True):
    """The head's generation and its phase. The keeper has the remote commands."""

    phase: GangPhaseName
    since: float
    generation: Generation
    layout: Layout
    launch_config: LaunchConfig
    incarnations: Mapping[str, int]
    findings: tuple[Finding, ...] = ()  # the plan's
    launched: bool = False
    has_served: bool = False
    ready: bool = False
    was_cut: bool = False  # a silent host has explained the present lack of tokens
    fault: Fault | None = None
    noticed_at: float = 0.0
    reason: str = ""


class SavedHead(msgspec.Struct, frozen=True, kw_only=True):
    """The head's state, without the reports, which its members send again."""

    gang: SavedGang | None = None
    expected: frozenset[str] = frozenset()  # the hosts that it gathers, if it has no gang
    target: Target | None = None
    incident: Incident | None = None
    draining: dict[str, float] = {}


class SavedTicket(msgspec.Struct, frozen=True, kw_only=True):
    """A reload that this host has staged or adopted. The shell keeps what was read for it."""

    id: str
    superseded: bool = False
    order: Adopt | None = None
    adopted_at: float = 0.0
    unable: frozenset[str] = frozenset()


class SavedCoordination(msgspec.Struct, frozen=True, kw_only=True):
    """The last reload that this member has decided."""

    ticket: str
    decision: Decision
    awaited: tuple[str, ...] = ()
    retiring: tuple[str, ...] = ()
    retired: tuple[str, ...] = ()  # those that have confirmed. All others do so with each message
    is_waiting: bool = False  # for the hosts to confirm it


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """The state machines of one daemon, as its successor needs them."""

    incarnation: int
    restarts: int = 0  # of the daemon, within this incarnation
    paused: float = 0.0
    member: SavedMember
    head: SavedHead | None = None
    tickets: tuple[SavedTicket, ...] = ()
    coordination: SavedCoordination | None = None
    trial: Target | None = None
    peers_away: Mapping[str, float] = {}  # until when each may be silent, as it has announced
    sequences: Sequences = {}  # as of the last change in the other fields
