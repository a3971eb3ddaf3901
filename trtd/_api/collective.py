"""Has the daemons test MPI and NCCL between the planned hosts."""

from trtd._api import daemons
from trtd._api.polling import pause
from trtd._causes import Cause
from trtd._collective.result import Result
from trtd._daemon import protocol
from trtd._daemon.client import NoDaemonError
from trtd._findings import Finding, TrtdError

_NO_DAEMONS = Finding(
    cause=Cause.NO_DAEMON,
    message="The collective test starts its ranks through the daemons, and none runs here.",
    remedy="Start trtd on every host. To test NCCL before the model loads, start the first alone "
    "and keep it free with `trtctl drain HOST --force`.",
)


def run(spec: str) -> Result:
    """Run the test to its end. Whatever keeps it from running is among the result's findings."""
    try:
        coordinator = daemons.connect(spec).coordinator
        coordinator.start(protocol.StartCollective())
        while not (ended := coordinator.poll(protocol.GetCollective(), list[Result])):
            pause()
    except NoDaemonError:
        return Result(findings=(_NO_DAEMONS,))
    except TrtdError as error:
        return Result(findings=error.findings)
    return ended[0]
