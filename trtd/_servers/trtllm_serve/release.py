"""What the installed release of trtllm-serve can do, by its own source.

A version number does not tell, since flags come and go between the candidates of one release. The
source is never imported: that would load CUDA and join MPI.
"""

import ast
import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

COMMAND_FILE, _ROUTES_FILE = "commands/serve.py", "serve/openai_server.py"
METRICS_ROUTE = "/prometheus/metrics"


@dataclass(frozen=True, kw_only=True)
class Features:
    """What differs between releases. The defaults work with any, and serve for an unknown one."""

    has_metrics: bool = False  # METRICS_ROUTE, if `return_perf_metrics` is on
    takes_backend: bool = True  # --backend, which is deprecated
    takes_name: bool = False  # --served_model_name
    has_frontends: bool = False  # --num_serve_frontends
    reuses_address: bool = False  # it binds its port with SO_REUSEADDR


def read(package: Path) -> Features:
    """Read it from tensorrt_llm's folder. It blocks."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        return _of_source(*((package / each).read_bytes() for each in (COMMAND_FILE, _ROUTES_FILE)))
    return Features()


@functools.lru_cache(maxsize=2)
def _of_source(command: bytes, routes: bytes) -> Features:
    module = ast.parse(command)
    texts = {each.value for each in ast.walk(module) if isinstance(each, ast.Constant)}
    return Features(
        has_metrics=METRICS_ROUTE.encode() in routes,
        takes_backend="--backend" in texts,
        takes_name="--served_model_name" in texts,
        has_frontends="--num_serve_frontends" in texts,
        reuses_address=_reuses_address(module),
    )


def _reuses_address(module: ast.Module) -> bool:
    """Whether `launch_server` sets the option, or leaves the bind to uvicorn, which does."""
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and node.name == "launch_server":
            used = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
            return "SO_REUSEADDR" in used or "socket" not in used
    return False
