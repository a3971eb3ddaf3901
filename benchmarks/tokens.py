"""Tokens a second under trtd and under the tuned mpirun.

A machine's speed drifts, so the two take turns of a second. Each has hosts of its own, which are
frozen during the other's turn. A request in flight goes on at its side's next turn.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks import outside, results, rig
from benchmarks.baseline import Mpirun
from benchmarks.results import MeasurementError, Row
from benchmarks.rig import RANKS, Rig
from tests.hosts.cluster import Cluster
from tests.hosts.deployment import Deployment, skip_unloading
from tests.hosts.host import Host

_TARGET = 0.98
_CLIENTS = 8  # as many as the model has places in a batch
_TURNS = 6  # of each side in a round
# trtd's timers run on while it is frozen. In a turn of just under their longest period, each fires
# about as often as it does with no pauses.
_TURN_SECONDS = 0.95


class _Side:
    """The hosts of trtd or of the baseline, with a clock that runs only during their turns."""

    def __init__(self, cluster: Cluster, hosts: Sequence[Host]) -> None:
        self._head = hosts[0]
        self._switches = [
            cluster.sandbox.cgroup(host.name).folders[0] / "cgroup.freeze" for host in hosts
        ]
        self._turns: list[tuple[float, float]] = []

    def set_frozen(self, *, frozen: bool) -> None:
        for switch in self._switches:
            switch.write_text(str(int(frozen)))

    def take_turn(self) -> None:
        started = time.monotonic()
        self.set_frozen(frozen=False)
        time.sleep(_TURN_SECONDS)
        self.set_frozen(frozen=True)
        self._turns.append((started, time.monotonic()))

    def ask(self, expected: str | None, over: threading.Event) -> list[float]:
        """Be one client, and return the times of its answers."""
        times = []
        while not over.is_set():
            outside.check(outside.generate(self._head, outside.TOKENS), expected)
            times.append(time.monotonic())
        return times

    def tokens_a_second(self, answered: Sequence[float]) -> float:
        """Return one client's rate, from its first answer to its last within the turns."""
        clock = [
            sum(max(min(at, end) - start, 0) for start, end in self._turns)
            for at in answered
            if at <= self._turns[-1][1]
        ]
        if len(clock) <= 1:
            raise MeasurementError("A client got fewer than two answers in a round.")
        return (len(clock) - 1) * outside.TOKENS / (clock[-1] - clock[0])


def measure(hosts: Rig, rounds: int) -> list[Row]:
    """Each round launches both anew, since one launch may be a little faster than the next."""
    rates, percents = [], []
    with hosts.boot(2 * RANKS) as cluster:
        deployment = Deployment(cluster, ranks=RANKS, hosts=cluster.hosts[:RANKS])
        skip_unloading(deployment.hosts)
        mpirun = Mpirun(deployment, cluster.hosts[RANKS:])
        for number in range(max(rounds, 2)):
            mpirun.start()
            with rig.running(deployment):
                expected = outside.generate(mpirun.head, outside.TOKENS)
                sides = [_Side(cluster, deployment.hosts), _Side(cluster, mpirun.hosts)]
                own = [each for host in deployment.hosts for each in outside.trtd_processes(host)]
                before = sum(map(outside.processor_seconds, own))
                found = _round(sides[::-1] if number % 2 else sides, expected)
                used = sum(map(outside.processor_seconds, own)) - before
                percents.append(100 * used / (_TURNS * _TURN_SECONDS * os.cpu_count()))
                rates.append([found[side] for side in sides])
            mpirun.stop()
    ours, theirs = zip(*rates, strict=True)
    ratio, low, high = results.paired_ratio(ours, theirs)
    is_open = low < _TARGET < high
    each = ", ".join(f"{one / other:.3f}" for one, other in rates)
    row = Row(
        title=f"Tokens a second, to {_CLIENTS} clients",
        trtd=results.spread(ours),
        baseline=results.spread(theirs),
        ratio=f"{ratio:.3f} (95%: {low:.3f}-{high:.3f})",
        target=f"At least {_TARGET} x" + (", which lies within the interval" if is_open else ""),
        is_met=ratio >= _TARGET,
        details=f"Each round's ratio: {each}. trtd's own processes took "
        f"{results.spread(percents)}% of the cores, which they share with the ranks here.",
    )
    return [row]


def _round(sides: Sequence[_Side], expected: str | None) -> dict[_Side, float]:
    over = threading.Event()
    with ThreadPoolExecutor(len(sides) * _CLIENTS) as pool, contextlib.ExitStack() as stack:
        for side in sides:
            stack.callback(side.set_frozen, frozen=False)
            side.set_frozen(frozen=True)
        stack.callback(over.set)
        clients = {
            side: [pool.submit(side.ask, expected, over) for _ in range(_CLIENTS)] for side in sides
        }
        for side in [*sides] * _TURNS:
            side.take_turn()
    return {
        side: math.fsum(side.tokens_a_second(client.result()) for client in clients[side])
        for side in sides
    }
