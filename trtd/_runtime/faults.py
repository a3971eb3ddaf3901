"""Describes a process's end or a fatal log line, and weighs it as the cause of an incident."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from trtd._causes import Cause
from trtd._core.incidents import Weight
from trtd._explain.causes import CAUSES
from trtd._explain.explanation import explain
from trtd._findings import Finding
from trtd._launchers.interface import Launcher
from trtd._runtime.log_follower import FatalMatch
from trtd._runtime.logs import rank_log
from trtd._servers.interface import LLM_API
from trtd._words import sentences

_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)
_READ_LOG = "Read the end of its log with `trtctl incidents show`."
_FIND_KILLER = "Find who killed it in the kernel's log: most often the host ran out of memory."
_ERROR = re.compile(r"^E\d{4} |\[ERROR\]|\w(Error|Exception): |^error: |Assertion|^trtd ")
_HARMLESS = re.compile(
    r"CudaDriverHelper|initialize NVML|cuda_memory_manager|metrics\.cc|unable to create stream"
)
_LOG_PREFIX = re.compile(
    r'^[EWI]\d{4} [\d:.]+ \d+ \S+\] "?|^(\(\w+ pid=\d+\) )+(ERROR [\d-]+ [\d:]+ \S+\] )?'
)
_QUOTE_LIMIT = 300
# Causes that are never taken from a log. trtd sees deaths itself. It also gives each shared-memory
# region a name of its own, so what looks like a collision is a lock whose holder has died.
_KNOWN_TO_TRTD = (Cause.RANK_KILLED, Cause.PYTHON_STUB_DEAD, Cause.SHM_NAME_COLLISION)


@dataclass(frozen=True)
class LocalFault:
    """Something that has gone wrong in a launch on this host. The heaviest becomes the cause."""

    finding: Finding
    weight: Weight
    rank: int | None
    log: str  # the name of the log that tells of it
    told_late: bool = False  # the log may get the reason only after the death
    is_worker: bool = False  # its log is shared, so a fatal line there may follow from its death
    # Only the log of the workers' parent says which of them ended first, or with what exit code.
    needs_logged_death: bool = False
    ago: float = 0.0  # in seconds, if it happened before this daemon attached


def of_server(rank: int, code: int | None, *, loading: bool = False) -> LocalFault:
    return _of_rank("server", rank, code, loading=loading)


def of_worker(rank: int, code: int | None, *, loading: bool = False) -> LocalFault:
    death = _of_rank("worker process", rank, code, loading=loading)
    return replace(death, is_worker=True, needs_logged_death=code is None)


def _of_rank(what: str, rank: int, code: int | None, *, loading: bool) -> LocalFault:
    message = f"The {what} of rank {rank} {_ended(code)}{_when(loading)}."
    if code in _FROM_OUTSIDE:
        return _fault(Cause.RANK_KILLED, message, _FIND_KILLER, Weight.KILLED, rank)
    if loading:
        return _fault(Cause.MODEL_LOAD_FAILED, message, _READ_LOG, Weight.CRASH, rank)
    return _fault(Cause.RANK_EXITED, message, _READ_LOG, Weight.CRASH, rank)


def of_vital_process(
    rank: int,
    owner: str,
    code: int | None,
    *,
    loading: bool = False,
    cause: Cause = Cause.PYTHON_STUB_DEAD,
) -> LocalFault:
    whose = f"{owner} on rank {rank}" if owner else f"a model on rank {rank}"
    message = f"The Python process of {whose} {_ended(code)}{_when(loading)}."
    if code in _FROM_OUTSIDE:
        return _fault(cause, message, _FIND_KILLER, Weight.KILLED, rank)
    if loading:  # a server whose model fails to load lets that model's stub end, and then says why
        failure = _fault(Cause.MODEL_LOAD_FAILED, message, _READ_LOG, Weight.CRASH, rank)
        return replace(failure, told_late=True)
    return _fault(cause, message, _READ_LOG, Weight.CRASH, rank)


def of_fatal_line(rank: int, fatal: FatalMatch, *, loading: bool = False) -> LocalFault:
    if fatal.cause is None:
        return replace(of_vital_process(rank, LLM_API, None, loading=loading), told_late=False)
    cause = Cause.MODEL_LOAD_FAILED if loading else fatal.cause
    remedy = CAUSES[cause].remedy if cause in CAUSES else _READ_LOG
    message = f"Rank {rank} logged a fatal error{_when(loading)}."
    return _fault(cause, message, remedy, Weight.CRASH, rank)


def of_wrapper(rank: int, launcher: Launcher, *, dismissed: bool) -> LocalFault:
    """Describe the end of a rank's wrapper. `dismissed` means that the launcher ended it."""
    if dismissed:
        return _fault(
            Cause.RANK_ABORTED,
            f"{launcher.title} ended rank {rank}.",
            _READ_LOG,
            Weight.SECONDARY,
            rank,
        )
    # Not KILLED, since on a busy host the launcher's SIGKILL can overtake its SIGTERM.
    message = f"The trtd process that held the place of rank {rank} in {launcher.title} was killed."
    return _fault(Cause.RANK_ABORTED, message, _FIND_KILLER, Weight.CRASH, rank)


