"""Names in shared memory, which no two deployments, hosts, generations or ranks may share."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

SHARED_MEMORY = Path("/dev/shm")


class Generation(msgspec.Struct, frozen=True):
    """The identity of one launch of the ranks."""

    number: int
    head: str
    incarnation: int  # of the head's daemon


def short_hash(*parts: str | Path) -> str:
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()[:10]


def member_prefix(spec_path: Path, host: str) -> str:
    """Return what the names of all of a member's files in /dev/shm start with."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", spec_path.stem)[:20]
    return f"trtd_{readable}_{short_hash(spec_path, host)}_"


@dataclass(frozen=True)
class Scratch:
    """One generation's files on one host. All are in /dev/shm and start with `prefix`."""

    prefix: str

    @classmethod
    def of(cls, spec_path: Path, host: str, generation: Generation) -> "Scratch":
        own = f"g{generation.number}_{short_hash(generation.head, str(generation.incarnation))}_"
        return cls(member_prefix(spec_path, host) + own)

    def regions(self, rank: int) -> str:
        """Return the prefix of a rank's shared-memory regions."""
        return f"{self.prefix}r{rank}_"

    @property
    def folder(self) -> Path:
        return SHARED_MEMORY / f"{self.prefix}files"

    @property
    def temporary(self) -> Path:
        """A server's TMPDIR. Its name is short, to leave room for a socket named by a UUID."""
        return SHARED_MEMORY / f"{self.prefix}t"

    @property
    def overlay(self) -> Path:
        return self.folder / "overlay"

    @property
    def hostfile(self) -> Path:
        return self.folder / "hostfile"

    @property
    def agent(self) -> Path:
        return self.folder / "agent"

    @property
    def socket(self) -> Path:
        return self.folder / "socket"

    @property
    def launcher_socket(self) -> Path:
        return self.folder / "llmapi"
