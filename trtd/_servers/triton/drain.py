"""Lets rank 0's server finish its requests and end. The head keeps the deadline.

At SIGTERM, Triton refuses new HTTP connections and waits until the open ones close, the idle ones
too. Then it stops every model's queue at once, which fails each ensemble request that has come by
gRPC at its next step. Last, it waits until clients close their gRPC streams.

So trtd holds an HTTP connection of its own while the model has work, and closes the clients'
connections when it has none.
"""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Sequence
from functools import partial

from trtd._aio import Tasks, in_thread, with_timeout
from trtd._core.config import DRAIN_MARGIN
from trtd._host import network
from trtd._host.process import Process
from trtd._servers.interface import HeldConnections
from trtd._servers.triton import idle_connections
from trtd._servers.triton.health.activity import Activity
from trtd._servers.triton.health.watcher import TritonWatcher
from trtd._spec.schema import Ports

_CLIENT_INTERVAL = 0.2
_HOLD_DEADLINE = 2.0
_HELLO = b"GET /v2/health/live HTTP/1.1\r\nHost: trtd\r\n\r\n"


async def drain(
    server: Process, ports: Ports, watcher: TritonWatcher, tasks: Tasks, held: HeldConnections
) -> None:
    find_clients = partial(idle_connections.clients, server, (ports.http, ports.grpc))
    own = list(held.inherited)
    with contextlib.ExitStack() as opened:
        clients = await in_thread(find_clients)
        if clients and not own:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                own.append(connection := opened.enter_context(socket.socket()))
                connecting = _connect(connection, watcher.server_name, ports.http, held)
                await with_timeout(connecting, _HOLD_DEADLINE)
        server.send_signal(signal.SIGTERM)
        closing = tasks.start(_close_idle(server, ports, watcher, own))
        opened.callback(closing.cancel)
        try:
            while not await server.exits_within(_CLIENT_INTERVAL):
                if closing.done() or not await in_thread(find_clients):
                    break
        except Exception:  # but not when cancelled, since a successor then goes on
            _let_go(own)
            raise
        _let_go(own)
    # Nobody is left to answer. Triton would still wait for requests whose clients have gone.
    await server.exits_within(DRAIN_MARGIN)


async def _connect(connection: socket.socket, name: str, port: int, held: HeldConnections) -> None:
    """Make it an HTTP connection that Triton waits for, until `_let_go`."""
    loop = asyncio.get_running_loop()
    connection.setblocking(False)
    await loop.sock_connect(connection, (await in_thread(lambda: network.resolve(name)), port))
    held.add(connection)
    await loop.sock_sendall(connection, _HELLO)
    await loop.sock_recv(connection, 1)  # only now has Triton surely counted the connection


def _let_go(own: Sequence[socket.socket]) -> None:
    for connection in own:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


async def _close_idle(
    server: Process, ports: Ports, watcher: TritonWatcher, own: Sequence[socket.socket]
) -> None:
    """Close the clients' idle connections, again and again.

    Return only if the model is idle and this daemon may not close connections.
    """
    clock = asyncio.get_running_loop().time
    while True:
        began = clock()
        if (activity := await watcher.activity()) is Activity.BUSY:
            continue
        is_idle = activity is Activity.IDLE
        if is_idle and not await in_thread(partial(idle_connections.may_close, server)):
            return
        closing = partial(
            idle_connections.close_idle,
            server,
            ports.http,
            ports.grpc,
            model_is_idle=is_idle,
            watched_ms=1000 * (clock() - began),
        )
        # What goes straight to the LLM, Triton finishes by itself.
        if not await in_thread(closing) or not is_idle:
            _let_go(own)
