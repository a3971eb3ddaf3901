"""A fail-over to a spare that has read the weights ahead, and to one that has not.

Each host sees the engines through a FUSE mount of its own, on which bindfs limits the reads. So
each has its own page cache of them, which a power cut empties. The mounts are in namespaces that
end with the hosts.
"""

import collections
import contextlib
import ctypes
import os
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import outside, rig
from benchmarks.results import MeasurementError, Row, compared
from benchmarks.rig import HOST_TIMEOUT, Rig
from tests.hosts.deployment import Deployment, skip_unloading
from tests.hosts.host import Host

_RANKS = 2
_ENGINE_BYTES = 60_000_000
_BYTES_A_SECOND = 4_000_000
_TARGET = 0.3


class _SlowMounts(contextlib.ExitStack):
    """Powers hosts on with a slow mount over the engines' folder."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__()
        self._engines = deployment.folder / "engine"
        self._cgroup = deployment.cluster.sandbox.cgroup("mounts")
        self.callback(self._cgroup.destroy)

    def power_on(self, host: Host) -> None:
        with ThreadPoolExecutor(1) as pool:  # only this thread and its children get the namespace
            pool.submit(self._mount_and_power_on, host).result()

    def _mount_and_power_on(self, host: Host) -> None:
        if ctypes.CDLL(None, use_errno=True).unshare(outside.CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        options = [f"--read-rate={_BYTES_A_SECOND}", "-o", "ro,kernel_cache,nonempty"]
        command = ["bindfs", *options, self._engines, self._engines]
        subprocess.run(self._cgroup.wrap(command), check=True)
        host.power_on()


def measure(hosts: Rig, rounds: int) -> list[Row]:
    if not shutil.which("bindfs"):
        raise MeasurementError("The slow mounts need bindfs, which `make bench` installs.")
    seconds, phases = collections.defaultdict(list), collections.defaultdict(list)
    with hosts.boot(_RANKS + 1) as cluster:
        deployment = Deployment(cluster, ranks=_RANKS)
        skip_unloading(cluster.hosts)
        for path in deployment.folder.glob("engine/*.engine"):
            _pad(path)
        with _SlowMounts(deployment) as mounts:
            cluster.power_off()
            for host in cluster.hosts:
                mounts.power_on(host)
            head, worker, spare = cluster.hosts
            for kind in outside.alternating(["warm", "cold"], rounds):
                deployment.write_spec(
                    hosts=[head.name, worker.name, spare.name],
                    host_timeout=HOST_TIMEOUT,
                    read_ahead_rate=None if kind == "warm" else 0,
                )
                with rig.running(deployment):
                    seconds[kind].append(_fail_over(deployment, worker, spare, kind))
                    phases[kind].append(rig.phases(head))
                mounts.power_on(worker)
                worker.run("rm", "-r", f"/var/lib/trtd/{deployment.name}")
                worker, spare = spare, worker
    warm, cold = seconds["warm"], seconds["cold"]
    row = compared(
        "A power cut to the next token with a warm spare, beside a cold one, s",
        warm,
        cold,
        f"At most {_TARGET} x",
        below=_TARGET * float(np.median(cold)),
        details=" ".join(f"{kind.title()}: {rig.median_phases(phases[kind])}." for kind in phases),
    )
    return [row]


def _pad(engine: Path) -> None:
    """Add a tensor that the rank reads with its weights, and never uses."""
    padding = np.zeros(_ENGINE_BYTES - engine.stat().st_size, np.uint8)
    with zipfile.ZipFile(engine, "a") as archive, archive.open("padding.npy", "w") as file:
        np.save(file, padding)


def _fail_over(deployment: Deployment, worker: Host, spare: Host, kind: str) -> float:
    head = deployment.hosts[0]

    def is_prepared(status: dict) -> bool:
        member = next((each for each in status["members"] if each["host"] == spare.name), {})
        percent = 100 if kind == "warm" else None
        return member.get("role") == "spare" and member.get("warm_percent") == percent

    deployment.wait_for_status(head, is_prepared, f"a {kind} spare")
    expected, rank_0 = outside.generate(head, outside.TOKENS), outside.server(head)
    cut = outside.at_any_phase(worker.power_off)
    seconds = outside.next_token(head, rank_0) - cut
    outside.check(outside.generate(head, outside.TOKENS), expected)
    return seconds
