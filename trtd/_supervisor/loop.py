"""The little that the supervisor needs of an event loop. asyncio would double its size."""

import select
import time
from collections.abc import Callable


class Loop:
    """Calls back when a descriptor can be read. Its readers would work on asyncio's loop too."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], None]] = {}

    def time(self) -> float:
        return time.monotonic()

    def add_reader(self, fd: int, callback: Callable[[], None]) -> None:
        self._readers[fd] = callback
        self._poll.register(fd, select.POLLIN)

    def remove_reader(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poll.unregister(fd)

    def wait(self, seconds: float) -> list[int]:
        """Return the descriptors that can be read, once there is one or the time is up."""
        return [fd for fd, _ in self._poll.poll(1000 * seconds)]

    def call_back(self, ready: list[int]) -> None:
        for fd in ready:
            if callback := self._readers.get(fd):
                callback()
