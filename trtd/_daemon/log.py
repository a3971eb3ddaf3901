"""The daemon's log: one plain sentence for each change, or the same as JSON."""

import contextlib
import contextvars
import logging
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from trtd._causes import Cause
from trtd._core.view import View
from trtd._findings import Finding
from trtd._spec.schema import CopySettings
from trtd._supervisor.log import SYSLOG_PRIORITIES, is_journal
from trtd._words import one_line, sentences

logger = structlog.get_logger()
# Gets a copy of each line, as text with its time, whatever the log's own format is.
copy_to: contextvars.ContextVar[Callable[[str], None]] = contextvars.ContextVar("copy_to")

_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "note": logging.INFO}
_lines: "queue.Queue[bytes | None]" = queue.Queue(10_000)
_FLUSH_SECONDS = 2.0
_FORGET_AFTER = 30.0  # a finding that comes and goes with each attempt is said once


@contextlib.contextmanager
def configured(*, as_json: bool) -> Iterator[None]:
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
        pass_on_copy,
    ]
    if as_json:
        processors += [
            structlog.contextvars.merge_contextvars,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(),
        ]
    else:
        processors.append(_sentence)
    structlog.configure(processors=[*processors, _enqueue])
    writer = threading.Thread(target=_write_lines, daemon=True)
    writer.start()
    try:
        yield
    finally:
        with contextlib.suppress(queue.Full):
            _lines.put_nowait(None)
            writer.join(_FLUSH_SECONDS)


def finding(found: Finding, replica: int | None = None) -> None:
    level = _LEVELS[found.severity]
    say(str(found), replica, level=level, cause=found.cause, remedy=found.remedy)


def say(text: str, replica: int | None, *, level: int = logging.INFO, **facts: object) -> None:
    """Log a line, which names the replica that it concerns if there is one."""
    if replica is None:
        logger.log(level, text, **facts)
    else:
        logger.log(level, f"Replica {replica}: {text}", replica=replica, **facts)


def internal_error(error: BaseException) -> Finding:
    """Log an exception of trtd's own with its traceback, and return the finding for it."""
    logger.error("trtd has hit a fault of its own.", exc_info=error)
    return Finding(
        cause=Cause.INTERNAL_ERROR,
        message=one_line(f"trtd has hit a fault of its own: {error!r}."),
        remedy="Report it, with the traceback in the daemon's log.",
    )


def origin(error: BaseException) -> str:
    """Return an exception's kind and the line that raised it, by which a repeat is known."""
    places = traceback.walk_tb(error.__traceback__)
    lines = [f"{frame.f_code.co_filename}:{number}" for frame, number in places]
    return " ".join([type(error).__name__, *lines[-1:]])


class Narrator:
    """Logs each new summary of the status, and each new finding."""

    def __init__(self) -> None:
        self._news: object = None
        self._said: dict[Finding, float] = {}

    def tell(self, view: View, now: float, *, is_brief: bool = False) -> None:
        """With `is_brief`, a summary is new only if it counts other replicas or another rollout."""
        for found in view.findings:
            # That a host is absent is in the summary while it matters.
            repeats_summary = found.cause == Cause.HOST_ABSENT and view.state == "waiting"
            if found not in self._said and not repeats_summary:
                finding(found)
        recent = {each: at for each, at in self._said.items() if now - at < _FORGET_AFTER}
        self._said = recent | dict.fromkeys(view.findings, now)
        news = (
            (view.ready_replicas, view.wanted_replicas, view.rollout) if is_brief else view.summary
        )
        if news != self._news:
            self._news = news
            logger.info(view.summary, state=view.state, generation=view.generation)


class CopyNarrator:
    """Logs each new summary of the copies on this host, with the number of its replica."""

    def __init__(self) -> None:
        self._summaries: dict[str, str] = {}

    def tell(self, copies: Mapping[CopySettings, View]) -> None:
        for copy, view in copies.items():
            # Without a head, a copy only says that it waits for one.
            if view.head and view.summary != self._summaries.get(copy.id):
                self._summaries[copy.id] = view.summary
                say(view.summary, copy.replica, state=view.state, generation=view.generation)
        for ended in self._summaries.keys() - {copy.id for copy in copies}:
            del self._summaries[ended]


def pass_on_copy(_: WrappedLogger, level: str, event: EventDict) -> EventDict:
    if receiver := copy_to.get(None):
        receiver(_text(level, event, for_journal=False))
    return event


def _sentence(_: WrappedLogger, level: str, event: EventDict) -> str:
    return _text(level, event, for_journal=is_journal())


def _text(level: str, event: EventDict, *, for_journal: bool) -> str:
    text = sentences(*filter(None, [event["event"], event.get("remedy")]))
    text = one_line(text + (f" [{event['cause']}]" if "cause" in event else ""))
    if for_journal:
        text = f"<{SYSLOG_PRIORITIES[level]}>{text}"
    else:
        text = f"{time.strftime('%F %T')} {'' if level == 'info' else level + ': '}{text}"
    return "\n".join(filter(None, [text, event.get("exception")]))


def _enqueue(_: WrappedLogger, __: str, line: object) -> EventDict:
    """Hand a line to the writing thread, or drop it: a stalled reader must not hold the loop."""
    with contextlib.suppress(queue.Full):
        _lines.put_nowait(f"{line}\n".encode(errors="backslashreplace"))
    raise structlog.DropEvent


def _write_lines() -> None:
    while (line := _lines.get()) is not None:
        with contextlib.suppress(OSError):  # a full disk, or a closed terminal
            os.write(2, line)
