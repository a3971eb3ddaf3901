"""The processes that the supervisor inherits: keepers, and what a daemon or a keeper leaves."""

import os
import signal
import time
from collections.abc import Collection

from trtd._supervisor import processes

_KEEPERS_SECONDS = 10.0  # to end their ranks, which is slow on a GPU
_KILL_SECONDS = 2.0
_POLL_SECONDS = 0.005


class Orphans:
    """Ends the children that nobody else will. A keeper is known by leading a session."""

    def __init__(self) -> None:
        # A shell that execs trtd hands it its own children, such as the tee of `2> >(tee log)`.
        self._strangers = set(processes.children())
        self._own_session = os.getsid(0)
        self._leaderless: set[int] = set()
        processes.adopt_orphans()

    def after(self, ended: Collection[int], daemons: Collection[int]) -> None:
        """Kill what these children have left: a daemon's helpers, or a killed keeper's ranks."""
        left = self._own(spared=daemons)
        self._leaderless = (self._leaderless | set(ended)) & set(left.values())
        doomed = {*self._leaderless, self._own_session}
        processes.kill([pid for pid, session in left.items() if session in doomed])

    def end_all(self, spared: Collection[int]) -> None:
        """Let the keepers end their ranks, then kill what is left. Never wait for ever."""
        force_at = time.monotonic() + _KEEPERS_SECONDS
        while (left := self._own(spared)) and time.monotonic() < force_at + _KILL_SECONDS:
            for pid, session in left.items():
                is_keeper = pid == session and time.monotonic() < force_at
                processes.kill([pid], signal.SIGCONT if is_keeper else signal.SIGKILL)
            if not list(processes.reap()):
                time.sleep(_POLL_SECONDS)

    def _own(self, spared: Collection[int]) -> dict[int, int]:
        """Return each child's session by its pid, without those that may come from strangers."""
        found = processes.children()
        foreign = {session for pid, session in found.items() if pid in self._strangers}
        foreign |= {self._own_session} if self._strangers else set()
        return {
            pid: each for pid, each in found.items() if each not in foreign and pid not in spared
        }
