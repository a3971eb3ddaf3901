"""Finds what Triton refuses in configs that parse. It would say so only after a model's load.

The rules are those of Triton's core for a server without auto-complete. Each has been seen to fail
on a real Triton.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._servers.triton.repository import schema
from trtd._servers.triton.repository.config import MAX_FINDINGS, ModelConfig
from trtd._servers.triton.repository.folders import ModelFolder

_Fault = tuple[str, str, str]  # the field, the message and the remedy

_MAX_STEPS = 100  # the most that are checked, since each is compared with all its model's inputs
# Those from which Triton infers a backend.
_PLATFORMS = frozenset({
    "ensemble", "libtorch", "onnxruntime_onnx", "pytorch_libtorch", "tensorflow_graphdef",
    "tensorflow_savedmodel", "tensorrt_plan", "torch_aoti",
})  # fmt: skip


def review(folders: Iterable[ModelFolder]) -> Iterator[Finding]:
    """Check each config that has no placeholder, since one hides the field that it is in."""
    filled = {folder.name: folder for folder in folders if folder.config.is_filled}
    configs = {name: folder.config for name, folder in filled.items()}
    for folder in filled.values():
        model = folder.config
        faults = itertools.chain(
            _backend(folder), _batching(model), _tensors(model), _ensemble(model, configs)
        )
        for field, message, remedy in itertools.islice(faults, MAX_FINDINGS):
            yield Finding(
                cause=Cause.MODEL_CONFIG_INVALID,
                where=model.where(field),
                message=message,
                remedy=remedy,
            )


def _backend(folder: ModelFolder) -> Iterator[_Fault]:
    model, values = folder.config, folder.config.values
    if model.steps:
        if values.platform != "ensemble" or values.backend:
            yield (
                "backend" if values.backend else "platform",
                'Triton refuses an ensemble unless it has the platform "ensemble" and no backend.',
                'Write `platform: "ensemble"`, and remove `backend`.',
            )
    elif not values.backend and not values.default_model_filename:
        has_code = f"{folder.newest_version}/model.py" in folder.tree.files
        backend = "python" if has_code and not model.is_engine_model else "tensorrtllm"
        remedy = f'`backend: "{backend}"`' if has_code or model.is_engine_model else "its `backend`"
        if values.platform and values.platform not in _PLATFORMS:
            message = f"Triton knows no platform {values.platform[:80]!a}, and refuses the model."
            yield "platform", message, f"Write {remedy} in place of `platform`."
        elif model.is_engine_model and (values.platform or not has_code):
            message = "The config names no backend that can load a TensorRT-LLM engine."
            yield "platform", message, f"Write {remedy}, and no `platform`."
        elif not values.platform and not _shows_backend(folder):
            message = "The config names no backend, and no file such as 1/model.py shows it."
            yield "backend", message, f"Write {remedy}, or leave the model out with `load_models`."


def _shows_backend(folder: ModelFolder) -> bool:
    """Whether Triton can infer it, from a file such as 1/model.onnx or a name MODEL.BACKEND."""
    entries = (*folder.tree.files, *folder.tree.folders)
    return "." in folder.name or any(re.match(r"[0-9]+/model\.", name) for name in entries)


def _batching(model: ModelConfig) -> Iterator[_Fault]:
    most = model.values.max_batch_size
    if most < 0:
        yield "max_batch_size", "Triton refuses a negative max_batch_size.", "Write 0 or more."
    elif wrong := [
        n for n in model.values.dynamic_batching.preferred_batch_size if not 0 < n <= most
    ]:
        yield (
            "dynamic_batching",
            f"preferred_batch_size has {wrong[0]}, and Triton takes only sizes from 1 to "
            f"max_batch_size, which is {most}.",
            "Remove preferred_batch_size, or raise max_batch_size.",
        )


def _tensors(model: ModelConfig) -> Iterator[_Fault]:
    for field in ("input", "output"):
        for tensor in getattr(model.values, field):
            subject = f"The {field} {tensor.name[:80]!a}"
            if not (tensor.name and tensor.data_type and tensor.dims):
                message = f"{subject} lacks a name, a data_type or dims, so Triton refuses it."
                yield field, message, "Give it all three. A scalar has `dims: [ 1 ]`."
            elif any(size < 1 and size != -1 for size in tensor.dims):
                message = f"{subject} has a size in its dims that Triton refuses."
                yield field, message, "Write sizes of 1 or more, or -1 for any size."
            elif tensor.HasField("reshape") and not (
                tensor.reshape.shape or model.values.max_batch_size
            ):
                message = f"{subject} has an empty reshape, which Triton refuses with no batching."
                yield field, message, "Set max_batch_size to 1 or more."


def _ensemble(model: ModelConfig, configs: Mapping[str, ModelConfig]) -> Iterator[_Fault]:
    values = model.values
    if not model.steps:
        return
    if values.instance_group:
        yield "instance_group", "Triton refuses an ensemble with an instance_group.", "Remove it."
    yield from _wiring(model)
    # Each tensor of the ensemble has the type of the first model that declares it.
    types = {each.name: (each.data_type, model.name) for each in (*values.input, *values.output)}
    for step in values.ensemble_scheduling.step[:_MAX_STEPS]:
        if (called := configs.get(step.model_name)) is None:
            continue
        if 0 < called.values.max_batch_size < values.max_batch_size:
            yield (
                "max_batch_size",
                f"The ensemble has max_batch_size {values.max_batch_size}, and its step "
                f"{called.name!r} only {called.values.max_batch_size}, which Triton refuses.",
                "Give the steps at least the ensemble's max_batch_size.",
            )
        required = (name for name, each in called.inputs.items() if not each.optional)
        if step.input_map and (unfed := next((n for n in required if n not in step.input_map), "")):
            yield (
                "ensemble_scheduling",
                f"{called.name!r} requires the input {unfed[:80]!a}, and its step maps none to it.",
                "Take all configs from one release's templates, or add that mapping.",
            )
        yield from _mapping(called, "input", step.input_map, called.inputs, types)
        yield from _mapping(called, "output", step.output_map, called.outputs, types)


def _wiring(model: ModelConfig) -> Iterator[_Fault]:
    """Find the first tensor of an ensemble that lacks a source or a use."""
    steps = model.values.ensemble_scheduling.step
    if not all(step.input_map and step.output_map for step in steps):
        return
    used = {name for step in steps for name in step.input_map.values()}
    made = {name for step in steps for name in step.output_map.values()}
    sources, uses = made | model.inputs.keys(), used | model.outputs.keys()
    if unmade := uses - sources:
        yield (
            "ensemble_scheduling",
            f"The tensor {min(unmade)[:80]!a} is no input of the ensemble and no step writes it, "
            "which Triton refuses.",
            "Correct its name, declare it as an input, or add it to a step's output_map.",
        )
    elif unused := sources - uses:
        yield (
            "ensemble_scheduling",
            f"The tensor {min(unused)[:80]!a} is no output of the ensemble and no step reads it, "
            "which Triton refuses.",
            "Remove it, or add it to a step's input_map.",
        )


def _mapping(
    called: ModelConfig,
    side: str,
    mapped: Mapping[str, str],
    declared: Mapping[str, Any],
    types: dict[str, tuple[int, str]],
) -> Iterator[_Fault]:
    for name, tensor in sorted(mapped.items()):
        if name not in declared:
            yield (
                "ensemble_scheduling",
                f"A step maps the {side} {name[:80]!a}, which {called.name!r} does not declare.",
                "Take all configs from one release's templates, or remove that mapping.",
            )
            continue
        own = declared[name].data_type
        first, source = types.setdefault(tensor, (own, called.name))
        if first and own and first != own:
            yield (
                "ensemble_scheduling",
                f"The tensor {tensor[:80]!a} is {schema.type_name(first)} in {source!r} and "
                f"{schema.type_name(own)} in {called.name!r}, which Triton refuses.",
                "Give it the same data_type in both configs.",
            )
