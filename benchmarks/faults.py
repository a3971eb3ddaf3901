"""The faults from which mpirun never recovers, and the picture of trtd's recoveries."""

import collections
from collections.abc import Callable

import psutil

from benchmarks import outside, plot, rig
from benchmarks.results import Row, spread
from benchmarks.rig import HOST_TIMEOUT, RANKS, Rig
from tests.hosts.deployment import Deployment, skip_unloading

_HANG_TIMEOUT = 4


def measure(hosts: Rig, rounds: int) -> list[Row]:
    seconds, phases = collections.defaultdict(list), collections.defaultdict(list)
    with hosts.boot(RANKS + 1) as cluster:
        timeouts = {"stall_timeout": _HANG_TIMEOUT, "hang_timeout": _HANG_TIMEOUT}
        deployment = Deployment(cluster, ranks=RANKS, host_timeout=HOST_TIMEOUT, **timeouts)
        skip_unloading(cluster.hosts)
        head, worker = cluster.hosts[0], cluster.hosts[RANKS - 1]
        harms: dict[str, Callable[[], Callable[[], None]]] = {
            "Killed rank": lambda: outside.server(worker).kill,
            "Dead stub": lambda: _stub(outside.server(head)).kill,
            "Hung rank": lambda: _stub(outside.server(worker)).suspend,
            "Power cut": lambda: worker.power_off,
        }
        for fault in [*harms] * rounds:
            with rig.running(deployment):
                expected, rank_0 = outside.generate(head, outside.TOKENS), outside.server(head)
                harmed = outside.at_any_phase(harms[fault]())
                seconds[fault].append(outside.next_token(head, rank_0) - harmed)
                outside.check(outside.generate(head, outside.TOKENS), expected)
                phases[fault].append(_with_notice(rig.phases(head), seconds[fault][-1]))
            if not worker.init:
                worker.power_on()
    if hosts.plot:
        hosts.plot.write_text(plot.svg(phases))
    titles = {
        "Dead stub": "A dead Python stub to the next token, s",
        "Hung rank": f"A hung rank to the next token, with a `hang_timeout` of {_HANG_TIMEOUT}, s",
        "Power cut": f"A power cut to the next token, with a `host_timeout` of {HOST_TIMEOUT}, s",
    }
    return [Row(title=title, trtd=spread(seconds[fault])) for fault, title in titles.items()]


def _stub(server: psutil.Process) -> psutil.Process:
    return next(each for each in server.children() if "/tensorrt_llm/" in each.cmdline()[1])


def _with_notice(phases: dict[str, float], total: float) -> dict[str, float]:
    """trtd cannot know when a hang began, so its notice is what the other phases leave."""
    return phases | {"notice": max(total - sum(phases.values()) + phases["notice"], 0)}
