"""The decisions of a job's tasks, with no folder, process or clock."""

import pytest

from trtd._causes import Cause
from trtd._core.view import MemberView, RankView, View
from trtd._findings import Finding
from trtd._slurm import policy
from trtd._slurm.policy import IdleTimer, JobHeartbeat, TaskProgress, Vote

SERVING = View(state="serving", summary="", head="a")


@pytest.mark.parametrize(
    ("voted", "waited", "state"),
    [
        ("abc", 0, Vote.CLOSED),
        ("ab", 9.9, Vote.OPEN),
        ("ab", 10, Vote.CLOSED),
        ("abd", 0, Vote.OPEN),  # a node that was dropped from an earlier vote replaces no voter
        ("a", 9.9, Vote.OPEN),
        ("a", 10, Vote.ALONE),
    ],
)
def test_a_vote_closes_when_all_have_voted_or_at_the_timeout(voted, waited, state):
    assert policy.vote_state(["a", "b", "c"], dict.fromkeys(voted, False), waited, 10) is state


def test_a_job_of_one_node_is_not_taken_for_a_folder_that_is_not_shared():
    assert policy.vote_state(["a"], {"a": True}, 10, 10) is Vote.CLOSED


@pytest.mark.parametrize(
    ("state", "cause", "has_served", "ends_job"),
    [
        (None, None, False, False),
        ("failed", "internal-error", True, False),
        ("failed", "restart-budget-spent", True, True),
        ("refused", "spec-invalid", False, True),
        ("refused", "spec-invalid", True, False),
    ],
)
def test_what_follows_a_members_end(state, cause, has_served, ends_job):
    findings = (Finding(cause=cause, message="", remedy=""),) if cause else ()
    assert policy.ends_job(state, findings, has_served=has_served) is ends_job


@pytest.mark.parametrize(
    ("state", "role", "is_idle"),
    [
        ("waiting", "absent", True),
        ("waiting", "drained", False),
        ("stalled", "absent", True),
        ("stalled", "worker", False),
        ("loading", "worker", False),
        ("backoff", "absent", False),
    ],
)
def test_which_waits_count_against_the_job(state, role, is_idle):
    members, ranks = (MemberView(host="b", role=role),), (RankView(rank=1, host="b", pid=None),)
    assert policy.is_idle(View(state=state, summary="", members=members, ranks=ranks)) is is_idle


@pytest.mark.parametrize(
    ("cause", "is_idle"), [(Cause.MODEL_DOWNLOADING, False), (Cause.HUB_UNREACHABLE, True)]
)
def test_a_download_keeps_the_job_only_while_it_goes_on(cause, is_idle):
    findings = (Finding(cause=cause, message="", remedy=""),)
    assert policy.is_idle(View(state="waiting", summary="", findings=findings)) is is_idle


def test_a_member_is_frozen_after_three_host_timeouts():
    assert [policy.is_frozen(silence, 10) for silence in (29, 30)] == [False, True]
    assert [policy.is_frozen(silence, 1) for silence in (14, 15)] == [False, True]


def test_only_a_new_heartbeat_resets_the_idle_timer():
    first, second = (JobHeartbeat(version=1, head="a", at=at) for at in (5, 4))
    timer, counts = IdleTimer("b", timeout=3), []
    for heartbeat in (None, first, first, None, second, second, None, second):
        timer = policy.advance(timer, None, heartbeat, 1)
        counts.append(timer.idle_for)
    assert (counts, timer.has_expired) == ([1, 0, 1, 2, 0, 1, 2, 3], True)


def test_a_head_owes_ten_heartbeats_a_timeout():
    timer, owed = IdleTimer("a", timeout=30), []
    for second in range(30):
        if (timer := policy.advance(timer, SERVING, None, 1)).owes_heartbeat:
            timer = policy.after_heartbeat(timer)
            owed.append(second)
    assert owed == list(range(0, 30, 3))


def test_an_unwritten_heartbeat_is_owed_again_but_not_while_idle():
    unwritten = policy.advance(IdleTimer("a", timeout=30), SERVING, None, 1)
    assert policy.advance(unwritten, SERVING, None, 0).owes_heartbeat
    assert not policy.advance(unwritten, None, None, 0).owes_heartbeat


@pytest.mark.parametrize(
    ("stopping", "done", "batch_node", "asks_slurm", "is_orphaned"),
    [
        ("bc", "bc", "a", True, True),
        ("bc", "bc", "b", True, False),  # the dead node is another
        ("bc", "bc", "login", True, False),  # the script runs where no task does
        ("bc", "bc", None, True, False),
        ("bc", "b", "a", False, False),  # c still lets requests finish
        ("abc", "abc", "a", False, False),
        ("", "", "a", True, False),  # nothing has ended the job
    ],
)
def test_a_job_is_orphaned_once_all_are_done_but_its_batch_node(
    stopping, done, batch_node, asks_slurm, is_orphaned
):
    tasks = TaskProgress(
        started=frozenset("abc"), stopping=frozenset(stopping), done=frozenset(done)
    )
    assert policy.may_be_orphaned(tasks, 3) is asks_slurm
    assert policy.is_orphaned(tasks, batch_node) is is_orphaned
