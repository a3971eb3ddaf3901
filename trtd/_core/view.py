"""The whole deployment as its head sees it. Field names are those of `trtctl status --json`."""

from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._core.persistent_state import Quarantined, ReloadCommand, ReloadResult
from trtd._findings import Finding, errors

Ending = Literal["stopped", "failed", "refused"]
LiveState = Literal["waiting", "loading", "serving", "stalled", "stopping", "backoff"]
State = LiveState | Ending | Literal["unknown"]
Role = Literal["head", "worker", "spare", "waiting", "drained", "absent"]
_NEED_AN_OPERATOR = {
    Cause.REVISION_CHANGED,
    Cause.REVISION_MISMATCH,
    Cause.ENV_FILE_INVALID,
    Cause.ENV_FILE_UNREADABLE,
    Cause.PROGRAM_MISSING,
}


class Endpoints(msgspec.Struct, frozen=True, kw_only=True):
    """Where clients reach the server, each as HOST:PORT. None stands for what it lacks."""

    http: str | None = None
    grpc: str | None = None
    metrics: str | None = None  # where /metrics gives Prometheus text
    # What a client of the OpenAI API needs.
    url: str | None = None  # http://HOST:PORT/v1
    model_name: str | None = None

    @property
    def besides_http(self) -> list[str]:
        """Each other port that the server has, in words."""
        named = (("gRPC", self.grpc), ("metrics", self.metrics))
        return [f"{name} {endpoint}" for name, endpoint in named if endpoint]


class RankView(msgspec.Struct, frozen=True, kw_only=True):
    """One rank. It has no pid until it has started."""

    rank: int
    host: str
    pid: int | None


class GpuView(msgspec.Struct, frozen=True, kw_only=True):
    """One GPU, by NVML's index and by its UUID."""

    index: int
    id: str


class MemberView(msgspec.Struct, frozen=True, kw_only=True):
    """One host of the list, and its part in the deployment."""

    host: str
    role: Role
    pid: int | None = None  # the daemon's
    supervisor_pid: int | None = None
    version: str | None = None  # of the trtd that the daemon runs
    gpus: tuple[GpuView, ...] = ()  # in use by this deployment
    offered_gpus: tuple[int, ...] = ()  # indices of all usable GPUs, including those in use
    taken_gpus: tuple[int, ...] = ()  # indices of those that other deployments hold
    gpu_name: str = ""
    warm_percent: int | None = None  # of the target's files, read ahead. None if it reads none
    quarantine: tuple[Quarantined, ...] = ()

    @property
    def answers(self) -> bool:
        """Whether its daemon is there. A drained host keeps its role while it is switched off."""
        return self.role != "absent" and (self.role != "drained" or self.pid is not None)


class IncidentView(msgspec.Struct, frozen=True, kw_only=True):
    """The root cause of a generation's failure."""

    generation: int
    at: float
    cause: Cause
    host: str | None
    rank: int | None
    replica: int | None = None


class ReloadView(msgspec.Struct, frozen=True, kw_only=True):
    """The end of a reload or a rollback."""

    command: ReloadCommand
    result: ReloadResult
    at: float  # Unix time


class ReplicaView(msgspec.Struct, frozen=True, kw_only=True):
    """One replica. While it is being replaced, its old copy and its new one each have an entry."""

    replica: int
    state: State
    summary: str
    generation: int = 0
    revision: str | None = None
    head: str | None = None  # None while it has no hosts
    slot: int = 0
    hosts: tuple[str, ...] = ()
    endpoints: Endpoints = Endpoints()
    ranks: tuple[RankView, ...] = ()
    is_updated: bool = msgspec.field(default=True, name="updated")  # no change has to replace it
    is_retiring: bool = msgspec.field(default=False, name="retiring")
    last_incident: IncidentView | None = None
    failures: int = 0
    retry_at: float | None = None


class RolloutView(msgspec.Struct, frozen=True, kw_only=True):
    """A planned change that is replacing the replicas."""

    revision: str
    updated: int  # replicas that serve, and need no replacing
    is_going_back: bool = msgspec.field(default=False, name="going_back")
    is_stuck: bool = msgspec.field(default=False, name="stuck")


class View(msgspec.Struct, frozen=True, kw_only=True):
    """The status of a deployment, which the head makes and every member shows."""

    state: State
    summary: str
    generation: int = 0
    head: str | None = None
    endpoints: Endpoints = Endpoints()
    parallelism: str | None = None
    gpus_per_node: int | None = None
    revision: str | None = None  # the target's
    repository: str | None = None  # where it lies, with links resolved, or NAME@COMMIT on the hub
    ranks: tuple[RankView, ...] = ()
    members: tuple[MemberView, ...] = ()
    findings: tuple[Finding, ...] = ()
    last_incident: IncidentView | None = None
    failures: int = 0  # in a row, which is what counts against the restart budget
    retry_at: float | None = None  # Unix time, during a back-off
    last_reload: ReloadView | None = None
    # With `replicas` in the spec, the fields above are those of the first replica that serves.
    leader: str | None = None
    replicas: tuple[ReplicaView, ...] = ()
    wanted_replicas: int | None = None  # None without that key
    ready_replicas: int = 0
    rollout: RolloutView | None = None
    # It lacks the members, the replicas, the ranks and the findings, which the leader has.
    is_outline: bool = msgspec.field(default=False, name="outline")

    @property
    def serving_hosts(self) -> tuple[str, ...]:
        """The hosts that have ranks of a model that serves."""
        gangs: tuple[View | ReplicaView, ...] = self.replicas or (self,)
        serving = (each for each in gangs if each.state == "serving")
        return tuple({rank.host: None for each in serving for rank in each.ranks})

    @property
    def coordinator(self) -> str | None:
        """The member that takes an operator's orders: the leader, or else the only head."""
        return self.leader if self.wanted_replicas else self.head

    @property
    def every_replica(self) -> tuple[ReplicaView, ...]:
        """The replicas. A deployment without the key `replicas` is its own only one."""
        if self.wanted_replicas:
            return self.replicas
        only = ReplicaView(
            replica=1,
            state=self.state,
            summary=self.summary,
            generation=self.generation,
            revision=self.revision,
            head=self.head,
            hosts=tuple(dict.fromkeys(rank.host for rank in self.ranks)),
            endpoints=self.endpoints,
            ranks=self.ranks,
            last_incident=self.last_incident,
            failures=self.failures,
            retry_at=self.retry_at,
        )
        return (only,)

    @property
    def lacks_its_files(self) -> bool:
        """Whether it waits for files of the launch, which only an operator can put right."""
        causes = {finding.cause for finding in errors(self.findings)}
        return self.state == "waiting" and bool(causes & _NEED_AN_OPERATOR)
