"""The rules of the lease, which ends ranks that no daemon looks after. Times are in seconds."""

import math
from typing import NamedTuple

RENEWAL_INTERVAL = 0.5
_SHARE_OF_HOST_TIMEOUT = 0.9
_SHORTEST = 5.0  # a daemon must be able to start within it
_SETTLING = 3.0  # for which a daemon must have worked before it fills the lease again
_LONGEST_STEP = 1.0  # a keeper that looks at its clock less often than this was paused itself


class Lease(NamedTuple):
    """The time that is left until the keeper ends the ranks."""

    left: float
    worked: float = 0.0  # by the attached daemon, up to its last renewal
    unrenewed: float = 0.0  # since then
    promised: float = 0.0  # what is left of an extension, which no renewal takes away


def length(host_timeout: float, *, has_supervisor: bool = True) -> float:
    """Return a full lease. It ends before the other members give up on this host."""
    return max(_SHARE_OF_HOST_TIMEOUT * host_timeout, _SHORTEST) if has_supervisor else math.inf


def after(lease: Lease, seconds: float) -> Lease:
    """Return the lease once time has passed. A pause of the whole host does not count."""
    seconds = min(seconds, _LONGEST_STEP)
    left, promised = lease.left - seconds, lease.promised - seconds
    return Lease(left, lease.worked, lease.unrenewed + seconds, promised)


def attached(lease: Lease) -> Lease:
    return Lease(lease.left, promised=lease.promised)


def renewed(lease: Lease, full: float) -> Lease:
    """Return the lease after a sign of life from the attached daemon.

    A new daemon only stops the clock. So the gaps between daemons that keep crashing add up.
    """
    worked = lease.worked + lease.unrenewed
    left = full if worked >= _SETTLING else min(lease.left + lease.unrenewed, full)
    return Lease(max(left, lease.promised), worked, promised=lease.promised)


def extended(lease: Lease, seconds: float) -> Lease:
    return lease._replace(left=max(lease.left, seconds), promised=max(lease.promised, seconds))
