"""The health port. The supervisor accepts every connection, so that none depends on a daemon.

It answers the paths that have a verdict, such as /ready, and hands the others to the daemon.
"""

import contextlib
import socket
from collections.abc import Callable

from trtd._supervisor.loop import Loop

TEXT = "text/plain; charset=utf-8"
_METHODS = ("GET", "HEAD", "OPTIONS")  # the last is HAProxy's default
_MAX_LINE_BYTES = 16 << 10
_MAX_PASSED_BYTES = 1 << 10
_MAX_CONNECTIONS = 256
_DEADLINE = 10.0


class _Request:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.line: str | None = None
        self.unread = b""
        self.is_whole = False

    def take(self, data: bytes) -> None:
        *lines, self.unread = (self.unread + data).split(b"\n")
        for line in lines:
            if self.line is None:
                self.line = line[:_MAX_PASSED_BYTES].decode("latin-1")
            elif not line.strip():
                self.is_whole = True


class HealthPort:
    """The listening socket, its open connections, and the daemon's last verdicts."""

    def __init__(self, loop: Loop, pass_on: Callable[[str, int], bool]) -> None:
        """`pass_on` gets a request's first line and connection, and says if a daemon took them."""
        self._loop, self._pass_on = loop, pass_on
        self._listener: socket.socket | None = None
        self._open: dict[socket.socket, _Request] = {}
        self._verdicts: dict[str, tuple[bool, str]] = {}
        self._valid_until = 0.0

    def listen(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self._accept)

    def believe(self, verdicts: dict[str, tuple[bool, str]], until: float) -> None:
        self._verdicts, self._valid_until = verdicts, until

    def doubt(self, after: float) -> None:
        """Make the present verdicts expire at that time, at the latest."""
        self._valid_until = min(self._valid_until, after)

    def attend(self) -> None:
        """Drop the connections that are late, and try again those that wait for a daemon."""
        for connection, request in list(self._open.items()):
            if self._loop.time() >= request.deadline:
                self._drop(connection)
            elif request.is_whole:
                self._answer(connection, request)

    def close(self) -> None:
        for connection in list(self._open):
            self._drop(connection)
        if self._listener:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def _accept(self) -> None:
        assert self._listener
        if len(self._open) >= _MAX_CONNECTIONS:
            self._drop(next(iter(self._open)))  # the oldest, so that idlers cannot shut out a check
        with contextlib.suppress(OSError):
            connection = self._listener.accept()[0]
            connection.setblocking(False)
            self._open[connection] = _Request(self._loop.time() + _DEADLINE)
            self._loop.add_reader(connection.fileno(), lambda: self._read(connection))

    def _read(self, connection: socket.socket) -> None:
        request = self._open[connection]
        try:
            data = connection.recv(_MAX_LINE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        request.take(data)
        if request.is_whole:
            self._loop.remove_reader(connection.fileno())
            self._answer(connection, request)
        elif not data or len(request.unread) > _MAX_LINE_BYTES:
            self._drop(connection)

    def _answer(self, connection: socket.socket, request: _Request) -> None:
        assert request.line is not None
        method, path = parse(request.line)
        if method not in _METHODS:
            answer = response(method, "405 Method Not Allowed", b"Use GET.\n")
        elif path in self._verdicts:
            is_ready, text = self._verdicts[path]
            if self._loop.time() > self._valid_until:
                is_ready, text = False, "not ready: the daemon is away"
            answer = verdict_response(method, is_ready, text)
        else:
            if self._pass_on(request.line, connection.fileno()):
                self._drop(connection)
            return
        with contextlib.suppress(OSError):
            connection.send(answer)
        self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        del self._open[connection]
        self._loop.remove_reader(connection.fileno())
        connection.close()


def parse(line: str) -> tuple[str, str]:
    """Return the method and the path of a request's first line."""
    method, _, rest = line.partition(" ")
    return method, rest.partition(" ")[0].partition("?")[0]


def verdict_response(method: str, is_ready: bool, text: str) -> bytes:
    status = "200 OK" if is_ready else "503 Service Unavailable"
    return response(method, status, f"{text}\n".encode())


def response(method: str, status: str, body: bytes, kind: str = TEXT) -> bytes:
    header = (
        f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return header.encode() + (b"" if method == "HEAD" else body)
