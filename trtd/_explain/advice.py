"""Words a finding from its cause, the error's own text, its subsystem and any version mismatch."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from trtd._causes import Cause
from trtd._explain import stacks
from trtd._explain.causes import CAUSES
from trtd._explain.known_errors import KNOWN_ERRORS
from trtd._explain.known_errors.entry import KnownError
from trtd._explain.locations import Location
from trtd._explain.subsystems import SUBSYSTEMS, Subsystem
from trtd._words import one_line

_SOURCE_FILE = re.compile(r"(?:[\w-]{1,60}/){0,2}[\w-]{1,80}\.(?:cc|cpp|cuh|cu|hpp|h|c|py)\b")
_NAMES = re.compile(r"\S*/\S*|'[^' ]*'")  # of a user's files and models
_NEW_RECORD = re.compile(
    r"\d\d:\d\d:\d\d|NCCL (?:INFO|WARN)|\[(?:INFO|WARNING|ERROR|[IWE])\]|Traceback|Error: |-{20}"
    r'|File "|0x[0-9a-f]{6}'
)
_VERBS = (
    "set|unset|disable|enable|try|use|check|consider|install|upgrade|update|increase|decrease"
    "|reduce|lower|make sure|ensure|run|rerun|pass|add|remove|rebuild|specify|verify|provide"
)
_ADVICE = re.compile(
    rf"(?:^(?:{_VERBS.title()}|Make sure)|\b[Pp]lease,? (?:{_VERBS})"
    rf"|^(?:If|To|For|Otherwise|You)\b.{{0,160}}?\b(?:{_VERBS}|setting)) .*"
)
_PARAGRAPH = re.compile(rf"\n\n|\n(?=(?:{_VERBS.title()}) )")
_NO_ADVICE = ("TORCH_USE_CUDA_DSA", "report", "For more", "for more", "to see all help")
_LAST_RESORT = "If it persists, see that all parts are of one release, and try a later one."
_MOST_LINES, _MOST_SENTENCES, _LONGEST_SENTENCE = 12, 2, 250
# Mismatched versions are harmless in many logs, so they are named only beside these causes.
_NCCL_CAUSES = (Cause.NCCL_FAILED, Cause.NVLS_UNAVAILABLE, Cause.NCCL_CUMEM_HOST_FAILED)
_ENGINE_CAUSES = (
    *(
        Cause.ASSERTION_FAILED,
        Cause.TENSORRT_ERROR,
        Cause.RANK_SEGFAULT,
        Cause.RANK_CRASHED,
        Cause.MODEL_LOAD_FAILED,
    ),
    *(Cause.EXECUTOR_CRASHED, Cause.ENGINE_VERSION_MISMATCH),
)
_NCCL = re.compile(r"NCCL version (\d{1,3})\.(\d{1,3})\.\d{1,3}\+cuda(\d{1,3})\.(\d{1,2})")
_DRIVER = re.compile(r"cudaDriverVersion (\d{1,2})0(\d)0\b")
_PORT = re.compile(r"\[\d{1,3}\]([a-z]{2,20})\w{0,30}:\d{1,2}/(IB|RoCE)")
_RELEASE = r"(\d{1,3}\.\d{1,3}\.[\w.]{1,30})"
_ENGINE = re.compile(rf"Engine version {_RELEASE} found")
_RUNTIME = re.compile(rf"TensorRT.LLM version: {_RELEASE}")
_CHOOSES_ITS_GID = (2, 21)  # NCCL, from this release on


def message_and_remedy(cause: Cause, location: Location, setup: str) -> tuple[str, str]:
    """Return the message and the remedy for a cause that was found at this location.

    `setup` has the log's lines on versions and adapters.
    """
    info = CAUSES[cause]
    is_general = info.is_family or cause in (Cause.EXECUTOR_CRASHED, Cause.UNKNOWN)
    traceback = stacks.python_frames(location) if is_general else []
    known = _known_error(cause, location, traceback)
    needs_subsystem = is_general and not (known and known.is_complete)
    subsystem = _subsystem(cause, location, traceback) if needs_subsystem else None
    messages, remedies = [info.message], []
    if known:
        messages.append(known.message)
        remedies.append(known.remedy)
    if subsystem:
        messages.append(f"The error arose in {subsystem.name}.")
        remedies.append(subsystem.remedy)
    if traceback:
        messages.append(_last_frame(traceback[0]))
    hides_its_reason = cause == Cause.NCCL_FAILED and "NCCL WARN" not in location.line
    if cause == Cause.EXECUTOR_CRASHED or (not known and (not subsystem or hides_its_reason)):
        remedies.append(info.remedy)
    elif not known:
        remedies.append(_LAST_RESORT)
    for mismatch in _mismatches(cause, location.line, setup):
        messages.append(mismatch.message)
        remedies.append(mismatch.remedy)
    if stated := _stated_remedy(location):
        remedies.append(f'The log itself says: "{stated}"')
    return one_line(" ".join(messages)), one_line(" ".join(remedies))


def _known_error(
    cause: Cause, location: Location, traceback: list[stacks.PythonFrame]
) -> KnownError | None:
    """Return the first entry of the tables that fits. For a bare `assert`, its code counts."""
    asserts = [frame.code for frame in traceback[:1] if "assert " in frame.code]
    goes_on = cause == Cause.MPI_ERROR or location.line.endswith(":")
    more = _message_rows(location)[1:] if goes_on else []
    text = " ".join(["", location.line, *more, *asserts]).lower()
    around = f"{location.before}{location.full_line}{location.after}".lower()
    return next((each for each in KNOWN_ERRORS if each.fits(cause, text, around)), None)


def _subsystem(
    cause: Cause, location: Location, traceback: list[stacks.PythonFrame]
) -> Subsystem | None:
    for text in map(str.lower, _origin_clues(cause, location, traceback)):
        for subsystem in SUBSYSTEMS:
            if any(keyword in text for keyword in subsystem.keywords):
                return subsystem
    return None


def _origin_clues(
    cause: Cause, location: Location, traceback: list[stacks.PythonFrame]
) -> Iterator[str]:
    """Yield the texts that may show where the error arose, innermost first.

    Only the ends of paths count, since a user's folders may be called anything.
    """
    if cause == Cause.MPI_ERROR:
        yield " ".join(_message_rows(location))
    elif cause in (Cause.NCCL_FAILED, Cause.RANK_SEGFAULT, Cause.RANK_CRASHED) or stacks.is_frame(
        location.line
    ):
        yield location.line
    else:
        yield from _SOURCE_FILE.findall(location.full_line.partition("\\n")[0])
    if cause == Cause.NCCL_FAILED and "NCCL WARN" not in location.line:
        yield from stacks.nccl_trace_before(location)
    yield from (frame.text for frame in stacks.frames_after(location) if ".py(" not in frame.text)
    for frame in traceback:
        yield f"{'/'.join(frame.path.split('/')[-4:])} {frame.function}"
    yield _NAMES.sub(" ", location.line)


def _last_frame(frame: stacks.PythonFrame) -> str:
    name = "/".join(frame.path.split("/")[-3:])
    _, asserts, claim = frame.code.partition("assert ")
    code = f": `{asserts}{claim.strip()[:_LONGEST_SENTENCE]}`" if asserts else ""
    return f"The last frame is {name[-_LONGEST_SENTENCE:]}, line {frame.line_number}{code}."


def _message_rows(location: Location) -> list[str]:
    """Return the line and its continuation lines, without their launcher's prefix."""
    rows = location.full_line.split("\\n")
    fields = location.full_line.split(":")[:-1]
    for row in location.after.split("\n")[1:_MOST_LINES]:
        pairs = zip(fields, row.split(":")[:-1], strict=False)
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
        rest = row.split(":", len(list(shared)))[-1]
        if _NEW_RECORD.search(rest):
            break
        rows.append(rest.strip())
    return rows


