"""Has the hosts check a launch, before a restart or a drain stops ranks that work."""

from trtd._api.daemons import Daemon
from trtd._api.polling import Deadline, pause
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._findings import Finding, refusal

_LEAST_SECONDS = 10.0  # a shorter timeout is meant for the wait that follows the checks


def obstacles(daemon: Daemon, drained: str | None, timeout: float | None) -> list[Finding]:
    """Return what stands in the way of a new launch on the hosts other than `drained`."""
    deadline = Deadline(None if timeout is None else max(timeout, _LEAST_SECONDS))
    coordinator, request = daemon.coordinator, protocol.GetLaunchCheck(drained)
    with protocol.unless_unknown():
        coordinator.start(protocol.StartLaunchCheck())
        while not (found := coordinator.poll(request, list[list[Finding]])):
            if deadline.has_passed:
                message = "The hosts' checks have not ended in time, so nothing was stopped."
                remedy = "Try again with a longer `--timeout`."
                raise refusal(Cause.LAUNCH_CHECK_FAILED, message, remedy)
            pause()
        return found[0]
    return []  # a head of 0.2.0 has no such check
