"""Lets rank 0's server finish its requests and end. The head keeps the deadline.

At SIGTERM the server takes no new request, finishes those that it has, and closes idle connections.
It may then stay all the same, so the drain also ends once no client is connected. A connection's
silence is never taken for idleness: its stream may only pause.
"""

import signal

from trtd._core.config import DRAIN_MARGIN
from trtd._host.process import Process
from trtd._servers.openai.watcher import OpenAiWatcher

_CLIENT_INTERVAL = 0.2


async def until_no_client(server: Process, watcher: OpenAiWatcher) -> None:
    """Wait until no client is connected, for a server that would drop its requests at SIGTERM."""
    while await watcher.connections() and not await server.exits_within(_CLIENT_INTERVAL):
        pass


async def drain(server: Process, watcher: OpenAiWatcher) -> None:
    server.send_signal(signal.SIGTERM)
    while not await server.exits_within(_CLIENT_INTERVAL):
        if await watcher.connections() == {}:  # None says that there may be some
            break
    await server.exits_within(DRAIN_MARGIN)
