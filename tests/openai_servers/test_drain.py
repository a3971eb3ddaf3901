"""A stop lets requests finish and then ends, and a launch waits for a port that is still taken."""

import asyncio
import socket

import pytest

from tests import free_ports
from tests.openai_servers.conftest import HOST, LoneServer, spec_with, until
from trtd._host import pidfd, ports
from trtd._host.process import Process
from trtd._servers.openai import drain, server


@pytest.mark.parametrize("habits", [(), ("stays",)], ids=["it exits", "it stays"])
def test_a_drain_waits_for_a_paused_stream_and_not_for_an_idle_connection(
    scene, habits, monkeypatch
):
    it = scene(*habits)
    monkeypatch.setattr(drain, "_CLIENT_INTERVAL", 0.01)
    monkeypatch.setattr(drain, "DRAIN_MARGIN", 0.01 if habits else 1000)
    it.switches.hang()

    async def test():
        stream, whole = it.start(it.complete(3, stream=True)), it.start(it.complete(3))
        await it.with_requests(2)
        assert await it.get("/health") == 200  # and that connection stays open
        looks, look = [], it.watcher.connections

        async def looking():
            looks.append(await look())
            return looks[-1]

        monkeypatch.setattr(it.watcher, "connections", looking)
        process = Process(it.process.pid, pidfd.of(it.process.pid))
        process.on_exit(lambda: None)
        draining = it.start(it.server.drain(it.spec, process, it.watcher, None, None))
        await until(lambda: sum(len(each) == 2 for each in looks) > 10, "the drain to wait")
        assert not draining.done()

        it.switches.resume()
        assert (await stream).endswith("data: [DONE]\n\n")
        assert '" 1 2 3"' in await whole
        await draining
        assert process.has_exited() == (not habits)
        process.close()

    it.run(test)


def test_a_server_that_does_not_reuse_its_address_waits_for_the_last_connection(monkeypatch):
    tries, told, is_unused = [], [], ports.is_unused

    def trying(*place):
        tries.append(is_unused(*place))
        return tries[-1]

    monkeypatch.setattr(ports, "is_unused", trying)
    monkeypatch.setattr(server, "_PORT_INTERVAL", 0.01)

    async def test(port):
        with socket.create_server((HOST, port)) as listener:
            client, old = socket.create_connection((HOST, port)), listener.accept()[0]
        strict = LoneServer()
        strict.reuses_address = False
        tries.clear()
        with old, client:  # the client closes first, or the port would be taken for a minute
            await LoneServer().wait_for_ports(spec_with(port), HOST, told.append)
            waiting = asyncio.create_task(strict.wait_for_ports(spec_with(port), HOST, told.append))
            await until(lambda: len(tries) > 2, "some tries")
            assert not waiting.done()
        await waiting
        assert tries[-1]
        assert [f"waits for port {port}." in each.message for each in told] == [True]

    with free_ports.reserved() as port:
        asyncio.run(test(port))
