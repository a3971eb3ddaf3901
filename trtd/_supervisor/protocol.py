"""The messages between a supervisor and its daemon: a JSON object in each packet, with a `kind`.

A supervisor runs daemons of later releases. So both ends ignore kinds and fields that they do not
know, and a daemon must go on speaking the version that `welcome` names.

From the daemon:
    hello    It has imported itself, and waits for `welcome`. Has `protocol`, `version`, `as_json`.
    hold     Keep this descriptor under `name`, for later daemons. With none, drop that name.
    own      Remove the `run_folder` and the `files` at the end. Has the log's `context` too.
    ping     Its `status`, whether it is `stopping`, its `host_timeout`, and once it is back and
             well, its `verdicts` and whether the deployment is `serving` and `reloading`.
    upgrade  Start the installed code. Has a `ticket`.
    ending   It is about to exit, for that `reason`. If that is `final`, no daemon is to follow.

From the supervisor:
    welcome  What this daemon inherits, with a descriptor for each of the `names`.
    request  A connection to the health port, whose first `line` has been read.
    upgrade  The `state` of the upgrade with that `ticket`, and the `reason` for a failure.
    leave    The installed code has started, and waits for this daemon to exit.
"""

import array
import json
import socket

TYPE_CHECKING = False  # to import `typing` would cost 5 ms and 0.6 MB
if TYPE_CHECKING:
    from typing import Any

Message = dict[str, "Any"]
VERSION = 1
VARIABLE = "TRTD_SUPERVISOR_FD"  # set for a daemon: the number of its end of the link
# The descriptors that both ends know by name.
HEALTH, LIFELINE, LOCK, STDERR = "health", "lifeline", "lock", "stderr"
_MAX_BYTES = 64 << 10
_MAX_DESCRIPTORS = 253  # the kernel's limit


def send(link: socket.socket, message: Message, *descriptors: int) -> None:
    """Send one message. Raises OSError, also if a link that does not block is full."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
    link.sendmsg([json.dumps(message).encode()], rights if descriptors else [], socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> tuple[Message, list[int]]:
    """Return the next message and its descriptors. Raises EOFError, or BlockingIOError."""
    descriptors = array.array("i")
    room = socket.CMSG_SPACE(_MAX_DESCRIPTORS * descriptors.itemsize)
    try:
        data, rights, _, _ = link.recvmsg(_MAX_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:  # the other end left some unread; what it sent is still there
        return receive(link)
    if not data:
        raise EOFError
    for _, _, packed in rights:
        descriptors.frombytes(packed)
    return json.loads(data), list(descriptors)
