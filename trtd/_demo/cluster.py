"""Several members on this machine, each on a loopback address of its own."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from trtd._causes import Cause
from trtd._demo import setup
from trtd._demo.namespaces import Namespaces
from trtd._findings import ConditionError, Finding, TrtdError, refusal
from trtd._host import locks, ports
from trtd._launchers.interface import LauncherProgram
from trtd._launchers.mpirun import installation
from trtd._mesh import keys
from trtd._spec.locate import absolute
from trtd._spec.schema import PORT_SPAN, Ports

_FIRST_PORT, _END_OF_PORTS = 18000, 32000  # below the ports that the kernel hands out
_OWN_NAMES = ("demo.toml", "demo.key", "state", "members", "update", "haproxy.cfg")
# Short, since the reference model loads in seconds.
_FOR_REPLICAS = {"drain_delay": 1, "min_ready_time": 2}
_STOP_SECONDS = 45
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


class Cluster:
    """The demo's folder and daemons. Leaving the `with` block stops the daemons."""

    def __init__(self, folder: Path, ranks: int, spares: int, replicas: int | None = None) -> None:
        self.spec_path = absolute(folder / "demo.toml")
        self.folder = self.spec_path.parent
        self.ranks = ranks
        self.replicas = replicas
        # Open MPI takes 127.0.0.1 for the local host, and starts no daemon for it.
        self.hosts = [f"127.0.0.{2 + number}" for number in range(ranks * (replicas or 1) + spares)]
        self._members: dict[str, subprocess.Popen[bytes]] = {}
        self._namespaces: Namespaces | None = None
        self._stack = contextlib.ExitStack()
        self._settings: dict[str, object] = {}
        self._env: dict[str, str] = {}

    def __enter__(self) -> "Cluster":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._lock_folder())
            setup.claim(self.folder, _OWN_NAMES)
            self._mpirun = _find_mpirun()
            self._triton = setup.install_triton(self.folder)
            self.spec_path.touch()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for member in self._members.values():
                member.terminate()
                member.send_signal(signal.SIGCONT)
            for member in self._members.values():
                try:
                    member.wait(_STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    member.kill()
                    member.wait()

    def lay_out(self, repository: Path) -> list[Finding]:
        """Write the spec and the key, and return warnings about how the demo will run."""
        if not (reserved := reserve_ports()):
            raise _unusable(self.folder, f"No {PORT_SPAN} ports in a row are free on this machine.")
        base, lock = reserved
        self._stack.enter_context(lock)
        env, notes = dict(self._triton.env), []
        settings = setup.model_settings(repository, self._triton)
        settings |= {"mpirun": self._mpirun, "port_base": base, "declared_gpus": [f"demo{base}-0"]}
        settings |= {"key_file": "demo.key", "state_dir": "state"}
        if self.replicas:
            settings |= {"replicas": self.replicas, **_FOR_REPLICAS}
        # No host has this address, so a proxy can have the usual port on it.
        self.proxy_address = f"127.0.0.1:{Ports.from_base(base).http}"
        env |= setup.mpi_library(self._mpirun)
        if len(self.hosts) > 1 and _mpi_major(self._mpirun) >= 5:
            try:
                self._enter_namespaces(Ports.from_base(base))
                settings["interface"] = Namespaces.interface
            except ConditionError as error:
                self.hosts = self.hosts[:1]
                gpus = range(self.ranks * (self.replicas or 1))
                settings["declared_gpus"] = [f"demo{base}-{gpu}" for gpu in gpus]
                notes = [_one_host(error.findings[0])]
        shutil.rmtree(self.folder / "state", ignore_errors=True)  # an earlier demo's drains too
        keys.write_new(self.folder / "demo.key", replace=True)
        self._settings, self._env = {"hosts": self.hosts, **settings}, env
        self.spec_path.write_text(setup.spec_text(self._settings, env))
        return notes

    def write_update(self) -> Path:
        """Point the spec at a copy of the repository that is another revision, and return that.

        It has the same weights, so that a client can tell a whole answer from either.
        """
        update = self.folder / "update"
        shutil.rmtree(update, ignore_errors=True)
        shutil.copytree(str(self._settings["model_repository"]), update)
        with (update / "postprocessing/1/model.py").open("a", encoding="utf-8") as file:
            file.write("# The second version.\n")
        settings = self._settings | {"model_repository": str(update)}
        self.spec_path.write_text(setup.spec_text(settings, self._env))
        return update

    def start_haproxy(self, program: str, configuration: str) -> None:
        """Run HAProxy until the demo ends, and return once it listens at `proxy_address`."""
        path, log = self.folder / "haproxy.cfg", self.log_of("haproxy")
        path.write_text(configuration, encoding="utf-8")
        proxy = self._stack.enter_context(_start([program, "-db", "-f", str(path)], log))
        self._stack.callback(proxy.kill)
        host, _, port = self.proxy_address.partition(":")
        while proxy.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection((host, int(port))):
                return
            time.sleep(_POLL_SECONDS)
        raise refusal(
            Cause.DEMO_FAILED,
            "HAProxy has ended.",
            f"Run the demo with --dir, and read {log.name}.",
        )

    def start(self) -> None:
        (self.folder / "members").mkdir(exist_ok=True)
        for host in self.hosts:
            command = [*_daemon(), "run", str(self.spec_path), "--host", host]
            command = self._namespaces.wrap(host, command) if self._namespaces else command
            self._members[host] = _start(command, self.log_of(host))

    def log_of(self, host: str) -> Path:
        return self.folder / "members" / f"{host}.log"

    def newly_ended(self) -> list[tuple[str, int]]:
        """Return the host and exit status of each daemon that has ended since the last call."""
        codes = ((host, member.poll()) for host, member in self._members.items())
        ended = [(host, code) for host, code in codes if code is not None]
        for host, _ in ended:
            del self._members[host]
        return ended

    def kill_rank(self, pid: int) -> None:
        """Kill a process, but only one that descends from this demo."""
        for descendant in psutil.Process().children(recursive=True):
            if descendant.pid == pid:
                descendant.kill()

    def _lock_folder(self) -> contextlib.AbstractContextManager[object]:
        if lock := locks.acquire(f"demo folder {self.folder}"):
            return lock
        raise _unusable(self.folder, "Another demo runs in this folder.")

    def _enter_namespaces(self, chosen: Ports) -> None:
        slots = map(chosen.of_slot, range(self.replicas + 1 if self.replicas else 1))
        numbers = [
            chosen.health,
            *(n for each in slots for n in (each.http, each.grpc, each.metrics)),
        ]
        relayed = [(host, port) for host in self.hosts for port in numbers]
        self._namespaces = self._stack.enter_context(Namespaces(relayed))


def reserve_ports(first: int = _FIRST_PORT) -> tuple[int, socket.socket] | None:
    """Return a free `port_base`, and a lock that keeps other demos off it until it is closed."""
    for base in range(first, _END_OF_PORTS, PORT_SPAN):
        if lock := ports.reserve_block("demo ports", base):
            return base, lock
    return None


def _daemon() -> list[str]:
    script = Path(sys.executable).with_name("trtd")
    return [sys.executable, *([str(script)] if script.exists() else ["-m", "trtd._cli.start"])]


def find_haproxy() -> str | None:
    return shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")


def _start(command: list[str], log_path: Path) -> "subprocess.Popen[bytes]":
    with log_path.open("ab") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=_end_with_parent,  # noqa: PLW1509 - it makes one system call
        )


def _end_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


_prctl = ctypes.CDLL(None).prctl


def _mpi_major(mpirun: str) -> int:
    return LauncherProgram(mpirun, installation.version(mpirun, dict(os.environ))).major


def _find_mpirun() -> str:
    if found := shutil.which("mpirun"):
        return os.path.abspath(found)
    message, remedy = "The demo needs mpirun.", "Install Open MPI: apt install openmpi-bin"
    raise TrtdError(Finding(cause=Cause.PROGRAM_MISSING, message=message, remedy=remedy))


def _one_host(why: Finding) -> Finding:
    message = f"{why.message} Open MPI 5 needs them, so all ranks run as one host."
    return Finding(cause=why.cause, severity="warning", message=message, remedy=why.remedy)


def _unusable(folder: Path, message: str) -> TrtdError:
    remedy = "Stop other demos, or choose another folder with --dir."
    return TrtdError(
        Finding(cause=Cause.DEMO_FAILED, where=str(folder), message=message, remedy=remedy)
    )
