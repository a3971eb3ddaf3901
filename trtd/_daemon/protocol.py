"""What trtctl asks of a daemon, and the answers. Each is one line of JSON.

Its version changes in the same two steps as the mesh's. A new request needs none: an earlier
release refuses it, and `is_unknown_request` tells the asker so.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

import msgspec

from trtd._causes import Cause
from trtd._collective.messages import Order
from trtd._core.reload.messages import CheckLaunch, ReloadOrder
from trtd._core.targets import Target
from trtd._core.view import View
from trtd._findings import Finding, TrtdError
from trtd._planning.names import Generation

T = TypeVar("T")
VERSION = 1  # that this release writes
ALSO_READ: tuple[int, ...] = ()  # what the release before or the one after writes, if that differs
MAX_REQUEST_BYTES = 64 << 10


class JobView(msgspec.Struct, frozen=True, kw_only=True):
    """The Slurm job that runs a deployment. trtctl adds it to the status. Times are Unix times."""

    id: int
    ends_at: float | None = None  # its time limit, while it runs and has one
    minutes_left: int | None = None
    health_port: int | None = None
    predecessor: int | None = None
    successor: int | None = None
    successor_summary: str | None = None
    successor_due_at: float | None = None  # when one is to be submitted


class Status(View, frozen=True, kw_only=True):
    """The deployment's status, with which member gave it."""

    deployment: str
    spec: str
    host: str | None  # whose daemon answered
    job: JobView | None = None
    is_remote: bool = msgspec.field(default=False, name="remote")  # no local daemon gave it

    @classmethod
    def of(cls, view: View, *, deployment: str, spec: str, host: str) -> "Status":
        """Return the status for a member's view. It lists a replica also without that key."""
        fields = msgspec.structs.asdict(view)
        fields["replicas"] = view.every_replica
        if not view.wanted_replicas:
            fields["ready_replicas"] = int(view.state == "serving")
        return cls(**fields, deployment=deployment, spec=spec, host=host)


class GetStatus(msgspec.Struct, frozen=True, tag="status"):
    """Answered by a Status."""


class GetIncidents(msgspec.Struct, frozen=True, tag="incidents"):
    """Answered by a list of the incidents that this member keeps."""

    since: int = 0  # the lowest generation


class CanDoWithout(msgspec.Struct, frozen=True, tag="can-do-without"):
    """Answered by whether this member is the head, and has a plan without that host."""

    host: str


class WouldInterrupt(msgspec.Struct, frozen=True, tag="would-interrupt"):
    """Answered by whether this is the leader, and a rollout would leave no replica serving."""

    drained: str | None = None  # the host that is to be drained; None for any other change


class GetInventory(msgspec.Struct, frozen=True, tag="inventory"):
    """Answered by a fresh inventory. A host with ranks gives the one from before their launch."""


class HasRanks(msgspec.Struct, frozen=True, tag="has-ranks"):
    """Answered by whether this host runs processes of a generation."""


class CountDeployments(msgspec.Struct, frozen=True, tag="count-deployments"):
    """Answered by how many deployments have a daemon on this host."""


class GetDaemon(msgspec.Struct, frozen=True, tag="daemon"):
    """Answered by a DaemonState."""


class Upgrade(msgspec.Struct, frozen=True, kw_only=True):
    """A request to run the installed code, and what has come of it."""

    ticket: str
    state: Literal["pending", "done", "failed"]
    reason: str = ""  # of a failure


class DaemonState(msgspec.Struct, frozen=True, kw_only=True):
    """A member's daemon, and what has come of the last request to restart it."""

    pid: int
    version: str
    build: str  # the version, with a digest of the code
    upgrade: Upgrade | None = None


class RestartDaemon(msgspec.Struct, frozen=True, tag="restart-daemon"):
    """Has the installed code replace this daemon. Answered by the ticket to follow."""

    ticket: str


class GetLog(msgspec.Struct, frozen=True, kw_only=True, tag="log"):
    """Answered by the LogPart that starts at `offset`."""

    kind: Literal["output", "state", "mpi"]
    rank: int = 0
    generation: int
    replica: int | None = None
    older: bool = False  # the part that was moved aside when the log was full
    offset: int


class LogPart(msgspec.Struct, frozen=True):
    """Text of a log, and the offset at which the next part starts."""

    text: str
    offset: int


