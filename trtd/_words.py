"""Small helpers for sentences."""

import json
import time
from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def alternatives(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} or {items[-1]}"


def sentences(*parts: object) -> str:
    """Join them with blanks. One that ends in a quoted log line first gets a full stop."""
    texts = list(map(str, parts))
    ended = (each if each.endswith((".", "!", "?")) else f"{each}." for each in texts[:-1])
    return " ".join([*ended, *texts[-1:]])


def spans(numbers: Sequence[int]) -> str:
    """Return the numbers with their runs folded, as in 0-3,6."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def generation_name(number: int, replica: int | None) -> str:
    """Return a generation in words. With replicas, its number is unique only within one."""
    return f"generation {number}" + ("" if replica is None else f" of replica {replica}")


def local_time(unix_time: float) -> str:
    return time.strftime("%F %T", time.localtime(unix_time))


def printable(text: str) -> str:
    """Return text that is valid UTF-8, which the name of a file or a process need not be."""
    return text.encode(errors="backslashreplace").decode()


def one_line(text: str) -> str:
    """Return the text with whatever could start a line or steer a terminal escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    """Quote a user's text for a message: short, on one line, with invisible characters shown."""
    return json.dumps(text if len(text) <= 80 else f"{text[:77]}...")
