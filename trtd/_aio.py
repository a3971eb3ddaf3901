"""asyncio helpers: threads for calls that may block for ever, and tasks that cannot fail unseen.

NVML, network file systems and name look-ups can all block for ever.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, Generic, TypeVar

from trtd._findings import ConditionError, Finding

T = TypeVar("T")


def in_thread(function: Callable[[], T]) -> "asyncio.Future[T]":
    """Run a function in a thread of its own.

    Unlike with asyncio.to_thread, a call that never returns does not keep the process alive.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def deliver(setter: Callable[..., None], value: object) -> None:
        if not future.done():
            setter(value)

    def work() -> None:
        outcome: tuple[Callable[..., None], object]
        try:
            outcome = future.set_result, function()
        except Exception as error:  # noqa: BLE001 - whoever awaits the future gets it
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, *outcome)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return future


async def with_timeout(work: Awaitable[T], seconds: float | None) -> T:
    """Return the work's result, or cancel it after those seconds and raise asyncio.TimeoutError.

    Before Python 3.12, asyncio.wait_for ignores a cancellation that comes just as the work ends.
    A task that loops would then go on for ever, and so would the stop that waits for it.
    """
    inner = asyncio.ensure_future(work)
    # The error of a caller that is cancelled goes to nobody, and asyncio is not to log it.
    inner.add_done_callback(lambda _: inner.cancelled() or inner.exception())
    try:
        await asyncio.wait([inner], timeout=seconds)
    finally:
        if is_unfinished := inner.cancel():
            await asyncio.wait([inner])
    if is_unfinished and inner.cancelled():
        raise asyncio.TimeoutError
    return inner.result()


class RepeatedCall(Generic[T]):
    """A call that is made again and again, with a deadline. One that hangs is never doubled."""

    def __init__(self, function: Callable[[], T], deadline: float, if_late: Finding) -> None:
        self._function = function
        self._deadline = deadline
        self._if_late = if_late
        self._pending: asyncio.Future[T] | None = None
        self._was_late = False

    async def run(self) -> T:
        """Return the call's result, or raise ConditionError if it is late.

        A late result goes to the next run, or a call that is always slow would never give one.
        """
        if self._pending is None or (self._pending.done() and not self._was_late):
            self._pending = in_thread(self._function)
        pending = self._pending
        self._was_late = False
        await asyncio.wait([pending], timeout=self._deadline)
        if not pending.done():
            self._was_late = True
            raise ConditionError(self._if_late)
        return pending.result()


Work = Coroutine[Any, Any, None]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # before a task that has failed is started again


class Tasks:
    """A group of tasks. `on_crash` gets every exception that ends one, and decides what follows."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self.on_crash = on_crash
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Work) -> "asyncio.Task[None]":
        """Run it once. Use this where a failure costs one answer, or a deadline makes it good."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def supervise(self, work: Callable[[], Work]) -> "asyncio.Task[None]":
        """Run it until it returns or is cancelled, starting it again after each failure."""
        return self.start(self._until_done(work))

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Treat an exception in the block as that of a task, and go on after the block."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the owner decides
            self.on_crash(error)

    async def cancel(self) -> None:
        running = list(self._running)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _until_done(self, work: Callable[[], Work]) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self.reporting():
                await work()
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_crash(error)
