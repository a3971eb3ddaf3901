"""The rule by which a stop tells whether the model still has requests."""

import enum

from trtd._servers.triton.health.counters import CounterSample
from trtd._servers.triton.health.pipeline import Pipeline

_SHORTEST_WATCH = 0.5
_LONGEST_ITERATION = 2.0  # unless a probe has shown them to be longer


class Activity(enum.Enum):
    """Whether the model has requests, as far as its counters show."""

    BUSY = enum.auto()
    IDLE = enum.auto()
    UNKNOWN = enum.auto()  # no request is seen, but the LLM may have some that it does not show


def time_to_watch(
    sample: CounterSample | None, pipeline: Pipeline, probe_latency: float = 0
) -> float:
    """Return the seconds for which the counters must stand still to show that nothing runs."""
    if sample and (pipeline.llm not in sample.models or sample.of(pipeline.llm).running == 0):
        return _SHORTEST_WATCH
    return max(_LONGEST_ITERATION, 2 * probe_latency)


def activity(
    before: CounterSample, after: CounterSample, pipeline: Pipeline, *, counts_iterations: bool
) -> Activity:
    """Return the activity shown by two samples that lie `time_to_watch` apart.

    Counters stand still in a stall too, so only samples after a probe's answer show idleness.
    """
    if pipeline.llm not in after.models:
        return Activity.IDLE  # Triton has unloaded it
    if after != before or any(each.held > 0 for each in after.models.values()):
        return Activity.BUSY
    if after.of(pipeline.llm).running is not None or counts_iterations:
        return Activity.IDLE
    first_step = pipeline.ensembles.get(pipeline.probed, (pipeline.probed,))[0]
    is_in_ensemble = after.of(first_step).handled > after.of(pipeline.probed).handled
    return Activity.BUSY if is_in_ensemble else Activity.UNKNOWN
