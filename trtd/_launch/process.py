"""Processes of this daemon's ranks, held by pidfd, so that an id cannot pass to a stranger."""

import asyncio
import contextlib
import os
import select
import signal
from collections.abc import Callable, Collection

from trtd._launch import pidfd
from trtd._launch.keeper import stat_fields

_PARENT, _GROUP, _EXIT_STATUS = 1, 2, 49  # among stat_fields
_STUB_NAME = "triton_python_b"  # as the kernel shortens it
_NODES = tuple(f"tensorrt_llm.llmapi.mgmn_{role}_node" for role in ("leader", "worker"))
LLM_API = "the LLM API"  # in the place of a model's name


class Process:
    def __init__(self, pid: int, descriptor: int) -> None:
        self.pid = pid
        self.descriptor = descriptor
        self.exited = asyncio.Event()  # set only after on_exit

    @classmethod
    def child_of(cls, parent: int, pid: int) -> "Process | None":
        try:
            process = cls(pid, pidfd.of(pid))
        except ProcessLookupError:
            return None
        if _parent_of(pid) == parent:
            return process
        os.close(process.descriptor)
        return None

    def on_exit(self, callback: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def once() -> None:
            loop.remove_reader(self.descriptor)
            self.exited.set()
            callback()

        loop.add_reader(self.descriptor, once)

    def has_exited(self) -> bool:
        poll = select.poll()
        poll.register(self.descriptor, select.POLLIN)
        return bool(poll.poll(0))

    def exit_code(self) -> int | None:
        """Negative for a signal. It can be read only until the parent reaps the process."""
        fields = stat_fields(self.pid)
        if not fields or fields[0] != b"Z":
            return None
        return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            pidfd.send_signal(self.descriptor, number)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self.descriptor)
        os.close(self.descriptor)


def find_stubs(servers: Collection[int]) -> list[tuple[int, int, int, str]]:
    """The Python processes of ranks: each one's server, parent, id and model.

    Those of the LLM API descend from its launcher, whose process group the server is in.
    """
    stubs = []
    groups = {_group_of(server): server for server in servers}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if not (fields := stat_fields(pid)):
            continue
        parent, group = int(fields[_PARENT]), int(fields[_GROUP])
        if parent in servers and read(pid, "comm").strip() == _STUB_NAME:
            model_file = read(pid, "cmdline").split("\0")[1:2]  # MODEL/VERSION/model.py
            model = model_file[0].split("/")[-3:-2] if model_file else []
            stubs.append((parent, parent, pid, "".join(model)))
        elif group in groups and (_is_node(pid) or _is_launcher(pid, group, groups[group])):
            stubs.append((groups[group], parent, pid, LLM_API))
    return stubs


def _is_node(pid: int) -> bool:
    return read(pid, "cmdline").rstrip("\0").endswith(_NODES)


def _is_launcher(pid: int, group: int, server: int) -> bool:
    """The wrapper has started the one, and adopted the other."""
    return pid == group != server and _parent_of(pid) == _parent_of(server)


def _group_of(pid: int) -> int | None:
    fields = stat_fields(pid)
    return int(fields[_GROUP]) if fields else None


def read(pid: int, name: str) -> str:
    """A file of /proc/PID. Empty if the process has gone, or if the kernel keeps it to itself."""
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _parent_of(pid: int) -> int | None:
    fields = stat_fields(pid)
    return int(fields[_PARENT]) if fields else None
