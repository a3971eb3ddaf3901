"""The supervisor's few lines, in the formats of the daemon's log."""

import contextlib
import json
import os
import select
import time

SYSLOG_PRIORITIES = {"error": 3, "warning": 4, "info": 6}


class Log:
    """Writes to standard error, in the format and with the context that the daemon has named."""

    def __init__(self) -> None:
        self.as_json = False
        self.context: dict[str, str] = {}

    def say(self, level: str, event: str, **finding: str) -> None:
        """Log one line. A finding has a `cause` and a `remedy`."""
        if self.as_json:
            seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
            stamp = f"{time.strftime('%FT%T', time.gmtime(seconds))}.{microseconds:06}Z"
            fields = {**finding, "event": event, "level": level, **self.context}
            write(json.dumps({**fields, "timestamp": stamp}))
            return
        text = one_line(f"{event} {finding['remedy']} [{finding['cause']}]" if finding else event)
        if is_journal():
            write(f"<{SYSLOG_PRIORITIES[level]}>{text}")
        else:
            write(f"{time.strftime('%F %T')} {'' if level == 'info' else level + ': '}{text}")


def one_line(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def write(text: str) -> None:
    """Write the text and a line's end, or drop it: a stalled reader must not hold up a restart."""
    with contextlib.suppress(OSError):  # a full disk, or a closed terminal
        if select.select([], [2], [], 0)[1]:
            os.write(2, f"{text}\n".encode(errors="backslashreplace")[-select.PIPE_BUF :])


def is_journal() -> bool:
    with contextlib.suppress(OSError):
        stream = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return False
