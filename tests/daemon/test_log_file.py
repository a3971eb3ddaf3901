"""The copy of a daemon's log in its state folder."""

import asyncio
import threading

from tests.host.support import TIMEOUT, in_loop, until
from trtd._daemon import log_file


@in_loop
async def test_the_last_flush_waits_for_a_write_that_is_under_way(tmp_path, monkeypatch):
    begun, may_end, append = threading.Event(), threading.Event(), log_file._append

    def slow_at_first(path, lines):
        if not begun.is_set():
            begun.set()
            may_end.wait(TIMEOUT)
        append(path, lines)

    monkeypatch.setattr(log_file, "_append", slow_at_first)
    monkeypatch.setattr(log_file, "_FLUSH_SECONDS", TIMEOUT)
    log = log_file.LogFile()
    keeping = asyncio.create_task(log.keep(tmp_path))
    log.add("Stopping.")
    await until(begun.is_set)
    keeping.cancel()
    await asyncio.wait([keeping])

    flushing = asyncio.create_task(log.flush())
    for _ in range(20):  # more turns than it takes to find that no line waits
        await asyncio.sleep(0)
    assert not flushing.done()
    log.add("Stopped.")
    may_end.set()
    await flushing
    assert (tmp_path / log_file.NAME).read_text() == "Stopping.\nStopped.\n"
