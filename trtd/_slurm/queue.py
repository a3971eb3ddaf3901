"""Runs Slurm's commands."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from trtd._causes import Cause
from trtd._findings import TrtdError, refusal
from trtd._words import printable

SECONDS = 30.0
_COLUMNS = (
    *("JobID", "State", "UserID", "UserName", "BatchFlag", "BatchHost", "Reason"),
    *("EligibleTime", "StartTime", "EndTime", "Name", "Command"),
)
_ACTIVE = ("RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
_QUEUED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")


@dataclass(frozen=True)
class QueueEntry:
    """What squeue says of one job."""

    state: str
    user_id: int
    user: str
    batch_node: str | None  # where its script runs
    reason: str  # empty until the scheduler has looked at the job
    eligible_at: float | None = None  # Unix time, like the next two
    started_at: float | None = None
    ends_at: float | None = None  # None without a time limit
    name: str = ""
    command: str = ""  # the script's path, with its arguments in some releases

    @property
    def is_queued(self) -> bool:
        return self.state in _QUEUED

    @property
    def running_batch_node(self) -> str | None:
        return self.batch_node if self.state == "RUNNING" else None

    @property
    def is_over(self) -> bool:
        return self.state not in (*_ACTIVE, *_QUEUED)


def look_up(job: int, seconds: float = SECONDS) -> QueueEntry | None:
    """Return the job's entry, or None if Slurm does not know it, as some minutes after its end."""
    return _entries(f"--jobs={job}", seconds).get(job)  # an array's id brings all of its jobs


def own_jobs() -> dict[int, QueueEntry]:
    """Return the entries of this user's jobs, by their ids."""
    return _entries(f"--user={os.geteuid()}")


def cancel(job: int) -> None:
    _output("scancel", str(job))


def describe(job: int) -> str:
    return _output("scontrol", "show", "job", str(job))


def batch_script(job: int) -> bytes:
    return os.fsencode(_output("scontrol", "write", "batch_script", str(job), "-"))


def submit(*arguments: str, env: Mapping[str, str]) -> int:
    """Run sbatch with these variables, and return the new job's id."""
    done = _run("sbatch", "--parsable", *arguments, env=env)
    number = (
        done.stdout.strip().rpartition("\n")[2].partition(";")[0]
    )  # a site may print more first
    if done.returncode or not number.isdecimal():
        message = f"sbatch has made no job: {_sentence(done.stderr or done.stdout)}"
        raise refusal(Cause.SUCCESSOR_NOT_SUBMITTED, message, "Correct its options.")
    return int(number)


def _entries(selection: str, seconds: float = SECONDS) -> dict[int, QueueEntry]:
    columns = ",".join(f"{name}:|" for name in _COLUMNS)
    done = _run(
        "squeue", "--noheader", "--states=all", selection, f"--Format={columns}", seconds=seconds
    )
    if done.returncode and "Invalid job id" not in done.stderr:
        raise _unavailable("squeue", done.stderr)
    entries = {}
    for line in printable(done.stdout).splitlines():
        words = line.removesuffix("|").split("|", len(_COLUMNS) - 1)
        if len(words) == len(_COLUMNS) and words[0].isdecimal():
            entries[int(words[0])] = _entry(words)
    return entries


def _entry(words: list[str]) -> QueueEntry:
    _, state, user_id, user, is_batch, node, reason, *times, name, command = words
    eligible_at, started_at, ends_at = (float(each) if each.isdecimal() else None for each in times)
    return QueueEntry(
        state=state,
        user_id=int(user_id),
        user=user,
        batch_node=node if is_batch != "0" else None,
        reason="" if reason == "None" else reason,
        eligible_at=eligible_at,
        started_at=started_at,
        ends_at=ends_at,
        name=name,
        command=command,
    )


def _output(*argv: str) -> str:
    done = _run(*argv)
    if done.returncode:
        raise _unavailable(argv[0], done.stderr)
    return done.stdout


def _run(
    *argv: str, env: Mapping[str, str] | None = None, seconds: float = SECONDS
) -> "subprocess.CompletedProcess[str]":
    if env is None:
        # These are a user's own filters, which could hide the job.
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
        env = {**kept, "SLURM_TIME_FORMAT": "%s"}
    try:
        return subprocess.run(
            argv,
            env=env,
            capture_output=True,
            errors="surrogateescape",
            timeout=seconds,
            check=False,
        )
    except OSError as error:
        raise _unavailable(argv[0], error.strerror or "") from error
    except subprocess.TimeoutExpired as error:
        raise _unavailable(argv[0], f"no answer in {seconds:g} s") from error


def _sentence(complaint: str) -> str:
    return printable(" ".join(complaint.split())).rstrip(".") + "."


def _unavailable(program: str, complaint: str) -> TrtdError:
    message = f"Slurm cannot be asked with {program}: {_sentence(complaint)}"
    remedy = "Run this where Slurm's commands work, such as on the login node."
    return refusal(Cause.SLURM_UNAVAILABLE, message, remedy)
