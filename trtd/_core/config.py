"""What the state machines know of the spec and of their own daemon, and their timings."""

from dataclasses import dataclass, replace

from trtd._core.messages import ClusterIdentity
from trtd._core.view import Endpoints
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.names import short_hash
from trtd._spec.addresses import ALL_ADDRESSES, listen_address
from trtd._spec.hostlist import fold
from trtd._spec.schema import Restarts, Spec, Timeouts

# In seconds.
HEARTBEAT = 0.5
SILENCE = 2.0  # four heartbeats; after it, a peer that has no ranks counts as absent
RESTART_GRACE = 20.0  # for which a daemon may be silent after it has announced its restart
PROBE_INTERVAL = 1.0
OVERDUE = 2 * PROBE_INTERVAL  # since the last sign of progress
CLAIM_TIMEOUT = 30.0
STACKS_TIMEOUT = 15.0  # for a host to save the stacks of its hung ranks
TEARDOWN_TIMEOUT = 20.0  # for a host's processes to go after SIGKILL
DRAIN_MARGIN = 5.0  # beyond stop_timeout, for Triton to unload its models
SETTLE_TIME = 60.0  # of serving, which ends a streak of failures

# Each failed claim restarts the head's timeouts, so hosts also count as unable after this many.
FAILED_CLAIMS = 3
FEW_HOSTS = 16  # with more, a head saves on the work and the bytes that grow with their number
_IDENTITY_TEXT_LIMIT = 200


@dataclass(frozen=True, kw_only=True)
class Config:
    """One daemon's identity, and the settings of the spec that the state machines follow."""

    host: str
    incarnation: int
    pid: int
    supervisor_pid: int | None = None
    version: str | None = None  # of trtd
    hosts: tuple[str, ...]
    constraints: PlacementConstraints
    identity: ClusterIdentity
    timeouts: Timeouts
    restarts: Restarts
    endpoints: Endpoints  # if this host is the head
    replicas: int | None = None
    is_copy: bool = False  # these hosts are one copy of a replica
    slots: int = 1
    gives_up: bool = False  # when the budget is spent, since a Slurm job pays for its nodes
    epoch: float = 0.0  # Unix time minus the state machines' time
    resumed_at: float = float("-inf")  # when the daemon last ran again after a long pause

    @classmethod
    def of(cls, spec: Spec, host: str, *, incarnation: int, pid: int) -> "Config":
        return cls(
            host=host,
            incarnation=incarnation,
            pid=pid,
            hosts=tuple(spec.hosts),
            constraints=PlacementConstraints(spec.head, spec.ranks_per_host),
            identity=identity_of(spec),
            timeouts=spec.timeouts,
            restarts=spec.restarts,
            replicas=spec.replicas,
            slots=spec.slots,
            is_copy=spec.copy is not None,
            gives_up=spec.job is not None and spec.copy is None,
            endpoints=endpoints_of(spec, host),
        )

    def at(self, unix_time: float, now: float) -> "Config":
        return replace(self, epoch=unix_time - now)

    def with_daemon_of(self, other: "Config") -> "Config":
        """Return these settings, with all that does not come from the spec taken from `other`.

        A reload must not change the incarnation, or the head would take the ranks for lost.
        """
        return replace(
            self,
            incarnation=other.incarnation,
            pid=other.pid,
            supervisor_pid=other.supervisor_pid,
            version=other.version,
            epoch=other.epoch,
            resumed_at=other.resumed_at,
        )

    @property
    def place(self) -> int:
        """This host's position in the host list, from 0."""
        return self.hosts.index(self.host)


def endpoints_of(spec: Spec, host: str) -> Endpoints:
    address = listen_address(spec, host)
    name = host if address == ALL_ADDRESSES else address
    http = f"{name}:{spec.ports.http}"
    if spec.server == "triton":
        return Endpoints(
            http=http, grpc=f"{name}:{spec.ports.grpc}", metrics=f"{name}:{spec.ports.metrics}"
        )
    # trtllm-serve's /metrics is JSON, and a read of it stalls the streams. Nobody is sent there.
    metrics = http if spec.server == "vllm" else None
    return Endpoints(
        http=http, metrics=metrics, url=f"http://{http}/v1", model_name=spec.openai.model_name
    )


def identity_of(spec: Spec) -> ClusterIdentity:
    constraints = {
        "head": spec.head,
        "ranks_per_host": spec.ranks_per_host,
        "replicas": spec.replicas,
    }
    keys = "".join(f", {key} {value}" for key, value in constraints.items() if value)
    hosts = fold(spec.hosts)
    shown = hosts if len(hosts) <= _IDENTITY_TEXT_LIMIT else hosts[:_IDENTITY_TEXT_LIMIT] + "..."
    return ClusterIdentity(deployment=spec.name, digest=short_hash(hosts, keys), text=shown + keys)
