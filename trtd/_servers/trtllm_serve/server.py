"""trtllm-serve behind the server interface."""

from collections.abc import Callable, Iterable, Mapping, Set

from trtd._aio import in_thread
from trtd._findings import Finding
from trtd._host import process
from trtd._planning.checks.shared_memory import Room
from trtd._planning.layout import Layout
from trtd._planning.model_facts import Needs, ProbeField
from trtd._planning.names import Scratch
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.huggingface.options import Options
from trtd._servers.interface import Installation, RankCommand, VitalProcess
from trtd._servers.openai.metrics import MetricNames
from trtd._servers.openai.server import OpenAiServer
from trtd._servers.tensorrt_llm import nodes
from trtd._servers.tensorrt_llm.fatal_lines import TENSORRT_LLM
from trtd._servers.trtllm_serve import command, installation, options_copy, port, release, settings
from trtd._spec.addresses import listen_address
from trtd._spec.schema import Spec


class TrtllmServeServer(OpenAiServer):
    """One trtllm-serve beside rank 0. The ranks compute in the nodes that its launcher starts."""

    fatal_lines = TENSORRT_LLM
    # Never /metrics: a read of that removes its records, and stalls every stream.
    metric_names = MetricNames(
        route=release.METRICS_ROUTE,
        answers=("trtllm_request_success_total", "request_success_total"),
    )

    def review_settings(self, spec: Spec, options: Options) -> Iterable[Finding]:
        return settings.review(spec, options)

    def probe_fields(self, spec: Spec, options: Options) -> Mapping[str, ProbeField]:
        """Ask for the configured beam width, since the PyTorch backend refuses any other."""
        width = settings.beam_width(spec, options)
        return {"use_beam_search": True, "best_of": width} if width > 1 else {}

    def corrections(
        self, model: HuggingFaceModel, gpus_per_node: int | None
    ) -> tuple[Finding, ...]:
        return tuple(options_copy.corrections(model.options, gpus_per_node))

    def find_program(self, spec: Spec) -> str:
        return installation.find_program(spec)

    def guess_program(self, spec: Spec) -> str:
        return spec.openai.program or installation.USUAL_PROGRAM

    def ports(self, spec: Spec) -> Mapping[int, str]:
        """Leave out a port that the launch will wait for, or each restart would move the head."""
        is_awaited = port.is_lingering(spec.ports.http) and _needs_unused_port(spec)
        return {} if is_awaited else super().ports(spec)

    async def wait_for_ports(self, spec: Spec, host: str, tell: Callable[[Finding], None]) -> None:
        if await in_thread(lambda: _needs_unused_port(spec)):
            await port.wait_for(listen_address(spec, host), spec.ports.http, tell)

    def review_installation(
        self, spec: Spec, model: HuggingFaceModel | None, needs: Needs, env: Mapping[str, str]
    ) -> Installation:
        return installation.review(spec, model, env)

    def review_shared_memory(
        self, spec: Spec, model: HuggingFaceModel | None, room: Room, *, is_head: bool
    ) -> Iterable[Finding]:
        return ()

    def write_files(self, model: HuggingFaceModel, layout: Layout, scratch: Scratch) -> None:
        scratch.temporary.mkdir(mode=0o700)
        options_copy.write(model.options, layout.gpus_per_node, scratch)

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
        installed = installation.installed_release(spec)
        return command.rank_commands(
            spec,
            layout,
            host,
            server=(program, *command.server_arguments(spec, model, layout, installed, scratch)),
            path=installation.own_path(spec),
            scratch=scratch,
            site_variables=site_variables,
        )

    def find_vital_processes(
        self, servers: Mapping[int, int], started: Mapping[int, int]
    ) -> list[VitalProcess]:
        return list(nodes.find(started, process.children_by_parent()))


def _needs_unused_port(spec: Spec) -> bool:
    return not installation.installed_release(spec).reuses_address
