"""When a job submits its successor and hands over, with no folder, process or clock."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtd._causes import Cause
from trtd._core.view import View
from trtd._findings import Finding
from trtd._slurm import renewal_policy as policy
from trtd._slurm.renewal_policy import Job, Progress, Step, Successor
from trtd._spec.schema import Timeouts

HOUR = 3600
SERVING = View(state="serving", summary="Serving.", generation=1, revision="r1")
JOB = Job(
    number=1,
    started_at=0,
    ends_at=8 * HOUR,
    queued_for=0,
    load_seconds=600,
    queue_time=900,
    timeouts=Timeouts(),
    view=SERVING,
    revision="r1",
    has_predecessor=False,
)
SUBMITTED = policy.submitted(Progress(), 1, 2)


def seen(state, inherited="r1", **fields):
    fields = {"generation": 1, "revision": inherited, **fields}
    return Successor(
        view=View(state=state, summary=f"It is {state}.", **fields), inherited=inherited
    )


def causes(progress):
    return [finding.cause for finding in progress.findings]


def steps(job, *looks, progress=SUBMITTED):
    """The step after each look, given as the seconds since it was due and the successor."""
    taken = []
    for seconds, successor in looks:
        progress, step = policy.decide(progress, job, successor, job.due_at + seconds)
        taken.append(step)
    return taken


@pytest.mark.parametrize(
    ("change", "lead"),
    [
        ({}, 900 + 2 * 600 + 60 + 120),
        ({"load_seconds": 10}, 900 + 2 * 10 + 3 + 120),
        ({"queued_for": HOUR}, 2 * HOUR + 2 * 600 + 60 + 120),
        ({"queued_for": 50 * HOUR}, (8 * HOUR - 600 + 2 * 600 + 60 + 120) / 2),
        ({"ends_at": 1800}, 2 * 600 + 60 + 120),
        ({"timeouts": Timeouts(stop=273)}, 900 + 2 * 600 + 60 + 360),
    ],
)
def test_the_submission_allows_for_the_queue_the_load_and_the_stop(change, lead):
    job = replace(JOB, **change)
    progress, step = policy.decide(Progress(), job, None, job.ends_at - lead - 1)
    assert (step, progress.due_at) == (Step.WAIT, job.ends_at - lead)
    assert policy.decide(progress, job, None, progress.due_at)[1] is Step.SUBMIT


def test_a_job_submits_nothing_while_its_predecessor_runs():
    job = replace(JOB, has_predecessor=True)
    assert policy.decide(Progress(), job, None, job.ends_at - 1)[1] is Step.WAIT


def test_a_job_leaves_only_for_a_generation_that_has_served_for_a_while():
    again = seen("serving", generation=2)
    looks = [(0, seen("loading")), (10, seen("serving")), (69, seen("serving")), (70, again)]
    looks += [(100, seen("stalled")), (130, again), (189, again), (190, again)]
    assert steps(JOB, *looks) == [Step.WAIT] * 7 + [Step.HAND_OVER]


@pytest.mark.parametrize(
    ("own", "ready", "wanted", "step"),
    [
        (3, 2, 3, Step.WAIT),
        (3, 3, 3, Step.HAND_OVER),
        (2, 2, 3, Step.HAND_OVER),
        (3, 2, 2, Step.HAND_OVER),  # the spec now asks for fewer
    ],
)
def test_a_handover_loses_no_capacity(own, ready, wanted, step):
    job = replace(JOB, view=seen("serving", ready_replicas=own, wanted_replicas=3).view)
    successor = seen("serving", ready_replicas=ready, wanted_replicas=wanted)
    assert steps(job, (0, successor), (60, successor))[1] is step


def test_a_successor_that_is_late_or_fails_to_load_is_said_and_kept():
    for successor, now, said in (
        (seen("waiting", None), JOB.stops_at - 601, []),
        (seen("waiting", None), JOB.stops_at - 600, ["successor-late"]),
        (seen("loading"), JOB.stops_at - 1, []),
        (seen("loading"), JOB.stops_at, ["successor-late"]),
        (seen("backoff", failures=2), JOB.due_at, ["successor-failed"]),
    ):
        progress, step = policy.decide(SUBMITTED, JOB, successor, now)
        assert (step, causes(progress), progress.successor) == (Step.WAIT, said, 2)


def test_successors_that_end_are_replaced_ever_more_slowly_and_then_no_more():
    progress, times = Progress(), []
    for second in range(HOUR):
        successor = seen("failed") if progress.successor else None
        progress, step = policy.decide(progress, JOB, successor, JOB.due_at + second)
        if step is Step.SUBMIT:
            times.append(second)
            progress = policy.submitted(progress, len(times), 1 + len(times))
    assert times == [0, 1, 17, 48, 109]
    assert ("ends the chain" in progress.findings[0].message, progress.due_at) == (True, None)
    assert steps(JOB, (HOUR, None), progress=policy.retried(progress)) == [Step.SUBMIT]


def test_a_refusal_ends_the_chain_at_once_and_status_has_its_cause():
    error = Finding(cause=Cause.SPEC_INVALID, message="Wrong.", remedy="Fix it.")
    progress, step = policy.decide(SUBMITTED, JOB, seen("refused", findings=(error,)), JOB.due_at)
    assert (step, causes(progress)) == (Step.WAIT, ["successor-failed", "spec-invalid"])
    assert {finding.severity for finding in progress.findings} == {"warning"}
    assert steps(JOB, (HOUR, None), progress=progress) == [Step.WAIT]


def test_a_failure_of_sbatch_spends_no_try():
    progress = Progress()
    for number in range(1, 2000):
        progress = policy.not_submitted(progress, number, "No such QOS.", JOB.due_at)
    assert "No such QOS." in progress.findings[0].message
    assert steps(JOB, (239, None), (240, None), progress=progress) == [Step.WAIT, Step.SUBMIT]


def test_a_reload_replaces_a_successor_with_the_earlier_revision_while_there_is_time():
    trying = replace(JOB, view=seen("loading", "r2").view)
    assert steps(trying, (0, seen("serving")), (60, seen("serving"))) == [Step.WAIT] * 2
    job = replace(JOB, view=seen("serving", "r2").view, revision="r2")
    assert steps(job, (0, seen("waiting", None))) == [Step.WAIT]
    progress, step = policy.decide(SUBMITTED, job, seen("serving"), job.due_at)
    assert step is Step.DISMISS
    progress, step = policy.decide(progress, job, seen("stopped"), job.due_at)
    assert (step, progress.failures, causes(progress)) == (Step.SUBMIT, 0, [])

    assert steps(job, (900, seen("serving")), (960, seen("serving")))[1] is Step.HAND_OVER
    assert "not the revision that this job served, r2" in policy.handover_reason(job, 2, SERVING)


@pytest.mark.parametrize(
    ("state", "reason", "goes_on"),
    [
        ("RUNNING", "", None),  # one node shuts down
        ("COMPLETING", "", False),
        ("CANCELLED", "", False),
        ("PENDING", "BeginTime", False),
        ("COMPLETING", "TimeLimit", True),
        ("NODE_FAIL", "NodeDown", True),
    ],
)
def test_only_the_time_limit_and_failures_leave_the_chain_going(state, reason, goes_on):
    assert policy.passes_on(state, reason) is goes_on


STATES = ("waiting", "loading", "serving", "backoff", "unknown", "stopping", "stopped", "failed")


@given(st.lists(st.tuples(st.integers(0, 300), st.sampled_from((*STATES, "refused"))), max_size=80))
def test_whatever_becomes_of_them_a_job_has_one_successor_at_a_time_and_few_in_all(looks):
    progress, now, count, is_alive = Progress(), JOB.due_at, 0, False
    for seconds, state in looks:
        now += seconds
        is_alive &= state not in ("stopped", "failed", "refused")
        progress, step = policy.decide(progress, JOB, progress.successor and seen(state), now)
        assert step is not Step.HAND_OVER or (is_alive and state == "serving")
        if step is Step.SUBMIT:
            assert (is_alive, count < policy.MAX_TRIES) == (False, True)
            count, is_alive = count + 1, True
            progress = policy.submitted(progress, count, 1 + count)
