"""Follows a launch through the log, for the faults that no single line shows."""

import re
from typing import NamedTuple

from trtd._causes import Cause
from trtd._explain import locations, log_events
from trtd._explain.phrases import Strength
from trtd._explain.search import Hit
from trtd._explain.windows import Window


class LaunchStage(NamedTuple):
    """A stage of a launch, the words that show it, and what to try if it never ends."""

    name: str
    keywords: tuple[str, ...]  # in lower case
    remedy: str


_STAGES = (
    LaunchStage(
        "Slurm's wait for the step's resources",
        ("step creation temporarily disabled", "step creation still disabled"),
        "If another step of the job holds them, pass --overlap, or give each step its own share"
        " with --exact, --mem and --gres.",
    ),
    LaunchStage(
        "the import of TensorRT-LLM, which starts MPI",
        ("tensorrt-llm version: ", "tensorrt llm version: "),
        "TLLM_LOG_LEVEL=INFO shows its progress. If MPI does not start, try `mpirun -n 1`, and see"
        " that mpi4py was built for the system's Open MPI.",
    ),
    LaunchStage(
        "MPI's start",
        (
            *("mgmn leader node", "mgmn worker node", "tllm_mpi_size", "mpipoolsession"),
            *("mpi size: ", "initializing mpi with thread mode"),
        ),
        "See that every rank has started, and that the hosts reach each other on the interface in"
        " OMPI_MCA_btl_tcp_if_include. Containers need the host's network. On one host, see that"
        " mpi4py was built for the system's Open MPI, and try `mpirun -n 1`.",
    ),
    LaunchStage(
        "NCCL's start",
        ("nccl version ", "nccl info "),
        "On one host try NCCL_P2P_DISABLE=1: if that helps, turn ACS and the IOMMU off. Across"
        " hosts check NCCL_SOCKET_IFNAME and the firewall, and try NCCL_IB_DISABLE=1.",
    ),
    LaunchStage(
        "the model's load",
        (
            *("pinned memory pool is created", "model_lifecycle.cc", "loaded engine size"),
            *("loading safetensors", "loading weights", "loading checkpoint shards"),
        ),
        "See that all ranks run and still read the model. If their GPUs are at 100%, they wait in"
        " a collective: run it again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1 and"
        " allreduce_strategy: NCCL (for an old engine, --use_custom_all_reduce disable).",
    ),
    LaunchStage(
        "the warm-up",
        ("autotuner warmup", "cuda graph warmup", "autotuning process", "capturing cuda graph"),
        "Try enable_autotuner: false, cuda_graph_config: null and allreduce_strategy: NCCL, one at"
        " a time.",
    ),
)
# A server is up, a test of NCCL or a build is through, or somebody has stopped it.
_LAUNCH_ENDED = (
    *log_events.STARTED,
    *(
        "| ready",
        "| server_id",
        "avg bus bandwidth",
        "destroy complete",
        "abort complete",
        ": opcount ",
    ),
    *("building all engines", "converting checkpoints", "waiting for in-flight requests"),
    *("exited with code", "]: stopping ", "generated text", "output [text"),
)
_TRITON_BEGINS = "pinned memory pool is created"
# On a host other than its head, vLLM never says that it serves. Its weights are the last sure sign.
_HEADLESS_BEGINS, _HEADLESS_LOADED = "headless multiproc executor", "loading weights took"


class LaunchTracker:
    """Notices a log that ends in the middle of a launch, and in which stage."""

    def __init__(self) -> None:
        self.stage: LaunchStage | None = None
        self._has_ended = self._is_headless = False
        self._last: Window | None = None

    def read(self, window: Window) -> None:
        # A running server logs the stages' keywords too, so only a new Triton starts a launch.
        self._last = window if window.lowered.strip() else self._last
        lowered, start = window.lowered, 0
        if self._has_ended and _TRITON_BEGINS not in lowered:
            return
        self._is_headless |= _HEADLESS_BEGINS in lowered
        ends = (*_LAUNCH_ENDED, _HEADLESS_LOADED) if self._is_headless else _LAUNCH_ENDED
        if (over := max(map(lowered.rfind, ends))) >= 0:
            start = lowered.find(_TRITON_BEGINS, over)
            if start < 0:
                self.stage, self._has_ended = None, True
                return
        self._has_ended = False
        latest = {
            max(lowered.rfind(keyword, start) for keyword in each.keywords): each
            for each in _STAGES
        }
        if (at := max(latest)) >= 0:
            self.stage = latest[at]

    @property
    def hit(self) -> Hit | None:
        """The log's last line, if a launch was under way there."""
        if not self.stage or not self._last:
            return None
        window = self._last
        at, _ = window.line_bounds(len(window.lowered.rstrip()) - 1)
        return Hit(
            Cause.LAUNCH_UNFINISHED,
            Strength.WARNING,
            window.offset + at,
            0,
            locations.locate(window, at),
        )


_LOADED = "loaded engine size: "
_MOST_RANKS = 4096
_EVENT = re.compile(
    rf"{_LOADED}(?P<size>\d{{1,9}})"
    r"|mpi size: (?P<world>\d{1,6}), (?P<local>mpi local size: \d{1,6}, )?rank: (?P<rank>\d{1,6})"
    r"|rank (?P<user>\d{1,6}) is using gpu (?P<gpu>\d{1,3})"
    # A launch begins or has ended.
    r"|pinned memory pool |loading: tensorrt_llm:|started httpservice|main process exited"
    r"|exited with |exited on"
)


class EngineLoadCounter:
    """Notices a launch that loads more engines than it has ranks."""

    def __init__(self) -> None:
        self.hit: Hit | None = None
        self._begin()

    def _begin(self) -> None:
        self._world = self._loads = self._size = 0
        self._ranks: set[str] = set()
        self._devices: set[tuple[str, str]] = set()
        self._repeated = False  # a rank has said twice what it says once for each instance

    def read(self, window: Window) -> None:
        lowered = window.lowered
        if self.hit or not (self._world or _LOADED in lowered or "mpi size: " in lowered):
            return
        for event in _EVENT.finditer(lowered, window.start):
            if event.start() >= window.end:
                return
            self._note(event)
            if event["size"] and self._too_many():
                at = event.start()
                location = locations.locate(window, at)
                self.hit = Hit(
                    Cause.ENGINE_LOADED_TWICE, Strength.WARNING, window.offset + at, 0, location
                )
                return
        if _LOADED not in lowered and "mpi size: " not in lowered:
            self._begin()  # a whole window later, the load is over

    def _note(self, event: re.Match[str]) -> None:
        if event["size"]:
            # An encoder, a draft model or a vision model has a size of its own.
            self._size = self._size or int(event["size"])
            self._loads += abs(int(event["size"]) - self._size) <= self._size // 20
        elif event["world"]:
            self._world = int(event["world"])
            # Releases that give the local size say this line twice for one instance.
            self._repeated |= not event["local"] and event["rank"] in self._ranks
            self._ranks.add(event["rank"])
        elif event["user"]:
            self._repeated |= (event["user"], event["gpu"]) in self._devices
            self._devices.add((event["user"], event["gpu"]))
        if event.lastindex is None or len(self._ranks) + len(self._devices) > 2 * _MOST_RANKS:
            self._begin()

    def _too_many(self) -> bool:
        seen = max(len(self._ranks), len(self._devices))
        expected = seen if self._repeated else max(self._world, seen)
        return (self._repeated or self._world > 0) and self._loads > expected
