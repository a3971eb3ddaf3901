"""The output of each generation's processes on this host. Every function here may block."""

import contextlib
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from trtd._runtime.log_follower import LogFollower

MAX_BYTES = 16 << 20  # of a log, and as much again of its older part
KEPT_GENERATIONS = 10
_ROOM = 1 << 20  # needed at a launch
_LATE_BYTES = 1 << 20
_FOLDER = re.compile(r"g(\d+)")


def rank_log(rank: int) -> str:
    return f"rank{rank}"


def state_log(rank: int) -> str:
    return f"rank{rank}-state"


def root_of(state_folder: Path, replica: int | None) -> Path:
    """Return where a member keeps its generations' logs, or those of one replica."""
    return state_folder / ("logs" if replica is None else f"replicas/{replica}/logs")


def folder_of(root: Path, generation: int) -> Path:
    return root / f"g{generation}"


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.log"


def of_launcher(folder: Path) -> list[Path]:
    """Return the logs that are no rank's. A host has one, once the launcher has started there."""
    return sorted(log for log in _sizes(folder) if not log.name.startswith("rank"))


def older_part(log: Path) -> Path:
    return log.with_suffix(".old")


def generations(root: Path) -> list[int]:
    found = (_FOLDER.fullmatch(entry.name) for entry in root.glob("g*"))
    return sorted(int(each[1]) for each in found if each)


def share(folder: Path, ranks: range) -> None:
    """Make the log of the first of these ranks that of the others too. Raises OSError."""
    for rank in ranks[1:]:
        path_of(folder, rank_log(rank)).symlink_to(path_of(Path(), rank_log(ranks[0])))


def create(root: Path, generation: int, names: Iterable[str]) -> Path:
    """Make room for a generation's logs, and make them. Raises OSError."""
    root.mkdir(mode=0o750, parents=True, exist_ok=True)
    # By age, since numbers start again on hosts that have all lost their state.
    older = sorted((folder_of(root, n) for n in generations(root)), key=os.path.getmtime)
    folder = folder_of(root, generation)
    for old in (*older[: 1 - KEPT_GENERATIONS], folder):
        shutil.rmtree(old, ignore_errors=True)
    folder.mkdir(mode=0o750)
    for name in names:
        path_of(folder, name).touch(mode=0o640)
    if shutil.disk_usage(folder).free < _ROOM:
        shutil.rmtree(folder)
        raise OSError(0, "No space left on device")
    return folder


def save(folder: Path, name: str, text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not hold up a restart
        path_of(folder, name).write_bytes(text.encode()[:MAX_BYTES])


def cap(folder: Path, followers: Iterable[LogFollower] = ()) -> dict[Path, int]:
    """Move each full log aside, and return the logs' sizes.

    Writers keep their files open, so a full log is copied and emptied.
    """
    found = _sizes(folder)
    emptiers = {each.log: each.empty for each in followers}
    for log, size in found.items():
        if size > MAX_BYTES:
            with contextlib.suppress(OSError):
                _move_aside(log, emptiers.get(log, partial(os.truncate, log, 0)))
                found[log] = 0
    return found


def _move_aside(log: Path, empty: Callable[[], None]) -> None:
    with contextlib.suppress(OSError), log.open("rb") as file, older_part(log).open("wb") as older:
        file.seek(-MAX_BYTES, os.SEEK_END)
        older.write(file.read(MAX_BYTES))
        older.write(file.read(_LATE_BYTES))  # what came during the copy
    empty()


def tail(log: Path, limit: int) -> list[str]:
    """Return the whole lines in the last `limit` bytes, even if `cap` has just moved them aside."""
    data = _last_bytes(log, limit)
    return data.decode(errors="replace").splitlines()[len(data) == limit :]


def whole_tail(log: Path, limit: int) -> str:
    """Return the lines of `tail`, but no last one that is unfinished, and may hold half a secret.

    They stay one text: Python would keep the memory of thousands of small strings.
    """
    data = _last_bytes(log, limit)
    whole = io.BytesIO(data[: data.rfind(b"\n") + 1])
    with io.TextIOWrapper(whole, encoding="utf-8", errors="replace") as text:
        if len(data) == limit:
            text.readline()  # which has lost its start
        return text.read()


def tail_since(log: Path, limit: int, start: int) -> list[str]:
    """Return what `tail` does, but no line from before the log had the size `start`."""
    with contextlib.suppress(OSError):
        if start and 0 <= (new := log.stat().st_size - start) < limit:
            return read_from(log, start, new + 1, is_over=True)[0].splitlines()
    return tail(log, limit)


def read_from(log: Path, offset: int, limit: int, *, is_over: bool = False) -> tuple[str, int]:
    """Return whole lines from an offset, and the offset after them. Raises OSError."""
    with log.open("rb") as file:
        if 0 <= offset <= os.fstat(file.fileno()).st_size:  # or else it has been emptied since
            file.seek(offset)
        start, data = file.tell(), file.read(limit)
    # A secret is found only in a whole line. One longer than the limit is passed over.
    whole = data if is_over and len(data) < limit else data[: data.rfind(b"\n") + 1]
    return whole.decode(errors="replace"), start + (len(whole) or len(data) // limit * limit)


def _sizes(folder: Path) -> dict[Path, int]:
    try:
        return {log: log.stat().st_size for log in folder.glob("*.log") if not log.is_symlink()}
    except OSError:
        return {}


def _last_bytes(log: Path, limit: int) -> bytes:
    data = b""
    for part in (log, older_part(log)):
        with contextlib.suppress(OSError):
            data = _end(part, limit - len(data)) + data
    return data


def _end(log: Path, limit: int) -> bytes:
    with log.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - limit, 0))
        return file.read(limit)
