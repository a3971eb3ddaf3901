import asyncio
import contextlib
import os
import subprocess
import sys
import threading

import pytest

from tests.host.support import TIMEOUT, in_loop, until
from tests.nvml_stand_in import pynvml as stand_in
from trtd._host import gpu_watch, gpus
from trtd._planning.checks import xids
from trtd._spec.schema import HostSettings

APPLICATION_XIDS = [8, 11, 13, 25, 31, 32, 43, 45, 63, 68, 69, 92, 93, 94, 109, 121, 137]
FATAL_XIDS = [46, 48, 54, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158]


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(gpu_watch, "LOOK_INTERVAL", 0.02)


@pytest.fixture
def found(machine):
    return gpus.discover("gpu1", HostSettings())[0]


class Heard:
    def __init__(self):
        self.faults = []
        self.stalls = []

    def on_fault(self, gpu, finding):
        assert threading.current_thread() is threading.main_thread()
        self.faults.append((gpu.index, finding))

    async def of(self, index):
        """Wait for this GPU's fault, and return all the GPUs reported by then."""
        await until(lambda: index in dict(self.faults))
        return [each for each, _ in self.faults]


@contextlib.asynccontextmanager
async def watching(watched):
    heard = Heard()
    task = asyncio.create_task(gpu_watch.watch(watched, heard.on_fault, heard.stalls.append))
    try:
        yield heard
    finally:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


def count_calls(monkeypatch, name):
    calls, real = [], getattr(stand_in, name)
    monkeypatch.setattr(stand_in, name, lambda *given: (calls.append(given), real(*given))[1])
    return calls


def test_only_the_listed_xids_are_fatal_by_themselves():
    assert [xid for xid in range(1000) if xids.fatal_meaning(xid)] == FATAL_XIDS


def test_an_nvlink_error_may_be_the_peers():
    assert "the link's other end" in xids.fatal_meaning(74).remedy


def test_no_recovery_action_makes_an_applications_xid_fatal():
    assert not any(
        xids.fatal_meaning(xid, action) for xid in APPLICATION_XIDS for action in range(8)
    )


@in_loop
async def test_a_fatal_xid_names_the_gpu_and_the_meaning(machine, found):
    async with watching(found) as heard:
        await until(lambda: machine.watched() == [0, 1, 2, 3])
        machine.xid(2, 48)
        assert await heard.of(2) == [2]
    finding = heard.faults[0][1]
    assert (finding.cause, finding.severity) == ("gpu-hardware-fault", "error")
    assert finding.message == f"GPU 2 ({found[2].id}) reported Xid 48: a double-bit ECC error."
    assert heard.stalls == []
    await until(lambda: machine.watched() == [])


@in_loop
async def test_application_xids_other_gpus_and_repeats_are_not_reported(machine, found):
    async with watching(found[:3]) as heard:
        await until(lambda: machine.watched() == [0, 1, 2])
        for xid in [*APPLICATION_XIDS, 999]:
            machine.xid(0, xid)
        for index in (3, 1, 1, 2):
            machine.xid(index, 79)
        assert await heard.of(2) == [1, 2]


@pytest.mark.parametrize("xid", [145, 154])
@pytest.mark.parametrize(
    ("action", "words"), [(1, "a reset"), (2, "a reboot"), (0, None), (4, None), (None, None)]
)
@in_loop
async def test_the_driver_decides_on_some_xids(machine, found, xid, action, words):
    async with watching(found[:2]) as heard:
        await until(lambda: machine.watched() == [0, 1])
        machine.change(0, recovery_action=action)
        machine.xid(0, xid)
        machine.xid(1, 79)
        assert await heard.of(1) == ([0, 1] if words else [1])
    assert not words or f"the driver asks for {words}" in heard.faults[0][1].message


@pytest.mark.parametrize(
    ("error", "words"), [("GPU_IS_LOST", "is lost"), ("RESET_REQUIRED", "until it is reset")]
)
@pytest.mark.parametrize("from_the_start", [True, False])
@in_loop
async def test_a_lost_gpu_is_reported_and_the_rest_stay_watched(
    machine, found, error, words, from_the_start
):
    async with watching(found) as heard:
        await until(lambda: from_the_start or 3 in machine.watched())
        machine.change(1, errors={"*": error})
        await heard.of(1)
        machine.xid(3, 95)
        assert await heard.of(3) == [1, 3]
    assert f"GPU 1 ({found[1].id})" in heard.faults[0][1].message
    assert words in heard.faults[0][1].message


