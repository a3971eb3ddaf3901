"""What the shell tells the state machines."""

from dataclasses import dataclass

from trtd._core.config import Config
from trtd._core.incidents import Weight
from trtd._core.messages import Adopt, Message, Step
from trtd._core.persistent_state import ReloadCommand
from trtd._core.reload.messages import ReloadChecks, RollbackChecks
from trtd._core.replicas.copies import CopyState
from trtd._core.targets import LaunchConfig, Target
from trtd._core.view import Endpoints
from trtd._findings import Finding
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.names import Generation
from trtd._planning.read_ahead import ReadAhead
from trtd._spec.schema import Restarts, Timeouts


@dataclass(frozen=True)
class Tick:
    """The passing of time. It comes once a heartbeat."""

    unix_time: float


@dataclass(frozen=True)
class Received:
    """A message has come from another member."""

    message: Message


@dataclass(frozen=True)
class EndpointsChanged:
    """The server has other ports, since another launch config is in use."""

    endpoints: Endpoints


@dataclass(frozen=True)
class RestartAnnounced:
    """The daemon is about to make way for a successor, and its ranks stay."""


@dataclass(frozen=True)
class LimitsChanged:
    """A reload has changed these for the deployment, and so for each of its copies."""

    timeouts: Timeouts
    restarts: Restarts


@dataclass(frozen=True)
class StopAsked:
    """The daemon was told to stop."""

    at_once: bool = False  # with no wait for the requests in flight


@dataclass(frozen=True)
class HostDrainAsked:
    """An operator takes this host out of service or, with `drained=False`, puts it back."""

    drained: bool


@dataclass(frozen=True)
class SurveyAsked:
    """Someone wants a fresh inventory. A survey that is under way serves them too."""


@dataclass(frozen=True)
class Surveyed:
    """A survey of this host has ended."""

    inventory: Inventory
    launch_config: LaunchConfig  # what it was made for
    refusal: tuple[Finding, ...] = ()  # what was read and is wrong, so that waiting cannot help


@dataclass(frozen=True)
class GpuFailed:
    """A GPU of this host has had a hardware fault."""

    gpu: Gpu
    finding: Finding


@dataclass(frozen=True)
class QuarantineCleared:
    """An operator has declared these GPUs repaired."""

    ids: tuple[str, ...]


@dataclass(frozen=True)
class Warned:
    """This host's warnings have changed. These are all that it has now."""

    warnings: tuple[Finding, ...]


@dataclass(frozen=True)
class ReadAheadChanged:
    """This host has read more of the target's files ahead. With None, it reads none."""

    state: ReadAhead | None


@dataclass(frozen=True)
class RestartAsked:
    """An operator wants a new generation."""


@dataclass(frozen=True)
class RetryAsked:
    """An operator ends the back-off."""


@dataclass(frozen=True)
class HostDrainProposed:
    """An operator wants to drain a host. The head approves if the others can serve."""

    host: str


@dataclass(frozen=True)
class SetAsideCleared:
    """An operator has declared that a host which was set aside is repaired."""

    host: str


@dataclass(frozen=True)
class LinkChanged:
    """The head's connection to a host has come up, or has failed for that reason."""

    host: str
    trouble: Finding | None


@dataclass(frozen=True)
class RemoteCommandWanted:
    """The launcher on the head wants a command run on another host."""

    generation: Generation
    host: str
    command: str


@dataclass(frozen=True)
class Prepared:
    """This host is ready to launch the generation."""

    generation: Generation


@dataclass(frozen=True)
class NotPrepared:
    """This host cannot launch the generation."""

    generation: Generation
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class RankStarted:
    """A rank's server process runs on this host. It comes again if the rank gets a worker."""

    generation: Generation
    rank: int
    pid: int


@dataclass(frozen=True)
class ProgressSeen:
    """Rank 0 gave a token, or its counters show output."""

    generation: Generation
    counts_iterations: bool


@dataclass(frozen=True)
class ProbeFailed:
    """Rank 0 answered a request for one token with an error."""

    generation: Generation
    error: str


@dataclass(frozen=True)
class StepDone:
    """The ranks' stacks are saved, or their requests are drained."""

    generation: Generation
    step: Step


@dataclass(frozen=True)
class Faulted:
    """A process of the generation has died on this host, or has logged a fatal error."""

    generation: Generation
    finding: Finding
    weight: Weight
    rank: int | None = None
    lines: tuple[str, ...] = ()
    ago: float = 0.0  # in seconds, if it happened while no daemon was there


@dataclass(frozen=True)
class Released:
    """Every process and file of the generation is gone from this host."""

    generation: Generation


@dataclass(frozen=True)
class CopyChanged:
    """A copy on this host has a new state."""

    copy: str
    state: CopyState


@dataclass(frozen=True)
class CopyEnded:
    """A copy has left this host."""

    copy: str


@dataclass(frozen=True)
class SettingsStaged:
    """This host has read its spec and its key anew for a reload, and has changed nothing."""

    ticket: str
    config: Config


@dataclass(frozen=True)
class ChecksEnded:
    """Every host has answered the checks of a reload or a rollback that this member coordinates."""

    ticket: str
    command: ReloadCommand
    checks: ReloadChecks | RollbackChecks | tuple[Finding, ...]  # or why they could not be made


@dataclass(frozen=True)
class AdoptAsked:
    """Another member has sent the commit of a reload."""

    order: Adopt


@dataclass(frozen=True)
class OrderAnswered:
    """A host has answered an Adopt or a Retire, so that sending it again cannot help."""

    ticket: str
    host: str
    obeyed: bool


@dataclass(frozen=True)
class TrialFollowed:
    """A command waits for the end of this trial, which a new daemon may not have seen begin."""

    trial: Target


HostEvent = (
    StopAsked
    | HostDrainAsked
    | SurveyAsked
    | Surveyed
    | GpuFailed
    | QuarantineCleared
    | Warned
    | ReadAheadChanged
)
HeadEvent = (
    RestartAsked
    | RetryAsked
    | HostDrainProposed
    | SetAsideCleared
    | LinkChanged
    | RemoteCommandWanted
)
GrantEvent = (
    Prepared
    | NotPrepared
    | RankStarted
    | ProgressSeen
    | ProbeFailed
    | StepDone
    | Faulted
    | Released
)
CopyEvent = CopyChanged | CopyEnded
ReloadEvent = SettingsStaged | ChecksEnded | AdoptAsked | OrderAnswered | TrialFollowed
DaemonEvent = Tick | Received | EndpointsChanged | LimitsChanged | RestartAnnounced
Event = DaemonEvent | HostEvent | HeadEvent | GrantEvent | CopyEvent | ReloadEvent