class ListFiles(msgspec.Struct, frozen=True, tag="list-files"):
    """Answered by a FileList."""


class FileList(msgspec.Struct, frozen=True, kw_only=True):
    """The files that a host has for a bundle."""

    names: tuple[str, ...]
    left_out: tuple[str, ...] = ()  # the folders of older generations


class GetFile(msgspec.Struct, frozen=True, tag="file"):
    """Answered by the FileText of a name in the FileList."""

    name: str


class FileText(msgspec.Struct, frozen=True):
    """A file with its secrets hidden."""

    text: str
    is_cut: bool = False  # it is only the file's end


class LastLines(msgspec.Struct, frozen=True, kw_only=True):
    """What a host's daemon and one of its ranks have logged last, during one generation."""

    host: str
    generation: Generation
    at: float  # Unix time
    lines: tuple[str, ...]


class KeepLastLines(msgspec.Struct, frozen=True, tag="keep-last-lines"):
    """Has this member store another host's lines, in case that host dies."""

    last_lines: LastLines


class GetLastLines(msgspec.Struct, frozen=True, tag="last-lines"):
    """Answered by a list of the LastLines that this member has stored."""


class StartStop(msgspec.Struct, frozen=True, tag="start-stop"):
    """Has this member stop all members, and itself. GetStop follows that."""


class GetStop(msgspec.Struct, frozen=True, tag="stop"):
    """Answered by a StopProgress."""


class StopProgress(msgspec.Struct, frozen=True, kw_only=True):
    """How far the stop of a deployment has come."""

    has_begun: bool
    has_told_all: bool
    is_over: bool
    stopping: tuple[str, ...]  # the hosts that have not ended yet
    findings: tuple[Finding, ...]  # of those that may not end


class StopMember(msgspec.Struct, frozen=True, tag="stop-member"):
    """Has this member stop, as at a SIGTERM. Answered by whether it was asked for a stop too."""


class Restart(msgspec.Struct, frozen=True, tag="restart"):
    """Has the head end its generation, and launch the next."""


class Retry(msgspec.Struct, frozen=True, tag="retry"):
    """Has the head end its back-off."""


class SetDrained(msgspec.Struct, frozen=True, tag="drain"):
    """Drains or resumes this host. Answered by whether that is on disk."""

    drained: bool


class ProposeDrain(msgspec.Struct, frozen=True, tag="propose-drain"):
    """Asks the head to approve a drain. Answered by [approved], or by [] if this is no head."""

    host: str


class ClearSetAside(msgspec.Struct, frozen=True, tag="clear-set-aside"):
    """Has the head stop setting that host aside."""

    host: str


class StartLaunchCheck(msgspec.Struct, frozen=True, tag="start-launch-check"):
    """Has every host check that it could launch the revision in use."""


class GetLaunchCheck(msgspec.Struct, frozen=True, tag="launch-check"):
    """Answered by a list, which holds the list of obstacles once the check has ended."""

    drained: str | None = None  # the host that is to be drained; None for a restart


class ClearQuarantine(msgspec.Struct, frozen=True, tag="clear-quarantine"):
    """Puts these GPUs back in use. Answered by whether that is on disk."""

    ids: tuple[str, ...]


class StartCollective(msgspec.Struct, frozen=True, tag="start-collective"):
    """Has the head begin the tests of MPI and NCCL."""


class GetCollective(msgspec.Struct, frozen=True, tag="collective"):
    """Answered by a list, which holds the result once there is one."""


class StartReload(msgspec.Struct, frozen=True, tag="start-reload"):
    """Has this member coordinate a reload. GetReload gives its decision."""

    caller: str = ""  # a random id, by which the command asks for its own decision


class StartRollback(StartReload, frozen=True, tag="start-rollback"):
    """The same for a rollback."""


class StartDryRun(StartReload, frozen=True, tag="start-dry-run"):
    """The same for the checks of a reload alone, which change nothing."""


class GetReload(msgspec.Struct, frozen=True, tag="reload"):
    """Answered by a list, which holds the decision once there is one."""

    caller: str = ""


class GetTrialRecord(msgspec.Struct, frozen=True, tag="trial-record"):
    """Answered by a list, which holds how the trial of that target ended once it has."""

    trial: Target


