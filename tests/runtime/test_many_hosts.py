"""The real mpirun with trtd's command and agent, on many hosts and on hosts with awkward names.

The hosts share one private network, and a rank only says where it runs. The user's parameter files
exclude interfaces.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hosts import mpi5, needs, waiting
from tests.planning.support import inventory, shape
from trtd._demo.namespaces import Namespaces
from trtd._launchers.mpirun import command as mpirun
from trtd._launchers.mpirun.site_settings import SiteSettings
from trtd._planning import names
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.planner import plan
from trtd._spec.schema import Ports

pytestmark = pytest.mark.cluster

PORTS = dataclasses.replace(Ports.from_base(9000), mpi_control=range(10_000, 10_400))
AWKWARD = ["gpu_01", "gpu_02", "x" * 60 + "1", "9lives", "GPU-a.example.org", "_b"]
EXCLUSIONS = {".openmpi": "oob_tcp_if_exclude", ".prte": "prte_if_exclude"}
MANY = [f"gpu{number:03}" for number in range(1, 131)]
# The program hostname refuses an underscore, which the kernel takes.
NAMED = [
    *("unshare", "--map-current-user", "--keep-caps", "--uts", sys.executable, "-ISc"),
    "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])",
]


def program(major):
    if major == 5:
        return f"{mpi5.prefix()}/bin/mpirun"
    return shutil.which("mpirun") or needs.skip_outside_ci("Open MPI is not installed.")


def launch(hosts, major, scratch):
    """What the ranks say."""
    inventories = {h: inventory(h, shape(len(hosts)), 1, interface="trtd0") for h in hosts}
    layout = plan(inventories, PlacementConstraints()).layout
    site = SiteSettings(mpi_parameters=frozenset(EXCLUSIONS.values()), interfaces=("lo", "trtd0"))
    rank, said = scratch.folder / "rank", scratch.folder / "said"
    scratch.hostfile.write_text(mpirun.hostfile(layout))
    scratch.agent.write_text(mpirun.agent_script(scratch))
    rank.write_text(f'#!/bin/sh\necho "$OMPI_COMM_WORLD_RANK $(uname -n)" >>{said}\n')
    rank.chmod(0o755)

    with contextlib.ExitStack() as stack:
        namespaces = stack.enter_context(Namespaces([]))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(scratch.socket))
        listener.listen(len(hosts))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)

        def start(host, argv):
            folder = scratch.folder / str(hosts.index(host))
            for name in (".openmpi", ".prte"):
                (folder / name).mkdir(parents=True)
                (folder / name / "mca-params.conf").write_text(f"{EXCLUSIONS[name]} = lo,docker0\n")
            env = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "TRTD_PYTHON": rank}
            env |= mpirun.HWLOC_DEFAULTS | mpirun.environment(layout, major=major, site=site)
            command = namespaces.wrap("unnamed", [*NAMED, host, *argv])
            process = stack.enter_context(subprocess.Popen(command, env=env, stdin=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        def start_daemons():
            for _ in hosts[1:]:
                with listener.accept()[0] as caller, caller.makefile() as lines:
                    asked = json.loads(lines.readline())
                    text = mpirun.daemon_command(
                        asked["command"], PORTS, "trtd0", major=major, site=site
                    )
                    start(asked["host"], mpirun.through_shell(text))
                    caller.sendall(b"\n")

        argv = mpirun.command(
            layout, 10_400, scratch, mpirun=program(major), major=major, site=site
        )
        head, starting = start(hosts[0], argv), pool.submit(start_daemons)
        assert head.wait(2 * waiting.TIMEOUT) == 0
        starting.result()
    return said.read_text().splitlines()


@pytest.mark.parametrize(
    ("major", "hosts"),
    [(4, AWKWARD), (5, AWKWARD), (4, MANY), (5, MANY)],
    ids=lambda value: f"{len(value)} hosts" if isinstance(value, list) else f"Open MPI {value}",
)
def test_each_rank_starts_on_its_host(major, hosts, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(names, "SHARED_MEMORY", tmp_path_factory.mktemp("mpi"))
    scratch = names.Scratch("")
    scratch.folder.mkdir()
    expected = [f"{rank} {host}" for rank, host in enumerate(hosts)]
    assert sorted(launch(hosts, major, scratch)) == sorted(expected)
