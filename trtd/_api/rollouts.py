"""Follows the changes of replicas that have no trial: a restart, and a new count.

The daemons keep no record of how these end, so the command judges that from the status.
"""

import contextlib
from collections.abc import Callable

from trtd._api import daemons, threads, waiting
from trtd._api.daemons import Daemon
from trtd._api.polling import Deadline, Narrator, pause, without_repeats
from trtd._api.waiting import WaitResult
from trtd._causes import Cause
from trtd._core.replicas import rollout
from trtd._daemon import protocol
from trtd._daemon.protocol import Status
from trtd._findings import Finding, TrtdError

_SILENCE_SECONDS = 15.0  # for which this host's daemon may be away, as during its restart


def interruption(daemon: Daemon, drained: str | None = None) -> list[Finding]:
    """Return a warning if a change, or that host's drain, would cost a load with no service.

    Without `replicas` there is no warning, since every change costs that.
    """
    status = daemon.status
    if not (status.wanted_replicas and status.leader):
        return []
    if status.ready_replicas == 1:
        _survey_spares(daemon)
    would_interrupt = daemon.coordinator.ask(protocol.WouldInterrupt(drained), bool)
    return [rollout.INTERRUPTS] if would_interrupt else []


def _survey_spares(daemon: Daemon) -> None:
    """Have the spares look at themselves now, since one may have become unfit unnoticed."""

    def survey(host: str) -> None:
        with contextlib.suppress(TrtdError):
            daemon.client.ask(protocol.GetInventory(), object, host)

    threads.map_all(survey, [each.host for each in daemon.status.members if each.role == "spare"])


def follow_restart(before: Status, timeout: float | None, say: Narrator) -> WaitResult:
    """Wait until every copy of `before` has been replaced."""
    newest = _newest_generation(before)

    def has_ended(status: Status) -> bool:
        placed = [each for each in status.replicas if each.state != "waiting"]
        return bool(placed) and all(
            each.state == "serving" and each.generation > newest for each in placed
        )

    return _follow(before, has_ended, timeout, say)


def follow_count(before: Status, wanted: int, timeout: float | None, say: Narrator) -> WaitResult:
    """Wait until the replicas beyond `wanted` have gone, or until those that were added serve."""
    known = {each.replica for each in before.replicas if each.head}

    def has_ended(status: Status) -> bool:
        is_short = any(each.cause == Cause.TOO_FEW_REPLICAS for each in status.findings)
        added = (each for each in status.replicas if each.replica not in known)
        return len(status.replicas) == status.wanted_replicas == wanted and all(
            each.state == "serving" or (is_short and each.head is None) for each in added
        )

    if not before.ready_replicas:  # it did not serve before either, so a wait might never end
        return WaitResult([before], succeeded=True)
    return _follow(before, has_ended, timeout, say)


def _follow(
    before: Status, has_ended: Callable[[Status], bool], timeout: float | None, say: Narrator
) -> WaitResult:
    deadline, silence = Deadline(timeout), Deadline(_SILENCE_SECONDS)
    watch, say = waiting.RolloutWatch(), without_repeats(say, before.summary)
    while True:
        status = daemons.statuses(before.spec)[0]
        say(status.summary)
        if status.leader and status.rollout is None and has_ended(status):
            return WaitResult([status], succeeded=True)
        if failure := _failed_launch(before, status) or watch.judge(status, deadline.elapsed):
            return WaitResult([status], failure=failure)
        if deadline.has_passed:
            return WaitResult([status], timed_out=True)
        if status.host:
            silence = Deadline(_SILENCE_SECONDS)
        elif silence.has_passed:
            raise TrtdError(*status.findings or [_GONE])
        pause()


def _failed_launch(before: Status, status: Status) -> Finding | None:
    """Return a finding if a copy that the change has made is down after a failure."""
    old = {(each.replica, each.hosts, each.slot) for each in before.replicas}
    for each in status.replicas:
        last = each.last_incident
        is_new = (each.replica, each.hosts, each.slot) not in old or (
            each.is_updated and status.rollout is not None
        )
        has_failed = last is not None and last.generation > _newest_generation(before)
        if last and is_new and has_failed and each.state != "serving":
            return Finding(
                cause=Cause.NOT_LAUNCHED,
                message=f"The launch of replica {each.replica} has failed: {last.cause}"
                + (f" on {last.host}." if last.host else "."),
                remedy=f"See `trtctl incidents show --replica {each.replica}`. "
                "trtd goes on trying, and the other replicas are left as they are.",
            )
    return None


def _newest_generation(status: Status) -> int:
    return max((each.generation for each in status.replicas), default=status.generation)


_GONE = Finding(
    cause=Cause.NO_DAEMON,
    message="This host's trtd has ended.",
    remedy="Follow the change with `trtctl status` on another host.",
)
