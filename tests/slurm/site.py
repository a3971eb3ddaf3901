"""A real Slurm on booted hosts. The last is the login node, and the users' homes are shared."""

import json
import re
import shutil
import stat

from tests import nvml_stand_in
from tests.cluster import faults
from tests.hosts import waiting
from tests.hosts.cluster import SHARE
from tests.hosts.deployment import PROMPT, skip_unloading

OWNER, OTHER = "owner", "other"
_USERS = {OWNER: 2001, OTHER: 2002}
GPUS = 3  # of each node, over dummy device files

_SLURM_CONF = """
ClusterName=test
SlurmctldHost={login}
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/{proctrack}
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ReturnToService=2
KillWait=80
# srun's defaults at some sites, which the script must override.
KillOnBadExit=1
WaitTime=1
GresTypes=gpu
NodeName={nodes} CPUs=8 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""
# While it is on, a request goes slowly until there is a second, and then both stand still.
_HOLD = """
from . import ranks
def lead(self, feeds, inner=ranks.Rank.lead):
    while {on}:
        time.sleep(0.1)
        if sum(feed.length > 4 for feed in feeds) < 2:  # no probe is longer
            break
        open({holding!r}, "w").close()
    return inner(self, feeds)
ranks.Rank.lead = lead
"""
_SET_UP = f"""
for n in $(seq 0 {GPUS - 1}); do mknod /dev/dummy-gpu$n c 1 3; done
systemctl start munge
"""


class Site:
    def __init__(self, cluster):
        self.cluster, (*self.nodes, self.login) = cluster, cluster.hosts
        self.home = cluster.share / OWNER  # the hosts know it by this path too
        self.jobs, self._without_power = [], []
        for name, uid in _USERS.items():
            (cluster.share / name).mkdir(mode=0o700)
            shutil.chown(cluster.share / name, uid, uid)
        for host in cluster.hosts:
            for name, uid in _USERS.items():
                host.run("useradd", f"--uid={uid}", f"--home-dir={cluster.share / name}", name)
        skip_unloading(self.nodes)
        self._configure("linuxproc")
        for host in (self.login, *self.nodes):
            self._start_slurm(host)
        self.until_idle()
        self.script = self.write("serve.sbatch", self.run("trtctl", "files", "serve.sbatch"))
        cluster.more_evidence["Slurm's log"] = lambda h: h.journal("--unit=slurm*", "--lines=25")
        cluster.more_evidence["The jobs' files"] = lambda h: h is self.login and self._evidence()

    def attempt(self, *argv, user=OWNER, env=None):
        """Run a command on the login node, as an ordinary user in their home."""
        home = self.cluster.share / user
        variables = (f"{name}={value}" for name, value in {"HOME": home, **(env or {})}.items())
        become = ("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups")
        done = self.login.attempt(*become, "env", f"--chdir={home}", *variables, *map(str, argv))
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def run(self, *argv, **options):
        done = self.attempt(*argv, **options)
        assert done.returncode == 0, done
        return done.stdout

    def write(self, name, text):
        path = self.home / name
        path.write_text(text)
        path.chmod(0o644)
        return path

    def submit(self, *arguments, env=None):
        self.jobs.append(Job(self, int(self.run("sbatch", "--parsable", *arguments, env=env))))
        return self.jobs[-1]

    def serve(self, spec, *flags, nodes=3, env=None):
        return self.submit(f"--nodes={nodes}", *flags, self.script, spec, env=env)

    def node(self, name):
        (node,) = [node for node in self.nodes if node.name == name]
        return node

    def track_processes_by(self, proctrack):
        self._configure(proctrack)
        for node in self.nodes:
            node.run("systemctl", "restart", "slurmd")

    def reset(self):
        """End the jobs that a test has left, and bring back the nodes that it has cut off."""
        for node in self.nodes:
            if node in self._without_power:
                self.declare_down(node)
        self.login.run("scancel", f"--user={OWNER}")
        while self._without_power:
            self._bring_back(self._without_power.pop())
        self.until_idle()

    def cut_power(self, node):
        self._without_power.append(node)
        node.power_off()

    def _bring_back(self, node):
        node.power_on()
        self._start_slurm(node)

    def declare_down(self, node):
        """Do what Slurm does by itself after five minutes of silence."""
        self.login.run("scontrol", "update", f"NodeName={node.name}", "State=DOWN", "Reason=test")

    def until_idle(self):
        def states():
            return self.login.attempt("sinfo", "--noheader", "--format=%T").stdout.split()

        waiting.until(lambda: states() == ["idle"], "every node to be idle")

    def leftovers(self, node):
        """All that the owner has on a node."""
        running = [each.command for each in node.processes().values() if each.user == OWNER]
        places = ("/dev/shm", "/tmp", "/var/tmp", "/run")
        return running + node.attempt("find", *places, "-user", OWNER).stdout.splitlines()

    def gpu_environment(self):
        """The stand-in for NVML, and the variables for sbatch that make each node show its GPUs."""
        folder = self.cluster.share / "nvml"
        shutil.copytree(nvml_stand_in.FOLDER, folder)
        machine = nvml_stand_in.Machine(folder / "machine.json", GPUS)
        self.login.run("chmod", "-R", "a+rX", folder)
        return machine, {**machine.env, "PYTHONPATH": folder}

    def _configure(self, proctrack):
        nodes = ",".join(node.name for node in self.nodes)
        text = _SLURM_CONF.format(login=self.login, nodes=nodes, proctrack=proctrack, gpus=GPUS)
        for host in self.cluster.hosts:
            host.write("/etc/slurm/slurm.conf", text)
            host.write("/etc/slurm/gres.conf", f"Name=gpu File=/dev/dummy-gpu[0-{GPUS - 1}]\n")

    def _start_slurm(self, host):
        share = self.cluster.share  # linked at each boot, since it may lie under /tmp
        host.run("install", "--directory", share.parent)
        host.run("chmod", "a+x", *share.parents)
        host.run("ln", "--symbolic", "--force", "--no-dereference", SHARE, share)
        host.run("sh", "-ec", _SET_UP)
        host.run("systemctl", "start", "slurmctld" if host is self.login else "slurmd")

    def _evidence(self):
        files = (path for job in self.jobs[-2:] for path in (job.output_file, *job.files("*.log")))
        return "\n".join(
            "\n".join([f"==> {path} <==", *path.read_text(errors="replace").splitlines()[-20:]])
            for path in files
            if path.exists()
        )


class Model:
    """The tiny reference model, in the owner's home."""

    def __init__(self, site, ranks, name="model"):
        self._site, self.folder = site, site.home / f"{name} of {ranks}"
        self._keys = site.run("trtctl", "demo-model", self.folder, "--tiny", "--ranks", ranks)
        self.repository = self.folder / "repository"
        self.hold, self.is_holding = faults.Switch(self, "hold"), faults.Switch(self, "holding")
        faults.plant(self, _HOLD.format(on=self.hold.is_on, holding=str(self.is_holding.path)))

    def spec(self, name="demo", *, declares_gpus=True, **keys):
        own = self._keys if declares_gpus else re.sub("declared_gpus.*", "", self._keys)
        keys = {"drain_delay": 0, **keys}  # no balancer is there to wait for
        given = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        return self._site.write(f"{name}.toml", given + own).name


