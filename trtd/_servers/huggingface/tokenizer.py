"""Checks that a model has a tokenizer and a chat template. Neither is loaded."""

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding
from trtd._servers.huggingface import json_file, names
from trtd._servers.huggingface.folder import Folder
from trtd._servers.huggingface.settings import ServerSettings
from trtd._servers.reading import files

_FAST = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_OF_MISTRAL = ("tekken.json", "tokenizer.model.v*")  # these have the chat format built in
# The first that is there gets loaded. With the last, the model brings code of its own.
_VOCABULARIES = (_FAST, *_OF_MISTRAL, "*.model", "*.tiktoken", "vocab.*", "tokenization_*.py")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", f"{names.TEMPLATE_FOLDER}/*.jinja")
_END_BYTES = 100


def is_needed(settings: ServerSettings) -> bool:
    """Whether the server takes its tokenizer from the model's folder."""
    return not settings.has_any("tokenizer", "skip_tokenizer_init", "custom_tokenizer")


def find(folder: Folder) -> Path:
    """Return the file with the vocabulary. Raises ConditionError."""
    if found := _matching(folder, *_VOCABULARIES):
        return folder.files[found[0]]
    message = "The folder has no tokenizer: no tokenizer.json, tokenizer.model or vocab.json."
    remedy = "Copy the tokenizer's files there. A fine-tuned model takes those of its base model."
    raise folder.lacks(Cause.TOKENIZER_LOAD_FAILED, message, remedy)


def check_whole(path: Path) -> None:
    """Raise if a vocabulary is plainly not all there. Parsing one would slow every survey."""
    with files.reading(path, Cause.TOKENIZER_LOAD_FAILED), path.open("rb") as file:
        json_file.refuse_lfs_pointer(file.read(_END_BYTES), path)
        file.seek(max(os.fstat(file.fileno()).st_size - _END_BYTES, 0))
        end = file.read()
    if not end or (path.suffix == ".json" and not end.rstrip().endswith(b"}")):
        raise ConditionError(
            Finding(
                cause=Cause.MODEL_FILE_DAMAGED,
                where=str(path),
                message="The tokenizer's file is cut short or damaged.",
                remedy=json_file.COPY_AGAIN,
            )
        )


def review_template(
    folder: Folder, settings: ServerSettings, architecture: str
) -> Iterator[Finding]:
    """Warn if chats would fail. Raises TrtdError if the tokenizer's config cannot be read."""
    configs = (folder.files[name] for name in _matching(folder, _CONFIG, "processor_config.json"))
    templates = [
        json_file.read(path, Cause.TOKENIZER_LOAD_FAILED).get("chat_template") for path in configs
    ]
    is_built_in = _matching(folder, *_OF_MISTRAL) or architecture == "GptOssForCausalLM"
    if any(templates) or is_built_in or _matching(folder, *_TEMPLATES):
        return
    if not settings.has_any("chat_template"):
        yield Finding(
            cause=Cause.CHAT_TEMPLATE_MISSING,
            severity="warning",
            where=str(folder.files.get(_CONFIG, folder.path)),
            message="The model has no chat template, so /v1/chat/completions is likely to refuse "
            "every request. /v1/completions needs none.",
            remedy="For chats, use the model's instruction-tuned release, or put a "
            "chat_template.jinja in its folder.",
        )


def _matching(folder: Folder, *patterns: str) -> list[str]:
    visible = [name for name in folder.files if not name.startswith(".")]
    return [name for pattern in patterns for name in fnmatch.filter(visible, pattern)]
