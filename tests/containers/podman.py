"""Podman on the test hosts, and containers/Containerfile built on a stand-in for NVIDIA's image."""

import json

from tests.hosts import image
from tests.hosts.cluster import SHARE

FILES = image.CHECKOUT / "containers"
MODELS = "/models"
SERVER_PYTHON = "/opt/venv-tritonserver"
_IMAGES = f"{SHARE}/images"  # built once, and read by every host

# Keyrings are the whole machine's, so nspawn allows none.
_CONTAINERS_CONF = """
[containers]
keyring = false
[network]
network_backend = "netavark"
"""
_STORAGE_CONF = f"""
[storage]
driver = "overlay"
runroot = "/run/containers/storage"
graphroot = "/var/lib/containers/storage"
[storage.options]
additionalimagestores = ["{_IMAGES}"]
"""
# In place of what `nvidia-ctk cdi generate` writes.
_STAND_IN_GPUS = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": "all", "containerEdits": {"env": ["STAND_IN_GPUS=all"]}}],
}
# Podman takes seconds for each 100 MB.
_NOT_NEEDED = (
    *("./dev/*", "./var/lib", "./usr/bin/podman", "./usr/lib/podman", "./usr/sbin/*"),
    *("./usr/share/doc", "./usr/share/locale", "./usr/share/man"),
    *("perl*", "git-core", "slurm*", "systemd", "gconv", "hf_xet", "ml_dtypes", "tests"),
    *("grpc", "aiohttp", "gevent", "rapidjson*", "setuptools", "tritonclient"),
)
# The hosts' own Debian, and the packages of the `demo` extra as the server's Python.
_PREPARE = f"""
mkdir /root/wheels
tar --create --file=/root/root.tar --exclude-from=- --directory=/mnt/debian . \\
    --directory=/mnt/dependencies --transform='s,^opt/trtd,{SERVER_PYTHON[1:]},' opt/trtd
podman --root={_IMAGES} import --quiet /root/root.tar localhost/root
cp /mnt/wheels/*.whl /mnt/dist/*.whl /root/wheels
rm /root/wheels/nvidia_pytriton-*
"""


def boot_with_image(boot, layers, size):
    """Each host has the image localhost/trtd, and sees the shared folder at /models too."""
    folders = {
        "debian": image.debian(),
        "dependencies": image.dependencies(),
        "wheels": image.wheels(),
        "dist": image.wheel_of(layers).parent,
        "containers": FILES,
        "stand-in": image.CHECKOUT / "tests/containers/stand_in",
    }
    cluster = boot(size, read_only=[(path, f"/mnt/{name}") for name, path in folders.items()])
    for host in cluster.hosts:
        # Podman's overlay cannot lie on the one that is a host's root.
        own = f"{SHARE}/{host.name}-containers"
        host.run("mkdir", own)
        host.run("mount", "--mkdir", "--bind", own, "/var/lib/containers")
        host.run("mount", "--mkdir", "--bind", "--make-shared", SHARE, MODELS)
        host.run("rm", "-r", "/etc/cni")  # for a network stack that is not installed
        host.write("/etc/containers/containers.conf", _CONTAINERS_CONF)
        host.write("/etc/cdi/nvidia.json", json.dumps(_STAND_IN_GPUS))
    _build_images(cluster.hosts[0])
    for host in cluster.hosts:
        host.write("/etc/containers/storage.conf", _STORAGE_CONF)
    return cluster


def _build_images(host):
    host.run("sh", "-ec", _PREPARE, stdin="\n".join(_NOT_NEEDED))
    _build(host, "--volume=/mnt/dist:/mnt/dist:ro", "--tag=stand-in", "/mnt/stand-in")
    arguments = ("--build-arg=BASE=localhost/stand-in", "--build-arg=PIP_NO_INDEX=1")
    _build(host, "--file=/mnt/containers/Containerfile", *arguments, "--tag=trtd", "/root/wheels")


def _build(host, *arguments):
    # The hosts may neither make cgroups with controllers nor raise their limits.
    nested = ("--isolation=chroot", "--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096")
    build = ("podman", f"--root={_IMAGES}", "build", "--pull=never", "--layers=false")
    host.run(*build, *nested, *arguments)
