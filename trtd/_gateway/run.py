"""Runs the gateway until it gets a signal."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable

from aiohttp import web

from trtd._causes import Cause
from trtd._findings import refusal
from trtd._gateway import routes
from trtd._gateway.completion import GatewaySettings
from trtd._gateway.head import HeadFollower, Locate

_DRAIN_SECONDS = 30


def listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((socket.gethostbyname(address), port))
    except OSError as error:
        is_lookup = isinstance(error, socket.gaierror)
        reason = error.strerror if is_lookup else os.strerror(error.errno or 0)
        message = f"The gateway cannot listen on {address}:{port}: {reason}."
        remedy = "Give --listen an address of this host, and a free port."
        raise refusal(Cause.CANNOT_LISTEN, message, remedy) from None


async def serve(
    listener: socket.socket, settings: GatewaySettings, locate: Locate, on_ready: Callable[[], None]
) -> None:
    """Serve until SIGTERM, SIGINT or SIGHUP, and then let the requests in flight finish."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    head = HeadFollower(locate)
    await head.look()
    runner = web.AppRunner(
        routes.application(settings, head),
        handler_cancellation=True,  # when a client leaves, its request to Triton is cancelled
        shutdown_timeout=_DRAIN_SECONDS / 2,  # aiohttp waits twice
        access_log=None,
    )
    await runner.setup()
    following = asyncio.create_task(head.follow())
    try:
        await web.SockSite(runner, listener).start()
        on_ready()
        await stop.wait()
    finally:
        await runner.cleanup()
        following.cancel()
        await head.close()
