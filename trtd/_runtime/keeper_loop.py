"""The keeper's event loop. asyncio would double the keeper's memory."""

import contextlib
import os
import select
import socket
import struct
from collections.abc import Callable
from functools import partial

from trtd._runtime.keeper_channel import Channel, Message

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_MALFORMED = (ValueError, LookupError, TypeError)

OnMessage = Callable[[Channel, Message], None]
OnEnd = Callable[[Channel], None]


class Loop:
    """Calls a function for each descriptor that can be read, and for each message."""

    def __init__(self) -> None:
        self.readers: dict[int, Callable[[], None]] = {}
        self._channels: set[Channel] = set()

    def listen(self, listener: socket.socket, on_message: OnMessage, on_end: OnEnd) -> None:
        """Serve this user's connections. One that sends nonsense is closed."""

        def accept() -> None:
            with contextlib.suppress(OSError):
                channel = Channel(listener.accept()[0])
                if peer_of(channel)[1] != os.geteuid():
                    channel.close()
                    return
                self._channels.add(channel)
                read = partial(self._read, channel, on_message, on_end)
                self.readers[channel.socket.fileno()] = read

        listener.setblocking(False)
        self.readers[listener.fileno()] = accept

    def close(self, channel: Channel) -> None:
        self.readers.pop(channel.socket.fileno(), None)
        self._channels.discard(channel)
        channel.close()

    def turn(self, seconds: float) -> None:
        """Wait at most so long for events, and handle them."""
        poll, readers = select.poll(), dict(self.readers)
        writers = {each.socket.fileno(): each for each in self._channels if each.has_unsent}
        for descriptor in readers:
            poll.register(descriptor, select.POLLIN | select.POLLOUT * (descriptor in writers))
        for descriptor, events in poll.poll(1000 * seconds):
            if events & select.POLLOUT:
                writers[descriptor].flush()
            if events & ~select.POLLOUT and self.readers.get(descriptor) is readers[descriptor]:
                readers[descriptor]()

    def _read(self, channel: Channel, on_message: OnMessage, on_end: OnEnd) -> None:
        with contextlib.suppress(OSError, *_MALFORMED):
            if (messages := channel.receive()) is not None:
                for message in messages:
                    on_message(channel, message)
                return
        on_end(channel)
        self.close(channel)


def peer_of(channel: Channel) -> tuple[int, int]:
    """Return the pid and the user of the other end."""
    data = channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(data)
    return pid, user
