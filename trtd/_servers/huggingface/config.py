"""Reads the sizes of a model from its config.json. Families have different names for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtd._causes import Cause
from trtd._findings import refusal
from trtd._servers.huggingface import folder, json_file, names
from trtd._servers.huggingface.folder import Folder
from trtd._words import quoted

# Tables that hold the language model of a model that also takes images or sound.
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_SIZES = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": (
        *("n_head_kv", "num_kv_heads", "num_key_value_heads", "n_kv_heads"),
        *("multi_query_group_num", "num_attention_groups"),
    ),
    "hidden": ("hidden_size", "n_embd", "d_model", "dim"),
    "head_size": ("head_dim",),
    "intermediate": ("intermediate_size",),
    "vocabulary": ("vocab_size",),
    "experts": ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts"),
    "latent": ("kv_lora_rank",),
    "latent_rope": ("qk_rope_head_dim",),
    "longest": ("max_position_embeddings", "n_positions"),
}
_STRICTLY_TYPED = ("layers", "heads", "kv_heads", "hidden")  # a wrong type in these fails the load
_MAX_SIZE = 1 << 31
# Signs that not every layer keeps keys and values for every token.
_OF_HYBRIDS = ("hybrid_override_pattern", "attn_layer_period", "attention_chunk_size")
_OF_OTHER_EXPERTS = ("block_configs", "ffn_config", "moe")  # tables that may count experts


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What config.json says of the language model. A size that it does not give is 0."""

    path: Path
    architecture: str = ""
    dtype: str = ""
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    hidden: int = 0
    head_size: int = 0
    intermediate: int = 0
    vocabulary: int = 0
    experts: int = 0
    latent: int = 0  # the rank of latent attention, which has no KV heads to divide
    latent_rope: int = 0
    longest: int = 0  # the longest sequence, in tokens
    is_dense: bool = False  # it is known to have no experts
    has_full_attention: bool = True  # in every layer
    is_encoder_decoder: bool = False


def read(listed: Folder) -> ModelConfig:
    path = next((listed.files[name] for name in names.CONFIGS if name in listed.files), None)
    if path is None:
        raise folder.without_config(listed)
    document = json_file.read(path, Cause.MODEL_CONFIG_INVALID)
    if "pretrained_config" in document or "builder_config" in document:
        message = "This is the config of a prebuilt TensorRT-LLM engine."
        remedy = "Give the Hugging Face folder that it was built from, or serve it with Triton."
        raise refusal(Cause.MODEL_UNSUPPORTED, message, remedy, str(path))
    return parse(document, path)


def parse(document: Mapping[str, Any], path: Path) -> ModelConfig:
    text = document
    for key in _NESTED:
        text = text[key] if isinstance(text.get(key), dict) else text
    sizes = {size: _size(text, size, path) for size in _SIZES}
    if text.get("multi_query") is True and not text.get("new_decoder_architecture"):
        sizes["kv_heads"] = 1
    listed = document.get("architectures")
    named = listed[0] if isinstance(listed, list) and listed else document.get("model_type")
    dtypes = (each.get(key) for each in (text, document) for key in ("dtype", "torch_dtype"))
    may_have_experts = any("expert" in key or key in _OF_OTHER_EXPERTS for key in text if text[key])
    return ModelConfig(
        path=path,
        architecture=named[:100] if isinstance(named, str) else "",
        dtype=next((each for each in dtypes if isinstance(each, str)), ""),
        is_dense=bool(sizes["layers"]) and not may_have_experts,
        has_full_attention=_has_full_attention(text),
        is_encoder_decoder=document.get("is_encoder_decoder") is True,
        **sizes,
    )


def _size(text: Mapping[str, Any], size: str, path: Path) -> int:
    key = next((key for key in _SIZES[size] if text.get(key) is not None), None)
    value = text[key] if key else 0
    if type(value) is int and 0 <= value < _MAX_SIZE:
        return value
    if size not in _STRICTLY_TYPED or isinstance(
        value, list
    ):  # some families give one for each layer
        return 0
    message = f"{key} is {quoted(str(value))}, but it must be a count, with no quotes or point."
    raise refusal(Cause.MODEL_CONFIG_INVALID, message, "Restore the model's own value.", str(path))


def _has_full_attention(text: Mapping[str, Any]) -> bool:
    if isinstance(kinds := text.get("layer_types"), list):
        return all(kind == "full_attention" for kind in kinds)
    has_window = text.get("sliding_window") and text.get("use_sliding_window", True)
    return not has_window and not any(map(text.get, _OF_HYBRIDS))
