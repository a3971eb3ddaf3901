"""Starts, reaps and kills the supervisor's children. It signals no other process."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Collection, Iterator, Mapping

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
CANNOT_START = 127  # the exit status of a child whose program could not be run
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl


def memory_file(name: str) -> int:
    """Return the descriptor of a file that has no path. conda's Pythons lack `os.memfd_create`."""
    if (descriptor := int(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, such as a daemon's keepers."""
    _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def start_daemon(command: list[str], env: Mapping[str, str], link: int, stderr: int | None) -> int:
    """Start a child that dies with this process. A stop waits until the child unblocks it."""
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if pid := os.fork():
            return pid
        try:
            _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            os.set_inheritable(link, True)
            if stderr is not None:
                os.dup2(stderr, 2)
            if os.getppid() == parent:
                os.execve(command[0], command, env)
        except OSError as error:
            os.write(2, os.fsencode(f"{command[0]}: {error.strerror}\n"))
        finally:
            os._exit(CANNOT_START)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def reap() -> Iterator[tuple[int, int]]:
    """Yield the pid and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            yield child[0], os.waitstatus_to_exitcode(child[1])


def children() -> dict[int, int]:
    """Return the session of each child, by its pid."""
    found: dict[int, int] = {}
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # there is none, which spares the start a walk through /proc
        return found
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            _, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
            if int(parent) == os.getpid():
                found[int(name)] = int(session)
    return found


def kill(pids: Collection[int], number: int = signal.SIGKILL) -> None:
    """Signal these children, and the groups that they lead."""
    for pid in pids:
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.killpg(pid, number)
        with contextlib.suppress(PermissionError):
            os.kill(pid, number)
