"""The folder that Triton's Python backend makes in /tmp, whatever TMPDIR says, and a kill leaves.

Nothing says whose it is. But a server makes it after its own start, so one that is older than
every running server belongs to none of them.
"""

import contextlib
import os
import time
from pathlib import Path

import psutil

from trtd._host import folders

_MARGIN = 2.0  # seconds, since the start of a process is known only roughly


def remove_abandoned() -> None:
    """Remove those of this user's ended servers, if they are from this daemon's time. It blocks."""
    since = psutil.Process().create_time()
    remove_between(Path("/tmp"), since, min([time.time(), *_starts_of_servers()]) - _MARGIN)


def remove_between(parent: Path, since: float, until: float) -> None:
    """Remove this user's that are empty, and were made between those Unix times."""
    for folder in folders.matches(parent, "python_env_??????"):
        with contextlib.suppress(OSError):
            found = folder.lstat()
            if found.st_uid == os.geteuid() and since <= found.st_mtime < until:
                folder.rmdir()


def _starts_of_servers() -> list[float]:
    """Return those of this user's. A program that embeds Triton is known by its Python stubs."""
    starts = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            name = (process := psutil.Process(pid)).name()
            if name.startswith(("tritonserver", "triton_python_b")):
                server = process if name.startswith("tritonserver") else process.parent()
                if server and server.uids().effective == os.geteuid():
                    starts.append(server.create_time())
    return starts