def _stated_remedy(location: Location) -> str:
    """Return the sentences of the program's message that tell its user what to do."""
    paragraphs = _PARAGRAPH.split("\n".join(_message_rows(location)))
    sentences = (
        sentence
        for paragraph in paragraphs
        for sentence in re.split(r"(?<=[.!?]) (?=[A-Z])", " ".join(paragraph.split()))
    )
    found = (match[0] for each in sentences if (match := _ADVICE.search(each)))
    useful = [
        each.rstrip('"| ')
        for each in dict.fromkeys(found)
        if len(each) <= _LONGEST_SENTENCE and not any(text in each for text in _NO_ADVICE)
    ]
    return " ".join(useful[:_MOST_SENTENCES])


class _Mismatch(NamedTuple):
    message: str
    remedy: str


def _mismatches(cause: Cause, line: str, setup: str) -> Iterator[_Mismatch]:
    """Yield the mismatches of versions and adapters in `setup` that could explain the error."""
    if cause in _NCCL_CAUSES and "cuda" in line.lower():
        yield from _driver_is_older(setup)
    if cause == Cause.RDMA_PATH_FAILED:
        yield from _adapters_differ(setup)
        yield from _gid_is_forced(setup)
    if cause in _ENGINE_CAUSES:
        yield from _releases_differ(setup)


def _driver_is_older(setup: str) -> Iterator[_Mismatch]:
    nccl, driver = _NCCL.search(setup), _DRIVER.search(setup)
    if nccl and driver and (int(nccl[3]), int(nccl[4])) > (int(driver[1]), int(driver[2])):
        has = f"{driver[1]}.{driver[2]}"
        yield _Mismatch(
            f"NCCL was built for CUDA {nccl[3]}.{nccl[4]}, and the driver has {has}.",
            f"Upgrade the driver, or use an NCCL built for CUDA {has}.",
        )


def _adapters_differ(setup: str) -> Iterator[_Mismatch]:
    kinds = sorted({f"{name} ({layer})" for name, layer in _PORT.findall(setup)})
    if len(kinds) > 1:
        yield _Mismatch(
            f"NCCL uses adapters of several kinds: {', '.join(kinds)}.",
            "Name only those of the GPUs' fabric in NCCL_IB_HCA.",
        )


def _gid_is_forced(setup: str) -> Iterator[_Mismatch]:
    nccl = _NCCL.search(setup)
    if nccl and (int(nccl[1]), int(nccl[2])) >= _CHOOSES_ITS_GID and "NCCL_IB_GID_INDEX" in setup:
        yield _Mismatch(
            "NCCL_IB_GID_INDEX is set, though this NCCL finds the index itself.",
            "Try with NCCL_IB_GID_INDEX unset.",
        )


def _releases_differ(setup: str) -> Iterator[_Mismatch]:
    engine, runtime = _ENGINE.search(setup), _RUNTIME.search(setup)
    if engine and runtime and engine[1] != runtime[1]:
        yield _Mismatch(
            f"The engine is of TensorRT-LLM {engine[1]}, and the runtime of {runtime[1]}.",
            f"Rebuild the engine with {runtime[1]}, or serve it with {engine[1]}.",
        )
