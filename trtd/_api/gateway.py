"""Starts the gateway, for a deployment of this host or for a fixed endpoint."""

import asyncio
import importlib.util
from collections.abc import Callable
from pathlib import Path

from trtd._api import daemons
from trtd._causes import Cause
from trtd._findings import TrtdError, refusal

_EXTRA = ("jinja2", "tokenizers")


class _DaemonLocator:
    """Asks this host's daemon where Triton is."""

    def __init__(self, spec: str | None) -> None:
        daemon = daemons.find(spec)
        self.deployment = daemon.status.deployment
        self._spec, self._client = daemon.status.spec, daemon.client

    def __call__(self) -> tuple[str, int] | None:
        try:
            status = self._client.status()
        except TrtdError:
            daemon = daemons.find(self._spec)
            self._client, status = daemon.client, daemon.status
        if url := status.endpoints.url:
            message = f"The server of {self.deployment} has the OpenAI API itself."
            raise refusal(Cause.GATEWAY_NOT_NEEDED, message, f"Give clients {url}.")
        return (status.endpoints.grpc, status.generation) if status.endpoints.grpc else None


def serve(
    spec: str | None,
    *,
    triton: tuple[str, int] | None,
    tokenizer: Path,
    listen: tuple[str, int],
    model_name: str | None,
    triton_model: str | None,
    max_tokens: int,
    on_ready: Callable[[str, str], None],
) -> None:
    """Serve until a signal comes. `on_ready` gets the URL and the model's name."""
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        message = f"The gateway needs the Python package {missing[0]}."
        remedy = "In trtd's checkout, run: pip install '.[gateway]'"
        raise refusal(Cause.PROGRAM_MISSING, message, remedy)
    from trtd._gateway import run
    from trtd._gateway.completion import GatewaySettings
    from trtd._gateway.head import Locate
    from trtd._gateway.tokenizer import Tokenizer

    loaded = Tokenizer(tokenizer)
    locate: Locate
    if triton:
        place = (f"{triton[0]}:{triton[1]}", 0)
        locate, name = (lambda: place), model_name or tokenizer.resolve().name
    else:
        locate = locator = _DaemonLocator(spec)
        name = model_name or locator.deployment
    settings = GatewaySettings(
        tokenizer=loaded, model_name=name, triton_model=triton_model, max_tokens=max_tokens
    )
    with run.listen(*listen) as listener:
        url = f"http://{listen[0]}:{listener.getsockname()[1]}/v1"
        asyncio.run(run.serve(listener, settings, locate, lambda: on_ready(url, name)))
