"""The processes that the supervisor inherits: keepers, and what a daemon or a keeper leaves."""

import contextlib
import os
import signal
import time
from collections.abc import Collection

from trtd._supervisor import processes

_KEEPERS_SECONDS = 10.0  # to end their ranks, which is slow on a GPU
_KILL_SECONDS = 2.0
_POLL_SECONDS = 0.01


class Orphans:
    """Ends the children that nobody else will. A keeper is known by holding the lifeline."""

    def __init__(self, lifeline: int) -> None:
        self._lifeline = os.readlink(f"/proc/self/fd/{lifeline}")
        # A shell that execs trtd hands it its own children, such as the tee of `2> >(tee log)`.
        self._foreign = set(processes.children().values())  # their sessions
        processes.adopt_orphans()

    def end_strays(self, spared: Collection[int]) -> None:
        """End all but the keepers, such as a dead daemon's download or a dead keeper's ranks.

        A keeper that has been stopped is woken, or the next daemon would wait for it in vain.
        """
        for pid, session in self._own(spared).items():
            if self._is_keeper(pid):
                processes.kill([pid], signal.SIGCONT)
            else:
                # One that leads a session may have files to remove, as after a collective test.
                processes.kill([pid], signal.SIGTERM if pid == session else signal.SIGKILL)

    def end_all(self, spared: Collection[int]) -> None:
        """Let the keepers end their ranks, and kill all else. Never wait for ever.

        A keeper whose ranks are slow to die stays, since it holds their GPUs' locks.
        """
        force_at = time.monotonic() + _KEEPERS_SECONDS
        while (left := self._own(spared)) and time.monotonic() < force_at + _KILL_SECONDS:
            self.end_strays(spared)
            processes.kill(left, signal.SIGCONT)
            if time.monotonic() >= force_at:
                processes.kill([pid for pid in left if not self._is_keeper(pid)])
            if not list(processes.reap()):
                time.sleep(_POLL_SECONDS)

    def _own(self, spared: Collection[int]) -> dict[int, int]:
        found = processes.children().items()
        return {pid: sid for pid, sid in found if sid not in self._foreign and pid not in spared}

    def _is_keeper(self, pid: int) -> bool:
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:  # in doubt, no ranks are lost
            return True
        for descriptor in descriptors:
            with contextlib.suppress(OSError):  # it has just been closed
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") == self._lifeline:
                    return True
        return False
