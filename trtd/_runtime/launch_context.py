"""One generation on this host: its files, and the commands that its server and launcher give."""

import sys
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding
from trtd._host import programs, site_files
from trtd._launchers.interface import Launcher, LauncherJob
from trtd._planning.layout import HostPlacement, Layout
from trtd._planning.names import Generation, Scratch
from trtd._runtime import logs, rank_wrapper
from trtd._servers.interface import RankCommand, Server
from trtd._servers.registry import launcher_for, server_for
from trtd._servers.snapshot import ServedModel
from trtd._spec import redaction
from trtd._spec.schema import Spec
from trtd._survey.surveyor import LaunchInputs


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """What a keeper needs of the supervisor to outlive the daemon."""

    pid: int
    lifeline: int  # a descriptor that can be read once the supervisor is ending
    run_folder: Path | None = None  # where it leaves its journal if its lease runs out


@dataclass(frozen=True, kw_only=True)
class LaunchContext:
    """All that is settled about a launch on this host before any process starts."""

    spec: Spec
    host: str
    generation: Generation
    layout: Layout
    launch_inputs: LaunchInputs
    log_root: Path
    supervisor: Supervision | None = None  # with none, the ranks end with this daemon

    @property
    def placement(self) -> HostPlacement:
        return self.layout.placement(self.host)

    @property
    def scratch(self) -> Scratch:
        return Scratch.of(self.spec.path, self.host, self.generation)

    @property
    def server(self) -> Server[Any, Any]:
        return server_for(self.spec)

    @property
    def launcher(self) -> Launcher:
        return launcher_for(self.spec)

    @property
    def environment(self) -> dict[str, str]:
        """What the site and the spec give the ranks, with the secrets."""
        return {**programs.environment(self.spec), **self.launch_inputs.secrets}

    @cached_property
    def secrets(self) -> dict[str, str]:
        """The values to hide in whatever the ranks print."""
        return redaction.of_launch(self.spec, self.launch_inputs.secrets)

    @cached_property
    def job(self) -> LauncherJob:
        program = self.launch_inputs.programs.launcher
        return self.launcher.job(self.spec, self.layout, self.host, self.scratch, program)

    def prepare_launcher(self) -> None:
        """Have the launcher choose its ports. It blocks."""
        self.job.prepare(self.launch_inputs.secrets)

    def write_files(self) -> None:
        """Write the launcher's files and the server's. It blocks."""
        self.launch_inputs.snapshot.intact()  # a spare's last survey may be a minute old
        try:
            self.scratch.folder.mkdir(mode=0o700)
            self.job.write_files()
        except OSError as error:
            raise ConditionError(
                Finding(
                    cause=Cause.SHM_TOO_SMALL,
                    where=str(self.scratch.folder.parent),
                    message=f"A launch's files cannot be written: {error.strerror}.",
                    remedy="Enlarge it, or remove what other programs have left there.",
                )
            ) from error
        self.server.write_files(self.launch_inputs.model, self.layout, self.scratch)

    def make_logs(self, root: Path) -> Path:
        """Return a new folder with an empty log for each rank. It blocks, and raises OSError."""
        groups = self.job.rank_groups
        names = (logs.rank_log(ranks[0]) for ranks in groups)
        folder = logs.create(root, self.generation.number, names)
        for ranks in groups:
            logs.share(folder, ranks)
        return folder

    def group_of(self, rank: int) -> range:
        """Return the ranks of the server process that has this one of the host's ranks."""
        return next(ranks for ranks in self.job.rank_groups if rank in ranks)

    def launcher_environment(self) -> dict[str, str]:
        """Return the launcher's environment, with the variables by which it starts the wrappers."""
        return {
            **self.job.environment(),
            "TRTD_PYTHON": sys.executable,
            "TRTD_RANK": rank_wrapper.__file__,
            "TRTD_SOCKET": str(self.scratch.socket),
            "TRTD_RANK_VARIABLE": self.launcher.rank_variable,
        }

    def commands(self) -> tuple[RankCommand, ...]:
        """Return the commands of this host's ranks. It blocks, to read the site's files."""
        inputs = self.launch_inputs
        site_variables = site_files.with_nccl_files(self.environment, self.spec.folder).keys()
        commands = rank_commands(self.job, inputs.model, inputs.programs.server, site_variables)
        cache = programs.kernel_cache(self.environment)
        return tuple(replace(each, env=cache | each.env) for each in commands)


def rank_commands(
    job: LauncherJob, model: ServedModel, program: str, site_variables: Set[str]
) -> tuple[RankCommand, ...]:
    """Return the server's commands for the job's host, with the launcher's variables added."""
    commands = server_for(job.spec).commands(
        job.spec,
        model,
        job.layout,
        job.host,
        program=program,
        scratch=job.scratch,
        site_variables=site_variables,
    )
    return tuple(
        replace(each, rank_count=len(ranks), env=job.rank_environment() | each.env)
        for each, ranks in zip(commands, job.rank_groups, strict=True)
    )
