"""The control socket. Anyone may connect; the kernel says who it is, and that decides the rest."""

import asyncio
import contextlib
import os
import select
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from trtd._aio import Tasks, in_thread
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._daemon.connection_limits import Connections
from trtd._daemon.supervisor import Supervisor
from trtd._findings import Finding, TrtdError
from trtd._host import peers

_LOOK_INTERVAL = 2.0
_HELD_AS = "control"


class ControlServer:
    """Listens on the control socket, and makes it again if it is removed.

    The supervisor holds it open, so a command that comes between two daemons waits for the second.
    """

    def __init__(
        self,
        make_path: Callable[[], Path],
        supervisor: Supervisor,
        tasks: Tasks,
        answer: Callable[[bytes, bool, int], Awaitable[bytes]],
    ) -> None:
        """`answer` gets the question, whether its sender may change things, and that user's id."""
        self._make_path = make_path
        self._supervisor = supervisor
        self._tasks = tasks
        self._answer = answer
        self._connections = Connections(tasks, self._handle)

    async def __aenter__(self) -> None:
        if self._supervisor.held(_HELD_AS) is None:
            await self._bind()
        await self._listen()
        self._restoring = self._tasks.supervise(self._restore)

    async def __aexit__(self, *_: object) -> None:
        self._restoring.cancel()
        self._server.close()

    async def _listen(self) -> None:
        held = self._supervisor.held(_HELD_AS)
        assert held is not None
        listener = socket.socket(fileno=os.dup(held))
        self._path = listener.getsockname()
        # From Python 3.13 on, start_unix_server would remove the file when it closes.
        self._server = await asyncio.start_server(
            self._connections.accept, sock=listener, limit=protocol.MAX_REQUEST_BYTES
        )

    async def _bind(self) -> None:
        path = await in_thread(self._make_path)
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                if path.is_socket():  # of a member that has lost its power
                    path.unlink()
                listener.bind(str(path))
                listener.listen()
                os.chmod(path, 0o666)
                self._supervisor.hold(_HELD_AS, listener.fileno())
        except OSError as error:
            raise TrtdError(
                Finding(
                    cause=Cause.FOLDER_NOT_WRITABLE,
                    where=str(path.parent),
                    message=f"The control socket cannot be made here: {error.strerror or error}.",
                    remedy="Set TRTD_RUNTIME_DIR to a short path, for both trtd and trtctl.",
                )
            ) from error

    async def _restore(self) -> None:
        """Make the socket again if it has gone: outside systemd it is in /tmp, which is cleaned."""
        while True:
            await asyncio.sleep(_LOOK_INTERVAL)
            if not await in_thread(lambda: os.path.lexists(self._path)):
                with contextlib.suppress(TrtdError):
                    await self._bind()
                    self._server.close()
                    await self._listen()

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        connection = writer.get_extra_info("socket")
        peer, question = peers.of(connection), await reader.readuntil(b"\n")
        answering = asyncio.ensure_future(self._answer(question, _is_trusted(peer), peer.user))
        ending = asyncio.ensure_future(_end_of_input(reader))
        try:
            await asyncio.wait([answering, ending], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done() and (writer.is_closing() or _has_hung_up(connection)):
                raise EOFError
            return await answering + b"\n"
        finally:
            answering.cancel()
            ending.cancel()


async def _end_of_input(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read(1)


def _has_hung_up(connection: socket.socket) -> bool:
    """Whether the client has gone. One that only closed its sending side still waits."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(0))


def _is_trusted(peer: peers.Peer) -> bool:
    return peer.user in (0, os.geteuid()) or os.getegid() in peer.groups
