"""Runs one generation on this host: it performs the member's actions, and emits what happens."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trtd._aio import Tasks, in_thread, with_timeout
from trtd._core import actions, events
from trtd._findings import TrtdError
from trtd._runtime import faults, keeper_lease, keeper_reports, logs, manifest, rank_orders
from trtd._runtime.fault_reporter import FaultReporter
from trtd._runtime.handover import RunningKeeper
from trtd._runtime.keeper_client import KeeperClient
from trtd._runtime.launch_context import LaunchContext
from trtd._runtime.launcher_monitor import LauncherMonitor
from trtd._runtime.manifest import Notes
from trtd._runtime.rank_monitor import RankMonitor
from trtd._runtime.stray_files import StrayFiles
from trtd._servers.interface import Watcher
from trtd._spec.schema import Timeouts

_LOG_DEADLINE = 2.0
_TIDY_DELAY = 1.0  # seconds after the load, so that no recovery waits for it
_LAST_REPORTS = 2.0  # seconds to read the last reports of a keeper that has ended


class _HeldConnections:
    def __init__(self, keeper: KeeperClient) -> None:
        self._keeper = keeper
        self.inherited: list[socket.socket] = []

    def add(self, connection: socket.socket) -> None:
        self._keeper.send("hold", [connection.fileno()])

    def close(self) -> None:
        while self.inherited:
            self.inherited.pop().close()


class Launch:
    """One generation's processes on this host, from their preparation to their release.

    Whatever fails in it, the core gets the event that it waits for. Only Release ends the
    processes: if the daemon ends, a successor's Launch goes on from what the keeper has `kept`.
    That one emits all events again, and takes actions that its predecessor may have performed.
    """

    def __init__(
        self,
        context: LaunchContext,
        owner: Tasks,
        emit: Callable[[events.Event], None],
        on_logs_lost: Callable[[OSError | None], None],
        kept: RunningKeeper | None = None,
    ) -> None:
        self.context = context
        self._generation = context.generation
        self._emit = emit
        self._on_logs_lost = on_logs_lost
        self._owner = owner  # for tasks that must run to their end
        self._tasks = Tasks(owner.on_crash)  # for tasks that a release cancels
        self._keeper = KeeperClient(context)
        self._have_loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._notes = kept.notes if kept else Notes()
        self._reporter = FaultReporter(
            context, owner, emit, self._have_loaded, self._notes, self._flush_log
        )
        report = self._reporter.report
        self._stray_files = StrayFiles(context.scratch, context.server.stray_files)
        self._ranks = RankMonitor(
            context, self._keeper, self._stray_files, self._tasks, emit, report, self._have_loaded
        )
        self._launcher = LauncherMonitor(context, self._keeper, emit, report)
        self._held = _HeldConnections(self._keeper)
        self._caught_up = asyncio.Event()  # with the keeper's reports from before this daemon
        self._has_supervisor = bool(kept or context.supervisor)
        self.use_timeouts(context.spec.timeouts)
        self._watcher: Watcher = context.server.watcher(
            context.spec,
            context.launch_inputs.model,
            context.layout.head,
            context.host,
            context.environment,
        )
        self._probing: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._releasing = self._has_lost_lease = False
        if kept:
            self._attach(kept)
        self._preparing = owner.start(self._resume() if kept else self._prepare())

    @property
    def log_folder(self) -> Path:
        return self._reporter.log_folder

    @property
    def probe_latency(self) -> float | None:
        return self._watcher.latency

    def perform(self, action: actions.LaunchAction) -> None:
        launcher, job = self.context.launcher, self.context.job
        match action:
            case actions.StartLauncher():
                self._tasks.start(self._start_launcher())
            case actions.RunRemoteCommand(command):
                self._run(launcher.remote_process, partial(job.remote_command, command))
            case actions.SetProbing(on):
                if self._probing:
                    self._probing.cancel()
                self._probing = self._tasks.supervise(self._probe) if on else None
            case actions.Loaded() if not self._have_loaded.done():
                self._have_loaded.set_result(None)
                self._notes.has_loaded = True
                self._save_notes()
                self._tasks.start(self._remove_leftovers())
            case actions.SaveStacks():
                self._tasks.start(self._save_stacks())
            case actions.DrainRequests():
                self._tasks.start(self._drain())
            case actions.Release() if not self._releasing:
                self._releasing = True
                self._owner.supervise(self._release)

    def kill(self, rank: int) -> bool:
        """Kill a rank's process, to test the recovery. Return False if the rank is not here."""
        victim = None if self._releasing else self._ranks.process(rank)
        if victim:
            victim.send_signal(signal.SIGKILL)
        return victim is not None

    def use_timeouts(self, timeouts: Timeouts) -> None:
        """Fit the keeper's lease to these, which a reload may change under running ranks."""
        self._lease = keeper_lease.length(timeouts.host, has_supervisor=self._has_supervisor)
        self._keeper.send("renew", seconds=self._lease)

    def extend_lease(self, seconds: float) -> None:
        """Have the keeper wait so long for a successor, before a planned restart."""
        self._save_notes()
        self._keeper.send("extend", seconds=seconds)

    async def _prepare(self) -> None:
        try:
            await in_thread(self.context.prepare_launcher)
            self._keeper.start(self._lease)
            self._tasks.supervise(self._renew_lease)
            await in_thread(self.context.write_files)
            await in_thread(self._stray_files.open)
            self._reporter.use_logs(await self._make_logs())
            orders = await in_thread(partial(rank_orders.of, self.context, self.log_folder))
            self._keeper.open(orders, manifest.encode(manifest.of(self.context, self.log_folder)))
        except TrtdError as error:
            self._emit(events.NotPrepared(self._generation, error.findings))
        except Exception as error:  # noqa: BLE001 - the core waits for an answer
            self._emit(events.NotPrepared(self._generation, (faults.unprepared(error),)))
            self._owner.on_crash(error)
        else:
            await self._watch()

    def _attach(self, kept: RunningKeeper) -> None:
        self._reporter.use_logs(kept.log_folder)
        if kept.notes.has_loaded:
            self._have_loaded.set_result(None)
        if kept.notes.has_loaded or kept.notes.has_served:
            self._watcher.take_over(counts_iterations=kept.notes.counts_iterations)
        self._keeper.attach(kept.connection, kept.process)

    async def _resume(self) -> None:
        self._tasks.supervise(self._renew_lease)
        if self.log_folder == self.context.scratch.folder:
            self._on_logs_lost(OSError())
        await self._watch()

    async def _watch(self) -> None:
        """Emit Prepared, and then all that has happened under the keeper and will happen."""
        self._following = self._owner.supervise(self._follow_keeper)
        self._tasks.start(self._watch_ranks())
        self._emit(events.Prepared(self._generation))
        self._reporter.repeat_told()

    async def _watch_ranks(self) -> None:
        await self._caught_up.wait()
        for work in (self._ranks.scan, self._reporter.cap_logs, self._reporter.follow_logs):
            self._tasks.supervise(work)

    async def _renew_lease(self) -> None:
        while True:
            self._keeper.send("renew", seconds=self._lease)
            self._save_notes()
            await asyncio.sleep(keeper_lease.RENEWAL_INTERVAL)

    def _save_notes(self) -> None:
        self._reporter.update_notes()
        self._keeper.send("notes", notes=manifest.encode(self._notes))

    async def _make_logs(self) -> Path:
        """Return the logs' folder. If the disk fails or is slow, they go to /dev/shm."""
        making = in_thread(lambda: self.context.make_logs(self.context.log_root))
        try:
            folder = await with_timeout(making, _LOG_DEADLINE)
        except (OSError, asyncio.TimeoutError) as error:
            self._on_logs_lost(error if isinstance(error, OSError) else OSError())
            return self.context.scratch.folder
        self._on_logs_lost(None)
        return folder

    async def _flush_log(self, rank: int) -> None:
        await self._launcher.flush(rank)

    async def _start_launcher(self) -> None:
        context = self.context
        await self._caught_up.wait()
        if not self._launcher.has_run(context.launcher.head_process):
            with self._tasks.reporting():
                await context.server.wait_for_ports(
                    context.spec, context.host, lambda why: self._emit(events.Warned((why,)))
                )
        self._emit(events.Warned(()))
        if not self._releasing:
            self._run(context.launcher.head_process, context.job.head_command)
            for host, command in context.job.remote_commands().items():
                self._emit(events.RemoteCommandWanted(self._generation, host, command))

    def _run(self, name: str, command: Callable[[], tuple[str, ...]]) -> None:
        try:
            env, log = self.context.launcher_environment(), logs.path_of(self.log_folder, name)
            self._keeper.send("run", name=name, argv=command(), env=env, log=str(log))
        except Exception as error:  # noqa: BLE001 - the core calls this, and must not fail by it
            self._reporter.report(faults.of_failed_start(name, type(error).__name__))
            self._owner.on_crash(error)

    async def _follow_keeper(self) -> None:
        async for report in self._keeper.reports():
            try:
                self._take(report)
            except Exception as error:  # noqa: BLE001 - the later reports must still be read
                self._owner.on_crash(error)
                if isinstance(report, keeper_reports.Started):  # no one would watch that rank
                    name = logs.rank_log(report.rank)
                    self._reporter.report(faults.of_failed_start(name, type(error).__name__))
        self._launcher.stop_flushing()
        self._caught_up.set()
        code = await self._keeper.exit_code()
        if not (self._releasing or self._has_lost_lease):
            self._reporter.report(faults.of_keeper(self.context.launcher, code))

    def _take(self, report: keeper_reports.Report) -> None:
        match report:
            case keeper_reports.CaughtUp():
                self._caught_up.set()
            case keeper_reports.Held() if self._caught_up.is_set():
                os.close(report.descriptors[0])  # this daemon's own, which it still has
            case keeper_reports.Held():
                self._held.inherited.append(socket.socket(fileno=report.descriptors[0]))
            case keeper_reports.LeaseExpired():
                self._has_lost_lease = True
                self._reporter.report(faults.of_lease(self.context.launcher))
            case _ if isinstance(report, keeper_reports.OfRanks):
                self._ranks.take(report)
            case _ if isinstance(report, keeper_reports.OfLauncher):
                self._launcher.take(report)

    async def _probe(self) -> None:
        async for error in self._watcher.watch():
            if error is None:
                counts = self._watcher.counts_iterations
                self._notes.has_served, self._notes.counts_iterations = True, counts
                self._emit(events.ProgressSeen(self._generation, counts))
            else:
                self._reporter.report_probe_error(error)

    async def _remove_leftovers(self) -> None:
        await asyncio.sleep(_TIDY_DELAY)
        await in_thread(self.context.server.remove_leftovers)

    async def _save_stacks(self) -> None:
        await self._caught_up.wait()
        with self._tasks.reporting():
            for fault in await self._ranks.frozen():  # before a debugger stops them itself
                self._reporter.report(fault)
        with self._tasks.reporting():
            for ranks in self.context.job.rank_groups:
                self._reporter.report_hang(ranks[0])
            self._reporter.expect_deaths()  # the server may kill a process that a debugger holds
            self._save_notes()
            await self._ranks.save_stacks(self.log_folder)
        self._emit(events.StepDone(self._generation, "examine"))

    async def _drain(self) -> None:
        await self._caught_up.wait()
        if (server := self._ranks.server(0)) and not server.has_exited():
            self._reporter.expect_worker_deaths()
            self._save_notes()
            try:
                await self.context.server.drain(
                    self.context.spec, server, self._watcher, self._tasks, self._held
                )
            except Exception as error:  # noqa: BLE001 - the requests must still finish
                self._owner.on_crash(error)
                with self._tasks.reporting():
                    server.send_signal(signal.SIGTERM)
                    await server.exited.wait()  # or until the head's deadline
        self._emit(events.StepDone(self._generation, "drain"))

    async def _release(self) -> None:
        """End every process of the generation, and emit Released.

        It is run again if the keeper fails to end them. No other failure delays it.
        """
        await asyncio.wait([self._preparing])
        await self._tasks.cancel()
        if self._following:  # a keeper that ends would not send the rest of a long history
            with contextlib.suppress(asyncio.TimeoutError):
                await with_timeout(self._caught_up.wait(), _LAST_REPORTS)
        await self._keeper.end()
        if self._following:
            await asyncio.wait([self._following], timeout=_LAST_REPORTS)
            self._following.cancel()
        self._launcher.stop_flushing()
        with self._owner.reporting():
            await self._reporter.finish()
        for close in (self._ranks.close, self._held.close, self._keeper.close):
            with self._owner.reporting():
                close()
        self._emit(events.Released(self._generation))
