"""The files that a member keeps, each JSON with a version. Every function here may block."""

import contextlib
import glob
import os
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from trtd._core.incidents import Incident, version
from trtd._core.persistent_state import PersistentState
from trtd._core.view import Ending
from trtd._findings import Finding
from trtd._survey.launch_settings import LaunchSettings

KEPT_INCIDENTS = 100
STATE_FILE, EXIT_FILE, INCIDENT_FOLDER = "state.json", "exit.json", "incidents"
EXIT_STATUS = {"stopped": 0, "failed": 1, "refused": os.EX_CONFIG}  # of a daemon, and of a task
_MAX_BYTES = 4 << 20
T = TypeVar("T")


class State(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of state.json."""

    version: Literal[1]
    incarnation: int
    persistent: PersistentState = msgspec.field(name="memory")
    launch_settings: dict[str, LaunchSettings] = {}  # of `persistent.served`, by their keys


class IncidentRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of one file in the folder of incidents."""

    version: Literal[1]
    incident: Incident


class ExitRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Why the last daemon ended, if not for a clean stop."""

    version: Literal[1]
    deployment: str
    spec: str
    at: float
    state: Ending
    findings: tuple[Finding, ...]


def read(path: Path, kind: type[T]) -> T:
    """Return the record in a file. Raises OSError, or ValueError if it is damaged."""
    with path.open("rb") as file:
        try:
            return msgspec.json.decode(file.read(_MAX_BYTES), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from error


def write(path: Path, record: msgspec.Struct, mode: int = 0o640) -> None:
    """Write the record whole or not at all, even across a power cut. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _sync_folder(folder: Path) -> None:
    """Put a rename in the folder on disk, where its file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_incident(folder: Path, incident: Incident) -> None:
    """Store the incident, unless a newer version of it is there. Raises OSError."""
    generation = incident.generation
    path = folder / f"{generation.number}-{generation.head}-{generation.incarnation:x}.json"
    with contextlib.suppress(OSError, ValueError):
        if version(read(path, IncidentRecord).incident) >= version(incident):
            return
    make_room(path, "[0-9]*.json", KEPT_INCIDENTS)
    write(path, IncidentRecord(version=1, incident=incident))


def make_room(path: Path, pattern: str, kept: int) -> None:
    """Remove the oldest of its kind, so that a folder has at most `kept` once this file is there.

    Called before the write, it keeps the limit also if the daemon dies in between.
    """
    if not path.exists():
        for old in sorted(path.parent.glob(pattern), key=os.path.getmtime)[: 1 - kept]:
            old.unlink(missing_ok=True)


def read_incidents(folder: Path) -> list[Incident]:
    """Return the stored incidents that can be read."""
    incidents = []
    for name in glob.glob("[0-9]*.json", root_dir=folder):
        with contextlib.suppress(OSError, ValueError):
            incidents.append(read(folder / name, IncidentRecord).incident)
    return incidents
