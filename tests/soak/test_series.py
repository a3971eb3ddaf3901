import collections
import functools
import itertools

import pytest

from tests.soak import judge, series
from tests.soak.kinds import KINDS
from tests.soak.series import Ends, Moment, Sort
from trtd._cli import trtctl


@functools.cache
def full(seed):
    return series.draw(KINDS, seed, series.FULL)


def counts(episodes):
    return collections.Counter(kind for episode in episodes for kind in episode.kinds)


def test_the_seed_alone_decides():
    assert series.draw(KINDS, 1, 50) == series.draw(KINDS, 1, 50) != series.draw(KINDS, 2, 50)


def test_there_are_just_as_many_events_as_were_asked_for():
    sizes = [*range(8), 50, 100]
    assert [counts(series.draw(KINDS, size, size)).total() for size in sizes] == sizes


def test_every_command_of_trtctl_is_among_the_events():
    assert {name for kind in KINDS for name in kind.commands} == set(trtctl.main.commands)


def test_a_hundred_events_have_every_kind():
    assert set(counts(series.draw(KINDS, 0, 100))) == set(KINDS)


@pytest.mark.parametrize("seed", range(2))
def test_a_full_series_has_each_costly_kind_ten_times_and_every_overlap(seed):
    drawn = counts(full(seed))
    assert (drawn.total(), set(drawn)) == (1000, set(KINDS))
    assert min(times for kind, times in drawn.items() if not kind.is_cheap) >= 10
    steps = [step for each in full(seed) for step in (*each.steps, *each.cheap_steps)]
    assert {step.moment for step in steps} == set(Moment)
    assert {step.role for step in steps} == set(series.ANY)
    sorts = {tuple(step.kind.sort for step in each.steps[:2]) for each in full(seed)}
    assert {(Sort.FAULT, Sort.CHANGE), (Sort.CHANGE, Sort.FAULT), (Sort.FAULT,) * 2} <= sorts


@pytest.mark.parametrize("seed", range(2))
def test_each_planned_change_also_comes_with_no_fault_that_could_excuse_a_failed_request(seed):
    alone = counts(each for each in full(seed) if not each.has_fault)
    assert min(alone[kind] for kind in KINDS if kind.sort is Sort.CHANGE) >= 5


@pytest.mark.parametrize("seed", range(2))
def test_supervisors_daemons_and_keepers_live_long_enough_to_show_growth(seed):
    def last_without(ends):
        backwards = reversed(full(seed))
        return list(itertools.takewhile(lambda e: all(k.ends < ends for k in e.kinds), backwards))

    late = [each for each in full(seed) if each.is_late]
    assert 5 * judge.SHORTEST_SERIES <= len(late) <= len(last_without(Ends.DAEMON))
    assert sum(kind.ends for kind in counts(last_without(Ends.SUPERVISOR)).elements()) >= 50
    calm = [list(run) for costly, run in itertools.groupby(full(seed), lambda e: bool(e.steps))]
    calm = [run for run in calm if not run[0].steps and len(run) >= judge.SHORTEST_SERIES]
    assert any(kind.ends for run in calm for kind in counts(run))


def test_what_undoes_a_change_comes_right_after_it():
    for earlier, episode in itertools.pairwise(full(0)):
        for kind in (kind for kind in episode.kinds if kind.after):
            assert [step.kind.name for step in earlier.steps] == [kind.after]
