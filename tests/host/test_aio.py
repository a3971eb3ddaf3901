import asyncio
import contextlib
import gc
import threading

import pytest

from tests.host.support import TIMEOUT, in_loop, until
from trtd._aio import RepeatedCall, in_thread, with_timeout
from trtd._findings import ConditionError, Finding

LATE = Finding(cause="host-stalled", message="It is late.", remedy="Wait.")


class Gated:
    """A call that waits for its gate, and returns how many calls there have been."""

    def __init__(self):
        self.gate = threading.Event()
        self.threads = []

    def __call__(self):
        self.threads.append(threading.current_thread())
        self.gate.wait()
        return len(self.threads)

    async def finish(self):
        self.gate.set()
        await until(lambda: self.threads and not self.threads[-1].is_alive())
        await asyncio.sleep(0)  # its result is on its way through the loop


@in_loop
async def test_a_call_runs_in_a_thread_that_cannot_keep_the_process_alive():
    assert (await in_thread(threading.current_thread)).daemon


def test_a_call_may_outlive_its_loop():
    call = Gated()

    async def start():
        in_thread(call)
        await until(lambda: call.threads)

    asyncio.run(start())
    errors = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading, "excepthook", errors.append)
        call.gate.set()
        call.threads[0].join()
    assert errors == []


@in_loop
async def test_each_run_makes_a_new_call_after_an_error_too():
    texts = ["1", "x", "3"]
    job = RepeatedCall(lambda: int(texts.pop(0)), TIMEOUT, LATE)
    assert await job.run() == 1
    with pytest.raises(ValueError, match="'x'"):
        await job.run()
    assert await job.run() == 3


@in_loop
async def test_a_late_call_is_not_doubled_and_its_result_is_not_lost():
    call = Gated()
    job = RepeatedCall(call, 0.01, LATE)
    for _ in range(3):
        with pytest.raises(ConditionError) as caught:
            await job.run()
        assert caught.value.findings == (LATE,)
    await call.finish()
    assert await job.run() == 1


@in_loop
async def test_the_result_of_a_cancelled_run_is_not_passed_off_as_fresh():
    call = Gated()
    job = RepeatedCall(call, TIMEOUT, LATE)
    running = asyncio.create_task(job.run())
    await until(lambda: call.threads)
    running.cancel()
    await call.finish()
    assert await job.run() == 2


@pytest.mark.parametrize("turns", range(5))
@pytest.mark.parametrize("error", [None, OSError()])
@in_loop
async def test_a_cancellation_that_comes_as_the_work_ends_is_not_lost(turns, error):
    loop, unheard = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: unheard.append(context))
    work = loop.create_future()

    async def going_on():
        with contextlib.suppress(OSError):
            await with_timeout(work, TIMEOUT)
        await loop.create_future()

    task = asyncio.create_task(going_on())
    await asyncio.sleep(0)
    work.set_exception(error) if error else work.set_result(None)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=TIMEOUT)
    assert task.cancelled()
    task = work = None
    gc.collect()
    assert unheard == []


@pytest.mark.parametrize("is_late", [True, False])
@in_loop
async def test_work_that_is_late_or_no_longer_wanted_has_cleaned_up_before_the_wait_ends(is_late):
    steps = []

    async def work():
        try:
            steps.append("begun")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")

    waiting = asyncio.create_task(with_timeout(work(), 0.01 if is_late else None))
    await until(lambda: steps)
    if not is_late:
        waiting.cancel()
    with pytest.raises(asyncio.TimeoutError if is_late else asyncio.CancelledError):
        await waiting
    assert steps == ["begun", "cleaned up"]


@in_loop
async def test_work_that_ends_in_time_gives_its_result_or_its_error():
    assert await with_timeout(in_thread(lambda: 7), TIMEOUT) == 7
    with pytest.raises(ValueError, match="'x'"):
        await with_timeout(in_thread(lambda: int("x")), TIMEOUT)
