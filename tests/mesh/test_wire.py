import itertools

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.mesh.support import HEAD, message
from tests.planning.support import seeded
from trtd._mesh import wire

WHOLE = wire.encode(message(HEAD, "report", text="text"))


@pytest.mark.parametrize("kind", ["call", "report"])
def test_a_message_comes_back_equal(kind):
    sent = message(HEAD, kind, sequence=2**63, text="é")
    assert wire.decode(wire.encode(sent)) == sent


@pytest.mark.parametrize("body", [None, {"anything": [1]}])
def test_another_version_is_told_from_garbage(body):
    with pytest.raises(wire.OtherVersionError) as caught:
        wire.decode(msgspec.msgpack.encode((wire.VERSION + 1, body)))
    assert caught.value.version == wire.VERSION + 1


def test_a_release_that_raises_the_version_talks_to_the_one_before(monkeypatch):
    old, new = wire.VERSION, wire.VERSION + 1

    def release(writes, also_reads):
        monkeypatch.setattr(wire, "VERSION", writes)
        monkeypatch.setattr(wire, "ALSO_READ", also_reads)

    sent = wire.decode(WHOLE)
    steps = [(old, ()), (old, (new,)), (new, (old,)), (new, ())]
    for pair in itertools.pairwise(steps):
        for sender, receiver in (pair, reversed(pair)):
            release(*sender)
            data = wire.encode(sent)
            release(*receiver)
            assert wire.decode(data) == sent


def test_a_field_from_a_newer_release_is_passed_over():
    version, body = msgspec.msgpack.decode(WHOLE)
    assert wire.decode(msgspec.msgpack.encode((version, body | {"new": 1}))) == wire.decode(WHOLE)


def test_a_message_cut_short_anywhere_is_refused():
    for length in range(len(WHOLE)):
        with pytest.raises(msgspec.DecodeError):
            wire.decode(WHOLE[:length])


def damaged(place, byte):
    return WHOLE[:place] + bytes([byte]) + WHOLE[place + 1 :]


@seeded
@given(st.binary() | st.builds(damaged, st.integers(0, len(WHOLE) - 1), st.integers(0, 255)))
@example(WHOLE.replace(HEAD.encode(), b"\xff" * len(HEAD)))
@example(WHOLE[:2] + b"\x91" * 100_000)
def test_garbage_raises_only_what_receivers_catch(data):
    try:
        decoded = wire.decode(data)
    except (msgspec.DecodeError, wire.OtherVersionError):
        return
    assert wire.decode(wire.encode(decoded)) == decoded
