"""What srun starts on each node. It agrees on the job with the others, and runs `trtd run`.

Each daemon logs to a file of its own, and the head's task logs each change to the job's output.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trtd._aio import Tasks, in_thread, with_timeout
from trtd._causes import Cause
from trtd._core import view
from trtd._daemon import log
from trtd._daemon.protocol import Status
from trtd._daemon.records import EXIT_STATUS
from trtd._findings import Finding, TrtdError, errors, refusal
from trtd._host import folders
from trtd._runtime import keeper
from trtd._slurm import folder as job_folder
from trtd._slurm import policy, queue, rendezvous
from trtd._slurm.allocation import Allocation
from trtd._slurm.folder import JobEnding, JobFolder
from trtd._slurm.member_process import LOG_FILE, MemberProcess
from trtd._slurm.predecessor import NotNeededError, Predecessor
from trtd._slurm.renewer import Renewer
from trtd._spec.hostlist import fold
from trtd._words import one_line

T = TypeVar("T")
_POLL_SECONDS = 0.5
_ORPHAN_POLL_SECONDS = 0.1
_FOLDER_SECONDS = 5.0
_CANNOT_SERVE = "The model cannot be served."


async def run(spec_path: Path, allocation: Allocation) -> int:
    return await _Task(spec_path, allocation).run()


class _Task:
    """One node's task. The first ending that it learns of stops it."""

    _idle: policy.IdleTimer  # from the rendezvous on

    def __init__(self, spec_path: Path, allocation: Allocation) -> None:
        self._spec_path, self._allocation, self._node = spec_path, allocation, allocation.node
        self._folder = JobFolder.of(allocation.job, allocation.attempt)
        self._main_tasks = Tasks(self._on_crash)
        self._side_tasks = Tasks(_on_side_crash)
        self._narrator = log.Narrator()
        self._stop = asyncio.Event()
        self._ending: JobEnding | None = None
        self._was_signalled = False
        self._status: Status | None = None
        self._announced: dict[int, view.Endpoints] = {}  # by replica
        self._key: bytes | None = None
        self._has_served = False
        self._daemon_pid: int | None = None
        self._predecessor: Predecessor | None = None
        self._renewer: Renewer | None = None
        self._own_findings: tuple[Finding, ...] = ()  # why this node stays out

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGWINCH, self._on_time_limit)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal, number.name)
        keeper.adopt_orphans()
        self._side_tasks.supervise(self._watch_folder)
        serving = self._main_tasks.start(self._serve())
        await self._stop.wait()
        ending, is_first = await self._conclude()
        if is_first:
            for finding in ending.findings:
                log.finding(finding)
            log.logger.info(f"The job ends, as {ending.state}. {ending.reason}")
        if self._renewer:
            with self._side_tasks.reporting():
                await in_thread(partial(self._renewer.leave, was_signalled=self._was_signalled))
        await asyncio.wait([serving])
        await self._side_tasks.cancel()
        await _in_folder(lambda: self._folder.key.unlink(missing_ok=True))
        if not self._was_signalled:
            await _in_folder(lambda: self._folder.mark(job_folder.DONE, self._node))
            with contextlib.suppress(OSError, TrtdError):
                await in_thread(partial(cancel_if_orphaned, self._folder, self._allocation))
        return EXIT_STATUS[ending.state]

    async def _serve(self) -> None:
        agreeing, stopping = in_thread(self._agree), asyncio.create_task(self._stop.wait())
        either: list[asyncio.Future[Any]] = [agreeing, stopping]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._stop.is_set():
            agreeing.cancel()
            return
        agreement = await agreeing
        self._key = agreement.key
        job, nodes = self._allocation.job, self._allocation.nodes
        if self._node == nodes[0]:
            log.logger.info(
                f"Job {job} runs {agreement.spec.name} on {fold(nodes)}. See it with "
                f"`trtctl status --job {job}`. Its files are in {self._folder.path}."
            )
        self._idle = policy.IdleTimer(self._node, agreement.spec.timeouts.wait)
        self._side_tasks.supervise(self._end_when_idle)
        if agreement.spec.renewal or self._predecessor:
            self._renewer = Renewer(agreement.spec, self._folder, self._node, self._predecessor)
            self._side_tasks.supervise(partial(self._renew, self._renewer))
        member = MemberProcess(agreement.spec, self._allocation, self._on_status, self._side_tasks)
        await self._run_member(member)
        await stopping  # the ports stay reserved

    def _agree(self) -> rendezvous.Agreement:
        try:
            str(self._spec_path).encode()
            self._folder.make()
            self._predecessor = before = Predecessor.of(self._folder, os.environ)
            return rendezvous.agree(self._allocation, self._folder, self._spec_path, before)
        except UnicodeEncodeError as error:
            message, remedy = "The spec's path is not UTF-8.", "Move it to another folder."
            raise refusal(Cause.SPEC_INVALID, message, remedy) from error
        except OSError as error:
            raise TrtdError(_unwritable(self._folder, self._node, error)) from error

    async def _run_member(self, member: MemberProcess) -> None:
        with self._side_tasks.reporting():
            await _in_folder(self._look_in_folder)
        ended, self._status = await member.run(self._stop), None
        record = ended.record
        state, findings = (record.state, record.findings) if record else (None, ())
        if policy.ends_job(state, findings, has_served=self._has_served):
            reason = _CANNOT_SERVE if state == "refused" else "The restart budget is spent."
            self._end(state or "failed", reason, *findings)
        with contextlib.suppress(asyncio.TimeoutError):
            await with_timeout(self._stop.wait(), policy.SIGNAL_GRACE_SECONDS)
            return
        death = _death(self._node, ended.how, member.folder / LOG_FILE)
        log.finding(death)
        self._own_findings = (*findings, death)

    def _on_status(self, status: Status) -> None:
        self._status = status
        self._has_served |= status.state == "serving"
        if pid := next((each.pid for each in status.members if each.host == self._node), None):
            if self._daemon_pid not in (None, pid):
                log.logger.info(f"{self._node} has a new daemon. Its {LOG_FILE} says why.")
            self._daemon_pid = pid
        if status.coordinator != self._node or status.state in EXIT_STATUS:
            return
        if self._stop.is_set():  # that the other nodes go is no news
            status = msgspec.structs.replace(status, findings=())
        self._narrator.tell(status, time.monotonic())
        for each in status.every_replica:
            is_staying = each.state == "serving" and not each.is_retiring
            if is_staying and each.endpoints != self._announced.get(each.replica):
                at = self._announced[each.replica] = each.endpoints
                first = (
                    f"{at.url} for the model {at.model_name!r}" if at.url else f"http://{at.http}"
                )
                whose = f" of replica {each.replica}" if status.wanted_replicas else ""
                log.logger.info(f"Endpoints{whose}: {', '.join([first, *at.besides_http])}")

    async def _watch_folder(self) -> None:
        while not self._stop.is_set():
            if ending := await in_thread(self._look_in_folder):
                self._ending = self._ending or ending
                self._stop.set()
            await asyncio.sleep(_POLL_SECONDS)

    def _look_in_folder(self) -> JobEnding | None:
        """Return the job's ending if there is one, and else restore the key if it is gone.

        Each task removes the key as it ends, since it cannot know whether it is the last.
        """
        folder = self._folder
        with contextlib.suppress(OSError):
            names = folder.names()
            if job_folder.ENDING in names:
                return folder.read(job_folder.ENDING, JobEnding)
            if self._key and folder.key.name not in names and not self._stop.is_set():
                folder.publish(folder.key.name, self._key)
        return None

    async def _end_when_idle(self) -> None:
        elapsed = 0.0
        while True:
            step = partial(advance_idle_timer, self._folder, self._idle, self._status, elapsed)
            self._idle = await in_thread(step)
            if self._idle.has_expired:
                break
            before = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
            elapsed = time.monotonic() - before
        status = self._status
        seen = (*self._own_findings, *(status.findings if status else ()))
        finding = Finding(
            cause=Cause.JOB_WAIT_TIMEOUT,
            message=f"The job could launch nothing for {self._idle.timeout:g} s. "
            + (status.summary if status else f"No trtd runs on {self._node}."),
            remedy="Fix that and submit the job again, with one more node as a spare, or with a "
            "longer `wait_timeout`.",
        )
        self._end("failed", "The job has waited too long.", *errors(seen), finding)

    async def _renew(self, renewer: Renewer) -> None:
        while not self._stop.is_set():
            if ending := await in_thread(partial(renewer.advance, self._status)):
                self._ending = self._ending or ending
                self._stop.set()
            await asyncio.sleep(_POLL_SECONDS)

    def _on_time_limit(self) -> None:
        self._end("stopped", "The time limit was near.", passes_on=True)

    def _on_signal(self, signal_name: str) -> None:
        """Stop this task alone. scancel signals all, but a node that shuts down only its own."""
        if self._ending is None:
            self._was_signalled = True
            self._end("stopped", f"A task got {signal_name}, as all do from scancel.")

    def _on_crash(self, error: BaseException) -> None:
        if isinstance(error, NotNeededError):
            self._end("stopped", str(error))
        elif isinstance(error, TrtdError):
            self._end("refused", _CANNOT_SERVE, *error.findings)
        else:
            self._end("failed", "A task has failed.", log.internal_error(error))

    def _end(
        self, state: view.Ending, reason: str, *findings: Finding, passes_on: bool = False
    ) -> None:
        name = one_line(self._spec_path.stem)
        self._ending = self._ending or job_folder.ending(
            name, state, reason, *findings, passes_on=passes_on
        )
        self._stop.set()

    async def _conclude(self) -> tuple[JobEnding, bool]:
        """Return the ending that counts, and whether this task is the one to log it."""
        own, folder = self._ending, self._folder
        assert own
        if self._was_signalled:
            await _in_folder(lambda: folder.publish(job_folder.SIGNALLED, own, replace=True))
            log.logger.info(f"Stopping on {self._node}. {own.reason}")
            return own, False
        await _in_folder(lambda: folder.mark(job_folder.STOPPING, self._node))
        await _in_folder(lambda: folder.publish(job_folder.ENDING, own))
        first = await _in_folder(lambda: folder.read(job_folder.ENDING, JobEnding))
        is_first = await _in_folder(lambda: folder.publish(job_folder.TOLD, b""))
        return first or own, is_first is not False


