"""vLLM behind the server interface."""

from collections.abc import Iterable, Mapping, Sequence, Set

from trtd._aio import Tasks, in_thread
from trtd._findings import Finding
from trtd._host.process import Process
from trtd._planning.checks import shared_memory
from trtd._planning.layout import Layout
from trtd._planning.model_facts import Needs, ProbeField, Shape
from trtd._planning.names import Scratch
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.huggingface.options import Options
from trtd._servers.interface import HeldConnections, Installation, RankCommand, VitalProcess, Worker
from trtd._servers.openai import drain
from trtd._servers.openai.metrics import MetricNames
from trtd._servers.openai.server import OpenAiServer
from trtd._servers.openai.watcher import OpenAiWatcher
from trtd._servers.vllm import command, installation, log_lines, processes, settings
from trtd._sizes import MIB
from trtd._spec import hostlist
from trtd._spec.schema import Spec

_QUEUE_BYTES = 160 * MIB  # vLLM does not start unless its queue to the workers would fit
_QUEUE_VARIABLE = "VLLM_MQ_MAX_CHUNK_BYTES_MB"


class VllmServer(OpenAiServer):
    """One `vllm serve` for each host, which starts a worker for each of the host's ranks."""

    address_variable = settings.ADDRESS_VARIABLE
    key_variable = settings.KEY_VARIABLE
    fatal_lines = log_lines.FATAL_LINES
    # Python's shared memory and semaphores, the CPU build's buffers, and the multimodal cache.
    stray_files = ("psm_*", "sem.mp-*", "*-cpushm*", "VLLM_OBJECT_STORAGE_SHM_BUFFER_*")
    metric_names = MetricNames(
        route="/metrics",
        tokens=("vllm:generation_tokens_total",),
        answers=("vllm:request_success_total",),
        requests=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    )

    def review_settings(self, spec: Spec, options: Options) -> Iterable[Finding]:
        return settings.review(spec, options)

    def probe_fields(self, spec: Spec, options: Options) -> Mapping[str, ProbeField]:
        return {}

    def corrections(
        self, model: HuggingFaceModel, gpus_per_node: int | None
    ) -> tuple[Finding, ...]:
        return ()

    def find_program(self, spec: Spec) -> str:
        return installation.find_program(spec)

    def guess_program(self, spec: Spec) -> str:
        return spec.openai.program or installation.USUAL_PROGRAM

    def ports(self, spec: Spec) -> Mapping[int, str]:
        ports = dict(super().ports(spec))
        # It is bound on every address, so hosts on loopback would find their own head there.
        if len(spec.hosts) > 1 and not any(map(hostlist.is_loopback, spec.hosts)):
            ports[spec.ports.master] = "vLLM's master port"
        return ports

    def review_installation(
        self, spec: Spec, model: HuggingFaceModel | None, needs: Needs, env: Mapping[str, str]
    ) -> Installation:
        return installation.review(spec, env)

    def review_shared_memory(
        self, spec: Spec, model: HuggingFaceModel | None, room: shared_memory.Room, *, is_head: bool
    ) -> Iterable[Finding]:
        has_workers = model is not None and model.shape.world_size > 1
        queues = int(is_head and has_workers and _QUEUE_VARIABLE not in spec.env)
        return shared_memory.required(room, queues, _QUEUE_BYTES)

    def write_files(self, model: HuggingFaceModel, layout: Layout, scratch: Scratch) -> None:
        if model.options.values:
            command.options_copy(scratch).write_text(model.options.text, encoding="utf-8")

    def commands(
        self,
        spec: Spec,
        model: HuggingFaceModel,
        layout: Layout,
        host: str,
        *,
        program: str,
        scratch: Scratch,
        site_variables: Set[str],
    ) -> tuple[RankCommand, ...]:
        own = command.host_command(
            spec,
            model,
            layout,
            host,
            program=program,
            scratch=scratch,
            site_variables=site_variables,
        )
        return (own,)

    async def drain(
        self,
        spec: Spec,
        server: Process,
        watcher: OpenAiWatcher,
        tasks: Tasks,
        held: HeldConnections,
    ) -> None:
        """With several API servers, wait for the clients first: SIGTERM would fail them."""
        if await in_thread(lambda: processes.has_api_servers(server.pid)):
            await drain.until_no_client(server, watcher)
        await super().drain(spec, server, watcher, tasks, held)

    def find_vital_processes(
        self, servers: Mapping[int, int], started: Mapping[int, int]
    ) -> list[VitalProcess]:
        return processes.engine_cores(servers)

    def find_workers(self, server: int, shape: Shape) -> list[Worker]:
        return processes.workers(server, shape)

    def logged_worker_death(self, lines: Sequence[str]) -> tuple[int, int] | None:
        return log_lines.first_worker_death(lines)
