"""The test hosts on which the benchmarks run, and trtd on them."""

import contextlib
import functools
import json
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import outside
from benchmarks.results import MeasurementError, figure
from tests.hosts import image, needs, waiting
from tests.hosts.cluster import Cluster
from tests.hosts.deployment import STATE, Deployment, finish
from tests.hosts.host import Host
from tests.hosts.sandbox import Sandbox

RANKS = 3
HOST_TIMEOUT = 3  # the least that a spec may have


class Rig(contextlib.ExitStack):
    """Boots hosts that have this checkout installed. It builds their disk when first asked."""

    def __init__(self, *, plot: Path | None) -> None:
        super().__init__()
        self.plot = plot  # where the picture of the recoveries goes

    @functools.cached_property
    def layers(self) -> list[Path]:
        if reason := needs.why_no_hosts():
            raise MeasurementError(reason)
        return image.with_trtd(self.enter_context(Sandbox()).folder)

    @contextlib.contextmanager
    def boot(self, size: int) -> Iterator[Cluster]:
        """Give a running cluster, with this thread as its client. A failure shows the journals."""
        with Cluster(self.layers, size) as cluster:
            cluster.power_on()
            try:
                with outside.as_client(cluster):
                    yield cluster
            except Exception:
                for host in cluster.hosts:
                    journal = host.journal("--lines=20", "--unit=trtd*", "--unit=mpirun*")
                    print(journal, file=sys.stderr)
                raise


@contextlib.contextmanager
def running(deployment: Deployment, hosts: Sequence[Host] = ()) -> Iterator[float]:
    """Run trtd with no record of earlier failures, and give the seconds to its first token."""
    hosts = hosts or deployment.hosts
    started = time.monotonic()
    starting = [deployment.begin("start", host) for host in hosts]
    seconds = outside.first_token(hosts[0]) - started
    finish(starting)
    yield seconds
    powered = [host for host in hosts if host.init]
    deployment.systemctl("stop", powered)
    waiting.for_each(powered, lambda host: host.run("rm", "-r", f"{STATE}/{deployment.name}"))


def is_ready(head: Host) -> bool:
    return outside.request(head, 8004, "/ready") is not None


def phases(head: Host) -> dict[str, float]:
    """Return the seconds of each phase of the only recovery so far, by trtd's own record."""
    outside.until(lambda: is_ready(head), "/ready")
    (incident,) = json.loads(head.run("trtctl", "incidents", "list", "--json"))["incidents"]
    return incident["phases"]


def median_phases(runs: Sequence[Mapping[str, float]]) -> str:
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return ", ".join(f"{name} {figure(seconds)} s" for name, seconds in medians.items())
