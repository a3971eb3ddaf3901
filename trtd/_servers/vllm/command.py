"""The `vllm serve` command of each host."""

from collections.abc import Iterator, Set
from pathlib import Path

from trtd._planning.layout import Layout
from trtd._planning.names import Scratch
from trtd._servers import rank_settings
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.interface import RankCommand
from trtd._servers.vllm import settings
from trtd._spec import hostlist
from trtd._spec.addresses import listen_address
from trtd._spec.schema import MAX_SLOTS, Spec

# Without a timeout, SIGTERM drops the requests in flight. The head keeps the real deadline, so that
# a reload can change it. vLLM hands this one to poll(), which cannot wait for 25 days.
_SHUTDOWN_TIMEOUT = 20 * 24 * 3600
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1"}  # or it reports to its makers


def options_copy(scratch: Scratch) -> Path:
    return scratch.folder / "options.yaml"


def host_command(
    spec: Spec,
    model: HuggingFaceModel,
    layout: Layout,
    host: str,
    *,
    program: str,
    scratch: Scratch,
    site_variables: Set[str],
) -> RankCommand:
    placement = layout.placement(host)
    defaults = {name: value for name, value in _DEFAULTS.items() if name not in site_variables}
    is_head = host == layout.head
    # A host without rank 0 refuses to start if it is asked for any API servers.
    has_count = not is_head and settings.has(spec, model.options, "api-server-count")
    return RankCommand(
        rank=placement.first_rank,
        host=host,
        argv=(
            *(program, "serve", model.location),
            # vLLM ignores the file if its path follows an equals sign.
            *(("--config", str(options_copy(scratch))) if model.options.values else ()),
            *_model_flags(spec, model),
            *_gang_flags(spec, layout, host),
            *(_head_flags(spec, host) if is_head else ("--headless",)),
            *spec.server_args,
            *(("--api-server-count=0",) if has_count else ()),
        ),
        env=defaults | rank_settings.environment(spec, placement, site_variables),
        cpus=(),  # all of the host's ranks would share them. vLLM's --numa-bind binds each
        behind_llm_api_launcher=False,
    )


def _model_flags(spec: Spec, model: HuggingFaceModel) -> Iterator[str]:
    if not settings.has(spec, model.options, "served-model-name"):  # which may add other names
        yield f"--served-model-name={model.name}"
    yield f"--tensor-parallel-size={model.shape.tp}"
    yield f"--pipeline-parallel-size={model.shape.pp}"
    if model.expert_parallel > 1:
        yield "--enable-expert-parallel"


def _gang_flags(spec: Spec, layout: Layout, host: str) -> Iterator[str]:
    if layout.shape.world_size > 1:
        yield "--distributed-executor-backend=mp"
    if len(layout.hosts) > 1:
        yield f"--nnodes={len(layout.hosts)}"
        yield f"--node-rank={layout.hosts.index(host)}"
        yield f"--master-addr={hostlist.without_localhost(layout.head)}"
        yield f"--master-port={master_port(spec, layout.head)}"


def master_port(spec: Spec, head: str) -> int:
    """Return the port at which the hosts meet, which vLLM binds on every address.

    Heads of replicas on loopback share a machine, so each takes a different one of MPI's ports.
    """
    if spec.copy is None or not hostlist.is_loopback(head):
        return spec.ports.master
    span = range(spec.ports.mpi_control.start, spec.ports.mpi_data.stop)
    number = int(hostlist.without_localhost(head).rpartition(".")[2])
    return span[(number * MAX_SLOTS + spec.ports.slot) % len(span)]


def _head_flags(spec: Spec, host: str) -> tuple[str, ...]:
    return (
        f"--host={listen_address(spec, host)}",
        f"--port={spec.ports.http}",
        f"--shutdown-timeout={_SHUTDOWN_TIMEOUT}",
    )
