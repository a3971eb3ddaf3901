"""What has happened under a keeper, in order. Each daemon that attaches is told all of it."""

import json
import time
from collections.abc import Sequence

from trtd._host import pidfd
from trtd._runtime.keeper_channel import VERSION, Channel, Message
from trtd._runtime.keeper_loop import Loop

_OF_RANKS = ("started", "watched", "exits", "wrapper_ended")  # none has a command or a secret


class Journal:
    """The keeper's reports, and the processes whose ends it watches for.

    An exit status is read at once, since it is lost when the process is reaped.
    """

    def __init__(self, loop: Loop) -> None:
        self.daemon: Channel | None = None
        self.pidfds: dict[int, int] = {}  # of each process that has been watched, by its pid
        self._loop = loop
        self._running: set[int] = set()
        self._entries: list[tuple[Message, Sequence[int], float]] = []

    def attach(self, daemon: Channel) -> None:
        """Tell this daemon all that has happened, and from now on no other."""
        self.note_exits()
        if self.daemon:
            self._loop.close(self.daemon)
        self.daemon = daemon
        for report, descriptors, at in self._entries:
            daemon.send({**report, "ago": time.monotonic() - at}, descriptors)
        self.tell({"type": "caught_up"})

    def tell(self, report: Message, descriptors: Sequence[int] = ()) -> None:
        """Send a report that is of no use to a later daemon."""
        if self.daemon:
            self.daemon.send(report, descriptors)

    def add(self, report: Message, descriptors: Sequence[int] = ()) -> None:
        """Keep a report and send it. Any exits go first, since they may be its cause."""
        self.note_exits()
        self._add(report, descriptors)

    def watch(self, report: Message, parent: int, *pids: int) -> None:
        """Report these children of `parent` with their pidfds, up to the first that has gone."""
        found = {}
        for pid in pids:
            if pid in self.pidfds or (descriptor := pidfd.of_child(parent, pid)) is None:
                break
            found[pid] = descriptor
        if found:
            self.add({**report, "pids": list(found)}, list(found.values()))
            self.pidfds |= found
            self._running |= found.keys()
            self._loop.readers |= dict.fromkeys(found.values(), self.note_exits)

    def note_exits(self) -> None:
        """Report together all watched processes that have ended by now."""
        ended = [pid for pid in self._running if pidfd.has_exited(self.pidfds[pid])]
        for pid in ended:
            self._running.remove(pid)
            del self._loop.readers[self.pidfds[pid]]
        if ended:
            codes = [(pid, pidfd.exit_code(self.pidfds[pid], pid)) for pid in ended]
            self._add({"type": "exits", "codes": codes}, ())

    def leave(self, path: str, notes: object) -> None:
        """Write down what has become of the ranks, for a daemon that comes after this keeper."""
        now = time.monotonic()
        reports = [
            {**report, "ago": now - at}
            for report, _, at in self._entries
            if report["type"] in _OF_RANKS
        ]
        with open(path, "w") as file:
            json.dump({"version": VERSION, "at": now, "reports": reports, "notes": notes}, file)

    def _add(self, report: Message, descriptors: Sequence[int]) -> None:
        self._entries.append((report, descriptors, time.monotonic()))
        self.tell(report, descriptors)
