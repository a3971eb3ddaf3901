"""Launches a deployment's ranks anew: by a restart, or by ending a back-off."""

import enum

from trtd._api import launch_check, rollouts, waiting
from trtd._api.daemons import Daemon
from trtd._api.polling import Narrator, Warn, silent
from trtd._api.reload import ReloadFollower, ReloadReport
from trtd._api.waiting import WaitResult
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._findings import TrtdError, refusal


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
    say: Narrator = silent,
    warn: Warn = silent,
) -> Begun | ReloadReport | WaitResult:
    """Launch the ranks anew, once every host has checked the launch. `force` skips that check.

    If the model's files have changed, it restarts by a reload, since only that can roll back.
    """
    status = daemon.status
    if status.state == "waiting":
        message = f"Nothing is launched. {status.summary}"
        raise refusal(Cause.NOT_LAUNCHED, message, "`trtctl status` says why.")
    if status.revision and daemon.coordinator.ask(protocol.HasDrifted(), bool):
        if not wait:
            warn(rollouts.interruption(daemon))
            daemon.coordinator.start(protocol.StartReload())
            return Begun.RELOAD
        report = ReloadFollower(daemon, timeout, say=say, warn=warn).run()
        if report.result not in ("unchanged", "applied"):  # those two have launched nothing
            return report
    if status.ranks and not force and (found := launch_check.obstacles(daemon, None, timeout)):
        raise TrtdError(*found)
    daemon = daemon.refreshed()
    warn(rollouts.interruption(daemon))
    daemon.coordinator.start(protocol.Restart())
    before = daemon.status
    if not wait:
        return Begun.RESTART
    if before.wanted_replicas:
        return rollouts.follow_restart(before, timeout, say)
    return waiting.wait(before.spec, timeout, after=before.generation, one_launch=True, say=say)


def end_backoffs(daemon: Daemon) -> list[int]:
    """End every back-off, and return the replicas that had one."""
    backing_off = [each for each in daemon.status.every_replica if each.state == "backoff"]
    for head in dict.fromkeys(each.head for each in backing_off):
        daemon.client.ask(protocol.Retry(), type(None), head)
    return sorted({each.replica for each in backing_off})
