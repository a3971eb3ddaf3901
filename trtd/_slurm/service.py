"""A service, which may be a chain of jobs, as seen from the login node."""

import contextlib
import re
import time

import msgspec

from trtd._causes import Cause
from trtd._daemon.client import ControlClient
from trtd._daemon.protocol import JobView, Status
from trtd._findings import Finding, TrtdError, refusal
from trtd._host import folders
from trtd._slurm import chain, queue
from trtd._slurm import folder as job_folder
from trtd._slurm.folder import JobEnding, JobFolder
from trtd._slurm.job_client import ENDED, JobClient
from trtd._slurm.renewal_policy import Progress
from trtd._spec import job
from trtd._words import quoted

_SEARCH_SECONDS = 1.0
_TIME_LEFT_SECONDS = 3.0  # for which a status waits for Slurm
_LIVE_LINKS = 3  # a job, the predecessor that it takes over from, and a successor that has failed


class NamedJob(JobClient):
    """The job that serves the deployment of that name. It follows each handover."""

    def __init__(self, name: str) -> None:
        super().__init__(find(name))
        self._name, self._searched_in, self._searched_at = name, "", 0.0

    def look(self) -> tuple[ControlClient | None, Status]:
        client, status = super().look()
        is_news = status.state != self._searched_in
        is_due = is_news or time.monotonic() - self._searched_at >= _SEARCH_SECONDS
        if status.state in ("stopping", "unknown", *ENDED) and is_due:
            number = find(self._name)
            self._searched_in, self._searched_at = status.state, time.monotonic()
            if number != self.number:
                super().__init__(number)
                return super().look()
        return client, status


