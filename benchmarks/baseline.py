"""What people write today: mpirun over ssh, with the per-rank flags of NVIDIA's launch script."""

import json
import shlex

import msgspec

from benchmarks.outside import until
from tests.hosts.deployment import Deployment
from tests.hosts.host import Host

USUAL, TUNED = "mpirun.service", "mpirun-tuned.service"
_NETWORK = "198.18.0.0/24"
# Every fair advantage: no pause before a restart, no wait for a graceful end, trtd's own choice
# of MPI's transports, and an sshd that neither looks up names nor opens a login session.
_UNIT = """
[Unit]
StartLimitIntervalSec=0

[Service]
ExecStart={command}
Environment=HOME=/root
Restart=always
RestartSec=0
KillSignal=SIGKILL
"""
_SSHD = "UseDNS no\nUsePAM no\nKexAlgorithms curve25519-sha256\n"
_MPI = {
    "pml": "ob1",
    "btl": "self,vader,tcp",
    "btl_tcp_if_include": _NETWORK,
    "oob_tcp_if_include": _NETWORK,
    "plm_rsh_no_tree_spawn": "1",
}
# What few know: ssh connections that stay open, and no second of grace for the other ranks.
_TUNING = {"odls_base_sigkill_timeout": "0", "plm_rsh_args": "-oControlPath=/run/ssh-%h"}


def install(deployment: Deployment, ranks: int) -> None:
    """The units go on the first host, and serve the deployment's own model."""
    head, *workers = hosts = deployment.hosts[:ranks]
    path = deployment.folder / "engine/config.json"
    config = json.loads(path.read_text())
    config["pretrained_config"]["mapping"]["gpus_per_node"] = 1
    config["build_config"]["auto_parallel_config"]["gpus_per_node"] = 1
    path.write_text(json.dumps(config))

    head.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/root/.ssh/id_ed25519")
    known = ""
    for worker in workers:
        worker.write("/root/.ssh/authorized_keys", head.run("cat", "/root/.ssh/id_ed25519.pub"))
        worker.write("/etc/ssh/sshd_config.d/quick.conf", _SSHD)
        known += f"{worker.name} {worker.run('cat', '/etc/ssh/ssh_host_ed25519_key.pub')}"
    head.write("/root/.ssh/known_hosts", known)
    for worker in workers:
        connect(head, worker)

    spec = msgspec.toml.decode(head.run("cat", deployment.spec_path))
    for unit, parameters in ((USUAL, _MPI), (TUNED, _MPI | _TUNING)):
        command = _command(spec, [host.name for host in hosts], parameters)
        text = _UNIT.format(command=shlex.join(command).replace("%", "%%"))
        head.write(f"/etc/systemd/system/{unit}", text)
    head.run("systemctl", "daemon-reload")


def connect(head: Host, worker: Host) -> None:
    """Starts its sshd, and the tuned mpirun's lasting connection. Neither outlives a power cut."""
    worker.run("systemctl", "start", "ssh")
    unit, socket = f"ssh-{worker.name}", f"/run/ssh-{worker.name}"
    head.attempt("systemctl", "stop", unit)
    master = ("ssh", "-NM", f"-oControlPath={socket}", worker.name)
    head.run("systemd-run", "--collect", f"--unit={unit}", *master)
    until(lambda: head.attempt("test", "-S", socket).returncode == 0)


def _command(spec: dict, hosts: list[str], parameters: dict[str, str]) -> list[str]:
    words = ["/usr/bin/mpirun", "--allow-run-as-root", "--bind-to", "none"]
    words += [word for pair in parameters.items() for word in ("--mca", *pair)]
    for rank, host in enumerate(hosts):
        words += ["-n", "1", "-H", host]
        words += ["env", *map("=".join, spec["env"].items())]  # mpirun would reorder a PATH of -x
        words += [spec["tritonserver"], f"--model-repository={spec['model_repository']}"]
        words += ["--disable-auto-complete-config", *spec["server_args"]]
        words.append(f"--backend-config=python,shm-region-prefix-name=prefix{rank}_")
        if rank:
            words += ["--model-control-mode=explicit", "--load-model=tensorrt_llm"]
        words.append(":")
    return words[:-1]
