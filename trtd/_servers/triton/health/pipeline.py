"""What the health rules know of a repository: its models, and which of them call which."""

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from trtd._servers.triton.health import variation
from trtd._servers.triton.repository.config import ModelConfig
from trtd._servers.triton.repository.model import Model

Calls = Mapping[str, tuple[str, ...]]  # for each ensemble or BLS, the models it calls, in order
_SLOWEST_STATISTICS_MS = 2000


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """The models of a repository, as far as their configs tell how requests pass them."""

    llm: str
    probed: str
    other_engines: frozenset[str] = frozenset()  # such as a draft model
    ensembles: Calls = field(default_factory=dict)
    # Models for which Triton counts a success only when they have answered with no error.
    counted_by_triton: frozenset[str] = frozenset()
    probe_may_be_cached: bool = False
    probe_iterations: int = 3  # the most that one probe takes
    has_short_iterations: bool = True  # the iteration counter moves at least every few seconds


@dataclass(frozen=True, kw_only=True)
class Routes:
    """The models that clients' requests pass on their way to and from the LLM."""

    callers: frozenset[str]  # ensembles and BLS models that lead to the LLM
    steps: Mapping[str, frozenset[str]]  # what these call besides engines, each with its callers
    after_llm: frozenset[str]  # steps that take the LLM's output
    probed: frozenset[str]  # all models that the probe passes


def pipeline_of(model: Model) -> Pipeline:
    configs = [folder.config for folder in model.folders]
    others = [each for each in configs if each.is_engine_model and each.name != model.name]
    return Pipeline(
        llm=model.name,
        probed=model.probe.model,
        other_engines=frozenset(each.name for each in others),
        ensembles={each.name: _steps_in_order(each) for each in configs if each.steps},
        counted_by_triton=frozenset(each.name for each in configs if _is_counted_by_triton(each)),
        probe_may_be_cached=variation.has_cache(model) and not variation.input_to_vary(model),
        probe_iterations=model.shape.pp + 2,
        has_short_iterations=all(map(_has_short_iterations, [model.config, *others])),
    )


def routes(pipeline: Pipeline, bls_calls: Calls) -> Routes:
    """Return the routes through the pipeline.

    A BLS names its callees only in its code, so `bls_calls` are learnt while it serves.
    """
    calls = {**bls_calls, **pipeline.ensembles}
    callers = {name for name in calls if pipeline.llm in _reached(name, calls)} - {pipeline.llm}
    leading = {*callers, pipeline.llm}
    steps: dict[str, frozenset[str]] = {}
    after_llm: set[str] = set()
    for caller in callers:
        callees = calls[caller]
        last = max(place for place, name in enumerate(callees) if name in leading)
        after_llm.update(callees[last + 1 :])
        for name in set(callees) - leading - pipeline.other_engines:
            steps[name] = steps.get(name, frozenset()) | {caller}
    return Routes(
        callers=frozenset(callers),
        steps=steps,
        after_llm=frozenset(after_llm),
        probed=_reached(pipeline.probed, calls),
    )


def _reached(start: str, calls: Calls) -> frozenset[str]:
    found, waiting = {start}, [start]
    while waiting:
        new = set(calls.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return frozenset(found)


def _steps_in_order(ensemble: ModelConfig) -> tuple[str, ...]:
    """Return an ensemble's models in the order that their tensors give. A config may use any."""
    steps = list(ensemble.values.ensemble_scheduling.step)
    makers = {name: n for n, step in enumerate(steps) for name in step.output_map.values()}
    needs = {
        n: [makers[name] for name in step.input_map.values() if name in makers]
        for n, step in enumerate(steps)
    }
    try:
        return tuple(steps[n].model_name for n in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        return ensemble.steps  # Triton will refuse it


def _is_counted_by_triton(config: ModelConfig) -> bool:
    """Whether Triton counts a success only once the model has answered.

    A decoupled model of another backend may be written in Python, as vLLM's is.
    """
    if config.may_be_python:
        return False
    return bool(config.steps) or config.is_engine_model or not config.is_decoupled


def _has_short_iterations(llm: ModelConfig) -> bool:
    """Whether the iteration counter moves often. With V1 batching, it moves once a batch."""
    period = llm.parameter("stats_check_period_ms").strip()
    is_late = period.isdecimal() and float(period) > _SLOWEST_STATISTICS_MS
    return llm.parameter("gpt_model_type").strip().lower() != "v1" and not is_late
