"""The command of each rank. All get the same, and the launcher runs the server only in rank 0."""

from collections.abc import Iterator, Mapping, Set

from trtd._planning.layout import Layout
from trtd._planning.names import Scratch
from trtd._servers import rank_settings
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.interface import RankCommand
from trtd._servers.tensorrt_llm import variables
from trtd._servers.trtllm_serve import options_copy, settings
from trtd._servers.trtllm_serve.release import Features
from trtd._spec.addresses import listen_address
from trtd._spec.schema import Spec


def server_arguments(
    spec: Spec, model: HuggingFaceModel, layout: Layout, release: Features, scratch: Scratch
) -> tuple[str, ...]:
    """Return all that follows the server's program. Only the short flags are in every release."""
    copy = options_copy.path(scratch, with_metrics=release.has_metrics)
    return (
        model.location,
        f"--host={listen_address(spec, layout.head)}",
        f"--port={spec.ports.http}",
        f"--tp_size={model.shape.tp}",
        f"--pp_size={model.shape.pp}",
        *([f"--ep_size={model.expert_parallel}"] if model.expert_parallel > 1 else []),
        f"--extra_llm_api_options={copy}",
        *([f"--served_model_name={model.name}"] if release.takes_name else []),
        *_default_flags(spec, model, release),
        *spec.server_args,
    )


def rank_commands(
    spec: Spec,
    layout: Layout,
    host: str,
    *,
    server: tuple[str, ...],
    path: Mapping[str, str],
    scratch: Scratch,
    site_variables: Set[str],
) -> tuple[RankCommand, ...]:
    """Return the commands that put `server` behind the launcher. `path` may set their PATH."""
    placement = layout.placement(host)
    defaults = {
        **variables.for_llm_api(layout, placement, scratch),
        "TRTLLM_NO_USAGE_STATS": "1",  # or it reports to its makers
        # A killed server would leave a folder of counters in TMPDIR.
        "PROMETHEUS_MULTIPROC_DIR": str(scratch.temporary),
    }
    env = {name: value for name, value in defaults.items() if name not in site_variables}
    env |= {**rank_settings.environment(spec, placement, site_variables), **path}
    return tuple(
        RankCommand(
            rank=rank,
            host=host,
            argv=(spec.llmapi_launcher, *server),
            env=env,
            cpus=rank_settings.near_cpus(layout, placement, rank),
            behind_llm_api_launcher=rank == 0,
        )
        for rank in placement.ranks
    )


def _default_flags(spec: Spec, model: HuggingFaceModel, release: Features) -> Iterator[str]:
    """Yield the defaults that the user has not set. In some releases a flag beats the file."""
    defaults = {}
    if release.takes_backend:
        defaults["backend"] = "pytorch"  # 0.20 would first build an engine
    if release.has_frontends:
        defaults["num_serve_frontends"] = "1"  # SIGTERM drains only the first
    for name, value in defaults.items():
        if not settings.named(spec, model.options, name):
            yield f"--{name}={value}"
