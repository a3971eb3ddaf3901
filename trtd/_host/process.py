"""Processes held by pidfd, so that a reused pid is never mistaken for one."""

import asyncio
import collections
import contextlib
import os
import signal
from collections.abc import Callable, Mapping

from trtd._aio import with_timeout
from trtd._host import pidfd, procfs


class Process:
    """A process of trtd's own, held by pidfd."""

    def __init__(self, pid: int, descriptor: int) -> None:
        self.pid = pid
        self.descriptor = descriptor
        self.exited = asyncio.Event()  # set only after on_exit

    def on_exit(self, callback: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def once() -> None:
            loop.remove_reader(self.descriptor)
            self.exited.set()
            callback()

        loop.add_reader(self.descriptor, once)

    async def exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(asyncio.TimeoutError):
            await with_timeout(self.exited.wait(), seconds)
        return self.exited.is_set()

    def has_exited(self) -> bool:
        return pidfd.has_exited(self.descriptor)

    def exit_code(self) -> int | None:
        """Return the exit code, negative for a signal. Older kernels lose it once it is reaped."""
        return pidfd.exit_code(self.descriptor, self.pid)

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            pidfd.send_signal(self.descriptor, number)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self.descriptor)
        os.close(self.descriptor)


def children_by_parent() -> Mapping[int | None, list[int]]:
    """Return the pids of every process's children. It walks all of /proc."""
    children = collections.defaultdict(list)
    for pid in procfs.pids():
        children[procfs.parent_of(pid)].append(pid)
    return children
