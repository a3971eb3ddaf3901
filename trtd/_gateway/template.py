"""A model's chat template, which runs in Jinja's sandbox, since it comes with a download."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox

from trtd._causes import Cause
from trtd._findings import refusal
from trtd._gateway.chat import ApiError
from trtd._servers.reading import files
from trtd._sizes import MIB

CONFIG = "tokenizer_config.json"
_OWN_FILE = "chat_template.jinja"
# A tag of transformers that only marks the assistant's text for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class ChatTemplate:
    """Turns messages into the prompt that the model was trained on, as transformers does."""

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        """`config` is the folder's tokenizer_config.json."""
        self.special_tokens = {
            name: text
            for name, value in config.items()
            if name.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        source, path = _source(folder, config)
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), source)
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=_raise, strftime_now=_now)
        jinja.filters["tojson"] = _to_json
        try:
            self._template = jinja.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            message = f"Line {error.lineno} of the chat template is not valid: {error.message}"
            remedy = "Correct it, or restore the model's own file."
            raise refusal(Cause.TOKENIZER_LOAD_FAILED, message, remedy, str(path)) from None

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return self._template.render(
                self.special_tokens,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
            )
        except Exception as error:  # noqa: BLE001 - a template is a program, and may raise anything
            message = f"The model's chat template fails on these messages: {error}"
            raise ApiError(HTTPStatus.BAD_REQUEST, message, "messages") from None


def _source(folder: Path, config: Mapping[str, Any]) -> tuple[str, Path]:
    if (path := folder / _OWN_FILE).exists():
        return files.read_text(path, MIB, Cause.TOKENIZER_LOAD_FAILED), path
    source = config.get("chat_template")
    if isinstance(source, list):
        named = (each for each in source if isinstance(each, dict))
        source = next((each.get("template") for each in named if each.get("name") == "default"), "")
    if source and isinstance(source, str):
        return source, folder / CONFIG
    remedy = f"Use the model's instruction-tuned release, or put a {_OWN_FILE} in its folder."
    message = "The model has no chat template."
    raise refusal(Cause.CHAT_TEMPLATE_MISSING, message, remedy, str(folder / CONFIG))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return time.strftime(pattern)


def _to_json(value: object, **options: Any) -> str:  # noqa: ANN401
    """Return plain JSON. Jinja's own filter would escape HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})
