"""A real vLLM as trtd@chat, on hosts with their own systemd, network and /dev/shm."""

import json
import os
from pathlib import Path

import msgspec

from tests.hosts.deployment import USER, Unit
from tests.vllm.client import Client
from tests.vllm.scenarios import Gang

PROGRAM_VARIABLE, MODEL_VARIABLE = "TRTD_TEST_VLLM", "TRTD_TEST_VLLM_MODEL"
MODEL, OPTIONS_FILE = "/models/smol", "/etc/trtd/chat.yaml"
START_SECONDS = 600
# For hosts that share a few cores, and have no GPU and no compiler.
ON_CPUS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
OPTIONS = {
    "dtype": "float32",
    "max-model-len": 2048,
    "max-num-seqs": 8,
    "max-num-batched-tokens": 256,
    "kv-cache-memory-bytes": "256M",
    # With enforce-eager in its place, pipeline stages on CPUs die at the first request.
    "compilation-config": {"mode": 2, "backend": "eager"},
}


def installed():
    """The program and the model that the variables name, or None."""
    if not (given := os.environ.get(PROGRAM_VARIABLE)):
        return None
    program = Path(given).absolute()
    return program, Path(os.environ.get(MODEL_VARIABLE) or program.parents[1] / "model").absolute()


def folders():
    """What the hosts see of this machine: vLLM's environment, and the model."""
    program, model = installed()
    return [(program.parents[1], program.parents[1]), (model, MODEL)]


class Chat(Unit):
    def __init__(self, cluster, **keys):
        """The spec has five lines, a sixth for want of GPUs, and any of `keys` beyond the size."""
        super().__init__(cluster, "chat")
        keys = {
            "server": "vllm",
            "model": MODEL,
            "hosts": f"node[1-{len(self.hosts)}]",
            "options_file": OPTIONS_FILE,
            **keys,
            "declared_gpus": ["cpu"],
        }
        self.share_spec(msgspec.toml.encode(keys).decode())
        variables = "".join(f"Environment={name}={value}\n" for name, value in ON_CPUS.items())
        for host in self.hosts:
            host.write(OPTIONS_FILE, json.dumps(OPTIONS))
            host.write(f"/etc/systemd/system/{self.unit}.d/cpu.conf", f"[Service]\n{variables}")
            host.run("ln", "-sf", installed()[0], "/usr/local/bin/vllm")
        self.share_key()


class HostsGang(Gang):
    known_word = "Paris"

    def __init__(self, cluster, drained_tokens, **keys):
        self.chat, self.drained_tokens = Chat(cluster, **keys), drained_tokens
        self.client = Client(cluster.client.wrap)
        self._head = cluster.hosts[0]

    def serving(self, *, after=0):
        return self.chat.serving(self._head, after=after)

    def trtctl(self, *words):
        return self._head.run("trtctl", *words, self.chat.name)

    def incidents(self):
        return json.loads(self.trtctl("incidents", "list", "--json"))["incidents"]

    def signal(self, host, pid, number):
        self.chat.host(host).run("kill", f"-{int(number)}", str(pid))

    def parent(self, host, pid):
        return int(self.chat.host(host).run("ps", "--format=ppid=", f"--pid={pid}"))

    def footprint(self, status):
        found = set()
        for host in self._powered():
            lasting = self.chat.own_processes(host)
            own = {pid: each for pid, each in host.processes().items() if each.user == USER}
            found |= {(host, pid, each.command) for pid, each in own.items() if pid not in lasting}
            files = host.run("find", "/dev/shm", "/tmp", "-xdev", "-user", USER)
            found |= {(host, name) for name in files.splitlines()}
        return found

    def remaining(self, footprint):
        return list(footprint & self.footprint(None))

    def lose(self, host):
        self.chat.host(host).power_off()

    def stop(self):
        generation = self.serving()["generation"]
        self.chat.systemctl("stop", self._powered())
        self.chat.assert_stopped_cleanly(self._powered())
        assert self.footprint(None) == set()
        (log,) = self.chat.root(self._head).glob(f"var/lib/trtd/chat/**/g{generation}/rank0.log")
        return log.read_text()

    def _powered(self):
        return [host for host in self.chat.hosts if host.init]
