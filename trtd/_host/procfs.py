"""Reads /proc. The keeper uses it too, so it imports little."""

import os

PARENT, SESSION, EXIT_STATUS = 1, 3, 49  # among stat_fields
_STAT_BYTES = 4096  # its 52 numbers fit three times


def read(pid: int, name: str) -> str:
    """Return a file of /proc/PID. Empty if the process has gone, or if the kernel refuses."""
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat from the state on. Empty if the process has gone."""
    try:  # a walk reads thousands, and `open` would take most of its time
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, _STAT_BYTES).rpartition(b")")[2].decode().split()
        finally:
            os.close(descriptor)
    except OSError:
        return []


def parent_of(pid: int) -> int | None:
    fields = stat_fields(pid)
    return int(fields[PARENT]) if fields else None


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def find(*, parent: int | None = None, session: int | None = None) -> list[int]:
    """Return the processes with that parent and in that session. None stands for any."""
    return [
        pid
        for pid in pids()
        if (fields := stat_fields(pid))
        and parent in (None, int(fields[PARENT]))
        and session in (None, int(fields[SESSION]))
    ]
