"""The tests, in two lanes. Clusters run one at a time, and the rest uses the time that they wait.

`make test` runs this. The first lane prints as it goes, and the second when it is over.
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

QUICK = "not (cluster or hosts or hub or index)"
# These only compute, so they can wait for ever for a core. Any other test may meet a real
# deadline, its own or trtd's, and gets a share that is enough for that.
COMPUTING = [
    *(f"tests/{name}" for name in ("checks", "gang", "model", "simulation", "spec")),
    *(f"tests/explain/test_{name}.py" for name in ("causes", "docs", "input")),
]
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


def cluster_steps(*, with_extras):
    """Those on hosts come last, so that their image is there by then."""
    pytest = [sys.executable, "-m", "pytest", "--durations=10", "-m"]
    only = "" if with_extras else " and not extra"
    return [
        Step("clusters on loopback", [*pytest, f"(cluster or hub) and not hosts{only}"]),
        Step("clusters on hosts", [*pytest, f"hosts{only}"]),
    ]


def other_steps():
    yield Step("downloads and the hosts' image", _module("tests.hosts.prepare"), IDLE)
    yield from _quick_steps(pythons.THIS, [*_module("pytest"), "-m", QUICK])
    yield Step("installing", [*_module("pytest"), "-q", "-m", "index and not cluster"], MODEST)
    for version in pythons.others():
        yield Step(f"Python {version}: environment", [*_module("tests.pythons"), version], IDLE)
        pytest = [str(pythons.program(version)), "-m", "pytest", "-p", "tests.pythons"]
        yield from _quick_steps(version, [*pytest, "-m", f"{QUICK} and not triton"])


def _module(name):
    return [sys.executable, "-m", name]


def _quick_steps(version, pytest):
    pytest = [*pytest, "-q", "--hypothesis-profile=ci"]  # a profile that minds no slowness
    yield Step(f"Python {version}: tests that compute", [*pytest, *COMPUTING], IDLE)
    others = [f"--ignore={path}" for path in COMPUTING]
    yield Step(f"Python {version}: other quick tests", [*pytest, *others], MODEST)


def run(first, second):
    """The exit status. A failure stops nothing, so that one run shows all that is wrong."""
    lane = _Background()
    with ThreadPoolExecutor(1) as pool:
        waiting = [pool.submit(lane.run, step) for step in second]
        try:
            results = [_run_in_view(step) for step in first]
            for step, future in zip(second, waiting, strict=True):
                _announce(step)
                results.append(future.result())
                _say(results[-1].output)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            lane.interrupt()
            raise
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
    """Runs each step in a session of its own, which Ctrl-C does not reach."""

    def __init__(self):
        self._process, self._is_interrupted = None, False

    def run(self, step):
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
        # Of a step that passed, the end is enough: it has the skips and the totals.
        shown = lines if status else lines[-12:]
        return Result(step, status, time.monotonic() - start, "\n".join(shown))

    def interrupt(self):
        self._is_interrupted = True
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGINT)


def _announce(step):
    _say(f"\n#### {step.name}\n$ {shlex.join(step.command)}")


def _say(text):
    print(text, flush=True)  # noqa: T201


def main(first, second):
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    _say(f"Meanwhile, in the background: {'; '.join(step.name for step in second)}.")
    try:
        return run(first, second)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="run the tests marked `extra` too")
    sys.exit(main(cluster_steps(with_extras=parser.parse_args().all), list(other_steps())))
