"""What trtd needs of an inference server. Nothing else in trtd knows which one it runs."""

import re
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core.targets import ModelSource
from trtd._core.view import Endpoints
from trtd._findings import Finding
from trtd._host.process import Process
from trtd._planning.checks.shared_memory import Room
from trtd._planning.inventory import Versions
from trtd._planning.layout import Layout
from trtd._planning.model_facts import Needs, Probe, Shape
from trtd._planning.names import Scratch
from trtd._servers.snapshot import ModelOutline, ModelSnapshot, ServedModel
from trtd._spec.schema import Spec

LLM_API = "the LLM API"  # the owner of the vital processes of TensorRT-LLM's LLM API
TIME_FORMAT = "%m/%d/%Y-%H:%M:%S"  # of the time in a fatal line
# A pattern for the errors after which every CUDA call of the process fails.
STICKY_CUDA_ERRORS = (
    rb"an illegal memory access|an illegal instruction|misaligned address"
    rb"|device-side assert triggered|unspecified launch failure"
)


@dataclass(frozen=True, kw_only=True)
class Installation:
    """What a look into the server's installation on this host has found."""

    findings: tuple[Finding, ...] = ()
    versions: Versions = field(default_factory=Versions)
    python: str = ""  # the server's Python, in words; empty if it was not looked into
    pools: tuple[tuple[int, int], ...] = ()  # GPU memory that the server takes: ordinal, bytes


@dataclass(frozen=True, kw_only=True)
class RankCommand:
    """The command of one server process."""

    rank: int
    rank_count: int = 1  # it has the ranks from `rank` on. The launcher decides how many
    host: str
    argv: tuple[str, ...]
    env: dict[str, str]  # without the secrets of `env_file`, which only the rank's own host adds
    cpus: tuple[int, ...]  # those near its GPU; empty for any
    behind_llm_api_launcher: bool  # `argv[0]` runs the rest in the background; see the wrapper


@dataclass(frozen=True)
class FatalLine:
    """A line after which a rank cannot serve again, although its processes may stay alive."""

    prefix: re.Pattern[bytes]  # what the logger puts first, with any time as the group `time`
    words: bytes  # how the message starts
    cause: Cause | None  # unless the log proves another. None if the line tells of a process's end
    rest: re.Pattern[bytes] = re.compile(rb"")  # what must follow the words
    # For a line with no time: a line with one, harmless by itself, that is logged just before it.
    announced_by: "FatalLine | None" = None
    time_format: str = TIME_FORMAT


class VitalProcess(NamedTuple):
    """A descendant of a rank's command, without which the rank cannot serve."""

    rank: int
    parent: int
    pid: int
    owner: str  # for messages: the name of a model, or LLM_API
    cause: Cause = Cause.PYTHON_STUB_DEAD  # of its death


class Worker(NamedTuple):
    """The process of one rank, where a server process starts one for each of its ranks."""

    rank: int
    parent: int
    pid: int


class ProbeError(Exception):
    """The server has answered a probe with something other than a token."""


class Prober(Protocol):
    """A client's connection to the server."""

    endpoint: str  # as HOST:PORT

    async def ask(self, probe: Probe) -> None:
        """Return once a token has come, however long that takes. Raises ProbeError."""

    async def close(self) -> None: ...


class Watcher(Protocol):
    """Watches one generation for progress, through rank 0's ports and from any of its hosts."""

    @property
    def counts_iterations(self) -> bool:
        """Whether even one long answer shows progress all the time, so a hang is soon known."""

    @property
    def latency(self) -> float | None:
        """The probe's time to its token, in seconds. It grows while a probe is unanswered."""

    def take_over(self, *, counts_iterations: bool) -> None:
        """Go on from an earlier daemon's watcher, which has seen the first token."""

    def watch(self) -> AsyncGenerator[str | None, None]:
        """Yield None for each sign of progress, and the text of each probe error that counts.

        Only output is progress. The first sign must be a whole answer: it makes the model ready.
        """


class HeldConnections(Protocol):
    """A drain's own connections, which stay open without the daemon until they are shut down."""

    @property
    def inherited(self) -> Sequence[socket.socket]:
        """Those of an earlier daemon, which had begun this drain."""

    def add(self, connection: socket.socket) -> None: ...


ModelT = TypeVar("ModelT", bound=ServedModel)
WatcherT = TypeVar("WatcherT", bound=Watcher)


