"""Whether anything listens on a host's ports."""

import asyncio
from collections.abc import Iterable

from trtd._aio import in_thread, with_timeout
from trtd._host import network

_SECONDS = 1.0


async def all_refused(host: str, ports: Iterable[int]) -> bool:
    """Whether the host refuses a connection at each port. Silence proves nothing, and is False."""
    try:
        return await with_timeout(_all_refused(host, ports), _SECONDS)
    except (OSError, asyncio.TimeoutError):
        return False


async def _all_refused(host: str, ports: Iterable[int]) -> bool:
    address, loop = await in_thread(lambda: network.resolve(host)), asyncio.get_running_loop()
    for port in ports:
        try:
            connection, _ = await loop.create_connection(asyncio.Protocol, address, port)
        except ConnectionRefusedError:
            continue
        connection.close()
        return False
    return True
