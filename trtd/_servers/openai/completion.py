"""The probe as a request to /v1/completions, and what its answer means."""

from http import HTTPStatus

import msgspec

from trtd._planning.model_facts import Probe
from trtd._servers import probe_rules
from trtd._servers.interface import ProbeError
from trtd._servers.openai.metrics import ANSWERED

ROUTE = "/v1/completions"  # unlike a chat, it needs no template


class FullQueueError(ProbeError):
    """The server has refused the probe because it has too many requests."""


class FailedAnswerError(ProbeError):
    """The server has taken the probe and failed at it, as it may do at every client's answer."""


class _Choice(msgspec.Struct):
    text: str = ""
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


def request(probe: Probe, number: int) -> dict[str, object]:
    """Return the request's body. With a new number as each prompt, no cache knows its answer."""
    return {"model": probe.model, "prompt": str(number), "max_tokens": 1, **dict(probe.fields)}


def require_token(status: int, body: bytes) -> None:
    """Raise a ProbeError unless the answer has a token. The end of a text is one, though empty."""
    if status != HTTPStatus.OK:
        text = f"HTTP {status}: {_message(body)}".removesuffix(": ")
        if status == HTTPStatus.TOO_MANY_REQUESTS or probe_rules.is_full_queue(text):
            raise FullQueueError(text)
        is_internal = status == HTTPStatus.INTERNAL_SERVER_ERROR
        raise (FailedAnswerError if is_internal else ProbeError)(text)
    try:
        choices = msgspec.json.decode(body, type=_Completion).choices
    except (ValueError, RecursionError):
        choices = []
    if not any(each.text or each.finish_reason in ANSWERED for each in choices):
        raise FailedAnswerError(f"The answer has no token: {_message(body)}")


def _message(body: bytes) -> str:
    """Return an error's own words, from any of the forms that the servers have given it."""
    try:
        parsed = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        parsed = None
    match parsed:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
            return text
    return body.decode(errors="replace").strip()
