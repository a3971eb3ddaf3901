"""The runner behind `make test`, with small commands for steps."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests import lanes, pythons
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


def test_the_lanes_run_at_once_and_the_second_gives_way(tmp_path, capfd):
    os.mkfifo(tmp_path / "pipe")
    reading = Step("reading", ["timeout", str(waiting.PATIENCE), "cat", str(tmp_path / "pipe")])
    report = f'timeout {waiting.PATIENCE} tee "$0" <<END\n$(nice)\n$(cat /proc/self/autogroup)\nEND'
    writing = Step("writing", ["sh", "-c", report, str(tmp_path / "pipe")], 19)
    assert lanes.run([reading], [writing]) == 0
    output = capfd.readouterr().out
    assert "\n19\n" in output
    assert (" nice 19\n" in output) == os.path.exists("/proc/self/autogroup")


def test_an_interruption_ends_both_lanes(tmp_path):
    code = (
        "import signal, sys; from tests.lanes import Step, run;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "long = Step('long', ['sleep', '1000']);"
        "run([long], [long, Step('later', ['touch', sys.argv[1]])])"
    )
    command = [sys.executable, "-c", code, tmp_path / "later"]
    with subprocess.Popen(command, cwd=CHECKOUT, start_new_session=True) as runner:
        steps = psutil.Process(runner.pid).children
        waiting.until(lambda: [each.name() for each in steps()] == ["sleep"] * 2, "both lanes")
        started = steps()
        os.killpg(runner.pid, signal.SIGINT)
        runner.wait(waiting.PATIENCE)
    assert psutil.wait_procs(started, waiting.PATIENCE)[1] == []
    assert not (tmp_path / "later").exists()


def test_without_micromamba_only_ci_fails(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)
    assert pythons.others() == []
    monkeypatch.setenv("CI", "true")
    with pytest.raises(SystemExit, match="micromamba"):
        pythons.others()
