"""What a successor takes from the job that submitted it. Every function here may block."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trtd._causes import Cause
from trtd._daemon import records
from trtd._findings import TrtdError, refusal
from trtd._host import folders
from trtd._slurm import chain
from trtd._slurm import folder as job_folder
from trtd._slurm.folder import JobEnding, JobFolder
from trtd._spec import job
from trtd._spec.schema import PORT_SPAN, Spec
from trtd._survey import snapshots


class NotNeededError(Exception):
    """The job is to end without serving. The text says why."""


@dataclass(frozen=True)
class Predecessor:
    """The job that submitted this one."""

    folder: JobFolder
    record: job.Record
    successor: JobFolder  # this job's

    @classmethod
    def of(cls, own: JobFolder, env: Mapping[str, str]) -> "Predecessor | None":
        """Return a job's predecessor, if it has one. It may raise NotNeededError."""
        if env.get("SLURM_RESTART_COUNT"):
            _end_earlier_attempts(own)
        path = Path(env.get(chain.VARIABLE, ""))
        folder = JobFolder(path.parent)
        if not (path.is_absolute() and folder.path.is_dir() and (record := folder.record())):
            return None
        folder.publish(path.name, chain.Submission(version=1, job=own.job))
        found = cls(folder, job.read_record(record), own)
        found.has_passed_on()
        return found

    @property
    def port_shift(self) -> int:
        """The shift of this job's ports, to the block that the predecessor does not have."""
        return PORT_SPAN - self.record.port_shift

    def has_passed_on(self) -> bool:
        """Whether it has left the service to this job. Raise NotNeededError if it never will."""
        number, ending = self.record.job, self.folder.read(job_folder.ENDING, JobEnding)
        if ending and not ending.passes_on:
            raise NotNeededError(f"The chain has ended with job {number}. {ending.reason}")
        last = chain.last_submission(self.folder)[1]
        if last and last.job != self.successor.job:
            raise NotNeededError(f"Job {number} no longer counts on this job as its successor.")
        return ending is not None

    def check_ports(self, spec: Spec) -> None:
        """Refuse a spec whose ports have moved, since no load balancer would find this job."""
        before = (self.record.health_port or 0) - self.record.port_shift
        if spec.ports.shifted(0).health != before:
            raise refusal(
                Cause.SPEC_INVALID,
                f"The `port_base` or `health_port` has changed since job {self.record.job} began.",
                "Put it back. To move the ports, stop the service and submit it anew.",
                self.record.spec,
            )

    def pass_revision_on(self, spec: Spec, host: str) -> bool:
        """Make the predecessor's revision this member's target. Return False if it is gone.

        A job that is requeued after it has served starts afresh, like any other.
        """
        served = self.folder.read(chain.SERVED, chain.Served)
        if served is None or any(chain.SERVED in each.names() for each in self.successor.others()):
            return False
        self.successor.publish(chain.INHERITED, served)
        served = self.successor.read(chain.INHERITED, chain.Served) or served
        newest = served.launch_configs[-1]
        try:
            if not newest.source.hub_name:  # which can be downloaded again
                snapshots.find(spec, newest)
        except TrtdError:
            self.successor.publish(chain.LOST, b"")
            return False
        records.write(
            folders.member_state(spec, host) / records.STATE_FILE, served.first_state(spec, host)
        )
        return True


def _end_earlier_attempts(own: JobFolder) -> None:
    """After a requeue, either this attempt goes on or an earlier one's successor, never both."""
    for earlier in own.others():
        record, successor = earlier.record(), chain.successor_of(earlier)
        if record is None or successor is None:
            continue
        ending = job_folder.ending(record.stem, "stopped", "It was requeued.")
        if chain.conclude(earlier, ending).passes_on:
            raise NotNeededError(f"Before its requeue, it left the service to job {successor}.")
        with contextlib.suppress(TrtdError):
            chain.cancel_if_ended(earlier)
