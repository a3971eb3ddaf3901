"""Runs the tests in lanes. Clusters run one at a time, and the rest uses the time that they wait.

`make test` and `make quick` run this. The first lane prints as it goes, and the others at the end.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests import pythons

QUICK = "not (cluster or hosts or hub or index or vllm or dashboard)"
_BRIEFLY = ["-q", "--durations=5", "--hypothesis-profile=ci"]  # a profile that minds no slowness
# These only compute, so one Python is enough, and they can wait for ever for a core. Any other
# test may meet a real deadline, its own or trtd's, and gets a share that is enough for that.
COMPUTING = [
    *(f"tests/{name}" for name in ("checks", "core", "model", "simulation")),
    *(f"tests/explain/test_{name}.py" for name in ("causes", "docs", "input")),
]
WAITING = [f"tests/{name}" for name in ("daemon", "inprocess", "mesh", "proxy", "runtime")]
WAITING += ["tests/supervisor"]
IDLE, MODEST = 19, 5
# Where the kernel shares time among sessions, only a session's own niceness counts against others.
_NICELY = 'echo "$0" 2>/dev/null >/proc/self/autogroup; exec nice -n "$0" "$@"'
# A core that runs only such work counts as free, so a cluster's processes do not share the other.
_WHEN_IDLE = ["chrt", "--idle", "0"]


@dataclass(frozen=True)
class Step:
    name: str
    command: list
    niceness: int = 0


@dataclass(frozen=True)
class Result:
    step: Step
    status: int
    seconds: float
    output: str = ""

    def __str__(self):
        minutes, seconds = divmod(round(self.seconds), 60)
        verdict = "FAILED" if self.status else "passed"
        return f"{verdict} {minutes:3}:{seconds:02}  {self.step.name}"


def cluster_steps(*, with_extra):
    """Those on hosts come last, so that their image is there by then."""
    pytest = [*_module("pytest"), "--durations=10", "-m"]
    if pythons.NEWEST in pythons.others():
        pytest = ["env", f"{pythons.VARIABLE}={pythons.program(pythons.NEWEST)}", *pytest]
    chosen = "" if with_extra else " and not extra"
    return [
        Step("clusters on loopback", [*pytest, f"(cluster or hub) and not hosts{chosen}"]),
        Step("clusters on hosts", [*pytest, f"hosts{chosen}"]),
    ]


def other_steps():
    """Where the oldest and the newest Python run the quick tests, this one runs only the rest."""
    others = pythons.others()
    own = f"{QUICK} and triton" if others == list(pythons.VERSIONS) else QUICK
    yield Step("downloads and the hosts' image", _module("tests.hosts.prepare"), IDLE)
    yield _quick_step(pythons.THIS, sys.executable, own)
    yield Step("installing", [*_module("pytest"), "-q", "-m", "index and not cluster"], MODEST)
    for version in others:
        yield Step(f"Python {version}: environment", [*_module("tests.pythons"), version], IDLE)
        yield _quick_step(version, pythons.program(version), f"{QUICK} and not triton")


def _quick_step(version, python, markers):
    command = _quick(["-p", "tests.pythons", *_without(COMPUTING)], python, markers)
    return Step(f"Python {version}: quick tests", command, MODEST)


def computing_steps():
    """A lane of their own, since the other quick tests take as long as the clusters do."""
    return [Step(f"Python {pythons.THIS}: tests that compute", _quick(COMPUTING), IDLE)]


def quick_lanes():
    """Most quick tests wait more than they compute, so all these lanes fit on two cores."""
    return [
        [Step("other quick tests", _quick(_without([*COMPUTING, *WAITING])))],
        [Step("tests that wait for daemons and processes", _quick(WAITING))],
        [Step("tests that compute", _quick(COMPUTING), MODEST)],
    ]


def _quick(arguments, python=sys.executable, markers=QUICK):
    return [str(python), "-m", "pytest", *_BRIEFLY, "-m", markers, *arguments]


def _module(name):
    return [sys.executable, "-m", name]


def _without(paths):
    return [f"--ignore={path}" for path in paths]


def run(first, *others):
    """Run the lanes at once, and return the exit status.

    A failure stops nothing, so that one run shows all that is wrong.
    """
    lanes = [_Background(steps) for steps in others]
    try:
        results = [_run_in_view(step) for step in first]
        later = [future.result() for lane in lanes for future in lane.outcomes]
    except BaseException:
        for lane in lanes:
            lane.interrupt()
        raise
    finally:
        for lane in lanes:
            lane.join()
    # Failures come last, since the end of a long log is often all that is kept or read.
    for result in sorted(later, key=lambda result: result.status != 0):
        _announce(result.step)
        _say(result.output)
    results += later
    _say("\n".join(["", *map(str, results)]))
    return int(any(result.status for result in results))


def _run_in_view(step):
    _announce(step)
    start = time.monotonic()
    process = subprocess.Popen(step.command)
    try:
        process.wait()
    except SystemExit:  # Ctrl-C reaches it from the terminal, but another signal may not
        process.send_signal(signal.SIGINT)
        raise
    finally:
        process.wait()  # never killed, since it has its cluster to take down
    return Result(step, process.returncode, time.monotonic() - start)


class _Background:
    """A lane that runs each step in a session of its own, which Ctrl-C does not reach."""

    def __init__(self, steps):
        self._process, self._is_interrupted = None, False
        self._pool = ThreadPoolExecutor(1)
        self.outcomes = [self._pool.submit(self._run, step) for step in steps]

    def join(self):
        self._pool.shutdown()

    def _run(self, step):
        start = time.monotonic()
        policy = _WHEN_IDLE if step.niceness == IDLE else []
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            self._process = subprocess.Popen(
                ["sh", "-c", _NICELY, str(step.niceness), *policy, *step.command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            if self._is_interrupted:
                self.interrupt()
            status = self._process.wait()
            output.seek(0)
            lines = output.read().splitlines()
        # Of a step that passed, the end is enough: it has the slowest tests and the skips.
        shown = lines if status else lines[-20:]
        return Result(step, status, time.monotonic() - start, "\n".join(shown))

    def interrupt(self):
        self._is_interrupted = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGINT)


def _announce(step):
    _say(f"\n#### {step.name}\n$ {shlex.join(step.command)}")


def _say(text):
    print(text, flush=True)  # noqa: T201


def main(first, *others):
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    names = "; ".join(step.name for lane in others for step in lane)
    _say(f"Meanwhile, in the background: {names}.")
    try:
        return run(first, *others)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run only the quick tests")
    parser.add_argument("--all", action="store_true", help="run those of tests/extra.py too")
    options = parser.parse_args()
    if options.quick:
        sys.exit(main(*quick_lanes()))
    sys.exit(main(cluster_steps(with_extra=options.all), list(other_steps()), computing_steps()))
