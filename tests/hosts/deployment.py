"""trtd@NAME on a booted cluster, set up as an operator would."""

import contextlib
import json
import subprocess
from pathlib import Path

import msgspec

from tests.hosts import waiting
from tests.hosts.cluster import SHARE
from trtd._core import config
from trtd._daemon.client import ControlClient
from trtd._findings import TrtdError
from trtd._supervisor import cleaner

KEY = "/etc/trtd/cluster.key"
STATE = "/var/lib/trtd"
USER = "trtd"
PROMPT = "Once upon a time"


class Unit:
    """trtd@NAME on a cluster's hosts, with whatever spec the test gives it."""

    def __init__(self, cluster, name, hosts=None):
        self.cluster, self.hosts, self.name = cluster, hosts or cluster.hosts, name
        self.unit = f"trtd@{name}.service"
        self.spec_path = f"/etc/trtd/{name}.toml"

    def share_spec(self, text):
        for host in self.hosts:
            host.write(self.spec_path, text)

    def share_key(self):
        """Give every host the key of the cluster's first, which makes one if it has none."""
        first = self.cluster.hosts[0]
        if first.attempt("test", "-e", KEY).returncode:
            first.run("trtctl", "keygen")
        key = first.run("cat", KEY)
        for host in self.hosts:
            if host is not first:
                host.run("install", f"--owner={USER}", "--mode=600", "/dev/stdin", KEY, stdin=key)

    def override(self, hosts=None, **settings):
        """Replace the test's own settings in the unit's [Service]. This does not reload systemd."""
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        for host in hosts or self.hosts:
            host.write(f"/etc/systemd/system/{self.unit}.d/test.conf", f"[Service]\n{lines}")

    def host(self, name):
        (host,) = [host for host in self.hosts if host.name == name]
        return host

    def systemctl(self, verb, hosts=None):
        """Run systemctl on all hosts at once, and wait until it has succeeded on each."""
        finish([self.begin(verb, host) for host in hosts or self.hosts])

    def begin(self, verb, host):
        """The running systemctl, for `finish`."""
        return host.start("systemctl", verb, self.unit)

    def signal_member(self, host, name):
        """Signal the supervisor and its daemon. To the other members, the host is then lost."""
        pids = self.own_processes(host)
        host.attempt("kill", f"-{name}", *map(str, pids))  # the first may take the others along

    def signal_daemons(self, hosts, name):
        """Signal these hosts' daemons alone, all at once, and wait for their successors."""

        def pid(host):
            members = (self._glance(host) or {}).get("members", ())
            return next((each["pid"] for each in members if each["host"] == host.name), None)

        old = {host: waiting.until(lambda host=host: pid(host), "a daemon") for host in hosts}
        waiting.for_each(hosts, lambda host: self.signal(host, old[host], name))
        waiting.until(lambda: all(pid(h) not in (None, old[h]) for h in hosts), "new daemons")

    def signal(self, host, pid, name):
        """The pid is as the status gives it."""
        host.run("kill", f"-{name}", str(pid))

    def own_processes(self, host):
        """The pids of the supervisor, its daemon and its cleaner."""
        marks = (f"trtd run {self.name}", cleaner.SCRIPT)
        commands = {pid: p.command for pid, p in host.processes().items() if p.user == USER}
        return [pid for pid, command in commands.items() if any(m in command for m in marks)]

    def isolate(self, host):
        """Cut it off from the other members."""
        self.cluster.network.partition([host], [each for each in self.hosts if each is not host])

    def status(self, host):
        """What `trtctl status --json` says there. Its exit code must agree."""
        done = host.attempt("trtctl", "status", self.name, "--json")
        assert done.stdout, done.stderr
        status = json.loads(done.stdout)
        assert (done.returncode == 0) == (status["state"] == "serving"), done
        return status

    def wait_for_status(self, host, condition, what):
        last = None

        def met():
            nonlocal last
            if (last := self._glance(host)) and not condition(last):
                return False
            last = self.status(host)
            return condition(last)

        try:
            waiting.until(met, f"{what} on {host.name}")
        except TimeoutError as error:
            raise TimeoutError(f"{error} The last status was {last}") from None
        return last

    def _glance(self, host):
        """The status, if a daemon gives it. A trtctl in a loop would take a core from the ranks."""
        root = self.root(host)
        for path in root.glob(f"run/trtd/{self.name}/*.sock") if root else ():
            with contextlib.suppress(TrtdError):
                return json.loads(msgspec.json.encode(ControlClient(path).status()))
        return None

    def root(self, host):
        """The host's root folder as this machine sees it, or None while the host has no power."""
        return host.init and Path(f"/proc/{host.init}/root")

    def serving(self, host, *, after=0):
        """The status, once this host sees a generation later than `after` serve."""
        return self.wait_for_status(
            host,
            lambda status: status["state"] == "serving" and status["generation"] > after,
            f"a generation after {after} to serve",
        )

    def wait_for_roles(self, **expected):
        """The status, once it has these roles. A host is a spare only after its next survey."""
        return self.wait_for_status(self.hosts[0], lambda now: roles(now) == expected, expected)

    def status_line(self, host):
        """The STATUS= that systemd holds."""
        return host.property(self.unit, "StatusText")

    def journal(self, host):
        return host.journal(f"--unit={self.unit}")

    def ask(self, endpoint, prompt=PROMPT, max_tokens=16):
        """The text that the client outside gets from `host:port`, at its first attempt."""
        body = json.dumps({"text_input": prompt, "max_tokens": max_tokens})
        url = f"http://{endpoint}/v2/models/ensemble/generate"
        answer = self.cluster.client.run("curl", "-sS", "--fail-with-body", "--data", body, url)
        return json.loads(answer)["text_output"]

    def leftovers(self, host):
        """All that a host holds beyond a bare boot. It is empty when no deployment runs there."""
        processes = [
            process.command
            for process in host.processes().values()
            if process.user == USER or process.unit == self.unit
        ]
        files = host.run("find", "/dev/shm", "-mindepth", "1", "-maxdepth", "1").splitlines()
        return [*processes, *host.listening(), *files]

    def assert_stopped_cleanly(self, hosts=None):
        for host in hosts or self.hosts:
            assert self.leftovers(host) == [], host
            ending = host.properties(self.unit, "ActiveState", "Result")
            assert ending == {"ActiveState": "inactive", "Result": "success"}, host
            # systemd kills what a daemon leaves behind, which would hide the fault.
            host.run("journalctl", "--sync")
            since_start = self.journal(host).rpartition(f"Starting {self.unit}")[2]
            assert "Killing process" not in since_start, host


