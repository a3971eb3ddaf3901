"""Drains and resumes a host, for one deployment or for all that list it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from trtd._api import daemons, operate, rollouts
from trtd._api.daemons import Daemon, Deployment
from trtd._api.waiting import POLL_SECONDS, Deadline
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._findings import Finding, TrtdError
from trtd._words import count

_CLAIM_SECONDS = 30.0  # from the end of the old ranks until the new ones have their GPUs

Warn = Callable[[list[Finding]], None]


@dataclass(frozen=True)
class Listing:
    """A deployment that lists the host, with that list's spelling of its name."""

    daemon: Daemon
    host: str

    @property
    def name(self) -> str:
        return self.daemon.status.deployment

    @property
    def is_switched_off(self) -> bool:
        """Whether the host is drained already, and its daemon has gone since."""
        own = (each for each in self.daemon.status.members if each.host == self.host)
        return any(each.role == "drained" and not each.answers for each in own)

    def has_ranks(self) -> bool:
        return self.daemon.client.ask(protocol.HasRanks(), bool, self.host)


def listings(host: str, spec: Deployment, warn: Warn) -> list[Listing]:
    """Return that deployment, or without one all here that list the host.

    The host and the spec may come in either order.
    """
    if spec is not None:
        if isinstance(spec, str) and daemons.is_running(host) and not daemons.is_running(spec):
            host, spec = spec, host
        daemon = daemons.connect(spec)
        return [Listing(daemon, daemon.host_named(host))]
    running, silent = daemons.connect_all()
    found: list[Listing] = []
    refusals: list[Finding] = []
    for daemon in running:
        try:
            found.append(Listing(daemon, daemon.host_named(host)))
        except TrtdError as error:
            refusals += error.findings
    if not found:
        raise TrtdError(*refusals)
    warn([*map(Finding.as_warning, silent), *_left_out(found)])
    return found


def drain(
    found: Sequence[Listing], timeout: float | None, *, force: bool, wait: bool, warn: Warn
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
            warn(operate.set_drained(each.daemon, each.host))
    for place, each in enumerate(busy):
        if place and wait and not force:
            _wait_until_moved(busy[place - 1], timeout)
            _require_spare(each, timeout, is_named=True, moved=busy[:place])
        warn(rollouts.interruption(each.daemon, each.host))
        warn(operate.set_drained(each.daemon, each.host))
    for each in found if wait else ():
        operate.wait_until_drained(each.daemon, each.host, timeout)


def _left_out(found: Sequence[Listing]) -> list[Finding]:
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
    listing: Listing, timeout: float | None, *, is_named: bool, moved: Sequence[Listing]
) -> None:
    daemon = Daemon(listing.daemon.client, listing.daemon.client.status())
    try:
        operate.require_spare(daemon, listing.host, timeout)
    except TrtdError as error:
        if not is_named:
            raise
        first, *others = error.findings
        done = f"{_names(moved)} has moved off it already." if moved else "Nothing has changed."
        message = f"{listing.name}: {first.message} {done}"
        raise TrtdError(msgspec.structs.replace(first, message=message), *others) from None


def _wait_until_moved(listing: Listing, timeout: float | None) -> None:
    """Wait until the deployment has left the host, and has launched elsewhere if it can."""
    operate.wait_until_drained(listing.daemon, listing.host, timeout)
    deadline = Deadline(_CLAIM_SECONDS)
    while not deadline.has_passed:
        ranks = listing.daemon.client.status().ranks
        if ranks and all(rank.pid and rank.host != listing.host for rank in ranks):
            return
        time.sleep(POLL_SECONDS)


def _names(found: Sequence[Listing]) -> str:
    return ", ".join(each.name for each in found)
