"""What every command that waits needs: a deadline, a pause, and ways to tell its progress."""

import time
from collections.abc import Callable

from trtd._findings import Finding

POLL_SECONDS = 0.1

Narrator = Callable[[str], None]  # gets a sentence at each step
Warn = Callable[[list[Finding]], None]  # gets warnings, as soon as they are known


def silent(_: object) -> None:
    """Tell nothing. It serves as a Narrator and as a Warn."""


def without_repeats(say: Narrator, said: str = "") -> Narrator:
    """Return a narrator that leaves out a sentence which is the same as the last, or as `said`."""

    def say_if_new(sentence: str) -> None:
        nonlocal said
        if sentence != said:
            say(said := sentence)

    return say_if_new


def pause(seconds: float = POLL_SECONDS) -> None:
    time.sleep(seconds)


class Deadline:
    """The end of a wait, counted from now. With None for `seconds`, it never comes."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._started = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float | None:
        return None if self.seconds is None else max(self.seconds - self.elapsed, 0)

    @property
    def has_passed(self) -> bool:
        return self.left == 0
