"""What makes a revision of a Hugging Face model, and how another host finds the same one."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

from trtd._causes import Cause
from trtd._core.targets import ModelSource
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.reading import files
from trtd._servers.snapshot import Contents, ModelSnapshot, sampled_hash
from trtd._spec.schema import Spec

_SAMPLES = 16
_WEIGHT_SAMPLES = 3  # a checkpoint may have hundreds of files
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


def snapshot_of(spec: Spec, model: HuggingFaceModel) -> ModelSnapshot:
    return ModelSnapshot(
        spec=spec,
        model=model,
        contents=_contents_of(model),
        needs=model.needs,
        source=_source_of(spec, model),
        is_whole=model.folder is not None,
    )


def _contents_of(model: HuggingFaceModel) -> Contents:
    """Hash the model: its settings as they were read, and its files as they are now."""
    opened = {}
    parts = {
        "`server`": model.shape.kind,
        "`model_name`": model.name,
        "the number of ranks": f"{model.shape}, EP {model.expert_parallel}",
        "`options_file`": model.options.text,
        "the commit on the hub": model.commit,
    }
    for name, path in model.files.items():
        samples = _WEIGHT_SAMPLES if name.endswith(_WEIGHT_SUFFIXES) else _SAMPLES
        with files.reading(path, Cause.MODEL_PATH_MISSING):
            opened[path] = samples, sampled_hash(path, samples)
        if not model.commit:  # a commit fixes the files, and caches may hold different extra ones
            parts[name] = opened[path][1]
    return Contents(_hash(parts), {name: _hash(part)[:12] for name, part in parts.items()}, opened)


def _source_of(spec: Spec, model: HuggingFaceModel) -> ModelSource:
    return ModelSource(
        server=spec.server,
        repository=b"" if model.hub_name else os.fsencode(model.location),
        hub_name=model.hub_name,
        commit=model.commit,
        model_name=model.name,
        sizes=(model.shape.tp, model.shape.pp, model.expert_parallel),
        options_file=os.fsencode(model.options.path or ""),
        server_args=spec.server_args,
        env=tuple(spec.env.items()),
        server_ports=spec.ports.of_revision,
    )


def leading_to(source: ModelSource, spec: Spec) -> Spec:
    """Return the spec with the keys that lead to that revision."""
    tp, pp, ep = source.sizes
    keys = replace(
        spec.openai,
        model=source.hub_name or os.fsdecode(source.repository),
        model_revision=source.commit or None,
        model_name=source.model_name,
        tensor_parallel=tp,
        pipeline_parallel=pp,
        expert_parallel=ep,
        options_file=Path(os.fsdecode(source.options_file)) if source.options_file else None,
    )
    return replace(
        spec,
        openai=keys,
        server_args=source.server_args,
        env=dict(source.env),
        ports=spec.ports.with_revision(source.server_ports),
    )


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
