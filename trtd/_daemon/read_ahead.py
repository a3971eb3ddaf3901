"""Keeps the target's files in this host's page cache, for a fail-over or an update to load.

It reads only while the model serves, so that it never competes with a load.
"""

import asyncio
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trtd._aio import Tasks, in_thread, with_timeout
from trtd._core import events
from trtd._core.member.state import Member
from trtd._core.targets import LaunchConfig
from trtd._daemon import staging
from trtd._daemon.shell import Shell
from trtd._findings import TrtdError
from trtd._host import page_cache
from trtd._planning import read_ahead
from trtd._planning.read_ahead import ReadAhead
from trtd._servers.snapshot import Contents

_CHUNK = 8 << 20
# In seconds.
_REPORT_INTERVAL = 1.0
_REFRESH_INTERVAL = 60.0  # after which the files are gone through again, since the cache forgets
_LONGEST_INTERVAL = 3600.0
_IDLE_FOR_EACH_BUSY = 200  # keeps the refreshing of a large model under 0.5% of a core


@dataclass
class _Progress:
    """What a thread has done of one pass through the files."""

    total: int = 0
    warm: int = 0
    fetched: int = 0  # those of the warm bytes that were not cached before
    cpu_seconds: float = 0.0

    @property
    def percent(self) -> int:
        return 100 * self.warm // self.total if self.total else 0


class ReadAheadManager:
    """Follows the member's target, and reads its files ahead."""

    def __init__(self, shell: Shell, tasks: Tasks) -> None:
        self._shell = shell
        self._tasks = tasks
        self._reading: asyncio.Task[None] | None = None
        self._subject: tuple[str | None, bool] = (None, False)

    def observe(self) -> None:
        """Call it after every change."""
        shell = self._shell
        member = shell.node.member
        wanted = member.target_config if _is_allowed(member, shell.spec.read_ahead_rate) else None
        subject = wanted.key if wanted else None, _is_quiet(member)
        if subject == self._subject:
            return
        self._subject = subject
        if self._reading:
            self._reading.cancel()
        self._reading = None
        known = member.read_ahead
        if wanted and _is_quiet(member):
            self._reading = self._tasks.supervise(lambda: self._keep_warm(wanted))
        if wanted is None:
            self._tell(None)
        elif known is None or known.key != wanted.key:
            self._tell(ReadAhead(key=wanted.key, is_reading=self._reading is not None))
        elif self._reading is None:
            self._tell(ReadAhead(key=wanted.key, percent=known.percent, is_reading=False))

    async def _keep_warm(self, wanted: LaunchConfig) -> None:
        shell, interval = self._shell, _REFRESH_INTERVAL
        for number in itertools.count():
            progress, stop = _Progress(), threading.Event()
            try:
                # A reload waits for the first pass, and a file system may hang.
                passing = self._go_through(wanted, progress, stop, is_first=not number)
                with contextlib.suppress(asyncio.TimeoutError, TrtdError, OSError):
                    await with_timeout(passing, shell.spec.timeouts.load)
            finally:
                stop.set()
            self._tell(ReadAhead(key=wanted.key, percent=progress.percent, is_reading=False))
            # Where the cache does not keep the files, as under a memory limit, reading is in vain.
            is_in_vain = number > 0 and progress.fetched > progress.warm // 2
            interval = min(2 * interval, _LONGEST_INTERVAL) if is_in_vain else _REFRESH_INTERVAL
            await asyncio.sleep(max(interval, _IDLE_FOR_EACH_BUSY * progress.cpu_seconds))

    async def _go_through(
        self, wanted: LaunchConfig, progress: _Progress, stop: threading.Event, *, is_first: bool
    ) -> None:
        shell = self._shell
        snapshot = shell.snapshots.get(wanted.key) or await staging.snapshot_of(
            partial(shell.snapshots.find, shell.spec, wanted)
        )
        ranks = (each.context.placement.first_rank for each in shell.launches())
        rate = shell.spec.read_ahead_rate
        reading = in_thread(
            partial(_read, snapshot.contents, next(ranks, None), rate, progress, stop.wait)
        )
        while not (await asyncio.wait([reading], timeout=_REPORT_INTERVAL))[0]:
            if is_first or progress.fetched:
                self._tell(ReadAhead(key=wanted.key, percent=progress.percent, is_reading=is_first))
        reading.result()

    def _tell(self, state: ReadAhead | None) -> None:
        if state != self._shell.node.member.read_ahead:
            self._shell.emit(events.ReadAheadChanged(state))


def _is_allowed(member: Member, rate: float) -> bool:
    """Whether this host reads ahead. Where a GPU shares its memory, the cache would crowd it."""
    gpus = member.inventory.gpus if member.inventory else ()
    return bool(rate) and not member.persistent.drained and not any(g.shares_memory for g in gpus)


def _is_quiet(member: Member) -> bool:
    """Whether the model serves and no load is under way, here or on any other host."""
    view = member.view
    is_loading = view is not None and any(each.state == "loading" for each in view.replicas)
    return view is not None and view.state == "serving" and not is_loading


def _read(
    contents: Contents,
    first_rank: int | None,
    rate: float,
    progress: _Progress,
    pause: Callable[[float], bool],
) -> None:
    """Go through the files once. It blocks, and ends when `pause` returns True."""
    page_cache.lower_priority()
    sizes = {path: path.stat().st_size for path in contents.files}
    progress.total = sum(sizes.values())
    with open(os.devnull, "wb") as sink:
        for path, size in read_ahead.choose(sizes, contents.ranks, first_rank, page_cache.room()):
            with path.open("rb") as source:
                for offset in range(0, size, _CHUNK):
                    part, started = min(_CHUNK, size - offset), time.perf_counter()
                    was_cached = page_cache.load(source.fileno(), sink.fileno(), offset, part)
                    progress.warm += part
                    progress.fetched += 0 if was_cached else part
                    progress.cpu_seconds = time.thread_time()
                    due = 0.0 if was_cached else part / rate - (time.perf_counter() - started)
                    if pause(max(due, 0.0)):
                        return
