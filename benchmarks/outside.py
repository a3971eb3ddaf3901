"""The benchmark as a client of the test hosts. It times trtd and the baseline in the same way."""

import contextlib
import ctypes
import http.client
import json
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import psutil

from benchmarks.results import MeasurementError
from tests.hosts.cluster import Cluster
from tests.hosts.host import Host
from trtd._core.config import PROBE_INTERVAL

T = TypeVar("T")

TOKENS = 32  # of a whole answer
CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_TIMEOUT = 60
_MPI = ("mpirun", "orted", "prterun", "prted")
_GENERATE = "/v2/models/ensemble/generate"
_PROMPT = {"text_input": "Once upon a time", "end_id": -1}


@contextlib.contextmanager
def as_client(cluster: Cluster) -> Iterator[None]:
    """This thread, and those that it starts, are on the hosts' network meanwhile."""

    def enter(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    with open("/proc/self/ns/net") as own, open(f"/proc/{cluster.client.pid}/ns/net") as theirs:
        enter(theirs.fileno())
        try:
            yield
        finally:
            enter(own.fileno())


def until(condition: Callable[[], object], what: str, interval: float = 0.01) -> float:
    """Wait for the condition, and return the time at which it came true."""
    deadline = time.monotonic() + _TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise MeasurementError(f"Waited {_TIMEOUT} s for {what}.")
        time.sleep(interval)
    return time.monotonic()


def alternating(turns: Sequence[T], rounds: int) -> Iterator[T]:
    """Yield each turn once a round. The order changes, so that none gains by going first."""
    for number in range(rounds):
        yield from reversed(turns) if number % 2 else turns


def at_any_phase(harm: Callable[[], None]) -> float:
    """Do the harm at a random point of the probe's cycle, and return the time."""
    time.sleep(random.uniform(0, PROBE_INTERVAL))
    now = time.monotonic()
    harm()
    return now


def request(host: Host, port: int, path: str, body: object = None) -> str | None:
    """The answer's text, or None unless its status is 200."""
    connection = http.client.HTTPConnection(host.address, port, timeout=_TIMEOUT)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        data, kind = json.dumps(body) if body else None, {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, data, kind)
        response = connection.getresponse()
        return response.read().decode() if response.status == http.HTTPStatus.OK else None
    return None


def generate(head: Host, tokens: int = 1) -> str | None:
    answer = request(head, 8000, _GENERATE, _PROMPT | {"max_tokens": tokens})
    return answer and json.loads(answer)["text_output"]


def stream(head: Host) -> str | None:
    """Return the text of a streamed answer, or None if it is refused or cut off."""
    body = _PROMPT | {"max_tokens": TOKENS, "stream": True}
    lines = (request(head, 8000, f"{_GENERATE}_stream", body) or "").splitlines()
    events = [json.loads(line.removeprefix("data:")) for line in lines if line]
    if not events or any("error" in event for event in events):
        return None
    return "".join(event["text_output"] for event in events)


def check(answer: str | None, expected: str | None) -> None:
    if not expected or answer != expected:
        raise MeasurementError(f"The answer was {answer!r}, and {expected!r} before.")


def first_token(head: Host) -> float:
    return until(lambda: generate(head), f"a token from {head.name}")


def next_token(head: Host, old_rank_0: psutil.Process) -> float:
    until(lambda: not is_alive(old_rank_0), "rank 0 to end")  # a request to it would hang
    return first_token(head)


def processes(host: Host, name: str) -> list[psutil.Process]:
    found = []
    for process in psutil.Process(host.init).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if process.name() == name and is_alive(process) else []
    return found


def server(host: Host) -> psutil.Process:
    (found,) = processes(host, "tritonserver")
    return found


def trtd_processes(host: Host) -> list[psutil.Process]:
    """Return the supervisor and its descendants, without MPI's daemon and the server."""

    def own(process: psutil.Process) -> Iterator[psutil.Process]:
        if is_alive(process) and process.name() != "tritonserver":
            yield from [] if process.name() in _MPI else [process]
            for child in process.children():
                yield from own(child)

    return list(own(processes(host, "trtd")[0]))  # parents come first


def processor_seconds(process: psutil.Process) -> float:
    """Read the clock that clock_getcpuclockid(3) names, since /proc counts only in hundredths."""
    return time.clock_gettime(~process.pid << 3 | 2)


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
