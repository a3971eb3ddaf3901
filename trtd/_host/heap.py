"""Keeps this process from holding on to memory that it no longer uses."""

import asyncio
import ctypes
import gc

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_LARGE_BYTES = 128 << 10
_QUIET_SECONDS = 0.25  # so that no recovery, and no bundle's next file, waits for a trim


def keep_one_heap() -> None:
    """Make all threads share one heap. Call it before any thread starts.

    glibc would give each thread a heap, which keeps the largest buffer that it has ever held.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)  # its default, but it no longer rises


def give_back() -> None:
    """Collect old cycles, such as an ended generation, and return their pages to the system."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


class Trimmer:
    """Gives memory back once after a burst of work, when the last of that work has ended."""

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._trimmed_for: object = None

    def trim_once_for(self, work: object) -> None:
        """Trim soon, unless this is the work that was named last."""
        if work != self._trimmed_for:
            self._trimmed_for = work
            self.trim_soon()

    def trim_soon(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, give_back)
