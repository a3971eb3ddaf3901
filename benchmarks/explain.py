"""The time of `trtctl explain` on many kinds of log, beside grep on the same file."""

import json
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import MeasurementError, Row, compared, figure
from trtd._explain.signatures import SIGNATURES

_TRTCTL = [sys.executable, "-m", "trtd._cli.trtctl", "explain", "--json"]
_GREP = ["grep", "-ciE", "error|failed|killed|timeout"]
_MEGABYTES, _TARGET_SECONDS = 100, 15
_LAST_LINE = b"kernel: NVRM: Xid (PCI:0000:4e:00): 79, pid=1, GPU has fallen off the bus.\n"
_GLOG = "0703 07:15:42.{n:06} 1180"
_TESTS = Path(__file__).parents[1] / "tests/explain"


def _lines_of(*patterns: str) -> list[str]:
    """The lines of these test logs, as templates that give no line twice."""
    paths = sorted(path for pattern in patterns for path in _TESTS.glob(pattern))
    if missing := [pattern for pattern in patterns if not any(_TESTS.glob(pattern))]:
        raise MeasurementError(f"No log in {_TESTS} matches {', '.join(missing)}.")
    lines = (line for path in paths for line in path.read_text("utf-8").splitlines())
    return ["{word} " + line.replace("{", "{{").replace("}", "}}") for line in lines]


_KINDS = {
    "healthy starts": _lines_of("captured/healthy.log"),
    "every test log": _lines_of("captured/*.log", "*.txt"),
    "serving": [
        f'I{_GLOG} http_server.cc:4692] "HTTP request: 2 /v2/models/ensemble/generate"',
        f'I{_GLOG} infer_request.cc:132] "[request id: {{word}}] Setting state to EXECUTING"',
        "[TensorRT-LLM][INFO] Iteration {n}: 12 active requests, {n} free KV cache blocks",
        "gpu01:1180:1180 [0] NCCL INFO AllReduce: opCount {n:x} sendbuff 0x7f{n:x} count 4096",
    ],
    "all known errors": [
        "[TensorRT-LLM][ERROR] Encountered an error in forwardAsync function: {word} {n}",
        "gpu01:2204:2271 [0] NCCL WARN NET/IB : Got completion with error 12, len {n}",
        f"E{_GLOG} python_be.cc:2066] Stub process '{{word}}' is not healthy.",
    ],
    "all unknown errors": [f"E{_GLOG} model.py:9] ValueError: {{word}} failed, error {{word}}"],
    "all harmless errors": [
        "[TensorRT-LLM][ERROR] Prompt length ({n}) exceeds maximum input length (8191).",
        f'E{_GLOG} server.cc:241] "CudaDriverHelper has not been initialized."',
    ],
    "alarming warnings": ["[TRT] [W] Tactic {n} of {word}: CUDA error 2, out of memory"],
    "all Xids": ["[{n}.1] NVRM: Xid (PCI:0000:4e:00): 13, pid={n}, Graphics Exception: ESR {n:x}"],
    "random prose": [f'I{_GLOG} model.py:40] "{{prose}}"'],
    "every signature": ["error: {phrase} {word}"],
    "tables in colour": [
        "\x1b[36mllm-1  |\x1b[0m | tensorrt_llm | 1       | UNAVAILABLE: Internal: {word} fail |",
        "\x1b[36mllm-1  |\x1b[0m |              |         | ed: {n} (/app/runtime/world.cpp:74) |",
    ],
    "one line": [],
}


class Timing(NamedTuple):
    """What one command took, and printed."""

    seconds: float
    output: bytes


def _megabyte(templates: list[str]) -> bytes:
    dice = random.Random(0)
    vocabulary = (_TESTS.parents[1] / "docs/troubleshooting.md").read_text("utf-8").split()
    vocabulary = [word for word in vocabulary if word.isalpha()]
    lines, size = [], 0
    while size < 1e6:
        for template in templates or ["error {word} MPI size {n} "]:
            word = "".join(dice.choices(string.ascii_lowercase, k=12))
            phrase = dice.choice(SIGNATURES).phrase.replace("#", "4").replace("*", " x ")
            prose = " ".join(dice.choices(vocabulary, k=20))
            number = dice.randrange(10**6)
            lines.append(template.format(n=number, word=word, phrase=phrase, prose=prose))
            size += len(lines[-1]) + 1
    return ("\n" if templates else " ").join([*lines, ""]).encode()


def _run(command: list[str]) -> Timing:
    began = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return Timing(time.perf_counter() - began, output)


def _explain_and_grep(kind: str) -> tuple[Timing, Timing]:
    with tempfile.NamedTemporaryFile() as file:
        file.writelines([_megabyte(_KINDS[kind])] * _MEGABYTES)
        file.write(b"\n" + _LAST_LINE)
        file.flush()
        run, grep = _run([*_TRTCTL, file.name]), _run([*_GREP, file.name])
    if all(each["cause"] != "gpu-hardware-fault" for each in json.loads(run.output)["findings"]):
        raise MeasurementError(f"explain did not find the last line of the log '{kind}'.")
    return run, grep


def measure(rounds: int) -> list[Row]:
    """Every kind of log runs once, and then the slowest for the other rounds."""
    first = {kind: _explain_and_grep(kind) for kind in _KINDS}
    kinds = sorted(first, key=lambda kind: first[kind][0].seconds, reverse=True)
    worst = [first[kinds[0]], *(_explain_and_grep(kinds[0]) for _ in range(rounds - 1))]
    each = ", ".join(f"{kind} {figure(first[kind][0].seconds)} s" for kind in kinds)
    row = compared(
        f"`trtctl explain` on the worst {_MEGABYTES} MB, beside `grep`, s",
        [run.seconds for run, _ in worst],
        [grep.seconds for _, grep in worst],
        f"Under {_TARGET_SECONDS}",
        below=_TARGET_SECONDS,
        details=f"By kind of log: {each}.",
    )
    return [row]
