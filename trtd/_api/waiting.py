"""Waits until a deployment serves, and knows when further waiting is of no use."""

import collections
import os
import subprocess
from dataclasses import dataclass

from trtd._api import daemons
from trtd._api.daemons import Deployment
from trtd._api.polling import Deadline, Narrator, Warn, pause, silent, without_repeats
from trtd._causes import Cause
from trtd._daemon.protocol import Status
from trtd._findings import Finding
from trtd._slurm.job_client import ENDED, JobClient
from trtd._spec.locate import is_name

MAX_CRASHES = 2  # of the daemon, during a wait that fails fast
MAX_FAILED_LAUNCHES = 3  # in a row, during such a wait
STUCK_SECONDS = 10.0  # a rollout looks stuck for a moment while a replica is launched again
_STARTUP_SECONDS = 3.0  # in which a new daemon removes the record of the last refusal
_UNIT_POLL_SECONDS = 0.5
_SYSTEMCTL_SECONDS = 10.0


@dataclass(frozen=True)
class WaitResult:
    """How a wait ended, with the last status of each deployment that it waited for."""

    statuses: list[Status]
    succeeded: bool = False
    timed_out: bool = False
    failure: Finding | None = None  # why it gave up before its time


@dataclass(frozen=True)
class UnitState:
    """What systemd says of the unit that runs a deployment's daemon."""

    name: str
    has_ended: bool  # it is inactive or has failed, and no start is queued
    restarts: int

    @property
    def see_journal(self) -> str:
        return f"See `journalctl -u {self.name}` on this host."


class FailureWatch:
    """Judges from successive statuses whether a deployment keeps failing.

    The daemons never give up, so a command that must end has to decide that itself.
    """

    def __init__(self) -> None:
        self._first_failures: dict[int, int] = {}  # by replica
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
        if status.coordinator is None:  # without a head or a leader, the counts are not known
            return None
        # Of a replica's two copies, the one with more failures counts.
        by_failures = sorted(status.every_replica, key=lambda each: each.failures)
        for number, each in {each.replica: each for each in by_failures}.items():
            first = self._first_failures.setdefault(number, each.failures)
            if each.failures >= max(MAX_FAILED_LAUNCHES, first + 1):
                whose = f" of replica {number}" if status.wanted_replicas else ""
                message = f"{each.failures} launches{whose} in a row have failed. {each.summary}"
                remedy = "`trtctl incidents` lists them. trtd goes on trying."
                return Finding(cause=Cause.NOT_LAUNCHED, message=message, remedy=remedy)
        return None


class RolloutWatch:
    """Judges from successive statuses whether a rollout stays stuck."""

    def __init__(self) -> None:
        self._stuck_since: float | None = None

    def judge(self, status: Status, now: float) -> Finding | None:
        if not (status.rollout and status.rollout.is_stuck):
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        elif now - self._stuck_since >= STUCK_SECONDS:
            return Finding(
                cause=Cause.ROLLOUT_HELD,
                message=f"The rollout is stuck. {status.summary}",
                remedy="`trtctl status` says why. It goes on by itself once that is put right.",
            )
        return None


def serves(
    status: Status, *, after: int = 0, of_replica: int | None = None, replicas: int | None = None
) -> bool:
    """Whether all replicas serve, or as many as `replicas`, with a generation above `after`.

    One replica with such a generation is enough. `of_replica` says which it has to be.
    """
    if not status.wanted_replicas:
        return status.state == "serving" and status.generation > after
    meant = (each for each in status.replicas if of_replica in (None, each.replica))
    is_new = any(each.state == "serving" and each.generation > after for each in meant)
    wanted = min(replicas or status.wanted_replicas, status.wanted_replicas)
    return status.state == "serving" and is_new and status.ready_replicas >= wanted


