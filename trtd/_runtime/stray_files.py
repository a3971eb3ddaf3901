"""Notes a server's files in /dev/shm whose names trtd cannot choose, for the keeper to remove.

A server that is killed leaves them behind. A file counts as the generation's only if one of its
processes has it mapped, so no other program's is touched.
"""

import contextlib
import fnmatch
import os
from collections.abc import Collection, Iterable

from trtd._host import procfs
from trtd._planning.names import SHARED_MEMORY, Scratch
from trtd._runtime import keeper


class StrayFiles:
    """The list of one generation's stray files on this host."""

    def __init__(self, scratch: Scratch, patterns: Collection[str]) -> None:
        self._list = SHARED_MEMORY / f"{scratch.prefix}{keeper.STRAY_LIST}"
        self._patterns = patterns
        self._noted: set[tuple[int, str]] = set()

    def open(self) -> None:
        """Make the list now, so that a late `note` cannot make it after the keeper has ended."""
        if self._patterns:
            self._list.touch(mode=0o600, exist_ok=False)

    def note(self, pids: Iterable[int]) -> None:
        """Add the files that these processes have mapped. It blocks."""
        if not (candidates := self._candidates() - self._noted):
            return
        mapped = {inode for pid in pids for inode in _mapped_inodes(pid)}
        own = {(inode, name) for inode, name in candidates if inode in mapped}
        with (
            contextlib.suppress(FileNotFoundError),
            open(os.open(self._list, os.O_WRONLY | os.O_APPEND), "wb") as file,
        ):
            file.write(b"".join(b"%d %b\0" % (inode, os.fsencode(name)) for inode, name in own))
        self._noted |= own

    def _candidates(self) -> set[tuple[int, str]]:
        if not self._patterns:
            return set()
        return {
            (entry.inode(), entry.name)
            for entry in os.scandir(SHARED_MEMORY)
            if any(fnmatch.fnmatchcase(entry.name, pattern) for pattern in self._patterns)
        }


def _mapped_inodes(pid: int) -> set[int]:
    """Return inodes and not names, since a semaphore is mapped before it gets its name."""
    lines = procfs.read(pid, "maps").splitlines()
    return {int(line.split()[4]) for line in lines if f" {SHARED_MEMORY}/" in line}
