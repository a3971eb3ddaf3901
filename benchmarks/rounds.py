"""One round of each measure, for trtd or a baseline. Each begins and ends with nothing running."""

import collections
import contextlib
import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import baseline, outside
from benchmarks.outside import until
from tests.hosts.cluster import Cluster
from tests.hosts.deployment import Deployment, finish
from trtd._core.config import PROBE_INTERVAL
from trtd._daemon import protocol
from trtd._daemon.client import ControlClient

RANKS = 3
HANG_TIMEOUT = 4.0
HOST_TIMEOUT = 3.0
_LOAD_SECONDS = 5.0
_IDLE_SECONDS = 30.0
_ENGINE_BYTES = 100 << 30


class Rounds:
    """Three hosts with a rank each, and a spare that runs only where a measure needs it."""

    def __init__(self, cluster: Cluster) -> None:
        self.figures: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
        self.phases: dict[str, list[dict[str, float]]] = collections.defaultdict(list)
        self.deployment = Deployment(cluster, ranks=RANKS)
        self._hosts = cluster.hosts[:RANKS]
        self._head, self._worker, self._spare = self._hosts[0], self._hosts[-1], cluster.hosts[-1]

    def baseline(self, unit: str) -> None:
        head, started = self._head, time.monotonic()
        head.run("systemctl", "start", unit)
        served = outside.first_token(head)
        self._note(unit, "start", served - started)
        executed = int(head.property(unit, "ExecMainStartTimestampMonotonic")) / 1e6
        self._note(unit, "launch", served - executed)
        self._note(unit, "tokens", outside.tokens_a_second(head, _LOAD_SECONDS))

        (mpirun,) = outside.processes(head, "mpirun")
        self._kill_rank(unit, lambda: not outside.is_alive(mpirun))
        head.run("systemctl", "stop", unit)
        until(lambda: not any(outside.processes(host, "tritonserver") for host in self._hosts))

    def trtd(self) -> None:
        with self._running(spare=False) as seconds:
            self._note("trtd", "start", seconds)
            self._launch()
            self._note("trtd", "tokens", outside.tokens_a_second(self._head, _LOAD_SECONDS))
            self._kill_rank("trtd", lambda: not self._is_ready())
            self._note_phases("Killed rank")
            self._note("trtd", "status", self._seconds_of("trtctl", "status"))

    def faults(self) -> None:
        """Time the faults from which the baseline never recovers."""
        with self._running(spare=False):
            stub = next(each for each in outside.server(self._head).children() if _is_llm(each))
            self._recover("stub", "Dead stub", stub.kill)
        with self._running(spare=False):
            self._recover("hang", "Hung rank", outside.server(self._worker).children()[0].suspend)
        with self._running(spare=True):
            self._recover("power", "Power cut", self._worker.power_off)
            self._worker.power_on()
        baseline.connect(self._head, self._worker)

    def idle(self) -> None:
        with self._running(spare=True):
            hosts = {"head": self._head, "worker": self._worker, "spare": self._spare}
            daemons = {}
            for role, host in hosts.items():
                supervisor, daemons[role] = outside.processes(host, "trtd")  # parents come first
                daemons[f"{role}'s supervisor"] = supervisor
            before = {role: sum(each.cpu_times()[:2]) for role, each in daemons.items()}
            time.sleep(_IDLE_SECONDS)
            for role, daemon in daemons.items():
                used = sum(daemon.cpu_times()[:2]) - before[role]
                self._note("trtd", f"{role} cpu", 100 * used / _IDLE_SECONDS)
                self._note("trtd", f"{role} memory", daemon.memory_info().rss / 1e6)

    def check(self, rounds: int) -> None:
        """Time `trtctl check`. This spoils the model: each engine becomes a sparse 100 GiB."""
        for path in self.deployment.folder.glob("engine/*.engine"):
            with path.open("ab") as file:
                file.truncate(_ENGINE_BYTES)
        for _ in range(rounds):
            self._note("trtd", "check", self._seconds_of("trtctl", "check", "demo", "--offline"))

    @contextlib.contextmanager
    def _running(self, *, spare: bool) -> Iterator[float]:
        """Run trtd with no record of earlier failures, and give the seconds to its first token."""
        deployment, hosts = self.deployment, [*self._hosts, *[self._spare] * spare]
        deployment.write_spec(
            hosts=[host.name for host in hosts],
            stall_timeout=HANG_TIMEOUT,
            hang_timeout=HANG_TIMEOUT,
            host_timeout=HOST_TIMEOUT,
        )
        started = time.monotonic()
        starting = [deployment.begin("start", host) for host in hosts]
        seconds = outside.first_token(self._head) - started
        finish(starting)
        yield seconds
        deployment.systemctl("stop", hosts)
        for host in hosts:
            host.run("rm", "-r", f"/var/lib/trtd/{deployment.name}")

    def _launch(self) -> None:
        """Time a launch from a drained host's return, so that the plan and the claim count."""
        (path,) = Path(f"/proc/{self._worker.init}/root/run/trtd").glob("*/*.sock")
        worker = ControlClient(path)
        worker.ask(protocol.SetDrained(drained=True), bool)
        self.deployment.wait_for_status(self._head, lambda now: now["state"] == "waiting", "a wait")
        time.sleep(random.uniform(0.5, 1))
        started = time.monotonic()
        worker.ask(protocol.SetDrained(drained=False), bool)
        self._note("trtd", "launch", outside.first_token(self._head) - started)

    def _kill_rank(self, who: str, has_noticed: Callable[[], bool]) -> None:
        leader, victim = outside.server(self._head), outside.server(self._worker)
        killed = _at_any_phase(victim.kill)
        self._note(who, "notice", until(has_noticed, 0.001) - killed)
        self._note(who, "recovery", self._next_token(leader) - killed)

    def _recover(self, measure: str, title: str, harm: Callable[[], None]) -> None:
        leader = outside.server(self._head)
        harmed = _at_any_phase(harm)
        self._note("trtd", measure, self._next_token(leader) - harmed)
        self._note_phases(title, self.figures["trtd", measure][-1])

    def _next_token(self, old_leader: psutil.Process) -> float:
        until(lambda: not outside.is_alive(old_leader))  # a request to it would hang
        return outside.first_token(self._head)

    def _note_phases(self, title: str, total: float | None = None) -> None:
        """trtd cannot know when a hang began, so its notice is what the other phases leave."""
        until(self._is_ready)
        listed = json.loads(self._head.run("trtctl", "incidents", "list", "demo", "--json"))
        (incident,) = listed["incidents"]
        phases = incident["phases"]
        if total is not None:
            phases["notice"] = max(total - sum(phases.values()) + phases["notice"], 0)
        self.phases[title].append(phases)

    def _is_ready(self) -> bool:
        return outside.request(self._head, 8004, "/ready") is not None

    def _seconds_of(self, *command: str) -> float:
        started = time.monotonic()
        self._head.run(*command)
        return time.monotonic() - started

    def _note(self, who: str, measure: str, value: float) -> None:
        self.figures[who, measure].append(value)


def _is_llm(stub: psutil.Process) -> bool:
    return "/tensorrt_llm/" in stub.cmdline()[1]


def _at_any_phase(harm: Callable[[], None]) -> float:
    """Do the harm at a random point of the probe's cycle, and return the time."""
    time.sleep(random.uniform(0, PROBE_INTERVAL))
    now = time.monotonic()
    harm()
    return now
