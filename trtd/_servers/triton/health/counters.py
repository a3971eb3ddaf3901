"""Reads rank 0's metrics, and keeps those that tell a busy model from a hung or an idle one."""

import collections
import functools
import http.client
from collections.abc import Mapping
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from trtd._servers.triton.health.pipeline import Calls, Pipeline
from trtd._servers.triton.repository.response_counter import CALLS, COUNTS

_TIMEOUT = 2.0
_MAX_BYTES = 16 << 20
_SUCCESSES = "nv_inference_request_success"
_FAILURES = "nv_inference_request_failure"
_INFERENCES = "nv_inference_count"  # unlike the successes, it leaves out answers from the cache
_QUEUED = "nv_inference_pending_request_count"
# The label that tells the samples of one model apart, for metrics that have several.
_KINDS = {
    "nv_trt_llm_general_metrics": "general_type",
    "nv_trt_llm_request_metrics": "request_type",
    COUNTS: "count",
}
_WANTED = (_SUCCESSES, _FAILURES, _INFERENCES, _QUEUED, CALLS, *_KINDS)


@dataclass(frozen=True, kw_only=True)
class Counts:
    """The counters of one model. None stands for what its kind does not show."""

    outputs: float | None = None  # responses that were no error and did not come from the cache
    errors: float = 0  # that a Python model has sent
    running: float | None = None  # requests that it has taken and not finished
    queued: float = 0  # requests that wait in Triton for it
    handled: float = 0  # requests that Triton regards as over, whatever became of them
    iterations: float | None = None  # of an engine's executor
    scheduled: float | None = None  # requests in its last iteration

    @property
    def held(self) -> float:
        return self.queued + (self.running or 0)


@dataclass(frozen=True, kw_only=True)
class CounterSample:
    """The counters of all models at one moment."""

    models: Mapping[str, Counts]  # those that are loaded
    bls_calls: Calls = field(default_factory=dict)

    def of(self, model: str) -> Counts:
        return self.models.get(model, Counts())


def read(address: str, port: int, pipeline: Pipeline) -> CounterSample | None:
    """Fetch and parse rank 0's metrics, or return None if they cannot be read. It blocks."""
    connection = http.client.HTTPConnection(address, port, timeout=_TIMEOUT)
    try:
        connection.request("GET", "/metrics")
        with connection.getresponse() as response:
            if response.status != http.HTTPStatus.OK:
                return None
            return parse(response.read(_MAX_BYTES).decode(errors="replace"), pipeline)
    except (OSError, http.client.HTTPException, ValueError):
        return None
    finally:
        connection.close()


def parse(text: str, pipeline: Pipeline) -> CounterSample:
    lines = (line for line in text.splitlines() if line.startswith(_WANTED))
    # By model, summed over its versions and instances.
    sums: dict[str, dict[str, float]] = collections.defaultdict(dict)
    places: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for line in lines:
        end = line.rfind("}") + 1 or line.index(" ")
        (name, labels), value = _series(line[:end]), float(line[end:].strip().partition(" ")[0])
        model = labels.get("model", "")
        if name == CALLS:
            places[model][labels.get("callee", "")] = value
        else:
            key = labels.get(_KINDS.get(name, ""), name)
            sums[model][key] = sums[model].get(key, 0) + value
    return CounterSample(
        models={
            model: _counts(values, by_triton=model in pipeline.counted_by_triton)
            for model, values in sums.items()
            if _SUCCESSES in values
        },
        bls_calls={
            model: tuple(sorted(each, key=each.__getitem__)) for model, each in places.items()
        },
    )


@functools.lru_cache(maxsize=2048)
def _series(text: str) -> tuple[str, Mapping[str, str]]:
    """Return a sample's name and labels. They repeat each second, and are slow to parse."""
    (family,) = text_string_to_metric_families(f"{text} 0")
    return family.samples[0].name, family.samples[0].labels


def _counts(values: Mapping[str, float], *, by_triton: bool) -> Counts:
    return Counts(
        outputs=values.get(_INFERENCES if by_triton else "outputs"),
        errors=values.get("errors", 0),
        running=values.get("running"),
        queued=values.get(_QUEUED, 0),
        handled=values[_SUCCESSES] + values.get(_FAILURES, 0),
        iterations=values.get("iteration_counter"),
        scheduled=values.get("scheduled"),
    )
