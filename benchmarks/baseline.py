"""The baseline: a tuned mpirun over ssh, with the per-rank flags of NVIDIA's launch script."""

import json
import shlex
from collections.abc import Sequence

import msgspec

from benchmarks import outside
from tests.hosts.deployment import Deployment
from tests.hosts.host import Host
from trtd._launchers.mpirun.command import HWLOC_DEFAULTS

_UNIT_NAME = "mpirun.service"
_NETWORK = "198.18.0.0/24"
# Every fair advantage: no pause before a restart, no wait for a graceful end, trtd's own choice
# of MPI's transports and hwloc's settings, and an sshd with no name look-up or login session.
_UNIT = """
[Unit]
StartLimitIntervalSec=0

[Service]
ExecStart={command}
Environment=HOME=/root {hwloc}
Restart=always
RestartSec=0
KillSignal=SIGKILL
"""
_HWLOC = " ".join(map("=".join, HWLOC_DEFAULTS.items()))  # for mpirun, and by sshd for its daemons
_SSHD = f"UseDNS no\nUsePAM no\nKexAlgorithms curve25519-sha256\nSetEnv {_HWLOC}\n"
_MPI = {
    "pml": "ob1",
    "btl": "self,vader,tcp",
    "btl_tcp_if_include": _NETWORK,
    "oob_tcp_if_include": _NETWORK,
    "plm_rsh_no_tree_spawn": "1",
}
# What few know: ssh connections that stay open, and no second of grace for the other ranks.
_TUNING = {"odls_base_sigkill_timeout": "0", "plm_rsh_args": "-oControlPath=/run/ssh-%h"}


class Mpirun:
    """The baseline's unit, on the first of the hosts. It serves the deployment's own model."""

    def __init__(self, deployment: Deployment, hosts: Sequence[Host], ranks: int = 0) -> None:
        """Hosts beyond `ranks` are free, for `move`."""
        self.head, *workers = hosts
        self.hosts, self._free = [*hosts[: ranks or None]], [*hosts[ranks or len(hosts) :]]
        self._spec = msgspec.toml.decode(deployment.hosts[0].run("cat", deployment.spec_path))
        path = deployment.folder / "engine/config.json"
        config = json.loads(path.read_text())
        config["pretrained_config"]["mapping"]["gpus_per_node"] = 1
        config["build_config"]["auto_parallel_config"]["gpus_per_node"] = 1
        path.write_text(json.dumps(config))
        _connect(self.head, workers)
        self._write_unit()

    def start(self) -> float:
        """Return the time of the first token."""
        self.head.run("systemctl", "start", _UNIT_NAME)
        return outside.first_token(self.head)

    def executed_at(self) -> float:
        return int(self.head.property(_UNIT_NAME, "ExecMainStartTimestampMonotonic")) / 1e6

    def stop(self) -> None:
        self.head.run("systemctl", "stop", _UNIT_NAME)
        outside.until(
            lambda: not any(outside.processes(host, "tritonserver") for host in self.hosts),
            "the baseline's ranks to end",
        )

    def restart(self) -> None:
        self.stop()
        self.start()

    def move(self) -> None:
        """Give the last host's rank to a free host."""
        hosts = [*self.hosts[:-1], self._free.pop(0)]
        self._free.append(self.hosts[-1])
        self.hosts = hosts
        self._write_unit()
        self.restart()

    def crash_daemon(self) -> None:
        """Kill mpirun, which is MPI's daemon on the head."""
        rank_0, (mpirun,) = outside.server(self.head), outside.processes(self.head, "mpirun")
        mpirun.kill()
        outside.next_token(self.head, rank_0)

    def _write_unit(self) -> None:
        command = _command(self._spec, [host.name for host in self.hosts])
        text = _UNIT.format(command=shlex.join(command).replace("%", "%%"), hwloc=_HWLOC)
        self.head.write(f"/etc/systemd/system/{_UNIT_NAME}", text)
        self.head.run("systemctl", "daemon-reload")


def _connect(head: Host, workers: Sequence[Host]) -> None:
    """Start each worker's sshd, and a lasting connection to it from the head."""
    head.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/root/.ssh/id_ed25519")
    for worker in workers:
        worker.write("/root/.ssh/authorized_keys", head.run("cat", "/root/.ssh/id_ed25519.pub"))
        worker.write("/etc/ssh/sshd_config.d/quick.conf", _SSHD)
        worker.run("systemctl", "start", "ssh")
        known = f"{worker.name} {worker.run('cat', '/etc/ssh/ssh_host_ed25519_key.pub')}"
        head.run("tee", "--append", "/root/.ssh/known_hosts", stdin=known)
        # With -f, ssh returns once it is connected.
        master = ("ssh", "-fNM", f"-oControlPath=/run/ssh-{worker.name}", worker.name)
        head.run("systemd-run", "--service-type=forking", *master)


def _command(spec: dict, hosts: list[str]) -> list[str]:
    words = ["/usr/bin/mpirun", "--allow-run-as-root", "--bind-to", "none"]
    words += [word for pair in (_MPI | _TUNING).items() for word in ("--mca", *pair)]
    for rank, host in enumerate(hosts):
        words += ["-n", "1", "-H", host]
        words += ["env", *map("=".join, spec["env"].items())]  # mpirun would reorder a PATH of -x
        words.append("OMPI_MCA_orte_externally_bound=1")
        words += [spec["tritonserver"], f"--model-repository={spec['model_repository']}"]
        words += ["--disable-auto-complete-config", *spec["server_args"]]
        words.append(f"--backend-config=python,shm-region-prefix-name=prefix{rank}_")
        if rank:
            words += ["--model-control-mode=explicit", "--load-model=tensorrt_llm"]
        words.append(":")
    return words[:-1]
