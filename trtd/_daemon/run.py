"""A daemon's life: it sets itself up, runs its shell, and ends with the right status."""

import asyncio
import contextlib
import resource
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from trtd._aio import Tasks, in_thread, with_timeout
from trtd._causes import Cause
from trtd._core import events, summaries
from trtd._core.messages import Outcome
from trtd._core.view import View
from trtd._daemon import (
    checkpointer,
    installation_watch,
    last_lines_sender,
    log,
    records,
    scrape_targets,
    successor,
)
from trtd._daemon.control import ControlServer
from trtd._daemon.copies import Copies
from trtd._daemon.handlers import RequestHandlers
from trtd._daemon.http import HealthServer
from trtd._daemon.log_file import LogFile
from trtd._daemon.metrics import Metrics
from trtd._daemon.read_ahead import ReadAheadManager
from trtd._daemon.shell import Shell
from trtd._daemon.status_reporter import StatusReporter
from trtd._daemon.stop import Stopper
from trtd._daemon.store import Store
from trtd._daemon.supervisor import Supervisor
from trtd._findings import ConditionError, Finding, TrtdError
from trtd._host import folders, heap, locks, network
from trtd._mesh import keys
from trtd._planning.names import SHARED_MEMORY, member_prefix
from trtd._runtime import handover, keeper
from trtd._spec.addresses import own_address
from trtd._spec.reader import read_spec
from trtd._spec.schema import Spec
from trtd._supervisor.processes import STOP_SIGNALS
from trtd._supervisor.protocol import LOCK
from trtd._words import local_time, one_line, printable, sentences

_RESUME_SECONDS = 10.0  # for which a stop waits until a successor has taken over the ranks
_DISK_SECONDS = 1.0  # for which a successor waits for the state folder, while the lease runs
_RETRY_INTERVAL = 2.0
_OWN_FAULT_SHOWN = 600.0  # seconds for which status shows that a side task has failed


@dataclass(frozen=True)
class _Setup:
    spec: Spec
    host: str
    key: keys.ClusterKey | None  # one host has no mesh
    is_inherited: bool = False  # from a checkpoint


async def run(spec_path: Path, chosen_host: str | None, supervisor: Supervisor) -> int:
    """Run one daemon until it ends, and return its exit status."""
    return await _Daemon(spec_path, chosen_host, supervisor).run()


