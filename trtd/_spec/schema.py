"""A spec as the rest of trtd sees it: checked, with defaults filled in and paths absolute."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

DEFAULT_PORT_BASE = 8000
PORT_SPAN = 100  # a deployment owns port_base to port_base + 99
PORT_NAMES = ("http", "grpc", "metrics", "mesh", "health")  # each has a key NAME_port
MAX_WORLD_SIZE = 4096
MAX_REPLICAS = 1024
MAX_SLOTS = 8  # the most servers of one deployment that listen on one host
SERVER_NAMES = ("triton", "trtllm-serve", "vllm")

# Where the slots after the first find their ports, as offsets from port_base. The last ones stand
# in for any that the spec has given to a port of its own. 80 is left out, as for MPI.
_SLOT_OFFSETS = (5, 6, 7, *range(81, PORT_SPAN), 8, 9, *range(5))
_MPI_OFFSET = 10

ProbeValue = bool | int | float | str


@dataclass(frozen=True, kw_only=True)
class Ports:
    """The TCP ports of a deployment, which are the same on every host."""

    http: int
    grpc: int
    metrics: int
    mesh: int
    health: int
    mpi_control: range  # mpirun and its daemons
    mpi_data: range  # one for each rank of a host
    slot: int = field(default=0, repr=False)  # that `http`, `grpc` and `metrics` belong to
    shift: int = field(default=0, repr=False)  # from the ports that the spec names

    @classmethod
    def from_base(cls, base: int = DEFAULT_PORT_BASE) -> "Ports":
        return cls(
            http=base,
            grpc=base + 1,
            metrics=base + 2,
            mesh=base + 3,
            health=base + 4,
            mpi_control=range(base + _MPI_OFFSET, base + 40),
            mpi_data=range(base + 40, base + 80),  # short of 8080, which people want for HTTP
        )

    def shifted(self, shift: int) -> "Ports":
        """Return the ports that lie `shift` above those that the spec names."""
        by = shift - self.shift
        control, data = self.mpi_control, self.mpi_data
        return replace(
            self,
            **{name: getattr(self, name) + by for name in PORT_NAMES},
            mpi_control=range(control.start + by, control.stop + by),
            mpi_data=range(data.start + by, data.stop + by),
            shift=shift,
        )

    @property
    def of_revision(self) -> tuple[int, int, int]:
        """The server's ports as a revision has them, which is the same at any shift."""
        return self.http - self.shift, self.grpc - self.shift, self.metrics - self.shift

    def with_revision(self, ports: tuple[int, int, int]) -> "Ports":
        """Return these ports with the server's replaced by a value of `of_revision`."""
        http, grpc, metrics = (port + self.shift for port in ports)
        return replace(self, http=http, grpc=grpc, metrics=metrics)

    def of_slot(self, slot: int) -> "Ports":
        """Return the ports of the server in one of a host's slots. Call it on the spec's own.

        All slots share MPI's ranges, since MPI's daemons and ranks each take a port that is free.
        """
        if self.slot or not 0 <= slot < MAX_SLOTS:
            raise ValueError(f"The ports of slot {self.slot} give none for slot {slot}.")
        if not slot:
            return self
        base = self.mpi_control.start - _MPI_OFFSET
        own = {getattr(self, name) for name in PORT_NAMES}
        free = [base + offset for offset in _SLOT_OFFSETS if base + offset not in own]
        http, grpc, metrics = free[3 * (slot - 1) : 3 * slot]
        return replace(self, http=http, grpc=grpc, metrics=metrics, slot=slot)

    @property
    def master(self) -> int:
        """The head's port at which vLLM's hosts meet. It is in a range that only MPI would use."""
        return self.mpi_control[self.slot]


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """A spec's timeouts, in seconds."""

    gather: float = 5.0  # for absent hosts, once those present could serve
    load: float = 1800.0  # from launch to the first token
    host: float = 10.0  # of silence, before a host with ranks counts as lost
    drain_delay: float = 2.0  # from the fall of /ready to the drain, for a balancer to see it
    min_ready_time: float = 15.0  # that a new revision serves before an old replica makes way
    stop: float = 30.0  # for requests in flight
    stall: float = 10.0  # without progress, before readiness ends
    hang: float | None = None  # likewise, before a restart
    wait: float = 300.0  # that a Slurm job may go without ranks

    def until_hung(self, *, counts_iterations: bool) -> float:
        """Return the seconds without progress after which the ranks count as hung.

        The default is far longer without an iteration counter, since one long request then looks
        just like a hang.
        """
        return self.hang or max(30.0 if counts_iterations else 300.0, self.stall)


@dataclass(frozen=True, kw_only=True)
class Restarts:
    """The limits on the back-off between failed launches."""

    budget: int = 10  # failures in a row, after which the back-off is at its longest
    max_backoff: float = 300.0  # in seconds


