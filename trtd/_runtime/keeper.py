"""The keeper: the parent of all that one generation runs on one host.

It outlives the daemon that starts it, and serves one daemon after another on its socket. It kills
its descendants and removes the generation's files on order, when the supervisor ends, or when its
lease runs out. It inherits the GPUs' locks, so they are held until then.

It runs as a program of its own, and what it imports needs only the standard library.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import sys
import time

if __name__ == "__main__":  # it is started with no packages on its path
    sys.path.append(os.path.abspath(f"{__file__}/../../.."))

from trtd._host import procfs
from trtd._runtime.keeper_service import KeeperService

# Each ends the name of one of the generation's files.
SOCKET = "keeper"
STRAY_LIST = "stray"  # lists other files, each by its inode and name
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.002
_SLOWEST_POLL_SECONDS = 0.2


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, so that none gets away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_children(session: int | None = None, *, spared_session: int | None = None) -> None:
    """Kill this process's children, and then those that they leave behind, until none is left.

    Only children and the groups that they lead are signalled, since a child's pid cannot be reused
    until it is reaped. A group dies at once, so none of it logs errors about the others' deaths.
    """

    def is_spared(pid: int) -> bool:
        try:
            return spared_session is not None and os.getsid(pid) == spared_session
        except ProcessLookupError:  # whoever started it has reaped it
            return True

    pause, own = _POLL_SECONDS, os.getpid()
    while children := [p for p in procfs.find(parent=own, session=session) if not is_spared(p)]:
        for pid in children:
            with contextlib.suppress(PermissionError, ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(pause)
        reaped = [os.waitpid(pid, os.WNOHANG)[0] for pid in children]
        pause = _POLL_SECONDS if any(reaped) else min(pause * 1.5, _SLOWEST_POLL_SECONDS)


def remove_files(prefix: str) -> None:
    """Remove this user's files and folders whose path starts with `prefix`, and those listed."""
    folder, start = os.path.split(prefix)
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            if entry.name.startswith(start) and os.lstat(entry).st_uid == os.geteuid():
                if entry.name.endswith(f"_{STRAY_LIST}"):
                    _remove_listed(entry.path)
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)


def _remove_listed(path: str) -> None:
    with open(path, "rb") as file:
        entries = [entry.partition(b" ") for entry in file.read().split(b"\0")[:-1]]
    for inode, _, name in entries:
        with contextlib.suppress(OSError, ValueError):
            listed = os.path.join(os.path.dirname(path), os.path.basename(os.fsdecode(name)))
            if os.lstat(listed).st_ino == int(inode):
                os.unlink(listed)


def main(prefix: str, lease: str, listener: str, lifeline: str, *locks: str) -> None:
    for descriptor in (listener, lifeline, *locks):
        os.set_inheritable(int(descriptor), False)
    adopt_orphans()
    service = KeeperService(socket.socket(fileno=int(listener)), int(lifeline), float(lease))
    try:
        service.run()
    finally:
        signal.set_wakeup_fd(-1)
        with contextlib.suppress(OSError):
            os.unlink(prefix + SOCKET)  # no daemon should wait for its answer now
        end_children()
        remove_files(prefix)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # the next generation would wait for Python's own tidying
