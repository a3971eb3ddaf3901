"""Saves what a hung process is doing, before it is killed. Every function here may block."""

import os
import shutil
import subprocess

from trtd._host import procfs

_TOOL_SECONDS = 5
_NATIVE_TOOLS = (
    ("eu-stack", "--pid={pid}"),
    ("gdb", "--batch", "--nx", "--pid={pid}", "--eval-command=thread apply all backtrace"),
)
_PYTHON_TOOLS = (("py-spy", "dump", "--nonblocking", "--pid={pid}"),)


def is_stopped(pid: int) -> bool:
    return procfs.stat_fields(pid)[:1] in (["T"], ["t"])


def describe(pid: int, what: str, *, is_python: bool) -> str:
    status = procfs.read(pid, "status").splitlines()
    lines = [f"== {what}, pid {pid}"]
    lines += [line for line in status if line.startswith(("State", "Threads", "VmRSS"))]
    lines += _threads(pid)
    tools = [_first_installed(_NATIVE_TOOLS), _first_installed(_PYTHON_TOOLS if is_python else ())]
    for tool in filter(None, tools):
        lines += [f"-- {tool[0]}", _run([word.format(pid=pid) for word in tool])]
    if not any(tools):
        lines.append("No stacks: none of eu-stack, gdb and py-spy is installed.")
    return "\n".join(lines) + "\n"


def _threads(pid: int) -> list[str]:
    try:
        threads = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []
    lines = []
    for thread in threads:
        name, waits_in = (procfs.read(pid, f"task/{thread}/{file}") for file in ("comm", "wchan"))
        state = "".join(procfs.stat_fields(thread)[:1])
        lines.append(f"thread {thread} {name.strip()}: state {state}, in {waits_in or '?'}")
    return lines


def _first_installed(tools: tuple[tuple[str, ...], ...]) -> tuple[str, ...] | None:
    return next((tool for tool in tools if shutil.which(tool[0])), None)


def _run(argv: list[str]) -> str:
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": os.environ.get("PATH", os.defpath)},  # so that it asks no symbol server
            timeout=_TOOL_SECONDS,
            errors="replace",
            check=False,
        ).stdout
    except subprocess.TimeoutExpired as error:
        printed = (error.stdout or b"").decode(errors="replace")
        return f"{printed}\nIt was cut off after {_TOOL_SECONDS} s."
    except OSError as error:
        return str(error)
