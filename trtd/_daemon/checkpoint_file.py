"""A shell's checkpoint in the run folder. That folder is in memory, so nothing here blocks.

Like the checkpoint, this is a stored format, and that includes the field names of `Spec`. Its
version changes in the same two steps as the mesh's.
"""

import json
from pathlib import Path
from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._core.checkpoint.format import Checkpoint
from trtd._core.persistent_state import ReloadCommand
from trtd._core.reload.messages import Decision
from trtd._findings import Finding, TrtdError, refusal
from trtd._planning.names import short_hash
from trtd._runtime import manifest
from trtd._spec.schema import Spec
from trtd._survey.launch_settings import LaunchSettings

VERSION = 1  # that this release writes
ALSO_READ: tuple[int, ...] = ()  # what the release before or the one after writes, if that differs
_SUFFIX = "checkpoint.json"

Command = ReloadCommand | Literal["dry-run"]


class SavedFiles(msgspec.Struct, frozen=True, kw_only=True):
    """The spec and the key that this host has read for a reload, and the key that it had then."""

    spec: Spec
    key: str | None
    old_key: str | None


class SavedRun(msgspec.Struct, frozen=True, kw_only=True):
    """A command whose checks this member coordinates, and the callers who wait for its decision."""

    command: Command
    ticket: str
    callers: tuple[str, ...]
    decision: Decision | None = None


class CheckpointFile(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint, with what the shell needs beside it. It names a key by its public half."""

    version: int
    host: str
    spec: Spec  # in use, whatever its file says by now
    key: str | None
    node: Checkpoint
    launch_settings: dict[str, LaunchSettings] = {}  # by the keys of launch configs
    served_settings: dict[str, LaunchSettings] = {}  # as in state.json, whose disk may hang
    staged: dict[str, SavedFiles] = {}  # by ticket
    runs: tuple[SavedRun, ...] = ()
    corrections: tuple[Finding, ...] = ()  # the warnings about the running generation's overlay


def name_of(spec: Spec) -> str:
    return f"{short_hash(spec.copy.id)}-{_SUFFIX}" if spec.copy else _SUFFIX


def every(run_folder: Path) -> list[Path]:
    return sorted(run_folder.glob(f"*{_SUFFIX}"))


def read(path: Path) -> CheckpointFile | None:
    """Return the checkpoint, or None if there is none. Raises TrtdError if it cannot be read."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("version") if isinstance(fields, dict) else None
        if version not in (VERSION, *ALSO_READ):
            raise unreadable(path, f"it has version {version}, and this release has {VERSION}")
        return manifest.decode(fields, CheckpointFile)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, str(error)) from error


def write(path: Path, saved: CheckpointFile) -> None:
    """Write it whole or not at all. Raises OSError."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(json.dumps(manifest.encode(saved)))  # msgspec refuses paths that are not UTF-8
    draft.replace(path)


def unreadable(path: Path, reason: str) -> TrtdError:
    return refusal(
        Cause.DAEMON_NOT_RESUMED,
        f"This trtd cannot carry on from the checkpoint of the last daemon: {reason}.",
        "Upgrade one release at a time. Or stop trtd and start it again, which loads "
        "the model anew.",
        str(path),
    )
