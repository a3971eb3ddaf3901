"""Drains and resumes a host, for one deployment or for all that list it."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from trtd._api import daemons, host_state, launch_check, rollouts, waiting
from trtd._api.daemons import Daemon, Deployment
from trtd._api.polling import Deadline, Warn, pause
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._findings import Finding, TrtdError, refusal
from trtd._words import count, sentences

_CLAIM_SECONDS = 30.0  # from the end of the old ranks until the new ones have their GPUs
_HANDOVER_SECONDS = 5.0  # in which one head takes over from another


@dataclass(frozen=True)
class Member:
    """The host as a member of one deployment, under its name in that host list."""

    daemon: Daemon  # any that answers for the deployment
    host: str

    @property
    def deployment(self) -> str:
        return self.daemon.status.deployment

    @property
    def is_switched_off(self) -> bool:
        """Whether the host is drained already, and its daemon has gone since."""
        own = (each for each in self.daemon.status.members if each.host == self.host)
        return any(each.role == "drained" and not each.answers for each in own)

    def has_ranks(self) -> bool:
        return self.daemon.client.ask(protocol.HasRanks(), bool, self.host)


def members_on(host: str, spec: Deployment, warn: Warn) -> list[Member]:
    """Return the host's member of that deployment, or without one of each here that lists it.

    The host and the spec may come in either order.
    """
    if spec is not None:
        if isinstance(spec, str) and daemons.running_here(host) and not daemons.running_here(spec):
            host, spec = spec, host
        daemon = daemons.connect(spec)
        return [Member(daemon, daemon.host_named(host))]
    running, silent = daemons.connect_all()
    found: list[Member] = []
    refusals: list[Finding] = []
    for daemon in running:
        try:
            found.append(Member(daemon, daemon.host_named(host)))
        except TrtdError as error:
            refusals += error.findings
    if not found:
        raise TrtdError(*refusals)
    warn([*map(Finding.as_warning, silent), *_left_out(found)])
    return found


def drain(
    found: Sequence[Member], timeout: float | None, *, force: bool, wait: bool, warn: Warn
) -> None:
    """Drain the host in each deployment. Only `force` lets that end a service.

    All are checked before any is changed. Those without ranks there go first, so that none of them
    moves onto the GPUs that come free. The others may count on the same spare, so with `wait` each
    is checked again once the one before it has taken its new GPUs.
    """
    found = [each for each in found if not each.is_switched_off]
    busy = [each for each in found if len(found) == 1 or each.has_ranks()]
    if not force:
        for each in found:
            _require_spare(each, timeout, is_named=len(found) > 1, moved=())
    for each in found:
        if each not in busy:
            warn(host_state.set_drained(each.daemon, each.host))
    for place, each in enumerate(busy):
        if place and wait and not force:
            _wait_until_moved(busy[place - 1], timeout)
            _require_spare(each, timeout, is_named=True, moved=busy[:place])
        warn(rollouts.interruption(each.daemon, each.host))
        warn(host_state.set_drained(each.daemon, each.host))
    for each in found if wait else ():
        _wait_until_drained(each, timeout)
        _wait_until_shown(each)


def _left_out(found: Sequence[Member]) -> list[Finding]:
    """Return a warning if the host runs deployments that cannot be reached from this machine."""
    first = found[0]
    if first.is_switched_off:
        return []
    try:
        there = first.daemon.client.ask(protocol.CountDeployments(), int, first.host)
    except TrtdError:  # an earlier release, or a fault that the command itself is about to report
        return []
    if there <= len(found):
        return []
    warning = Finding(
        cause=Cause.NO_DAEMON,
        severity="warning",
        where=first.host,
        message=f"This host runs {count(there, 'deployment')}, and this command covers only "
        f"{_names(found)}. No daemon of the rest runs here.",
        remedy="Run the command on that host itself.",
    )
    return [warning]


def _require_spare(
    member: Member, timeout: float | None, *, is_named: bool, moved: Sequence[Member]
) -> None:
    """Refuse a drain that would end the service, and say what has been done so far."""
    try:
        _require_approval(member.daemon.refreshed(), member.host, timeout)
    except TrtdError as error:
        if not is_named:
            raise
        first, *others = error.findings
        done = f"{_names(moved)} has moved off it already." if moved else "Nothing has changed."
        message = sentences(f"{member.deployment}: {first.message}", done)
        raise TrtdError(msgspec.structs.replace(first, message=message), *others) from None


def _require_approval(daemon: Daemon, host: str, timeout: float | None) -> None:
    no_spare = Finding(
        cause=Cause.NO_SPARE,
        where=host,
        message="The other hosts cannot serve the model without it.",
        remedy="Add a spare, or stop serving with `--force`.",
    )
    has_ranks = any(host in each.hosts for each in daemon.status.every_replica)
    if has_ranks and (obstacles := launch_check.obstacles(daemon, host, timeout)):
        raise TrtdError(no_spare, *(each for each in obstacles if each.where))
    if not _is_approved(daemon, host, has_ranks=has_ranks):
        raise TrtdError(no_spare)


def _is_approved(daemon: Daemon, host: str, *, has_ranks: bool) -> bool:
    """Propose the drain to the head, which lets no two drains count on the same spare."""
    deadline, proposal = Deadline(_HANDOVER_SECONDS), protocol.ProposeDrain(host)
    with protocol.unless_unknown():
        while not (verdict := daemon.refreshed().coordinator.ask(proposal, list[bool])):
            if deadline.has_passed:
                message = "No head answers, so it is not known whether the host is needed."
                remedy = "Try again, or drain it with `--force`."
                raise refusal(Cause.NO_SPARE, message, remedy, host)
            pause()
        return verdict[0]
    # A head of 0.2.0 can tell only this.
    return not has_ranks or daemon.coordinator.ask(protocol.CanDoWithout(host), bool)


def _wait_until_drained(member: Member, timeout: float | None) -> None:
    """Wait until the host itself says that it has no ranks.

    The head's word would not do: it forgets the ranks of a host that cannot end them. A replica
    stays for as long as the copy that is to replace it fails, so such failures end the wait.
    """
    daemon, deadline, watch = member.daemon, Deadline(timeout), waiting.FailureWatch()
    while member.has_ranks():
        status = daemon.client.status() if daemon.status.wanted_replicas else daemon.status
        if status.rollout and status.rollout.is_stuck and (failure := watch.judge(status, None)):
            message = f"This host is drained, but still has ranks. {failure.message}"
            raise refusal(failure.cause, message, failure.remedy, member.host)
        if deadline.has_passed:
            message = f"This host is drained, but still has ranks after {timeout:g} s."
            raise refusal(Cause.SHUTDOWN_TIMEOUT, message, "`trtctl status` says why.", member.host)
        pause()


def _wait_until_shown(member: Member) -> None:
    """Wait until the status has no replica on the drained host. The leader hears of it later."""
    deadline = Deadline(_HANDOVER_SECONDS)
    while member.daemon.status.wanted_replicas and not deadline.has_passed:
        replicas = member.daemon.client.await_daemon().replicas
        if not any(member.host in each.hosts for each in replicas):
            return
        pause()


def _wait_until_moved(member: Member, timeout: float | None) -> None:
    """Wait until the deployment has left the host, and has launched elsewhere if it can."""
    _wait_until_drained(member, timeout)
    deadline = Deadline(_CLAIM_SECONDS)
    while not deadline.has_passed:
        ranks = member.daemon.client.status().ranks
        if ranks and all(rank.pid and rank.host != member.host for rank in ranks):
            return
        pause()


def _names(found: Sequence[Member]) -> str:
    return ", ".join(each.deployment for each in found)
