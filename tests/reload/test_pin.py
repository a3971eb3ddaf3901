"""Which pin counts, and which readings a member keeps for it."""

import pytest

from trtd._daemon.shelf import Shelf
from trtd._gang import pin as pins
from trtd._gang.pin import Edition, Pin

OLD = Edition(key="old", revision="old")


def edition(revision):
    return Edition(key=revision, revision=revision)


@pytest.mark.parametrize("third", ["a", "z"])
def test_a_switch_beats_the_end_of_the_trial_during_which_it_was_checked(third):
    trial = pins.switched(Pin(edition=OLD, after=1), edition("m"), OLD, 1)
    settled = pins.settled(trial, trial.edition, 2)
    switch = pins.switched(trial, edition(third), OLD, 2)
    assert pins.newer(settled, switch) == pins.newer(switch, settled) == switch


def test_many_reloads_that_fail_do_not_push_the_way_back_off_the_shelf():
    pin = pins.switched(Pin(edition=OLD, after=1), edition("new"), OLD, 1)
    shelf = Shelf("h1", lambda: pins.needed(pin))
    keys = ["old", pin.edition.key, *"abcdef"]
    for key in keys:
        shelf.put(key, f"reading of {key}")
    assert [key for key in keys if shelf.get(key)] == ["old", pin.edition.key, "e", "f"]
