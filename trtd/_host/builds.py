"""Which trtd this process runs, and which one a command on this host would run. All may block."""

import functools
import hashlib
import importlib.metadata
import os
import subprocess
from pathlib import Path

import msgspec

VERSION = importlib.metadata.version("trtd")
_PACKAGE = Path(__file__).parents[1]
_SECONDS = 60  # for a command to say which build it is


class Build(msgspec.Struct, frozen=True):
    """One trtd. Two builds may have the same version, so it also has a digest of its code."""

    version: str
    digest: str

    def __str__(self) -> str:
        return f"{self.version} (build {self.digest})"


@functools.cache
def running() -> Build:
    """Return this process's build. Call it early, since an install may replace the files."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(os.fsencode(path.relative_to(_PACKAGE)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return Build(VERSION, digest.hexdigest()[:10])


def of_command(trtd: Path) -> Build | str:
    """Return the build that this `trtd` runs, or else why it does not say."""
    try:
        done = subprocess.run(
            [trtd, "identify"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
        return msgspec.json.decode(done.stdout, type=Build)
    except OSError as error:
        return error.strerror or str(error)
    except subprocess.TimeoutExpired:
        return f"It has not answered within {_SECONDS} s"
    except msgspec.DecodeError:
        if "No such command" in done.stderr:
            return "It is a release without a supervisor, such as 0.2.0"
        last_line = done.stderr.strip().rpartition("\n")[2][:300].rstrip(".")
        return last_line or f"It exits with status {done.returncode}"


def stamp(trtd: Path) -> tuple[object, ...]:
    """Return what changes when pip installs over that command, or a link is moved to another."""
    try:
        found = os.stat(trtd)
    except OSError:
        return ()
    return os.path.realpath(trtd), found.st_ino, found.st_ctime_ns
