"""`trtctl plan`."""

import shlex
import sys
from typing import TYPE_CHECKING

import click

from trtd._api import daemons
from trtd._cli import options, output
from trtd._findings import errors
from trtd._spec.hostlist import fold
from trtd._words import count, one_line

if TYPE_CHECKING:
    from trtd._api.plan import Preview
    from trtd._planning.layout import HostPlacement


@click.command()
@options.spec_or_job
@click.option(
    "--assume-gpus",
    type=click.IntRange(0, 1024),
    metavar="N",
    help="Assume N free GPUs on every host. Without it, the running daemons say what they have, "
    "or else every host is assumed to be like this one.",
)
@click.option("--hostfile", is_flag=True, help="Print mpirun's hostfile in place of the table.")
@click.option("--mpirun", is_flag=True, help="Print the mpirun line in place of the table.")
@options.as_json
def plan(
    spec: daemons.Deployment, assume_gpus: int | None, hostfile: bool, mpirun: bool, as_json: bool
) -> None:
    """Show where the ranks would run, and launch nothing. Exits 1 if there is no plan."""
    from trtd._api.plan import preview

    planned = preview(options.required_spec(spec), assume_gpus)
    if as_json:
        output.print_json(_fields(planned))
    elif planned.layout and (hostfile or mpirun):
        if not planned.mpirun:
            raise click.UsageError("This server runs without mpirun. --json has its commands.")
        click.echo(planned.hostfile if hostfile else "", nl=False)
        if mpirun:
            click.echo(shlex.join(planned.mpirun))
    else:
        output.print_lines(
            [*lines(planned), *_slurm_lines(planned), *output.finding_lines(planned.findings)]
        )
    sys.exit(1 if errors(planned.findings) else 0)


def lines(planned: "Preview") -> list[str]:
    layout = planned.layout
    if layout is None:
        return [f"There is no plan. {planned.basis}".strip()]
    rows = [
        [
            str(each.replica),
            placement.host,
            "head" if placement.host == each.layout.head else "worker",
            output.numbered("rank", placement.ranks),
            output.numbered("GPU", _gpu_indices(placement)),
            (each.endpoints.http or "") if placement.host == each.layout.head else "",
        ]
        for each in planned.replicas
        for placement in each.layout.placements
    ]
    rows += [["", fold(planned.spares), "spare", "", "", ""]] if planned.spares else []
    header = ("REPLICA", "HOST", "ROLE", "RANKS", "GPUS", "HTTP")
    shown = slice(None) if planned.wanted_replicas else slice(1, -1)
    size = f"{count(layout.shape.world_size, 'rank')} on {count(len(layout.placements), 'host')}"
    if planned.wanted_replicas:
        size = f"{count(len(planned.replicas), 'replica')} of {size}"
    ports = ", ".join(f"{name} {number}" for name, number in planned.ports.items())
    return [
        one_line(f"{layout.shape}: {size}, gpus_per_node {layout.gpus_per_node}. {planned.basis}"),
        "",
        *output.table(header[shown], (row[shown] for row in rows)),
        "",
        *([one_line(_room_sentence(planned))] if planned.wanted_replicas else []),
        f"Ports: {ports}",
    ]


def _room_sentence(planned: "Preview") -> str:
    if planned.next_copy:
        return (
            f"One more copy fits, on {fold(planned.next_copy.hosts)}. So a change loads each new "
            "copy before the old one leaves."
        )
    cost = "takes one replica out at a time"
    if len(planned.replicas) == 1:
        cost = "costs a load with no service"
    return f"No further copy fits. So a change {cost}."


def _gpu_indices(placement: "HostPlacement") -> list[int]:
    return [gpu.index for gpu in placement.gpus[: placement.rank_count]]


def _slurm_lines(planned: "Preview") -> list[str]:
    if not planned.sbatch:
        return []
    return [
        f"Slurm: sbatch {shlex.join(planned.sbatch)}",
        "  Each further node is a spare. A job picks free ports, unless the spec names them.",
    ]


def _fields(planned: "Preview") -> dict[str, object]:
    layout = planned.layout
    return {
        "world_size": planned.world_size,
        "gpus_per_node": layout and layout.gpus_per_node,
        "head": layout and layout.head,
        "hostfile": planned.hostfile,
        "mpirun": planned.mpirun,
        "spares": planned.spares,
        "ranks": [
            {
                "rank": each.rank,
                "rank_count": each.rank_count,
                "host": each.host,
                "argv": each.argv,
                "env": each.env,
            }
            for each in planned.ranks
        ],
        "replicas": [
            {
                "replica": each.replica,
                "head": each.layout.head,
                "slot": each.slot,
                "endpoints": each.endpoints,
                "hosts": each.layout.hosts,
                "gpus": [_gpu_indices(placement) for placement in each.layout.placements],
            }
            for each in planned.replicas
        ],
        "room_for_a_copy": planned.next_copy is not None,
        "ports": planned.ports,
        "sbatch": planned.sbatch,
        "findings": planned.findings,
    }
