"""What members and their leader tell each other about copies.

A replica has a number that lasts. A copy is one set of hosts and GPUs that serves a replica with
one launch config. Its hosts form a small deployment of their own, with a head that relaunches it
after a fault, so a copy needs no leader until it has to move.
"""

import enum
from dataclasses import dataclass

import msgspec

from trtd._core.incidents import Incident
from trtd._core.targets import LaunchConfig
from trtd._core.view import View
from trtd._findings import Finding
from trtd._planning.inventory import Gpu
from trtd._planning.layout import Layout
from trtd._planning.names import Generation


class Copy(msgspec.Struct, frozen=True, kw_only=True):
    """All that a host needs to run its part of a copy. None of it ever changes."""

    id: str
    replica: int
    launch_config: LaunchConfig
    layout: Layout
    slot: int  # on its head, which gives it its ports
    after: int  # the deployment's newest generation when the copy was made
    is_planned: bool = False  # it replaces a copy for an operator's order, and not for a fault
    incident: Incident | None = None  # of the copy that it replaces, which it recovers from

    def gpus_on(self, host: str) -> frozenset[str]:
        own = (each for each in self.layout.placements if each.host == host)
        return frozenset(gpu.id for each in own for gpu in each.gpus)

    def collides(self, other: "Copy", host: str) -> bool:
        """Whether the two need the same GPU or the same ports on that host."""
        share_ports = host == self.layout.head == other.layout.head and self.slot == other.slot
        return share_ports or not self.gpus_on(host).isdisjoint(other.gpus_on(host))


class Stage(enum.IntEnum):
    """How far a copy is from taking over another's clients. Only its head tells the last two."""

    IDLE = 0  # it has no ranks
    LOADING = 1
    STOPPING = 2
    STALLED = 3  # it has served, and may only be busy
    READY = 4
    IN_ROTATION = 5  # for `drain_delay`, so load balancers have seen it
    PROVEN = 6  # for `min_ready_time` too


class CopyState(msgspec.Struct, frozen=True, kw_only=True):
    """What one host knows of a copy that it runs."""

    stage: Stage = Stage.IDLE
    generation: Generation | None = None  # of its ranks on this host
    highest_generation: int = 0
    has_served: bool = False
    failure: Finding | None = None  # its last, unless that was the loss of a host
    incident: Incident | None = None  # the newest, while the copy does not serve
    is_unfit: bool = False  # this host could not launch it now, on whichever GPUs
    taken_gpus: tuple[Gpu, ...] = ()  # those of its own that something else has got
    is_lingering: bool = False  # the memory of ranks that have ended is not free yet
    is_stuck: bool = False  # for some time, its hosts have not been able to launch it
    is_in_touch: bool = False  # as its head, this host hears all others, or else it hears the head
    unheard: tuple[str, ...] = ()  # its other hosts that this one has long waited for in vain
    view: View | None = None  # from the copy's head only


class HostedCopy(msgspec.Struct, frozen=True, kw_only=True):
    """A copy that a member has taken on."""

    copy: Copy
    is_queued: bool = True  # until copies that retire have left it their GPUs and ports
    is_retiring: bool = False
    state: CopyState = CopyState()


class CopyOrders(msgspec.Struct, frozen=True, kw_only=True):
    """What the leader wants changed on one host. A copy that it does not name runs on."""

    start: tuple[Copy, ...] = ()
    retire: tuple[str, ...] = ()  # once their requests have finished
    abort: tuple[str, ...] = ()  # at once, since they cannot finish any


@dataclass(frozen=True, kw_only=True)
class ObservedCopy:
    """A copy as the leader knows it."""

    copy: Copy
    stage: Stage = Stage.IDLE
    is_retiring: bool = False
    has_served: bool = False
    running: Generation | None = None
    failure: Finding | None = None
    incident: Incident | None = None  # what a copy that replaces it would recover from
    is_lingering: bool = False
    lacks_ranks: bool = False  # a host of it answers, and has none of its ranks
    silent: tuple[str, ...] = ()  # those of its hosts that do not answer
    lost: tuple[str, ...] = ()  # the same for `host_timeout`, with no token meanwhile
    unfit: tuple[str, ...] = ()  # the hosts that keep it from launching
    is_unplaced: bool = False  # a GPU of it is in quarantine, or has gone to another copy
    taken_gpus: tuple[tuple[str, Gpu], ...] = ()  # by something else, each with its host
    drained: tuple[str, ...] = ()
    view: View | None = None  # its head's

    @property
    def is_about_to_serve(self) -> bool:
        """Whether it loads, or is ready and has yet to be seen by load balancers."""
        return self.stage in (Stage.LOADING, Stage.READY) and not self.is_broken

    @property
    def needs_a_load(self) -> bool:
        """Whether it has to be launched before it can serve, though its head may not know yet."""
        is_incomplete = self.lacks_ranks and self.stage is Stage.STALLED
        return is_incomplete or self.stage in (Stage.IDLE, Stage.STOPPING)

    @property
    def is_broken(self) -> bool:
        """Whether it will not serve again where it is, unless someone repairs a host."""
        return bool(self.lost or self.unfit or self.is_unplaced or self.taken_gpus)
