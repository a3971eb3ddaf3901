"""Waits for a port that the closed connections of the last server still hold.

Without SO_REUSEADDR on the old server's socket, nobody can bind the port for about a minute.
"""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from trtd._aio import with_timeout
from trtd._causes import Cause
from trtd._findings import Finding
from trtd._host import ports

_SOCKETS = Path("/proc/net/tcp")
_LOCAL_ADDRESS, _INODE = 1, 9  # its columns
# In seconds. The kernel keeps a closed connection for a minute in each of two states.
_LONGEST_WAIT = 125.0
_INTERVAL = 0.25


def is_lingering(port: int) -> bool:
    """Whether the port has sockets, and no process holds any of them. It blocks."""
    with contextlib.suppress(OSError):
        rows = (line.split() for line in _SOCKETS.read_text().splitlines()[1:])
        inodes = {row[_INODE] for row in rows if row[_LOCAL_ADDRESS].endswith(f":{port:04X}")}
        return inodes == {"0"}
    return False


async def wait_for(address: str, port: int, tell: Callable[[Finding], None]) -> None:
    """Wait until the port can be bound. If it stays taken, the server's own error will say so."""
    if ports.is_unused(port, address):
        return
    tell(
        Finding(
            cause=Cause.PORT_IN_USE,
            severity="note",
            message=f"The launch waits for port {port}. The last server's closed connections "
            "hold it for about a minute, and this trtllm-serve cannot bind it meanwhile.",
            remedy="Wait. A newer release needs no such pause.",
        )
    )
    with contextlib.suppress(asyncio.TimeoutError):
        await with_timeout(_until_unused(address, port), _LONGEST_WAIT)


async def _until_unused(address: str, port: int) -> None:
    while not ports.is_unused(port, address):  # noqa: ASYNC110 - the kernel gives no notice
        await asyncio.sleep(_INTERVAL)
