"""Finds the LLM API's nodes: the Python processes that trtllm-llmapi-launch starts to compute."""

from collections.abc import Iterator, Mapping

from trtd._host import procfs
from trtd._servers.interface import LLM_API, VitalProcess

_NODES = tuple(f"tensorrt_llm.llmapi.mgmn_{role}_node" for role in ("leader", "worker"))


def find(
    started: Mapping[int, int], children: Mapping[int | None, list[int]]
) -> Iterator[VitalProcess]:
    """Yield each rank's node, if it has one. `started` has the pid of each rank's command."""
    for rank, launcher in started.items():
        if node := _nearest_node(launcher, children):
            yield VitalProcess(rank, *node, LLM_API)


def _nearest_node(
    launcher: int, children: Mapping[int | None, list[int]]
) -> tuple[int, int] | None:
    """Return the parent and the pid of the node nearest to the launcher.

    A node's forks have its command line, and may exit. The newest launcher puts the node in a
    process group of its own, so only descent tells whose it is.
    """
    parents = [launcher]
    for parent in parents:
        for pid in children.get(parent, ()):
            if _is_node(pid):
                return parent, pid
            parents.append(pid)
    return None


def _is_node(pid: int) -> bool:
    """Whether the process is `python [OPTION...] -m NODE`, and not a guard that ends so too."""
    _, *words = procfs.read(pid, "cmdline").rstrip("\0").split("\0")
    return bool(words) and words[-1] in _NODES and all(word[:1] == "-" for word in words[:-1])
