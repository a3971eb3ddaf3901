"""Random stories with replicas keep every rule, and the rules can catch a fault."""

import pytest

from tests.simulation.replicas import chaos, scale
from trtd._core.replicas import rollout
from trtd._core.replicas.copies import Copy

_SEEDS = 30


def test_every_rule_holds():
    for seed in range(_SEEDS):
        if failure := chaos.attempt(seed)[1]:
            pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "rule"),
    [
        (rollout._Rollout, "_has_taken_over", lambda *_: True, "A planned change"),
        (Copy, "collides", lambda *_: False, "No GPU is granted twice"),
    ],
)
def test_a_broken_rule_is_caught(monkeypatch, owner, name, broken, rule):
    monkeypatch.setattr(owner, name, broken)
    failures = (chaos.attempt(seed)[1] for seed in range(_SEEDS))
    assert any(failure and rule in failure.splitlines()[-1] for failure in failures)


def test_the_messages_and_bytes_of_a_host_do_not_grow_with_the_hosts():
    few, many = scale.measure(32), scale.measure(96)
    for spell, (messages, sent, _) in few.items():
        assert many[spell][0] < 1.25 * messages, spell
        assert many[spell][1] < 1.25 * sent, spell
