"""`trtctl demo` and `trtctl demo-model`."""

import contextlib
import sys
import tempfile
from pathlib import Path

import click

from trtd._cli import output
from trtd._cli.interruption import Interruption
from trtd._spec.schema import MAX_SLOTS

_MAX_HOSTS = 12  # their MPI daemons share one range of ports

_tiny = click.option("--tiny", is_flag=True, help="Use small seeded weights, and download nothing.")
_model = click.option(
    "--model", metavar="NAME", help="A Llama on the model hub, or its folder. Default: SmolLM2."
)


@click.command()
@_tiny
@_model
@click.option(
    "--hosts",
    type=click.IntRange(1, _MAX_HOSTS),
    default=3,
    help="Hosts with a rank each, for each replica. Default: 3.",
)
@click.option(
    "--replicas",
    type=click.IntRange(1, MAX_SLOTS - 1),
    metavar="N",
    help="Serve N replicas, behind HAProxy if that is installed.",
)
@click.option(
    "--spares", type=click.IntRange(0, _MAX_HOSTS), default=0, help="Further hosts, with no rank."
)
@click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path, file_okay=False),
    help="For demo.toml, the model and the logs. Default: a temporary folder.",
)
@click.option(
    "--tour",
    is_flag=True,
    help="Show an answer, a recovery and with --replicas an update, and then end.",
)
def demo(
    tiny: bool,
    model: str | None,
    hosts: int,
    replicas: int | None,
    spares: int,
    folder: Path | None,
    tour: bool,
) -> None:
    """Serve the reference model from several members on this machine, until Ctrl-C.

    It runs the real tritonserver under a real mpirun, and needs no GPU and no root.
    """
    if hosts * (replicas or 1) > _MAX_HOSTS:
        raise click.UsageError(f"--hosts times --replicas may be {_MAX_HOSTS} at most.")
    interruption = Interruption()
    try:
        from trtd._cli.tour import run
        from trtd._demo.cluster import Cluster

        with contextlib.ExitStack() as stack:
            if folder is None:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-demo-")))
            cluster = stack.enter_context(Cluster(folder, hosts, spares, replicas))
            run(cluster, interruption, tiny=tiny, model=model, tour=tour)
    except BaseException:
        if not interruption.has_come:  # an interrupted import may raise anything
            raise
        sys.exit(1 if tour else 0)


@click.command("demo-model")
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False))
@_tiny
@_model
@click.option("--ranks", type=click.IntRange(min=1), default=3, help="Default: 3.")
def demo_model(folder: Path, tiny: bool, model: str | None, ranks: int) -> None:
    """Build the reference model in FOLDER, and print a spec for it that lacks only `hosts`.

    On a new cluster, it tries out the launch path before a real model does.
    """
    from trtd._cli.tour import build, weights
    from trtd._demo import setup

    setup.claim(folder)
    installed = setup.install_triton(folder)
    repository = build(weights(tiny=tiny, model=model, fall_back=False), folder, ranks)
    click.echo(
        setup.spec_text(setup.model_settings(repository, installed), installed.env), nl=False
    )
    advice = 'Put a line such as hosts = "gpu[01-03]" at the top, unless the spec is for Slurm.'
    output.say(advice, err=True)
