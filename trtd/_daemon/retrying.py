"""Asks another member a question, and asks again if its daemon restarts meanwhile."""

import asyncio

from trtd._core import node
from trtd._core.config import HEARTBEAT
from trtd._daemon import protocol
from trtd._daemon.shell import Shell


async def ask(
    shell: Shell,
    host: str,
    request: protocol.Request,
    seconds: float,
    *,
    trusted: bool = True,
    asker: protocol.Asker | None = None,
) -> bytes:
    """Return the answer as `Shell.ask` does. The host may get the request more than once.

    It asks again when the host has a new daemon, and for `host_timeout` while one may be coming.
    """
    deadline = shell.now() + shell.spec.timeouts.host
    while True:
        asked = node.pid_on(shell.node, host)
        answer = asyncio.ensure_future(
            shell.ask(host, request, seconds, trusted=trusted, asker=asker)
        )
        try:
            while not answer.done() and node.pid_on(shell.node, host) in (asked, None):
                await asyncio.wait([answer], timeout=HEARTBEAT)
            if answer.done():
                return answer.result()
        except OSError:
            if shell.now() >= deadline or not node.may_return(shell.node, host):
                raise
            await asyncio.sleep(HEARTBEAT)
        finally:
            answer.cancel()