def advance_idle_timer(
    folder: JobFolder, timer: policy.IdleTimer, status: view.View | None, elapsed: float
) -> policy.IdleTimer:
    """Advance the timer, reading or writing the folder's heartbeat as it needs. It may block."""
    name, is_idle = job_folder.HEARTBEAT, policy.is_idle(status)
    heard = folder.read(name, policy.JobHeartbeat) if is_idle else None
    timer = policy.advance(timer, status, heard, elapsed)
    if timer.owes_heartbeat:
        with contextlib.suppress(OSError):
            heartbeat = policy.JobHeartbeat(version=1, head=timer.node, at=time.time())
            folder.publish(name, heartbeat, replace=True)
            return policy.after_heartbeat(timer)
    return timer


def cancel_if_orphaned(folder: JobFolder, allocation: Allocation) -> None:
    """Cancel a job that stays orphaned. Raise TrtdError where Slurm's commands are missing."""
    if not policy.may_be_orphaned(folder.progress(), len(allocation.nodes)):
        return
    entry = queue.look_up(allocation.job)
    deadline = time.monotonic() + policy.ORPHAN_GRACE_SECONDS
    while entry and policy.is_orphaned(folder.progress(), entry.running_batch_node):
        if time.monotonic() >= deadline:
            queue.cancel(allocation.job)
            return
        time.sleep(_ORPHAN_POLL_SECONDS)


def _on_side_crash(error: BaseException) -> None:
    """Log the error. The side task is started again, and the member serves on."""
    log.internal_error(error)


async def _in_folder(work: Callable[[], T]) -> T | None:
    """Do work in the job's folder, and return None if that is full, gone or hangs.

    None of those may hold up a stop or a restart.
    """
    with contextlib.suppress(OSError, UnicodeError, asyncio.TimeoutError):
        return await with_timeout(in_thread(work), _FOLDER_SECONDS)
    return None


def _death(node: str, how: str, log_file: Path) -> Finding:
    return Finding(
        cause=Cause.MEMBER_DIED,
        where=node,
        message=f"This node's trtd {how}. The job goes on without this node, if it can.",
        remedy=f"Read its log, {log_file}.",
    )


def _unwritable(folder: JobFolder, node: str, error: OSError) -> Finding:
    return Finding(
        cause=Cause.FOLDER_NOT_WRITABLE,
        where=node,
        message=f"The job's folder {folder.path} cannot be used: {error.strerror}.",
        remedy=f"Set {folders.JOBS_VARIABLE} to a folder that all nodes can write, for both sbatch "
        "and trtctl.",
    )
