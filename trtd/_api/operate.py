"""Changes a running deployment: restart, retry, drain, resume, quarantine, and a job's stop."""

import enum
import time
from collections.abc import Callable

from trtd._api import rollouts, waiting
from trtd._api.daemons import Daemon
from trtd._api.reload import ReloadFollower, ReloadReport
from trtd._api.waiting import POLL_SECONDS, Deadline, Narrator, WaitResult
from trtd._causes import Cause
from trtd._core.persistent_state import Quarantined
from trtd._daemon import protocol
from trtd._daemon.protocol import Status
from trtd._findings import Finding, TrtdError, refusal
from trtd._slurm import service
from trtd._slurm.job_client import ENDED, JobClient
from trtd._slurm.policy import ORPHAN_GRACE_SECONDS

_LEAST_CHECK_SECONDS = 10.0  # a shorter timeout is meant for the wait that follows the checks
_HANDOVER_SECONDS = 5.0  # in which one head takes over from another
_JOB_POLL_SECONDS = 0.25
_SEE_STATUS = "`trtctl status` says why."

QuarantinedGpus = list[tuple[str, Quarantined]]  # each with its host


class Begun(enum.Enum):
    """What a restart that does not wait has set going."""

    RESTART = enum.auto()
    RELOAD = enum.auto()


def restart(
    daemon: Daemon,
    timeout: float | None,
    *,
    force: bool = False,
    wait: bool = True,
    say: Narrator = waiting.silent,
    warn: Callable[[list[Finding]], None] = lambda _: None,
) -> Begun | ReloadReport | WaitResult:
    """Launch the ranks anew, once every host has checked the launch. `force` skips that check.

    If the model's files have changed, it restarts by a reload, since only that can roll back.
    """
    before, ask = daemon.status, daemon.client.ask
    if before.state == "waiting" or (before.wanted_replicas and before.leader is None):
        raise refusal(Cause.NOT_LAUNCHED, f"Nothing is launched. {before.summary}", _SEE_STATUS)
    if before.revision and ask(protocol.HasDrifted(), bool, before.coordinator):
        if not wait:
            warn(rollouts.interruption(daemon))
            ask(protocol.StartReload(), type(None), before.coordinator)
            return Begun.RELOAD
        report = ReloadFollower(daemon, timeout, say=say, warn=warn).run()
        if report.result not in ("unchanged", "applied"):  # those two have launched nothing
            return report
    if before.ranks and not force and (obstacles := _launch_obstacles(daemon, None, timeout)):
        raise TrtdError(*obstacles)
    before = daemon.client.await_daemon()
    warn(rollouts.interruption(Daemon(daemon.client, before)))
    ask(protocol.Restart(), type(None), before.coordinator)
    if not wait:
        return Begun.RESTART
    if before.wanted_replicas:
        return rollouts.follow_restart(before, timeout, say)
    return waiting.wait(before.spec, timeout, after=before.generation, one_launch=True, say=say)


def retry(daemon: Daemon) -> list[int]:
    """End every back-off, and return the replicas that had one."""
    backing_off = [each for each in daemon.status.every_replica if each.state == "backoff"]
    for head in dict.fromkeys(each.head for each in backing_off):
        daemon.client.ask(protocol.Retry(), type(None), head)
    return sorted({each.replica for each in backing_off})


def set_drained(daemon: Daemon, host: str) -> list[Finding]:
    """Drain a host with no check, and return any warnings."""
    return _change_host(daemon, host, protocol.SetDrained(drained=True))


def wait_until_drained(daemon: Daemon, host: str, timeout: float | None) -> None:
    """Wait until the host itself says that it has no ranks.

    The head's word would not do: it forgets the ranks of a host that cannot end them. A replica
    stays for as long as the copy that is to replace it fails, so that ends the wait.
    """
    deadline, watch = Deadline(timeout), waiting.FailureWatch()
    while daemon.client.ask(protocol.HasRanks(), bool, host):
        status = daemon.client.status() if daemon.status.wanted_replicas else daemon.status
        if status.rollout and status.rollout.is_stuck and (failure := watch.judge(status, None)):
            message = f"This host is drained, but still has ranks. {failure.message}"
            raise refusal(failure.cause, message, failure.remedy, host)
        if deadline.has_passed:
            message = f"This host is drained, but still has ranks after {timeout:g} s."
            raise refusal(Cause.SHUTDOWN_TIMEOUT, message, _SEE_STATUS, host)
        time.sleep(POLL_SECONDS)


def resume(daemon: Daemon, host: str) -> list[Finding]:
    """Let a host that is drained or set aside take ranks again, and return any warnings."""
    warnings = _change_host(daemon, host, protocol.SetDrained(drained=False))
    if daemon.status.last_incident:
        _tell_head(daemon, protocol.ClearSetAside(host))
    return warnings


def quarantined(status: Status) -> QuarantinedGpus:
    return [(member.host, gpu) for member in status.members for gpu in member.quarantine]


