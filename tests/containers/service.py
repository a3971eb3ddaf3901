"""The tiny reference model, served from the image by the unit that containers/ has."""

import re

from tests.containers.podman import FILES, MODELS
from tests.hosts.clients import Brake
from tests.hosts.deployment import USER
from tests.hosts.recovery import NEVER, Service

UNIT_FILE = FILES / "trtd-container@.service"
_PODMANS_LOCK = "libpod_lock"  # in /dev/shm, from its first use on


class ContainerService(Service):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.container = f"trtd-{self.name}"
        # The same folder, by the name that the containers know.
        build = ("trtctl", "demo-model", f"{MODELS}/{self.name}", "--tiny", "--ranks=2")
        # The image has the server and its Python, where NVIDIA's has them.
        self._model_keys = re.sub(r"(?m)^(tritonserver|PATH) = .*\n", "", self.hosts[0].run(*build))
        self.brake = Brake(self, share=MODELS)
        for host in self.hosts:
            host.write(f"/etc/systemd/system/{self.unit}", UNIT_FILE.read_text())
            host.run("usermod", "--append", "--groups=video", USER)  # as some sites' GPUs need

    def configure(self, settings):
        """As `systemctl edit` does."""
        for host in self.hosts:
            host.write(f"/etc/systemd/system/{self.unit}.d/override.conf", f"[Service]\n{settings}")
            host.run("systemctl", "daemon-reload")

    def reset(self):
        """Stop it, and undo what it remembers and what a test has set."""
        self.brake.path.unlink(missing_ok=True)
        self.systemctl("stop")
        for host in self.hosts:
            host.run("systemctl", "reset-failed")
            host.run("rm", "-rf", f"/var/lib/trtd/{self.name}")
        self.configure("")
        self.write_spec()

    def write_spec(self, **keys):
        super().write_spec(stop_timeout=NEVER, **keys)

    def incidents_so_far(self):
        return [(i["generation"], i["host"], i["cause"]) for i in self.incidents(self.hosts[0])]

    def inside(self, host, *argv):
        return host.run("podman", "exec", self.container, *argv)

    def signal(self, host, pid, name):
        """The status has the container's pids."""
        self.inside(host, "kill", f"-{name}", str(pid))

    def pid_on_host(self, host, program):
        return int(host.run("pgrep", f"--uid={USER}", "--oldest", "--exact", program))

    def stray_resources(self, host, *, but):
        found = super().stray_resources(host, but=but)
        return [each for each in found if not each.endswith(_PODMANS_LOCK)]

    def leftovers(self, host):
        containers = host.run("podman", "ps", "--all", "--format={{.Names}}").split()
        rest = (each for each in super().leftovers(host) if not each.endswith(_PODMANS_LOCK))
        return [*rest, *containers]
