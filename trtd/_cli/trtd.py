"""The `trtd` command."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

import click

from trtd._cli.group import HELP_OPTIONS, Group


@click.group("trtd", cls=Group, context_settings=HELP_OPTIONS)
@click.version_option(package_name="trtd")
def main() -> None:
    """The daemon that serves one Triton model across several hosts. See also trtctl."""


@main.command()
@click.argument("spec")
@click.option("--host", metavar="NAME", help="Which of the spec's hosts this is.")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar="TRTD_LOG_FORMAT",
    show_envvar=True,
    help="How to log, on standard error.",
)
def run(spec: str, host: str | None, log_format: str) -> None:
    """Run this host's member of a deployment, until SIGTERM or SIGINT.

    SPEC is a path, or a NAME for /etc/trtd/NAME.toml. The exit status is 0 after a stop, 78 after
    a refusal, and 1 if the daemon dies at each start.
    """
    from trtd._supervisor import protocol

    if (link := os.environ.pop(protocol.VARIABLE, None)) is None:
        from trtd._supervisor import supervisor

        sys.exit(supervisor.run())

    with _importing():
        import asyncio

        from trtd._daemon import log
        from trtd._daemon import run as daemon
        from trtd._daemon.supervisor import Supervisor
        from trtd._host import pidfd
        from trtd._spec.locate import locate

    with log.configured(as_json=log_format == "json"):
        for finding in pidfd.obstacles():
            log.finding(finding)
            sys.exit(os.EX_CONFIG)
        path = locate(spec)
        parent = Supervisor.greet(int(link), as_json=log_format == "json")
        status = asyncio.run(daemon.run(path, host, parent))
    os._exit(status)  # a thread that is stuck in the driver could hold up an orderly exit


@main.command()
@click.argument("spec")
def job(spec: str) -> None:
    """Be one node's task of a Slurm job: agree with the others, and run its member.

    It is what srun starts in the script that `trtctl files serve.sbatch` prints. The exit status
    is 0 after a stop, 78 after a refusal, and 1 after a failure.
    """
    with _importing():
        import asyncio

        from trtd._daemon import log
        from trtd._slurm import task
        from trtd._slurm.allocation import Allocation
        from trtd._spec.locate import locate

    allocation = Allocation.of(os.environ)
    os.dup2(1, 2)  # the endpoint belongs in the job's output, even with sbatch --error
    with log.configured(as_json=os.environ.get("TRTD_LOG_FORMAT") == "json"):
        status = asyncio.run(task.run(locate(spec), allocation))
    os._exit(status)


@main.command()
def identify() -> None:
    """Print this trtd's version, and a digest of its code, as JSON."""
    from trtd._cli import output
    from trtd._host import builds

    output.print_json(builds.running())


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Make the imports in the block quicker.

    structlog would import rich, which costs 50 ms and 4 MB for coloured tracebacks. The collector
    would spend as long on modules, which are never garbage.
    """
    sys.modules["rich"] = None  # type: ignore[assignment]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    main(prog_name="trtd")
