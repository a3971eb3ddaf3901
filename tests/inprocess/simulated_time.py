"""An event loop with a clock of its own, which hurries whenever the process has nothing to do.

The clock moves only while the loop waits and all other threads sleep, and by no more than the loop
meant to wait. So a slow machine, a slow disk or a thread that gets no core makes no timeout pass.
"""

import asyncio
import contextlib
import contextvars
import os
import selectors
import sys
import threading
import time
from pathlib import Path

SPEED = 20  # seconds of this clock in a real one, at most
_IDLE_WAIT, _BUSY_WAIT = 0.002, 0.005  # real seconds between two looks at the other threads
_TURN = 1e-5  # what a turn of the loop takes, so that no two have the same time


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _HurryingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def unhurried(self, function):
        """Return the function, with the clock at a standstill while it waits for a process."""

        def call(*arguments, **options):
            self._clock.holds.append(None)
            try:
                return function(*arguments, **options)
            finally:
                self._clock.holds.pop()

        return call


class _HurryingSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = time.monotonic()
        self.holds = []

    def select(self, timeout=None):
        self.now += _TURN
        if (events := super().select(0)) or timeout == 0:
            return events
        is_idle = not self.holds and _other_threads_sleep()
        wait = _IDLE_WAIT if is_idle else _BUSY_WAIT
        if events := super().select(wait):
            return events
        if is_idle and _other_threads_sleep():
            self.now += wait * SPEED if timeout is None else min(wait * SPEED, timeout)
        return []


def _other_threads_sleep():
    """Whether none runs, waits for a core or waits for the disk. ZeroMQ's own threads count."""
    for thread in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with contextlib.suppress(OSError):  # it has ended
            stat = Path(f"/proc/self/task/{thread}/stat").read_bytes()
            if not stat.rpartition(b") ")[2].startswith(b"S"):
                return False
    return True


class SimulatedTime:
    """Stands in for the module `time`, with the loop's clock."""

    def __init__(self, loop):
        self._loop = loop
        self._epoch = time.time() - loop.time()

    def __getattr__(self, name):
        return getattr(time, name)

    def monotonic(self):
        return self._loop.time()

    def time(self):
        return self._epoch + self._loop.time()

    def sleep(self, seconds):
        nobodys = contextvars.Context()  # or a daemon's death would cut its threads' sleep short
        nobodys.run(asyncio.run_coroutine_threadsafe, asyncio.sleep(seconds), self._loop).result()

    def install(self, monkeypatch):
        """Put it in place of `time` in each module of trtd that has been imported."""
        for name, module in list(sys.modules.items()):
            if name.startswith("trtd.") and vars(module).get("time") is time:
                monkeypatch.setattr(module, "time", self)