@in_loop
async def test_a_gpu_that_the_driver_no_longer_lists_is_lost(machine, found):
    machine.set_gpus(3)
    async with watching(found) as heard:
        assert await heard.of(3) == [3]


@in_loop
async def test_a_gpu_without_events_is_still_seen_to_get_lost(machine, found):
    machine.change(0, errors={"nvmlDeviceRegisterEvents": "NOT_SUPPORTED"})
    async with watching(found) as heard:
        await until(lambda: machine.watched() == [1, 2, 3])
        machine.xid(1, 79)
        assert await heard.of(1) == [1]
        machine.lose(0)
        assert await heard.of(0) == [1, 0]


@in_loop
async def test_a_passing_error_condemns_nothing(machine, found):
    machine.change(0, errors={"*": "UNKNOWN"})
    async with watching(found) as heard:
        await until(lambda: machine.watched() == [1, 2, 3])
        machine.change(0, errors={})
        await until(lambda: machine.watched() == [0, 1, 2, 3])
    assert heard.faults == []


@pytest.mark.parametrize("call", ["nvmlInitWithFlags", "nvmlEventSetCreate", "nvmlEventSetWait_v2"])
@in_loop
async def test_it_starts_again_until_the_driver_works(machine, found, monkeypatch, call):
    starts = count_calls(monkeypatch, "nvmlInit")
    machine.fail(call, "UNKNOWN")
    async with watching(found) as heard:
        await until(lambda: len(starts) > 2)
        machine.fail(call, None)
        await until(lambda: machine.xid(1, 79) or heard.faults)
        assert await heard.of(1) == [1]


@in_loop
async def test_a_wait_that_fails_blames_only_the_lost_gpu(machine, found):
    async with watching(found) as heard:
        await until(lambda: 3 in machine.watched())
        machine.fail("nvmlEventSetWait_v2", "GPU_IS_LOST")
        machine.lose(2)
        assert await heard.of(2) == [2]


@in_loop
async def test_an_idle_watch_sleeps_in_the_driver(machine, found, monkeypatch):
    monkeypatch.setattr(gpu_watch, "LOOK_INTERVAL", 0.2)
    waits = count_calls(monkeypatch, "nvmlEventSetWait_v2")
    looks = count_calls(monkeypatch, "nvmlDeviceGetMemoryInfo")
    starts = count_calls(monkeypatch, "nvmlInit")
    async with watching(found[:1]):
        await until(lambda: len(waits) >= 3)
    assert len(starts) == 1
    assert len(waits) <= len(looks)


@in_loop
async def test_declared_gpus_are_not_asked_about(machine, monkeypatch):
    starts = count_calls(monkeypatch, "nvmlInit")
    earlier = set(threading.enumerate())
    async with watching(gpus.discover("gpu1", HostSettings(declared_gpus=("a",)))[0]) as heard:
        await asyncio.sleep(0)
        await until(lambda: set(threading.enumerate()) <= earlier)
    assert (starts, heard.faults) == ([], [])


@in_loop
async def test_a_call_that_hangs_is_reported_until_it_returns(machine, found, monkeypatch):
    monkeypatch.setattr(gpu_watch, "STALL_AFTER", 0.2)
    machine.set_hung(hung=True)
    async with watching(found) as heard:
        (finding,) = await until(lambda: heard.stalls)
        assert finding.cause == "gpu-driver-not-ready"
        machine.set_hung(hung=False)
        await until(lambda: heard.stalls[:2] == [finding, None])
        machine.xid(0, 79)
        assert await heard.of(0) == [0]


def test_a_call_that_hangs_does_not_keep_the_process_alive(machine):
    code = """
import asyncio
from trtd._host import gpu_watch
from trtd._planning.inventory import Gpu
async def main():
    stalled = asyncio.Queue()
    task = asyncio.create_task(gpu_watch.watch([Gpu(id="a", index=0)], print, stalled.put_nowait))
    print((await stalled.get()).cause)
gpu_watch.STALL_AFTER = 0.05
asyncio.run(main())
"""
    machine.set_hung(hung=True)
    argv = [sys.executable, "-c", code]
    done = subprocess.run(
        argv, env=os.environ | machine.env, capture_output=True, timeout=TIMEOUT, check=True
    )
    assert (done.stdout, done.stderr) == (b"gpu-driver-not-ready\n", b"")


@in_loop
async def test_a_fault_from_before_the_watch_is_found_by_its_recovery_action(machine, found):
    machine.change(0, recovery_action=3)
    machine.change(1, recovery_action=1)
    async with watching(found) as heard:
        assert await heard.of(1) == [1]
    assert "the driver asks for a reset" in heard.faults[0][1].message