class Server(ABC, Generic[ModelT, WatcherT]):
    """One kind of inference server. It holds no state, and gets back its own model and watcher.

    The methods that read or write files block, so the daemon calls them in a thread.
    """

    fatal_lines: Sequence[FatalLine]  # after which a rank cannot serve, though it may stay alive
    stray_files: Sequence[str] = ()  # patterns of the names that it chooses itself in /dev/shm

    # The model. These run wherever its files are, with or without the server installed.

    @abstractmethod
    def read_model(
        self, spec: Spec, review_shape: Callable[[Shape], Iterable[Finding]] = lambda _: ()
    ) -> ModelT:
        """Read and check the model. Raises TrtdError, or ConditionError if waiting may help.

        The error holds every finding, with those of `review_shape` if the shape could be read.
        """

    @abstractmethod
    def take_snapshot(self, spec: Spec, source: ModelSource | None = None) -> ModelSnapshot:
        """Read the model and hash its files. `source` says where another host has found them."""

    def fetch_snapshot(
        self, spec: Spec, source: ModelSource | None = None, *, for_reload: bool = False
    ) -> ModelSnapshot:
        """Take a snapshot for a daemon, which alone downloads a model that its host lacks.

        That goes on in the background, and meanwhile a ConditionError tells how far it is.
        """
        del for_reload
        return self.take_snapshot(spec, source)

    @abstractmethod
    def review_copy(self, model: ModelT) -> Iterable[Finding]:
        """Return the signs that a new revision's files have been copied only in part."""

    @abstractmethod
    def corrections(self, model: ModelT, gpus_per_node: int | None) -> tuple[Finding, ...]:
        """Tell the user of each setting that `write_files` overrides."""

    # The host.

    @abstractmethod
    def find_program(self, spec: Spec) -> str:
        """Return the path of the server's program. Raises ConditionError."""

    @abstractmethod
    def guess_program(self, spec: Spec) -> str:
        """Return the program to show in a plan, which may be made far from the cluster."""

    @abstractmethod
    def ports(self, spec: Spec) -> Mapping[int, str]:
        """Return the ports on which rank 0 listens, each with its purpose in words."""

    @abstractmethod
    def review_installation(
        self, spec: Spec, model: ModelT | None, needs: Needs, env: Mapping[str, str]
    ) -> Installation:
        """Look into the server's libraries without running it. `env` is that of the ranks."""

    @abstractmethod
    def review_shared_memory(
        self, spec: Spec, model: ModelT | None, room: Room, *, is_head: bool
    ) -> Iterable[Finding]:
        """Return an error if /dev/shm is too small for a worker's launch, or for the head's."""

    # A launch.

    @abstractmethod
    def write_files(self, model: ModelT, layout: Layout, scratch: Scratch) -> None:
        """Write what the commands need into `scratch.folder`. The user's files never change."""

    @abstractmethod
    def commands(
        self,
        spec: Spec,
        model: ModelT,
        layout: Layout,
        host: str,
        *,
        program: str,
        scratch: Scratch,
        site_variables: Set[str],
    ) -> tuple[RankCommand, ...]:
        """Return the command of each process on `host`. No default replaces a site's variable."""

    async def wait_for_ports(self, spec: Spec, host: str, tell: Callable[[Finding], None]) -> None:
        """Return once rank 0 may be started on `host`, and `tell` why if that is not at once."""

    @abstractmethod
    def find_vital_processes(
        self, servers: Mapping[int, int], started: Mapping[int, int]
    ) -> list[VitalProcess]:
        """Find them by each rank's pids: of its server, and of what its wrapper has started."""

    def find_workers(self, server: int, shape: Shape) -> list[Worker]:
        """Find those that the server process with this pid has started so far. Most start none."""
        return []

    def remove_leftovers(self) -> None:
        """Remove what the killed servers of earlier generations have left outside their files."""

    def logged_worker_death(self, lines: Sequence[str]) -> tuple[int, int] | None:
        """Return the rank and exit code of the first worker that the log says has ended."""
        return None

    def outline(self, model: ModelT) -> ModelOutline:
        """Return what `watcher` needs of the model. A later daemon gets only that."""
        return ModelOutline(shape=model.shape, probe=model.probe)

    @abstractmethod
    def watcher(
        self, spec: Spec, model: ModelT | ModelOutline, head: str, host: str, env: Mapping[str, str]
    ) -> WatcherT:
        """Return a watcher that runs on `host`. It connects only once it is told to watch.

        `env` is that of the ranks, with its secrets, and so with any API key.
        """

    @abstractmethod
    def prober(self, endpoints: Endpoints, env: Mapping[str, str]) -> Prober:
        """Connect as a client would, with any API key in `env`. Call it in a running loop."""

    @abstractmethod
    async def drain(
        self, spec: Spec, server: Process, watcher: WatcherT, tasks: Tasks, held: HeldConnections
    ) -> None:
        """Let rank 0's server finish its requests, and end it. The head keeps the deadline.

        A later daemon calls it again, and then no signal reaches the server twice.
        """
