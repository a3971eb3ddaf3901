"""Stops a whole deployment: through one of its members, or as a Slurm job."""

import contextlib
from pathlib import Path

import msgspec

from trtd._api import daemons
from trtd._api.polling import Deadline, Narrator, pause, silent, without_repeats
from trtd._api.waiting import WaitResult
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._daemon.client import NoDaemonError
from trtd._daemon.protocol import Status, StopProgress
from trtd._findings import TrtdError
from trtd._host import folders
from trtd._slurm import service
from trtd._slurm.job_client import ENDED, JobClient
from trtd._slurm.policy import ORPHAN_GRACE_SECONDS
from trtd._spec.hostlist import fold

_JOB_POLL_SECONDS = 0.25
_EXIT_SECONDS = 5.0  # for the last member to exit, once it has given the result
_OF_OPEN_PORTS = (Cause.HOST_ABSENT, Cause.DAEMON_SILENT)
_OVER = StopProgress(has_begun=True, has_told_all=True, is_over=True, stopping=(), findings=())


def stop(
    spec: str, timeout: float | None, *, wait: bool = True, say: Narrator = silent
) -> WaitResult:
    """Let requests finish, and end every member. Without `wait`, return once all have been told."""
    deadline, say = Deadline(timeout), without_repeats(say)
    try:
        daemon = daemons.find(spec)
    except NoDaemonError:
        status = daemons.statuses(spec)[0]
        if status.state != "stopped" or not daemons.has_spec(spec):
            raise
        say("No member runs.")
        return WaitResult([status], succeeded=True)
    member = _StoppingMember(spec, daemon)
    while True:
        progress = member.progress()
        if progress.is_over and not progress.findings:
            _await_exit(spec, daemon.status)
        say(summary := _sentence(progress))
        is_done = progress.is_over or (progress.has_told_all and not wait)
        if is_done or deadline.has_passed:
            break
        pause()
    status = Status(
        state="unknown" if progress.findings else "stopping" if progress.stopping else "stopped",
        summary=summary,
        findings=progress.findings,
        deployment=daemon.status.deployment,
        spec=daemon.status.spec,
        host=None,
    )
    return WaitResult([status], succeeded=is_done and not progress.findings, timed_out=not is_done)


def stop_job(
    job: JobClient, timeout: float | None, *, wait: bool = True, say: Narrator = silent
) -> WaitResult:
    """Ask a Slurm job and the rest of its chain to let requests finish and end, and wait."""
    deadline, say = Deadline(timeout), without_repeats(say)
    jobs = service.Chain(job.number)
    while True:
        # Each time anew, since a requeue brings another folder, and a submission another job.
        live = jobs.live()
        for each, status in live:
            service.ask_to_stop(each, status)
        status = live[0][1] if live else jobs.client(job.number).look()[1]
        if status.state != "serving":
            say(status.summary)
        if status.state in ENDED or not wait:
            return WaitResult([status], succeeded=True)
        if deadline.has_passed:
            return WaitResult([status], timed_out=True)
        if deadline.elapsed >= 3 * ORPHAN_GRACE_SECONDS:
            for each, _ in live:
                each.cancel_if_orphaned()
        pause(_JOB_POLL_SECONDS)


class _StoppingMember:
    """The member that stops the others. If its daemon is lost, the next that answers takes over."""

    def __init__(self, spec: str, daemon: daemons.Daemon) -> None:
        self._spec, self._daemon = spec, daemon
        self._has_begun = False

    def progress(self) -> StopProgress:
        """Begin the stop unless this daemon has, and return how far it has come."""
        if self._has_begun:
            try:
                if (progress := self._ask(protocol.GetStop())).has_begun:
                    return progress
                return self._ask(protocol.StartStop())  # a successor, which knows nothing of it
            except TrtdError:
                if not self._find_another():
                    return _OVER
        self._has_begun = True
        return self._ask(protocol.StartStop())

    def _ask(self, request: protocol.OfStop) -> StopProgress:
        return self._daemon.client.ask(request, StopProgress, self._daemon.status.host)

    def _find_another(self) -> bool:
        """Turn to any member that still runs. Return False if all have ended."""
        try:
            self._daemon = daemons.find(self._spec)
        except NoDaemonError as error:
            # Hosts that have answered before are behind no firewall, so their refusals count.
            if all(each.cause == Cause.NO_DAEMON for each in error.findings):
                return False
            lost = msgspec.structs.replace(
                error.findings[0],
                message="The daemon that was stopping the members has gone, and some may run on.",
                remedy="Run this again, where a daemon runs or the key can be read.",
            )
            raise TrtdError(lost, *error.findings[1:]) from error
        return True


def _await_exit(spec: str, status: Status) -> None:
    """Wait until the last member has gone, or a start that follows would find it still running."""
    deadline = Deadline(_EXIT_SECONDS)
    while not deadline.has_passed and _may_run(spec):
        pause()
    if status.is_remote:
        marker = folders.stop_marker(Path(status.spec))
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _may_run(spec: str) -> bool:
    """Whether a member answers, or a host keeps its ports open."""
    with contextlib.suppress(TrtdError):
        try:
            daemons.find(spec)
        except NoDaemonError as error:
            return any(each.cause in _OF_OPEN_PORTS for each in error.findings)
    return True


def _sentence(progress: StopProgress) -> str:
    if progress.stopping:
        return f"Stopping on {fold(progress.stopping)}."
    return "The other members have stopped." if progress.findings else "All members have stopped."
