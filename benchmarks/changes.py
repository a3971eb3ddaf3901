"""What a change or a fault costs the slow model's clients, behind HAProxy and under mpirun."""

import collections
import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from benchmarks import outside
from benchmarks.baseline import Mpirun
from benchmarks.results import MeasurementError, Row, compared
from benchmarks.rig import Rig
from tests.ansible import sources
from tests.cluster.slow_model import SlowModel
from tests.compatibility.test_upgrade import MAKE_ENVIRONMENT
from tests.hosts import image, waiting
from tests.hosts.cluster import SHARE, Cluster
from tests.hosts.deployment import Deployment, skip_unloading
from tests.hosts.host import Host

_RANKS = 2
_CLIENTS = 4
_PAUSE_AFTER_FAILURE = 0.1
_SHORT_LOAD, _LONG_LOAD, _ITERATION = 3, 10, 0.02  # in seconds
_DRAIN_DELAY = 2  # as shipped


@dataclass
class _Cost:
    requests: int = 0
    failed: int = 0
    loads: int = 0

    def __str__(self) -> str:
        return f"{self.failed} of {self.requests:,}; {self.loads}"


class _Site(Deployment):
    """trtd on four hosts, HAProxy on the fifth, and the baseline on the others."""

    def __init__(self, cluster: Cluster, *, replicas: int) -> None:
        keys = {"replicas": replicas, "drain_delay": _DRAIN_DELAY, "min_ready_time": 2}
        super().__init__(cluster, ranks=_RANKS, hosts=cluster.hosts[:4], **keys)
        self.proxy = cluster.hosts[4]
        self.mpirun = Mpirun(self, cluster.hosts[5:], ranks=_RANKS)
        self.slow = _slow_model(self)
        self._updates = self._upgrades = 0

        for host in self.hosts:  # as an upgrade needs it. This also reloads systemd
            host.run("trtctl", "install", "--bin-dir", "/usr/local/bin")
        skip_unloading(self.hosts)
        self.mpirun.start()
        self.systemctl("start")
        self.settle()
        options = ("--http", "0.0.0.0:8000", "--user", "haproxy")
        config = self.trtctl("proxy-config", self.name, *options)
        self.proxy.write("/etc/haproxy/haproxy.cfg", config)
        self.proxy.run("systemctl", "start", "haproxy")
        outside.first_token(self.proxy)
        self.expected = outside.stream(self.mpirun.head)

    def trtctl(self, *words: str) -> str:
        return self.hosts[0].run("trtctl", *words)

    def settle(self) -> dict:
        """Return the status, once every replica serves and none is being replaced."""

        def is_settled(status: dict) -> bool:
            states = {each["state"] for each in status["replicas"]}
            return states == {"serving"} and not status["rollout"]

        self.wait_for_status(self.hosts[0], is_settled, "the replicas to serve")
        self.trtctl("wait")
        return self.status(self.hosts[0])

    def update(self) -> None:
        """Copy the repository, change it, and reload."""
        self._updates += 1
        name = f"repository-{self._updates}"
        copy = shutil.copytree(self.repository, self.folder / name)
        with (copy / "tensorrt_llm/1/model.py").open("a") as model:
            model.write(f"# Update {self._updates}\n")
        edit = f'/^model_repository/s|/repository[^/]*"|/{name}"|'
        waiting.for_each(self.hosts, lambda host: host.run("sed", "-i", edit, self.spec_path))
        self.trtctl("reload")

    def drain(self) -> None:
        host = self.settle()["replicas"][0]["head"]
        self.trtctl("drain", host)
        self.settle()
        self.trtctl("resume", host)

    def crash_daemon(self) -> None:
        self.signal_daemons([self.host(self.settle()["replicas"][0]["head"])], "KILL")

    def upgrade(self) -> None:
        """Install this checkout under another number, beside the old, and restart the daemons."""
        self._upgrades += 1
        version = f"99.{self._upgrades}.0"
        folder, environment = self.cluster.share / version, f"{SHARE}/trtd-{version}"
        wheel = sources.edited_wheel(
            image.wheel_of(self.cluster.layers), folder, {}, version=version
        )
        script = (MAKE_ENVIRONMENT, "sh", environment, f"{SHARE}/{version}/{wheel.name}")
        self.hosts[0].run("sh", "-ec", *script)
        programs = (f"{environment}/bin/trtd", f"{environment}/bin/trtctl")
        waiting.for_each(
            self.hosts, lambda host: host.run("ln", "-sf", *programs, "/usr/local/bin")
        )
        self.trtctl("restart-daemon")
        if {each["version"] for each in self.settle()["members"]} != {version}:
            raise MeasurementError("Not every daemon runs the new version after the upgrade.")

    def cost(self, endpoint: Host, change: Callable[[], object]) -> _Cost:
        loads = self.slow.loads()
        with _clients(endpoint, self.expected) as cost:
            change()
            self.settle()
        cost.loads = self.slow.loads() - loads
        return cost


