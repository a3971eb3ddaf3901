"""Brings parts of files into the kernel's page cache, and says how much room that has."""

import contextlib
import os
import resource
import threading
import time
from pathlib import Path

import psutil

_KEPT_FREE = 0.1  # of the host's memory
_CACHED_RATE = 2e9  # in bytes a second. A slower read has waited for a disk or a network


def room() -> int:
    """Return the bytes of files that the cache can hold with no process losing any memory."""
    memory = psutil.virtual_memory()
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    mapped = int(fields["Mapped:"]) << 10  # the kernel counts these files as available too
    return max(int(memory.available - mapped - _KEPT_FREE * memory.total), 0)


def lower_priority() -> None:
    """Let this thread's reads wait for all others, where the disk's scheduler heeds that."""
    with contextlib.suppress(OSError, psutil.Error):
        psutil.Process(threading.get_native_id()).ionice(psutil.IOPRIO_CLASS_IDLE)


def load(source: int, sink: int, offset: int, size: int) -> bool:
    """Read a part of an open file, and return whether it was cached already. It blocks.

    `sink` is /dev/null. Sending the part there copies nothing, so a cached part costs little.
    """
    blocks, started = _blocks_read(), time.perf_counter()
    _send(source, sink, offset, size)
    # Some file systems count no blocks, so the time tells too.
    is_quick = time.perf_counter() - started < max(size / _CACHED_RATE, 0.002)
    was_cached = is_quick and _blocks_read() == blocks
    if not was_cached:  # the kernel first drops the pages that have been read only once
        _send(source, sink, offset, size)
    return was_cached


def _send(source: int, sink: int, offset: int, size: int) -> None:
    end = offset + size
    while offset < end and (sent := os.sendfile(sink, source, offset, end - offset)):
        offset += sent


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
