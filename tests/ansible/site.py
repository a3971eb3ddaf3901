"""Three hosts that have Triton, Open MPI and two models, but no trtd, one for HAProxy."""

import contextlib
import json
import re
import shutil

import msgspec

from tests.ansible import sources
from tests.ansible.controller import Controller
from tests.ansible.traffic import no_failed_request
from tests.hosts import image, waiting
from tests.hosts.cluster import SHARE

TRITON = "/opt/triton"
NO_CACHE = "/run/no-cache"  # on a host that has this file, an install is the real one
_PYTHON = "/usr/local/bin/python-with-cache"
_BUILD_TOOLS = "/mnt/build-tools"
# A stand-in for trtd_python. Its environments see pip and trtd's dependencies in a cached folder,
# so that an install unpacks and compiles only trtd. All else is the real Python.
_PYTHON_WITH_CACHE = f"""#!/bin/sh -e
[ "$1 $2 $3" = "-m venv --clear" ] && [ ! -e {NO_CACHE} ] || exec /usr/bin/python3 "$@"
/usr/bin/python3 "$@" --without-pip
cd "$4"/lib/python3*/site-packages
ls -d {TRITON}/lib/python3*/site-packages {_BUILD_TOOLS} > cached.pth
"""


def folders():
    return [(image.dependencies() / "opt/trtd", TRITON), (sources.build_tools(), _BUILD_TOOLS)]


class ManagedSite:
    """`chat` has two ranks and a spare. `side` has one rank, on a GPU of its own on node2."""

    def __init__(self, cluster, wheel):
        self.cluster, self.wheel = cluster, wheel
        *self.hosts, self.proxy = cluster.hosts
        self.node1, self.node2, self.node3 = self.hosts
        self.scratch = cluster.sandbox.folder / "scratch"
        wheelhouse = shutil.copytree(sources.dependencies(), self.scratch / "a folder of wheels")
        shutil.copy(wheel, wheelhouse)
        shutil.unpack_archive(wheel, cluster.share / "tools", "zip")
        for host in self.hosts:
            host.run("install", "/dev/stdin", _PYTHON, stdin=_PYTHON_WITH_CACHE)
        self.chat = {
            "name": "chat",
            "hosts": ["node1", "node2", "node3"],
            "spec": self._model("chat", ranks=2),
        }
        self.side = {
            "name": "side",
            "hosts": ["node2"],
            "spec": self._model("side", ranks=1) | {"port_base": 8100, "declared_gpus": ["own"]},
        }
        self.variables = {
            "trtd_source": str(wheelhouse),
            "trtd_python": _PYTHON,
            "trtd_wait_timeout": waiting.TIMEOUT,
            "trtd_deployments": [self.chat, self.side],
        }
        self.controller = Controller(cluster, self.hosts, self.variables)
        self.play = self.controller.play

    def host(self, name):
        return next(host for host in self.hosts if host.name == name)

    def spare(self):
        """A host whose daemon has just started is a spare only after its first survey."""

        def spares():
            return [each["host"] for each in self.status()["members"] if each["role"] == "spare"]

        [name] = waiting.until(spares, "a spare")
        return self.host(name)

    def _model(self, name, *, ranks):
        python = ("env", f"PYTHONPATH={SHARE}/tools", f"{TRITON}/bin/python3")
        command = ("demo-model", f"{SHARE}/{name}", "--tiny", f"--ranks={ranks}")
        keys = msgspec.toml.decode(self.node1.run(*python, "-m", "trtd._cli.trtctl", *command))
        return {**keys, "drain_delay": 0}  # no balancer is there to wait for

    def status(self, name="chat", host=None):
        return json.loads((host or self.node2).attempt("trtctl", "status", name, "--json").stdout)

    def generations(self):
        """Return each deployment's generation, once it has given a token at the first attempt."""
        statuses = {name: self.status(name) for name in ("chat", "side")}
        body = json.dumps({"text_input": "Once upon a time", "max_tokens": 4})
        for status in statuses.values():
            assert status["state"] == "serving", status
            url = f"http://{status['endpoints']['http']}/v2/models/ensemble/generate"
            answer = self.cluster.client.run("curl", "-sS", "--fail-with-body", "--data", body, url)
            assert json.loads(answer)["text_output"]
        return {name: status["generation"] for name, status in statuses.items()}

    @contextlib.contextmanager
    def undisturbed(self):
        """Hold that every deployment keeps its ranks through the block, and fails no request."""
        names = [each["name"] for each in self.variables["trtd_deployments"]]
        before = [self.status(name) for name in names]
        with no_failed_request(self.cluster, *(each["endpoints"] for each in before)):
            yield
        for name, was in zip(names, before, strict=True):
            now = self.status(name)
            for field in ("state", "generation", "ranks", "last_incident"):
                assert now[field] == was[field], name

    def members(self):
        """Return the hosts that `chat` has heard from, in its order."""
        return [each["host"] for each in self.status()["members"] if each["role"] != "absent"]

    def daemons(self):
        """Return each daemon's pid and environment. A supervisor's command names the link."""
        return {
            (found[2], host.name): (pid, found[1])
            for host in self.hosts
            for pid, process in host.processes().items()
            if (found := re.search(r"(/opt/trtd/\S+)/bin/trtd run (\S+)$", process.command))
        }

    def envs(self):
        return {env for _, env in self.daemons().values()}

    def files(self):
        """Return for each host the digest or target of everything that the role writes."""
        script = """
            ls -d /opt/trtd /var/lib/trtd-rollout; getent passwd trtd
            find /etc/trtd /etc/systemd/system /etc/sysusers.d /etc/needrestart /usr/local/bin \\
                -path '*trt*' -printf '%p %u %m %l\\n' -type f -exec sha256sum {} ';' | sort
        """
        return {host.name: host.attempt("sh", "-c", script).stdout for host in self.hosts}

    def key(self, host, name="chat"):
        return host.run("cat", f"/etc/trtd/{name}.key").split()[-1]


def exists(host, path):
    return host.attempt("test", "-e", path, "-o", "-L", path).returncode == 0
