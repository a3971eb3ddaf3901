"""`trtctl accept`."""

import sys
from pathlib import Path

import click

from trtd._api import daemons
from trtd._cli import options, output
from trtd._cli.interruption import Interruption


@click.command()
@options.spec_or_job
@click.option(
    "--kill-rank",
    type=click.IntRange(min=0),
    metavar="RANK",
    help="Also kill this rank and time the recovery. Its replica is down for one load.",
)
@options.replica("With --kill-rank: the replica of that rank. Default: the first.")
@click.option(
    "--report",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="trtd-report.json",
    help="Where to write the report. Default: trtd-report.json.",
)
@options.timeout
@options.as_json
def accept(
    spec: daemons.Deployment,
    kill_rank: int | None,
    replica: int | None,
    path: Path,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Try a deployment from end to end, and write a report that can go with a bug.

    It waits until the model serves, runs every check, tries any MPI between the hosts, and asks
    for tokens. Without --kill-rank it disturbs nothing. It exits 1 unless every step passes.
    """
    from trtd._api.accept import AcceptanceRun

    if replica is not None and kill_rank is None:
        raise click.UsageError("--replica goes only with --kill-rank. Every replica is tried.")
    run, steps, passed = AcceptanceRun(spec, timeout, output.narrator(as_json)), [], False
    path.open("a").close()  # first, so that a wrong path costs no run
    Interruption()
    try:
        for step in run.steps(kill_rank, replica):
            steps.append(step)
            if not as_json:
                output.say(f"{'passed' if step.passed else 'FAILED'}  {step.name}: {step.summary}")
                output.print_findings(each for each in step.findings if each.severity != "note")
        passed = all(step.passed for step in steps)
    finally:  # a run that hangs until Ctrl-C is the one most worth a report
        report = run.write_report(path, passed=passed)
        if as_json:
            output.print_json(report)
        else:
            output.say(
                f"The report is in {path}. It has hosts and paths, but no key, secret or log."
            )
    sys.exit(0 if passed else 1)
