"""The runner behind `make test`, with small commands for steps."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import extra, lanes, pythons
from tests.hosts import waiting
from tests.lanes import Step
from tests.packages.support import CHECKOUT


def step(name, script, niceness=0):
    return Step(name, ["sh", "-c", script], niceness)


@pytest.mark.parametrize(("first", "second"), [(0, 0), (3, 0), (0, 5)])
def test_a_failure_in_either_lane_fails_the_run_and_stops_nothing(first, second, capfd):
    status = lanes.run(
        [step("a", f"exit {first}"), step("b", "true")],
        [step("c", f"seq 100 150; exit {second}"), step("d", "true")],
    )
    lines = capfd.readouterr().out.splitlines()
    assert status == bool(first or second)
    verdicts = [(line.split()[-1], line.startswith("FAILED")) for line in lines[-4:]]
    assert verdicts == [("a", bool(first)), ("b", False), ("c", bool(second)), ("d", False)]
    assert ("100" in lines, "150" in lines) == (bool(second), True)


def test_what_has_failed_is_printed_last(capfd):
    lanes.run([], [step("a", "echo $((6 * 7)); exit 1"), step("b", "true")], [step("c", "true")])
    assert capfd.readouterr().out.splitlines()[-5] == "42"


def test_the_lanes_run_at_once_and_the_second_gives_way(tmp_path, capfd):
    os.mkfifo(tmp_path / "pipe")
    reading = Step("reading", ["timeout", str(waiting.TIMEOUT), "cat", str(tmp_path / "pipe")])
    facts = "$(nice)\n$(cat /proc/self/autogroup)\n$(chrt --pid $$)"
    report = f'timeout {waiting.TIMEOUT} tee "$0" <<END\n{facts}\nEND'
    writing = Step("writing", ["sh", "-c", report, str(tmp_path / "pipe")], 19)
    assert lanes.run([reading], [writing]) == 0
    output = capfd.readouterr().out
    assert "\n19\n" in output
    assert "SCHED_IDLE" in output
    assert (" nice 19\n" in output) == os.path.exists("/proc/self/autogroup")


SLOW_TO_END = """
import pathlib, sys, time
try:
    pathlib.Path(sys.argv[1]).write_text("begun")
    time.sleep(1000)
except KeyboardInterrupt:
    time.sleep(1)  # longer than subprocess.run would let it live
    pathlib.Path(sys.argv[1]).write_text("tidied")
"""
RUNNER = f"""
import pathlib, signal, subprocess, sys
from tests.lanes import Step, main
def noted_wait(process, wait=subprocess.Popen.wait):
    pathlib.Path(process.args[-1] + " awaited").touch()
    return wait(process)
subprocess.Popen.wait = noted_wait
signal.signal(signal.SIGINT, signal.default_int_handler)
command = [sys.executable, "-c", {SLOW_TO_END!r}]
a, b, c = (Step(name, [*command, sys.argv[1] + "/" + name]) for name in "abc")
sys.exit(main([a, c], [b, c]))
"""


@pytest.mark.parametrize(
    ("send", "ending"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_an_interruption_lets_both_lanes_tidy_up_and_starts_no_more(tmp_path, send, ending):
    def states():
        return {path.name: path.read_text() for path in tmp_path.glob("?")}

    command = [sys.executable, "-c", RUNNER, tmp_path]
    with subprocess.Popen(command, cwd=CHECKOUT, start_new_session=True) as runner:
        try:
            waiting.until(lambda: states() == {"a": "begun", "b": "begun"}, "both lanes")
            # A step may begin before the runner has it in hand.
            waiting.until(lambda: len(list(tmp_path.glob("* awaited"))) == 2, "the runner")
        finally:
            send(runner.pid, ending)
        assert runner.wait(waiting.TIMEOUT) == 128 + ending
    assert states() == {"a": "tidied", "b": "tidied"}


def test_without_micromamba_only_ci_fails(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)
    assert pythons.others() == []
    monkeypatch.setenv("CI", "true")
    with pytest.raises(SystemExit, match="micromamba"):
        pythons.others()


def test_the_quick_lanes_leave_out_no_test_and_repeat_none():
    first, *others = (step.command for lane in lanes.quick_lanes() for step in lane)
    ignored = [word.removeprefix("--ignore=") for word in first if word.startswith("--ignore=")]
    named = [word for command in others for word in command if word.startswith("tests/")]
    assert sorted(ignored) == sorted(set(named)) == sorted(named)
    assert [path for path in named if not (CHECKOUT / path).exists()] == []


@pytest.mark.parametrize(
    ("others", "endings"),
    [
        (list(pythons.VERSIONS), [" and triton", " and not triton", " and not triton"]),
        ([pythons.NEWEST], ["", " and not triton"]),
        ([], [""]),
    ],
)
def test_this_python_runs_every_quick_test_unless_both_others_do(monkeypatch, others, endings):
    monkeypatch.setattr(pythons, "others", lambda: others)
    words = (word for step in lanes.other_steps() for word in step.command)
    assert [word.removeprefix(lanes.QUICK) for word in words if lanes.QUICK in word] == endings


@pytest.mark.parametrize("others", [list(pythons.VERSIONS), []])
def test_the_clusters_get_the_newest_python_if_it_is_there(monkeypatch, others):
    monkeypatch.setattr(pythons, "others", lambda: others)
    setting = f"{pythons.VARIABLE}={pythons.program(pythons.NEWEST)}"
    steps = lanes.cluster_steps(with_extra=False)
    assert [setting in step.command for step in steps] == [bool(others)] * 2


def test_each_extra_test_exists():
    for path, _, name in (each.partition("::") for each in extra.TESTS):
        source = (Path(__file__).parents[1] / path).read_text()
        assert f"def {name.partition('[')[0]}(" in source, name
