"""Reads /proc. The keeper uses it too, so it imports little."""

import os

PARENT, SESSION, EXIT_STATUS = 1, 3, 49  # among stat_fields


def read(pid: int, name: str) -> str:
    """Return a file of /proc/PID. Empty if the process has gone, or if the kernel refuses."""
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat from the state on. Empty if the process has gone."""
    return read(pid, "stat").rpartition(")")[2].split()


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
