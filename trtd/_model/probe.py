"""Derives a request for one token from the models' configs, and from what the spec says of it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trtd._findings import Finding, Severity, TrtdError
from trtd._model.config import Config
from trtd._model.facts import Kind, Probe, Tensor
from trtd._model.schema import DataType, ModelInput
from trtd._spec.schema import ModelKeys, ProbeValue
from trtd._spec.text import MAX_PROBLEMS

MAX_PROBE_VALUES = 1 << 20
_CAUSE = "probe-unsupported"
# Sent even where they are optional, since they hold the answer to one token.
_ALWAYS: Mapping[str, ProbeValue] = {
    "text_input": "Hi",
    "max_tokens": 1,
    "sampling_param_max_tokens": 1,
    "input_ids": 1,
    "input_lengths": 1,
    "request_output_len": 1,
}
_IF_REQUIRED: Mapping[str, ProbeValue] = {
    "bad_words": "",
    "stop_words": "",
    "stream": False,
    "streaming": False,
}
_EXPECTED: Mapping[Kind, tuple[str, ...]] = {
    "engine": ("input_ids", "input_lengths", "request_output_len"),
    "llm-api": ("sampling_param_max_tokens", "text_input"),
    "other": (),
}
_USUAL_OUTPUTS = ("text_output", "output_ids")


def choose(main: Config, configs: Iterable[Config], keys: ModelKeys) -> Config:
    """Prefer an ensemble, since a request to it also shows that the tokenizers live."""
    ordered = sorted(configs, key=lambda config: (config.name != "ensemble", config.name))
    if keys.probe_model:
        return _named(main, ordered, keys)
    ensembles = [config for config in ordered if main.name in config.steps]
    if keys.probe:
        fitting = (each for each in (*ensembles, main) if keys.probe.keys() <= _inputs(each).keys())
        return next(fitting, main)
    return next(filter(_takes_text, ensembles), main)


def derive(asked: Config, keys: ModelKeys) -> Probe:
    """Raises if no request can be made of what the config and the spec say."""
    declared = _inputs(asked)
    problems = [
        _finding(
            keys.where("probe"),
            f"`probe` sets {name[:80]!a}, which is no input of {asked.name!r}.",
            f"Use its inputs ({', '.join(declared)[:300]}), or set `probe_model`.",
        )
        for name in keys.probe
        if name not in declared
    ]
    tensors, room = [], MAX_PROBE_VALUES
    for name, each in declared.items():
        if name in keys.probe or not each.optional or (name in _ALWAYS and _is_known(each)):
            try:
                values = keys.probe.get(name) or (_usual_value(each),)
                tensors.append(_tensor(each, values, room, batched=asked.values.max_batch_size > 0))
                room -= len(tensors[-1].values)
            except ValueError as error:
                where = keys.where("probe") if name in keys.probe else asked.where("input")
                message = f"The probe cannot fill {name!a} of {asked.name!r}, which {error}."
                remedy = "Correct `probe` in the spec, or name another model in `probe_model`."
                problems.append(_finding(where, message, remedy))
    if problems:
        raise TrtdError(*problems[:MAX_PROBLEMS])
    outputs = [tensor.name for tensor in asked.values.output]
    usual = [name for name in _USUAL_OUTPUTS if name in outputs]
    return Probe(model=asked.name, inputs=tuple(tensors), output=[*usual, *outputs, ""][0])


def review(asked: Config, main: Config, kind: Kind, keys: ModelKeys) -> Iterator[Finding]:
    if not asked.values.output:
        yield _finding(
            asked.where("output"),
            f"{asked.name!r} declares no output, so no answer can show it to be ready.",
            "Declare its inputs and outputs: trtd starts Triton without auto-complete.",
            "warning",
        )
    guessed = [name for name in _unknown(asked) if name not in keys.probe]
    expected = _EXPECTED[kind] if asked.name == main.name and not keys.probe else ()
    absent = [name for name in expected if name not in _inputs(asked)]
    if guessed:
        yield _finding(
            asked.where("input"),
            f"The model requires {', '.join(map(ascii, guessed[:10]))}, for which the request that "
            'shows it to be ready has only a guess: 1, false or "Hi".',
            f"Give values in the spec, as in probe = {{ {guessed[0]!a} = ... }}.",
            "warning",
        )
    elif absent and asked.values.output:
        yield _finding(
            asked.where("input"),
            f"The model does not declare {', '.join(map(ascii, absent))}, which stands in the way "
            "of the request for one token that shows it to be ready.",
            "Declare the inputs as NVIDIA's template does, or set `probe` in the spec.",
            "warning",
        )


def _named(main: Config, configs: Sequence[Config], keys: ModelKeys) -> Config:
    able = [each for each in configs if not each.steps or main.name in each.steps]
    for config in able:
        if config.name == keys.probe_model:
            return config
    raise TrtdError(
        _finding(
            keys.where("probe_model"),
            f"`probe_model` is {keys.probe_model!r}, which is not in the repository or is an "
            f"ensemble with no step for {main.name!r}.",
            f"Name one of: {', '.join(each.name for each in able)[:300]}.",
        )
    )


def _inputs(config: Config) -> dict[str, ModelInput]:
    return {tensor.name: tensor for tensor in config.values.input}


def _takes_text(config: Config) -> bool:
    is_complete = _inputs(config).keys() >= {"text_input", "max_tokens"} and config.values.output
    return bool(is_complete) and not _unknown(config)


def _unknown(config: Config) -> list[str]:
    return [each.name for each in config.values.input if not each.optional and not _is_known(each)]


def _is_known(declared: ModelInput) -> bool:
    value = {**_ALWAYS, **_IF_REQUIRED}.get(declared.name)
    return value is not None and _fits(value, _datatype(declared)) and set(declared.dims) <= {1, -1}


def _usual_value(declared: ModelInput) -> ProbeValue:
    if _is_known(declared):
        return {**_ALWAYS, **_IF_REQUIRED}[declared.name]
    guesses: Mapping[str, ProbeValue] = {"BYTES": "Hi", "BOOL": False}
    return guesses.get(_datatype(declared), 1)


def _datatype(declared: ModelInput) -> str:
    known = DataType.DESCRIPTOR.values_by_number.get(declared.data_type)
    name: str = known.name.removeprefix("TYPE_") if known else "INVALID"
    return "BYTES" if name == "STRING" else name


def _fits(value: ProbeValue, datatype: str) -> bool:
    if isinstance(value, str | bool):
        return datatype == ("BYTES" if isinstance(value, str) else "BOOL")
    sign, is_integer, bits = datatype.partition("INT")
    if not is_integer:
        return datatype.startswith(("FP", "BF")) and abs(value) < 1e308
    least = 0 if sign else -(1 << int(bits) - 1)
    return isinstance(value, int) and least <= value < least + (1 << int(bits))


def _tensor(
    declared: ModelInput, values: Sequence[ProbeValue], room: int, *, batched: bool
) -> Tensor:
    """One value fills the tensor. Of a list, the last dimension of free size takes the rest."""
    datatype, dims = _datatype(declared), list(declared.dims)
    if not all(_fits(value, datatype) for value in values):
        raise ValueError("has no data_type" if datatype == "INVALID" else f"takes {datatype}")
    shape = [max(size, 1) for size in dims]
    size = math.prod(shape)
    if size > room:
        raise ValueError(f"takes the probe past the limit of {MAX_PROBE_VALUES} values")
    if len(values) == 1:
        values = list(values) * size
    elif -1 in dims and len(values) % size == 0:
        shape[len(dims) - 1 - dims[::-1].index(-1)] = len(values) // size
    elif len(values) != size:
        raise ValueError(f"has the dims {dims}, and so no room for exactly {len(values)} values")
    return Tensor(
        name=declared.name, datatype=datatype, shape=(*[1] * batched, *shape), values=tuple(values)
    )


def _finding(where: str, message: str, remedy: str, severity: Severity = "error") -> Finding:
    return Finding(cause=_CAUSE, severity=severity, where=where, message=message, remedy=remedy)
