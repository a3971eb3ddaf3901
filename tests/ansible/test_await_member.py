"""When the role gives up waiting. It must not for as long as a load may still succeed."""

import importlib.util

import pytest

from tests.ansible.plugins import ROLE

RUNNING = {"ActiveState": "activating", "NRestarts": "5", "Job": "12"}
LOADING = {"state": "loading", "host": "a", "head": "a", "summary": "Loading."}
SERVING = LOADING | {"state": "serving"}


def outcome(*looks, goal="serves", seconds=3600):
    """Each look is what differs from a load under way, in the status and in the unit."""
    found = importlib.util.spec_from_file_location("script", ROLE / "files/await_member.py")
    script = importlib.util.module_from_spec(found)
    found.loader.exec_module(script)
    statuses = iter([*(LOADING | status for status, _ in looks), SERVING])
    units = iter([RUNNING, *(RUNNING | unit for _, unit in looks)])
    script.look, script.properties = lambda *_: next(statuses), lambda _: next(units)
    script.PAUSE = 0
    return [finding["message"] for finding in script.wait("chat", goal, seconds)]


@pytest.mark.parametrize(
    ("looks", "why"),
    [
        ([({}, {"ActiveState": "failed", "Job": ""})], "Its daemon has ended."),
        ([({}, {"NRestarts": "7"})], "Its daemon crashes again and again."),
        ([({}, {}), ({"failures": 3}, {})], "3 launches in a row have failed."),
        ([({"failures": 8}, {}), ({"failures": 9}, {})], "9 launches in a row have failed."),
    ],
)
def test_it_gives_up_early(looks, why):
    assert outcome(*looks) == [f"{why} Loading."]


@pytest.mark.parametrize(
    "looks",
    [
        [({}, {"ActiveState": "inactive"})],  # its start is queued
        [({}, {"NRestarts": "6"})],
        [({}, {}), ({"failures": 2}, {})],
        [({"head": None}, {}), ({"failures": 8}, {}), ({"failures": 8}, {})],  # an old streak
    ],
)
def test_it_goes_on(looks):
    assert outcome(*looks) == []


def test_the_time_runs_out_with_the_findings_that_the_summary_lacks():
    status = {"findings": [{"message": "Loading."}, {"message": "A port is taken."}]}
    assert outcome((status, {}), seconds=-1) == ["Gave up after -1 s. Loading.", "A port is taken."]


def test_a_daemon_answers_before_it_serves():
    assert outcome(({}, {}), goal="answers", seconds=-1) == []
    assert outcome(({"host": None}, {}), goal="answers", seconds=-1) != []
