"""The OpenAI API's routes, and the shapes of their answers."""

import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from http import HTTPStatus

from aiohttp import typedefs, web

from trtd._gateway import chat
from trtd._gateway.chat import ApiError
from trtd._gateway.completion import Completion, GatewaySettings
from trtd._gateway.head import HeadFollower
from trtd._sizes import MIB
from trtd._words import quoted

_MAX_REQUEST_BYTES = 16 * MIB


def application(settings: GatewaySettings, head: HeadFollower) -> web.Application:
    routes = _Routes(settings, head)
    made = web.Application(middlewares=[_errors_as_json], client_max_size=_MAX_REQUEST_BYTES)
    made.router.add_get("/v1/models", routes.models)
    made.router.add_get("/v1/models/{name:.+}", routes.models)
    made.router.add_post("/v1/chat/completions", routes.chat)
    return made


@web.middleware
async def _errors_as_json(request: web.Request, handler: typedefs.Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        failure = error
    except web.HTTPRequestEntityTooLarge as error:
        failure = ApiError(error.status, f"A request may have {_MAX_REQUEST_BYTES // MIB} MiB.")
    except web.HTTPClientError as error:
        routes = "The gateway has GET /v1/models and POST /v1/chat/completions."
        failure = ApiError(error.status, f"{error.reason}. {routes}")
    except web.RequestPayloadError:
        failure = ApiError(HTTPStatus.BAD_REQUEST, "The request's body cannot be read.")
    return web.json_response(failure.body(), status=failure.status)


class _Routes:
    def __init__(self, settings: GatewaySettings, head: HeadFollower) -> None:
        self._settings = settings
        self._head = head
        self._started = int(time.time())

    async def models(self, request: web.Request) -> web.Response:
        """Name the model only while Triton has it, so that a load balancer can check this route."""
        if name := request.match_info.get("name"):
            self._require_name(name)
        await self._head.triton.text_model(self._settings.triton_model)
        model = {
            "id": self._settings.model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "trtd",
        }
        return web.json_response(model if name else {"object": "list", "data": [model]})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        asked = chat.parse(await request.read())
        self._require_name(asked.model)
        completion = Completion(asked, self._settings, self._head.triton)
        common: dict[str, object] = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if asked.stream else "chat.completion",
            "created": int(time.time()),
            "model": asked.model,
        }
        async with contextlib.aclosing(completion.pieces()) as pieces:
            if asked.stream:
                with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
                first = await anext(pieces)  # until then, an error can have its own status
                chunks = _chunks(completion, first, pieces, with_usage=with_usage)
                return await _stream(request, common, chunks)
            message = {"role": "assistant", "content": "".join([each async for each in pieces])}
        choice = {"index": 0, "message": message, "finish_reason": completion.finish_reason}
        return web.json_response({**common, "choices": [choice], "usage": completion.usage})

    def _require_name(self, name: str) -> None:
        if name != self._settings.model_name:
            message = f"There is no model {quoted(name)}. Ask for {self._settings.model_name!r}."
            raise ApiError(HTTPStatus.NOT_FOUND, message, "model")


async def _chunks(
    completion: Completion, first: str, pieces: AsyncIterator[str], *, with_usage: bool
) -> AsyncIterator[dict[str, object]]:
    def chunk(delta: dict[str, str], reason: str | None = None) -> dict[str, object]:
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    yield chunk({"role": "assistant", "content": first})
    async for piece in pieces:
        if piece:
            yield chunk({"content": piece})
    yield chunk({}, completion.finish_reason)
    if with_usage:
        yield {"choices": [], "usage": completion.usage}


async def _stream(
    request: web.Request, common: dict[str, object], chunks: AsyncIterator[dict[str, object]]
) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)
    with contextlib.suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        try:
            async for chunk in chunks:
                await response.write(f"data: {json.dumps(common | chunk)}\n\n".encode())
            last = "[DONE]"
        except ApiError as error:
            last = json.dumps(error.body())
        await response.write(f"data: {last}\n\n".encode())
    return response
