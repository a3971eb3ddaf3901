"""A launch waits for a port that the last server's connection still holds."""

import asyncio
import socket

from tests import free_ports
from tests.host.support import until
from tests.openai_servers.conftest import HOST
from trtd._host import ports
from trtd._servers.trtllm_serve import port


def test_the_wait_lasts_until_the_last_connection_has_gone_and_is_told_once(monkeypatch):
    tries, told, is_unused = [], [], ports.is_unused

    def trying(*place):
        tries.append(is_unused(*place))
        return tries[-1]

    monkeypatch.setattr(ports, "is_unused", trying)
    monkeypatch.setattr(port, "_INTERVAL", 0.01)

    async def test(number):
        await port.wait_for(HOST, number, told.append)  # it is free, so nothing is told
        with socket.create_server((HOST, number)) as listener:
            client, old = socket.create_connection((HOST, number)), listener.accept()[0]
        tries.clear()
        with old, client:  # the client closes first, or the port would be taken for a minute
            waiting = asyncio.create_task(port.wait_for(HOST, number, told.append))
            await until(lambda: len(tries) > 2, "some tries")
            assert not waiting.done()
        await waiting
        assert tries[-1]
        assert [f"waits for port {number}." in each.message for each in told] == [True]

    with free_ports.reserved() as number:
        asyncio.run(test(number))