def choose_quarantined(
    daemon: Daemon, host: str | None, gpu: str | None, *, every: bool
) -> QuarantinedGpus:
    """Return the GPUs in quarantine that match. Several need either a `host` or `every`."""
    # Only the host itself knows for sure. One that cannot be asked is not said to have none.
    status = daemon.client.ask(protocol.GetStatus(), Status, host)
    chosen = [
        (where, each)
        for where, each in quarantined(status)
        if host in (None, where) and gpu in (None, each.id, str(each.index))
    ]
    remedy = "See them with `trtctl quarantine list`."
    if gpu is not None and not chosen:
        raise refusal(Cause.GPU_NOT_FOUND, f"No GPU '{gpu}' is in quarantine.", remedy, host or "")
    if len(chosen) > 1 and not (every or host):
        message = f"{len(chosen)} GPUs are in quarantine."
        raise refusal(Cause.GPU_AMBIGUOUS, message, f"{remedy} Choose with --host, --gpu or --all.")
    return chosen


def clear_quarantine(daemon: Daemon, host: str, gpu: Quarantined) -> list[Finding]:
    """Put a GPU back in use, and return any warnings."""
    return _change_host(daemon, host, protocol.ClearQuarantine((gpu.id,)))


def stop_job(
    job: JobClient, timeout: float | None, *, wait: bool = True, say: Narrator = waiting.silent
) -> WaitResult:
    """Ask a Slurm job and the rest of its chain to let requests finish and end, and wait."""
    deadline, said = Deadline(timeout), ""
    jobs = service.Chain(job.number)
    while True:
        # Each time anew, since a requeue brings another folder, and a submission another job.
        live = jobs.live()
        for each, status in live:
            service.ask_to_stop(each, status)
        status = live[0][1] if live else jobs.client(job.number).look()[1]
        if status.summary != said and status.state != "serving":
            say(said := status.summary)
        if status.state in ENDED or not wait:
            return WaitResult([status], succeeded=True)
        if deadline.has_passed:
            return WaitResult([status], timed_out=True)
        if deadline.elapsed >= 3 * ORPHAN_GRACE_SECONDS:
            for each, _ in live:
                each.cancel_if_orphaned()
        time.sleep(_JOB_POLL_SECONDS)


def _change_host(daemon: Daemon, host: str, request: protocol.Request) -> list[Finding]:
    """Change a host's persistent state. Return a warning if the change is not on disk."""
    if daemon.client.ask(request, bool, host):
        return []
    unsaved = Finding(
        cause=Cause.STATE_UNWRITABLE,
        severity="warning",
        where=host,
        message="The change is not on disk yet, so a restart of that daemon would undo it.",
        remedy=_SEE_STATUS,
    )
    return [unsaved]


def _tell_head(daemon: Daemon, request: protocol.Request) -> bool:
    """Send the head a request. Return False if its release lacks it, as during an upgrade."""
    try:
        daemon.client.ask(request, type(None), daemon.status.coordinator)
    except TrtdError as error:
        if protocol.is_unknown_request(error.findings):
            return False
        raise
    return True


def _launch_obstacles(daemon: Daemon, drained: str | None, timeout: float | None) -> list[Finding]:
    """Return what the hosts find in the way of a new launch, with `drained` left out."""
    ask, head = daemon.client.ask, daemon.status.coordinator
    deadline = Deadline(None if timeout is None else max(timeout, _LEAST_CHECK_SECONDS))
    if not _tell_head(daemon, protocol.StartLaunchCheck()):
        return []
    while not (found := ask(protocol.GetLaunchCheck(drained), list[list[Finding]], head)):
        if deadline.has_passed:
            message = "The hosts' checks have not ended in time, so nothing was stopped."
            remedy = "Try again with a longer `--timeout`."
            raise refusal(Cause.LAUNCH_CHECK_FAILED, message, remedy)
        time.sleep(POLL_SECONDS)
    return found[0]


def require_spare(daemon: Daemon, host: str, timeout: float | None) -> None:
    """Refuse a drain that would end the service. The head decides, one proposal at a time."""
    no_spare = Finding(
        cause=Cause.NO_SPARE,
        where=host,
        message="The other hosts cannot serve the model without it.",
        remedy="Add a spare, or stop serving with `--force`.",
    )
    has_ranks = any(host in each.hosts for each in daemon.status.every_replica)
    if has_ranks and (obstacles := _launch_obstacles(daemon, host, timeout)):
        raise TrtdError(no_spare, *(each for each in obstacles if each.where))
    try:
        is_approved = _propose_drain(daemon, host)
    except TrtdError as error:
        if not protocol.is_unknown_request(error.findings):
            raise
        asked = protocol.CanDoWithout(host)  # all that a head of 0.2.0 can tell
        is_approved = not has_ranks or daemon.client.ask(asked, bool, daemon.status.coordinator)
    if not is_approved:
        raise TrtdError(no_spare)


def _propose_drain(daemon: Daemon, host: str) -> bool:
    deadline = Deadline(_HANDOVER_SECONDS)
    while True:
        head = daemon.client.await_daemon().coordinator
        if verdict := daemon.client.ask(protocol.ProposeDrain(host), list[bool], head):
            return verdict[0]
        if deadline.has_passed:
            message = "No head answers, so it is not known whether the host is needed."
            raise refusal(Cause.NO_SPARE, message, "Try again, or drain it with `--force`.", host)
        time.sleep(POLL_SECONDS)
