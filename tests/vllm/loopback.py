"""The stand-in for vLLM under real daemons on loopback addresses, with no mpirun on their PATH."""

import contextlib
import os
import signal
import sys
import tempfile
from types import SimpleNamespace

import psutil

from tests.cluster.loopback import Deployment
from tests.huggingface.support import write_model
from tests.stand_ins.openai_http import HttpSwitches
from tests.vllm.client import Client
from tests.vllm.scenarios import Gang
from tests.vllm.support import STAND_IN, is_there, mapped_files
from trtd._host import procfs
from trtd._planning.names import SHARED_MEMORY

API_KEY = "key-of-the-test"
_DIVISIBLE = {"num_attention_heads": 24, "num_key_value_heads": 6, "intermediate_size": 12288}


class LoopbackGang(Gang):
    drained_tokens = 100

    def __init__(self, folder, runtime, *, size, gpus=1, **keys):
        (folder / "bin").mkdir()
        (folder / "bin/python3").symlink_to(os.path.realpath(sys.executable))
        (folder / "secrets").write_text(f"VLLM_API_KEY={API_KEY}\n")
        (folder / "secrets").chmod(0o600)
        self.switches = HttpSwitches(folder / "switches")
        self.switches.slow(0.01)
        env = {"STAND_IN_SWITCHES": str(self.switches.folder)}
        no_triton = SimpleNamespace(server=None, args=None, env=env)
        self.deployment = Deployment(folder, no_triton, None, size=size, runtime=runtime)
        self.deployment.env["PATH"] = str(folder / "bin")
        self._keys = {
            "server": "vllm",
            "model": str(write_model(folder / "llama", **_DIVISIBLE)),
            "vllm": str(STAND_IN),
            "env_file": "secrets",
            "declared_gpus": [f"test{self.deployment.port_base}-{gpu}" for gpu in range(gpus)],
            "model_repository": None,
            "tritonserver": None,
            "max_backoff": 0,
            **keys,
        }
        self.write_spec()
        self.client = Client(key=API_KEY)

    def write_spec(self, **keys):
        self.deployment.write_spec(**self._keys | keys)

    def serving(self, *, after=0):
        def has_workers(status):
            return all("Worker" in procfs.read(each["pid"], "cmdline") for each in status["ranks"])

        self.deployment.serving(after=after)
        return self.deployment.until(has_workers, "the workers' pids")

    def trtctl(self, *words):
        return self.deployment.trtctl(*words, self.deployment.spec)

    def incidents(self):
        return self.deployment.incidents()

    def signal(self, host, pid, number):
        (found,) = [each for each in self._descendants(host) if each.pid == pid]
        found.send_signal(number)

    def parent(self, host, pid):
        return psutil.Process(pid).ppid()

    def footprint(self, status):
        processes = [each for host in self._running() for each in self._descendants(host)]
        named = self.deployment.leftovers(status["generation"])
        files = [SHARED_MEMORY / each for each in named if isinstance(each, str)]
        return [*processes, *files, *mapped_files(processes)]

    def remaining(self, footprint):
        return list(filter(is_there, footprint))

    def lose(self, host):
        self.deployment.daemons[host].send_signal(signal.SIGKILL)
        self.deployment.daemons[host].wait()

    def stop(self):
        status = self.serving()
        footprint, hosts = self.footprint(status), self._running()
        assert self.deployment.stop(*hosts) == [0] * len(hosts)
        assert [*self.remaining(footprint), *self.deployment.leftovers()] == []
        logs = self.deployment.state_folder(status["head"]) / "logs"
        return (logs / f"g{status['generation']}/rank0.log").read_text()

    def _running(self):
        return [host for host, daemon in self.deployment.daemons.items() if daemon.poll() is None]

    def _descendants(self, host):
        return self.deployment.daemon(host).children(recursive=True)


@contextlib.contextmanager
def started(folder, **options):
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-run-"))
        gang = LoopbackGang(folder, runtime, **options)
        stack.callback(gang.client.close)
        stack.callback(gang.deployment.close)
        gang.deployment.start()
        yield gang
