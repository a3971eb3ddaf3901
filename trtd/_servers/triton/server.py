"""Triton behind the server interface."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from pathlib import Path

from trtd._aio import Tasks
from trtd._core.targets import ModelSource
from trtd._core.view import Endpoints
from trtd._findings import Finding
from trtd._host import process, procfs
from trtd._host.process import Process
from trtd._planning.checks.shared_memory import Room
from trtd._planning.layout import Layout
from trtd._planning.model_facts import Needs, Shape
from trtd._planning.names import Scratch
from trtd._servers.interface import (
    HeldConnections,
    Installation,
    Prober,
    RankCommand,
    Server,
    VitalProcess,
)
from trtd._servers.snapshot import ModelOutline, ModelSnapshot
from trtd._servers.tensorrt_llm import nodes
from trtd._servers.tensorrt_llm.fatal_lines import TENSORRT_LLM
from trtd._servers.triton import command, drain, empty_folders, installation
from trtd._servers.triton.health.watcher import TritonWatcher, outline_of, prober_class
from trtd._servers.triton.repository import engine, overlay, revision
from trtd._servers.triton.repository.model import Model, model_of
from trtd._servers.triton.repository.needs import needs_of
from trtd._spec.schema import Spec

_STUB_NAME = "triton_python_b"  # triton_python_backend_stub, as the kernel shortens it


class TritonServer(Server[Model, TritonWatcher]):
    """One tritonserver for each rank. Rank 0 loads the whole repository and takes the requests."""

    fatal_lines = TENSORRT_LLM

    def read_model(
        self, spec: Spec, review_shape: Callable[[Shape], Iterable[Finding]] = lambda _: ()
    ) -> Model:
        return model_of(spec, review_shape)

    def take_snapshot(self, spec: Spec, source: ModelSource | None = None) -> ModelSnapshot:
        engines = None
        if source:
            spec = _leading_to(source, spec)
            engines = {key: Path(os.fsdecode(folder)) for key, folder in source.engines}
        model = model_of(spec, engine_folders=engines)
        return ModelSnapshot(
            spec=spec,
            model=model,
            contents=revision.contents_of(model),
            needs=needs_of(model),
            source=_source_of(spec, model),
        )

    def review_copy(self, model: Model) -> Iterable[Finding]:
        return [finding for each in model.engines for finding in engine.review_sizes(each)]

    def corrections(self, model: Model, gpus_per_node: int | None) -> tuple[Finding, ...]:
        return overlay.corrections(model, gpus_per_node)

    def find_program(self, spec: Spec) -> str:
        return installation.find_server(spec)

    def guess_program(self, spec: Spec) -> str:
        return spec.tritonserver or installation.USUAL_SERVER

    def ports(self, spec: Spec) -> Mapping[int, str]:
        ports = spec.ports
        return {ports.http: "HTTP", ports.grpc: "gRPC", ports.metrics: "Triton's metrics"}

    def review_installation(
        self, spec: Spec, model: Model | None, needs: Needs, env: Mapping[str, str]
    ) -> Installation:
        return installation.review(spec, model, needs, env)

    def review_shared_memory(
        self, spec: Spec, model: Model | None, room: Room, *, is_head: bool
    ) -> Iterable[Finding]:
        return installation.review_shared_memory(spec, model, room, is_head=is_head)

    def write_files(self, model: Model, layout: Layout, scratch: Scratch) -> None:
        overlay.write_overlay(model, layout.gpus_per_node, scratch.overlay)

    def commands(
        self,
        spec: Spec,
        model: Model,
        layout: Layout,
        host: str,
        *,
        program: str,
        scratch: Scratch,
        site_variables: Set[str],
    ) -> tuple[RankCommand, ...]:
        return command.rank_commands(
            spec,
            layout,
            host,
            model=model.name,
            program=program,
            scratch=scratch,
            site_variables=site_variables,
        )

    def find_vital_processes(
        self, servers: Mapping[int, int], started: Mapping[int, int]
    ) -> list[VitalProcess]:
        """Return the stubs that run the Python models, and the LLM API's nodes."""
        children = process.children_by_parent()
        stubs = (
            VitalProcess(rank, server, pid, _model_of_stub(pid))
            for rank, server in servers.items()
            for pid in children.get(server, ())
            if procfs.read(pid, "comm").strip() == _STUB_NAME
        )
        return [*stubs, *nodes.find(started, children)]

    def remove_leftovers(self) -> None:
        empty_folders.remove_abandoned()

    def outline(self, model: Model) -> ModelOutline:
        return outline_of(model)

    def watcher(
        self, spec: Spec, model: Model | ModelOutline, head: str, host: str, env: Mapping[str, str]
    ) -> TritonWatcher:
        return TritonWatcher(spec, head, host, model)

    def prober(self, endpoints: Endpoints, env: Mapping[str, str]) -> Prober:
        address, _, port = (endpoints.grpc or "").rpartition(":")
        return prober_class()(address, int(port))

    async def drain(
        self,
        spec: Spec,
        server: Process,
        watcher: TritonWatcher,
        tasks: Tasks,
        held: HeldConnections,
    ) -> None:
        await drain.drain(server, spec.ports, watcher, tasks, held)


def _model_of_stub(pid: int) -> str:
    model_file = procfs.read(pid, "cmdline").split("\0")[1:2]  # MODEL/VERSION/model.py
    return "".join(model_file[0].split("/")[-3:-2]) if model_file else ""


def _source_of(spec: Spec, model: Model) -> ModelSource:
    return ModelSource(
        repository=os.fsencode(model.repository),
        engines=tuple((each.key, os.fsencode(each.tree.root)) for each in model.engines),
        server_args=spec.server_args,
        env=tuple(spec.env.items()),
        server_ports=spec.ports.of_revision,
        world_size=spec.model_keys.world_size,
        mpi_model=spec.model_keys.mpi_model,
        load_models=spec.model_keys.load_models,
    )


def _leading_to(source: ModelSource, spec: Spec) -> Spec:
    """Return the spec with the keys that lead to that revision."""
    keys = replace(
        spec.model_keys,
        world_size=source.world_size,
        mpi_model=source.mpi_model,
        load_models=source.load_models,
    )
    return replace(
        spec,
        model_repository=Path(os.fsdecode(source.repository)),
        model_keys=keys,
        server_args=source.server_args,
        env=dict(source.env),
        ports=spec.ports.with_revision(source.server_ports),
    )