def pieces(request):
    """The texts of a request's answer, once that is whole. A stream has one for each token."""
    text, _ = request.communicate(timeout=waiting.TIMEOUT)
    assert request.returncode == 0, text
    return [
        json.loads(line.removeprefix("data: "))["text_output"] for line in text.split("\n") if line
    ]


class Job:
    def __init__(self, site, number):
        self.site, self.number = site, number
        self.output_file = site.home / f"slurm-{number}.out"
        self.folder = site.home / f".local/state/trtd-jobs/{number}"

    def trtctl(self, *words, **options):
        return self.site.attempt("trtctl", *words, "--job", self.number, **options)

    def json(self, *words, code=0, **options):
        done = self.trtctl(*words, "--json", **options)
        assert done.returncode == code, done
        return json.loads(done.stdout)

    def serving(self, *, after=0):
        return self.json("wait", "--after", after, "--timeout", waiting.TIMEOUT - 10)

    def incidents(self):
        return [(i["cause"], i["host"]) for i in self.json("incidents")["incidents"]]

    def ask(self, status):
        (text,) = pieces(self.request(status, 16))
        return text

    def request(self, status, tokens, *, stream=False):
        """The running curl, for `pieces`."""
        body = {"text_input": PROMPT, "max_tokens": tokens, "end_id": -1, "stream": stream}
        url = f"{status['endpoints']['http']}/v2/models/ensemble/generate{'_stream' * stream}"
        return self.site.cluster.client.start("curl", "-fsS", "--data", json.dumps(body), url)

    def output(self):
        return self.output_file.read_text() if self.output_file.exists() else ""

    def until_output(self, text):
        waiting.until(lambda: text in self.output(), f"{text!r} in the job's output")

    def files(self, pattern):
        return sorted(self.folder.rglob(pattern))

    def in_slurm(self, field):
        shown = self.site.login.run("scontrol", "show", "job", str(self.number))
        return re.search(rf"\b{field}=(\S*)", shown)[1]

    def until_over(self):
        """Slurm's word for how it ended."""
        going = ("PENDING", "RUNNING", "COMPLETING")
        waiting.until(lambda: self.in_slurm("JobState") not in going, "the job to end")
        return self.in_slurm("JobState")

    def assert_ended(self, state, nodes=None):
        assert self.until_over() == state
        for node in nodes or self.site.nodes:
            assert (left := self.site.leftovers(node)) == [], (node, left)
        assert self.files("*.key") == []
        assert "Traceback" not in self.output()

    def assert_private(self):
        (key,) = self.files("*.key")
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (key, key.parent, self.folder)]
        assert (modes, key.stat().st_uid) == ([0o600, 0o700, 0o700], _USERS[OWNER])

    def pids(self, node, words):
        """The pids of the owner's trtd processes on the node whose command has these words."""
        return [
            pid
            for pid, each in node.processes().items()
            if each.user == OWNER and "python" in each.command.split()[0] and words in each.command
        ]

    def signal(self, name, process):
        """Signal a process, given as an entry of the status's `ranks` or `members`."""
        self.site.node(process["host"]).run("kill", f"-{name}", str(process["pid"]))