@dataclass(frozen=True, kw_only=True)
class Renewal:
    """How a Slurm job submits its successor, so that the service outlives the time limit."""

    queue_time: float = 900.0  # seconds to allow for the successor's wait in the queue
    sbatch_args: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    """The settings that may differ from host to host."""

    slots: int | None = None  # the most ranks, from the hostfile
    gpus: tuple[int | str, ...] | None = None  # nvidia-smi indices, or UUIDs
    declared_gpus: tuple[str, ...] | None = None  # names of devices, in place of NVML's
    interface: str | None = None  # a name, or an IPv4 network
    rdma_devices: tuple[str, ...] = ()
    listen_address: str | None = None  # of rank 0's ports
    job: int | None = None  # the Slurm job that the declared GPUs belong to


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    """What a spec says of its model. Engines and the LLM API need none of it."""

    load_models: tuple[str, ...] = ()  # empty for all
    world_size: int | None = None
    mpi_model: str | None = None  # the model that every rank loads
    probe_model: str | None = None
    probe: Mapping[str, tuple[ProbeValue, ...]] = field(default_factory=dict)  # by input
    places: Mapping[str, str] = field(default_factory=dict, compare=False)  # each key's file:line

    def where(self, key: str) -> str:
        """Return `file:line` of a key, or an empty string if the spec does not have it."""
        return self.places.get(key, "")


@dataclass(frozen=True, kw_only=True)
class OpenAiKeys:
    """What a spec says of a server that speaks the OpenAI API: trtllm-serve or vLLM."""

    model: str = ""  # an absolute folder, or a name on the hub
    model_revision: str | None = None  # a branch, a tag or a commit on the hub
    model_name: str = ""  # what clients call it
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: int = 1  # a divisor of tensor_parallel. It adds no ranks
    options_file: Path | None = None
    program: str | None = None  # an absolute path, or a bare name to find on PATH
    places: Mapping[str, str] = field(default_factory=dict, compare=False)  # each key's file:line

    @property
    def is_from_hub(self) -> bool:
        return not self.model.startswith("/")

    def where(self, key: str) -> str:
        """Return `file:line` of any top-level key, or an empty string if the spec lacks it."""
        return self.places.get(key, "")


@dataclass(frozen=True, kw_only=True)
class CopySettings:
    """What sets the spec of one copy of a replica apart from the deployment's."""

    id: str
    replica: int
    slot: int
    gpus: tuple[str, ...]  # on this host


@dataclass(frozen=True, kw_only=True)
class Spec:
    """One deployment's settings."""

    name: str
    path: Path  # in a Slurm job, the job's record
    model_repository: Path = Path()  # only Triton has one
    hosts: Mapping[str, HostSettings]  # in the list's order
    key_file: Path
    server: str = "triton"  # one of SERVER_NAMES
    head: str | None = None
    replicas: int | None = None  # None for one gang, whose head keeps its address
    tritonserver: str | None = None  # an absolute path, or a bare name to find on PATH
    mpirun: str = "mpirun"  # likewise
    llmapi_launcher: str = "trtllm-llmapi-launch"  # likewise
    model_keys: ModelKeys = field(default_factory=ModelKeys)
    openai: OpenAiKeys = field(default_factory=OpenAiKeys)  # empty for Triton
    server_args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    env_file: Path | None = None
    state_dir: Path | None = None
    ranks_per_host: int | None = None
    ports: Ports = field(default_factory=Ports.from_base)
    timeouts: Timeouts = Timeouts()
    restarts: Restarts = Restarts()
    read_ahead_rate: float = 200e6  # in bytes a second. With 0, nothing is read ahead
    waive: frozenset[str] = frozenset()  # causes whose errors count as warnings
    renewal: Renewal | None = None
    job: int | None = None  # Slurm's id
    source: Path | None = None  # in a job, the spec that its record names
    copy: CopySettings | None = None  # only in a spec that a daemon has derived for a copy
    awaits_job: bool = False  # it has no host list, and `hosts` are placeholders

    @property
    def folder(self) -> Path:
        """The folder from which relative paths start."""
        return (self.source or self.path).parent

    @property
    def replica(self) -> int | None:
        return self.copy.replica if self.copy else None

    @property
    def slots(self) -> int:
        """How many slots a host can need: one for each replica, and one for a replacement."""
        return min(self.replicas + 1, MAX_SLOTS) if self.replicas else 1

    @property
    def port_blocks(self) -> tuple[Ports, ...]:
        """Every block of ports at which the deployment can appear.

        A Slurm job and its successor may share nodes, so they take two blocks in turn.
        """
        return tuple(map(self.ports.shifted, (0, PORT_SPAN) if self.renewal else (0,)))

    @property
    def has_mesh(self) -> bool:
        """Whether members listen on the mesh. A job always does, so the login node can reach it."""
        return len(self.hosts) > 1 or self.job is not None
