"""Runs the playbooks from a cluster's client, over ssh, as a user who has sudo."""

import dataclasses
import json
import re
import subprocess
import time
from pathlib import Path

from tests import pythons
from tests.hosts import image, shell

PLAYBOOKS = image.CHECKOUT / "ansible"
_TIMEOUT = 240
_ADMIT = """
useradd --create-home --password '*' deploy
echo 'deploy ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/deploy
echo 'Defaults umask=0077' >> /etc/sudoers.d/deploy
install -D -m 644 /dev/stdin /home/deploy/.ssh/authorized_keys
systemctl enable --now ssh
"""


@dataclasses.dataclass(frozen=True)
class PlaybookRun:
    """What one ansible-playbook has printed."""

    output: str

    @property
    def changed(self):
        counts = re.findall(r"^\S+ +: ok=\d+ +changed=(\d+)", self.output, re.MULTILINE)
        assert counts, self.output
        return sum(map(int, counts))

    def says(self, words):
        """Whether the output has these words, wherever Ansible has folded its lines."""
        return words in " ".join(self.output.split())


class Controller:
    """The machine that Ansible runs on, with an inventory of the cluster's hosts."""

    def __init__(self, cluster, members, variables):
        self._members = [host.name for host in members]  # the group trtd
        self.variables = variables  # of the group trtd, as the next run will find them
        self.unreachable = set()  # names of hosts whose sshd is sought on a closed port
        self._cluster, self._home = cluster, cluster.sandbox.folder / "controller"
        self._home.mkdir()
        cluster.client.run("mount", "-t", "tmpfs", "tmpfs", "/run")  # for the client alone
        key, known = self._home / "id", self._home / "known_hosts"
        cluster.client.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        for host in cluster.hosts:
            host.run("sh", "-ec", _ADMIT, stdin=key.with_suffix(".pub").read_text())
            with known.open("a") as file:
                file.write(f"{host.name} {host.run('cat', '/etc/ssh/ssh_host_ed25519_key.pub')}")
        self._connection = {
            "ansible_user": "deploy",
            "ansible_ssh_private_key_file": str(key),
            "ansible_ssh_common_args": f"-F /dev/null -o UserKnownHostsFile={known}",
            "ansible_python_interpreter": "/usr/bin/python3",
        }

    def play(self, playbook, *options, status=0):
        process, began = self.begin(playbook, *options), time.monotonic()
        try:
            process.wait(_TIMEOUT)
        finally:
            process.kill()
            took = f"{playbook} {' '.join(options)} took {time.monotonic() - began:.1f} s"
            print(self.output(), took, sep="")  # noqa: T201 (pytest shows it after a failure)
        assert process.returncode == status, self.output()[-3000:]
        return PlaybookRun(self.output())

    def begin(self, playbook, *options):
        """Start ansible-playbook and return its process, which leads a process group."""
        hosts = {host.name: self._connection for host in self._cluster.hosts}
        hosts |= {name: self._connection | {"ansible_port": 23} for name in self.unreachable}
        inventory = self._home / "inventory.json"
        group = {"hosts": dict.fromkeys(self._members), "vars": self.variables}
        inventory.write_text(json.dumps({"all": {"hosts": hosts}, "trtd": group}))
        program = Path(pythons.FOR_CLUSTERS).with_name("ansible-playbook")
        environment = {
            **shell.ENVIRONMENT,
            "ANSIBLE_CONFIG": str(PLAYBOOKS / "ansible.cfg"),
            "ANSIBLE_HOME": str(self._home),
            "ANSIBLE_SSH_CONTROL_PATH": "/run/ssh-%%h-%%p",  # short enough for a socket
        }
        command = [program, "--inventory", inventory, PLAYBOOKS / playbook, *options]
        # Into a file, since ssh's lasting connections would keep a pipe open.
        with open(self._home / "output", "w") as output:
            return subprocess.Popen(
                self._cluster.client.wrap(command),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )

    def output(self):
        return (self._home / "output").read_text(errors="replace")
