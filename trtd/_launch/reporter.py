"""Tells the member what has gone wrong, with the process's last words and without secrets."""

import asyncio
import collections
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trtd._gang import events
from trtd._gang.incident import Weight
from trtd._host.background import in_thread
from trtd._host.tasks import Tasks
from trtd._launch import faults, logs
from trtd._launch.faults import Death
from trtd._launch.site import Site
from trtd._spec.secrets import redact

_LOG_DEADLINE = 2.0
_LAST_WORDS, _LAST_WORDS_INTERVAL = 2.0, 0.02
_CRASH_SECONDS, _LONGEST_MEMORY = 10, 600  # how far back an error may be the cause
_SEARCHED_BYTES = 64 << 10
_KEPT_LINES, _LINE_LIMIT = 20, 400


class Reporter:
    def __init__(
        self,
        site: Site,
        tasks: Tasks,
        emit: Callable[[events.Event], None],
        log_folder: Callable[[], Path],
    ) -> None:
        self._generation = site.generation
        self._secrets = site.supplies.secrets
        self._tasks = tasks
        self._emit = emit
        self._log_folder = log_folder
        self._last: asyncio.Task[None] | None = None
        self._expects_deaths = False
        patience = site.spec.timeouts.until_hung(counts_iterations=True)
        self._hang_seconds = int(patience) + _CRASH_SECONDS
        self._sizes: collections.deque[dict[Path, int]] = collections.deque(maxlen=_LONGEST_MEMORY)

    def note_sizes(self, sizes: dict[Path, int]) -> None:
        """Of the logs, each second from when the model has loaded."""
        self._sizes.append(sizes)

    def hang(self, rank: int) -> None:
        self._last = self._tasks.start(self._report_hang(rank, after=self._last))

    def death(self, death: Death) -> None:
        if self._expects_deaths:
            death = replace(death, weight=Weight.ECHO)
        self._last = self._tasks.start(self._report(death, after=self._last))

    def expect_deaths(self) -> None:
        """No later one is a cause."""
        self._expects_deaths = True

    def probe_error(self, error: str) -> None:
        self._emit(events.ProbeFailed(self._generation, redact(error, self._secrets)[:_LINE_LIMIT]))

    async def finish(self) -> None:
        while self._last and not self._last.done():
            await asyncio.wait([self._last])

    async def _report(self, death: Death, after: "asyncio.Task[None] | None") -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + (_LAST_WORDS if death.told_late else 0)
        while True:
            told = faults.with_first_error(death, await self._last_lines(death.log, _CRASH_SECONDS))
            if told != death or clock() >= deadline:
                break
            await asyncio.sleep(_LAST_WORDS_INTERVAL)
        await self._tell(told, after)

    async def _report_hang(self, rank: int, after: "asyncio.Task[None] | None") -> None:
        hang = faults.of_hang(rank)
        lines = await self._last_lines(hang.log, self._hang_seconds)
        if told := faults.with_proven_cause(hang, lines):
            await self._tell(told, after)
        elif after:
            await asyncio.wait([after])

    async def _tell(self, death: Death, after: "asyncio.Task[None] | None") -> None:
        lines = await self._last_lines(death.log)
        kept = tuple(line[:_LINE_LIMIT] for line in lines[-_KEPT_LINES:])
        if after:
            await asyncio.wait([after])  # of equal weights, the first that is told is the cause
        self._emit(events.Faulted(self._generation, death.finding, death.weight, death.rank, kept))

    async def _last_lines(self, name: str, seconds: int | None = None) -> list[str]:
        """With `seconds`, no older ones once it has served: what it has survived is no cause."""
        log, lines = logs.path_of(self._log_folder(), name), []
        start = list(self._sizes)[-seconds:][0].get(log, 0) if seconds and self._sizes else 0
        with contextlib.suppress(asyncio.TimeoutError):
            reading = in_thread(lambda: logs.tail_since(log, _SEARCHED_BYTES, start))
            lines = await asyncio.wait_for(reading, _LOG_DEADLINE)
        return redact("\n".join(lines), self._secrets).splitlines()
