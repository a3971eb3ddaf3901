"""Changes what a host keeps on disk about itself: that it is drained, and its GPUs in quarantine.

Each change returns any warnings. It returns once the status shows the change, so that the
operator's next command does not contradict it.
"""

import contextlib
from collections.abc import Callable

from trtd._api.daemons import Daemon
from trtd._api.polling import Deadline, pause
from trtd._causes import Cause
from trtd._core.persistent_state import Quarantined
from trtd._daemon import protocol
from trtd._daemon.protocol import Status
from trtd._findings import Finding, TrtdError, refusal
from trtd._spec import hostlist

_SHOWN_SECONDS = 2.0  # for a member's report to reach the head, and the head's view to come back

QuarantinedGpus = list[tuple[str, Quarantined]]  # each with its host


def set_drained(daemon: Daemon, host: str) -> list[Finding]:
    """Drain a host, without checking that the others can do without it."""
    warnings = _change(daemon, host, protocol.SetDrained(drained=True))
    _await_status(daemon, lambda status: bool(_messages(status, host, Cause.HOST_DRAINED)))
    return warnings


def resume(daemon: Daemon, host: str) -> list[Finding]:
    """Let a host that is drained or set aside take ranks again."""
    warnings = _change(daemon, host, protocol.SetDrained(drained=False))
    if daemon.status.last_incident:
        with protocol.unless_unknown():
            daemon.coordinator.ask(protocol.ClearSetAside(host), type(None))
    causes = (Cause.HOST_DRAINED, Cause.HOST_SET_ASIDE)
    _await_status(daemon, lambda status: not _messages(status, host, *causes))
    return warnings


def quarantined(status: Status) -> QuarantinedGpus:
    return [(member.host, gpu) for member in status.members for gpu in member.quarantine]


def choose_quarantined(
    daemon: Daemon, host: str | None, gpu: str | None, *, every: bool
) -> QuarantinedGpus:
    """Return the GPUs in quarantine that match. Several need either a `host` or `every`."""
    # Only the host itself knows for sure. If it cannot be asked, that is an error and not "none".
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
    """Put a GPU back in use."""

    def is_cleared(status: Status) -> bool:
        messages = _messages(status, host, Cause.GPU_QUARANTINED)
        return not any(each.startswith(f"GPU {gpu.index} ") for each in messages)

    warnings = _change(daemon, host, protocol.ClearQuarantine((gpu.id,)))
    _await_status(daemon, is_cleared)
    return warnings


def _change(daemon: Daemon, host: str, request: protocol.Request) -> list[Finding]:
    """Send the request to that host. Return a warning if the change is not on its disk."""
    if daemon.client.ask(request, bool, host):
        return []
    unsaved = Finding(
        cause=Cause.STATE_UNWRITABLE,
        severity="warning",
        where=host,
        message="The change is not on disk yet, so a restart of that daemon would undo it.",
        remedy="`trtctl status` says why.",
    )
    return [unsaved]


def _await_status(daemon: Daemon, shows_change: Callable[[Status], bool]) -> None:
    deadline = Deadline(_SHOWN_SECONDS)
    with contextlib.suppress(TrtdError):  # the change is made, whether or not it can be seen
        while not (shows_change(daemon.client.status()) or deadline.has_passed):
            pause()


def _messages(status: Status, host: str, *causes: Cause) -> list[str]:
    """Return the messages of the status's findings about that host which have those causes."""
    return [
        each.message
        for each in status.findings
        if each.cause in causes and each.where and host in hostlist.expand(each.where)
    ]
