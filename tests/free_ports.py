"""Ports for a test's servers.

One that the kernel chose would not do: once it is closed, the kernel may give it to anyone.
"""

import contextlib

from tests.hosts import waiting
from trtd._demo import cluster


@contextlib.contextmanager
def reserved():
    """The first of a hundred, which no other test takes meanwhile.

    A block stays taken for a minute after its last connection, so quick tests can use them all up.
    """
    base, lock = waiting.until(lambda: cluster.reserve_ports(first=22000), "a free block of ports")
    with lock:
        yield base
