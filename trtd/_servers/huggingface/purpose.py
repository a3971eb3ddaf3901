"""Warns of a model that does not continue a text. It would load, and then fail every probe."""

import re
from collections.abc import Iterator

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._servers.huggingface.config import ModelConfig
from trtd._servers.huggingface.folder import Folder
from trtd._servers.huggingface.settings import ServerSettings

_OTHER_TASK = re.compile(
    r"Classification|ForMaskedLM|ForQuestionAnswering|RewardModel|ForTextEncoding|EmbeddingModel"
)
_OF_SENTENCE_TRANSFORMERS = "modules.json"  # vLLM then makes embeddings, whatever the architecture


def review(listed: Folder, config: ModelConfig, settings: ServerSettings) -> Iterator[Finding]:
    if settings.has_any("runner", "hf_overrides", "hf_config_path"):
        return
    if config.is_encoder_decoder:
        what = "an encoder and a decoder"
    elif _OTHER_TASK.search(config.architecture):
        what = f"the architecture {config.architecture!r}"
    elif settings.is_vllm and _OF_SENTENCE_TRANSFORMERS in listed.files:
        what = f"the {_OF_SENTENCE_TRANSFORMERS} of an embedding model"
    else:
        return
    yield Finding(
        cause=Cause.PROBE_UNSUPPORTED,
        severity="warning",
        where=str(config.path),
        message=f"The model has {what}, so it is unlikely to answer at /v1/completions. Without a "
        "token from there, trtd never takes it to be ready.",
        remedy="Serve a model that continues a text, such as a chat model.",
    )
