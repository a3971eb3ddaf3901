"""Ports for a test's servers.

One that the kernel chose would not do: once it is closed, the kernel may give it to anyone.
"""

import contextlib

from trtd._demo import cluster


@contextlib.contextmanager
def reserved():
    """The first of a hundred, which no other test takes meanwhile."""
    block = cluster.reserve_ports(first=22000)
    assert block, "No ports are free."
    base, lock = block
    with lock:
        yield base
