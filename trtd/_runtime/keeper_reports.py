"""What a keeper reports, as a daemon reads it."""

import contextlib
import os
from typing import Any

import msgspec

from trtd._causes import Cause
from trtd._runtime.keeper_channel import Message


class _Report(msgspec.Struct, frozen=True, kw_only=True):
    ago: float = 0.0  # in seconds, for what has happened before this daemon attached
    descriptors: tuple[int, ...] = ()


class CaughtUp(_Report, frozen=True, tag="caught_up"):
    """All that has happened before this daemon attached has been told."""


class Running(_Report, frozen=True, tag="running"):
    """One of the launcher's processes has been started."""

    name: str


class NotRun(_Report, frozen=True, tag="not_run"):
    """One of the launcher's processes could not be started."""

    name: str
    error: str


class Ended(_Report, frozen=True, tag="ended"):
    """One of the launcher's processes has ended."""

    name: str
    status: int


class AgentAsked(_Report, frozen=True, tag="agent"):
    """The launcher has a remote command for another host, and waits for an answer."""

    number: int
    host: str  # by the launcher's name for it
    command: str


class WrapperAsked(_Report, frozen=True, tag="asked"):
    """A rank's wrapper has been given its command."""

    rank: int


class Started(_Report, frozen=True, tag="started"):
    """A wrapper has started its server, and perhaps the LLM API's launcher. Each has a pidfd."""

    rank: int
    pids: tuple[int, ...]


class Role(msgspec.Struct, frozen=True, kw_only=True):
    """What a descendant of a server process is to a rank."""

    rank: int
    is_worker: bool = False  # or else it is a vital process
    owner: str = ""
    cause: Cause = Cause.PYTHON_STUB_DEAD


class Watched(_Report, frozen=True, tag="watched"):
    """The keeper watches a process that a daemon has found. It comes with a pidfd."""

    role: Role
    pids: tuple[int]


class Exits(_Report, frozen=True, tag="exits"):
    """Watched processes have been seen to end at the same moment."""

    codes: tuple[tuple[int, int | None], ...]  # each pid, with its exit code if that is known


class WrapperEnded(_Report, frozen=True, tag="wrapper_ended"):
    """A rank's wrapper has ended."""

    rank: int
    dismissed: bool  # by the launcher


class Flushed(_Report, frozen=True, tag="flushed"):
    """All that a rank has printed is in its log."""

    rank: int


class Held(_Report, frozen=True, tag="held"):
    """The keeper holds a connection open for a drain."""


class LeaseExpired(_Report, frozen=True, tag="lease_expired"):
    """The keeper ends the ranks, since no daemon has renewed its lease."""


OfLauncher = Running | NotRun | Ended | AgentAsked | WrapperAsked | WrapperEnded | Flushed
OfRanks = Started | Watched | Exits
Report = OfLauncher | OfRanks | CaughtUp | Held | LeaseExpired


def read(message: Message) -> Report | None:
    """Return the report, or None for one that only a later release knows."""
    kinds: Any = Report
    with contextlib.suppress(msgspec.ValidationError):
        report: Report = msgspec.convert(message, kinds)
        return report
    for descriptor in message["descriptors"]:
        os.close(descriptor)
    return None
