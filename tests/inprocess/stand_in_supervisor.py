"""A stand-in for the supervisor, on the daemons' own loop. It starts no daemon by itself.

It speaks the real protocol over a real link, and has the real health port.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import time

from trtd._daemon.supervisor import Supervisor
from trtd._host import builds
from trtd._supervisor import policy, protocol
from trtd._supervisor.health import HealthPort


class StandInSupervisor:
    """All of its methods must be called on the loop."""

    def __init__(self, pid):
        self._loop = asyncio.get_running_loop()
        self._health = HealthPort(self._loop, self._pass_on)
        lifeline, self._lifeline = os.pipe()
        self._held, self._owned, self._link = {protocol.LIFELINE: lifeline}, None, None
        self._last_ping = 0.0
        self.inheritance = {
            "pid": pid,
            "version": builds.VERSION,
            "number": 0,
            "restarts": dict.fromkeys(policy.REASONS, 0),
        }

    def welcome(self, **more):
        """Return what a new daemon is given."""
        self._link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.setblocking(False)
        self._loop.add_reader(self._link, self._hear)
        message = {**self.inheritance, "names": list(self._held), **more}
        self.inheritance["number"] += 1
        return Supervisor(theirs, message, list(map(os.dup, self._held.values())))

    def daemon_ended(self, reason="killed"):
        self._hear()
        self._loop.remove_reader(self._link)
        self._link.close()
        self.inheritance["restarts"][reason] += 1
        end = {"reason": reason, "how": f"was {reason}", "at": time.time()}
        self.inheritance["last_end"] = {**end, "silent_since": self._last_ping}

    def close(self):
        self._health.close()
        for descriptor in (self._lifeline, *self._held.values()):
            os.close(descriptor)
        if self._owned:
            shutil.rmtree(self._owned["run_folder"], ignore_errors=True)
            for path in self._owned["files"]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)

    def _pass_on(self, line, connection):
        with contextlib.suppress(OSError):
            protocol.send(self._link, {"kind": "request", "line": line}, connection)
            return True
        return False

    def _hear(self):
        try:
            while True:
                self._on_message(*protocol.receive(self._link))
        except BlockingIOError:
            self._health.attend()
        except EOFError:
            self._loop.remove_reader(self._link)

    def _on_message(self, message, descriptors):
        match message["kind"]:
            case "hold":
                if message["name"] in self._held:
                    os.close(self._held.pop(message["name"]))
                for descriptor in descriptors:
                    self._held[message["name"]] = descriptor
                if message["name"] == protocol.HEALTH:
                    self._health.listen(socket.socket(fileno=os.dup(descriptors[0])))
            case "upgrade":  # as if the installed code had started at once
                self.inheritance["upgrade"] = {"ticket": message["ticket"], "state": "done"}
                protocol.send(self._link, {"kind": "leave"})
            case "own":
                self._owned, self.inheritance["run_folder"] = message, message["run_folder"]
            case "ping" if message["verdicts"] is not None:
                self._last_ping, self.is_reloading = self._loop.time(), message["reloading"]
                until = self._last_ping + policy.verdicts_last(message["host_timeout"])
                self._health.believe(message["verdicts"], until)
