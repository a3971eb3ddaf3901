"""Finds the cause of a failure in a log file, or in an incident's last lines."""

import functools
import itertools
import re
from collections.abc import Sequence

import msgspec

from trtd._causes import Cause
from trtd._core.incidents import Incident, Weight
from trtd._explain.causes import CAUSES
from trtd._explain.explanation import Explanation, explain, explain_text
from trtd._findings import Finding, refusal
from trtd._words import generation_name

_PIECE = 1 << 17
_NOT_TEXT = re.compile("[\x01-\x07\x0e-\x1a\x1c-\x1f\ufffd]")


def of_file(path: str) -> Sequence[Finding]:
    """Explain the log at `path`, or with "-" that on standard input."""
    name = "standard input" if path == "-" else path
    try:
        with open(
            0 if path == "-" else path, encoding="utf-8-sig", errors="replace", newline=""
        ) as file:
            first = file.read(_PIECE)
            _require_text(first, name)
            if len(first) < _PIECE and not first.strip():
                return [_empty(name)]
            rest = iter(functools.partial(file.read, _PIECE), "")
            found = explain_text(itertools.chain([first], rest))
    except OSError as error:
        remedy = "Give the path of a log that you may read, or pipe one in."
        raise refusal(
            Cause.LOG_UNREADABLE, f"The log cannot be read: {error.strerror}.", remedy, name
        ) from None
    return [msgspec.structs.replace(each, where=f"{name}, {each.where}") for each in found]


def _require_text(start: str, name: str) -> None:
    # A power cut leaves NULs in a log, so they do not count.
    if len(_NOT_TEXT.findall(start)) > len(start.replace("\0", "")) / 5:
        remedy = "Pipe its text in: `zcat FILE | trtctl explain`, or `journalctl --file FILE`."
        raise refusal(
            Cause.LOG_NOT_TEXT, "The file is compressed or binary, not text.", remedy, name
        )


def _empty(name: str) -> Finding:
    return Finding(
        cause=Cause.LOG_EMPTY,
        severity="warning",
        where=name,
        message="The log is empty.",
        remedy="Triton and MPI write to standard error: capture it too, with 2>&1.",
    )


def of_incident(incident: Incident) -> Sequence[Finding]:
    """Explain an incident.

    What trtd saw comes first, unless it saw only that a process ended and the lines say why.
    """
    fault = incident.fault
    generation = generation_name(incident.generation.number, incident.replica)
    whose = [] if fault.rank is None else [f"rank {fault.rank}"]
    where = ", ".join(filter(None, [generation, *whose, fault.host]))
    said = [
        msgspec.structs.replace(
            each,
            where=where,
            rank=fault.rank if each.rank is None else each.rank,
            host=each.host or fault.host,
        )
        for each in explain(fault.lines)
        if each.cause != Cause.LAUNCH_UNFINISHED  # trtd has seen how the launch ended
    ]
    seen = Explanation(
        **{**msgspec.structs.asdict(fault.finding), "where": where},
        line_number=None,
        line=None,
        rank=fault.rank,
        host=fault.host,
        certain=True,
    )
    if fault.weight > Weight.CRASH:
        return [seen, *(each for each in said if each.certain and each.cause != seen.cause)]
    known = [
        each
        for each in said
        if each.severity == "error"
        and each.cause != Cause.UNKNOWN
        and not CAUSES[each.cause].is_family
    ]
    named = any(each.cause == seen.cause for each in known)
    return [*known, *([] if named else [seen]), *(each for each in said if each not in known)]
