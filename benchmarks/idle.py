"""What trtd's own processes take of a host, while the model serves and no client asks."""

import collections
import statistics
import time
from collections.abc import Iterable, Iterator

import psutil

from benchmarks import outside, rig
from benchmarks.results import Row, compared, figure
from benchmarks.rig import RANKS, Rig
from tests.hosts.deployment import Deployment, skip_unloading

_SETTLING_SECONDS, _ROUND_SECONDS = 3, 7


def measure(hosts: Rig, rounds: int) -> list[Row]:
    with hosts.boot(RANKS + 1) as cluster:
        deployment = Deployment(cluster, ranks=RANKS)
        skip_unloading(cluster.hosts)
        roles = {"head": cluster.hosts[0], "worker": cluster.hosts[1], "spare": cluster.hosts[-1]}
        with rig.running(deployment):
            time.sleep(_SETTLING_SECONDS)
            usages = [_Usage(role, outside.trtd_processes(host)) for role, host in roles.items()]
            for _ in range(rounds):
                time.sleep(_ROUND_SECONDS)
                for usage in usages:
                    usage.sample()
            return [row for usage in usages for row in usage.rows()]


class _Usage:
    """The processor time and the memory of one host's processes, from sample to sample."""

    def __init__(self, role: str, processes: list[psutil.Process]) -> None:
        self._role, self._processes = role, processes
        self._percents: list[list[float]] = []  # for each sample, of each process
        self._megabytes: list[float] = []
        self._at, self._used = time.monotonic(), list(map(outside.processor_seconds, processes))

    def sample(self) -> None:
        now, used = time.monotonic(), list(map(outside.processor_seconds, self._processes))
        pairs = zip(used, self._used, strict=True)
        self._percents.append([100 * (new - old) / (now - self._at) for new, old in pairs])
        self._megabytes.append(_megabytes(self._processes))
        self._at, self._used = now, used

    def rows(self) -> Iterator[Row]:
        shares = self._by_process(map(statistics.median, zip(*self._percents, strict=True)))
        yield compared(
            f"An idle {self._role}, % of a core",
            list(map(sum, self._percents)),
            (),
            "Under 2",
            below=2,
            details=f"By process: {shares}.",
        )
        sizes = self._by_process(each.memory_info().rss / 1e6 for each in self._processes)
        yield compared(
            f"An idle {self._role}, MB",
            self._megabytes,
            (),
            "Under 90",
            below=90,
            details=f"By process, each with the files that it shares: {sizes}.",
        )

    def _by_process(self, values: Iterable[float]) -> str:
        pairs = zip(self._processes, values, strict=True)
        return ", ".join(f"{process.name()} {figure(value)}" for process, value in pairs)


def _megabytes(processes: Iterable[psutil.Process]) -> float:
    """Return their resident memory. A file that several map, such as Python itself, counts once."""
    anonymous, files = 0, collections.Counter[str]()
    for mapping in (each for process in processes for each in process.memory_maps()):
        anonymous += mapping.anonymous
        files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
    return (anonymous + files.total()) / 1e6
