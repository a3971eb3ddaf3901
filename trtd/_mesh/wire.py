"""Messages as bytes: a MessagePack array of the protocol's version and the message.

Each release must talk to the one before. A field with a default needs no new version, since readers
skip what they do not know. Any other change takes two releases: the first reads the new version
and still writes the old, and the second writes the new.
"""

import msgspec

from trtd._core.messages import Message

VERSION = 1  # that this release writes
ALSO_READ: tuple[int, ...] = ()  # what the release before or the one after writes, if that differs
MAX_BYTES = 8 << 20

_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_message = msgspec.msgpack.Decoder(Message)


class OtherVersionError(Exception):
    """A message is of another version of the protocol."""

    def __init__(self, version: int) -> None:
        self.version = version


def encode(message: Message | None) -> bytes:
    """Encode a message. None sends the version alone, as the answer to another version."""
    return msgspec.msgpack.encode((VERSION, message))


def decode(data: bytes) -> Message:
    """Decode a message, or raise OtherVersionError or msgspec.DecodeError."""
    try:
        version, body = _envelope.decode(data)
        if version not in (VERSION, *ALSO_READ):
            raise OtherVersionError(version)
        return _message.decode(body)
    except (RecursionError, UnicodeDecodeError) as error:
        raise msgspec.DecodeError(str(error)) from error
