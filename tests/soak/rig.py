"""What is soaked: replicas of the slow model behind HAProxy, with hooks for faults.

It looks from outside the hosts, through /proc and the control sockets, since each `trtctl` would
take a share of the cores that the recoveries need.
"""

import contextlib
import dataclasses
import itertools
import re
import shutil
from pathlib import Path

import msgspec
import numpy as np
import psutil

from tests import nvml_stand_in
from tests.ansible import sources
from tests.cluster import faults
from tests.cluster.slow_model import SlowModel
from tests.compatibility.test_upgrade import MAKE_ENVIRONMENT
from tests.hosts import image, waiting
from tests.hosts.cluster import SHARE
from tests.hosts.deployment import Deployment, skip_unloading
from tests.hosts.haproxy import PROXY
from trtd._core.view import View
from trtd._demo.reference import repository, weights

GPUS = {"node1": 2, "node2": 2, "node3": 1, "node5": 1, "node6": 1}  # room for three copies
SIZE = len(GPUS) + 1  # with the proxy
REPLICAS, RANKS = 2, 2
SHORT_TIMEOUTS = {
    "gather_timeout": 1,
    "host_timeout": 5,
    "stall_timeout": 3,
    "hang_timeout": 4,
    "stop_timeout": 3,
    "drain_delay": 1,
    "min_ready_time": 1,
    "max_backoff": 0.25,
}
WATCHDOG = 5
BROKEN, UNFINISHED = "broken", "unfinished"
_ITERATION = 0.03  # seconds, so that clients which never pause leave the cores to the hosts
_LOAD_MARGIN = 7  # seconds from the model's pause to `load_timeout`
_BUILDS = ("/opt/trtd", f"{SHARE}/later-trtd")
_LATER_VERSION = "7.0.0"
_MARK = re.compile(r"trtd_[a-z]+_[0-9a-f]+(_g[0-9]+_[0-9a-f]+_)")  # of a generation
_NO_ANSWER = msgspec.to_builtins(View(state="unknown", summary="The daemon does not answer."))
_TAKES = """
def takes(switch):
    try:
        os.unlink(switch)
    except FileNotFoundError:
        return False
    return True
"""
_SPOILED = """
def execute(self, requests, inner=TritonPythonModel.execute):
    self.spoiled = getattr(self, "spoiled", False) or {condition}
    if self.spoiled:
        raise KeyError("the vocabulary is damaged")
    return inner(self, requests)
TritonPythonModel.execute = execute
"""


