"""The files that link a job to its successor. Every function here may block.

Each submission has a number, and the first job whose id is published under it is the successor.
Any other ends as it starts, such as one that Slurm made though sbatch reported a failure.
"""

import re
from pathlib import Path
from typing import Literal

import msgspec

from trtd._core.persistent_state import PersistentState
from trtd._core.targets import LaunchConfig, Target
from trtd._daemon import records
from trtd._findings import Finding
from trtd._host import folders
from trtd._slurm import folder as job_folder
from trtd._slurm import queue, renewal_policy
from trtd._slurm.folder import JobEnding, JobFolder
from trtd._spec.schema import Spec
from trtd._survey.launch_settings import LaunchSettings

VARIABLE = "TRTD_SUCCESSOR"  # the path of the submission that made a job
SERVED = "served.json"
INHERITED = "inherited.json"  # the predecessor's SERVED, as it was when this job started
LOST = ".lost"  # the files of that revision were not found
PROGRESS = "renewal.json"
RETRY = ".retry"  # `trtctl retry` makes it, and the head's task removes it
_SUBMISSION = re.compile(r"successor-(\d+)\.json")


class Served(msgspec.Struct, frozen=True, kw_only=True):
    """What a job serves, for its successor to serve the same."""

    version: Literal[1]
    load_seconds: float  # from the job's start to its first token
    launch_configs: tuple[LaunchConfig, ...]  # that have served, the newest last
    settings: dict[str, LaunchSettings]  # the head's, by their keys
    serial: int  # of the target
    rejected: tuple[str, ...]
    findings: tuple[Finding, ...]  # why the last reload failed

    @classmethod
    def of(cls, state: records.State, load_seconds: float) -> "Served | None":
        """Return what a member has seen serve, or None while its first token is not on disk."""
        memory, kept = state.persistent, state.persistent.rolled_back
        if not memory.served or (kept and kept.inherited):
            return None
        return cls(
            version=1,
            load_seconds=load_seconds,
            launch_configs=memory.served,
            settings=state.launch_settings,
            serial=memory.newest_target[1],
            rejected=kept.rejected if kept else (),
            findings=kept.findings if kept else (),
        )

    @property
    def revision(self) -> str:
        return self.launch_configs[-1].revision

    def first_state(self, spec: Spec, host: str) -> records.State:
        """Return the state with which a successor's member starts."""
        target = Target(
            launch_config=self.launch_configs[-1],
            after=0,
            serial=self.serial + 1,  # so that no later launch config gets the key of an earlier one
            findings=self.findings,
            rejected=self.rejected,
            inherited=True,
        )
        return records.State(
            version=1,
            incarnation=0,
            persistent=PersistentState(served=self.launch_configs, rolled_back=target),
            launch_settings={
                key: msgspec.structs.replace(each, host=spec.hosts[host])
                for key, each in self.settings.items()
            },
        )


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    """One call of sbatch: the job that it made, or why it made none."""

    version: Literal[1]
    job: int | None
    complaint: str = ""


def submission_name(number: int) -> str:
    return f"successor-{number}.json"


def last_submission(folder: JobFolder) -> tuple[int, Submission | None]:
    """Return the newest submission with its number, which is 0 if there is none."""
    found = filter(None, map(_SUBMISSION.fullmatch, folder.names()))
    number = max((int(each[1]) for each in found), default=0)
    return number, folder.read(submission_name(number), Submission)


def successor_of(folder: JobFolder) -> int | None:
    """Return the job of the newest submission, which may have ended."""
    submission = last_submission(folder)[1]
    return submission.job if submission else None


def submitter_of(entry: queue.QueueEntry) -> JobFolder | None:
    """Return the folder of the job that submitted this one, since its script lies there."""
    root = re.escape(str(folders.jobs_root()))
    found = re.match(rf"{root}/\d+/[^/]+(?=/)", entry.command)
    return JobFolder(Path(found[0])) if found else None


def conclude(folder: JobFolder, ending: JobEnding) -> JobEnding:
    """Publish a job's ending unless it has one, and return the one that counts."""
    folder.publish(job_folder.ENDING, ending)
    return folder.read(job_folder.ENDING, JobEnding) or ending


def conclude_if_ended(folder: JobFolder, entry: queue.QueueEntry | None, name: str) -> None:
    """Publish the ending of a job that Slurm has ended, with whether the chain goes on."""
    goes_on = renewal_policy.passes_on(entry.state, entry.reason) if entry else True
    if goes_on is None:
        return
    if not goes_on:
        ending = job_folder.ending(name, "stopped", "It was cancelled, preempted or requeued.")
    elif entry and entry.reason == "TimeLimit":
        ending = job_folder.ending(name, "stopped", "It reached its time limit.", passes_on=True)
    else:
        reason = "Its tasks were killed, or its nodes went down."
        ending = job_folder.ending(name, "failed", reason)
    conclude(folder, ending)


def cancel_if_ended(folder: JobFolder) -> None:
    """Cancel a successor in the queue if the chain has ended. One that runs stops by itself."""
    ending, successor = folder.read(job_folder.ENDING, JobEnding), successor_of(folder)
    if ending is None or ending.passes_on or successor is None:
        return
    entry = queue.look_up(successor)
    if entry and entry.is_queued and submitter_of(entry) == folder:
        queue.cancel(successor)
