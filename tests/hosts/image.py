"""What is on a host's disk: Debian, then trtd's dependencies, then trtd itself, as layers."""

import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from tests.hosts import cache, nspawn, shell
from tests.hosts.sandbox import Sandbox

CHECKOUT = Path(__file__).resolve().parents[2]
MPI5 = Path("/opt/openmpi5")  # where a host sees Open MPI 5, if it is bound in
DEBOOTSTRAP = (
    "--variant=minbase",
    "--include=systemd,systemd-sysv,dbus,iproute2,procps,"
    "python3,python3-venv,libpython3.11,openmpi-bin,haproxy,"
    "openssh-server,sudo,git,slurmd,slurmctld,slurm-client,munge,"
    "podman,crun,netavark,catatonit",
    "bookworm",
)
UNWANTED = (
    *("etc/hostname", "etc/resolv.conf"),  # copied from this machine
    "etc/systemd/system/timers.target.wants/*",  # they would wake in the middle of a test
    # A test that wants one of these starts it.
    *(f"etc/systemd/system/*.wants/{name}*" for name in ("haproxy", "ssh", "slurm", "munge")),
    "etc/systemd/system/*.wants/podman*",
)

INSTALL_DEPENDENCIES = """
python3 -m venv /opt/trtd
/opt/trtd/bin/pip install --no-index --no-deps /mnt/wheels/*.whl
"""
INSTALL_TRTD = """
wheel=$(echo /mnt/dist/trtd-*.whl)
/opt/trtd/bin/pip install --quiet --no-index -f /mnt/wheels -f /mnt/dist "$wheel[demo]"
ln -s /opt/trtd/bin/trtd /opt/trtd/bin/trtctl /usr/local/bin/
trtctl install --root /
"""


def debian():
    def bootstrap(draft):
        # In a mount namespace, or an interrupted debootstrap would leave /proc mounted in there.
        unshare = ("unshare", "--mount", "--propagation=private")
        subprocess.run([*unshare, "debootstrap", *DEBOOTSTRAP, draft], check=True, umask=0o022)
        (draft / "etc/machine-id").write_text("")
        for pattern in (*UNWANTED, "var/cache/apt/archives/*.deb"):
            for path in draft.glob(pattern):
                path.unlink()

    return cache.ensure(cache.entry("debian", DEBOOTSTRAP, UNWANTED), bootstrap)


def wheels():
    """The hosts reach no registry, so they install from this folder."""
    project = msgspec.toml.decode((CHECKOUT / "pyproject.toml").read_bytes())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["demo"]
    constraints = CHECKOUT / "constraints.txt"
    python = debian() / "usr/bin/python3"  # the hosts' version, which need not be this one's

    def fetch(draft):
        pip = (sys.executable, "-m", "pip", "--python", python)
        options = ("--wheel-dir", draft, "--constraint", constraints)
        subprocess.run([*pip, "wheel", *options, *requirements], check=True)

    path = cache.entry("wheels", DEBOOTSTRAP[-1], requirements, constraints.read_text())
    return cache.ensure(path, fetch)


def dependencies():
    def install(draft):
        _make_layer(draft, [debian()], INSTALL_DEPENDENCIES, wheels=wheels())

    path = cache.entry("dependencies", debian().name, wheels().name, INSTALL_DEPENDENCIES)
    return cache.ensure(path, install)


def with_trtd(scratch):
    """Build this checkout's wheel, install it as an operator would, and return all layers."""
    dist, layer = scratch / "dist", scratch / "layer"
    build = (sys.executable, "-m", "build", "--wheel", "--no-isolation")
    subprocess.run([*build, "--outdir", dist, CHECKOUT], check=True)
    return with_wheel(dist, layer)


def with_wheel(dist, layer):
    """Install the wheel of trtd in that folder, and return all layers."""
    below = [debian(), dependencies()]
    _make_layer(layer, below, INSTALL_TRTD, wheels=wheels(), dist=dist)
    return [*below, layer]


def wheel_of(layers):
    """The wheel that `with_trtd` built and installed."""
    [wheel] = (layers[-1].parent / "dist").glob("*.whl")
    return wheel


def _make_layer(path, below, script, **folders):
    """Keep at `path` what the script changes. It finds each of the folders under /mnt."""
    binds = [f"--bind-ro={folder}:/mnt/{name}" for name, folder in folders.items()]
    options = ("--machine=image", "--private-network", "--console=pipe", *binds)
    with Sandbox() as sandbox:
        disk, cgroup = sandbox.folder, sandbox.cgroup("image")
        subprocess.run(
            nspawn.command(below, disk, cgroup, *options, "sh", "-euc", script),
            check=True,
            env=shell.ENVIRONMENT,
            stdin=subprocess.DEVNULL,
        )
        shutil.move(disk / "upper", path)
