"""The lease's rules, on a clock that the test turns."""

import math

import pytest

from trtd._runtime import keeper_lease
from trtd._runtime.keeper_lease import RENEWAL_INTERVAL, Lease

FULL = keeper_lease.length(10)


def away(lease, seconds):
    for _ in range(round(seconds / RENEWAL_INTERVAL)):
        lease = keeper_lease.after(lease, RENEWAL_INTERVAL)
    return lease


def served(lease, seconds):
    """After a daemon has attached, and has run for so long."""
    lease = keeper_lease.attached(lease)
    for _ in range(round(seconds / RENEWAL_INTERVAL)):
        lease = keeper_lease.renewed(away(lease, RENEWAL_INTERVAL), FULL)
    return lease


def test_it_is_shorter_than_the_host_timeout_but_lets_a_daemon_start():
    assert [keeper_lease.length(each) for each in (1, 10, 600)] == [5, 9, 540]
    assert keeper_lease.length(10, has_supervisor=False) == math.inf


def test_a_daemon_that_has_worked_fills_it_again():
    assert served(away(Lease(FULL), 8), 3).left == FULL


@pytest.mark.parametrize("life", [0, 0.5, 2.5])
def test_daemons_that_keep_crashing_use_it_up(life):
    lease, left = Lease(FULL), []
    for _ in range(9):
        lease = served(away(lease, 1), life)
        left.append(lease.left)
    assert left == [8, 7, 6, 5, 4, 3, 2, 1, 0]


def test_a_frozen_daemon_does_not_keep_it():
    assert away(served(Lease(FULL), 60), FULL).left == 0


def test_a_shorter_lease_holds_from_its_first_renewal():
    assert keeper_lease.renewed(served(Lease(FULL), 60), 5).left == 5


def test_a_pause_of_the_keeper_itself_hardly_counts():
    assert keeper_lease.after(Lease(FULL), 3600).left == FULL - 1


def test_an_extension_outlasts_renewals_and_then_wears_off():
    lease = keeper_lease.extended(served(Lease(FULL), 5), 40)
    assert served(lease, 5).left == 35
    assert served(lease, 60).left == FULL
    assert keeper_lease.extended(lease, 1) == lease