class Deployment(Unit):
    """A unit that serves the tiny reference model."""

    def __init__(self, cluster, *, ranks=3, hosts=None, name="demo", **keys):
        """Each host has one GPU, and `keys` go into the spec. Nothing is started."""
        super().__init__(cluster, name, hosts)
        self.folder = cluster.share / name  # the model's, as this machine sees it
        self.repository = self.folder / "repository"
        self._model_keys = self._make_model(ranks)
        self.write_spec(**keys)
        self.share_key()

    def _make_model(self, ranks):
        """Return its keys for the spec. Each model is built once in a run, and then copied."""
        original = self.cluster.layers[-1].with_name(f"{self.name}-of-{ranks}-ranks")
        keys = original.with_suffix(".toml")
        if keys.exists():
            subprocess.run(["cp", "--archive", original, self.folder], check=True)
        else:
            options = (f"{SHARE}/{self.name}", "--tiny", f"--ranks={ranks}")
            text = self.hosts[0].run("trtctl", "demo-model", *options)
            subprocess.run(["cp", "--archive", self.folder, original], check=True)
            keys.write_text(text)
        return keys.read_text()

    def write_spec(self, *, env=None, **keys):
        # No balancer is there to wait for, unless a test has one and says so.
        keys = {"hosts": [host.name for host in self.hosts], "drain_delay": 0, **keys}
        # The model's keys end in the table [env].
        self.share_spec(_toml(keys) + self._model_keys + _toml(env or {}))


def skip_unloading(hosts):
    """Have trtd kill a server soon after its last client has gone, as it otherwise does after 5 s.

    A stopping Triton spends 2 s asleep while it unloads, which most tests need not wait for.
    """
    waiting.for_each(hosts, lambda host: host.set_constant(config, "DRAIN_MARGIN", 0.1))


def _toml(keys):
    return "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None
    )


def finish(commands):
    for command in commands:
        output, _ = command.communicate(timeout=waiting.TIMEOUT)
        assert command.returncode == 0, output


def causes(status):
    return {finding["cause"] for finding in status["findings"]}


def roles(status):
    return {member["host"]: member["role"] for member in status["members"]}
