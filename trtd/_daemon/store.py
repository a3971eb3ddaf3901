"""Writes a member's persistent state, in a thread. A disk that fails costs only a warning."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from trtd._aio import in_thread, with_timeout
from trtd._causes import Cause
from trtd._core.incidents import Incident, newer
from trtd._core.persistent_state import PersistentState
from trtd._daemon import records
from trtd._findings import Finding, TrtdError, refusal
from trtd._planning.names import Generation
from trtd._survey.launch_settings import LaunchSettings

Warn = Callable[[str, Finding | None], None]
_RETRY_INTERVAL = 2.0
_DEADLINE = 2.0


class Store:
    """A member's state folder, and what has yet to be written to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log_root = folder / "logs"
        self.damage: Finding | None = None
        self._renamed: Path | None = None
        self.incarnation = time.time_ns() // 1_000_000
        self.persistent = PersistentState()
        self.launch_settings: dict[str, LaunchSettings] = {}
        self._unsaved: dict[Generation, Incident] = {}
        self._changed = asyncio.Event()
        self._saved = asyncio.Event()

    def load(self, *, must_be_readable: bool = False) -> None:
        """Read the state. A damaged file is renamed and reported, or else refused. It blocks."""
        path = self.folder / records.STATE_FILE
        try:
            state = records.read(path, records.State)
        except (FileNotFoundError, NotADirectoryError):
            return
        except (OSError, ValueError) as error:
            if must_be_readable:
                raise _refusal(path, error) from error
            aside = path.with_name(f"{path.name}.{self.incarnation}.unreadable")
            with contextlib.suppress(OSError):
                self._renamed = path.rename(aside)
            self.damage = _unreadable(path, aside, error)
            return
        self.incarnation = max(self.incarnation, state.incarnation + 1)
        self.persistent, self.launch_settings = state.persistent, state.launch_settings

    async def tell_of_damage(self, warn: Warn) -> None:
        """Warn of a damaged state file until the operator has removed it."""
        warn("damage", self.damage)
        if self._renamed:
            while await in_thread(partial(os.path.lexists, self._renamed)):  # noqa: ASYNC110
                await asyncio.sleep(_RETRY_INTERVAL)
            warn("damage", None)

    def remember(self, persistent: PersistentState) -> None:
        if persistent.incident and persistent.incident != self.persistent.incident:
            self.add_incidents([persistent.incident])
        self.persistent = persistent
        self._touch()

    def remember_settings(self, settings: dict[str, LaunchSettings]) -> None:
        if settings != self.launch_settings:
            self.launch_settings = settings
            self._touch()

    def add_incidents(self, incidents: Iterable[Incident]) -> None:
        for each in incidents:
            self._unsaved[each.generation] = newer(self._unsaved.get(each.generation), each) or each
            if len(self._unsaved) > records.KEPT_INCIDENTS:
                del self._unsaved[next(iter(self._unsaved))]
        self._touch()

    async def flush(self) -> bool:
        """Wait briefly for the writes, and return whether all is on disk."""
        with contextlib.suppress(asyncio.TimeoutError):
            await with_timeout(self._saved.wait(), _DEADLINE)
        return self._saved.is_set()

    async def incidents(self) -> list[Incident]:
        unsaved = list(self._unsaved.values())
        folder = self.folder / records.INCIDENT_FOLDER
        return [*await in_thread(lambda: records.read_incidents(folder)), *unsaved]

    async def keep(self, warn: Warn) -> None:
        """Write each change, and try again for as long as that fails."""
        if not self._saved.is_set():
            self._changed.set()  # this task may have failed in the middle of a write
        while True:
            await self._changed.wait()
            self._changed.clear()
            incidents = list(self._unsaved.values())
            try:
                await in_thread(partial(self._write, self.persistent, incidents))
            except OSError as error:
                warn("state", _unwritable(self.folder, error))
                await asyncio.sleep(_RETRY_INTERVAL)
                self._changed.set()
                continue
            self._unsaved = {
                key: each for key, each in self._unsaved.items() if each not in incidents
            }
            if not self._changed.is_set():
                self._saved.set()
            warn("state", None)

    def _touch(self) -> None:
        self._saved.clear()
        self._changed.set()

    def _write(self, persistent: PersistentState, incidents: list[Incident]) -> None:
        state = records.State(
            version=1,
            incarnation=self.incarnation,
            persistent=persistent,
            launch_settings=self.launch_settings,
        )
        records.write(self.folder / records.STATE_FILE, state)
        for incident in incidents:
            records.write_incident(self.folder / records.INCIDENT_FOLDER, incident)


def _refusal(path: Path, error: Exception) -> TrtdError:
    reason = error.strerror if isinstance(error, OSError) else error
    message = f"This trtd cannot read the state that the last daemon has left: {reason}."
    remedy = "Upgrade one release at a time. If the file is damaged, remove it and try again."
    return refusal(Cause.DAEMON_NOT_RESUMED, message, remedy, str(path))


def _unreadable(path: Path, aside: Path, error: Exception) -> Finding:
    reason = error.strerror if isinstance(error, OSError) else error
    return Finding(
        cause=Cause.STATE_DAMAGED,
        severity="warning",
        where=str(path),
        message=f"This file cannot be read ({reason}), so this host has forgotten its "
        f"quarantine and whether it was drained. The file is kept as {aside.name}.",
        remedy="Check `trtctl quarantine list`, and drain the host again if it should be. Then "
        "remove that file.",
    )


def _unwritable(folder: Path, error: OSError) -> Finding:
    return Finding(
        cause=Cause.STATE_UNWRITABLE,
        severity="warning",
        where=str(folder),
        message=f"The state cannot be saved: {error.strerror}. The daemon keeps it in memory.",
        remedy="Free some room there, or make the folder writable.",
    )