def wait(
    spec: Deployment,
    timeout: float | None,
    *,
    after: int = 0,
    of_replica: int | None = None,
    replicas: int | None = None,
    for_rollout: bool = False,
    for_daemon: bool = False,
    fail_fast: bool = False,
    one_launch: bool = False,
    say: Narrator = silent,
    warn: Warn = silent,
) -> WaitResult:
    """Wait until the deployment `serves`, or with `for_daemon` until a daemon answers.

    With `for_rollout`, any rollout must have ended too, and one that stays stuck ends the wait.
    A refusal, or a job's end, always ends the wait. With `fail_fast`, so does a deployment that
    keeps failing. With `one_launch`, so does anything but a launch under way on a running daemon.
    """
    deadline, say, spec = Deadline(timeout), without_repeats(say), daemons.resolved(spec)
    warned: set[Finding] = set()
    watch, unit, next_unit_look = FailureWatch(), None, 0.0
    rollouts: dict[str, RolloutWatch] = collections.defaultdict(RolloutWatch)
    while True:
        if fail_fast and deadline.elapsed >= next_unit_look:
            unit, next_unit_look = _unit_state(spec), deadline.elapsed + _UNIT_POLL_SECONDS
        found = daemons.statuses(spec, own_first=for_daemon or fail_fast)
        status = daemons.most_urgent(found)
        say(status.summary)
        running = [each for each in found if each.host]
        is_done = status.state == "serving" and all(
            serves(each, after=after, of_replica=of_replica, replicas=replicas)
            and not (for_rollout and (each.rollout or each.coordinator is None))
            for each in running
        )
        if is_done or (for_daemon and status.host):
            return WaitResult(found, succeeded=True)
        reasons = (reason for each in running for reason in _lack_of_room(each, replicas))
        if news := [reason for reason in reasons if reason not in warned]:
            warned.update(news)
            warn(news)
        for each in running if for_rollout or fail_fast else ():
            if failure := rollouts[each.spec].judge(each, deadline.elapsed):
                return WaitResult(found, failure=failure)
        if fail_fast and (failure := watch.judge(status, unit)):
            return WaitResult(found, failure=failure)
        if deadline.has_passed:
            failure = _too_late(status, unit, deadline) if fail_fast else None
            return WaitResult(found, timed_out=True, failure=failure)
        # While systemd starts the daemon, any refusal on record is an earlier daemon's.
        is_starting = unit is not None and not unit.has_ended
        if (one_launch and _has_launch_failed(status, after, of_replica)) or (
            not is_starting and _will_never_serve(spec, status, deadline)
        ):
            return WaitResult(found)
        pause()


def _lack_of_room(status: Status, replicas: int | None) -> list[Finding]:
    """Return why the wait goes on, if all replicas that fit serve but more are wanted."""
    short = next((each for each in status.findings if each.cause == Cause.TOO_FEW_REPLICAS), None)
    is_busy = status.rollout or any(e.state not in ("serving", "waiting") for e in status.replicas)
    if short is None or is_busy or status.state != "serving" or serves(status, replicas=replicas):
        return []
    waiting = Finding(
        cause=short.cause,
        severity="warning",
        message=f"{status.deployment}: {short.message} This waits until the others fit too.",
        remedy=f"{short.remedy} To wait only for those that fit, give "
        f"`--replicas {status.ready_replicas}`.",
    )
    return [waiting, *(each for each in status.findings if each.where)]


def _too_late(status: Status, unit: UnitState | None, deadline: Deadline) -> Finding:
    message = f"Gave up after {deadline.seconds:g} s. {status.summary}"
    remedy = unit.see_journal if unit else "Follow it with `trtctl status --watch`."
    return Finding(cause=Cause.NOT_LAUNCHED, message=message, remedy=remedy)


def _has_launch_failed(status: Status, after: int, of_replica: int | None) -> bool:
    meant = (each for each in status.every_replica if of_replica in (None, each.replica))
    down = (each for each in meant if each.state != "serving")
    has_incident = any(
        each.last_incident and each.last_incident.generation > after for each in down
    )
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
