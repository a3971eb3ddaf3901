"""The lines of vLLM's log that trtd acts on."""

import re
from collections.abc import Sequence

from trtd._causes import Cause
from trtd._servers.interface import STICKY_CUDA_ERRORS, FatalLine

# Each line of a traceback has this prefix too.
_ERROR = re.compile(
    rb"(?:\(\w+ pid=\d+\) )*ERROR (?P<time>\d\d-\d\d \d\d:\d\d:\d\d) \[[\w./]+:\d+\] "
)
# A worker outlives an exception, and most exceptions fail only one call.
_STICKY = re.compile(STICKY_CUDA_ERRORS)
_WORKER_DIED = re.compile(r"\] Worker proc VllmWorker-(\d+) died unexpectedly \(exit code: (-?\d+)")


def _fatal(words: bytes, cause: Cause, rest: re.Pattern[bytes] = re.compile(rb"")) -> FatalLine:
    return FatalLine(_ERROR, words, cause, rest, time_format="%m-%d %H:%M:%S")


FATAL_LINES = (
    _fatal(b"WorkerProc failed to start.", Cause.MODEL_LOAD_FAILED),
    _fatal(b"EngineCore failed to start.", Cause.MODEL_LOAD_FAILED),
    _fatal(b"WorkerProc failed.", Cause.EXECUTOR_CRASHED),
    _fatal(b"EngineCore encountered a fatal error.", Cause.EXECUTOR_CRASHED),
    _fatal(b"torch.AcceleratorError: CUDA error: ", Cause.EXECUTOR_CRASHED, _STICKY),
    _fatal(b"RuntimeError: CUDA error: ", Cause.EXECUTOR_CRASHED, _STICKY),
)


def first_worker_death(lines: Sequence[str]) -> tuple[int, int] | None:
    matches = filter(None, map(_WORKER_DIED.search, lines))
    return next(((int(found[1]), int(found[2])) for found in matches), None)