class _Daemon:
    def __init__(self, spec_path: Path, chosen_host: str | None, supervisor: Supervisor) -> None:
        self._spec_path = spec_path
        self._chosen_host = chosen_host
        self._supervisor = supervisor
        self._health: HealthServer | None = None
        self._reporter = StatusReporter(supervisor)
        self._is_leaving = False  # to make way for the installed code
        self._log_file = LogFile()
        self._core = Tasks(self._on_core_failure)  # a failure here ends the daemon
        self._tasks = Tasks(self._on_side_failure)
        self._own_faults: set[str] = set()  # those that are logged and shown, by `log.origin`
        self._shell: Shell | None = None
        self._stopper: Stopper
        self._ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        log.copy_to.set(self._log_file.add)
        if end := self._supervisor.last_end:  # the supervisor's own lines are not in that file
            self._log_file.add(f"{local_time(end.at)} The daemon {one_line(end.how)}.")
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._on_signal)
        for number in (signal.SIGINT, signal.SIGHUP):
            if number is signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the supervisor blocked them
        _raise_limits()
        heap.keep_one_heap()
        keeper.adopt_orphans()
        self._supervisor.listen(self._on_request, lambda: self._tasks.start(self._leave()))
        self._tasks.supervise(self._reporter.keep_pinging)
        self._core.start(self._live())
        outcome = await self._ended
        await self._core.cancel()
        await self._tasks.cancel()
        await self._log_file.flush()
        if self._is_leaving:
            self._supervisor.ending("", "", final=False, for_upgrade=True)
            return 0
        return await self._conclude(outcome)

    async def _conclude(self, outcome: Outcome) -> int:
        """Tell the log, the supervisor and the disk how this daemon ends, and return its status."""
        causes = {finding.cause for finding in outcome.findings}
        is_on_trial = self._supervisor.is_on_trial and outcome.state != "stopped"
        is_final = Cause.INTERNAL_ERROR not in causes and not is_on_trial
        for finding in outcome.findings:
            log.finding(finding)
        if is_final:
            log.logger.info(f"{outcome.state.capitalize()}.", state=outcome.state)
        reason = sentences(*outcome.findings)
        self._supervisor.ending(
            summaries.of_outcome(outcome), reason, final=is_final, for_upgrade=False
        )
        if Cause.ALREADY_RUNNING not in causes and not is_on_trial:
            with contextlib.suppress(OSError, UnicodeError, asyncio.TimeoutError):
                await with_timeout(in_thread(lambda: self._record(outcome)), _RETRY_INTERVAL)
        await self._log_file.flush()
        return records.EXIT_STATUS[outcome.state]

    async def _live(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                shell = await self._start(await self._set_up(), stack)
                outcome = await shell.outcome
                await shell.store.flush()
                await self._stopper.finish()
        except TrtdError as error:
            outcome = Outcome("refused", error.findings)
        self._end(outcome)

    async def _set_up(self) -> _Setup:
        """Return the spec and the key that were in use, or else what their files say."""
        if inheritance := await checkpointer.take_over(self._supervisor):
            in_use = inheritance.shell.settings
            return _Setup(in_use.spec, inheritance.shell.host, in_use.key, is_inherited=True)
        while True:
            try:
                setup = await in_thread(self._read)
            except ConditionError as error:
                view = View(state="waiting", summary=f"Waiting. {error}", findings=error.findings)
                self._reporter.tell(view)
                await asyncio.sleep(_RETRY_INTERVAL)
            else:
                if self._supervisor.is_successor:
                    await handover.end(setup.spec, setup.host)
                return setup

    def _read(self) -> _Setup:
        if (text := printable(str(self._spec_path))) != str(self._spec_path):
            message, remedy = "The spec's path is not UTF-8.", "Move it to another folder."
            raise TrtdError(
                Finding(cause=Cause.SPEC_INVALID, where=text, message=message, remedy=remedy)
            )
        spec = read_spec(self._spec_path)
        host = network.own_host(spec, self._chosen_host)
        return _Setup(spec, host, keys.read(spec.key_file) if spec.has_mesh else None)

    async def _start(self, setup: _Setup, stack: contextlib.AsyncExitStack) -> Shell:
        spec, host, tasks = setup.spec, setup.host, self._tasks
        structlog.contextvars.bind_contextvars(deployment=spec.name, host=host)
        make_path = partial(folders.make_socket_path, spec.path, host)
        if not self._supervisor.is_successor:
            await self._claim(spec, host, make_path)
        store = await self._open_store(setup)
        tasks.supervise(lambda: self._log_file.keep(store.folder))

        shell = Shell(spec, host, store, tasks, self._supervisor)
        self._stopper = Stopper(shell, tasks, self._on_signal)
        trimmer = heap.Trimmer()
        handlers = RequestHandlers(shell, tasks, self._stopper, trimmer)
        metrics = Metrics(shell)
        copies = Copies(shell, tasks)
        shell.mesh_manager.answer = handlers.answer_member
        stack.push_async_callback(shell.mesh_manager.close)
        await shell.mesh_manager.use(spec, setup.key)
        await successor.resume(shell, tasks)
        await copies.resumed()  # before the first ping with verdicts, which confirms an upgrade
        control = ControlServer(make_path, self._supervisor, tasks, handlers.answer_user)
        await stack.enter_async_context(control)
        health = self._health = HealthServer(
            self._supervisor, tasks, metrics.text, lambda: scrape_targets.of(shell)
        )
        tasks.supervise(
            lambda: health.serve(own_address(spec, host), spec.ports.health, shell.warn)
        )
        tasks.supervise(lambda: last_lines_sender.run(shell, self._log_file))
        if program := self._supervisor.program:
            tasks.supervise(lambda: installation_watch.watch(Path(program), shell.warn))
        shell.observers += [
            metrics.observe,
            ReadAheadManager(shell, tasks).observe,
            partial(_trim_heap, shell, trimmer),
        ]
        self._reporter.follow(shell)
        self._shell = shell
        shell.start()
        with tasks.reporting():
            self._reporter.ping()  # the first with verdicts, which says that all is well
        if self._reporter.is_stopping:
            shell.emit(events.StopAsked())
        return shell

    async def _open_store(self, setup: _Setup) -> Store:
        """Return the member's store. With a checkpoint, it does not wait for a hung disk."""
        folder = folders.member_state(setup.spec, setup.host)
        is_on_trial = self._supervisor.is_on_trial

        def load() -> Store:
            store = Store(folder)
            store.load(must_be_readable=is_on_trial)
            with contextlib.suppress(OSError):
                self._record(Outcome("stopped"))
                folders.link_spec(setup.spec.path)
            return store

        seconds = _DISK_SECONDS if setup.is_inherited and not is_on_trial else None
        try:
            return await with_timeout(in_thread(load), seconds)
        except asyncio.TimeoutError:
            return Store(folder)

    async def _claim(self, spec: Spec, host: str, make_path: Callable[[], Path]) -> None:
        """Take the member's lock and make its run folder, both for the supervisor's whole life."""
        prefix = member_prefix(spec.path, host)
        if self._supervisor.held(LOCK) is None:
            if (lock := locks.acquire(prefix)) is None:
                raise TrtdError(_already_running(spec, host))
            with lock:
                self._supervisor.hold(LOCK, lock.fileno())
        await in_thread(lambda: keeper.remove_files(str(SHARED_MEMORY / prefix)))
        control_socket = await in_thread(make_path)
        run_folder = folders.make_run_folder(spec.path, host)  # no stop may come between these two
        self._supervisor.own(run_folder, [control_socket], deployment=spec.name, host=host)

    def _on_request(self, line: str, connection: socket.socket) -> None:
        assert self._health  # none is passed on before the first verdicts
        self._health.answer(line, connection)

    def _on_signal(self) -> None:
        if (
            self._reporter.is_stopping
        ):  # Ctrl-C and scancel reach both this daemon and its supervisor
            return
        self._reporter.is_stopping = True
        with self._tasks.reporting():
            self._reporter.ping()
        if self._shell:
            self._shell.emit(events.StopAsked())
        else:
            delay = _RESUME_SECONDS if self._supervisor.is_successor else 0
            asyncio.get_running_loop().call_later(delay, self._stop_unless_started)

    def _stop_unless_started(self) -> None:
        if self._shell is None:
            self._end(Outcome("stopped"))

    async def _leave(self) -> None:
        """Make way for the installed code, and leave the ranks to it."""
        assert self._shell
        await self._shell.store.flush()
        await asyncio.gather(*(each.announce_restart() for each in self._shell.with_copies))
        if not self._shell.outcome.done():
            self._is_leaving = True
            self._end(Outcome("stopped"))

    def _on_core_failure(self, error: BaseException) -> None:
        self._end(Outcome("failed", (log.internal_error(error),)))

    def _on_side_failure(self, error: BaseException) -> None:
        """Log and show a side task's failure. A successor would most likely fail likewise."""
        if (origin := log.origin(error)) in self._own_faults:
            return
        self._own_faults.add(origin)
        loop = asyncio.get_running_loop()
        loop.call_soon(self._show_own_fault, origin, log.internal_error(error).as_warning())
        loop.call_later(_OWN_FAULT_SHOWN, self._show_own_fault, origin, None)

    def _show_own_fault(self, origin: str, finding: Finding | None) -> None:
        if finding is None:
            self._own_faults.remove(origin)
        if self._shell:
            self._shell.warn(origin, finding)

    def _end(self, outcome: Outcome) -> None:
        if not self._ended.done():
            self._ended.set_result(outcome)

    def _record(self, outcome: Outcome) -> None:
        """Store why the daemon ended, so that `trtctl status` can say why none runs."""
        path = folders.exit_folder(self._spec_path, self._chosen_host) / records.EXIT_FILE
        if outcome == Outcome("stopped"):
            path.unlink(missing_ok=True)
            return
        record = records.ExitRecord(
            version=1,
            deployment=printable(self._spec_path.stem),
            spec=printable(str(self._spec_path)),
            at=time.time(),
            state=outcome.state,
            findings=outcome.findings,
        )
        records.write(path, record, 0o644)


def _trim_heap(shell: Shell, trimmer: heap.Trimmer) -> None:
    """Give back the memory that a launch has used, once all serves again."""
    view = shell.view()
    placed = [each for each in view.replicas if each.head]
    if view.state == "serving" and all(each.state == "serving" for each in placed):
        trimmer.trim_once_for([view.generation, *(each.generation for each in placed)])


def _raise_limits() -> None:
    """Raise two limits: a head has descriptors for each host, and ranks lock memory for RDMA."""
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (hard, hard))


def _already_running(spec: Spec, host: str) -> Finding:
    return Finding(
        cause=Cause.ALREADY_RUNNING,
        where=host,
        message=f"A trtd of '{spec.name}' runs here already.",
        remedy="See it with `trtctl status`, and stop it first.",
    )
