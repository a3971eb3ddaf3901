"""The simulation can fail: each test breaks one rule in the state machines, and sees it caught."""

from dataclasses import replace

import msgspec
import pytest

from tests.simulation import chaos
from trtd._core import inbox, incidents
from trtd._core.checkpoint import resuming
from trtd._core.head import gangs, scheduling, supervision
from trtd._core.head import state as head_state
from trtd._core.member import head_messages, local_events
from trtd._core.member import state as member_state
from trtd._core.reload import commit

_SEEDS = 300


def assert_caught(rule, first=0):
    """`first` only saves time, where the early seeds are known not to catch it."""
    for seed in range(first, first + _SEEDS):
        _, failure = chaos.attempt(seed)
        if failure and rule in failure.splitlines()[-1]:
            assert f"--first-seed {seed} " in failure
            assert "! starts" in failure or "> Prepare" in failure  # the trace
            return
    pytest.fail(f"None of {_SEEDS} seeds broke the rule: {rule}")


def test_a_member_that_does_not_wait_for_its_ranks_to_end(monkeypatch):
    release = member_state.release

    def at_once(before):
        after, todo = release(before)
        return replace(after, grant=None, persistent=replace(after.persistent, running=None)), todo

    monkeypatch.setattr(member_state, "release", at_once)
    assert_caught("No GPU is granted twice")


def test_a_head_that_runs_the_commands_of_an_old_generation(monkeypatch):
    with_command, first = head_state.with_command, {}

    def remembered(head, generation, host, command):
        return with_command(head, generation, host, first.setdefault(host, command))

    monkeypatch.setattr(head_state, "with_command", remembered)
    assert_caught("A host runs one generation")


def test_a_head_that_launches_on_its_own_grant_alone(monkeypatch):
    def own_granted(head, gang):
        own = head_state.grant_status(head, gang.generation.head)
        return own is not None and own.stage == "granted"

    monkeypatch.setattr(scheduling, "all_granted", own_granted)
    assert_caught("A launch needs every grant")


def test_members_that_hide_their_revision(monkeypatch):
    def offer(self):
        return self.inventory and msgspec.structs.replace(self.inventory, revision="first")

    monkeypatch.setattr(member_state.Member, "offer", property(offer))
    assert_caught("A launch is of one revision")


def test_a_daemon_that_heeds_overtaken_messages(monkeypatch):
    monkeypatch.setattr(inbox, "admit", lambda box, message, now: box)
    assert_caught("Old news has no effect")


def test_a_member_that_heeds_the_events_of_an_old_generation(monkeypatch):
    on_grant_event = local_events.on_grant_event

    def unchecked(state, config, event, now):
        event = replace(event, generation=state.grant.generation) if state.grant else event
        return on_grant_event(state, config, event, now)

    monkeypatch.setattr(local_events, "on_grant_event", unchecked)
    assert_caught("Old news has no effect", first=195)


def test_a_daemon_that_forgets_the_highest_generation(monkeypatch):
    start = member_state.start
    monkeypatch.setattr(
        member_state, "start", lambda persistent, *rest: start(type(persistent)(), *rest)
    )
    assert_caught("Generation numbers grow")


def test_a_head_that_never_yields(monkeypatch):
    monkeypatch.setattr(head_state, "outranked", lambda head, config, rival, now: head)
    assert_caught("One gang comes to serve")


def test_a_head_that_is_ready_without_tokens(monkeypatch):
    monkeypatch.setattr(supervision, "health", lambda head: "steady")
    assert_caught("Ready means a token")


def test_a_member_that_gives_up_as_soon_as_its_head_is_silent(monkeypatch):
    monkeypatch.setattr(
        head_messages, "_with_silent_head", lambda state, *_: member_state.release(state)
    )
    assert_caught("What is harmless restarts nothing", first=25)


def test_a_head_that_takes_a_stop_for_a_fault(monkeypatch):
    monkeypatch.setattr(gangs, "leaving", lambda gang, membership: [])
    assert_caught("What operators ask for is no incident", first=35)


def test_a_commit_that_is_sent_only_once(monkeypatch):
    monkeypatch.setattr(commit, "on_tick", lambda commits, *_: (commits, []))
    assert_caught("A commit reaches every host", first=75)


def test_a_head_that_blames_the_first_fault_that_it_hears_of(monkeypatch):
    monkeypatch.setattr(incidents, "weightiest", lambda faults: next(filter(None, faults), None))
    assert_caught("A failure is recorded")


def test_a_successor_that_forgets_its_grant(monkeypatch):
    monkeypatch.setattr(resuming, "_grant", lambda *_: None)
    assert_caught("No GPU is granted twice")


def test_a_successor_whose_messages_count_from_the_start(monkeypatch):
    monkeypatch.setattr(resuming, "_MESSAGES_PER_DAEMON", 0)
    assert_caught("A daemon's restart ends no generation", first=125)
