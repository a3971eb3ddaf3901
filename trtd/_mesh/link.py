"""A head's connection to one host."""

import asyncio
import contextlib
import struct
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio

from trtd._aio import in_thread, with_timeout
from trtd._causes import Cause
from trtd._core import events
from trtd._findings import Finding
from trtd._host import network
from trtd._mesh import wire
from trtd._mesh.keys import ClusterKey
from trtd._mesh.sockets import dealer, send

_RENEW_AFTER = 5.0  # seconds without a connection, after which the name is looked up again
_LOOKUP_RETRY = 1.0
_GREETING_TIMEOUT = 1.0
_WATCHED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED


class Link:
    """Connects to one host, reconnects after a loss, and reports why when it cannot."""

    def __init__(
        self,
        context: zmq.asyncio.Context,
        key: ClusterKey,
        host: str,
        port: int,
        emit: Callable[[events.Event], None],
    ) -> None:
        self._context = context
        self._key = key
        self._host = host
        self._port = port
        self._emit = emit
        self._socket: zmq.asyncio.Socket | None = None  # while the link is up
        self._failures = 0  # handshakes in a row
        self._troubled = False

    def send(self, data: bytes) -> None:
        if self._socket:
            send(self._socket, [data])

    async def run(self) -> None:
        while True:
            try:
                address = await in_thread(lambda: network.resolve(self._host))
            except OSError as error:
                self._report(_unresolved(error))
                await asyncio.sleep(_LOOKUP_RETRY)
            else:
                while await self._connect(address):
                    pass

    async def _connect(self, address: str) -> bool:
        """Connect, and return True when that connection ends, or False if none comes about."""
        with dealer(self._context, self._key) as socket:
            # With `immediate`, a disconnection would discard the peer's unread last message.
            socket.immediate = False
            monitor = socket.get_monitor_socket(_WATCHED)
            socket.connect(f"tcp://{address}:{self._port}")
            receiving = asyncio.create_task(self._receive(socket))
            try:
                if not await self._shake_hands(monitor, address):
                    return False
                self._socket, self._failures = socket, 0
                self._report(None)
                await monitor.recv_multipart()  # the disconnection
                self._socket, socket.linger = None, 0
                while await socket.poll(0):  # noqa: ASYNC110 - `receiving` takes one a turn
                    await asyncio.sleep(0)
                await asyncio.sleep(0)
                return True
            finally:
                self._socket = None
                receiving.cancel()
                socket.disable_monitor()
                monitor.close(linger=0)

    async def _shake_hands(self, monitor: zmq.asyncio.Socket, address: str) -> bool:
        clock = asyncio.get_running_loop().time
        deadline = clock() + _RENEW_AFTER
        earlier, trouble = self._failures, None
        while await monitor.poll(int(max(deadline - clock(), 0) * 1e3)):
            (event,) = struct.unpack_from("=H", (await monitor.recv_multipart())[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return True
            self._failures += 1
            if self._failures > 1 and not trouble:  # one may be a daemon that was just stopping
                trouble = await self._why_refused(address)
                self._report(trouble)
        if self._failures == earlier:
            self._failures = 0
            if self._troubled:
                self._report(None)  # the program that refused the handshake has gone
        return False

    async def _why_refused(self, address: str) -> Finding | None:
        """Tell a wrong key from another program on the port. Both just close the connection."""
        try:
            greeting = await with_timeout(_greeting(address, self._port), _GREETING_TIMEOUT)
        except ConnectionRefusedError:
            return None
        except (OSError, EOFError, asyncio.TimeoutError):
            greeting = b""
        if greeting.startswith(b"\xff") and greeting.endswith(b"\x7f"):  # ZeroMQ's signature
            return _WRONG_KEY
        return Finding(
            cause=Cause.MESH_NO_HANDSHAKE,
            severity="warning",
            message=f"The program on this host's port {self._port} is not trtd, or is frozen.",
            remedy="Run `trtctl status` on that host.",
        )

    async def _receive(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            frames = await socket.recv_multipart()
            try:
                message = wire.decode(frames[-1])
            except wire.OtherVersionError as error:
                self._report(_other_version(error.version))
            except msgspec.DecodeError:
                pass
            else:
                if message.sender == self._host:
                    self._emit(events.Received(message))
                else:
                    self._report(_other_host(message.sender))
            await asyncio.sleep(0)  # a message that is already there does not yield to the loop

    def _report(self, trouble: Finding | None) -> None:
        self._troubled = trouble is not None
        self._emit(events.LinkChanged(self._host, trouble))


async def _greeting(address: str, port: int) -> bytes:
    reader, writer = await asyncio.open_connection(address, port)
    with contextlib.closing(writer):
        return await reader.readexactly(10)


def _unresolved(error: OSError) -> Finding:
    return Finding(
        cause=Cause.HOST_UNRESOLVED,
        severity="warning",
        message=f"The name has no IPv4 address: {error.strerror}.",
        remedy="Correct the host list, the name service or /etc/hosts.",
    )


def _other_version(version: int) -> Finding:
    return Finding(
        cause=Cause.MESH_VERSION_MISMATCH,
        severity="warning",
        message=f"This host's trtd speaks version {version} of the mesh, and the head's speaks "
        f"{wire.VERSION}.",
        remedy="Install the same trtd on every host.",
    )


def _other_host(sender: str) -> Finding:
    return Finding(
        cause=Cause.HOST_IDENTITY_MISMATCH,
        severity="warning",
        message=f"The trtd at this name's address calls itself {sender}.",
        remedy="List each host once, and check its name, its `--host` and the name service.",
    )


_WRONG_KEY = Finding(
    cause=Cause.MESH_KEY_MISMATCH,
    severity="warning",
    message="Its trtd has another key than the host that asks.",
    remedy="Give all hosts the same key file. Where you change it, run `trtctl reload` or restart.",
)
