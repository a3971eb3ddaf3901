"""A start, a launch and a killed rank, under trtd and the tuned mpirun in turn."""

import collections
import random
import statistics
import time
from collections.abc import Callable

import psutil

from benchmarks import outside, rig
from benchmarks.baseline import Mpirun
from benchmarks.results import Row, compared, figure
from benchmarks.rig import RANKS, Rig
from tests.hosts.deployment import Deployment, skip_unloading
from tests.hosts.host import Host
from trtd._daemon import protocol
from trtd._daemon.client import ControlClient

Figures = dict[str, list[float]]


def measure(hosts: Rig, rounds: int) -> list[Row]:
    ours: Figures = collections.defaultdict(list)
    theirs: Figures = collections.defaultdict(list)
    phases: list[dict[str, float]] = []
    with hosts.boot(RANKS) as cluster:
        deployment = Deployment(cluster, ranks=RANKS)
        skip_unloading(cluster.hosts)  # only the stops between the rounds are shorter for it
        mpirun = Mpirun(deployment, cluster.hosts)
        turns = [
            lambda: phases.append(_turn_of_trtd(deployment, ours)),
            lambda: _turn_of_mpirun(mpirun, theirs),
        ]
        for turn in outside.alternating(turns, rounds):
            turn()

    def row(title: str, name: str, target: str, below: float, details: str = "") -> Row:
        return compared(title, ours[name], theirs[name], target, below=below, details=details)

    base = {name: statistics.median(values) for name, values in theirs.items()}
    median = {name: statistics.median(values) for name, values in ours.items()}
    before_launch = median["start"] - median["launch"]
    return [
        row(
            "`systemctl start` to the first token, s",
            "start",
            "At most the baseline plus 1",
            base["start"] + 1,
            f"It is a launch, and {figure(before_launch)} s for the daemons to start and gather.",
        ),
        row(
            "A launch to the first token, s",
            "launch",
            "At most 1.0 x",
            base["launch"],
            f"The last server begins its load after {figure(median['loading'])} s, "
            f"and under mpirun after {figure(base['loading'])} s.",
        ),
        row(
            "A killed rank to the next token, s",
            "recovery",
            "At most 1.0 x",
            base["recovery"],
            f"Its phases: {rig.median_phases(phases)}.",
        ),
        row("A killed rank to its notice, ms", "notice", "Under 50", 50),
        row("`trtctl status`, ms", "status", "Under 300", 300),
    ]


def _turn_of_mpirun(mpirun: Mpirun, figures: Figures) -> None:
    started = time.monotonic()
    served = mpirun.start()
    figures["start"].append(served - started)
    _note_launch(mpirun.hosts, mpirun.executed_at(), served, figures)
    (process,) = outside.processes(mpirun.head, "mpirun")
    _kill_rank(mpirun.hosts, lambda: not outside.is_alive(process), figures)
    mpirun.stop()


def _turn_of_trtd(deployment: Deployment, figures: Figures) -> dict[str, float]:
    """Return the phases of the recovery."""
    head = deployment.hosts[0]
    with rig.running(deployment) as seconds:
        figures["start"].append(seconds)
        _launch(deployment, figures)
        outside.until(lambda: rig.is_ready(head), "/ready")
        _kill_rank(deployment.hosts, lambda: not rig.is_ready(head), figures)
        phases = rig.phases(head)
        started = time.monotonic()
        head.run("trtctl", "status")
        figures["status"].append(1000 * (time.monotonic() - started))
    return phases


def _launch(deployment: Deployment, figures: Figures) -> None:
    """Time a launch from a drained host's return, so that the plan and the claim count."""
    head = deployment.hosts[0]
    (path,) = deployment.root(deployment.hosts[-1]).glob("run/trtd/*/*.sock")
    worker = ControlClient(path)
    worker.ask(protocol.SetDrained(drained=True), bool)
    deployment.wait_for_status(head, lambda now: now["state"] == "waiting", "a wait")
    time.sleep(random.uniform(0.5, 1))  # to any point of the heartbeat's cycle
    started = time.monotonic()
    worker.ask(protocol.SetDrained(drained=False), bool)
    _note_launch(deployment.hosts, started, outside.first_token(head), figures)


def _note_launch(hosts: list[Host], started: float, served: float, figures: Figures) -> None:
    """A server begins its load by starting a Python stub."""
    stubs = (min(each.create_time() for each in outside.server(host).children()) for host in hosts)
    figures["loading"].append(max(stubs) - psutil.boot_time() - started)
    figures["launch"].append(served - started)


def _kill_rank(hosts: list[Host], has_noticed: Callable[[], bool], figures: Figures) -> None:
    expected = outside.generate(hosts[0], outside.TOKENS)
    rank_0, victim = outside.server(hosts[0]), outside.server(hosts[-1])
    killed = outside.at_any_phase(victim.kill)
    figures["notice"].append(1000 * (outside.until(has_noticed, "the notice", 0.001) - killed))
    figures["recovery"].append(outside.next_token(hosts[0], rank_0) - killed)
    outside.check(outside.generate(hosts[0], outside.TOKENS), expected)