def of_launcher(
    launcher: Launcher, process: str, code: int, *, before_ranks: bool = False
) -> LocalFault:
    """Describe the exit of a launcher's process. Unless it was killed, it follows another fault."""
    finding = launcher.explain_exit(process, _ended(code), before_ranks=before_ranks)
    if code not in _FROM_OUTSIDE:
        return LocalFault(finding, Weight.SECONDARY, None, process)
    remedy = finding.remedy if before_ranks else _FIND_KILLER
    return LocalFault(msgspec.structs.replace(finding, remedy=remedy), Weight.KILLED, None, process)


def of_failed_start(name: str, error: str) -> LocalFault:
    finding = Finding(
        cause=Cause.LAUNCH_FAILED,
        message=f"The program for {name} cannot be started: {error}.",
        remedy="Check that it is still there, and the host's memory and limits.",
    )
    return LocalFault(finding, Weight.CRASH, None, name)


def unprepared(error: Exception) -> Finding:
    """Describe an unexpected exception in a launch's preparation."""
    return Finding(
        cause=Cause.LAUNCH_FAILED,
        message=f"The launch cannot be prepared: {type(error).__name__}: {error}.",
        remedy="Check the host's memory and limits, and the traceback in trtd's log.",
    )


def of_keeper(launcher: Launcher, code: int | None) -> LocalFault:
    message = f"The trtd process that parents this host's ranks {_ended(code)}."
    finding = Finding(cause=Cause.KEEPER_DEAD, message=message, remedy=_FIND_KILLER)
    return LocalFault(finding, Weight.KILLED, None, launcher.remote_process)


def of_unready_keeper(launcher: Launcher) -> LocalFault:
    message = "A new daemon found no keeper that was ready to hand the ranks over."
    remedy = "Find why the daemon ended in trtd's log, and whether someone stopped the keeper."
    finding = Finding(cause=Cause.KEEPER_DEAD, message=message, remedy=remedy)
    return LocalFault(finding, Weight.LOST, None, launcher.remote_process)


def of_lease(launcher: Launcher) -> LocalFault:
    message = "No daemon worked on this host for too long, so the keeper has ended the ranks."
    remedy = "Find why the daemon crashed or stood still in trtd's log."
    finding = Finding(cause=Cause.LEASE_EXPIRED, message=message, remedy=remedy)
    return LocalFault(finding, Weight.LOST, None, launcher.remote_process)


def of_frozen(rank: int, what: str) -> LocalFault:
    message = f"No token came, and {what} of rank {rank} is stopped, by a signal or a debugger."
    remedy = "Find who stopped it. `trtctl logs --state` has what was saved of it."
    return _fault(Cause.INFERENCE_HANG, message, remedy, Weight.LOST, rank)


def of_hang(rank: int) -> LocalFault:
    """Describe a hung rank. It is reported only if `with_proven_cause` finds a cause."""
    message = f"No token came, and rank {rank} has logged an error."
    return _fault(Cause.INFERENCE_HANG, message, _READ_LOG, Weight.LOST, rank)


def with_first_error(fault: LocalFault, lines: Sequence[str]) -> LocalFault:
    """Add the cause or the first error from the log, unless the process was killed."""
    if fault.weight > Weight.CRASH:
        return fault
    if explained := with_proven_cause(fault, lines):
        return explained
    errors = (line for line in lines if _ERROR.search(line) and not _HARMLESS.search(line))
    if (first := next(errors, None)) is None:
        return fault
    return _continued(fault, f"Its first error: {_quote(first)}")


def with_fatal_error(fault: LocalFault, said: Sequence[str], lines: Sequence[str]) -> LocalFault:
    """Add a closer cause if the log proves one, or else quote the fatal line.

    `said` starts with the fatal line, and `lines` are the log's last.
    """
    for evidence in (said, lines):
        explained = with_proven_cause(fault, evidence)
        if explained and explained.finding.cause not in (
            fault.finding.cause,
            Cause.EXECUTOR_CRASHED,
        ):
            return explained
    return _continued(fault, f"Its log says: {_quote(said[0])}")


def with_proven_cause(fault: LocalFault, lines: Sequence[str]) -> LocalFault | None:
    """Return the fault with the cause that the log's first error proves, or None."""
    found = next((each for each in explain(lines) if each.severity == "error"), None)
    if found is None or not found.certain or found.cause in _KNOWN_TO_TRTD:
        return None
    finding = msgspec.structs.replace(fault.finding, cause=found.cause, remedy=found.remedy)
    text = f"{found.message} Its log says: {_quote(found.line or '')}"
    return _continued(replace(fault, finding=finding), text)


def _quote(line: str) -> str:
    return _LOG_PREFIX.sub("", line).partition("\\n")[0].rstrip('"').strip()[:_QUOTE_LIMIT]


def _continued(fault: LocalFault, text: str) -> LocalFault:
    message = sentences(fault.finding.message, text)
    return replace(fault, finding=msgspec.structs.replace(fault.finding, message=message))


def _fault(cause: Cause, message: str, remedy: str, weight: Weight, rank: int) -> LocalFault:
    return LocalFault(
        Finding(cause=cause, message=message, remedy=remedy), weight, rank, rank_log(rank)
    )


def _when(loading: bool) -> str:
    return " while loading" if loading else ""


def _ended(code: int | None) -> str:
    if code is None:
        return "has ended"
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
