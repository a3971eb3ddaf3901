"""Finds vLLM's processes by the titles that they give themselves.

On the head, `vllm serve` starts the engine core, which starts a worker for each rank. On any other
host it starts the workers itself. Only those children count, since a fork keeps its parent's title.
"""

import re
from collections.abc import Iterator, Mapping

from trtd._causes import Cause
from trtd._host import process, procfs
from trtd._planning.model_facts import Shape
from trtd._servers.interface import VitalProcess, Worker

_ENGINE_CORE = re.compile(r".*::EngineCore")
_API_SERVER = re.compile(r".*::APIServer_\d+")
_WORKER = re.compile(r".*::Worker((?:_[A-Z]+\d+)*)")
_Children = Mapping[int | None, list[int]]


def engine_cores(servers: Mapping[int, int]) -> list[VitalProcess]:
    if 0 not in servers:
        return []
    return [
        VitalProcess(0, servers[0], pid, "the engine core", Cause.ENGINE_CORE_DEAD)
        for pid in _engine_cores(servers[0], process.children_by_parent())
    ]


def workers(server: int, shape: Shape) -> list[Worker]:
    children = process.children_by_parent()
    return [
        Worker(rank, parent, pid)
        for parent in (server, *_engine_cores(server, children))
        for pid in children.get(parent, ())
        if (rank := rank_of(_title(pid), shape)) is not None
    ]


def has_api_servers(server: int) -> bool:
    """Whether the server leaves its requests to child processes, as with --api-server-count."""
    children = process.children_by_parent().get(server, ())
    return any(_API_SERVER.fullmatch(_title(pid)) for pid in children)


def rank_of(title: str, shape: Shape) -> int | None:
    """Return the rank of a worker. Its title has no numbers until it has joined the others."""
    if (found := _WORKER.fullmatch(title)) is None:
        return None
    numbers = {group: int(number) for group, number in re.findall(r"([A-Z]+)(\d+)", found[1])}
    if not numbers and shape.world_size > 1:
        return None
    return numbers.get("PP", 0) * shape.tp + numbers.get("TP", 0)


def _engine_cores(server: int, children: _Children) -> Iterator[int]:
    return (pid for pid in children.get(server, ()) if _ENGINE_CORE.fullmatch(_title(pid)))


def _title(pid: int) -> str:
    return procfs.read(pid, "cmdline").partition("\0")[0].rstrip()
