"""Watches the ranks' logs, and reports each fault with its cause, last lines and no secrets."""

import asyncio
import collections
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from trtd._aio import Tasks, in_thread
from trtd._core import events
from trtd._core.incidents import Weight
from trtd._runtime import faults, logs
from trtd._runtime.faults import LocalFault
from trtd._runtime.launch_context import LaunchContext
from trtd._runtime.log_follower import FatalMatch, LogFollower
from trtd._runtime.manifest import Notes, Told
from trtd._spec.secrets import redact

T = TypeVar("T")
_LOG_DEADLINE = 2.0
_CAP_INTERVAL, _FOLLOW_INTERVAL = 1.0, 0.25
_LAST_LINES_WAIT, _LAST_LINES_INTERVAL = 2.0, 0.02
_CODE_LOOKS = 5
_CRASH_SECONDS = 10  # how long before a crash an error may be its cause
_KEPT_SIZES = 600
_SEARCHED_BYTES = 64 << 10
_KEPT_LINES, _LINE_LIMIT = 20, 400


class FaultReporter:
    """Turns each fault into an event with its cause and the log's last lines.

    The events keep the order of the faults, since of equal weights the first is the cause. What a
    successor needs to go on goes into the notes.
    """

    def __init__(
        self,
        context: LaunchContext,
        tasks: Tasks,
        emit: Callable[[events.Event], None],
        have_loaded: "asyncio.Future[None]",
        notes: Notes,
        flush_log: Callable[[int], Awaitable[None]],
    ) -> None:
        self.log_folder = context.scratch.folder  # until `use_logs`
        self._context = context
        self._generation = context.generation
        self._tasks = tasks
        self._emit = emit
        self._have_loaded = have_loaded
        self._flush_log = flush_log
        self._followers: dict[int, LogFollower] = {}
        self._last: asyncio.Task[None] | None = None
        self._notes = notes
        self._told_before = {each.message for each in notes.told}
        hang_timeout = context.spec.timeouts.until_hung(counts_iterations=True)
        self._hang_seconds = int(hang_timeout) + _CRASH_SECONDS
        # The logs' sizes at each second since the model has loaded.
        self._sizes: collections.deque[dict[Path, int]] = collections.deque(maxlen=_KEPT_SIZES)

    def use_logs(self, folder: Path) -> None:
        """Follow the ranks' logs in this folder."""
        self.log_folder = folder
        env = {**os.environ, **self._context.spec.env, **self._context.launch_inputs.secrets}
        for rank, *_ in self._context.job.rank_groups:
            self._followers[rank] = LogFollower(
                logs.path_of(folder, logs.rank_log(rank)),
                rank,
                self._context.server.fatal_lines,
                is_loading=self._is_loading,
                same_zone=env.get("TZ") == os.environ.get("TZ"),
                start=self._notes.positions.get(rank),
            )
        for sizes, seconds in zip(self._notes.sizes, (1, _CRASH_SECONDS), strict=False):
            self._sizes += [{folder / name: size for name, size in sizes.items()}] * seconds

    def update_notes(self) -> None:
        """Note how far the logs have been read, and which of their lines are old."""
        self._notes.positions = {rank: each.position for rank, each in self._followers.items()}
        if kept := list(self._sizes):
            marks = (kept[-seconds:][0] for seconds in (self._hang_seconds, _CRASH_SECONDS))
            self._notes.sizes = [{log.name: size for log, size in each.items()} for each in marks]

    def repeat_told(self) -> None:
        """Emit the faults that earlier daemons have explained, since they may have been lost."""
        for told in self._notes.told:
            self._emit(replace(told.event, ago=max(time.time() - told.at, 0)))

    async def cap_logs(self) -> None:
        """Keep the logs within their size, and note their sizes once the model serves."""
        cap = partial(logs.cap, self.log_folder, self._followers.values())
        while not (await asyncio.wait([self._have_loaded], timeout=_CAP_INTERVAL))[0]:
            await in_thread(cap)
        while True:
            self._sizes.append(await in_thread(cap))
            await asyncio.sleep(_CAP_INTERVAL)

    async def follow_logs(self) -> None:
        """Report the first fatal line of any rank here. That ends the generation."""
        is_over = threading.Event()

        def follow() -> list[tuple[int, FatalMatch]]:
            """Poll in one thread, since starting one for each look costs more than the look."""
            while True:
                found = [(rank, line) for rank, f in self._followers.items() if (line := f.look())]
                if found or is_over.wait(_FOLLOW_INTERVAL):
                    return found

        try:
            found = await in_thread(follow)
        finally:
            is_over.set()
        for rank, fatal in found:
            self.report(faults.of_fatal_line(rank, fatal, loading=self._is_loading()))

    def report_hang(self, rank: int) -> None:
        """Report a fault if the hung rank's log proves a cause."""
        self._last = self._tasks.start(self._explain_hang(rank, after=self._last))

    def report(self, fault: LocalFault) -> None:
        if fault.finding.message in self._told_before:
            return
        if fault.rank is not None:
            fault = replace(fault, log=logs.rank_log(self._context.group_of(fault.rank)[0]))
        notes = self._notes
        is_expected = notes.expects_deaths or (fault.is_worker and notes.expects_worker_deaths)
        reporting = self._explain(fault, is_expected=is_expected, after=self._last)
        self._last = self._tasks.start(reporting)

    def expect_deaths(self) -> None:
        """Report all later faults as secondary."""
        self._notes.expects_deaths = True

    def expect_worker_deaths(self) -> None:
        """Report workers' deaths as secondary. A stopping server kills slow ones, and sends on."""
        self._notes.expects_worker_deaths = True

    def report_probe_error(self, error: str) -> None:
        text = redact(error, self._context.secrets)[:_LINE_LIMIT]
        self._emit(events.ProbeFailed(self._generation, text))

    async def finish(self) -> None:
        """Wait until every fault so far has been emitted."""
        while self._last and not self._last.done():
            await asyncio.wait([self._last])

    def _is_loading(self) -> bool:
        return not self._have_loaded.done()

    async def _explain(
        self, fault: LocalFault, *, is_expected: bool, after: "asyncio.Task[None] | None"
    ) -> None:
        message, ago = fault.finding.message, fault.ago
        at = time.time() - ago
        with self._tasks.reporting():  # a fault is reported even if its cause cannot be found
            fault = await self._with_cause(fault)
        fault = replace(fault, weight=Weight.SECONDARY if is_expected else fault.weight, ago=ago)
        self._notes.told.append(Told(message, await self._emit_fault(fault, after), at))

    async def _with_cause(self, fault: LocalFault) -> LocalFault:
        """Return the fault with what its log says of the cause.

        A rank that ends after a fatal line has ended of that, even by its own SIGKILL.
        """
        clock = asyncio.get_running_loop().time
        deadline = clock() + (_LAST_LINES_WAIT if fault.told_late else 0)
        searched = None
        if fault.rank is not None:
            await self._flush_log(fault.rank)
        if fault.needs_logged_death:
            fault = await self._logged_death(fault)
        while True:
            fatal, lines = await self._evidence(fault)
            if fatal and fatal.cause and fault.rank is not None and not fault.is_worker:
                logged = faults.of_fatal_line(fault.rank, fatal, loading=self._is_loading())
                return await in_thread(partial(faults.with_fatal_error, logged, fatal.lines, lines))
            if lines != searched:
                searched = lines
                if (
                    told := await in_thread(partial(faults.with_first_error, fault, lines))
                ) != fault:
                    return told
            if clock() >= deadline:
                return fault
            await asyncio.sleep(_LAST_LINES_INTERVAL)

    async def _logged_death(self, fault: LocalFault) -> LocalFault:
        """Return the first death among the host's workers, as their parent logs it."""
        assert fault.rank is not None
        for _ in range(_CODE_LOOKS):
            lines = await _in_time(self._tail(fault.log)) or []  # no such line is ever survived
            death = self._context.server.logged_worker_death(lines)
            if death and death[0] in self._context.group_of(fault.rank):
                told = faults.of_worker(*death, loading=self._is_loading())
                return replace(told, log=fault.log)
            await asyncio.sleep(_LAST_LINES_INTERVAL)
        return fault

    async def _explain_hang(self, rank: int, after: "asyncio.Task[None] | None") -> None:
        hang, told = faults.of_hang(rank), None
        with self._tasks.reporting():
            lines = await _in_time(self._tail(hang.log, self._hang_seconds)) or []
            told = await in_thread(partial(faults.with_proven_cause, hang, lines))
        if told:
            await self._emit_fault(told, after)
        elif after:
            await asyncio.wait([after])

    async def _emit_fault(
        self, fault: LocalFault, after: "asyncio.Task[None] | None"
    ) -> events.Faulted:
        kept: tuple[str, ...] = ()
        with self._tasks.reporting():
            lines = await _in_time(self._tail(fault.log)) or []
            kept = tuple(line[:_LINE_LIMIT] for line in lines[-_KEPT_LINES:])
        if after:
            await asyncio.wait([after])
        event = events.Faulted(
            self._generation, fault.finding, fault.weight, fault.rank, kept, fault.ago
        )
        self._emit(event)
        return event

    async def _evidence(self, fault: LocalFault) -> tuple[FatalMatch | None, list[str]]:
        """Return the rank's first fatal line, and the recent lines of the fault's log."""
        tail = self._tail(fault.log, _CRASH_SECONDS)
        first = None if fault.rank is None else self._context.group_of(fault.rank)[0]
        follower = None if first is None else self._followers.get(first)

        def read() -> tuple[FatalMatch | None, list[str]]:
            if fatal := follower.look() if follower else None:
                fatal = replace(fatal, lines=tuple(self._redacted(fatal.lines)))
            return fatal, tail()

        return await _in_time(read) or (None, [])

    def _tail(self, name: str, seconds: int | None = None) -> Callable[[], list[str]]:
        """Return a blocking function that reads a log's last lines.

        Once the model has served, `seconds` leaves out older lines, since an error that the model
        has survived is no cause.
        """
        log = logs.path_of(self.log_folder, name)
        start = list(self._sizes)[-seconds:][0].get(log, 0) if seconds and self._sizes else 0
        return lambda: self._redacted(logs.tail_since(log, _SEARCHED_BYTES, start))

    def _redacted(self, lines: Sequence[str]) -> list[str]:
        return redact("\n".join(lines), self._context.secrets).splitlines()


async def _in_time(read: Callable[[], T]) -> T | None:
    """Return the result of `read`, or None if it is late. A dead disk must not delay a restart."""
    reading = in_thread(read)
    await asyncio.wait([reading], timeout=_LOG_DEADLINE)
    return None if reading.cancel() else reading.result()
