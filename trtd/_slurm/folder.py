"""The folder that a job's nodes and the login node share. Every function here may block.

Where all nodes must agree, the first to publish a file wins.
"""

import contextlib
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from trtd._core import view
from trtd._daemon import records
from trtd._findings import Finding
from trtd._host import folders
from trtd._slurm.policy import TaskProgress
from trtd._spec import job

T = TypeVar("T")
ENDING = "end.json"  # once it is there, every task stops
SIGNALLED = "signalled.json"  # a task was told to stop, as all are by scancel
HEARTBEAT = "pulse.json"
TOLD = ".told"  # the task that makes it writes the ending into the job's output
_MARKS = ".marks"
ABLE, STOPPING, DONE = "able", "stopping", "done"  # what each task marks in its life


class JobEnding(msgspec.Struct, frozen=True, kw_only=True):
    """How and why the job ends."""

    version: Literal[1]
    deployment: str
    at: float
    state: view.Ending
    reason: str
    findings: tuple[Finding, ...]
    passes_on: bool = False  # a successor goes on, if there is one


def ending(
    deployment: str, state: view.Ending, reason: str, *findings: Finding, passes_on: bool = False
) -> JobEnding:
    """Return an ending. A stop or a refusal ends a chain of jobs too, and a failure does not."""
    return JobEnding(
        version=1,
        deployment=deployment,
        at=time.time(),
        state=state,
        reason=reason,
        findings=findings,
        passes_on=passes_on or state == "failed",
    )


@dataclass(frozen=True)
class JobFolder:
    """The folder of one attempt of a job. A requeue brings another."""

    path: Path

    @classmethod
    def of(cls, job_id: int, attempt: str) -> "JobFolder":
        return cls(folders.jobs_root() / str(job_id) / attempt)

    @classmethod
    def newest(cls, job_id: int) -> "JobFolder | None":
        marks = folders.matches(folders.jobs_root() / str(job_id), f"*/{_MARKS}")
        return cls(max(marks, key=os.path.getmtime).parent) if marks else None

    @classmethod
    def newest_first(cls) -> list["JobFolder"]:
        """Return the folders of all jobs, by when a file was last made in each."""
        paths = (each.parent for each in folders.matches(folders.jobs_root(), f"[0-9]*/*/{_MARKS}"))
        return [cls(path) for path in sorted(paths, key=os.path.getmtime, reverse=True)]

    @classmethod
    def at(cls, path: str | None) -> "JobFolder | None":
        return cls(Path(path)) if path else None

    @property
    def job(self) -> int:
        return int(self.path.parent.name)

    def others(self) -> list["JobFolder"]:
        """Return the folders of the job's other attempts."""
        marks = folders.matches(self.path.parent, f"*/{_MARKS}")
        return [JobFolder(each.parent) for each in marks if each.parent != self.path]

    @property
    def key(self) -> Path:
        return self.path / job.KEY_FILE

    def make(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        (self.path / _MARKS).mkdir(exist_ok=True)

    def mark(self, subject: str, node: str, *, yes: bool = True) -> None:
        """Record a node's vote or step as an empty file, so that one listing shows them all."""
        (self.path / _MARKS / f"{subject} {node} {yes}").touch()

    def marks(self, subject: str) -> dict[str, bool]:
        made = (name.split(" ") for name in os.listdir(self.path / _MARKS))
        return {words[1]: words[2] == "True" for words in made if words[0] == subject}

    def progress(self) -> TaskProgress:
        stopping, done, started = (frozenset(self.marks(each)) for each in (STOPPING, DONE, ABLE))
        return TaskProgress(started=started, stopping=stopping, done=done)

    def names(self) -> list[str]:
        """List the folder. NFS remembers for a while that a name was missing, but not past this."""
        return os.listdir(self.path)

    def record(self) -> Path | None:
        return next(filter(job.is_record, self.path.iterdir()), None)

    def read(self, name: str, kind: type[T]) -> T | None:
        with contextlib.suppress(OSError, ValueError):
            return records.read(self.path / name, kind) if name in self.names() else None
        return None

    def publish(self, name: str, content: msgspec.Struct | bytes, *, replace: bool = False) -> bool:
        """Write a file atomically, for its owner alone. Return False if another came first."""
        if not isinstance(content, bytes):
            content = msgspec.json.format(msgspec.json.encode(content)) + b"\n"
        descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            (os.replace if replace else os.link)(draft, self.path / name)
        except FileExistsError:
            return False
        finally:
            Path(draft).unlink(missing_ok=True)
        return True
