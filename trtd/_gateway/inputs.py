"""Turns a chat into the inputs of NVIDIA's ensemble, its BLS or its LLM API model."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec

from trtd._gateway.chat import ApiError, Chat
from trtd._planning.model_facts import Tensor

STOP_WORDS = "stop_words"
# Each value goes to the first of these inputs that the model has. The LLM API model's input for
# stop words is left out: it hands them on as bytes, where the LLM API takes text.
_INPUTS = {
    "prompt": ("text_input",),
    "max_tokens": ("max_tokens", "sampling_param_max_tokens"),
    "stream": ("stream", "streaming"),
    "stop": (STOP_WORDS,),
    "end_id": ("end_id",),
    "exclude_prompt": ("exclude_input_in_output", "sampling_param_exclude_input_from_output"),
    "finish_reason": ("return_finish_reason",),
    "temperature": ("temperature", "sampling_param_temperature"),
    "top_p": ("top_p", "sampling_param_top_p"),
    "top_k": ("top_k", "sampling_param_top_k"),
    "seed": ("seed", "random_seed", "sampling_param_seed"),
    "presence_penalty": ("presence_penalty", "sampling_param_presence_penalty"),
    "frequency_penalty": ("frequency_penalty", "sampling_param_frequency_penalty"),
    "repetition_penalty": ("repetition_penalty", "sampling_param_repetition_penalty"),
}
# The settings that are refused if the model has no input for them, unless they have these values.
_NEUTRAL = {
    "temperature": 0,
    "top_p": 1,
    "top_k": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}


class _Input(msgspec.Struct):
    name: str
    optional: bool = False
    data_type: str = ""
    dims: list[int] = []


class _Step(msgspec.Struct):
    model_name: str


class _Ensemble(msgspec.Struct):
    step: list[_Step] = []


class _Policy(msgspec.Struct):
    decoupled: bool = False


class ModelConfig(msgspec.Struct, kw_only=True):
    """What Triton says of a loaded model."""

    name: str
    max_batch_size: int = 0
    input: list[_Input] = []
    parameters: dict[str, dict[str, str]] = {}
    model_transaction_policy: _Policy = msgspec.field(default_factory=_Policy)
    ensemble_scheduling: _Ensemble = msgspec.field(default_factory=_Ensemble)

    def input_for(self, value: str) -> str | None:
        names = {each.name for each in self.input}
        return next((name for name in _INPUTS[value] if name in names), None)

    def parameter(self, name: str) -> str:
        return self.parameters.get(name, {}).get("string_value", "").lower()

    @property
    def takes_text(self) -> bool:
        return bool(self.input_for("prompt") and self.input_for("max_tokens"))

    @property
    def is_llm_api(self) -> bool:
        return self.input_for("max_tokens") == "sampling_param_max_tokens"

    @property
    def accumulates(self) -> bool:
        """Whether each response of a stream holds all the text so far."""
        return self.is_llm_api or self.parameter("accumulate_tokens") in ("true", "yes", "1", "t")

    @property
    def adds_special_tokens(self) -> bool:
        """Whether a preprocessing model adds them, as it does by default."""
        return self.parameter("add_special_tokens") not in ("false", "0", "f", "n", "no")


def should_stream(chat: Chat, model: ModelConfig) -> bool:
    """Whether to ask Triton for a stream.

    The ensemble decodes each response alone, which can lose spaces and split characters, so a
    whole chat is asked for whole. But the LLM API model is not sent the stop words, and only a
    stream lets its answer end at one.
    """
    can = model.model_transaction_policy.decoupled and model.input_for("stream")
    return bool(can and (chat.stream or (chat.stop_words and model.is_llm_api)))


def sampling(chat: Chat, model: ModelConfig, random_seed: int) -> dict[str, float]:
    """Return the settings that make TensorRT-LLM sample as an OpenAI client expects."""
    given = {name: value for name in _NEUTRAL if (value := getattr(chat, name)) is not None}
    for name, value in given.items():
        if value != _NEUTRAL[name] and not model.input_for(name):
            message = f"Triton's model {model.name!r} has no input for `{name}`. Leave it out."
            raise ApiError(HTTPStatus.BAD_REQUEST, message, name)
    if chat.temperature == 0:  # which some releases refuse
        return {k: v for k, v in given.items() if k not in ("temperature", "top_p")} | {"top_k": 1}
    if not given.keys() & {"temperature", "top_p", "top_k"}:
        return given
    # An engine is greedy without a top_p or top_k, and has one fixed seed unless it is given one.
    seed = random_seed if chat.seed is None else chat.seed % (1 << 64)
    return {"top_p": 1.0, **given, "seed": seed}


def request(model: ModelConfig, values: Mapping[str, object]) -> dict[str, Any]:
    """Return those values that the model takes, by the names of its inputs."""
    required = {each.name for each in model.input if not each.optional}
    body: dict[str, Any] = dict.fromkeys(required & {"bad_words", STOP_WORDS}, "")
    for key, value in {**values, "exclude_prompt": True, "finish_reason": True}.items():
        if (name := model.input_for(key)) and value not in (None, []):
            body[name] = value
    return body


def stop_request(model: ModelConfig) -> dict[str, Any] | None:
    """Return the inputs that make TensorRT-LLM's backend drop a request. None for other models."""
    if not {"input_ids", "stop"} <= {each.name for each in model.input}:
        return None
    return {"input_ids": 0, "input_lengths": 0, "request_output_len": 0, "stop": True}


def tensors(model: ModelConfig, values: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """Return each value, or list of them, as a batch of one in its input's type."""

    def tensor(described: _Input) -> Tensor:
        value = values[described.name]
        listed = tuple(value) if isinstance(value, list) else (value,)
        dimensions = len(described.dims) + (model.max_batch_size > 0)
        return Tensor(
            name=described.name,
            datatype=described.data_type.removeprefix("TYPE_").replace("STRING", "BYTES"),
            shape=(*[1] * (dimensions - 1), len(listed)),
            values=listed,
        )

    return tuple(tensor(each) for each in model.input if each.name in values)
