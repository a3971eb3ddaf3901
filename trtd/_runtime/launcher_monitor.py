"""Follows the keeper's reports of the launcher's processes, its agents and the wrappers."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from trtd._aio import with_timeout
from trtd._core import events
from trtd._runtime import faults, keeper_reports
from trtd._runtime.faults import LocalFault
from trtd._runtime.keeper_client import KeeperClient
from trtd._runtime.launch_context import LaunchContext

_FLUSH_DEADLINE = 0.5


class LauncherMonitor:
    """Passes the launcher's remote commands on, and reports the ends of its processes."""

    def __init__(
        self,
        context: LaunchContext,
        keeper: KeeperClient,
        emit: Callable[[events.Event], None],
        on_fault: Callable[[LocalFault], None],
    ) -> None:
        self._context = context
        self._keeper = keeper
        self._emit = emit
        self._on_fault = on_fault
        self._running: set[str] = set()
        self._asked: set[int] = set()  # the ranks whose wrappers have their commands
        self._flushing: dict[int, asyncio.Event] = {}  # by rank
        self._can_flush = True

    def has_run(self, process: str) -> bool:
        return process in self._running

    def take(self, report: keeper_reports.OfLauncher) -> None:
        launcher = self._context.launcher
        fault = None
        match report:
            case keeper_reports.Running(name=name):
                self._running.add(name)
            case keeper_reports.NotRun(name=name, error=error):
                fault = faults.of_failed_start(name, error)
            case keeper_reports.Ended(name=name, status=status):
                awaits_ranks = len(self._asked) < len(self._context.job.rank_groups)
                is_early = name == launcher.remote_process and awaits_ranks
                fault = faults.of_launcher(launcher, name, status, before_ranks=is_early)
            case keeper_reports.AgentAsked():
                self._pass_on(report)
            case keeper_reports.WrapperAsked(rank=rank):
                self._asked.add(rank)
            case keeper_reports.WrapperEnded(rank=rank, dismissed=dismissed):
                fault = faults.of_wrapper(rank, launcher, dismissed=dismissed)
            case keeper_reports.Flushed(rank=rank) if rank in self._flushing:
                self._flushing.pop(rank).set()
        if fault:
            self._on_fault(replace(fault, ago=report.ago))

    async def flush(self, rank: int) -> None:
        """Wait until the rank's wrapper has copied all its output so far to the log."""
        if self._can_flush:
            first = self._context.group_of(rank)[0]
            flushed = self._flushing.setdefault(first, asyncio.Event())
            self._keeper.send("flush", rank=first)
            with contextlib.suppress(asyncio.TimeoutError):
                await with_timeout(flushed.wait(), _FLUSH_DEADLINE)

    def stop_flushing(self) -> None:
        """End every wait for a flush, since the keeper has gone."""
        self._can_flush = False
        for flushed in self._flushing.values():
            flushed.set()

    def _pass_on(self, request: keeper_reports.AgentAsked) -> None:
        host = None
        try:
            if host := self._context.job.host_named(request.host):
                generation = self._context.generation
                self._emit(events.RemoteCommandWanted(generation, host, request.command))
        finally:
            self._keeper.send("answer", number=request.number, is_accepted=bool(host))
