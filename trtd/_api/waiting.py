"""Waits until a deployment serves, and knows when further waiting is of no use."""

import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from trtd._api import daemons
from trtd._api.daemons import Deployment
from trtd._causes import Cause
from trtd._daemon.protocol import Status
from trtd._findings import Finding
from trtd._slurm.job_client import ENDED, JobClient
from trtd._spec.locate import is_name

POLL_SECONDS = 0.1
MAX_CRASHES = 2  # of the daemon, during a wait that fails fast
MAX_FAILED_LAUNCHES = 3  # in a row, likewise
_STARTUP_SECONDS = 3.0  # in which a new daemon removes the record of the last refusal
_UNIT_POLL_SECONDS = 0.5
_SYSTEMCTL_SECONDS = 10.0

Narrator = Callable[[str], None]  # gets a sentence at each step


def silent(_: str) -> None:
    """Narrate nothing."""


class Deadline:
    """The end of a wait, counted from now. With None for `seconds`, it never comes."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._started = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def has_passed(self) -> bool:
        return self.seconds is not None and self.elapsed >= self.seconds


@dataclass(frozen=True)
class WaitResult:
    """How a wait ended, with the last status of each deployment that it waited for."""

    statuses: list[Status]
    succeeded: bool = False
    timed_out: bool = False
    failure: Finding | None = None  # why a wait that fails fast gave up


@dataclass(frozen=True)
class UnitState:
    """What systemd says of the unit that runs a deployment's daemon."""

    name: str
    has_ended: bool  # and no start is queued
    restarts: int

    @property
    def see_journal(self) -> str:
        return f"See `journalctl -u {self.name}` on this host."


class FailureWatch:
    """Judges from successive looks whether a deployment keeps failing. trtd never gives up."""

    def __init__(self) -> None:
        self._first_failures: int | None = None
        self._first_restarts: int | None = None

    def judge(self, status: Status, unit: UnitState | None) -> Finding | None:
        """Return the reason to give up. Only what fails after the first look counts."""
        if unit:
            if self._first_restarts is None:
                self._first_restarts = unit.restarts
            if unit.has_ended and status.host is None:
                message = "This host's trtd has ended, and systemd is not starting it."
                return Finding(cause=Cause.NO_DAEMON, message=message, remedy=unit.see_journal)
            if unit.restarts >= self._first_restarts + MAX_CRASHES:
                message = "This host's trtd crashes again and again."
                return Finding(cause=Cause.MEMBER_DIED, message=message, remedy=unit.see_journal)
        if status.head is None:  # only a head knows the count
            return None
        if self._first_failures is None:
            self._first_failures = status.failures
        if status.failures >= max(MAX_FAILED_LAUNCHES, self._first_failures + 1):
            message = f"{status.failures} launches in a row have failed. {status.summary}"
            remedy = "`trtctl incidents` lists them. trtd goes on trying."
            return Finding(cause=Cause.NOT_LAUNCHED, message=message, remedy=remedy)
        return None


def wait(
    spec: Deployment,
    timeout: float | None,
    *,
    after: int = 0,
    for_daemon: bool = False,
    fail_fast: bool = False,
    one_launch: bool = False,
    say: Narrator = silent,
) -> WaitResult:
    """Wait until a generation above `after` serves, or with `for_daemon` until a daemon answers.

    A refusal, or a job's end, always ends the wait. With `fail_fast`, so does a deployment that
    keeps failing. With `one_launch`, so does anything but a launch under way on a running daemon.
    """
    deadline, said, spec = Deadline(timeout), "", daemons.resolved(spec)
    watch, unit, next_unit_look = FailureWatch(), None, 0.0
    while True:
        if fail_fast and deadline.elapsed >= next_unit_look:
            unit, next_unit_look = _unit_state(spec), deadline.elapsed + _UNIT_POLL_SECONDS
        found = daemons.statuses(spec)
        status = daemons.most_urgent(found)
        if status.summary != said:
            say(said := status.summary)
        is_new = all(each.generation > after for each in found if each.host)
        if (status.state == "serving" and is_new) or (for_daemon and status.host):
            return WaitResult(found, succeeded=True)
        if fail_fast and (failure := watch.judge(status, unit)):
            return WaitResult(found, failure=failure)
        if deadline.has_passed:
            failure = _too_late(status, unit, deadline) if fail_fast else None
            return WaitResult(found, timed_out=True, failure=failure)
        # While systemd starts the daemon, any refusal on record is an earlier daemon's.
        is_starting = unit is not None and not unit.has_ended
        if (one_launch and _has_launch_failed(status, after)) or (
            not is_starting and _will_never_serve(spec, status, deadline)
        ):
            return WaitResult(found)
        time.sleep(POLL_SECONDS)


def _too_late(status: Status, unit: UnitState | None, deadline: Deadline) -> Finding:
    message = f"Gave up after {deadline.seconds:g} s. {status.summary}"
    remedy = unit.see_journal if unit else "Follow it with `trtctl status --watch`."
    return Finding(cause=Cause.NOT_LAUNCHED, message=message, remedy=remedy)


def _has_launch_failed(status: Status, after: int) -> bool:
    has_incident = status.last_incident is not None and status.last_incident.generation > after
    has_ended = status.host is None and status.state != "unknown"  # a silent one may be restarting
    return has_incident or has_ended or status.lacks_its_files


def _will_never_serve(spec: Deployment, status: Status, deadline: Deadline) -> bool:
    if isinstance(spec, JobClient) and status.host is None and status.state in ENDED:
        return True
    is_unheard_of = isinstance(spec, str) and status.host is None
    is_typo = is_unheard_of and deadline.seconds is None and not os.path.exists(status.spec)
    return (status.state == "refused" or is_typo) and deadline.elapsed >= _STARTUP_SECONDS


def _unit_state(spec: Deployment) -> UnitState | None:
    """Ask systemd about trtd@NAME. Return None if SPEC is no NAME, or systemd cannot be asked."""
    if not (isinstance(spec, str) and is_name(spec)):
        return None
    name = f"trtd@{spec}.service"
    command = ["systemctl", "show", "--property=ActiveState,NRestarts,Job", name]
    try:
        lines = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=_SYSTEMCTL_SECONDS
        ).splitlines()
        shown = dict(line.split("=", 1) for line in lines)
        has_ended = shown["ActiveState"] in ("inactive", "failed") and not shown.get("Job")
        return UnitState(name, has_ended, int(shown["NRestarts"]))
    except (OSError, subprocess.SubprocessError, KeyError, ValueError):
        return None
