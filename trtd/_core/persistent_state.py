"""What a member keeps on disk, so that neither a new daemon nor a new head forgets it."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from trtd._core.incidents import Incident
from trtd._core.suspects import Suspect
from trtd._core.targets import LaunchConfig, Target, TargetVersion
from trtd._findings import Finding
from trtd._planning.names import Generation

ReloadCommand = Literal["reload", "rollback"]
ReloadResult = Literal["unchanged", "applied", "switched", "refused", "rolled-back", "failed"]


class Quarantined(msgspec.Struct, frozen=True, kw_only=True):
    """A GPU that has had a hardware fault, and gets no ranks until an operator clears it."""

    id: str
    index: int
    since: float  # Unix time
    reason: str


class Running(msgspec.Struct, frozen=True):
    """The generation that has ranks on this host."""

    generation: Generation
    revision: str


class ReloadRecord(msgspec.Struct, frozen=True, kw_only=True):
    """How a reload or a rollback ended."""

    id: str  # its ticket, or the `trial_id` of the target that it put on trial
    command: ReloadCommand
    result: ReloadResult
    at: float  # Unix time
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PersistentState:
    """The part of a member's state that is in state.json. Its field names are that file's."""

    highest_generation: int = 0
    running: Running | None = None  # if a new daemon finds this, the last one had no clean end
    incident: Incident | None = None  # the newest
    quarantine: tuple[Quarantined, ...] = ()
    drained: bool = False
    drained_hosts: tuple[str, ...] = ()  # by the last view, since they may be off for a new head
    served: tuple[LaunchConfig, ...] = ()  # what `trtctl rollback` can go back to, the newest last
    rolled_back: Target | None = None  # the target, while it keeps a rejected revision from serving
    newest_target: TargetVersion = (
        0,
        0,
    )  # by which another member's `rolled_back` is known to be outdated
    reloads: tuple[ReloadRecord, ...] = ()  # the newest last
    # With replicas only:
    set_aside: Suspect | None = None  # this host itself, if launches keep failing on it
    restarted_after: int = 0  # `trtctl restart` replaces the copies from before this generation
