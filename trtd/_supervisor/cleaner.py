"""Removes the run folder and the control socket when the supervisor ends, even by SIGKILL."""

import contextlib
import os
import time

# `command -p` finds rm whatever PATH is. scancel sends SIGTERM to every process of a job.
SCRIPT = 'trap "" TERM INT HUP; read _; command -p rm -rf -- "$@"'
_SECONDS, _POLL_SECONDS = 2.0, 0.002


class Cleaner:
    """A shell that waits for the end of a pipe, which only the supervisor holds open."""

    def __init__(self, paths: list[str], lock: int | None) -> None:
        """It shares the member's lock, so it never removes what the next supervisor has made."""
        self.pid: int | None = None
        theirs, self._pipe = os.pipe()
        actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, theirs, 0)]
        actions += [(os.POSIX_SPAWN_CLOSE, 2)]
        actions += [(os.POSIX_SPAWN_CLOSE, 1) if lock is None else (os.POSIX_SPAWN_DUP2, lock, 1)]
        command = ["sh", "-c", SCRIPT, "sh", *paths]
        with contextlib.suppress(OSError):  # the next supervisor's first daemon removes them too
            self.pid = os.posix_spawn("/bin/sh", command, {}, file_actions=actions, setpgroup=0)
        os.close(theirs)

    def clean(self) -> None:
        """Have it remove the files now, and wait briefly until it has."""
        os.close(self._pipe)
        deadline = time.monotonic() + _SECONDS
        with contextlib.suppress(ChildProcessError):
            while self.pid and not os.waitpid(self.pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    return
                time.sleep(_POLL_SECONDS)
