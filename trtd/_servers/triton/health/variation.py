"""Makes each probe differ from all before it, so that Triton's response cache cannot answer it."""

import msgspec

from trtd._planning.model_facts import Probe, Tensor
from trtd._servers.triton.repository.model import Model
from trtd._servers.triton.repository.schema import DataType

_PROMPT = "text_input"
_SEEDS = ("seed", "random_seed", "sampling_param_seed")  # as NVIDIA's templates have named it
_SEED_TYPES = {DataType.Value(f"TYPE_{name}"): name for name in ("INT32", "INT64", "UINT64")}


def has_cache(model: Model) -> bool:
    return any(folder.config.values.response_cache.enable for folder in model.folders)


def input_to_vary(model: Model) -> Tensor | None:
    """Return the probe's prompt, or else a seed. None if there is no cache or no such input."""
    if not has_cache(model):
        return None
    for tensor in model.probe.inputs:
        if (tensor.name, tensor.datatype) == (_PROMPT, "BYTES"):
            return tensor
    asked = next(each.config.values for each in model.folders if each.name == model.probe.model)
    for each in asked.input:
        if each.name in _SEEDS and each.data_type in _SEED_TYPES and list(each.dims) == [1]:
            shape = (1, 1) if asked.max_batch_size else (1,)
            datatype = _SEED_TYPES[each.data_type]
            return Tensor(name=each.name, datatype=datatype, shape=shape, values=(0,))
    return None


def varied(probe: Probe, tensor: Tensor, number: int) -> Probe:
    """Return the probe with `number` after its prompt, or as its seed."""
    values = tuple(f"{v} {number}" if isinstance(v, str) else number for v in tensor.values)
    others = (each for each in probe.inputs if each.name != tensor.name)
    changed = msgspec.structs.replace(tensor, values=values)
    return msgspec.structs.replace(probe, inputs=(*others, changed))
