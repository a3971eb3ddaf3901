"""A generation's failure, as members pass it on and keep it, and the back-off that follows."""

import enum
import itertools
from collections.abc import Iterable
from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._core.suspects import Suspects
from trtd._findings import Finding
from trtd._planning.names import Generation
from trtd._spec.schema import Restarts

_FIRST_BACKOFF = 0.5  # in seconds
_KEPT_LAYOUTS = 16


class Weight(enum.IntEnum):
    """How surely a fault is a cause. One death brings on others, and they may be heard of first."""

    SECONDARY = 0  # what follows any other fault too, such as mpirun's exit
    CRASH = 1
    LOST = 2  # a host is silent, or a process is frozen
    KILLED = 3  # by a signal that only someone else sends
    HARDWARE = 4


class Fault(msgspec.Struct, frozen=True, kw_only=True):
    """One thing that went wrong in a generation, as a member or the head saw it."""

    generation: Generation
    finding: Finding
    weight: Weight
    at: float  # Unix time
    host: str | None = None
    rank: int | None = None
    lines: tuple[str, ...] = ()  # the last of the process's output


Milestone = Literal["fault", "noticed", "stopped", "launched", "token"]
_PHASES = {"noticed": "notice", "stopped": "teardown", "launched": "replan", "token": "load"}


class Moment(msgspec.Struct, frozen=True):
    """One step of an incident's timeline."""

    milestone: Milestone
    at: float  # Unix time. It is shown, and shortens a back-off, but never judges a host


class IncidentVersion(msgspec.Struct, frozen=True, order=True, array_like=True):
    """The sort key of an incident. Of two records, members keep the one with the higher version.

    Several members may record one failure. A record on which a head has acted stays, so that
    what operators have been shown does not change when a lost host returns with its own.
    """

    number: int = 0
    head: str = ""
    recovered: bool = False
    relaunched: bool = False
    precedence: int = 0  # how much its author knew, and then how often it was amended
    author: str = ""


class Incident(msgspec.Struct, frozen=True, kw_only=True):
    """The record of a generation's failure and of the recovery. It also sets the back-off."""

    fault: Fault
    author: str
    revision: str
    timeline: tuple[Moment, ...]
    streak: int  # failures of this revision in a row, this one too
    first_error: Finding  # of that streak
    recovered_by: int | None = None  # the generation that served next
    settled: bool = False  # it has served long enough since to end the streak
    retried: bool = False  # an operator has ended the back-off
    amendments: int = msgspec.field(default=0, name="edition")
    # Makes this incident newer than a false report of the same generation, from a partition.
    after: int = 0
    provisional: bool = False  # its author did not run at the time of the fault
    hosts_lost: int = 0  # the failures of the streak that were the loss of a host
    tried: tuple[str, ...] = ()  # digests of the hosts and GPUs on which the streak has failed
    suspects: Suspects = ()  # these outlast the streak
    replica: int | None = None

    @property
    def generation(self) -> Generation:
        return self.fault.generation

    def when(self, milestone: Milestone) -> float | None:
        return next((each.at for each in self.timeline if each.milestone == milestone), None)

    def reaching(self, milestone: Milestone, at: float) -> "Incident":
        earlier = (each for each in self.timeline if each.milestone != milestone)
        return msgspec.structs.replace(self._amended(), timeline=(*earlier, Moment(milestone, at)))

    def as_recovered(self, generation: int) -> "Incident":
        return msgspec.structs.replace(self._amended(), recovered_by=generation)

    def as_settled(self) -> "Incident":
        return msgspec.structs.replace(self._amended(), settled=True)

    def as_retried(self) -> "Incident":
        return msgspec.structs.replace(self._amended(), retried=True)

    def with_suspects(self, suspects: Suspects) -> "Incident":
        return msgspec.structs.replace(self._amended(), suspects=suspects)

    def _amended(self) -> "Incident":
        """Return it with a higher version, so that it replaces the other members' copies."""
        return msgspec.structs.replace(self, amendments=self.amendments + 1)


