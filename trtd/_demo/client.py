"""Clients of the demo's model."""

import contextlib
import http.client
import json
import threading
from collections.abc import Callable, Iterator

from trtd._causes import Cause
from trtd._findings import Finding, TrtdError

_TIMEOUT = 120.0


def stream_answer(endpoint: str, prompt: str, tokens: int) -> Iterator[str]:
    body = json.dumps({"text_input": prompt, "max_tokens": tokens, "stream": True})
    try:
        with contextlib.closing(http.client.HTTPConnection(endpoint, timeout=_TIMEOUT)) as server:
            server.request("POST", "/v2/models/ensemble/generate_stream", body)
            response = server.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise _failure(endpoint, f"{response.status} {response.reason}")
            for line in filter(bytes.strip, response):
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise _failure(endpoint, event["error"])
                yield event["text_output"]
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _failure(endpoint, str(error)) from error


class SteadyClient:
    """Asks for one answer after another during a `with` block, with no pause and no retry.

    A request has failed unless it brings the whole of the `expected` answer.
    """

    def __init__(
        self, endpoint: Callable[[], str], prompt: str, tokens: int, expected: str
    ) -> None:
        self.requests = 0
        self.failures: list[Finding] = []
        self._endpoint = endpoint
        self._question = prompt, tokens
        self._expected = expected
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_asking, daemon=True)

    def __enter__(self) -> "SteadyClient":
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_over.set()
        if kind is None:  # else nobody reads the counts
            self._thread.join()

    def _keep_asking(self) -> None:
        while not self._is_over.is_set():
            self.requests += 1
            try:
                endpoint = self._endpoint()
                if "".join(stream_answer(endpoint, *self._question)) != self._expected:
                    raise _failure(endpoint, "the answer is not the whole one")
            except TrtdError as error:
                self.failures.append(error.findings[0])


def _failure(endpoint: str, reason: str) -> TrtdError:
    message = f"The request has failed: {reason}."
    remedy = "Run the demo with --dir, and read the logs there."
    return TrtdError(
        Finding(cause=Cause.DEMO_FAILED, where=endpoint, message=message, remedy=remedy)
    )
