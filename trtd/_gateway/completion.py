"""One chat, from its messages to its text, finish reason and usage."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from trtd._gateway import inputs
from trtd._gateway.answer import AnswerText, without_echo
from trtd._gateway.chat import ApiError, Chat
from trtd._gateway.tokenizer import Tokenizer
from trtd._gateway.triton import Output, Triton


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    """What the operator has chosen."""

    tokenizer: Tokenizer
    model_name: str  # what clients call it
    triton_model: str | None  # None stands for the usual one
    max_tokens: int  # for a chat that sets none


class Completion:
    """Yields an answer's text. `finish_reason` and `usage` are set once it has ended."""

    def __init__(self, chat: Chat, settings: GatewaySettings, triton: Triton) -> None:
        self.finish_reason = "stop"
        self.usage: dict[str, int] = {}
        self._chat = chat
        self._settings = settings
        self._tokenizer = settings.tokenizer
        self._triton = triton
        self._limit = chat.max_completion_tokens or chat.max_tokens or settings.max_tokens

    async def pieces(self) -> AsyncGenerator[str]:
        """Yield once for each of Triton's responses and once at the end, even an empty string."""
        chat, tokenizer = self._chat, self._tokenizer
        prompt = await asyncio.to_thread(tokenizer.template.render, chat.conversation)
        model = await self._triton.text_model(self._settings.triton_model)
        stream = inputs.should_stream(chat, model)
        may_echo = not (stream or model.input_for("exclude_prompt"))
        body = await self._request(model, prompt, stream=stream)
        answer = AnswerText([*chat.stop_words, *tokenizer.ends], accumulates=model.accumulates)
        reason = None
        async with contextlib.aclosing(self._outputs(model, body)) as outputs:
            async for output in outputs:
                text, reason = output.text_output, output.finish_reason
                if may_echo:
                    text = without_echo(text, await asyncio.to_thread(tokenizer.echoes, prompt))
                yield answer.add(text)
                if answer.has_stopped:
                    break
        yield answer.rest()
        await asyncio.to_thread(self._count, prompt, answer, reason)

    async def _request(
        self, model: inputs.ModelConfig, prompt: str, *, stream: bool
    ) -> dict[str, Any]:
        shorter = self._tokenizer.without_added_start(prompt)
        if shorter != prompt:
            first_step = None if model.is_llm_api else await self._triton.config("preprocessing")
            if first_step is None or first_step.adds_special_tokens:
                prompt = shorter
        values = {
            "prompt": prompt,
            "max_tokens": self._limit,
            "stream": stream,
            "stop": [*self._chat.stop_words, *self._tokenizer.other_ends],
            "end_id": self._tokenizer.end_id,
            **inputs.sampling(self._chat, model, secrets.randbits(63)),
        }
        return inputs.request(model, values)

    async def _outputs(
        self, model: inputs.ModelConfig, body: dict[str, Any]
    ) -> AsyncGenerator[Output]:
        """Yield the responses. If the model refuses stop words, ask again without them."""
        has_begun = False
        while True:
            try:
                asked = self._triton.generate(model, body)
                async with contextlib.aclosing(asked) as outputs:
                    async for output in outputs:
                        has_begun = True
                        yield output
                return
            except ApiError as error:
                is_refused = body.get(inputs.STOP_WORDS) and inputs.STOP_WORDS in str(error)
                if has_begun or not is_refused:
                    raise
                body = {**body, inputs.STOP_WORDS: ""}

    def _count(self, prompt: str, answer: AnswerText, reason: str | None) -> None:
        """Set the usage and the finish reason. Triton gives no counts, so the text is encoded."""
        asked, made = self._tokenizer.count(prompt), self._tokenizer.count(answer.text)
        if not answer.has_stopped:
            made = max(made, answer.pieces)
            if reason == "length" or (reason != "stop" and made >= self._limit):
                self.finish_reason, made = "length", self._limit
        made = min(made, self._limit)
        self.usage = {
            "prompt_tokens": asked,
            "completion_tokens": made,
            "total_tokens": asked + made,
        }
