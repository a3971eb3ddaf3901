"""Watches this host's ranks: each server process, and the processes that it cannot do without."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trtd._aio import Tasks, in_thread
from trtd._causes import Cause
from trtd._core import events
from trtd._core.incidents import Weight
from trtd._host.process import Process
from trtd._runtime import faults, keeper_reports, logs, manifest, stack_dump
from trtd._runtime.faults import LocalFault
from trtd._runtime.keeper_client import KeeperClient
from trtd._runtime.keeper_reports import Role
from trtd._runtime.launch_context import LaunchContext
from trtd._runtime.stray_files import StrayFiles
from trtd._servers.interface import LLM_API

_SCAN_INTERVAL = 0.25


class _KeptProcess(Process):
    """A process whose end is taken from the keeper's reports, and so in the order that it came."""

    def __init__(self, keeper: KeeperClient, pid: int, descriptor: int) -> None:
        super().__init__(pid, descriptor)
        self._keeper = keeper
        self.code: int | None = None

    def has_exited(self) -> bool:
        return self.exited.is_set()

    def exit_code(self) -> int | None:
        return self.code

    def send_signal(self, number: signal.Signals) -> None:
        """Send it, unless this or an earlier daemon has. A second one may cut a drain short."""
        self._keeper.send("signal", pid=self.pid, number=number)


class _Vital(NamedTuple):
    process: Process
    owner: str
    cause: Cause = Cause.PYTHON_STUB_DEAD


class _Part(NamedTuple):
    rank: int
    process: Process
    what: str  # for messages
    is_python: bool


@dataclass
class _Family:
    """A server process with its descendants. All but the workers count as its first rank's."""

    ranks: range
    server: Process
    started: int  # the pid of what the wrapper started: the server, or the LLM API's launcher
    vital: dict[int, _Vital] = field(default_factory=dict)  # by pid
    workers: dict[int, Process] = field(default_factory=dict)  # by rank
    has_failed: bool = False

    def parts(self) -> Iterator[_Part]:
        first = self.ranks[0]
        yield _Part(first, self.server, "the server", is_python=False)
        for pid, (child, owner, _) in self.vital.items():
            is_python = pid != self.started
            what = f"the {'Python process' if is_python else 'launcher'} of {owner}"
            yield _Part(first, child, what, is_python)
        for rank, worker in self.workers.items():
            yield _Part(rank, worker, "the worker process", is_python=True)

    def deaths(self, *, loading: bool) -> Iterator[LocalFault]:
        """Yield the workers' first, since a server follows a dead worker, with any exit code."""
        dead = {rank: worker for rank, worker in self.workers.items() if worker.has_exited()}
        for rank, worker in dead.items():
            death = faults.of_worker(rank, worker.exit_code(), loading=loading)
            # One worker's end takes the others along, and only the log says which came first.
            is_in_doubt = len(dead) > 1 and death.weight is Weight.CRASH
            yield replace(death, needs_logged_death=True) if is_in_doubt else death
        rank = self.ranks[0]
        ended = [each for each in self.vital.values() if each.process.has_exited()]
        # Above rank 0 the LLM API's launcher stands for the server, and ends after its process.
        is_secondary = rank > 0 and any(each.owner == LLM_API for each in ended)
        if self.server.exit_code() == 0:  # as vLLM's does soon after its engine core has ended
            is_secondary |= any(each.cause is Cause.ENGINE_CORE_DEAD for each in ended)
        if self.server.has_exited() and not is_secondary:
            yield faults.of_server(rank, self.server.exit_code(), loading=loading)
        elif ended:
            child, owner, cause = min(ended, key=lambda each: each.process.pid == self.started)
            code = child.exit_code()
            yield faults.of_vital_process(rank, owner, code, loading=loading, cause=cause)


