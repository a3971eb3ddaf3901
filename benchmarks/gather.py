"""How long many hosts take to gather and plan, over real sockets.

Every member is the real state machine on the real mesh, each on a loopback address of its own.
Their inventories are ready-made, and nothing is launched. The head has a process to itself, as it
has a host, and the other members share a few.
"""

import asyncio
import collections
import contextlib
import multiprocessing
import queue
import resource
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from pathlib import Path

from benchmarks import outside
from benchmarks.results import MeasurementError, Row, compared, figure
from trtd._aio import Tasks
from trtd._core import actions, events, node
from trtd._core.config import HEARTBEAT, Config
from trtd._core.persistent_state import PersistentState
from trtd._core.targets import LaunchConfig
from trtd._mesh import keys
from trtd._mesh.transport import Mesh
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.model_facts import Shape
from trtd._spec.schema import HostSettings, Ports, Spec

_FEW, _MANY, _TARGET = 256, 1024, 5
_GPUS = 8
_HOSTS_A_REPLICA = 8
_MEMBERS_A_PROCESS = 256
_PORT_BASE = 32100
_TIMEOUT = 60
_MOST_RIVALS = 8  # each dials all hosts, and more would bury this machine


@dataclass(frozen=True)
class _Planned:
    """What it took until the head had a plan, and claimed its own GPUs."""

    seconds: float
    processor_seconds: float  # of the head's process
    rivals: int = 0  # other members that tried to lead


@dataclass(frozen=True)
class _Dialled:
    """The news that a member other than the first has made itself head."""


_News = _Planned | _Dialled | Exception


class _Member:
    """A member's state machines and mesh, with no host behind them."""

    def __init__(
        self,
        spec: Spec,
        host: str,
        key: keys.ClusterKey,
        tasks: Tasks,
        tell: Callable[[_News], None],
    ) -> None:
        self._tell = tell
        self._queue: collections.deque[events.Event] = collections.deque()
        self._config = Config.of(spec, host, incarnation=1, pid=1)
        self.mesh = Mesh(key, host, spec.ports.mesh, tasks=tasks, emit=self.emit)
        gpus = tuple(
            Gpu(id=f"GPU-{uuid.uuid4()}", index=index, name="NVIDIA H100", memory=80 << 30)
            for index in range(_GPUS)
        )
        stages = _HOSTS_A_REPLICA if spec.replicas else len(spec.hosts)
        shape = Shape(tp=_GPUS, pp=stages, release=(1, 0))
        self._inventory = Inventory(gpus=gpus, shape=shape, revision="first")

    def start(self) -> None:
        self._started = time.monotonic(), time.process_time()
        self._node = node.start(self._config, PersistentState(), time.monotonic())

    async def tick(self) -> None:
        while True:
            self.emit(events.Tick(time.time()))
            await asyncio.sleep(HEARTBEAT)

    def emit(self, event: events.Event) -> None:
        self._queue.append(event)
        if len(self._queue) > 1:
            return
        while self._queue:
            self._node, todo = node.step(self._node, self._queue[0], time.monotonic())
            for action in todo:
                self._perform(action)
            self._queue.popleft()

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Send(host, message):
                self.mesh.send(host, message)
            case actions.Dial(hosts):
                if hosts and self._config.place:
                    self._tell(_Dialled())
                self.mesh.dial(hosts)
            case actions.Survey():
                config = LaunchConfig(key="first", revision="first")
                self.emit(events.Surveyed(self._inventory, config))
            case actions.Prepare() | actions.StartCopy() if not self._config.place:
                began, used = self._started
                self._tell(_Planned(time.monotonic() - began, time.process_time() - used))


async def _live(
    spec: Spec, hosts: Sequence[str], ready: Barrier, tell: Callable[[_News], None]
) -> None:
    """Run these members until the process is killed. They start when all processes listen."""
    tasks, key = Tasks(tell), keys.read(spec.key_file)
    members = [_Member(spec, host, key, tasks, tell) for host in hosts]
    for member in members:
        if obstacle := await member.mesh.listen():
            tell(MeasurementError(obstacle.message))
    ready.wait()
    for member in members:
        member.start()
        tasks.start(member.tick())
    await asyncio.sleep(_TIMEOUT)


def _run(*arguments: object) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    asyncio.run(_live(*arguments))


def _gather(size: int, key_file: Path, *, with_replicas: bool) -> _Planned:
    hosts = [f"127.1.{number // 200}.{number % 200 + 1}" for number in range(size)]
    spec = Spec(
        name="gather",
        path=Path("gather.toml"),
        model_repository=Path("models"),
        hosts=dict.fromkeys(hosts, HostSettings()),
        key_file=key_file,
        ports=Ports.from_base(_PORT_BASE),
        replicas=size // _HOSTS_A_REPLICA if with_replicas else None,
    )
    others = (hosts[at : at + _MEMBERS_A_PROCESS] for at in range(1, size, _MEMBERS_A_PROCESS))
    groups = [hosts[:1], *others]
    context = multiprocessing.get_context("fork")
    ready, news = context.Barrier(len(groups)), context.Queue()
    with contextlib.ExitStack() as stack:
        for group in groups:
            process = context.Process(target=_run, args=(spec, group, ready, news.put))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        for rivals in range(_MOST_RIVALS + 1):
            try:
                told = news.get(timeout=_TIMEOUT)
            except queue.Empty:
                raise MeasurementError(f"{size} hosts had no plan in {_TIMEOUT} s.") from None
            if isinstance(told, Exception):
                raise told
            if isinstance(told, _Planned):
                return _Planned(told.seconds, told.processor_seconds, rivals)
    raise MeasurementError(f"More than {_MOST_RIVALS} of {size} members have tried to lead.")


def measure(rounds: int) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="trtd-bench-") as folder:
        key_file = Path(folder, "key")
        keys.write_new(key_file)
        return [_row(rounds, key_file, with_replicas=each) for each in (False, True)]


def _row(rounds: int, key_file: Path, *, with_replicas: bool) -> Row:
    runs = collections.defaultdict(list)
    for size in outside.alternating([_FEW, _MANY], rounds):
        runs[size].append(_gather(size, key_file, with_replicas=with_replicas))
    few, many = ([run.seconds for run in runs[size]] for size in (_FEW, _MANY))
    details = (
        f"With {size:,} hosts the head computed for "
        f"{figure(statistics.median(run.processor_seconds for run in each))} s, "
        f"and had up to {max(run.rivals for run in each)} rivals."
        for size, each in runs.items()
    )
    return compared(
        f"{_MANY:,} hosts to a plan{', with replicas' * with_replicas}, beside {_FEW}, s",
        many,
        few,
        f"At most {_TARGET} x",
        below=_TARGET * statistics.median(few),
        details=" ".join(details),
    )
