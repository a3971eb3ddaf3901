"""Host-wide locks, as names in the abstract socket namespace.

Like flock, they end with their last holder. Unlike it, they need no folder that every user can
write to, and leave no file that a cleaner could remove from under the holder.
"""

import errno
import socket
import threading
from collections.abc import Collection

from trtd._planning.names import short_hash

_reserved: dict[str, socket.socket] = {}  # for the whole process, as the locks themselves are
_changing = threading.Lock()  # or a survey's thread could take this process's lock for another's


def acquire(name: str) -> socket.socket | None:
    """Take a lock, or return None if it is held. It lasts while any process has the socket."""
    lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        lock.bind(_address(name))
    except OSError as error:
        lock.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return lock


def reserve(name: str) -> socket.socket | None:
    """Take a lock for this process until `release`, or return None if another holds it."""
    with _changing:
        if name not in _reserved and (lock := acquire(name)):
            _reserved[name] = lock
    return _reserved.get(name)


def borrow(name: str) -> socket.socket | None:
    """Take a lock as `acquire` does, but count one that this process has reserved as free."""
    return _reserved[name].dup() if name in _reserved else acquire(name)


def release(*, keep: Collection[str] = ()) -> None:
    """Give up each lock that `reserve` has taken, except those in `keep`."""
    with _changing:
        for name in [each for each in _reserved if each not in keep]:
            _reserved.pop(name).close()


def is_held(name: str) -> bool:
    """Whether `reserve` would be refused."""
    with _changing, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
        return name not in _reserved and asker.connect_ex(_address(name)) == 0


def _address(name: str) -> str:
    return f"\0trtd/lock/{short_hash(name)}"
