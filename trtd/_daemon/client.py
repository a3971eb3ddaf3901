"""trtctl's end of a daemon's control socket."""

import socket
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trtd._causes import Cause
from trtd._daemon import askers, protocol
from trtd._findings import Finding, TrtdError

T = TypeVar("T")
_STATUS_SECONDS = 5  # long enough for a frozen daemon to be replaced
_OTHER_SECONDS = 10
_TRIES = 3
_TIMEVAL = struct.Struct("ll")


class NoDaemonError(TrtdError):
    """No daemon listens on that socket."""


@dataclass(frozen=True)
class ControlClient:
    """Asks one daemon through its control socket. It blocks."""

    path: Path

    def status(self) -> protocol.Status:
        return self._ask(protocol.question(protocol.GetStatus()), protocol.Status, _STATUS_SECONDS)

    def ask(self, request: protocol.Request, answer: type[T], host: str | None = None) -> T:
        """Return the answer of this daemon or, with `host`, of the member that it passes it to."""
        question = protocol.question(request, host=host, asker=askers.own(request))
        return self._ask(question, answer, _OTHER_SECONDS)

    def await_daemon(self) -> protocol.Status:
        """Return the status. Unlike `status`, it waits for a daemon that is restarting."""
        return self.ask(protocol.GetStatus(), protocol.Status)

    def _ask(self, question: bytes, body: type[T], seconds: int) -> T:
        """Return the answer. If the daemon ends without one, ask its successor."""
        for _ in range(_TRIES):
            if line := self._answer_to(question, seconds):
                return protocol.body_of(line, body)
        raise NoDaemonError(self._finding(Cause.NO_DAEMON, "The daemon has gone.", "Start it."))

    def _answer_to(self, question: bytes, seconds: int) -> bytes:
        """Return the answer's line, which is empty if nothing listens or the daemon has ended."""
        try:
            with socket.socket(socket.AF_UNIX) as daemon, daemon.makefile("rb") as replies:
                # Under Python's own timeout, connect would not wait for room in a full backlog.
                daemon.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL.pack(seconds, 0))
                daemon.connect(str(self.path))
                daemon.settimeout(seconds)
                daemon.sendall(question + b"\n")
                return replies.readline()
        except (TimeoutError, BlockingIOError) as error:
            message = f"The daemon has not answered within {seconds} s."
            remedy = "Read its log. If its supervisor is frozen too, restart the member."
            raise TrtdError(self._finding(Cause.DAEMON_SILENT, message, remedy)) from error
        except OSError:
            return b""

    def _finding(self, cause: Cause, message: str, remedy: str) -> Finding:
        return Finding(cause=cause, where=str(self.path), message=message, remedy=remedy)
