"""Whether a server can divide a model's heads, layers and experts as the spec asks."""

from collections.abc import Iterator

from trtd._causes import Cause
from trtd._findings import Finding, Severity
from trtd._servers.huggingface.config import ModelConfig
from trtd._servers.huggingface.settings import ServerSettings
from trtd._words import alternatives, count

_VOCABULARY_PADDING = 64  # vLLM rounds the vocabulary up to a multiple, whatever TP is
_LARGEST_SUGGESTION = 256


def review(config: ModelConfig, settings: ServerSettings) -> Iterator[Finding]:
    if settings.has_any("hf_overrides", "hf_config_path", "model_kwargs"):
        return  # the server takes other sizes than the file's
    yield from _tensor_parallel(config, settings)
    yield from _pipeline_parallel(config, settings)
    yield from _expert_parallel(config, settings)


def legal_sizes(config: ModelConfig, settings: ServerSettings) -> list[int]:
    """Return the values of `tensor_parallel` that suit the model."""
    sizes = range(1, _LARGEST_SUGGESTION + 1)
    return [size for size in sizes if not _obstacle(config, settings, size)]


def _tensor_parallel(config: ModelConfig, settings: ServerSettings) -> Iterator[Finding]:
    tp = settings.spec.openai.tensor_parallel
    if obstacle := _obstacle(config, settings, tp):
        legal = [str(size) for size in legal_sizes(config, settings)]
        message = f"`tensor_parallel` is {tp}, but {obstacle}."
        remedy = f"Set it to {alternatives(legal)}. `pipeline_parallel` can use further GPUs."
        yield _finding(config, settings, "tensor_parallel", "error", message, remedy)


def _obstacle(config: ModelConfig, settings: ServerSettings, tp: int) -> str | None:
    """Return what keeps that many ranks from sharing a layer."""
    if not settings.is_vllm and settings.get("enable_attention_dp"):
        return None  # each rank then has all heads, and requests of its own
    kv_heads = 0 if config.latent else config.kv_heads
    padded = -(-config.vocabulary // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    if config.heads % tp:
        return f"that does not divide the model's {config.heads} attention heads"
    if kv_heads % tp and tp % kv_heads:  # fewer heads than ranks are replicated
        return f"that is neither a divisor nor a multiple of the model's {kv_heads} KV heads"
    if settings.is_vllm and config.is_dense and config.intermediate % tp:
        return f"that does not divide the model's intermediate size of {config.intermediate}"
    if settings.is_vllm and padded % tp:
        return f"that does not divide the model's vocabulary, which vLLM pads to {padded}"
    return None


def _pipeline_parallel(config: ModelConfig, settings: ServerSettings) -> Iterator[Finding]:
    pp, layers = settings.spec.openai.pipeline_parallel, config.layers
    if 0 < layers < pp:
        message = f"`pipeline_parallel` is {pp}, but the model has only {count(layers, 'layer')}."
        remedy = f"Set it to {layers} or less."
        yield _finding(config, settings, "pipeline_parallel", "error", message, remedy)
    elif layers % pp:
        message = (
            f"`pipeline_parallel` {pp} does not divide the model's {layers} layers, so the stages "
            f"get {layers // pp} or {layers // pp + 1}."
        )
        remedy = "That works. The longer stages set the pace, and need more memory."
        yield _finding(config, settings, "pipeline_parallel", "note", message, remedy)


def _expert_parallel(config: ModelConfig, settings: ServerSettings) -> Iterator[Finding]:
    ep, experts = settings.spec.openai.expert_parallel, config.experts
    severity: Severity
    if ep > 1 and config.is_dense:
        severity = "error" if settings.is_vllm else "warning"
        message, remedy = f"`expert_parallel` is {ep}, but the model has no experts.", "Remove it."
    elif 0 < experts < ep:
        severity, remedy = "error", "Lower it, or remove it."
        message = f"`expert_parallel` is {ep}, but the model has only {count(experts, 'expert')}."
    elif experts % ep:
        severity = "note" if settings.is_vllm else "warning"
        message = f"`expert_parallel` {ep} does not divide the model's {experts} experts."
        remedy = (
            "That works, unless vLLM's expert load balancer is on."
            if settings.is_vllm
            else "Choose a divisor: only releases from mid-2026 can spread experts unevenly."
        )
    else:
        return
    yield _finding(config, settings, "expert_parallel", severity, message, remedy)


def _finding(
    config: ModelConfig,
    settings: ServerSettings,
    key: str,
    severity: Severity,
    message: str,
    remedy: str,
) -> Finding:
    return Finding(
        cause=Cause.MODEL_CANNOT_BE_SPLIT,
        severity=severity,
        where=settings.spec.openai.where(key) or str(config.path),
        message=message,
        remedy=remedy,
    )