class GetTarget(msgspec.Struct, frozen=True, tag="pin"):
    """Answered by a list, which holds this member's target if it has one."""


class GetServed(msgspec.Struct, frozen=True, tag="served"):
    """Answered by the launch configs that this member has seen serve."""


class HasDrifted(msgspec.Struct, frozen=True, tag="has-drifted"):
    """Answered by whether the model's files are no longer those of the target."""


class GetProbe(msgspec.Struct, frozen=True, tag="probe"):
    """Answered by the request for one token that fits the running model."""

    replica: int | None = None


class KillRank(msgspec.Struct, frozen=True, tag="kill-rank"):
    """Kills a rank on this host, as the test of recovery in `trtctl accept`."""

    generation: int
    rank: int
    replica: int | None = None


# For any local user.
OpenRequest = (
    GetDaemon
    | GetStatus
    | GetIncidents
    | GetInventory
    | CanDoWithout
    | WouldInterrupt
    | HasRanks
    | CountDeployments
)
Change = Restart | Retry | SetDrained | ProposeDrain | ClearSetAside | ClearQuarantine
OfReload = (
    StartReload
    | StartRollback
    | StartDryRun
    | GetReload
    | GetTrialRecord
    | GetTarget
    | GetServed
    | HasDrifted
)
OfLaunchCheck = StartLaunchCheck | GetLaunchCheck
OfRanks = GetProbe | KillRank
OfFiles = ListFiles | GetFile | GetLastLines
OfStop = StartStop | GetStop
UserRequest = (
    OpenRequest
    | Change
    | RestartDaemon
    | GetLog
    | StartCollective
    | GetCollective
    | OfReload
    | OfLaunchCheck
    | OfRanks
    | OfFiles
    | OfStop
)
# Orders are only for holders of the key.
Request = UserRequest | Order | ReloadOrder | CheckLaunch | StopMember | KeepLastLines


class Asker(msgspec.Struct, frozen=True, kw_only=True):
    """Who has asked for a change."""

    user: str
    machine: str
    sudo_user: str = ""


class Question(msgspec.Struct, frozen=True, kw_only=True):
    """A request, with its version and the member that it is for."""

    version: int
    request: msgspec.Raw  # read only once the version is known
    host: str | None = None  # another member, to which it is passed on
    asker: Asker | None = None  # of a change
    # Between members only:
    deployment: str | None = None
    trusted: bool = False
    seconds: float | None = None  # after which the asker no longer waits


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    """What a daemon sends back: a body, or why it refuses."""

    body: msgspec.Raw = msgspec.Raw(b"null")
    refusal: tuple[Finding, ...] = ()


def is_unknown_request(findings: Sequence[Finding]) -> bool:
    """Whether a refusal is that of an earlier release, which lacks the request."""
    return findings[0].cause == Cause.CONTROL_VERSION_MISMATCH


@contextlib.contextmanager
def unless_unknown() -> Iterator[None]:
    """Leave the block quietly if a daemon of an earlier release lacks one of its requests."""
    try:
        yield
    except TrtdError as error:
        if not is_unknown_request(error.findings):
            raise


def question(
    request: Request,
    *,
    host: str | None = None,
    deployment: str | None = None,
    trusted: bool = False,
    seconds: float | None = None,
    asker: Asker | None = None,
) -> bytes:
    raw = msgspec.Raw(msgspec.json.encode(request))
    return msgspec.json.encode(
        Question(
            version=VERSION,
            request=raw,
            host=host,
            deployment=deployment,
            trusted=trusted,
            seconds=seconds,
            asker=asker,
        )
    )


def body_of(data: bytes, kind: type[T]) -> T:
    """Return the body of an answer. A refusal is raised as a TrtdError."""
    try:
        answer = msgspec.json.decode(data, type=Answer)
        if answer.refusal:
            raise TrtdError(*answer.refusal)
        return msgspec.json.decode(answer.body, type=kind)
    except msgspec.DecodeError as error:
        raise TrtdError(
            Finding(
                cause=Cause.CONTROL_VERSION_MISMATCH,
                message=f"A daemon's answer cannot be read: {error}.",
                remedy="Install the same release of trtd everywhere, and restart the daemons.",
            )
        ) from error
