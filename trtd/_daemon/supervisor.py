"""The daemon's end of the link to its supervisor."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from trtd._daemon.protocol import Upgrade
from trtd._host import builds
from trtd._supervisor import processes, protocol

Verdicts = Mapping[str, tuple[bool, str]]  # by path: whether it is ready, and the answer's text
_SEND_SECONDS = 5.0


class DaemonEnd(msgspec.Struct, frozen=True, kw_only=True):
    """Why and when a daemon ended."""

    reason: str  # killed, crashed, frozen or upgrade
    how: str  # completes "The daemon ..."
    at: float  # by the wall clock
    silent_since: float  # its last ping, by the monotonic clock


class _Welcome(msgspec.Struct, frozen=True, kw_only=True):
    pid: int
    version: str
    names: list[str]
    program: str | None = None
    number: int = 0
    crashes: int = 0
    is_on_trial: bool = False
    run_folder: str | None = None
    restarts: dict[str, int] = {}
    last_end: DaemonEnd | None = None
    upgrade: Upgrade | None = None


class Supervisor:
    """What a daemon has inherited from those before it, and how it speaks to its supervisor."""

    run_folder: Path  # private, in memory, and gone with the supervisor. A first daemon makes it

    def __init__(
        self, link: socket.socket, message: protocol.Message, descriptors: list[int]
    ) -> None:
        welcome = msgspec.convert(message, _Welcome)
        self._link = link
        link.setblocking(False)
        self._held = dict(zip(welcome.names, descriptors, strict=True))
        self.pid, self.version = welcome.pid, welcome.version
        self.program = welcome.program  # by which `trtd run` was called, with its links unresolved
        self.number = welcome.number  # of daemons before this one
        self.crashes = welcome.crashes  # how many of those have just crashed after their welcome
        self.restarts, self.last_end = welcome.restarts, welcome.last_end
        self.last_upgrade = welcome.upgrade
        self.is_on_trial = welcome.is_on_trial  # if it ends now, the version before comes back
        self.is_successor = welcome.run_folder is not None
        if welcome.run_folder is not None:
            self.run_folder = Path(welcome.run_folder)
        self.lifeline = self._held[protocol.LIFELINE]  # a pipe that ends with the supervisor

    @classmethod
    def greet(cls, descriptor: int, *, as_json: bool) -> "Supervisor":
        """Say hello, and block until the daemon before this one has gone."""
        link = socket.socket(fileno=descriptor)
        link.set_inheritable(False)
        hello = {"protocol": protocol.VERSION, "version": builds.VERSION, "as_json": as_json}
        protocol.send(link, {"kind": "hello", **hello})
        supervisor = cls(link, *protocol.receive(link))
        if (stderr := supervisor._held.pop(protocol.STDERR, None)) is not None:
            os.dup2(stderr, 2)
            os.close(stderr)
        return supervisor

    def listen(
        self, on_request: Callable[[str, socket.socket], None], on_leave: Callable[[], object]
    ) -> None:
        """Take the supervisor's messages. A request is its first line and connection."""
        asyncio.get_running_loop().add_reader(self._link, self._receive, on_request, on_leave)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._link)
        self._link.close()
        while self._held:
            os.close(self._held.popitem()[1])

    def own(self, run_folder: Path, files: list[Path], **context: str) -> None:
        """Have the folder and the files removed when the supervisor ends."""
        self.run_folder = run_folder
        self._say("own", run_folder=str(run_folder), files=list(map(str, files)), context=context)

    def hold(self, name: str, descriptor: int) -> None:
        """Keep a copy of the descriptor open, for this daemon and those after it."""
        self._say("hold", descriptor, name=name)
        copy = os.dup(descriptor)
        self._forget(name)
        self._held[name] = copy

    def held(self, name: str) -> int | None:
        """Return a descriptor that is held. It is not the caller's to close."""
        return self._held.get(name)

    def drop(self, name: str) -> None:
        self._say("hold", name=name)
        self._forget(name)

    def remember(self, name: str, data: bytes) -> None:
        """Keep the bytes for later daemons. They are in no file, so they may be secret."""
        with open(processes.memory_file(name), "wb") as memory:
            memory.write(data)
            memory.flush()
            self.hold(name, memory.fileno())

    def recall(self, name: str) -> bytes | None:
        memory = self.held(name)
        return None if memory is None else os.pread(memory, os.fstat(memory).st_size, 0)

    def ping(
        self,
        status: str,
        *,
        stopping: bool,
        serving: bool = False,
        reloading: bool = False,
        host_timeout: float | None = None,
        verdicts: Verdicts | None = None,
    ) -> None:
        """Show that the loop runs. The first ping with verdicts says "I am back and well"."""
        self.is_on_trial &= verdicts is None
        fields = {"status": status[:4000], "stopping": stopping, "serving": serving}
        fields |= {"reloading": reloading, "host_timeout": host_timeout, "verdicts": verdicts}
        with contextlib.suppress(OSError):  # the next one makes up for it
            protocol.send(self._link, {"kind": "ping", **fields})

    def upgrade(self, ticket: str) -> None:
        """Ask to be replaced by the installed code. `last_upgrade` tells what comes of it."""
        self.last_upgrade = Upgrade(ticket=ticket, state="pending")
        self._say("upgrade", ticket=ticket)

    def ending(self, status: str, reason: str, *, final: bool, for_upgrade: bool) -> None:
        """Say why this daemon is about to exit. Unless that is `final`, another one follows."""
        words = {"status": status[:4000], "reason": reason[:1000]}
        self._say("ending", **words, final=final, for_upgrade=for_upgrade)

    def _forget(self, name: str) -> None:
        if name in self._held:
            os.close(self._held.pop(name))

    def _say(self, kind: str, descriptor: int | None = None, /, **fields: object) -> None:
        """Send a message that must arrive, and so wait if the link is full."""
        self._link.settimeout(_SEND_SECONDS)
        with contextlib.suppress(OSError):  # the supervisor has gone, and this daemon goes with it
            descriptors = () if descriptor is None else (descriptor,)
            protocol.send(self._link, {"kind": kind, **fields}, *descriptors)
        self._link.setblocking(False)

    def _receive(
        self, on_request: Callable[[str, socket.socket], None], on_leave: Callable[[], object]
    ) -> None:
        try:
            message, descriptors = protocol.receive(self._link)
        except BlockingIOError:
            return
        except EOFError:
            asyncio.get_running_loop().remove_reader(self._link)
            return
        match message["kind"]:
            case "request" if descriptors:
                on_request(message["line"], socket.socket(fileno=descriptors.pop()))
            case "upgrade":
                self.last_upgrade = msgspec.convert(message, Upgrade)
            case "leave":
                on_leave()
        for descriptor in descriptors:
            os.close(descriptor)