class Chain:
    """A job with the one that it takes over from, and all that have followed it."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._clients: dict[int, JobClient] = {}

    def client(self, number: int) -> JobClient:
        return self._clients.setdefault(number, JobClient(number))

    def live(self) -> list[tuple[JobClient, Status]]:
        """Return the jobs that have not ended, the oldest first, each with its status."""
        jobs = [self.client(self._number)]
        before = _submitter(jobs[0])
        if before and chain.successor_of(before) == self._number:
            jobs.insert(0, self.client(before.job))
        while (folder := jobs[-1].folder) and (number := chain.successor_of(folder)):
            if (
                _submitter(self.client(number)) != folder
            ):  # Slurm has forgotten it, or reused the id
                break
            jobs.append(self.client(number))
        seen = ((each, each.look()[1]) for each in jobs[-_LIVE_LINKS:])
        return [(each, status) for each, status in seen if status.state not in ENDED]


def find(name: str) -> int:
    """Return the job that serves under that name, else one that will, else the last that did."""
    entries = {number: each for number, each in queue.own_jobs().items() if not each.is_over}
    started = {
        number: folder
        for number in entries
        if (folder := JobFolder.newest(number)) and name + job.SUFFIX in folder.names()
    }
    going = {
        number: _predecessor(folder)
        for number, folder in started.items()
        if job_folder.ENDING not in folder.names() and entries[number].state != "COMPLETING"
    }
    first = sorted(number for number, before in going.items() if before not in going)
    if len(first) > 1:
        message = f"Several jobs serve {quoted(name)}: {', '.join(map(str, first))}."
        raise refusal(Cause.JOB_AMBIGUOUS, message, "Give --job one of those ids.")
    coming = [n for n, each in entries.items() if n not in going and _is_coming(n, each, name)]
    if live := first or sorted(coming) or sorted(started):
        return live[0]
    if folder := _last_that_ended(name):
        return folder.job
    raise refusal(
        Cause.JOB_UNKNOWN,
        f"No job of yours serves {quoted(name)}, and {folders.jobs_root()} has none that did.",
        "Give the spec's name without .toml, or the job's id. To find a job by name while it is "
        "in the queue, give sbatch that --job-name.",
    )


def status_of(client: JobClient) -> Status:
    """Return a job's status, with its time left, its health port and its place in a chain."""
    status, folder, entry = client.look()[1], client.folder, None
    with contextlib.suppress(TrtdError):  # the members have answered, so Slurm need not
        entry = client.entry(_TIME_LEFT_SECONDS)
    path = folder.record() if folder else None
    record = job.read_record(path) if path else None
    progress = (folder and folder.read(chain.PROGRESS, Progress)) or Progress()
    ends_at = entry.ends_at if entry and entry.state == "RUNNING" else None
    is_live = status.state not in ("stopping", *ENDED)
    before = _submitter(client)
    view = JobView(
        id=client.number,
        ends_at=ends_at,
        minutes_left=None if ends_at is None else max(int((ends_at - time.time()) // 60), 0),
        health_port=record.health_port if record and status.host else None,
        predecessor=before.job if before else None,
        successor=progress.successor,
        successor_summary=progress.summary if is_live else None,
        successor_due_at=progress.due_at if is_live else None,
    )
    of_chain = progress.findings if is_live or progress.has_given_up else ()
    findings = (*status.findings, *of_chain, *_other_revision(folder, status))
    return msgspec.structs.replace(status, job=view, findings=findings)


def ask_to_stop(client: JobClient, status: Status) -> None:
    """Have one job of a chain stop. A successor that has yet to start is cancelled."""
    entry = client.entry() if status.host is None else None
    if entry and chain.submitter_of(entry) and (entry.is_queued or client.folder is None):
        queue.cancel(client.number)
    else:
        client.ask_to_stop(status)


def retry_successor(client: JobClient) -> bool:
    """Have a job that waits after a setback, or has given up, submit a successor again."""
    folder = client.folder
    progress = folder.read(chain.PROGRESS, Progress) if folder else None
    if folder is None or progress is None or progress.successor or not progress.setbacks:
        return False
    folder.publish(chain.RETRY, b"")
    return True


def _submitter(client: JobClient) -> JobFolder | None:
    """Return the folder of the job that submitted this one, if that folder is still there."""
    found, path = None, client.folder and client.folder.record()
    if path:
        found = JobFolder.at(job.read_record(path).predecessor)
    else:
        with contextlib.suppress(TrtdError):
            entry = client.entry()
            found = chain.submitter_of(entry) if entry else None
    return found if found and found.path.is_dir() else None


def _predecessor(folder: JobFolder) -> int | None:
    path = folder.record()
    before = JobFolder.at(job.read_record(path).predecessor) if path else None
    return before.job if before else None


def _is_coming(number: int, entry: queue.QueueEntry, name: str) -> bool:
    """Whether a job that has not agreed on its record yet seems to be for that deployment."""
    folder = None if entry.is_queued else JobFolder.newest(number)
    if entry.state == "COMPLETING" or (folder and folder.record()):
        return False
    is_in_command = re.search(rf"[/ ]{re.escape(name)}\.(sbatch|toml)( |$)", entry.command)
    return entry.name == name or bool(is_in_command)


def _last_that_ended(name: str) -> JobFolder | None:
    """A job that was refused at its start has no record, but its ending has the name."""
    for folder in JobFolder.newest_first():
        ending = folder.read(job_folder.ENDING, JobEnding)
        if name + job.SUFFIX in folder.names() or (ending and ending.deployment == name):
            return folder
    return None


def _other_revision(folder: JobFolder | None, status: Status) -> tuple[Finding, ...]:
    if folder is None or chain.LOST not in folder.names():
        return ()
    inherited = folder.read(chain.INHERITED, chain.Served)
    if not inherited or status.last_reload or status.revision in (None, inherited.revision):
        return ()
    finding = Finding(
        cause=Cause.SUCCESSOR_REVISION,
        severity="warning",
        message=f"The job before this one served revision {inherited.revision}, whose files have "
        f"changed or gone. This job has {status.revision}, which the spec led to at its start.",
        remedy="If that is the revision that should serve, `trtctl reload` ends this warning.",
    )
    return (finding,)