class Rig(Deployment):
    def __init__(self, cluster, *, load_seconds, load_margin=_LOAD_MARGIN):
        (self.proxy,) = (host for host in cluster.hosts if host.name == PROXY)
        self.replicas, self._timeouts, self._declaration = REPLICAS, {}, ""
        super().__init__(cluster, ranks=RANKS, hosts=[h for h in cluster.hosts if h.name in GPUS])
        self._load_seconds, self._numbers = load_seconds, itertools.count()
        self._load_timeout = load_seconds + load_margin
        self._builds = itertools.cycle(zip(_BUILDS, (sources.VERSION, _LATER_VERSION), strict=True))
        self.answers = {}  # by the model's version
        self.machines, self._known = {}, {}
        self.earlier_version = self.drained = None  # for the event that undoes an update or a drain
        self.spec = Path(self.spec_path)
        self.slow = SlowModel(self)
        self._make_models()
        self._install()
        self.share_key()
        self._start_proxy()

    def start_for_faults(self):
        """Start with short timeouts, a slow model, and GPUs that can fail."""
        folder, seen = self.cluster.share / "gpus", f"{SHARE}/gpus"
        folder.mkdir()
        shutil.copy(nvml_stand_in.FOLDER / "pynvml.py", folder)
        for host in self.hosts:
            machine = nvml_stand_in.Machine(folder / f"{host.name}.json", GPUS[host.name])
            self.machines[host] = machine
            variables = f"PYTHONPATH={seen} {nvml_stand_in.VARIABLE}={seen}/{host.name}.json"
            self.override([host], WatchdogSec=WATCHDOG, ReadWritePaths=SHARE, Environment=variables)
        self.slow.set(load=self._load_seconds, iteration=_ITERATION)
        self._timeouts = {**SHORT_TIMEOUTS, "load_timeout": self._load_timeout}
        self._start()

    def start_as_shipped(self):
        """Start with the timeouts as they are shipped, no stand-in, and the model at full speed."""
        self.override(ReadWritePaths=SHARE)  # where the model counts its loads
        self.slow.reset()
        self._timeouts, self._declaration = {"drain_delay": None}, 'declared_gpus = ["a", "b"]\n'
        self._start()

    def _start(self):
        self.set_replicas(REPLICAS)
        self.systemctl("enable")  # which has systemd read the unit again, too
        self.start_members()

    def start_members(self):
        for host in self.hosts:
            host.run("systemctl", "start", "--no-block", self.unit)

    def set_replicas(self, count):
        self.replicas = count
        self.write_spec()

    def write_spec(self):
        keys = re.sub(r"(declared_gpus|ranks_per_host) = .*\n", "", self._model_keys)
        keys = keys.replace(f"{self.name}/repository", f"{self.name}/link")
        self._model_keys = self._declaration + keys
        super().write_spec(replicas=self.replicas, ranks_per_host=1, **self._timeouts)

    def share_key(self):
        """Give the proxy the key and the spec too, so that commands run there."""
        super().share_key()
        for path in ("/etc/trtd/cluster.key", self.spec_path):
            text = self.hosts[0].run("cat", path)
            self.proxy.run("install", "--mode=600", "/dev/stdin", path, stdin=text)

    def switch(self, name):
        """The file that gives the model this fault. The first rank that sees it takes it away."""
        return self.folder / "switches" / name

    def new_version(self, *, unlike):
        """Make a version of the model that has never served, and gives another answer."""
        original = next(name for name in "ab" if self.answers[name] != unlike)
        name = f"v{next(self._numbers)}"
        self._copy_model(original, name, f"# {name}")
        return name

    def link_to(self, version):
        _link(self.folder / "link", version)

    def install_next_build(self):
        """Put the other build of trtd in use on every host, and return its version."""
        path, version = next(self._builds)
        if version == _LATER_VERSION and not (self.cluster.share / Path(path).name).exists():
            edits = {"trtd/_core/config.py": ("^DRAIN_MARGIN = .*", "DRAIN_MARGIN = 0.2")}
            wheel = sources.edited_wheel(
                image.wheel_of(self.cluster.layers), self.folder / "wheel", edits, version=version
            )
            self.proxy.run("sh", "-ec", MAKE_ENVIRONMENT, "sh", path, self.as_hosts_see(wheel))
        _link(self.cluster.share / "trtd", path)
        return version

    def as_hosts_see(self, text):
        return str(text).replace(str(self.cluster.share), SHARE)

    def status(self, host):
        with contextlib.suppress(OSError):  # it is losing its power
            return self._glance(host) or _NO_ANSWER
        return _NO_ANSWER

    def process(self, host, pid):
        """The one that has this pid on the host, or None."""
        known = self._known.get((host, pid))
        return known if known and known.is_running() else self._processes(host).get(pid)

    def stray_resources(self, host, status):
        """Processes and shared memory, other than the member's own and those of what serves."""
        ranks = (rank for each in status["replicas"] for rank in each["ranks"])
        processes = self._processes(host)
        supervisor = processes[member_of(status, host)["supervisor_pid"]]
        own = {supervisor, *supervisor.children()}
        marks = {
            mark
            for rank in ranks
            if rank["host"] == host.name
            for mark in _marks(processes[rank["pid"]])
        }
        found = []
        for each in set(processes.values()) - own:
            with contextlib.suppress(psutil.NoSuchProcess):
                if each.uids().real == supervisor.uids().real and marks.isdisjoint(_marks(each)):
                    found.append(" ".join(each.cmdline())[:120] or f"the zombie {each.name()}")
        files = (path.name for path in (self.root(host) / "dev/shm").iterdir())
        return [*found, *(name for name in files if not any(mark in name for mark in marks))]

    def _processes(self, host):
        """The host's processes, by the pids that they have there."""
        depth, found = len(_pids("self")), {}
        for outer in self.cluster.sandbox.cgroup(host.name).pids():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if len(inner := _pids(outer)[depth:]) == 1:
                    found[int(inner[0])] = psutil.Process(outer)
        self._known |= {(host, pid): process for pid, process in found.items()}
        return found

    def _make_models(self):
        """Make two with different weights, so that an answer shows which version gave it."""
        tiny = weights.tiny()

        def flipped(name):
            return np.flip(tiny.tensor(name), 1) if name == "lm_head" else tiny.tensor(name)

        def takes(name):
            return f"takes(f'{self.switch(name)}')"

        self.switch("").mkdir()
        for folder in (self.switch(""), *self.folder.glob("*-slow")):
            folder.chmod(0o777)
        for name, source in (("a", tiny), ("b", dataclasses.replace(tiny, tensor=flipped))):
            self.repository = repository.build(source, self.folder / f"weights-{name}", tp=2, pp=1)
            self.answers[name] = faults.expected_answer(source)
            faults.plant(self, _TAKES)
            faults.before_loading(self, f"if RANK and {takes('crash')}: raise MemoryError('full')")
            faults.before_loading(self, f"if RANK and {takes('stuck')}: time.sleep(3600)")
            spoiled = _SPOILED.format(condition=takes("spoiled-{os.uname()[1]}-{os.getppid()}"))
            faults.plant(self, _TAKES + spoiled, "postprocessing")
            self.slow.install(self.repository)
            for path in (*self.repository.rglob("model.py"), *self.repository.rglob("*.pbtxt")):
                path.write_text(self.as_hosts_see(path.read_text()))
            self.repository.rename(self.folder / name)
        assert self.answers["a"] != self.answers["b"]
        self._copy_model("a", UNFINISHED, "")
        (self.folder / UNFINISHED / faults.LLM / "config.pbtxt").write_text("")
        self._copy_model("a", BROKEN, "ranks.Rank.__init__ = None")
        self.link_to("a")

    def _copy_model(self, original, name, ending):
        shutil.copytree(self.folder / original, self.folder / name)
        with (self.folder / name / faults.LLM / "1/model.py").open("a") as code:
            code.write(f"from . import ranks\n{ending}\n")
        self.answers[name] = self.answers[original]

    def _install(self):
        """Have the units name a link, as docs/upgrading.md says. One link serves all hosts."""
        self.install_next_build()
        steps = f"ln -sf {SHARE}/trtd/bin/trtd {SHARE}/trtd/bin/trtctl /usr/local/bin/"
        steps += "; trtctl install --bin-dir /usr/local/bin"
        waiting.for_each(self.cluster.hosts, lambda host: host.run("sh", "-ec", steps))
        skip_unloading(self.hosts)

    def _start_proxy(self):
        ports = ("--http", ":8000", "--grpc", ":8001", "--user", "haproxy")
        text = self.proxy.run("trtctl", "proxy-config", self.name, *ports)
        self.proxy.write("/etc/haproxy/haproxy.cfg", text)
        self.proxy.run("systemctl", "start", "haproxy")
        of_http = text.partition("\nbackend http\n")[2].partition("\nfrontend")[0]
        servers = re.findall(r"server (\w+):(\d+) .* track ready-\d+-(\d)/", of_http)
        # Each GPU can have a copy that retires, and one that waits for it.
        self.slots = [(h, int(slot), int(p)) for h, p, slot in servers if int(slot) < 2 * GPUS[h]]


def member_of(status, host):
    (member,) = (each for each in status["members"] if each["host"] == host.name)
    return member


def version_of(status):
    """The name of the model's version that serves."""
    return Path(status["repository"]).name


def _link(path, target):
    draft = path.with_suffix(".draft")
    draft.symlink_to(target)
    draft.replace(path)


def _marks(process):
    return set(_MARK.findall(" ".join([*process.cmdline(), *process.environ().values()])))


def _pids(process):
    """The process's pid in each namespace that it is in, from the outermost."""
    return re.search("NSpid:(.*)", Path(f"/proc/{process}/status").read_text())[1].split()
