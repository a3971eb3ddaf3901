"""The copy of the options file that the server reads. The user's own never changes."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._planning.names import Scratch
from trtd._servers.huggingface.options import Options

_PER_NODE = "gpus_per_node"


def path(scratch: Scratch, *, with_metrics: bool) -> Path:
    return scratch.folder / ("options-with-metrics.yaml" if with_metrics else "options.yaml")


def write(options: Options, gpus_per_node: int, scratch: Scratch) -> None:
    """Write a copy with metrics and one without, since a release refuses a key that it lacks."""
    values = {**options.values, _PER_NODE: gpus_per_node}
    for with_metrics, defaults in ((False, {}), (True, {"return_perf_metrics": True})):
        text = yaml.safe_dump(defaults | values, sort_keys=False)
        path(scratch, with_metrics=with_metrics).write_text(text, encoding="ascii")


def corrections(options: Options, gpus_per_node: int | None) -> Iterator[Finding]:
    if gpus_per_node and options.values.get(_PER_NODE) not in (None, gpus_per_node):
        yield Finding(
            cause=Cause.RANK_GPU_MAPPING,
            severity="note",
            where=options.where(_PER_NODE),
            message=f"The plan needs {_PER_NODE} {gpus_per_node}, and the options file has another "
            "value. The server gets a corrected copy.",
            remedy="Remove it. To choose the number, use `ranks_per_host` in the spec.",
        )
