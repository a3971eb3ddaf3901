"""Finds the programs that a spec names, and gives the environment that they start from."""

import os
import re
import shutil
from collections.abc import Mapping

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding
from trtd._spec.schema import Spec

_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_NOT_INHERITED = re.compile(
    # Set for this daemon by what started it. They would mislead mpirun and the ranks.
    r"NOTIFY_SOCKET|WATCHDOG_.*|SLURM_.*|PMI_.*|PMIX_(?!MCA_|INSTALL_PREFIX).*|OMPI_COMM_.*"
    # trtd chooses MPI's interface, and Open MPI refuses to both include and exclude some.
    r"|(OMPI|PRTE)_MCA_(btl_tcp_if|oob_tcp|oob_tcp_if|prte_if)_(in|ex)clude"
)


def environment(spec: Spec) -> dict[str, str]:
    """Return the environment from which the launcher and the ranks start."""
    inherited = {k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)}
    return {"PATH": os.defpath, **inherited, **spec.env}


def kernel_cache(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that keeps PyTorch's compiled kernels for later generations. It blocks.

    Other compilers keep theirs under HOME. PyTorch's would be in TMPDIR, which ends with a
    container, with many a Slurm job, and for vLLM with each generation.
    """
    if _INDUCTOR_CACHE in env:
        return {}
    caches = env.get("XDG_CACHE_HOME") or f"{env.get('HOME') or os.path.expanduser('~')}/.cache"
    nearest = caches if os.path.isdir(caches) else os.path.dirname(caches)
    return {_INDUCTOR_CACHE: f"{caches}/torchinductor"} if os.access(nearest, os.W_OK) else {}


def locate(spec: Spec, key: str, *candidates: str) -> str:
    """Return the path of the first candidate that may be run. `key` is the spec's key for it."""
    path = environment(spec)["PATH"]
    for candidate in candidates:
        if found := shutil.which(candidate, path=path):
            return os.path.abspath(found)
    places = (each if "/" in each else f"named {each} on PATH" for each in candidates)
    raise ConditionError(
        Finding(
            cause=Cause.PROGRAM_MISSING,
            message=f"There is no program {' or '.join(places)} that this user may run.",
            remedy=f"Install it, or give its path as `{key}` in the spec.",
        )
    )
