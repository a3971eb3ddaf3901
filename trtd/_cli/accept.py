"""`trtctl accept`."""

import sys
from pathlib import Path

import click

from trtd._cli import daemons, output
from trtd._cli.status import timeout_option


@click.command()
@click.argument("spec", required=False)
@daemons.job_option
@click.option(
    "--kill-rank",
    type=click.IntRange(min=0),
    metavar="RANK",
    help="Also kill this rank and time the recovery. Requests fail until the model has loaded.",
)
@click.option(
    "--report",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="trtd-report.json",
    help="Where to write the report. Default: trtd-report.json.",
)
@timeout_option
def accept(spec: daemons.Target, kill_rank: int | None, path: Path, timeout: float | None) -> None:
    """Try a deployment from end to end, and write a report that can go with a bug.

    It runs every check, waits until the model serves, tries MPI between the hosts, and asks for
    tokens. Without --kill-rank it disturbs nothing. It exits 1 unless every step passes.
    """
    import msgspec

    from trtd._cli.acceptance import Run

    run = Run(spec, timeout)
    with path.open("a") as file:  # first, so that a wrong path costs no run
        for step in run.steps(kill_rank):
            output.say(f"{'passed' if step.passed else 'FAILED'}  {step.name}: {step.summary}")
            output.print_findings(each for each in step.findings if each.severity != "note")
        report = run.report()
        file.truncate(0)
        file.write(msgspec.json.format(msgspec.json.encode(report)).decode() + "\n")
    output.say(f"The report is in {path}. It has host names and paths, but no key, secret or log.")
    sys.exit(0 if report.passed else 1)
