"""Runs one generation on this host: it performs the member's actions, and emits what happens."""

import asyncio
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trtd._aio import Tasks, in_thread
from trtd._core import actions, events
from trtd._findings import TrtdError
from trtd._runtime import faults, logs
from trtd._runtime.fault_reporter import FaultReporter
from trtd._runtime.keeper_client import KeeperClient
from trtd._runtime.launch_context import LaunchContext
from trtd._runtime.launch_socket import LaunchSocket
from trtd._runtime.rank_monitor import RankMonitor
from trtd._runtime.stray_files import StrayFiles
from trtd._servers.interface import Watcher

_LOG_DEADLINE = 2.0
_LAST_REPORTS = 2.0  # seconds to read the last reports of a keeper that has ended


class Launch:
    """One generation's processes on this host, from their preparation to their release.

    Whatever fails in it, the core gets the event that it waits for.
    """

    def __init__(
        self,
        context: LaunchContext,
        owner: Tasks,
        emit: Callable[[events.Event], None],
        on_logs_lost: Callable[[OSError | None], None],
    ) -> None:
        self.context = context
        self._generation = context.generation
        self._emit = emit
        self._on_logs_lost = on_logs_lost
        self._owner = owner  # for tasks that must run to their end
        self._tasks = Tasks(owner.on_crash)  # for tasks that a release cancels
        self._keeper = KeeperClient(context)
        self._have_loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reporter = FaultReporter(context, owner, emit, self._have_loaded, self._flush_log)
        self._stray_files = StrayFiles(context.scratch, context.server.stray_files)
        self._ranks = RankMonitor(
            context, self._stray_files, self._tasks, emit, self._reporter.report, self._have_loaded
        )
        self._launch_socket = LaunchSocket(
            context, self._ranks, self._tasks, emit, self._reporter.report
        )
        self._watcher: Watcher = context.server.watcher(
            context.spec,
            context.launch_inputs.model,
            context.layout.head,
            context.host,
            context.environment,
        )
        self._probing: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._releasing = False
        self._preparing = owner.start(self._prepare())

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
            case actions.SaveStacks():
                self._tasks.start(self._save_stacks())
            case actions.DrainRequests():
                self._tasks.start(self._drain())
            case actions.Release():
                self._releasing = True
                self._owner.supervise(self._release)

    def kill(self, rank: int) -> bool:
        """Kill a rank's process, to test the recovery. Return False if the rank is not here."""
        victim = None if self._releasing else self._ranks.process(rank)
        if victim:
            victim.send_signal(signal.SIGKILL)
        return victim is not None

    async def _prepare(self) -> None:
        try:
            await in_thread(self.context.prepare_launcher)
            await self._keeper.start()
            await in_thread(self.context.write_files)
            await in_thread(self._stray_files.open)
            self._reporter.use_logs(await self._make_logs())
            await self._launch_socket.open(self.log_folder)
        except TrtdError as error:
            self._emit(events.NotPrepared(self._generation, error.findings))
        except Exception as error:  # noqa: BLE001 - the core waits for an answer
            self._emit(events.NotPrepared(self._generation, (faults.unprepared(error),)))
            self._owner.on_crash(error)
        else:
            self._following = self._owner.supervise(self._follow_keeper)
            self._tasks.supervise(self._reporter.cap_logs)
            self._tasks.supervise(self._reporter.follow_logs)
            self._emit(events.Prepared(self._generation))

    async def _make_logs(self) -> Path:
        """Return the logs' folder. If the disk fails or is slow, they go to /dev/shm."""
        making = in_thread(lambda: self.context.make_logs(self.context.log_root))
        try:
            folder = await asyncio.wait_for(making, _LOG_DEADLINE)
        except (OSError, asyncio.TimeoutError) as error:
            self._on_logs_lost(error if isinstance(error, OSError) else OSError())
            return self.context.scratch.folder
        self._on_logs_lost(None)
        return folder

    async def _flush_log(self, rank: int) -> None:
        await self._launch_socket.flush(rank)

    async def _start_launcher(self) -> None:
        context = self.context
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
            log = logs.path_of(self.log_folder, name)
            self._keeper.run(name, command(), self.context.launcher_environment(), log)
        except Exception as error:  # noqa: BLE001 - the core calls this, and must not fail by it
            self._reporter.report(faults.of_failed_start(name, type(error).__name__))
            self._owner.on_crash(error)

    async def _follow_keeper(self) -> None:
        launcher = self.context.launcher
        async for report in self._keeper.reports():
            name = report["name"]
            if "error" in report:
                self._reporter.report(faults.of_failed_start(name, report["error"]))
            else:
                is_early = name == launcher.remote_process and self._launch_socket.awaits_ranks
                fault = faults.of_launcher(launcher, name, report["status"], before_ranks=is_early)
                self._reporter.report(fault)
        if not self._releasing:
            self._reporter.report(faults.of_keeper(launcher, await self._keeper.exit_code()))

    async def _probe(self) -> None:
        async for error in self._watcher.watch():
            if error is None:
                self._emit(events.ProgressSeen(self._generation, self._watcher.counts_iterations))
            else:
                self._reporter.report_probe_error(error)

    async def _save_stacks(self) -> None:
        with self._tasks.reporting():
            for fault in await self._ranks.frozen():  # before a debugger stops them itself
                self._reporter.report(fault)
        with self._tasks.reporting():
            for ranks in self.context.job.rank_groups:
                self._reporter.report_hang(ranks[0])
            self._reporter.expect_deaths()  # the server may kill a process that a debugger holds
            await self._ranks.save_stacks(self.log_folder)
        self._emit(events.StepDone(self._generation, "examine"))

    async def _drain(self) -> None:
        if server := self._ranks.server(0):
            self._reporter.expect_worker_deaths()
            try:
                await self.context.server.drain(
                    self.context.spec, server, self._watcher, self._tasks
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
        self._launch_socket.stop_answering()
        await self._tasks.cancel()
        with self._owner.reporting():
            self._ranks.report_deaths()
        with self._owner.reporting():
            self._ranks.close()
        await self._keeper.end()
        if self._following:
            await asyncio.wait([self._following], timeout=_LAST_REPORTS)
            self._following.cancel()
        with self._owner.reporting():
            await self._reporter.finish()
        with self._owner.reporting():
            self._launch_socket.close()
        self._emit(events.Released(self._generation))
