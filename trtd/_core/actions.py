"""What the state machines tell the shell to do."""

from dataclasses import dataclass

from trtd._core.messages import Adopt, Message, Outcome
from trtd._core.persistent_state import PersistentState
from trtd._core.reload.messages import Retire
from trtd._core.replicas.copies import Copy
from trtd._core.targets import LaunchConfig
from trtd._planning.inventory import Gpu
from trtd._planning.layout import Layout
from trtd._planning.names import Generation


@dataclass(frozen=True)
class Send:
    """Send a message on the mesh. It may be lost."""

    host: str
    message: Message


@dataclass(frozen=True)
class Dial:
    """Keep links to just these hosts."""

    hosts: tuple[str, ...]


@dataclass(frozen=True)
class Survey:
    """Take this host's inventory. Answered by Surveyed."""

    launch_config: LaunchConfig | None  # None: the model's files as they are now


@dataclass(frozen=True)
class Prepare:
    """Lock the GPUs and write the overlay. Answered by Prepared or NotPrepared."""

    generation: Generation
    layout: Layout


@dataclass(frozen=True)
class Reserve:
    """Keep other deployments off just these GPUs, between generations too."""

    gpus: tuple[Gpu, ...]


@dataclass(frozen=True)
class StartLauncher:
    """Launch the generation. Only the head does."""


@dataclass(frozen=True)
class RunRemoteCommand:
    """Run the command that the head's launcher has for this host, as ssh would."""

    command: str


@dataclass(frozen=True)
class SetProbing:
    """Start or stop asking rank 0 for tokens. Answered by ProgressSeen and ProbeFailed."""

    on: bool


@dataclass(frozen=True)
class Loaded:
    """Note that the model has loaded, so the ranks have started all their processes."""


@dataclass(frozen=True)
class SaveStacks:
    """Save the stacks of the ranks' processes. Answered by StepDone."""


@dataclass(frozen=True)
class DrainRequests:
    """Let rank 0 finish its requests and end. Answered by StepDone."""


@dataclass(frozen=True)
class Release:
    """End all that the last Prepare began. Answered by Released."""


@dataclass(frozen=True)
class StartCopy:
    """Run this host's part of a copy. CopyChanged tells of it, until CopyEnded."""

    copy: Copy
    takes_over: bool = False  # the member's own ranks, as they were before this step


@dataclass(frozen=True)
class RetireCopy:
    """End this host's part of a copy, after its requests or else at once. Answered by CopyEnded."""

    copy: str
    at_once: bool


@dataclass(frozen=True)
class SendOrder:
    """Send a host the commit of a reload, or retire it. If it answers, OrderAnswered follows."""

    ticket: str
    host: str
    order: Adopt | Retire


@dataclass(frozen=True)
class UseStaged:
    """Keep the model that was staged for a reload, and use its spec and key from now on."""

    order: Adopt
    with_settings: bool  # False if the spec and the key of a later reload are in use


@dataclass(frozen=True)
class Persist:
    """Write this state to disk."""

    persistent: PersistentState


@dataclass(frozen=True)
class Exit:
    """End the daemon."""

    outcome: Outcome


LaunchAction = (
    StartLauncher | RunRemoteCommand | SetProbing | Loaded | SaveStacks | DrainRequests | Release
)
CopyAction = StartCopy | RetireCopy
HostAction = Survey | Prepare | LaunchAction | CopyAction
Action = Send | Dial | HostAction | SendOrder | UseStaged | Reserve | Persist | Exit
