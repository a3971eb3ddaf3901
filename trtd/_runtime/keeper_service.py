"""A keeper's work: it obeys the attached daemon, reports exits, and keeps the lease."""

import contextlib
import os
import signal
import socket
import time

from trtd._host import pidfd
from trtd._runtime import keeper_lease
from trtd._runtime.keeper_channel import VERSION, Channel, Message
from trtd._runtime.keeper_journal import Journal
from trtd._runtime.keeper_loop import Loop
from trtd._runtime.launch_socket import LaunchSocket

_TICK = 0.25  # seconds


class KeeperService:
    """Holds all that a generation needs on this host while daemons come and go.

    A successor repeats its predecessor's orders, so none has its effect twice.
    """

    def __init__(self, listener: socket.socket, lifeline: int, lease: float) -> None:
        """The service ends as soon as `lifeline` can be read."""
        self._loop = Loop()
        self._journal = Journal(self._loop)
        self._launch_socket = LaunchSocket(self._loop, self._journal)
        self._lease = keeper_lease.Lease(lease)
        self._is_ending = False
        self._pidfd = pidfd.of(os.getpid())
        self._manifest: object = None  # this and the notes are the daemons', and never read here
        self._notes: object = {}
        self._journal_path: str | None = None  # where to leave it if the lease runs out
        self._names: dict[int, str] = {}  # of the children, by pid
        self._run_names: set[str] = set()
        self._signalled: set[tuple[int, int]] = set()
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._loop.readers |= {lifeline: self._end, self._signals: self._on_signals}
        self._loop.listen(listener, self._on_message, lambda _: None)

    def run(self) -> None:
        """Return when it is time to end the ranks."""
        last = time.monotonic()
        while not self._is_ending and self._lease.left > 0:
            self._loop.turn(_TICK)
            now = time.monotonic()
            self._lease, last = keeper_lease.after(self._lease, now - last), now
        self._reap()  # what has ended by itself may be the first fault
        if not self._is_ending:
            self._journal.add({"type": "lease_expired"})
            if self._journal_path:
                with contextlib.suppress(OSError):
                    self._journal.leave(self._journal_path, self._notes)

    def _end(self) -> None:
        self._is_ending = True

    def _on_signals(self) -> None:
        self._is_ending |= set(os.read(self._signals, 4096)) != {signal.SIGCHLD}
        self._reap()

    def _on_message(self, channel: Channel, message: Message) -> None:
        match message["type"]:
            case "look":
                snapshot = {"version": VERSION, "pid": os.getpid(), "notes": self._notes}
                channel.send({**snapshot, "manifest": self._manifest}, [self._pidfd])
            case "end":
                self._end()
            case "attach":
                self._journal.attach(channel)
                self._lease = keeper_lease.attached(self._lease)
            case "renew" if channel is self._journal.daemon:
                self._lease = keeper_lease.renewed(self._lease, message["seconds"])
            case "extend":
                self._lease = keeper_lease.extended(self._lease, message["seconds"])
            case _ if channel is self._journal.daemon:
                self._obey(message)

    def _obey(self, order: Message) -> None:
        match order["type"]:
            case "open":
                self._launch_socket.open(
                    socket.socket(fileno=order["descriptors"][0]), order["ranks"]
                )
                self._manifest, self._journal_path = order["manifest"], order.get("journal")
            case "notes":
                self._notes = order["notes"]
            case "run" if order["name"] not in self._run_names:
                self._run(order["name"], order)
            case "answer":
                self._launch_socket.answer(order["number"], is_accepted=order["is_accepted"])
            case "flush":
                self._launch_socket.flush(order["rank"])
            case "watch":
                report = {"type": "watched", "role": order["role"]}
                self._journal.watch(report, order["parent"], order["pid"])
            case "hold":
                self._journal.add({"type": "held"}, order["descriptors"])
            case "signal" if (order["pid"], order["number"]) not in self._signalled:
                self._signalled.add((order["pid"], order["number"]))
                with contextlib.suppress(ProcessLookupError):
                    pidfd.send_signal(self._journal.pidfds[order["pid"]], order["number"])

    def _run(self, name: str, order: Message) -> None:
        self._run_names.add(name)
        try:
            self._names[_spawn(order)] = name
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else str(error)
            self._journal.add({"type": "not_run", "name": name, "error": reason})
        else:
            self._journal.add({"type": "running", "name": name})

    def _reap(self) -> None:
        self._journal.note_exits()
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if name := self._names.pop(child[0], None):
                    status = os.waitstatus_to_exitcode(child[1])
                    self._journal.add({"type": "ended", "name": name, "status": status})


def _spawn(order: Message) -> int:
    return os.posix_spawn(
        order["argv"][0],
        order["argv"],
        order["env"],
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, order["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o640),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setpgroup=0,  # what a child sends to its group must not reach the keeper
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
