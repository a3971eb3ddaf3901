"""Follows a rank's log for its first fatal line, and tells one from a prompt that quotes it."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from trtd._causes import Cause
from trtd._servers.interface import FatalLine

_CHUNK = 256 << 10
_LINE_LIMIT = 8 << 10  # of a longer line, only the start is searched
_EXCERPT = 32 << 10
_COLOURS = re.compile(rb"(?:\x1b\[[\d;]*[A-Za-z])*")
_CLOCK_SLACK = timedelta(seconds=5)
_ZONE_STEP, _WIDEST_ZONES = timedelta(minutes=15), timedelta(hours=27)


@dataclass(frozen=True)
class FatalMatch:
    """A fatal line that a log has had."""

    cause: Cause | None  # as in FatalLine
    lines: tuple[str, ...]  # the line from its prefix on, and those after it, such as a traceback


@dataclass(frozen=True, kw_only=True)
class TextOrigin:
    """Who wrote some text of a log and when, by which a real line is told from a quoted one."""

    rank: int
    loading: bool
    written_after: datetime  # in this process's time zone
    written_before: datetime
    same_zone: bool = True  # the rank has no TZ of its own
    earlier: bytes = b""  # the log's last whole lines before the text


def find(text: bytes, table: Sequence[FatalLine], origin: TextOrigin) -> FatalMatch | None:
    """Return the first fatal line in `text`, which holds only whole lines."""
    firsts = ((next(_starts(text, entry, origin), None), entry) for entry in table)
    found = [(start, entry.cause) for start, entry in firsts if start is not None]
    if not found:
        return None
    start, cause = min(found, key=lambda each: each[0])
    end = max(text.rfind(b"\n", start, start + _EXCERPT), text.find(b"\n", start))
    return FatalMatch(cause, tuple(text[start:end].decode(errors="replace").split("\n")))


def _starts(text: bytes, entry: FatalLine, origin: TextOrigin) -> Iterator[int]:
    """Yield where each genuine line of this entry starts."""
    end = 0
    while (words := text.find(entry.words, end)) >= 0:
        line, end = text.rfind(b"\n", 0, words) + 1, text.index(b"\n", words)
        prefix = _prefix(text, line, words, entry)
        rest = words + len(entry.words)
        if not prefix or not entry.rest.match(text, rest, min(end, rest + _LINE_LIMIT)):
            continue
        stamp = prefix.groupdict().get("time")
        if _is_genuine(stamp, entry.time_format, origin) or _is_announced(
            text, line, entry, origin
        ):
            yield prefix.start()


def _is_announced(text: bytes, line: int, entry: FatalLine, origin: TextOrigin) -> bool:
    """Whether the entry's announcement, with a current time, comes shortly before `line`."""
    if entry.announced_by is None:
        return False
    recent = (origin.earlier + text[max(line - _EXCERPT, 0) : line])[-_EXCERPT:]
    return next(_starts(recent, entry.announced_by, origin), None) is not None


def _prefix(text: bytes, line: int, words: int, entry: FatalLine) -> re.Match[bytes] | None:
    """Match the logger's prefix at the line's start, or after an unfinished progress bar."""
    colours = _COLOURS.match(text, line, words)
    if whole := entry.prefix.fullmatch(text, colours.end() if colours else line, words):
        return whole
    bar = text.rfind(b"\r", line, words)
    if bar >= 0 and b"%|" in text[bar:words]:
        return next((m for m in entry.prefix.finditer(text, bar, words) if m.end() == words), None)
    return None


def _is_genuine(stamp: bytes | None, time_format: str, origin: TextOrigin) -> bool:
    """Whether the logger wrote the line, and not a client: a prompt may quote a whole log.

    No prompt comes before the model has loaded, and only rank 0 gets them as text. A quoted line
    has the time of the log that it was copied from.
    """
    if origin.loading:
        return True
    if stamp is None:
        return origin.rank > 0
    text = stamp.decode()
    if "%Y" not in time_format:
        text, time_format = f"{origin.written_before.year} {text}", f"%Y {time_format}"
    try:
        time = datetime.strptime(text, time_format)
    except ValueError:
        return False
    late = time - (origin.written_after - _CLOCK_SLACK)
    if not origin.same_zone and abs(late) < _WIDEST_ZONES:
        late %= _ZONE_STEP
    return timedelta() <= late <= origin.written_before - origin.written_after + 2 * _CLOCK_SLACK


@dataclass(frozen=True)
class Position:
    """How far a log is known to have no fatal line."""

    offset: int  # of the start of a line
    at: float  # in Unix time. What follows the offset was written later


class LogFollower:
    """Reads what is added to one rank's log. Its methods block, and any thread may call them."""

    def __init__(
        self,
        log: Path,
        rank: int,
        table: Sequence[FatalLine],
        *,
        is_loading: Callable[[], bool],
        same_zone: bool = True,
        start: Position | None = None,
    ) -> None:
        self.log = log
        self.position = start or Position(0, datetime.now().timestamp())
        self._rank = rank
        self._table = table
        self._is_loading = is_loading
        self._same_zone = same_zone
        self._lock = threading.Lock()
        self._offset = self.position.offset
        self._unfinished = b""  # the last line so far
        self._earlier = b""  # the whole lines before it, up to _EXCERPT bytes
        self._read_at = datetime.fromtimestamp(self.position.at)
        self._found: FatalMatch | None = None

    def look(self) -> FatalMatch | None:
        """Return the first fatal line that the log has had by now."""
        with self._lock, contextlib.suppress(OSError), self.log.open("rb") as file:
            self._catch_up(file)
        return self._found

    def empty(self) -> None:
        """Truncate the log, after searching all that it held. Raises OSError."""
        with self._lock, self.log.open("rb+") as file:
            self._catch_up(file)
            file.seek(self._offset)
            last = file.read()
            file.truncate(0)
            self._offset = 0
            self._search(last)

    def _catch_up(self, file: BinaryIO) -> None:
        now, size = datetime.now(), os.fstat(file.fileno()).st_size
        if size < self._offset:  # someone else has emptied it
            self._offset, self._unfinished = 0, b""
        if self._offset and not (self._earlier or self._unfinished):  # it goes on from another
            file.seek(start := max(self._offset - _EXCERPT, 0))
            self._earlier = file.read(self._offset - start)
        file.seek(self._offset)
        while data := file.read(min(_CHUNK, size - self._offset)):
            self._offset += len(data)
            self._search(data)
        self._read_at = now
        if not self._found:
            self.position = Position(max(self._offset - len(self._unfinished), 0), now.timestamp())

    def _search(self, data: bytes) -> None:
        if self._found:
            return
        whole, newline, unfinished = (self._unfinished + data).rpartition(b"\n")
        if len(unfinished) > _LINE_LIMIT:  # a progress bar starts again at each carriage return
            unfinished = unfinished[max(unfinished.rfind(b"\r"), 0) :][:_LINE_LIMIT]
        self._unfinished = unfinished
        origin = TextOrigin(
            rank=self._rank,
            loading=self._is_loading(),
            written_after=self._read_at,
            written_before=datetime.now(),
            same_zone=self._same_zone,
            earlier=self._earlier,
        )
        self._earlier = (self._earlier + whole + newline)[-_EXCERPT:]
        self._found = find(whole + newline, self._table, origin)
