"""Speaks to Triton's gRPC port, through no proxy.

Over HTTP, Triton goes on generating for a client that has left. A gRPC call can be cancelled, but
an ensemble does not tell a step that already runs. So its LLM is also asked to stop.
"""

import asyncio
import contextlib
import secrets
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import grpc
import msgspec
from google.protobuf import json_format

from trtd._gateway import inputs
from trtd._gateway.chat import ApiError
from trtd._gateway.inputs import ModelConfig
from trtd._planning.model_facts import Probe
from trtd._servers.triton.health import prober
from trtd._servers.triton.repository import schema

_USUAL_MODELS = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm")
_SERVICE = schema.service()
_METHODS = "/inference.GRPCInferenceService"
_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
]
_SHORT_TIMEOUT = 10  # seconds, for all but an answer
_WITH_STATUS = (("triton_grpc_error", "true"),)  # or a stream's error has only its words
_UNKNOWN_MODEL = "Request for unknown model"
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    grpc.StatusCode.UNKNOWN: HTTPStatus.INTERNAL_SERVER_ERROR,
    grpc.StatusCode.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
}
_LENGTH_BYTES = 4  # before each text of a tensor


@dataclass(frozen=True)
class Output:
    """One response of a model. Only the LLM API model gives a reason."""

    text_output: str
    finish_reason: str | None = None


class Triton:
    """One server, or a load balancer before it."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._open: set[grpc.aio.Channel] = set()
        self._stopping: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def close(self) -> None:
        """End the requests in flight, each with an error."""
        self._is_closed = True
        await asyncio.gather(*(each.close() for each in self._open))

    async def text_model(self, name: str | None) -> ModelConfig:
        """Return the model of that name, or the usual one. A reload may change it at any time."""
        names = (name,) if name else _USUAL_MODELS
        for each in names:
            if (config := await self.config(each)) and config.takes_text:
                return config
        message = (
            f"Triton at {self._endpoint} has no model with the inputs text_input and max_tokens "
            f"among: {', '.join(names)}. Name one with the gateway's --triton-model."
        )
        raise ApiError(HTTPStatus.BAD_GATEWAY, message)

    async def config(self, model: str) -> ModelConfig | None:
        request = _SERVICE.ModelConfigRequest(name=model).SerializeToString()
        async with self._channel() as channel:
            ask = channel.unary_unary(f"{_METHODS}/ModelConfig")
            try:
                answer = await ask(request, timeout=_SHORT_TIMEOUT)
            except grpc.RpcError as error:
                if _UNKNOWN_MODEL in (error.details() or ""):
                    return None
                raise self._failure(error, has_begun=False) from error
        config = _SERVICE.ModelConfigResponse.FromString(answer).config
        fields = json_format.MessageToDict(config, preserving_proto_field_name=True)
        return msgspec.convert(fields, ModelConfig, strict=False)  # that has dims as texts

    async def generate(
        self, model: ModelConfig, values: Mapping[str, Any]
    ) -> AsyncGenerator[Output]:
        """Yield the responses. Closing this cancels the request."""
        request_id = str(1 + secrets.randbits(62))  # old backends take only a number above 0
        try:
            async with contextlib.aclosing(self._infer(model, values, request_id)) as responses:
                async for response in responses:
                    yield self._output(response)
        except (GeneratorExit, asyncio.CancelledError):
            stopping = asyncio.create_task(self._stop_steps(model, request_id))
            self._stopping.add(stopping)
            stopping.add_done_callback(self._stopping.remove)
            raise

    async def _stop_steps(self, model: ModelConfig, request_id: str) -> None:
        with contextlib.suppress(ApiError):  # nobody is left to tell
            for step in model.ensemble_scheduling.step:
                config = await self.config(step.model_name)
                if config and (values := inputs.stop_request(config)):
                    async for _ in self._infer(config, values, request_id, _SHORT_TIMEOUT):
                        pass

    async def _infer(
        self,
        model: ModelConfig,
        values: Mapping[str, Any],
        request_id: str,
        limit: int | None = None,
    ) -> AsyncGenerator[Any]:
        request, has_begun = _request(model, values, request_id), False
        async with self._channel() as channel:
            ask = channel.unary_stream(
                f"{_METHODS}/ModelStreamInfer",
                response_deserializer=_SERVICE.ModelStreamInferResponse.FromString,
            )
            try:
                async for response in ask(request, metadata=_WITH_STATUS, timeout=limit):
                    has_begun = True
                    yield response
            except grpc.RpcError as error:
                raise self._failure(error, has_begun=has_begun) from error

    @contextlib.asynccontextmanager
    async def _channel(self) -> AsyncIterator[grpc.aio.Channel]:
        """Give each call its own connection, which a load balancer can send to a new head."""
        cut = ApiError(HTTPStatus.SERVICE_UNAVAILABLE, self._away(has_begun=True))
        if self._is_closed:
            raise cut
        async with grpc.aio.insecure_channel(self._endpoint, _CHANNEL) as channel:
            self._open.add(channel)
            try:
                yield channel
            except asyncio.CancelledError:
                if self._is_closed:  # that is how a call learns of its channel's end
                    raise cut from None
                raise
            finally:
                self._open.remove(channel)

    def _output(self, response: Any) -> Output:  # noqa: ANN401 - its class is made at run time
        if response.error_message:  # from a Triton that gives no status in a stream
            raise ApiError(HTTPStatus.BAD_REQUEST, response.error_message)
        answer = response.infer_response
        texts = {
            tensor.name: _first_text(data)
            for tensor, data in zip(answer.outputs, answer.raw_output_contents, strict=False)
            if tensor.datatype == "BYTES"
        }
        if "text_output" not in texts:
            message = f"The answer from {self._endpoint} is not that of a text model in Triton"
            raise ApiError(HTTPStatus.BAD_GATEWAY, f"{message}: it has no text_output.")
        return Output(texts["text_output"], texts.get("finish_reason"))

    def _failure(self, error: grpc.RpcError, *, has_begun: bool) -> ApiError:
        if status := _STATUSES.get(error.code()):
            return ApiError(status, error.details() or error.code().name)
        message = f"{self._away(has_begun=has_begun)} gRPC says: {error.details()}"
        return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def _away(self, *, has_begun: bool) -> str:
        did = "has broken off its answer" if has_begun else "does not answer"
        return f"Triton at {self._endpoint} {did}. The model may be busy, loading or restarting."


def _request(model: ModelConfig, values: Mapping[str, Any], request_id: str) -> bytes:
    try:
        return prober.request(
            Probe(model=model.name, inputs=inputs.tensors(model, values)), request_id
        )
    except (struct.error, KeyError):
        message = f"A setting does not fit the type of its input in Triton's model {model.name!r}."
        raise ApiError(HTTPStatus.BAD_REQUEST, message) from None


def _first_text(data: bytes) -> str:
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    return data[_LENGTH_BYTES:][:length].decode(errors="replace")
