"""The system calls on pidfds. Python lacks pidfd_getfd, and conda's builds lack them all."""

import ctypes
import fcntl
import os
import select
import struct
from typing import TYPE_CHECKING

from trtd._host import procfs

if TYPE_CHECKING:
    from trtd._findings import Finding

_SEND_SIGNAL, _OPEN, _GETFD = 424, 434, 438  # on every architecture
_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("Q52xi")  # of struct pidfd_info, the mask and the exit status
_syscall = ctypes.CDLL(None, use_errno=True).syscall


def of(pid: int) -> int:
    return _call(_OPEN, pid, 0)


def of_child(parent: int, pid: int) -> int | None:
    """Return a pidfd, or None if the process has gone or is no child of `parent`."""
    try:
        pidfd = of(pid)
    except ProcessLookupError:
        return None
    if procfs.parent_of(pid) == parent:
        return pidfd
    os.close(pidfd)
    return None


def has_exited(pidfd: int) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))


def exit_code(pidfd: int, pid: int) -> int | None:
    """Return the exit code, negative for a signal. Older kernels lose it once it is reaped."""
    fields = procfs.stat_fields(pid)
    if (status := exit_status(pidfd)) is None and fields[:1] == ["Z"]:
        status = int(fields[procfs.EXIT_STATUS])
    return None if status is None else os.waitstatus_to_exitcode(status)


def send_signal(pidfd: int, number: int) -> None:
    _call(_SEND_SIGNAL, pidfd, number, 0, 0)


def copy_descriptor(pidfd: int, descriptor: int) -> int:
    return _call(_GETFD, pidfd, descriptor, 0)


def exit_status(pidfd: int) -> int | None:
    """Return the wait status of a process that has been reaped. Linux keeps it from 6.15 on."""
    try:
        mask, status = _INFO.unpack(fcntl.ioctl(pidfd, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if mask & _INFO_EXIT else None


def _call(*arguments: int) -> int:
    result: int = _syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def obstacles() -> "tuple[Finding, ...]":
    """Return an error if this kernel, or this container, does not allow pidfds."""
    from trtd._causes import Cause  # the keeper imports this module, and has no other package
    from trtd._findings import Finding

    try:
        descriptor = of(os.getpid())
        try:
            send_signal(descriptor, 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        finding = Finding(
            cause=Cause.PIDFD_UNAVAILABLE,
            message=f"trtd watches its ranks through pidfds, and cannot use one: {error.strerror}.",
            remedy="It needs Linux 5.6, and systemd 249 for its unit, so RHEL 9 and not 8. In a "
            "container, allow the system calls pidfd_open, pidfd_send_signal and pidfd_getfd.",
        )
        return (finding,)
    return ()
