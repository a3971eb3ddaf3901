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
    gpu_name: str = ""
    quarantine: tuple[Quarantined, ...] = ()


class IncidentView(msgspec.Struct, frozen=True, kw_only=True):
    """The root cause of a generation's failure."""

    generation: int
    at: float
    cause: Cause
    host: str | None
    rank: int | None


class ReloadView(msgspec.Struct, frozen=True, kw_only=True):
    """The end of a reload or a rollback."""

    command: ReloadCommand
    result: ReloadResult
    at: float  # Unix time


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

    @property
    def lacks_its_files(self) -> bool:
        """Whether it waits for files of the launch, which only an operator can put right."""
        causes = {finding.cause for finding in errors(self.findings)}
        return self.state == "waiting" and bool(causes & _NEED_AN_OPERATOR)
