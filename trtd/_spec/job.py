"""A Slurm job's record: the file with what the job adds to a spec.

The record's path is used wherever a spec's path would be, so the sockets, locks and folders that
are named after that path belong to this one job.
"""

from pathlib import Path
from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._findings import Finding, TrtdError
from trtd._spec.text import read_text

SUFFIX = ".trtd-job"
KEY_FILE = "job.key"  # beside the record


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The nodes and ports of one Slurm job, and the spec that it serves."""

    version: Literal[1]
    job: int
    spec: str
    hosts: tuple[str, ...]
    port_base: int  # for a spec that has none
    mesh_port: int  # so that the job can be reached while its spec is being edited
    health_port: int | None = None
    port_shift: int = 0  # every other job of a chain has the block above the spec's
    predecessor: str | None = None  # the folder of the job that submitted this one


def is_record(path: Path) -> bool:
    return path.suffix == SUFFIX


def read_record(path: Path) -> Record:
    text = read_text(
        path,
        kind="job's record",
        cause=Cause.JOB_UNREADABLE,
        if_missing="Name the job with --job ID.",
    )
    try:
        return msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TrtdError(
            Finding(
                cause=Cause.JOB_UNREADABLE,
                where=str(path),
                message=f"The job's record cannot be read: {error}.",
                remedy="Use the release of trtd that runs the job.",
            )
        ) from error
