"""A clock for real daemons, which a test can hurry while it only waits for a timeout to pass.

    clock = DaemonClock(deployment)  # before the start
    status = deployment.start().serving()
    with clock.hurried():
        ...

Triton and MPI keep the real time, so to a hurried daemon they seem slower than they are. Run as a
script, this is `trtd` on such a clock.
"""

import asyncio
import contextlib
import dataclasses
import importlib
import json
import mmap
import os
import selectors
import struct
import sys
import time
from pathlib import Path
from time import monotonic

from trtd._supervisor import protocol, supervisor

# The most at which trtd still allows the response counter the real time that it needs to publish.
SPEED = 3
# Triton takes seconds to end once its last client has gone. With these constants it gets none.
QUICK_STOP = {"trtd._core.config.DRAIN_MARGIN": 0.1}
QUICK_SURVEYS = {"trtd._core.member.surveys.INTERVAL": 0.3}
_SETTING = struct.Struct("dd")  # a real time, and the speed from then on
_SIZE = 64 * _SETTING.size
_NOTICE = 0.02  # real seconds within which every daemon takes up a new speed


class DaemonClock:
    def __init__(self, deployment, constants=None):
        """`constants` gives other values to constants of trtd, by their full names, in order."""
        path = deployment.folder / f"{deployment.spec.stem}.clock"
        path.write_bytes(bytes(_SIZE))
        self._speeds = _Speeds(path)
        deployment.trtd = [deployment.python, __file__, str(path), json.dumps(constants or {})]

    def now(self):
        return self._speeds.at(monotonic())[0]

    def after(self, seconds):
        """Return a condition that holds once so many of the daemons' seconds have passed."""
        end = self.now() + seconds
        return lambda: self.now() >= end

    @contextlib.contextmanager
    def hurried(self, speed=SPEED):
        self._speeds.add(speed)
        try:
            yield
        finally:
            self._speeds.add(1)


class _Speeds:
    """Every change of speed so far, in a file that the test and all its daemons map."""

    def __init__(self, path):
        with open(path, "r+b") as file:
            self._shared = mmap.mmap(file.fileno(), _SIZE)
        self._count = 0

    def add(self, speed):
        _SETTING.pack_into(self._shared, self._count * _SETTING.size, monotonic() + _NOTICE, speed)
        self._count += 1

    def at(self, real):
        """Return the daemons' time at that real time, and its speed."""
        gained, speed = 0, 1
        for since, later_speed in _SETTING.iter_unpack(self._shared):
            if not later_speed or since > real:
                break
            gained += (later_speed - speed) * (real - since)
            speed = later_speed
        return real + gained, speed


def _follow(speeds):
    """Give the clock to the event loop and to trtd. `threading` and `subprocess` keep their own."""
    latest = 0

    def now():
        nonlocal latest
        latest = max(latest, speeds.at(monotonic())[0])  # a change may have been written late
        return latest

    class Selector(selectors.DefaultSelector):
        def select(self, timeout=None):
            wait = _NOTICE if timeout is None else timeout / speeds.at(monotonic())[1]
            return super().select(min(wait, _NOTICE))

    asyncio.events.new_event_loop = lambda: asyncio.SelectorEventLoop(Selector())
    time.monotonic = now


def _convert_the_kernels_times(speeds):
    """A stop asks the kernel for how long each connection has been quiet."""
    from trtd._servers.triton import idle_connections

    def is_idle(traffic, inner=idle_connections.is_idle, **facts):
        real = monotonic()
        sent, received = (
            round(1000 * (speeds.at(real)[0] - speeds.at(real - ms / 1000)[0]))
            for ms in (traffic.ms_since_sent, traffic.ms_since_received)
        )
        converted = dataclasses.replace(traffic, ms_since_sent=sent, ms_since_received=received)
        return inner(converted, **facts)

    idle_connections.is_idle = is_idle


def _set(constants, prefix):
    for full_name, value in constants.items():
        if full_name.startswith(prefix):
            module, _, name = full_name.rpartition(".")
            assert hasattr(importlib.import_module(module), name), full_name
            setattr(sys.modules[module], name, value)


def _run_trtd(path, constants, *words):
    if protocol.VARIABLE not in os.environ:  # it keeps the real time, and runs this script again
        _set(json.loads(constants), "trtd._supervisor.")
        sys.exit(supervisor.run())
    speeds = _Speeds(Path(path))
    _follow(speeds)
    _set(json.loads(constants), "")
    _convert_the_kernels_times(speeds)

    from trtd._cli.trtd import main

    main(words, prog_name="trtd")


if __name__ == "__main__":
    _run_trtd(*sys.argv[1:])
