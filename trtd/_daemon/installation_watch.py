"""Warns while the trtd that is installed is not the one that this daemon runs."""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trtd._aio import in_thread
from trtd._causes import Cause
from trtd._findings import Finding
from trtd._host import builds
from trtd._host.builds import Build

LOOK_INTERVAL = 2.0
_LOOKS_PER_RETRY = 15  # before a trtd that failed to run is tried again


async def watch(program: Path, warn: Callable[[str, Finding | None], None]) -> None:
    """Keep comparing `program` with the running code. Run it only if its files have changed."""
    running = await in_thread(builds.running)
    known = await in_thread(partial(builds.stamp, Path(sys.argv[0])))
    installed: Build | str = running
    looks = 0
    while True:
        stamp, looks = await in_thread(partial(builds.stamp, program)), looks + 1
        if stamp != known or (isinstance(installed, str) and looks >= _LOOKS_PER_RETRY):
            known, looks = stamp, 0
            installed = await in_thread(partial(builds.of_command, program))
            warn("installation", difference(running, installed, program))
        await asyncio.sleep(LOOK_INTERVAL)


def difference(running: Build, installed: Build | str, program: Path) -> Finding | None:
    """Return the warning, if any. `installed` is a build, or why the program names none."""
    if installed == running:
        return None
    if isinstance(installed, Build):
        message = f"The daemon runs trtd {running}, but {installed} is installed."
        remedy = "Once all hosts have the same, run `trtctl restart-daemon`. The ranks serve on."
    else:
        message = f"The daemon runs trtd {running}, and {program} cannot replace it: {installed}."
        remedy = "Repair that installation, since the next start of this member runs it."
    return Finding(
        cause=Cause.INSTALLED_TRTD_DIFFERS, severity="warning", message=message, remedy=remedy
    )
