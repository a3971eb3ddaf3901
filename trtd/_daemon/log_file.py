"""The copy of a daemon's log in its state folder, which needs no access to the journal."""

import asyncio
import collections
import contextlib
import os
from functools import partial
from pathlib import Path

from trtd._aio import in_thread, with_timeout
from trtd._runtime import logs

NAME = "daemon.log"
MAX_BYTES = 1 << 20  # and as much again of its older part
_KEPT_LINES = 2000  # the most that wait to be written
_RECENT_LINES = 5
_FLUSH_SECONDS = 1.0


class LogFile:
    """Takes lines from any thread, and writes them in another. A failing disk only loses them."""

    def __init__(self) -> None:
        self.recent: collections.deque[str] = collections.deque(maxlen=_RECENT_LINES)
        self._waiting: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self._loop = asyncio.get_running_loop()
        self._added = asyncio.Event()
        self._appending: asyncio.Future[None] | None = None
        self._path: Path | None = None

    def add(self, line: str) -> None:
        self.recent.append(line)
        self._waiting.append(line)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._added.set)

    async def keep(self, state_folder: Path) -> None:
        self._path = state_folder / NAME
        while True:
            await self._added.wait()
            self._added.clear()
            await self._write()

    async def flush(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await with_timeout(self._write(), _FLUSH_SECONDS)

    async def _write(self) -> None:
        """Write the lines that wait, after those of a caller that has been cancelled."""
        while self._appending and not self._appending.done():
            await asyncio.shield(self._appending)
        if self._path and self._waiting:
            lines = [self._waiting.popleft() for _ in range(len(self._waiting))]
            self._appending = in_thread(partial(_append, self._path, lines))
            await asyncio.shield(self._appending)


def _append(path: Path, lines: list[str]) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
            file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
            is_full = file.tell() > MAX_BYTES
        if is_full:
            path.replace(logs.older_part(path))