def _slow_model(deployment: Deployment) -> SlowModel:
    """Slow the model down. The hosts see its settings under another path than this machine does."""
    folder, repository = deployment.folder, deployment.repository
    slow = SlowModel(SimpleNamespace(folder=folder, repository=repository, spec=Path("demo")))
    for path in repository.glob("*/1/model.py"):
        path.write_text(path.read_text().replace(str(deployment.cluster.share), SHARE))
    (settings,) = folder.glob("*-slow")
    for name in ("loads", "pauses", "iterations", "probes"):  # which root and trtd both write
        (settings / name).touch()
        (settings / name).chmod(0o666)
    deployment.override(ReadWritePaths=SHARE)
    return slow


def measure_changes(hosts: Rig, rounds: int) -> list[Row]:
    """One replica, as the baseline has, with hosts free for its next copy."""
    ours, theirs = collections.defaultdict(_Cost), collections.defaultdict(_Cost)
    with hosts.boot(8) as cluster:
        site = _Site(cluster, replicas=1)
        site.slow.set(load=_SHORT_LOAD, iteration=_ITERATION)
        mpirun = site.mpirun
        changes = {
            "An update": (site.update, mpirun.restart),
            "A drain": (site.drain, mpirun.move),
            "A daemon's crash": (site.crash_daemon, mpirun.crash_daemon),
            "An upgrade": (site.upgrade, mpirun.restart),
        }
        for name in [*changes] * rounds:
            for total, endpoint, change in zip(
                (ours[name], theirs[name]), (site.proxy, mpirun.head), changes[name], strict=True
            ):
                cost = site.cost(endpoint, change)
                total.requests += cost.requests
                total.failed += cost.failed
                total.loads += cost.loads

    def row(name: str, *, may_load: bool) -> Row:
        return Row(
            title=f"{name}: failed requests; loads",
            trtd=str(ours[name]),
            baseline=str(theirs[name]),
            target="No failed request" + ("" if may_load else ", and no load"),
            is_met=not ours[name].failed and (may_load or not ours[name].loads),
        )

    return [row(name, may_load=name in ("An update", "A drain")) for name in changes]


def measure_killed_rank(hosts: Rig, rounds: int) -> list[Row]:
    ours, theirs = [], []
    with hosts.boot(7) as cluster:
        site = _Site(cluster, replicas=2)
        expected = outside.generate(site.proxy)

        def turn_of_trtd() -> None:
            replica = site.settle()["replicas"][len(ours) % 2]
            time.sleep(_DRAIN_DELAY)  # by when HAProxy sends to a replica that has come back
            site.slow.set(load=_LONG_LOAD)
            loads = site.slow.loads()
            killed = outside.at_any_phase(outside.server(site.host(replica["hosts"][-1])).kill)
            # Several at once, so that some go to the replica that has died.
            answers = waiting.for_each(range(_CLIENTS), lambda _: outside.generate(site.proxy))
            ours.append(time.monotonic() - killed)
            for answer in answers:
                outside.check(answer, expected)
            outside.until(lambda: site.slow.loads() > loads, "the replica to load again")
            site.slow.set(load=0)  # the rest of that load would show nothing
            site.settle()

        def turn_of_mpirun() -> None:
            head, worker = site.mpirun.hosts
            site.slow.set(load=_LONG_LOAD)
            rank_0 = outside.server(head)
            killed = outside.at_any_phase(outside.server(worker).kill)
            theirs.append(outside.next_token(head, rank_0) - killed)
            outside.check(outside.generate(head), expected)

        for turn in outside.alternating([turn_of_trtd, turn_of_mpirun], rounds):
            turn()
    title = f"With two replicas and a load of {_LONG_LOAD} s: a killed rank to the next answer, s"
    return [compared(title, ours, theirs, "Under 0.1 x the load", below=0.1 * _LONG_LOAD)]


@contextlib.contextmanager
def _clients(endpoint: Host, expected: str | None) -> Iterator[_Cost]:
    """Count the requests of clients that stream, since HAProxy cannot try a cut stream again.

    Each has had an answer before the block begins, and has another after it has ended.
    """
    cost, over = _Cost(), threading.Event()
    outcomes: list[list[bool]] = [[] for _ in range(_CLIENTS)]

    def ask(own: list[bool]) -> None:
        while not over.is_set():
            if (answer := outside.stream(endpoint)) is None:
                time.sleep(_PAUSE_AFTER_FAILURE)
            else:
                outside.check(answer, expected)
            own.append(answer is not None)

    def wait_for_answers() -> None:
        counts = [len(own) for own in outcomes]
        outside.until(
            lambda: (
                any(client.done() for client in clients)
                or all(any(own[count:]) for own, count in zip(outcomes, counts, strict=True))
            ),
            "an answer to each client",
        )

    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(ask, own) for own in outcomes]
        try:
            wait_for_answers()
            yield cost
            wait_for_answers()
        finally:
            over.set()
    for client in clients:
        client.result()
    cost.requests = sum(map(len, outcomes))
    cost.failed = sum(own.count(False) for own in outcomes)
