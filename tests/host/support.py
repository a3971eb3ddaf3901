"""Helpers for tests that run in an event loop."""

import asyncio
import functools
import os
import time

from tests.hosts.waiting import TIMEOUT
from trtd._host import procfs


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


async def until(condition, what="a condition"):
    """Return the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {TIMEOUT} s for {what}."
        await asyncio.sleep(0.01)
    return value


def is_held_by_pidfd(pid):
    """Whether this process watches that one, as the kernel tells of its descriptors."""
    names = os.listdir("/proc/self/fdinfo")
    return any(f"Pid:\t{pid}\n" in procfs.read(os.getpid(), f"fdinfo/{name}") for name in names)
