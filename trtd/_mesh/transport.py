"""A member's end of the mesh. Every member listens, and only a head dials, so links form a star."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import msgspec
import zmq
import zmq.asyncio

from trtd._aio import Tasks, in_thread
from trtd._core import events
from trtd._core.messages import HeadHeartbeat, Message
from trtd._findings import Finding
from trtd._host import network, ports
from trtd._mesh import sockets, wire
from trtd._mesh.keys import ClusterKey
from trtd._mesh.link import Link
from trtd._spec.hostlist import MAX_HOSTS

_SOCKETS_PER_LINK = 7  # itself and a monitor's pair, twice while it is renewed; and a question
_MAX_ROUTES = 4096
_MAX_QUESTIONS = 32  # being answered at once
_QUESTION = b"ask"
_LAST_ANSWER_MILLISECONDS = 100  # for which it may come after the news of the disconnection


async def ask_member(
    context: zmq.asyncio.Context, key: ClusterKey, host: str, port: int, question: bytes
) -> bytes:
    """Return a member's answer, over a connection of its own.

    It waits until it is cancelled, and raises OSError if the host's name does not resolve.
    """
    address = await in_thread(lambda: network.resolve(host))
    with sockets.dealer(context, key) as socket:
        socket.linger = 0
        socket.connect(f"tcp://{address}:{port}")
        await socket.send_multipart([_QUESTION, question])
        return bytes(await socket.recv())


async def ask_through_restarts(
    context: zmq.asyncio.Context, key: ClusterKey, host: str, port: int, question: bytes
) -> bytes:
    """Like `ask_member`, but ask again whenever the connection ends with no answer."""
    address = await in_thread(lambda: network.resolve(host))
    while True:
        with sockets.dealer(context, key) as socket:
            # With `immediate`, a disconnection would discard an answer that is still unread.
            socket.linger, socket.immediate = 0, False
            monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            try:
                socket.connect(f"tcp://{address}:{port}")
                await socket.send_multipart([_QUESTION, question])
                poller = zmq.asyncio.Poller()
                for each in (socket, monitor):
                    poller.register(each, zmq.POLLIN)
                await poller.poll()
                if await socket.poll(_LAST_ANSWER_MILLISECONDS):
                    return bytes(await socket.recv())
            finally:
                socket.disable_monitor()
                monitor.close(linger=0)


class Mesh:
    """The socket on which a member listens, and a head's links to the other members."""

    def __init__(
        self,
        key: ClusterKey,
        address: str,
        port: int,
        *,
        tasks: Tasks,
        emit: Callable[[events.Event], None],
    ) -> None:
        self._key = key
        self._address = address
        self._port = port
        self._tasks = tasks
        self._emit = emit
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, 1023 + _SOCKETS_PER_LINK * MAX_HOSTS)
        self._authenticator = sockets.start_authenticator(self._context, key)
        self._router = sockets.router(self._context, key)
        self._listening: asyncio.Task[None] | None = None
        self._answer: Callable[[bytes], Awaitable[bytes]] | None = None
        self._answering: set[asyncio.Task[None]] = set()
        self._routes: dict[str, bytes] = {}  # back to each head that has sent a heartbeat
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        self._opening = asyncio.Lock()

    async def listen(
        self, answer: Callable[[bytes], Awaitable[bytes]] | None = None
    ) -> Finding | None:
        """Start listening, or return why that fails. It is safe to repeat.

        `answer` serves the questions that other members `ask`.
        """
        self._answer = answer
        if self._listening is None:
            try:
                self._router.bind(f"tcp://{self._address}:{self._port}")
            except zmq.ZMQError as error:
                return await ports.why_not(self._address, self._port, "the mesh", error.errno or 0)
            self._listening = self._tasks.supervise(self._receive)
        return None

    def dial(self, hosts: Iterable[str]) -> None:
        """Keep links to these hosts, and close all others."""
        wanted = dict.fromkeys(hosts)
        for host in self._links.keys() - wanted.keys():
            self._links.pop(host)[1].cancel()
        # In the list's order, which is also that in which hosts would make themselves head.
        for host in [host for host in wanted if host not in self._links]:
            link = Link(self._context, self._key, host, self._port, self._emit)
            self._links[host] = link, self._tasks.supervise(partial(self._run_link, link))

    def send(self, host: str, message: Message) -> None:
        if isinstance(message.body, HeadHeartbeat):
            if host in self._links:
                self._links[host][0].send(wire.encode(message))
        elif host in self._routes:
            sockets.send(self._router, [self._routes[host], wire.encode(message)])

    async def ask(self, host: str, question: bytes, key: ClusterKey | None = None) -> bytes:
        """Ask a member, under this mesh's key unless another is given. See `ask_member`."""
        return await ask_member(self._context, key or self._key, host, self._port, question)

    async def close(self) -> None:
        running = [*self._answering, *(task for _, task in self._links.values())]
        running += [self._listening] if self._listening else []
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        self._authenticator.stop()
        # The authenticator's poller unregisters its descriptor a few turns of the loop later.
        # That must happen before the descriptor is closed and its number is used again.
        for _ in range(3):
            await asyncio.sleep(0)
        self._context.destroy()

    async def _run_link(self, link: Link) -> None:
        """Open one link in each turn of the loop, so that the first need not wait for the last.

        A thousand take seconds, in which the first hosts would each make themselves head.
        """
        async with self._opening:
            await asyncio.sleep(0)
        await link.run()

    async def _receive(self) -> None:
        while True:
            route, *frames = await self._router.recv_multipart()
            if frames[:-1] != [_QUESTION]:
                self._on_message(route, frames[-1])
            elif self._answer and len(self._answering) < _MAX_QUESTIONS:
                task = self._tasks.start(self._reply(route, self._answer(frames[-1])))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)
            await asyncio.sleep(0)  # a message that is already there does not yield to the loop

    def _on_message(self, route: bytes, data: bytes) -> None:
        try:
            message = wire.decode(data)
        except wire.OtherVersionError:
            sockets.send(self._router, [route, wire.encode(None)])
        except msgspec.DecodeError:
            pass
        else:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[message.sender] = route
            self._emit(events.Received(message))

    async def _reply(self, route: bytes, answer: Awaitable[bytes]) -> None:
        sockets.send(self._router, [route, await answer])
