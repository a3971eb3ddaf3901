"""A host's last lines, which other hosts keep for the incident of its loss. These calls block."""

import contextlib
import glob
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._core.incidents import Incident
from trtd._daemon import records
from trtd._daemon.protocol import LastLines
from trtd._planning.names import short_hash

FOLDER = "last-lines"
KEPT = 64
_writing = threading.Lock()  # or two hosts' lines would both take the last place


class _Record(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1]
    last_lines: LastLines


def after(host: str, hosts: Sequence[str]) -> list[str]:
    """Return the other hosts, starting with the next in the list. The first ones get its lines."""
    place = hosts.index(host) if host in hosts else -1
    return [each for each in (*hosts[place + 1 :], *hosts[: place + 1]) if each != host]


def write(state_folder: Path, lines: LastLines) -> None:
    """Store the lines in place of the last of that host and generation, if the disk can."""
    with _writing, contextlib.suppress(OSError):  # the member warns of its state folder already
        _write(state_folder / FOLDER, lines)


def _write(folder: Path, lines: LastLines) -> None:
    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    path = folder / f"{short_hash(*map(str, _key(lines)))}.json"
    records.make_room(path, "*.json", KEPT)
    draft = folder / "draft"  # one name for all, so that killed daemons leave no more than one
    draft.write_bytes(msgspec.json.encode(_Record(version=1, last_lines=lines)))
    draft.replace(path)  # with no fsync, since a busy log changes it every second


def read(state_folder: Path) -> list[LastLines]:
    found = []
    for name in glob.glob(f"{FOLDER}/*.json", root_dir=state_folder):
        with contextlib.suppress(OSError, ValueError):
            found.append(records.read(state_folder / name, _Record).last_lines)
    return found


def are_wanted(incident: Incident) -> bool:
    """Whether the incident is the loss of a host, and has no lines yet."""
    return incident.fault.finding.cause == Cause.HOST_LOST and not incident.fault.lines


def added(incidents: Iterable[Incident], kept: Iterable[LastLines]) -> list[Incident]:
    """Return the incidents, each loss of a host with the newest lines that were kept of it."""
    newest = {_key(each): each.lines for each in sorted(kept, key=lambda each: each.at)}

    def completed(incident: Incident) -> Incident:
        fault, generation = incident.fault, incident.generation
        lines = newest.get((fault.host or "", generation.number, generation.head))
        if not (lines and are_wanted(incident)):
            return incident
        return msgspec.structs.replace(incident, fault=msgspec.structs.replace(fault, lines=lines))

    return list(map(completed, incidents))


def _key(lines: LastLines) -> tuple[str, int, str]:
    return lines.host, lines.generation.number, lines.generation.head
