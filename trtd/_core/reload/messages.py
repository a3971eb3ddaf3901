"""What members ask each other during a reload, and what trtctl is told. Adopt is the commit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._core.messages import Adopt, ClusterIdentity
from trtd._core.targets import LaunchConfig, Target
from trtd._findings import Finding, errors
from trtd._planning.inventory import Inventory


class Stage(msgspec.Struct, frozen=True, tag="stage"):
    """The order to read the spec, the key and the model anew, and to change nothing yet."""

    ticket: str


class Retire(msgspec.Struct, frozen=True, tag="retire"):
    """The order to stop, for a host that the new host list leaves out."""


ReloadOrder = Stage | Adopt | Retire


class CheckLaunch(msgspec.Struct, frozen=True, tag="check-launch"):
    """The order to survey the host for a launch config that has been read before."""

    launch_config: LaunchConfig


class LaunchChecked(msgspec.Struct, frozen=True, kw_only=True):
    """A host's answer to CheckLaunch."""

    inventory: Inventory  # as it will be once the present ranks have gone
    has_ranks: bool
    drained: bool
    generation: int  # the highest that the host knows


class Candidate(msgspec.Struct, frozen=True, kw_only=True):
    """The model that a host's new spec leads to."""

    launch_config: LaunchConfig = msgspec.field(name="edition")
    inventory: Inventory  # as it will be once the present ranks have gone
    parts: dict[str, str]  # hashes, by which a difference between hosts can be named


class Staged(msgspec.Struct, frozen=True, kw_only=True):
    """A host's answer to Stage: what it has read, and what it runs now."""

    identity: ClusterIdentity = msgspec.field(name="terms")
    public_key: bytes
    candidate: Candidate | None
    faults: tuple[Finding, ...] = ()  # why there is no candidate
    has_changed: bool = False  # the spec or the key, in any way
    needs_launch: bool = False  # this host's ranks would get other settings
    # The present state, since the member that coordinates may be new and know nothing of it.
    target: Target | None = msgspec.field(default=None, name="pin")
    revision: str = ""
    can_go_back: bool = False
    has_ranks: bool = False
    drained: bool = False
    generation: int = 0
    serving_on: tuple[str, ...] = ()


LaunchAnswers = Mapping[str, LaunchChecked | tuple[Finding, ...]]  # in the host list's order


@dataclass(frozen=True, kw_only=True)
class ReloadChecks:
    """What the hosts have answered when they were asked to stage a reload."""

    answers: Mapping[str, Staged | tuple[Finding, ...]]  # in the new host list's order
    absent: Collection[str] = ()
    # Hosts that answer, and that the new list leaves out.
    dropped_with_ranks: Collection[str] = ()
    dropped_without_ranks: Collection[str] = ()


@dataclass(frozen=True, kw_only=True)
class RollbackChecks:
    """The launch config that a rollback would go back to, and whether the hosts could launch it."""

    present: LaunchConfig
    previous: LaunchConfig | None
    answers: LaunchAnswers


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    """What the checks of a reload or a rollback have led to."""

    result: Literal["refused", "unchanged", "applied", "switching"]
    findings: tuple[Finding, ...] = ()
    target: Target | None = msgspec.field(default=None, name="pin")  # to go on with

    @property
    def downloads(self) -> tuple[Finding, ...]:
        """The hosts' downloads, if a refusal has no other reason. The command then asks again."""
        reasons = errors(self.findings) if self.result == "refused" else ()
        return reasons if all(each.cause == Cause.MODEL_DOWNLOADING for each in reasons) else ()
