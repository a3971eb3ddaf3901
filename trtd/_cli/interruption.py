"""Ctrl-C for a command that has processes to clean up."""

import signal
import time


class Interruption:
    """Turns SIGINT, SIGTERM and SIGHUP into one KeyboardInterrupt."""

    def __init__(self) -> None:
        self.has_come = False
        self._deferred = False
        # Also where a shell has started this in the background, with SIGINT ignored.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def defer(self) -> None:
        """From now on, raise it only in `sleep`. Inside `subprocess` it could leave a lock held."""
        self._deferred = True

    def sleep(self, seconds: float) -> None:
        if not self.has_come:
            time.sleep(seconds)
        if self.has_come:
            raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        is_first, self.has_come = not self.has_come, True
        if is_first and not self._deferred:
            raise KeyboardInterrupt