def version(incident: Incident | None) -> IncidentVersion:
    if incident is None:
        return IncidentVersion()
    generation, author = incident.generation, incident.author
    recovered, relaunched = incident.recovered_by is not None, incident.when("launched") is not None
    number = max(generation.number, incident.after + 1)
    # An author that ran at the time knows most, and among equals the generation's head does.
    knowledge = 2 * (not incident.provisional) + (author == generation.head)
    precedence = knowledge << 32 | incident.fault.weight << 24 | incident.amendments
    return IncidentVersion(number, generation.head, recovered, relaunched, precedence, author)


def is_past(generation: Generation, newest: Incident | None) -> bool:
    """Whether this generation is over: it or a later one failed, and it has not served since."""
    return version(newest).number >= generation.number and not _outlived(generation, newest)


def _outlived(generation: Generation, incident: Incident | None) -> bool:
    """Whether the generation was reported failed in a partition, but turned out to be serving."""
    return incident is not None and incident.recovered_by == generation.number


def phases(incident: Incident | None) -> dict[str, float]:
    """Return the seconds that each finished phase of the recovery took."""
    steps = itertools.pairwise(incident.timeline if incident else ())
    return {_PHASES[end.milestone]: max(end.at - start.at, 0.0) for start, end in steps}


def newer(one: Incident | None, other: Incident | None) -> Incident | None:
    return other if version(other) > version(one) else one


def weightiest(faults: Iterable[Fault | None]) -> Fault | None:
    """Return the fault that is most surely a cause, and the first among equals."""
    return max(filter(None, faults), key=lambda fault: fault.weight, default=None)


def host_lost(generation: Generation, host: str, message: str, at: float) -> Fault:
    remedy = "Check that host, the network, and its trtd's log."
    finding = Finding(cause=Cause.HOST_LOST, where=host, message=message, remedy=remedy)
    return Fault(generation=generation, finding=finding, weight=Weight.LOST, at=at, host=host)


def record(
    fault: Fault,
    previous: Incident | None,
    *,
    author: str,
    revision: str,
    noticed: float,
    provisional: bool = False,
    layout_digest: str | None = None,
) -> Incident:
    """Return the incident for a fault. It continues the streak of `previous`, if still open."""
    streak, first_error, amendments, lost = 1, fault.finding, 0, 0
    tried: tuple[str, ...] = ()
    after = version(previous).number if _outlived(fault.generation, previous) else 0
    if (
        previous and previous.generation == fault.generation and not after
    ):  # another member's record of it
        streak, amendments, after = previous.streak, previous.amendments + 1, previous.after
        first_error = previous.first_error if streak > 1 else first_error
        lost, tried = max(previous.hosts_lost - is_loss(previous.fault), 0), previous.tried
    elif previous and previous.revision == revision and not previous.settled:
        streak, first_error = previous.streak + 1, previous.first_error
        lost, tried = previous.hosts_lost, previous.tried
    if layout_digest and layout_digest not in tried:
        tried = (*tried, layout_digest)[-_KEPT_LAYOUTS:]
    return Incident(
        fault=fault,
        author=author,
        revision=revision,
        timeline=(Moment("fault", min(fault.at, noticed)), Moment("noticed", noticed)),
        streak=streak,
        first_error=first_error,
        amendments=amendments,
        after=after,
        provisional=provisional,
        hosts_lost=lost + is_loss(fault),
        tried=tried,
        suspects=previous.suspects if previous else (),
    )


def is_loss(fault: Fault) -> bool:
    return fault.finding.cause == Cause.HOST_LOST


def is_spent(incident: Incident, restarts: Restarts) -> bool:
    """Whether the failures in a row exceed the restart budget, and no launch has followed."""
    return incident.streak > restarts.budget and incident.when("launched") is None


def backoff(incident: Incident, restarts: Restarts) -> float:
    """Return the seconds from the failure to the next launch. Lost hosts do not lengthen them."""
    failures = incident.streak - incident.hosts_lost
    if failures <= 1 or incident.retried or incident.when("launched") is not None:
        return 0.0
    if failures > restarts.budget:
        return restarts.max_backoff
    return min(_FIRST_BACKOFF * float(2 ** min(failures - 2, 32)), restarts.max_backoff)
