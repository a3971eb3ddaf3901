"""Stop words are found wherever the responses split the text."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from trtd._gateway.answer import AnswerText

WORDS = st.text("ab ", min_size=1, max_size=3)


@given(st.lists(WORDS, max_size=6), st.lists(WORDS, max_size=2), st.booleans())
def test_the_client_gets_all_the_text_before_the_first_stop_word(pieces, stops, accumulates):
    answer, sent, seen = AnswerText(stops, accumulates=accumulates), "", ""
    for piece, seen in zip(pieces, itertools.accumulate(pieces), strict=True):
        sent += answer.add(seen if accumulates else piece)
        if answer.has_stopped:
            break
    places = [seen.index(word) for word in stops if word in seen]
    assert answer.has_stopped == bool(places)
    assert sent + answer.rest() == answer.text == seen[: min(places, default=None)]


def test_only_what_may_become_a_stop_word_is_held_back():
    answer = AnswerText(["END"], accumulates=False)
    assert [answer.add(each) for each in ("An E", "N", "T", "E")] == ["An ", "", "ENT", ""]
    assert answer.rest() == "E"


def test_half_a_character_waits_for_the_other_half():
    answer = AnswerText([], accumulates=True)
    assert [answer.add(each) for each in ("caf", "caf\ufffd", "café")] == ["caf", "", "é"]
