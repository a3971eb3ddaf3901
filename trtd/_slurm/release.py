"""Ends a job whose batch script has died with its node. All here blocks.

Slurm keeps such a job, even when its last task has gone.
"""

import time

from trtd._slurm import queue
from trtd._slurm.folder import ABLE, DONE, STOPPING, JobFolder

GRACE_SECONDS = 5.0  # for the batch node's task to notice the end
_POLL_SECONDS = 0.1


def is_due(folder: JobFolder, entry: queue.Entry | None) -> bool:
    """Whether all tasks that know of the end are done, and the batch node's is not among them."""
    stopping, done = folder.marks(STOPPING), folder.marks(DONE)
    if not (entry and entry.state == "RUNNING" and entry.batch_node in folder.marks(ABLE) and done):
        return False
    return stopping.keys() == done.keys() and entry.batch_node not in stopping


def as_last_task(folder: JobFolder, job: int, nodes: int) -> None:
    """Raises TrtdError where Slurm's commands are missing, as in a container."""
    stopping = folder.marks(STOPPING)
    if len(stopping) == nodes or stopping.keys() != folder.marks(DONE).keys():
        return  # it spares Slurm a question from each node
    entry, deadline = queue.look_up(job), time.monotonic() + GRACE_SECONDS
    while is_due(folder, entry):
        if time.monotonic() >= deadline:
            queue.cancel(job)
            return
        time.sleep(_POLL_SECONDS)
