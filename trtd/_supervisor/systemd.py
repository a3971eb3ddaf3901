"""What the supervisor tells systemd. Outside a unit, nothing is sent."""

import contextlib
import os
import socket

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")  # kept from the daemon
_STATUS_LIMIT = 1000  # a datagram of over 4,096 bytes is dropped whole
_USUAL_WATCHDOG_USEC = "30000000"
_WATCHDOG_INTERVAL = 2.0


class Notifier:
    """Sends systemd the member's readiness, its status line and the watchdog's pings."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(_WATCHDOG_INTERVAL)
        # An extension pushes the watchdog back too, so it is no longer than the watchdog's period.
        self._extension = os.environ.get("WATCHDOG_USEC", _USUAL_WATCHDOG_USEC)
        self._interval = min(_WATCHDOG_INTERVAL, int(self._extension) / 4e6)
        self._next_ping = 0.0
        self._status = ""
        self.is_reloading = False
        self._ready = False
        self._serving = False
        self._stopping = False

    def alive(self, now: float) -> None:
        """Ping the watchdog, if that is due."""
        if now >= self._next_ping:
            self._next_ping = now + self._interval
            # A start, a reload and a stop may each wait for longer than the unit's timeouts.
            in_transit = self._stopping or self.is_reloading or not self._serving
            extension = f"\nEXTEND_TIMEOUT_USEC={self._extension}" if in_transit else ""
            self._notify(f"WATCHDOG=1{extension}")

    def status(self, line: str) -> None:
        if line != self._status:
            self._status = line
            self._notify(f"STATUS={line[:_STATUS_LIMIT]}")

    def serving(self, is_serving: bool) -> None:
        self._serving = is_serving
        if is_serving and not self._ready:
            self._ready = True
            self._notify("READY=1")

    def stopping(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._notify("STOPPING=1")

    def _notify(self, text: str) -> None:
        if self._address:
            with contextlib.suppress(OSError):
                self._socket.sendto(text.encode("ascii", "backslashreplace"), self._address)
