"""Which GPUs of a spec's hosts other deployments use, as their daemons on this machine know it."""

import contextlib

from trtd._api import daemons
from trtd._findings import TrtdError
from trtd._spec import hostlist
from trtd._spec.schema import Spec


def taken_gpus(spec: Spec) -> dict[str, set[int]]:
    """Return the indices by host. A Slurm job has none, since Slurm keeps its GPUs for it."""
    taken: dict[str, set[int]] = {}
    if spec.job or spec.awaits_job:
        return taken
    with contextlib.suppress(TrtdError):
        others = (each.status for each in daemons.running_here(None))
        members = (m for each in others if each.spec != str(spec.path) for m in each.members)
        for member in members:
            if member.gpus and (host := hostlist.find(member.host, spec.hosts)):
                declared = spec.hosts[host].declared_gpus
                if declared is None:
                    indices = {gpu.index for gpu in member.gpus}
                else:
                    indices = {declared.index(gpu.id) for gpu in member.gpus if gpu.id in declared}
                taken.setdefault(host, set()).update(indices)
    return taken
