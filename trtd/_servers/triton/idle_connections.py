"""Finds a server's clients, and closes their idle connections, for which a stop would wait.

Triton cannot be asked which are idle, so the kernel is. Every function here may block.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Any

import psutil

from trtd._host import pidfd
from trtd._host.process import Process

Address = tuple[str, int]
_IP = (socket.AF_INET, socket.AF_INET6)
# Of struct tcp_info: unacked, last_data_sent, last_data_recv, bytes_acked, bytes_received and
# notsent_bytes.
_TCP_INFO = struct.Struct("24x I 16x I 4x I 64x Q Q 8x I")
_HTTP2_WINDOW = 65_535  # the bytes that a server may send before its client asks for more
_QUIET_MS = 500
_SLOWEST_TOKEN_MS = 5000
_SLOWEST_READER_MS = 5000


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The traffic on one connection, as the server's kernel has seen it."""

    ms_since_sent: int
    ms_since_received: int
    bytes_sent: int = 0
    was_asked: bool = True
    undelivered: bool = False


def is_idle(traffic: Traffic, *, is_http: bool, model_is_idle: bool, watched_ms: float = 0) -> bool:
    """Whether a connection to a model that is not busy may be closed.

    The model has answered a probe within the last `watched_ms`.
    """
    sent, received = traffic.ms_since_sent, traffic.ms_since_received
    # A model that shows no requests may have some. But a stream that only pauses would have got
    # its next token along with the probe's.
    quiet = _QUIET_MS if model_is_idle else max(_SLOWEST_TOKEN_MS, watched_ms)
    if traffic.undelivered or min(sent, received) < quiet:
        return False
    if not is_http:
        # HTTP/2 has pings, so who spoke last says nothing. The rest of a large answer may wait in
        # Triton, unseen by the kernel, until a slow client opens its window again.
        may_be_waiting = traffic.bytes_sent >= _HTTP2_WINDOW and sent < _SLOWEST_READER_MS
        return model_is_idle and not may_be_waiting
    # In a tie, an answer followed its request at once, or a request the last answer.
    return not traffic.was_asked or sent < received or (sent == received and model_is_idle)


def clients(server: Process, ports: Collection[int]) -> set[Address]:
    """Return the far ends of the server's connections on these ports, except this daemon's own."""
    before = _own_addresses()
    connected = (each for each in _tcp_sockets(server.pid) if each.raddr)
    peers = {_plain(each.raddr) for each in connected if each.laddr[1] in ports}
    return peers - before - _own_addresses()  # a probe may come or go meanwhile


def may_close(server: Process) -> bool:
    """Whether this daemon may copy the server's sockets. Containers often forbid pidfd_getfd."""
    with contextlib.closing(_copies_of_sockets(server)) as copies:
        for copy in copies:
            copy.close()
            return True
    return False


def close_idle(
    server: Process, http_port: int, grpc_port: int, *, model_is_idle: bool, watched_ms: float
) -> bool:
    """Shut down the clients' idle connections. Return whether any other connection is left."""
    peers, kept = clients(server, (http_port, grpc_port)), False
    for connection in _copies_of_sockets(server):
        with connection, contextlib.suppress(OSError):
            port = connection.getsockname()[1] if connection.family in _IP else None
            if port not in (http_port, grpc_port) or _plain(connection.getpeername()) not in peers:
                continue
            traffic, is_http = _traffic(connection), port == http_port
            if is_idle(
                traffic, is_http=is_http, model_is_idle=model_is_idle, watched_ms=watched_ms
            ):
                connection.shutdown(socket.SHUT_RDWR)
            else:
                kept = True
    return kept


def _own_addresses() -> set[Address]:
    return {_plain(each.laddr) for each in _tcp_sockets(os.getpid())}


def _tcp_sockets(pid: int) -> list[Any]:
    try:
        return psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return []


def _plain(address: tuple[Any, ...]) -> Address:
    """Return an address without its IPv6 prefix, since gRPC speaks IPv4 through IPv6 sockets."""
    return address[0].removeprefix("::ffff:"), address[1]


def _traffic(connection: socket.socket) -> Traffic:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    unacked, ms_since_sent, ms_since_received, sent, received, unsent = _TCP_INFO.unpack(info)
    return Traffic(
        ms_since_sent=ms_since_sent,
        ms_since_received=ms_since_received,
        bytes_sent=sent,
        was_asked=received > 0,
        undelivered=unacked + unsent > 0,
    )


def _copies_of_sockets(server: Process) -> Generator[socket.socket, None, None]:
    """Duplicate the server's sockets with pidfd_getfd.

    That needs ptrace permission, which the server grants to the supervisor's descendants.
    """
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(f"/proc/{server.pid}/fd")):
            with contextlib.suppress(OSError):
                # Closing a copy of an ordinary file could flush it, and so block.
                if not os.readlink(entry).startswith("socket:"):
                    continue
                yield _as_socket(pidfd.copy_descriptor(server.descriptor, int(entry.name)))


def _as_socket(descriptor: int) -> socket.socket:
    try:
        return socket.socket(fileno=descriptor)
    except OSError:
        os.close(descriptor)
        raise
