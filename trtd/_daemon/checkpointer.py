"""Writes a shell's checkpoint whenever it changes, and reads the one that it inherits.

Cluster keys are in no file. The supervisor keeps those that the checkpoint names.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from trtd._causes import Cause
from trtd._core.checkpoint import saving
from trtd._core.checkpoint.format import Checkpoint
from trtd._core.node import Node
from trtd._daemon import checkpoint_file, log
from trtd._daemon.checkpoint_file import CheckpointFile, SavedFiles, SavedRun
from trtd._daemon.staging import StagedFiles, StagedSettings
from trtd._daemon.supervisor import Supervisor
from trtd._findings import Finding, TrtdError
from trtd._mesh.keys import ClusterKey
from trtd._runtime import handover
from trtd._spec.schema import Spec
from trtd._survey.launch_settings import LaunchSettings

_MOST_CRASHES = 4  # in a row, after which the checkpoint itself may be what makes daemons crash


@dataclass(frozen=True, kw_only=True)
class ShellState:
    """What a successor needs of the shell itself."""

    host: str
    settings: StagedSettings  # in use
    launch_settings: Mapping[str, LaunchSettings] = field(default_factory=dict)
    served_settings: Mapping[str, LaunchSettings] = field(default_factory=dict)
    staged: Mapping[str, StagedFiles] = field(default_factory=dict)  # by ticket
    runs: tuple[SavedRun, ...] = ()
    corrections: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Inheritance:
    """What the last daemon has left of one shell."""

    node: Checkpoint
    shell: ShellState


async def take_over(supervisor: Supervisor) -> Inheritance | None:
    """Return what the last daemon has left of the member's own shell, and end unknown keepers.

    If a checkpoint or a keeper cannot be read, an upgrade raises TrtdError and changes nothing, so
    that the release before comes back. After a crash, every checkpoint is discarded.
    """
    paths = checkpoint_file.every(supervisor.run_folder) if supervisor.is_successor else []
    try:
        if paths and supervisor.crashes >= _MOST_CRASHES:
            reason = f"{supervisor.crashes} daemons in a row have crashed soon after they read it"
            raise checkpoint_file.unreadable(paths[0], reason)
        found = list(filter(None, (_read(path, supervisor) for path in paths)))
        if own := next((each for each in found if not each.shell.settings.spec.copy), None):
            spec, host = own.shell.settings.spec, own.shell.host
            await handover.check(spec, host)
            grants = filter(None, (each.node.member.grant for each in found))
            prepared = [each.generation for each in grants if each.stage != "preparing"]
            await handover.end(spec, host, keep=prepared)
            return own
    except TrtdError as error:
        if supervisor.is_on_trial:
            raise
        log.finding(error.findings[0])
    for path in paths:
        path.unlink()
    return None


class Checkpointer:
    """One shell's checkpoint. Call `take_over` first, which deals with any that is unreadable."""

    def __init__(self, spec: Spec, supervisor: Supervisor) -> None:
        self._path = supervisor.run_folder / checkpoint_file.name_of(spec)
        self._supervisor = supervisor
        self.inheritance = _read(self._path, supervisor)
        self.trouble: Finding | None = None  # why the last write has failed
        self._node: Checkpoint | None = None
        self._shell: ShellState | None = None
        self._keys = _keys_of(self.inheritance.shell) if self.inheritance else set()

    def save(self, node: Node, shell: ShellState) -> None:
        """Write the checkpoint if it has changed. If that fails, leave none, and not an old one."""
        last, self._node = self._node, saving.checkpoint(node, self._node)
        is_written = self._node is last and shell == self._shell and not self.trouble
        self._shell = shell
        if is_written:
            return
        try:
            # The old keys stay too, since the daemon may end before the new file is in place.
            if not (keys := _keys_of(shell)) <= self._keys:
                both = {key.public.decode(): key.secret.decode() for key in keys | self._keys}
                self._supervisor.remember(self._path.name, msgspec.json.encode(both))
            checkpoint_file.write(self._path, _as_file(self._node, shell))
            self._keys, self.trouble = keys, None
        except BaseException as error:
            with contextlib.suppress(OSError):
                self._path.unlink()
            self._node = None
            if not isinstance(error, OSError):
                raise
            self.trouble = _unwritable(self._path.parent, error)

    def remove(self) -> None:
        """Leave nothing of a shell that has ended while its daemon goes on."""
        self._path.unlink(missing_ok=True)
        self._supervisor.drop(self._path.name)


def _read(path: Path, supervisor: Supervisor) -> Inheritance | None:
    if (saved := checkpoint_file.read(path)) is None:
        return None
    secrets = msgspec.json.decode(supervisor.recall(path.name) or b"{}", type=dict[str, str])

    def key(public: str | None) -> ClusterKey | None:
        if public and public not in secrets:
            raise checkpoint_file.unreadable(path, "the supervisor lacks its cluster key")
        return ClusterKey(public.encode(), secrets[public].encode()) if public else None

    shell = ShellState(
        host=saved.host,
        settings=StagedSettings(saved.spec, key(saved.key)),
        launch_settings=saved.launch_settings,
        served_settings=saved.served_settings,
        staged={
            ticket: StagedFiles(StagedSettings(each.spec, key(each.key)), key(each.old_key))
            for ticket, each in saved.staged.items()
        },
        runs=saved.runs,
        corrections=saved.corrections,
    )
    return Inheritance(saved.node, shell)


def _as_file(node: Checkpoint, shell: ShellState) -> CheckpointFile:
    def name(key: ClusterKey | None) -> str | None:
        return key.public.decode() if key else None

    return CheckpointFile(
        version=checkpoint_file.VERSION,
        host=shell.host,
        spec=shell.settings.spec,
        key=name(shell.settings.key),
        node=node,
        launch_settings=dict(shell.launch_settings),
        served_settings=dict(shell.served_settings),
        staged={
            ticket: SavedFiles(
                spec=each.settings.spec, key=name(each.settings.key), old_key=name(each.old_key)
            )
            for ticket, each in shell.staged.items()
        },
        runs=shell.runs,
        corrections=shell.corrections,
    )


def _keys_of(shell: ShellState) -> set[ClusterKey]:
    staged = (key for each in shell.staged.values() for key in (each.settings.key, each.old_key))
    return set(filter(None, (shell.settings.key, *staged)))


def _unwritable(folder: Path, error: OSError) -> Finding:
    return Finding(
        cause=Cause.STATE_UNWRITABLE,
        severity="warning",
        where=str(folder),
        message=f"The checkpoint cannot be written: {error.strerror}. If the daemon restarts now, "
        "this host's ranks end.",
        remedy="Free some room there.",
    )
