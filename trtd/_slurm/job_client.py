"""Looks at a job from outside it, as from the login node."""

import contextlib
import os
import time
from pathlib import Path

from trtd._causes import Cause
from trtd._core.view import State
from trtd._daemon import askers
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._daemon.protocol import StartStop, Status
from trtd._findings import Finding, TrtdError, refusal
from trtd._host import folders
from trtd._slurm import folder as job_folder
from trtd._slurm import policy, queue
from trtd._slurm.folder import JobEnding, JobFolder
from trtd._spec import job

_QUEUE_SECONDS = 1.0  # between two questions, so that a waiting command is no load on Slurm
_KEY_SECONDS, _KEY_POLL_SECONDS = 2.0, 0.1
ENDED = ("stopped", "failed", "refused")
_Description = tuple[State, str, tuple[Finding, ...]]  # its sentence completes "Job N ..."


class JobClient:
    """One job, seen through its members, or else through its folder and Slurm's queue."""

    def __init__(self, number: int, *, queue_seconds: float = _QUEUE_SECONDS) -> None:
        self.number, self._queue_seconds = number, queue_seconds
        self._asked_at = float("-inf")
        self._entry: queue.QueueEntry | None = None
        self._error: TrtdError | None = None

    @property
    def folder(self) -> JobFolder | None:
        return JobFolder.newest(self.number)

    def connect(self) -> tuple[ControlClient, Status]:
        client, status = self.look()
        if client:
            return client, status
        if status.state == "unknown":
            raise TrtdError(*status.findings)
        raise NoDaemonError(self._no_member(status))

    def record(self) -> Path:
        """Return the path of the job's record, which works as a spec."""
        folder = self.folder
        if folder and (path := folder.record()):
            return path
        raise NoDaemonError(self._no_member(self.look()[1]))

    def look(self) -> tuple[ControlClient | None, Status]:
        """Return the job's status, with a client if a member has answered."""
        folder, silence = self.folder, None
        record = folder.record() if folder else None
        if folder and record:
            self._await_key(folder)
        if folder and record and (client := _client(folder, record)):
            try:
                return client, client.status()
            except TrtdError as error:
                silence = error.findings[0]
        ending = folder.read(job_folder.ENDING, JobEnding) if folder else None
        state, summary, findings = self._without_members(folder, ending, silence)
        return None, Status(
            state=state,
            summary=f"Job {self.number} {summary}",
            findings=findings,
            deployment=record.stem if record else ending.deployment if ending else "",
            spec=str(record or ""),
            host=None,
        )

    def entry(self, timeout: float = queue.SECONDS) -> queue.QueueEntry | None:
        """Return Slurm's entry for the job, which is asked for at most every `queue_seconds`."""
        if time.monotonic() - self._asked_at >= self._queue_seconds:
            try:
                self._entry, self._error = queue.look_up(self.number, timeout), None
            except TrtdError as error:
                self._error = error
            self._asked_at = time.monotonic()
        if self._error:
            raise TrtdError(*self._error.findings)
        return self._entry

    def ask_to_stop(self, status: Status) -> None:
        """Publish the job's ending, at which every task stops. `status` is that of `look`."""
        folder = self.folder
        if folder is None or (status.host is None and (entry := self.entry()) and entry.is_queued):
            # Nothing shows that the job is trtd's, and a mistyped id must not cost another job.
            remedy = f"End it with `scancel {self.number}`."
            raise refusal(Cause.NOT_LAUNCHED, status.summary, remedy)
        if job_folder.ENDING not in folder.names():
            reason = askers.sentence(askers.own(StartStop()), "it, with trtctl stop")
            ending = job_folder.ending(status.deployment, "stopped", reason)
            folder.publish(job_folder.ENDING, ending)

    def cancel_if_orphaned(self) -> None:
        """Do for an orphaned job what its last task cannot in a container without `scancel`."""
        folder, entry = self.folder, self.entry()
        if folder and entry and policy.is_orphaned(folder.progress(), entry.running_batch_node):
            queue.cancel(self.number)

    def _await_key(self, folder: JobFolder) -> None:
        """A task that leaves a running job takes the key with it, until another puts it back."""
        deadline = time.monotonic() + _KEY_SECONDS
        while time.monotonic() < deadline and _has_lost_key(folder) and self._is_running():
            time.sleep(_KEY_POLL_SECONDS)

    def _is_running(self) -> bool:
        with contextlib.suppress(TrtdError):
            return (entry := self.entry()) is not None and entry.state == "RUNNING"
        return False

    def _without_members(
        self, folder: JobFolder | None, ending: JobEnding | None, silence: Finding | None
    ) -> _Description:
        try:
            entry = self.entry()
        except TrtdError:
            if ending is None:
                raise
            entry = None
        if entry and entry.user_id != os.geteuid() and not (folder and entry.is_over):
            message = f"Job {self.number} is {entry.user}'s, and only its owner has its key."
            raise refusal(Cause.PERMISSION_DENIED, message, f"Run this as {entry.user}.")
        if entry and entry.is_queued:
            reason = f": {entry.reason}" if entry.reason else ""
            return "waiting", f"waits in Slurm's queue{reason}.", ()
        if folder is None:
            return self._without_folder(entry)
        if entry is None or entry.is_over:
            return _ended(folder, ending, entry)
        if ending or entry.state == "COMPLETING":
            return "stopping", f"is ending. {ending.reason if ending else ''}".strip(), ()
        if silence:
            return "unknown", f"is {entry.state.lower()}, and no member answers.", (silence,)
        return "waiting", "is starting.", ()

    def _without_folder(self, entry: queue.QueueEntry | None) -> _Description:
        nothing = f"nothing of job {self.number} in {folders.jobs_root()}"
        finding = Finding(
            cause=Cause.JOB_UNKNOWN,
            severity="error" if entry is None or entry.is_over else "note",
            message=f"trtd has {nothing}" + ("." if entry else ", and Slurm does not know it."),
            remedy=f"Check the id, and read the job's output. If {folders.JOBS_VARIABLE} was set "
            "for sbatch, set it here too.",
        )
        if entry is None:
            raise TrtdError(finding)
        if entry.is_over:
            state: State = "stopped" if entry.state in ("CANCELLED", "COMPLETED") else "failed"
            return state, f"has ended as {entry.state}, and never started trtd.", (finding,)
        return "waiting", "runs, and has not started trtd yet.", (finding,)

    def _no_member(self, status: Status) -> Finding:
        remedy = f"See `trtctl status --job {self.number}`."
        return Finding(cause=Cause.NO_DAEMON, message=status.summary, remedy=remedy)


