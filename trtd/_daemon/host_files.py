"""One host's files for a bundle, with their secrets hidden. Everything here blocks."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trtd._causes import Cause
from trtd._daemon import log_file
from trtd._daemon.protocol import FileList, FileText
from trtd._findings import TrtdError, refusal
from trtd._host import folders
from trtd._runtime import logs
from trtd._spec import redaction
from trtd._spec.schema import Spec
from trtd._spec.secrets import read_env_file
from trtd._words import printable

GENERATIONS = 3  # of each replica
MAX_BYTES = 1 << 20  # of each log. As JSON it may be six times as long, and must fit in a message
SPEC_NAME = "spec.toml"
_LOG_NAME = re.compile(r"((?:replicas/\d+/)?logs/g\d+/)?([^/\0]+\.log)")


@dataclass(frozen=True)
class HostFiles:
    """The spec and the logs of one member, which need not be running."""

    spec: Spec
    folder: Path  # of its state
    secrets: Mapping[str, str] = field(default_factory=dict)  # that its daemon has seen
    in_use: Sequence[tuple[int | None, int, Path]] = ()  # replica, generation, and their folder

    def listing(self) -> FileList:
        """Return the names that `read` takes, the most useful first."""
        newest, older = self._generations()
        # A Slurm job's task keeps a log beside the daemon's, which has the supervisor's lines.
        places = {"": self.folder} | {f"{name}/": folder for name, folder in newest.items()}
        names = [
            prefix + printable(log.name)
            for prefix, folder in places.items()
            for log in folders.matches(folder, "*.log")
            if not _is_link(log)
        ]
        if logs.older_part(self.folder / log_file.NAME).exists():  # it has just been moved aside
            names.insert(0, log_file.NAME)
        return FileList(names=(SPEC_NAME, *dict.fromkeys(names)), left_out=older)

    def read(self, name: str) -> FileText:
        if name == SPEC_NAME:
            text = redaction.spec_file(self.spec.source or self.spec.path)[0]
            return FileText(redaction.scrub(text, self._known(is_required=False)))
        if (path := self._path_of(name)) is None:
            raise refusal(Cause.LOG_MISSING, "There is no such log.", "Make a new bundle.")
        known = self._known(is_required=name != log_file.NAME)
        try:
            path.open("rb").close()
        except OSError as error:
            message = f"This log cannot be read: {error.strerror}."
            raise refusal(Cause.LOG_MISSING, message, "Use sudo.", str(path)) from error
        text = logs.whole_tail(path, MAX_BYTES)
        size = sum(each.stat().st_size for each in (path, logs.older_part(path)) if each.exists())
        return FileText(redaction.scrub(text, known), is_cut=size >= MAX_BYTES)

    def _path_of(self, name: str) -> Path | None:
        """Return the log of that name, or None if `listing` would give no such name."""
        if not (parts := _LOG_NAME.fullmatch(name)):
            return None
        place = (parts[1] or "").rstrip("/")
        path = self._in_use().get(place, self.folder / place) / parts[2]
        return None if _is_link(path) else path

    def _in_use(self) -> dict[str, Path]:
        """Return the log folders of running ranks by name. With a full disk they are elsewhere."""
        return {
            self._name(logs.folder_of(logs.root_of(self.folder, replica), number)): folder
            for replica, number, folder in self.in_use
        }

    def _generations(self) -> tuple[dict[str, Path], tuple[str, ...]]:
        """Return the newest generations' folders by name, and the names of the older ones."""
        newest = self._in_use()
        older: list[str] = []
        for root in (
            logs.root_of(self.folder, None),
            *folders.matches(self.folder, "replicas/*/logs"),
        ):
            with contextlib.suppress(OSError):
                kept = [logs.folder_of(root, number) for number in logs.generations(root)]
                kept.sort(key=os.path.getmtime, reverse=True)
                for each in kept[:GENERATIONS]:
                    newest.setdefault(self._name(each), each)
                older += map(self._name, kept[GENERATIONS:])
        return newest, tuple(name for name in older if name not in newest)

    def _name(self, path: Path) -> str:
        return printable(str(path.relative_to(self.folder)))

    def _known(self, *, is_required: bool) -> dict[str, str]:
        """Return the secrets to hide. With `is_required`, raise if `env_file`'s are unknown."""
        known = dict(self.secrets)
        with contextlib.suppress(TrtdError):
            known |= redaction.spec_file(self.spec.source or self.spec.path)[1]
        try:
            present = read_env_file(self.spec.env_file) if self.spec.env_file else {}
        except TrtdError:
            if is_required and not self.secrets:
                raise
            present = {}
        return known | redaction.of_launch(self.spec, present)


def _is_link(log: Path) -> bool:
    """Whether a part of the log is a link. Root may be reading it, and it could lead anywhere."""
    return log.is_symlink() or logs.older_part(log).is_symlink()
