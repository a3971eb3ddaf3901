"""A deployment of the tiny reference model whose members are real daemons on loopback addresses."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tests import free_ports, pythons
from tests.hosts import waiting
from trtd._cli.trtctl import main as trtctl
from trtd._mesh.keys import write_new
from trtd._planning.names import SHARED_MEMORY, member_prefix
from trtd._supervisor import protocol

BIN = Path(sys.executable).parent  # with the demo's packages, if any Python has them
TRTD_BIN = Path(pythons.FOR_CLUSTERS).parent
PROMPT = "Once upon a time"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Deployment:
    """Hosts are 127.0.0.2 and up, with one declared GPU each. Nothing runs until `start`."""

    python = pythons.FOR_CLUSTERS

    def __init__(self, folder, triton, repository, *, size, runtime, name="demo", **keys):
        self.folder, self.repository, self._triton = folder, repository, triton
        self.hosts = [f"127.0.0.{2 + number}" for number in range(size)]
        self.spec = folder / f"{name}.toml"
        self.env = {
            **os.environ,
            "TRTD_RUNTIME_DIR": str(runtime),
            "XDG_STATE_HOME": str(folder / "state"),
        }
        self._ports = contextlib.ExitStack()
        self.port_base = self._ports.enter_context(free_ports.reserved())
        self.trtd = [str(TRTD_BIN / "trtd")]
        self.daemons = {}
        self.write_spec(**keys)
        if not (folder / "cluster.key").exists():
            write_new(folder / "cluster.key")

    def write_spec(self, *, env=None, tables="", **keys):
        """A key of None is left out."""
        keys = {
            "model_repository": str(self.repository),
            "hosts": self.hosts,
            "tritonserver": str(self._triton.server),
            "server_args": self._triton.args,
            "declared_gpus": [f"test{self.port_base}"],
            "port_base": self.port_base,
            "drain_delay": 0,  # no balancer is there to wait for
            **keys,
        }
        variables = _toml({**self._triton.env, **(env or {})})
        self.spec.write_text(f"{_toml(keys)}[env]\n{variables}{tables}")

    def start(self, *hosts, env=None, options=(), wrap=lambda _host, command: command):
        for host in hosts or self.hosts:
            command = [*self.trtd, "run", str(self.spec), "--host", host, *options]
            with self._log_path(host).open("ab") as log:
                self.daemons[host] = subprocess.Popen(
                    wrap(host, command),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**self.env, **(env or {})},
                )
        return self

    def stop(self, *hosts):
        """SIGTERM to all at once. Returns their exit codes."""
        stopping = [self.daemons[host] for host in hosts or self.daemons]
        for daemon in stopping:
            daemon.terminate()
            daemon.send_signal(signal.SIGCONT)
        return [daemon.wait(waiting.TIMEOUT) for daemon in stopping]

    def daemon(self, host):
        """The daemon's process. `daemons` has the supervisors, and killing one loses its host."""
        supervisor = psutil.Process(self.daemons[host].pid)

        def find():
            for child in supervisor.children():
                with contextlib.suppress(psutil.Error):
                    if protocol.VARIABLE in child.environ():
                        return child
            return None

        return waiting.until(find, f"a daemon on {host}")

    def signal_member(self, host, number):
        """Send a signal, such as SIGSTOP, to both the supervisor and its daemon."""
        daemon = self.daemon(host)
        self.daemons[host].send_signal(number)
        daemon.send_signal(number)

    def close(self):
        """At once, with no drain. The keepers clean up behind the daemons."""
        for daemon in self.daemons.values():
            daemon.kill()
            daemon.wait()
        waiting.until(lambda: not self.leftovers(), "the ranks to end with their daemons")
        self._ports.close()

    def attempt(self, *words, **options):
        return subprocess.run(
            [TRTD_BIN / "trtctl", *map(str, words)],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=waiting.TIMEOUT,
            check=False,
            **options,
        )

    def attempt_here(self, *words):
        """Run the command in this process, which saves the start of a Python."""
        runner = CliRunner(env=dict(self.env.items() - os.environ.items()))
        done = runner.invoke(trtctl, list(map(str, words)), catch_exceptions=False)
        return subprocess.CompletedProcess(words, done.exit_code, done.stdout, done.stderr)

    def trtctl(self, *words):
        """The output of a command that must succeed."""
        done = self.attempt(*words)
        assert done.returncode == 0, done
        return done.stdout

    def status(self, attempt=None):
        done = (attempt or self.attempt)("status", self.spec, "--json")
        assert done.stdout, done
        status = json.loads(done.stdout)
        assert (done.returncode == 0) == (status["state"] == "serving"), done
        return status

    def until(self, condition, what):
        """The first status that meets the condition."""
        seen = []

        def is_met(attempt):
            seen.append(self.status(attempt))
            return condition(seen[-1])

        try:
            # A trtctl process in a loop would take a core from the ranks.
            waiting.until(lambda: is_met(self.attempt_here) and is_met(self.attempt), what)
        except TimeoutError as error:
            raise TimeoutError(f"{error} The last status was {seen[-1]}") from None
        return seen[-1]

    def serving(self, *, after=0):
        return self.until(
            lambda status: status["state"] == "serving" and status["generation"] > after,
            f"a generation after {after} to serve",
        )

    def incidents(self):
        done = self.attempt_here("incidents", "list", self.spec, "--json")
        assert done.returncode == 0, done
        return json.loads(done.stdout)["incidents"]

    def ask(self, status, prompt=PROMPT, max_tokens=16):
        url = f"http://{status['endpoints']['http']}/v2/models/ensemble/generate"
        body = json.dumps({"text_input": prompt, "max_tokens": max_tokens}).encode()
        with _OPENER.open(url, body, timeout=waiting.TIMEOUT) as response:
            return json.load(response)["text_output"]

    def get(self, host, path):
        """The status code and text of one of trtd's own routes."""
        url = f"http://{host}:{self.port_base + 4}{path}"
        try:
            response = _OPENER.open(url, timeout=waiting.TIMEOUT)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def log(self, host):
        return self._log_path(host).read_text(errors="replace")

    def state_folder(self, host):
        (folder,) = (self.folder / "state/trtd").glob(f"{self.spec.stem}-*/{host}")
        return folder

    def processes(self, generation=""):
        """Of a generation, or of all, wherever they have ended up. Zombies have no command line."""
        found = []
        for process in psutil.process_iter(["cmdline", "environ"]):
            words = [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()]
            if any(prefix in word for prefix in self._prefixes(generation) for word in words):
                found.append(process)
        return found

    def leftovers(self, generation=""):
        prefixes = self._prefixes(generation)
        files = [name for name in os.listdir(SHARED_MEMORY) if name.startswith(prefixes)]
        return [*self.processes(generation), *files]

    def evidence(self):
        logs = [*map(self._log_path, self.daemons), *sorted(self.folder.glob("state/**/*.log"))]
        ends = (log.read_text(errors="replace").splitlines()[-25:] for log in logs)
        return "\n".join(
            f"==> {log}\n" + "\n".join(end) for log, end in zip(logs, ends, strict=True)
        )

    def _prefixes(self, generation):
        own = f"g{generation}_" if generation else ""
        return tuple(member_prefix(self.spec, host) + own for host in self.hosts)

    def _log_path(self, host):
        return self.folder / f"{self.spec.stem}-{host}.out"


def causes(status):
    return {finding["cause"] for finding in status["findings"]}


def roles(status):
    return {member["host"]: member["role"] for member in status["members"]}


def metrics(deployment, host):
    code, text = deployment.get(host, "/metrics")
    assert code == 200
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert {each.labels.pop("deployment") for each in samples} == {"demo"}
    return {(each.name, *each.labels.values()): each.value for each in samples}


def _toml(keys):
    present = ((key, value) for key, value in keys.items() if value is not None)
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in present)
