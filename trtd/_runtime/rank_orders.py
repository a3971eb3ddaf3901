"""What the keeper tells each rank's wrapper to run."""

import os
from collections.abc import Mapping
from pathlib import Path

from trtd._runtime import logs
from trtd._runtime.launch_context import LaunchContext
from trtd._servers import rank_settings


def of(context: LaunchContext, log_folder: Path) -> list[Mapping[str, object]]:
    """Return the order for each server process on this host. It blocks."""
    commands = context.commands()
    near, allowed = {each.rank: each.cpus for each in commands}, os.sched_getaffinity(0)
    return [
        {
            "rank": command.rank,
            "argv": command.argv,
            "env": {
                **context.job.restored_variables(),
                **command.env,
                **context.launch_inputs.secrets,
                "CUDA_VISIBLE_DEVICES": command.env["CUDA_VISIBLE_DEVICES"],
            },
            "cpus": rank_settings.bound_cpus(command.rank, near, allowed),
            "behind_launcher": command.behind_llm_api_launcher,
            "log": str(logs.path_of(log_folder, logs.rank_log(command.rank))),
            "cwd": str(context.spec.folder),
            "tracer": context.supervisor.pid if context.supervisor else os.getpid(),
        }
        for command in commands
    ]
