"""Works out what a Hugging Face model asks of each GPU's memory."""

import contextlib

from trtd._planning.model_facts import Needs, Runtime
from trtd._servers.huggingface.config import ModelConfig
from trtd._servers.huggingface.settings import ServerSettings

_VLLM_SHARE = 0.92  # its default for gpu_memory_utilization
_TRTLLM_FRACTION = 0.9
_MAX_COUNT = (1 << 31) - 1
# With any of these, a GPU may hold less than its share of the files.
_SHRINKING = ("quantization", "quant_config", "cpu_offload_gb", "offload_group_size")
# With any of these, config.json does not give the sizes that the server uses.
_OF_OTHER_SIZES = ("hf_overrides", "hf_config_path", "model_kwargs", "language_model_only")


def needs_of(config: ModelConfig | None, weight_bytes: int, settings: ServerSettings) -> Needs:
    runtime: Runtime = "none" if settings.is_vllm else "import"
    if config is None or settings.has_any(*_OF_OTHER_SIZES):
        return Needs(runtime=runtime)
    keys = settings.spec.openai
    tp, pp, layers = keys.tensor_parallel, keys.pipeline_parallel, config.layers
    # The shortest stage has `fewest` of the model's `parts`, and the longest has `most`.
    fewest, most, parts = (layers // pp, -(-layers // pp), layers) if layers else (0, 1, pp)
    element = 4 if settings.get("dtype") in ("float32", "float") else 2
    stored = 4 if config.dtype == "float32" else 2  # the servers load those in half precision
    loaded = weight_bytes * element // stored
    is_certain = config.dtype in ("bfloat16", "float16") and not (
        settings.has_any(*_SHRINKING) or "-q" in settings.spec.server_args
    )
    longest = settings.get("max_model_len" if settings.is_vllm else "max_seq_len")
    share, fraction, tokens = _cache_limits(settings)
    return Needs(
        runtime=runtime,
        least_weights=min(weight_bytes, loaded) * fewest // (parts * tp) if is_certain else 0,
        most_weights=loaded * most // (parts * tp),
        token_bytes=most * _layer_bytes(config, settings, element) if layers else 0,
        memory_share=share,
        cache_fraction=fraction,
        cache_tokens=tokens,
        longest_sequence=config.longest if longest is None else int(_number(longest, _MAX_COUNT)),
    )


def _cache_limits(settings: ServerSettings) -> tuple[float, float, int | None]:
    """Return the share of a GPU that the server uses, the cache's of the rest, and its tokens."""
    if settings.is_vllm:
        return _number(settings.get("gpu_memory_utilization"), 1) or _VLLM_SHARE, 1.0, None
    in_file = settings.get("kv_cache_config", "free_gpu_memory_fraction")
    fraction = _number(in_file or settings.flag("kv_cache_free_gpu_memory_fraction"), 1)
    tokens = int(_number(settings.get("kv_cache_config", "max_tokens"), _MAX_COUNT))
    return 1.0, fraction or _TRTLLM_FRACTION, tokens or None


def _layer_bytes(config: ModelConfig, settings: ServerSettings, element: int) -> int:
    """Return the KV cache's bytes for one token, layer and rank, or 0 if no formula holds."""
    if not (config.heads and config.has_full_attention) or settings.has_any(
        "kv_cache_memory_bytes", "num_gpu_blocks_override", "enable_attention_dp"
    ):
        return 0
    if "8" in str(settings.get("kv_cache_dtype") or settings.get("kv_cache_config", "dtype")):
        element = 1
    if config.latent:  # every rank keeps all of it
        values = config.latent + config.latent_rope
    else:
        heads = max((config.kv_heads or config.heads) // settings.spec.openai.tensor_parallel, 1)
        values = 2 * heads * (config.head_size or config.hidden // config.heads)
    return values * element if values < 1 << 24 else 0


def _number(value: object, most: float) -> float:
    """Return the number, or 0 for anything else, which is the server's to judge."""
    with contextlib.suppress(ValueError):
        if 0 < (number := float(str(value))) <= most:
            return number
    return 0.0
