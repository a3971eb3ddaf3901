"""How a successor finds the keepers of earlier daemons, and reads their snapshots."""

import asyncio
import contextlib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trtd._aio import in_thread, with_timeout
from trtd._causes import Cause
from trtd._core import events
from trtd._findings import TrtdError, refusal
from trtd._host import peers
from trtd._host.process import Process
from trtd._planning.names import SHARED_MEMORY, Generation, Scratch, member_prefix
from trtd._runtime import faults, first_death, keeper, keeper_channel, manifest
from trtd._runtime.faults import LocalFault
from trtd._runtime.keeper_client import KeeperConnection
from trtd._runtime.launch_context import LaunchContext
from trtd._runtime.manifest import Manifest, Notes
from trtd._servers.registry import launcher_for
from trtd._spec.schema import Spec

# In seconds.
_ANSWER_DEADLINE = 5.0
_END_DEADLINE = 2.0  # after which the survey tells of ranks that are still ending


@dataclass(frozen=True, kw_only=True)
class RunningKeeper:
    """A running keeper with its snapshot, to which a Launch can attach."""

    context: LaunchContext
    log_folder: Path
    notes: Notes
    connection: KeeperConnection
    process: Process


async def find(
    spec: Spec, host: str, generation: Generation, run_folder: Path | None = None
) -> RunningKeeper | events.Faulted:
    """Return the generation's keeper. If there is none to attach to, clean up and return why.

    Raises TrtdError, and changes nothing, if this release cannot read the keeper's snapshot.
    """
    prefix, launcher = _prefix(spec, host, generation), launcher_for(spec)
    fault: LocalFault
    try:
        if kept := await _look(Path(prefix + keeper.SOCKET)):
            return kept
        fault = faults.of_unready_keeper(launcher)
    except asyncio.TimeoutError:
        fault = faults.of_unready_keeper(launcher)
    except FileNotFoundError:  # only a keeper that is killed leaves its socket behind
        scratch = Scratch.of(spec.path, host, generation)
        death = run_folder and first_death.take(first_death.journal_path(run_folder, scratch))
        fault = death or faults.of_lease(launcher)
    except OSError:
        fault = faults.of_keeper(launcher, None)
    await _end(prefix)
    return events.Faulted(generation, fault.finding, fault.weight, fault.rank, ago=fault.ago)


async def check(spec: Spec, host: str) -> None:
    """Raise TrtdError if this release cannot read the snapshot of one of the member's keepers."""
    for path in SHARED_MEMORY.glob(f"{member_prefix(spec.path, host)}*_{keeper.SOCKET}"):
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            if kept := await _look(path):
                kept.connection.close()
                kept.process.close()


async def end(spec: Spec, host: str, keep: Collection[Generation] = ()) -> None:
    """End the keepers of all other generations, of whatever version, and remove their files."""
    own = re.compile(rf"{member_prefix(spec.path, host)}g\d+_[0-9a-f]+_")
    found = filter(None, map(own.match, os.listdir(SHARED_MEMORY)))
    prefixes = {str(SHARED_MEMORY / each[0]) for each in found}
    await asyncio.gather(*map(_end, prefixes - {_prefix(spec, host, each) for each in keep}))


def _prefix(spec: Spec, host: str, generation: Generation) -> str:
    return str(SHARED_MEMORY / Scratch.of(spec.path, host, generation).prefix)


def _connect(path: Path) -> KeeperConnection:
    connection = KeeperConnection(path)
    if peers.of(connection.socket).user != os.geteuid():
        connection.close()
        raise PermissionError(path)
    return connection


async def _look(path: Path) -> RunningKeeper | None:
    """Return the keeper that listens there, or None if its launch was never prepared."""
    with contextlib.ExitStack() as opened:
        opened.callback((connection := _connect(path)).close)
        connection.send("look")
        if (snapshot := await with_timeout(connection.receive(), _ANSWER_DEADLINE)) is None:
            raise ConnectionError if path.exists() else FileNotFoundError  # noqa: ASYNC240
        for descriptor in snapshot["descriptors"]:
            opened.callback(os.close, descriptor)
        version = snapshot.get("version")
        if version not in range(keeper_channel.OLDEST_READ, keeper_channel.VERSION + 1):
            raise _unreadable(path, f"it has version {version}")
        if snapshot["manifest"] is None:
            return None
        try:
            launched = manifest.decode(snapshot["manifest"], Manifest)
            notes = manifest.decode(snapshot["notes"], Notes)
            context = manifest.context_of(launched)
        except msgspec.ValidationError as error:
            # Only the place, since the error's own words may quote a secret.
            place = str(error).partition(" - at ")[2] or "its top level"
            raise _unreadable(path, f"it differs at {place}") from None
        opened.pop_all()
    return RunningKeeper(
        context=context,
        log_folder=launched.log_folder,
        notes=notes,
        connection=connection,
        process=Process(snapshot["pid"], snapshot["descriptors"][0]),
    )


async def _end(prefix: str) -> None:
    with (
        contextlib.suppress(OSError, asyncio.TimeoutError),
        contextlib.closing(_connect(Path(prefix + keeper.SOCKET))) as connection,
    ):
        connection.send("end")
        await with_timeout(connection.receive(), _END_DEADLINE)  # it closes at its exit
    await in_thread(lambda: keeper.remove_files(prefix))


def _unreadable(path: Path, reason: str) -> TrtdError:
    return refusal(
        Cause.KEEPER_UNREADABLE,
        f"This release of trtd cannot read the keeper of the running ranks: {reason}.",
        "Go on with the release that launched them, or stop trtd and start it again, "
        "which loads the model anew.",
        str(path),
    )
