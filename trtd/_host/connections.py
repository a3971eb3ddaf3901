"""The TCP connections to a port of this host, from the kernel's socket diagnostics.

They need no privilege, and no access to the process that holds the sockets. See sock_diag(7).
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trtd._spec.addresses import ALL_ADDRESSES

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ERROR, _DONE = 2, 3
_CLOSED_TCP_GROUP = 1  # SKNLGRP_INET_TCP_DESTROY, as a mask
_ESTABLISHED, _INET_DIAG_INFO = 1, 2
_HEADER = struct.Struct("=I H H 8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("=B B B x I 2s 46x")  # inet_diag_req_v2: family ... states, local port
# Of struct inet_diag_msg: local port and address, cookie, wqueue.
_SOCKET = struct.Struct("=4x 2s 2x 4s 32x Q 8x I 8x")
_ATTRIBUTE = struct.Struct("=H H")  # rtattr: length, type
# Of struct tcp_info: last_data_sent, last_data_recv, bytes_acked, bytes_received.
_TCP_INFO = struct.Struct("=44x I 4x I 64x Q Q")
_BYTES_SENT = struct.Struct("=200x Q Q")  # and bytes_retrans. Both are there from Linux 4.19
_BUFFER_BYTES = 1 << 16
_QUEUE_BYTES = 1 << 22
_MOST_READS = 4096
_TIMEOUT = 2.0


@dataclass(frozen=True, kw_only=True)
class Connection:
    """The traffic on one connection, seen from the server's end."""

    written: int  # bytes, whether or not the client has taken them
    received: int
    ms_since_sent: int
    ms_since_received: int


def to_port(address: str, port: int) -> dict[int, Connection] | None:
    """Return the open connections by the kernel's id, or None if it does not tell. It blocks."""
    try:
        return dict(_connections(_dump(port), address, port))
    except (OSError, struct.error):
        return None


class ClosedConnections:
    """Hears how each connection to a port ends. Until `close`, the kernel reports every socket."""

    def __init__(self, address: str, port: int) -> None:
        """Raises OSError."""
        self._address, self._port = address, port
        self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        try:
            self._kernel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _QUEUE_BYTES)
            self._kernel.setblocking(False)
            self._kernel.bind((0, _CLOSED_TCP_GROUP))
        except OSError:
            self.close()
            raise

    def take(self) -> dict[int, Connection]:
        """Return those that have closed since the last call. In a flood, the kernel drops some."""
        found: dict[int, Connection] = {}
        for _ in range(_MOST_READS):
            try:
                records = _records(self._kernel.recv(_BUFFER_BYTES), _HEADER)
            except OSError as error:
                if error.errno == errno.ENOBUFS:
                    continue
                break
            with contextlib.suppress(struct.error):
                found.update(_connections((body for _, body in records), self._address, self._port))
        return found

    def close(self) -> None:
        self._kernel.close()


def _connections(
    messages: Iterable[bytes], address: str, port: int
) -> Iterator[tuple[int, Connection]]:
    wanted = None if address == ALL_ADDRESSES else socket.inet_aton(address)
    for message in messages:
        local_port, local_address, cookie, queued = _SOCKET.unpack_from(message)
        if int.from_bytes(local_port, "big") != port or wanted not in (None, local_address):
            continue
        info = _info(message)
        since_sent, since_received, acked, received = _TCP_INFO.unpack_from(info)
        # A client that resets its connection, as HAProxy does, may never acknowledge its answer.
        sent, resent = _BYTES_SENT.unpack_from(info.ljust(_BYTES_SENT.size, b"\0"))
        connection = Connection(
            written=max(acked + queued, sent - resent),
            received=received,
            ms_since_sent=since_sent,
            ms_since_received=since_received,
        )
        yield cookie, connection


def _dump(port: int) -> Iterator[bytes]:
    request = _REQUEST.pack(
        socket.AF_INET,
        socket.IPPROTO_TCP,
        1 << _INET_DIAG_INFO - 1,
        1 << _ESTABLISHED,
        port.to_bytes(2, "big"),
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_TIMEOUT)
        kernel.send(header + request)
        while True:
            for kind, body in _records(kernel.recv(_BUFFER_BYTES), _HEADER):
                if kind not in (_DONE, _ERROR):
                    yield body
                elif code := -struct.unpack_from("=i", body)[0]:
                    raise OSError(code, os.strerror(code))
                else:
                    return


def _info(message: bytes) -> bytes:
    return dict(_records(message[_SOCKET.size :], _ATTRIBUTE)).get(_INET_DIAG_INFO, b"")


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the body of each message or attribute. They start at multiples of 4."""
    start = 0
    while start < len(data):
        length, kind, *_ = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += (max(length, header.size) + 3) & ~3
