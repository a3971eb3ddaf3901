"""Finds the death that came first in the journal that a keeper has left at the end of its lease."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from trtd._planning.names import Scratch
from trtd._runtime import faults, keeper_reports, manifest
from trtd._runtime.faults import LocalFault
from trtd._runtime.manifest import Notes
from trtd._servers.interface import LLM_API


def journal_path(run_folder: Path, scratch: Scratch) -> Path:
    return run_folder / f"{scratch.prefix}journal.json"


def take(path: Path) -> LocalFault | None:
    """Remove the journal, and return the death of a rank that it shows before the lease's end."""
    with contextlib.suppress(OSError, ValueError, LookupError):  # the lease is then the cause
        text = path.read_text()
        path.unlink()
        left = json.loads(text)
        passed = time.monotonic() - left["at"]
        reports = (keeper_reports.read({**each, "descriptors": []}) for each in left["reports"])
        death = _first(filter(None, reports), manifest.decode(left["notes"], Notes))
        return death and replace(death, ago=death.ago + passed)
    return None


def _first(reports: Iterable[keeper_reports.Report], notes: Notes) -> LocalFault | None:
    if notes.expects_deaths or notes.expects_worker_deaths:
        return None
    describers: dict[int, Callable[..., LocalFault]] = {}  # by pid
    for report in reports:
        match report:
            case keeper_reports.Started(rank=rank, pids=(server, *launchers)):
                describers[server] = partial(faults.of_server, rank)
                for pid in launchers:
                    describers[pid] = partial(faults.of_vital_process, rank, LLM_API)
            case keeper_reports.Watched(role=role, pids=(pid,)):
                describers[pid] = (
                    partial(faults.of_worker, role.rank)
                    if role.is_worker
                    else partial(faults.of_vital_process, role.rank, role.owner, cause=role.cause)
                )
            case keeper_reports.Exits(codes=codes):
                deaths = (
                    describers[pid](code, loading=not notes.has_loaded) for pid, code in codes
                )
                return replace(max(deaths, key=lambda each: each.weight), ago=report.ago)
            case keeper_reports.WrapperEnded():  # the launcher has ended the ranks here
                break
    return None
