"""One daemon, as its supervisor sees it."""

import os
import signal
import socket
from collections.abc import Iterator

from trtd._supervisor import processes, protocol, systemd

_KEPT_OUTPUT_BYTES = 4000


class DaemonProcess:
    """A child, the link to it, and what it has said of itself."""

    def __init__(self, command: list[str], *, is_on_trial: bool = False) -> None:
        """Start it. Raises OSError. One on trial writes to a buffer until it is welcomed."""
        self.command = command
        self.is_on_trial = is_on_trial
        self.replaces: list[str] | None = None  # after an upgrade, the command of the old code
        self.version: str | None = None  # from its hello on
        self.is_welcomed = False
        self.is_reaped = False  # and so its pid may be another process's
        self.host_timeout: float | None = None
        self.silence = 0.0
        self.on_trial_for = 0.0  # since its welcome
        self.leaving_for: float | None = None  # since it was told to leave
        self.well_since: float | None = None
        self.ending: protocol.Message = {}
        self.killed_for: str | None = None  # completes "The daemon ..."
        self.link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.setblocking(False)
        with theirs:
            self._output = os.fdopen(processes.memory_file("stderr"), "rb") if is_on_trial else None
            env = {name: text for name, text in os.environ.items() if name not in systemd.VARIABLES}
            env[protocol.VARIABLE] = str(theirs.fileno())
            stderr = self._output.fileno() if self._output else None
            self.pid = processes.start_daemon(command, env, theirs.fileno(), stderr)

    def send(self, kind: str, *descriptors: int, **fields: object) -> bool:
        """Send a message, and return whether the link took it."""
        try:
            protocol.send(self.link, {"kind": kind, **fields}, *descriptors)
        except OSError:
            return False
        return True

    def messages(self) -> Iterator[tuple[protocol.Message, list[int]]]:
        """Yield what has come. Raises EOFError once the daemon has closed its end."""
        while True:
            try:
                received = protocol.receive(self.link)
            except BlockingIOError:
                return
            self.silence = 0.0
            yield received

    def stop(self) -> None:
        if not self.is_reaped:
            os.kill(self.pid, signal.SIGTERM)

    def kill(self, why: str) -> None:
        self.killed_for = self.killed_for or why
        processes.kill([self.pid])

    def early_output(self) -> str:
        """Return the end of what a daemon on trial wrote before it was welcomed."""
        if self._output is None:
            return ""
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _KEPT_OUTPUT_BYTES, 0))
        return self._output.read().decode(errors="replace").strip()

    def how_it_ended(self, code: int) -> tuple[str, str]:
        """Return the reason for a restart, and words that complete "The daemon ..."."""
        if self.killed_for:
            return "frozen", self.killed_for
        if code < 0:
            is_from_outside = -code in (*processes.STOP_SIGNALS, signal.SIGKILL)
            return "killed" if is_from_outside else "crashed", f"was killed by signal {-code}"
        said = self.ending.get("reason") or self.early_output().rpartition("\n")[2].strip()
        return "crashed", f"exited with status {code}" + (f" ({said.rstrip('.')})" if said else "")

    def close(self) -> None:
        self.link.close()
        if self._output:
            self._output.close()
