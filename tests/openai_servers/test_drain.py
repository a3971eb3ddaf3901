"""A stop lets requests finish and then ends."""

import pytest

from tests.host.support import until
from trtd._host import pidfd
from trtd._host.process import Process
from trtd._servers.openai import drain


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
