"""Keeps a job's place in its chain: submits the successor, follows it, and hands over.

Every task has a Renewer, and that of the head acts, or of the leader of replicas. All that it
knows is in the job's folder, so the next one goes on from there.
"""

import contextlib
import os
import time

from trtd._causes import Cause
from trtd._core.view import View
from trtd._daemon import log, records
from trtd._findings import TrtdError
from trtd._host import folders
from trtd._slurm import chain, queue, renewal_policy, submitter
from trtd._slurm import folder as job_folder
from trtd._slurm.folder import JobEnding, JobFolder
from trtd._slurm.job_client import JobClient
from trtd._slurm.predecessor import NotNeededError, Predecessor
from trtd._slurm.renewal_policy import Progress, Step
from trtd._spec.schema import Spec

_QUEUE_SECONDS = 15.0  # between two questions about one job, so that Slurm has little to answer


class Renewer:
    """One task's part in a chain of jobs. Its methods block."""

    def __init__(
        self, spec: Spec, folder: JobFolder, node: str, predecessor: Predecessor | None
    ) -> None:
        self._spec, self._folder, self._node = spec, folder, node
        self._predecessor = predecessor  # until it has gone
        self._has_taken_over = False
        self._clients: dict[int, JobClient] = {}

    def advance(self, view: View | None) -> JobEnding | None:
        """Do what is due, and return the job's ending if it should end."""
        is_head = view is not None and view.coordinator == self._node
        try:
            with contextlib.suppress(OSError, TrtdError):
                self._watch_predecessor(asks_slurm=is_head)
        except NotNeededError as error:
            return job_folder.ending(self._spec.name, "stopped", str(error))
        if view and is_head and self._spec.renewal:
            with contextlib.suppress(OSError):  # a full disk may pass
                return self._renew(view, self._spec.renewal.queue_time)
        return None

    def leave(self, *, was_signalled: bool) -> None:
        """As the task stops, take a successor out of the queue if the chain ends too."""
        with contextlib.suppress(OSError, TrtdError):
            if was_signalled and self._spec.renewal:  # only Slurm knows whether all tasks were
                entry = queue.look_up(self._folder.job)
                chain.conclude_if_ended(self._folder, entry, self._spec.name)
            chain.cancel_if_ended(self._folder)

    def _watch_predecessor(self, *, asks_slurm: bool) -> None:
        predecessor = self._predecessor
        if predecessor is None or (self._has_taken_over and not asks_slurm):
            return
        if not predecessor.folder.path.is_dir():  # its owner has tidied up
            self._predecessor = None
            return
        self._has_taken_over = predecessor.has_passed_on()
        if not asks_slurm:
            return
        entry = self._client(predecessor.record.job).entry()
        if not self._has_taken_over and not (entry and entry.state == "COMPLETING"):
            chain.conclude_if_ended(predecessor.folder, entry, self._spec.name)
        elif ending := predecessor.folder.read(job_folder.ENDING, JobEnding):
            # Slurm may keep a job that has lost a node for long after its tasks have ended.
            has_stopped = time.time() - ending.at > renewal_policy.stop_seconds(self._spec.timeouts)
            if ending.passes_on and (has_stopped or entry is None or entry.is_over):
                self._predecessor = None

    def _renew(self, view: View, queue_time: float) -> JobEnding | None:
        before = self._folder.read(chain.PROGRESS, Progress) or Progress()
        progress, ending = self._caught_up(before), None
        try:
            progress, ending = self._step(progress, view, queue_time)
        except TrtdError as error:
            progress = renewal_policy.blocked(progress, error.findings)
        if progress != before:
            self._folder.publish(chain.PROGRESS, progress, replace=True)
            _narrate(before, progress)
        return ending

    def _caught_up(self, progress: Progress) -> Progress:
        """Return the progress with the newest submission and any `trtctl retry` accounted for."""
        if chain.RETRY in self._folder.names():
            (self._folder.path / chain.RETRY).unlink(missing_ok=True)
            progress = renewal_policy.retried(progress)
        number, submission = chain.last_submission(self._folder)
        if submission is None or number == progress.submissions:
            return progress
        if submission.job is None:
            return renewal_policy.not_submitted(progress, number, submission.complaint, time.time())
        return renewal_policy.submitted(progress, number, submission.job)

    def _step(
        self, progress: Progress, view: View, queue_time: float
    ) -> tuple[Progress, JobEnding | None]:
        submitter.prepare(self._folder, self._spec, os.environ)
        job = self._job(view, queue_time)
        if job is None:
            return renewal_policy.nothing_due(progress), None
        number = progress.successor
        successor = self._look_at(number) if number else None
        progress, step = renewal_policy.decide(progress, job, successor, time.time())
        if step is Step.SUBMIT and job_folder.ENDING not in self._folder.names():
            submitter.submit(self._folder, self._spec, progress.submissions + 1, os.environ)
            chain.cancel_if_ended(self._folder)  # a stop may have come meanwhile
            return self._caught_up(progress), None
        if step is Step.DISMISS and number and (folder := JobFolder.newest(number)):
            reason = f"Job {job.number} has changed its revision, and submits another successor."
            chain.conclude(folder, job_folder.ending(self._spec.name, "stopped", reason))
        if step is Step.HAND_OVER and number and successor:
            reason = renewal_policy.handover_reason(job, number, successor.view)
            return progress, job_folder.ending(self._spec.name, "stopped", reason, passes_on=True)
        return progress, None

    def _job(self, view: View, queue_time: float) -> renewal_policy.Job | None:
        """Return what is known of this job, or None if it has not served or has no time limit."""
        entry = self._client(self._folder.job).entry()
        if entry is None or entry.state != "RUNNING" or entry.started_at is None:
            return None
        served = self._note_what_serves(view, entry.started_at)
        if served is None or entry.ends_at is None:
            return None
        return renewal_policy.Job(
            number=self._folder.job,
            started_at=entry.started_at,
            ends_at=entry.ends_at,
            queued_for=entry.started_at - (entry.eligible_at or entry.started_at),
            load_seconds=served.load_seconds,
            queue_time=queue_time,
            timeouts=self._spec.timeouts,
            view=view,
            revision=served.revision,
            has_predecessor=self._predecessor is not None,
        )

    def _note_what_serves(self, view: View, started_at: float) -> chain.Served | None:
        known = self._folder.read(chain.SERVED, chain.Served)
        if view.state != "serving":
            return known
        path = folders.member_state(self._spec, self._node) / records.STATE_FILE
        try:
            state = records.read(path, records.State)
        except (OSError, ValueError):
            return known
        load_seconds = known.load_seconds if known else max(time.time() - started_at, 0.0)
        if (served := chain.Served.of(state, load_seconds)) is None:
            return known
        if served != known:
            self._folder.publish(chain.SERVED, served, replace=True)
        return served

    def _look_at(self, number: int) -> renewal_policy.Successor:
        client = self._client(number)
        try:
            view: View = client.look()[1]
        except TrtdError as error:
            if error.findings[0].cause != Cause.JOB_UNKNOWN:
                raise
            view = View(state="stopped", summary=f"Slurm no longer knows job {number}.")
        folder = client.folder
        inherited = folder.read(chain.INHERITED, chain.Served) if folder else None
        return renewal_policy.Successor(
            view=view, inherited=inherited.revision if inherited else None
        )

    def _client(self, number: int) -> JobClient:
        return self._clients.setdefault(number, JobClient(number, queue_seconds=_QUEUE_SECONDS))


def _narrate(before: Progress, progress: Progress) -> None:
    for finding in progress.findings:
        if finding not in before.findings:
            log.finding(finding)
    if progress.successor and progress.successor != before.successor:
        log.logger.info(f"Submitted job {progress.successor}, which takes over once it serves.")
    if progress.is_dismissed and not before.is_dismissed:
        log.logger.info(f"Job {progress.successor} has the earlier revision, and is replaced.")
