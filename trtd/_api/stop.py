"""Stops a whole deployment, through one of its members."""

import time

import msgspec

from trtd._api import daemons, waiting
from trtd._api.waiting import POLL_SECONDS, Deadline, Narrator, WaitResult
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._daemon.client import NoDaemonError
from trtd._daemon.protocol import Status, StopProgress
from trtd._findings import TrtdError, refusal
from trtd._spec.hostlist import fold


def stop(
    spec: str, timeout: float | None, *, wait: bool = True, say: Narrator = waiting.silent
) -> WaitResult:
    """Let requests finish, and end every member. Without `wait`, return once all have been told."""
    deadline, said = Deadline(timeout), ""
    try:
        daemon = daemons.connect(spec)
    except NoDaemonError:
        status = daemons.statuses(spec)[0]
        if status.state != "stopped" or not daemons.has_spec(spec):
            raise
        say("No member runs.")
        return WaitResult([status], succeeded=True)
    progress = _ask(daemon, protocol.StartStop())
    while not (progress.is_over or deadline.has_passed or (progress.has_told_all and not wait)):
        if (sentence := _sentence(progress)) != said:
            say(said := sentence)
        time.sleep(POLL_SECONDS)
        progress = _ask(daemon, protocol.GetStop())
    say(summary := _sentence(progress))
    status = Status(
        state="unknown" if progress.findings else "stopping" if progress.stopping else "stopped",
        summary=summary,
        findings=progress.findings,
        deployment=daemon.status.deployment,
        spec=daemon.status.spec,
        host=None,
    )
    is_done = progress.is_over or (progress.has_told_all and not wait)
    return WaitResult([status], succeeded=is_done and not progress.findings, timed_out=not is_done)


def _ask(daemon: daemons.Daemon, request: protocol.OfStop) -> StopProgress:
    host = daemon.status.host or ""
    try:
        progress = daemon.client.ask(request, StopProgress, host)
    except NoDaemonError as error:
        remedy = "Run this again, where a daemon runs or the key can be read."
        raise TrtdError(msgspec.structs.replace(error.findings[0], remedy=remedy)) from error
    if not progress.has_begun:
        message = "This host's daemon has restarted, and may not have told all members to stop."
        raise refusal(Cause.DAEMON_RESTARTED, message, "Run this again.", host)
    return progress


def _sentence(progress: StopProgress) -> str:
    if progress.stopping:
        return f"Stopping on {fold(progress.stopping)}."
    return "The other members have stopped." if progress.findings else "All members have stopped."
