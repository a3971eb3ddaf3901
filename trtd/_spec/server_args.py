"""The flags of tritonserver that a spec may not pass, because trtd depends on them."""

import re
from collections.abc import Iterable, Iterator

from trtd._spec.text import USE_UTF8, fits_locale, quoted

# With the spec's key to use instead, where there is one.
_OWN_FLAGS = {
    "--model-repository": "model_repository",
    "--model-store": "model_repository",
    "--http-port": "http_port",
    "--grpc-port": "grpc_port",
    "--metrics-port": "metrics_port",
    "--http-address": "listen_address",
    "--grpc-address": "listen_address",
    "--metrics-address": "listen_address",
    "--exit-timeout-secs": "stop_timeout",
    "--allow-http": None,
    "--allow-grpc": None,
    "--allow-metrics": None,
    "--model-control-mode": None,
    "--load-model": None,
    "--exit-on-error": None,
    "--reuse-http-port": None,
    "--reuse-grpc-port": None,
    "--model-config-name": None,
}
_TLS_FLAGS = ("--grpc-use-ssl", "--grpc-use-ssl-mutual")


def refusals(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A message and a remedy for each argument that cannot be passed on."""
    for argument in arguments:
        flag = re.split(r"[=\s]", argument.strip())[0]
        # Triton takes any unique start of a flag for the flag.
        meant = [
            known for known in (*_OWN_FLAGS, *_TLS_FLAGS) if flag[2:] and known.startswith(flag)
        ]
        if meant and meant[0] in _TLS_FLAGS:
            yield (
                f"`server_args` has {flag}, but trtd's probe speaks gRPC in plain text.",
                "Remove it, and end TLS in a proxy in front of the server.",
            )
        elif meant:
            key = _OWN_FLAGS[meant[0]]
            yield (
                f"`server_args` has {flag}, which trtd must control.",
                f"Remove it, and use `{key}` in the spec." if key else "Remove it.",
            )
        elif "shm-region-prefix-name" in argument:
            yield (
                "`server_args` has shm-region-prefix-name, which trtd sets for each rank.",
                "Remove that --backend-config.",
            )
        elif "\0" in argument:
            yield "An item of `server_args` holds a NUL character.", "Remove the character."
        elif not fits_locale(argument):
            yield "An item of `server_args` has letters that this locale lacks.", USE_UTF8
        elif re.match(r"\s+--|--[\w-]+\s|--.*\s--[a-z]", argument):
            yield (
                f"The item of `server_args` with {quoted(flag)} has blanks between arguments, "
                "but each item reaches the server as one argument.",
                'Give each flag an item of its own, as in ["--log-verbose=1", "--log-info=true"].',
            )