def _has_lost_key(folder: JobFolder) -> bool:
    names = set(folder.names())
    return job_folder.SIGNALLED in names and names.isdisjoint((folder.key.name, job_folder.ENDING))


def _client(folder: JobFolder, path: Path) -> ControlClient | None:
    """Return a client for the members, or None once the first task to end has removed the key."""
    from trtd._daemon.mesh_client import MeshClient
    from trtd._mesh import keys

    record, heartbeat = (
        job.read_record(path),
        folder.read(job_folder.HEARTBEAT, policy.JobHeartbeat),
    )
    try:
        key = keys.read(folder.key)
    except TrtdError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
    hosts = sorted(record.hosts, key=lambda host: not (heartbeat and host == heartbeat.head))
    return MeshClient(path, key, record.mesh_port, tuple(hosts))


def _ended(
    folder: JobFolder, ending: JobEnding | None, entry: queue.QueueEntry | None
) -> _Description:
    with contextlib.suppress(OSError):
        folder.key.unlink()  # tasks that were killed could not
    ending = ending or folder.read(job_folder.SIGNALLED, JobEnding)
    slurm = f" as {entry.state}" if entry else ""
    if ending is None:
        state: State = "stopped" if entry and entry.state == "CANCELLED" else "failed"
        return state, f"has ended{slurm}. Its tasks were killed, or its nodes went down.", ()
    when = time.strftime("%F %T", time.localtime(ending.at))
    return ending.state, f"ended{slurm} at {when}. {ending.reason}", ending.findings