class RankMonitor:
    """Has the keeper watch each rank's processes, and reports the first of them that ends."""

    def __init__(
        self,
        context: LaunchContext,
        keeper: KeeperClient,
        stray_files: StrayFiles,
        tasks: Tasks,
        emit: Callable[[events.Event], None],
        on_fault: Callable[[LocalFault], None],
        have_loaded: "asyncio.Future[None]",
    ) -> None:
        self._context = context
        self._keeper = keeper
        self._stray_files = stray_files
        self._tasks = tasks
        self._emit = emit
        self._on_fault = on_fault
        self._families: dict[int, _Family] = {}  # by their first ranks
        self._processes: dict[int, _KeptProcess] = {}  # by pid
        self._has_ranks = asyncio.Event()
        self._have_loaded = have_loaded

    def server(self, rank: int) -> Process | None:
        return next((each.server for each in self._families.values() if rank in each.ranks), None)

    def process(self, rank: int) -> Process | None:
        """Return the rank's worker if it has one, or else its server."""
        workers = (each.workers[rank] for each in self._families.values() if rank in each.workers)
        return next(workers, self.server(rank))

    def take(self, report: keeper_reports.OfRanks) -> None:
        match report:
            case keeper_reports.Started():
                self._add_family(self._context.group_of(report.rank), *self._hold(report))
            case keeper_reports.Watched():
                self._add_descendant(report.role, *self._hold(report))
            case keeper_reports.Exits():
                for pid, code in report.codes:
                    self._processes[pid].code = code
                    self._processes[pid].exited.set()
                for family in self._families.values():
                    self._report_death(family, report.ago)

    async def scan(self) -> None:
        """Look for processes and files until the model has loaded, since no event tells of them."""
        await self._has_ranks.wait()
        while True:
            last = self._have_loaded.done()
            found = await self._find_vital_processes()
            for family in list(self._families.values()):
                found += await self._find_workers(family)
            pids = {*found, *(part.process.pid for part in self._parts())}
            await in_thread(partial(self._stray_files.note, pids))
            if last:
                return
            await asyncio.wait([self._have_loaded], timeout=_SCAN_INTERVAL)

    async def frozen(self) -> list[LocalFault]:
        """Return a fault for each process that a signal or a debugger has stopped."""
        parts = self._parts()
        return await in_thread(
            lambda: [
                faults.of_frozen(part.rank, part.what)
                for part in parts
                if stack_dump.is_stopped(part.process.pid)
            ]
        )

    async def save_stacks(self, folder: Path) -> None:
        ranks = {part.rank for part in self._parts()}
        await asyncio.gather(*(self._save_stacks(rank, folder) for rank in ranks))

    def close(self) -> None:
        self._families.clear()
        while self._processes:
            self._processes.popitem()[1].close()

    def _parts(self) -> list[_Part]:
        """Return the processes that still run. Any other's pid may have been given out again."""
        parts = (part for family in self._families.values() for part in family.parts())
        return [part for part in parts if not part.process.has_exited()]

    def _hold(self, report: keeper_reports.Started | keeper_reports.Watched) -> list[_KeptProcess]:
        pairs = zip(report.pids, report.descriptors, strict=True)
        processes = [_KeptProcess(self._keeper, pid, descriptor) for pid, descriptor in pairs]
        self._processes |= {each.pid: each for each in processes}
        return processes

    def _add_family(self, ranks: range, server: Process, launcher: Process | None = None) -> None:
        """`launcher` is the LLM API's, where that runs beside the server."""
        family = self._families[ranks[0]] = _Family(ranks, server, (launcher or server).pid)
        if launcher:
            family.vital[launcher.pid] = _Vital(launcher, LLM_API)
        self._has_ranks.set()
        for rank in ranks:
            self._emit(events.RankStarted(self._context.generation, rank, server.pid))

    def _add_descendant(self, role: Role, process: Process) -> None:
        family = self._families[self._context.group_of(role.rank)[0]]
        if not role.is_worker:
            family.vital[process.pid] = _Vital(process, role.owner, role.cause)
        elif family.workers.setdefault(role.rank, process) is process:
            self._emit(events.RankStarted(self._context.generation, role.rank, process.pid))

    async def _find_vital_processes(self) -> list[int]:
        """Have the keeper watch the new ones, and return all their pids."""
        running = {rank: each for rank, each in self._families.items() if not each.has_failed}
        servers = {rank: each.server.pid for rank, each in running.items()}
        started = {rank: each.started for rank, each in running.items()}
        find = partial(self._context.server.find_vital_processes, servers, started)
        found = await in_thread(find) if running else []
        for child in found:
            role = Role(rank=child.rank, owner=child.owner, cause=child.cause)
            self._watch(child.parent, child.pid, role)
        return [child.pid for child in found]

    async def _find_workers(self, family: _Family) -> list[int]:
        """Have the keeper watch the new ones, and return all their pids."""
        context = self._context
        find = partial(context.server.find_workers, family.server.pid, context.layout.shape)
        found = [] if family.server.has_exited() else await in_thread(find)
        for rank, parent, pid in found:
            if rank in family.ranks and rank not in family.workers:
                self._watch(parent, pid, Role(rank=rank, is_worker=True))
        return [worker.pid for worker in found]

    def _watch(self, parent: int, pid: int, role: Role) -> None:
        if pid not in self._processes:
            self._keeper.send("watch", parent=parent, pid=pid, role=manifest.encode(role))

    def _report_death(self, family: _Family, ago: float) -> None:
        """Report only a family's first death, since each of its processes takes others along."""
        if family.has_failed:
            return
        deaths = family.deaths(loading=not self._have_loaded.done())
        if death := max(deaths, key=lambda each: each.weight, default=None):
            family.has_failed = True
            self._on_fault(replace(death, ago=ago))

    async def _save_stacks(self, rank: int, folder: Path) -> None:
        def describe(part: _Part) -> "asyncio.Future[str]":
            pid = part.process.pid
            return in_thread(lambda: stack_dump.describe(pid, part.what, is_python=part.is_python))

        with self._tasks.reporting():  # the other ranks' states are still saved
            own = (part for part in self._parts() if part.rank == rank)
            texts = await asyncio.gather(*map(describe, own))
            await in_thread(lambda: logs.save(folder, logs.state_log(rank), "\n".join(texts)))
