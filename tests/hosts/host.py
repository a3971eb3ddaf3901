"""A host with its own systemd, network, processes and disk."""

import contextlib
import dataclasses
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.hosts import nspawn, waiting
from tests.hosts.network import Namespace
from tests.hosts.shell import Shell


@dataclasses.dataclass(frozen=True)
class Process:
    user: str
    unit: str  # whose cgroup holds it
    command: str


class Host(Shell):
    def __init__(self, name, *, address, interface, hosts_text, network, sandbox, layers, binds):
        super().__init__(name)
        self.address, self.interface = address, interface
        self._network, self._layers, self._binds = network, layers, binds
        self._disk = sandbox.folder / name
        self._cgroup = sandbox.cgroup(name)
        self._network_cgroup = sandbox.cgroup(f"{name}-network")
        self._namespace = None
        self.init = None  # its systemd's pid on this machine
        (self._disk / "upper/etc").mkdir(parents=True)
        (self._disk / "upper/etc").chmod(0o755)
        (self._disk / "upper/etc/hosts").write_text(hosts_text)
        (self._disk / "upper/etc/hosts").chmod(0o644)

    def __repr__(self):
        return self.name

    def wrap(self, argv):
        assert self.init, f"{self.name} has no power"
        spaces = ("--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "--root", "--wd")
        return ["nsenter", f"--target={self.init}", *spaces, *argv]

    def power_on(self):
        """Return once the boot has reached multi-user.target."""
        # A new namespace each time, since no connection outlives a power cut.
        self._namespace = Namespace(self.name, self._network_cgroup)
        self._network.plug_in(self, self._namespace)
        network = f"/proc/{self._namespace.pid}/ns/net"
        options = (
            *("--boot", "--console=read-only", f"--machine={self.name}", *self._binds),
            f"--network-namespace-path={network}",
        )
        # nspawn mounts /sys before it enters the network, which would show the machine's devices.
        command = [
            *("nsenter", f"--net={network}"),
            *nspawn.command(self._layers, self._disk, self._cgroup, *options),
        ]
        with open(self._disk / "console", "ab") as console:
            process = self._spawn(command, output=console)
        self.init = waiting.until(lambda: self._find_init(process), f"{self.name}'s systemd")
        waiting.until(
            lambda: self.attempt("systemctl", "is-active", "multi-user.target").returncode == 0,
            f"{self.name} to boot",
        )

    def power_off(self):
        """Cut the power. The disk is kept."""
        if self._namespace:
            # The cable first, or the kernel would tell the peers of each socket that closes.
            self._network.unplug(self)
            self._cgroup.destroy()
            self._namespace.close()
            self._started.close()
            self._namespace = self.init = None

    @contextlib.contextmanager
    def able_to_reboot(self):
        """Power the host on again whenever it has shut down, since nspawn only exits."""

        def watch():
            while not done.wait(0.05):
                if not psutil.pid_exists(self.init):
                    self.power_off()
                    self.power_on()

        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(watch)
            try:
                yield
            finally:
                done.set()
        watching.result()

    def write(self, path, text):
        self.run("install", "-D", "--mode=644", "/dev/stdin", path, stdin=text)

    def set_constant(self, module, name, value):
        """Change a deadline in the installed trtd, where no key of the spec can."""
        installed = "/opt/trtd/lib/python3*/site-packages/" + module.__name__.replace(".", "/")
        path = self.run("sh", "-c", f"ls {installed}.py").strip()
        text, count = re.subn(rf"(?m)^{name} = .*", f"{name} = {value!r}", self.run("cat", path))
        assert count == 1, f"{module.__name__} has no constant {name}."
        self.write(path, text)

    def properties(self, unit, *names):
        lines = self.run("systemctl", "show", unit, *(f"--property={name}" for name in names))
        return dict(line.split("=", 1) for line in lines.splitlines())

    def property(self, unit, name):
        return self.properties(unit, name)[name]

    def journal(self, *options):
        """What journalctl prints with these options, even while the host has no power."""
        command = ("journalctl", "--no-pager", "--quiet", "--output=short-precise", *options)
        if self.init:
            return self.attempt(*command).stdout  # it fails when a pattern matches no unit
        on_disk = f"--directory={self._disk}/upper/var/log/journal"
        return subprocess.run(
            [*command, on_disk], capture_output=True, text=True, check=False
        ).stdout

    def processes(self):
        """The host's processes by pid, without zombies."""
        columns = ("pid=", "stat=", "user:32=", "unit:256=", "args=")
        lines = self.run("ps", "-eww", *(f"--format={column}" for column in columns)).splitlines()
        return {
            int(pid): Process(user, unit, command)
            for pid, state, user, unit, command in (line.split(None, 4) for line in lines)
            if not state.startswith("Z") and not command.startswith("ps -eww")
        }

    def listening(self):
        """The TCP and UDP addresses that something has open."""
        lines = self.run("ss", "--no-header", "--listening", "--tcp", "--udp", "--numeric")
        return sorted(line.split()[4] for line in lines.splitlines())

    def evidence(self):
        """What helps to understand a failure: the journal, and the end of each of trtd's logs."""
        parts = [self.journal("--lines=150", "--unit=trtd*") or self.journal("--lines=40")]
        for log in sorted((self._disk / "upper/var/lib/trtd").rglob("*.log")):
            lines = log.read_text(errors="replace").splitlines()[-25:]
            parts += [f"==> /{log.relative_to(self._disk / 'upper')} <==", *lines]
        return "\n".join(parts)

    def _find_init(self, nspawn_process):
        console = self._disk / "console"
        assert nspawn_process.poll() is None, console.read_text(errors="replace")
        try:
            children = psutil.Process(nspawn_process.pid).children()
            return next((child.pid for child in children if child.name() == "systemd"), None)
        except psutil.NoSuchProcess:
            return None
