"""A connection to a keeper: lines of JSON, each of which may bring descriptors along.

A keeper of one release serves daemons of later ones. A message or a field may be added, since both
ends pass over what they do not know. Any other change needs a new version, and no version may
change the orders "look" and "end", or the field `version` in the answer to "look".
"""

import collections
import json
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

VERSION = 1
OLDEST_READ = 1  # of the keepers to which this release can attach

Message = dict[str, Any]
_CHUNK = 256 << 10
_MOST_DESCRIPTORS = 16  # of one message


class Channel:
    """One end of such a connection. No call blocks, so a frozen peer holds nobody up."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._unread = bytearray()
        self._descriptors: list[int] = []  # of a message that has not come whole yet
        self._unsent: collections.deque[tuple[bytes, list[int]]] = collections.deque()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_closed(self) -> bool:
        return self.socket.fileno() < 0

    def send(self, message: Mapping[str, object], descriptors: Sequence[int] = ()) -> None:
        """Send what the socket takes now, and keep the rest for `flush`."""
        if not self.is_closed:
            line = json.dumps({**message, "descriptors": len(descriptors)}).encode() + b"\n"
            self._unsent.append((line, list(map(os.dup, descriptors))))
            self.flush()

    def flush(self) -> None:
        """Send more of what is kept. What a peer that has gone cannot take is dropped."""
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                sent = socket.send_fds(self.socket, [data], descriptors)
            except BlockingIOError:
                return
            except OSError:
                sent = len(data)
            self._unsent.popleft()
            _close(descriptors)
            if sent < len(data):
                self._unsent.appendleft((data[sent:], []))

    def receive(self) -> list[Message] | None:
        """Return the messages that have come, or None at the end. Raises ValueError.

        Each has its own under "descriptors", and the caller must close those.
        """
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, _CHUNK, _MOST_DESCRIPTORS)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors += descriptors
        *lines, self._unread = (self._unread + data).split(b"\n")
        return list(map(self._decode, lines)) if data else None

    def close(self) -> None:
        self.socket.close()
        _close(self._descriptors)
        while self._unsent:
            _close(self._unsent.pop()[1])

    def _decode(self, line: bytearray) -> Message:
        if not isinstance(message := json.loads(line), dict):
            raise ValueError("A message is not an object.")
        count = message.get("descriptors", 0)
        own, self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return {**message, "descriptors": own}


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
