"""How the NCCL test gets GPUs and gives them back. The launch is replaced by a recorder."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.checks.support import host, planned
from tests.host.support import in_loop, until
from tests.planning.support import shape, spec
from trtd._aio import Tasks
from trtd._collective import participant
from trtd._collective.messages import Order
from trtd._core import actions, events
from trtd._daemon.collective import Collective
from trtd._host import gpus, locks
from trtd._planning.names import Generation
from trtd._spec.schema import HostSettings


class Host:
    """Stands in for a daemon's shell, and for the test's launch."""

    def __init__(self, name):
        self.host, self.observers, self.performed = "gpu1", [], []
        self.launch_manager = SimpleNamespace(inputs=SimpleNamespace(model=object()))
        self.has_resumed = asyncio.Event()
        self.has_resumed.set()
        self._settings = HostSettings(declared_gpus=(f"GPU-{name}-0", f"GPU-{name}-1"))
        self.spec = self.launch_spec = spec([self.host], settings=self._settings)
        self.node = SimpleNamespace(member=SimpleNamespace(grant=None))
        self.copies = {}
        layout = planned(self.look()).layout
        self.lock = gpus.lock_name(self.host, self._settings, layout.placements[0].gpus[0])
        self._order = Order(generation=Generation(0, self.host, 1), layout=layout, nccl=True)
        self._collective = Collective(self, Tasks(lambda error: pytest.fail(repr(error))), None)

    def look(self):
        return host(shape(2), gpus.look(self.host, self._settings, ()).gpus)

    async def inventory(self):
        return self.look()

    def launch(self, _site, _tasks, emit, _on_logs_lost):
        self.emit = emit
        return SimpleNamespace(perform=self.performed.append)

    def grant(self):
        self.node.member.grant = "a generation's"
        for observer in self.observers:
            observer()

    async def ask(self):
        """Its progress, once it has the GPUs or knows that it cannot."""
        await self._collective.obey(self._order)
        await asyncio.sleep(0)  # one turn of the loop, in which it takes them
        return await self._collective.obey(self._order)


@pytest.fixture
def here(tmp_path, monkeypatch):
    here = Host(tmp_path)
    monkeypatch.setattr(participant, "Launch", here.launch)
    yield here
    locks.release()


@pytest.mark.parametrize("is_reserved", [False, True])
@in_loop
async def test_no_plan_gets_the_gpus_until_the_tests_ranks_are_gone(here, is_reserved):
    if is_reserved:  # as between two generations
        locks.reserve(here.lock)
    assert (await here.ask()).has_gpus
    waiting = planned(here.look())
    assert (waiting.layout, waiting.hopeless) == (None, False)
    assert "is testing GPU 0-1" in waiting.findings[0].message
    here.emit(events.Released(Generation(0, here.host, 1)))
    await until(lambda: planned(here.look()).layout)


@in_loop
async def test_a_launch_that_was_already_decided_gets_them_at_once(here):
    assert (await here.ask()).has_gpus
    here.grant()
    assert (here.performed, bool(locks.reserve(here.lock))) == ([actions.Release()], True)
    assert (await here.ask()).no_gpus.cause == "nccl-not-tested"


@in_loop
async def test_another_deployments_gpus_are_left_alone(here):
    with locks.acquire(here.lock):
        progress = await here.ask()
    assert (progress.has_gpus, here.performed) == (False, [actions.Release()])
