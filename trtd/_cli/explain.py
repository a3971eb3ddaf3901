"""`trtctl explain`."""

import sys
from collections.abc import Sequence

import click

from trtd._api import incidents
from trtd._cli import options, output
from trtd._core.incidents import Incident
from trtd._findings import Finding, errors

_HEALTHY = "The log shows no failure."


@click.command()
@click.argument("words", nargs=-1, metavar="[FILE | --incident [GENERATION] [SPEC]]")
@click.option("--incident", is_flag=True, help="Explain an incident. Default: the newest.")
@options.replica("With --incident: only among this replica's.")
@options.as_json
def explain(words: tuple[str, ...], incident: bool, replica: int | None, as_json: bool) -> None:
    """Find the first cause of a failure in a log, with its line, rank, host and remedy.

    The log is FILE, or standard input. It may be Triton's, mpirun's, Slurm's, a container's or
    the journal. No daemon is needed. Exits with 1 if it finds an error, and else with 0.
    """
    from trtd._api.explain import of_file, of_incident

    if incident:
        findings = of_incident(_chosen_incident(words, replica))
    elif replica is not None:
        raise click.UsageError("--replica goes only with --incident.")
    elif len(words) > 1:
        raise click.UsageError("Give one FILE. For several: cat FILE... | trtctl explain")
    elif not words and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError("Give a FILE, a log on standard input, or --incident.")
    else:
        findings = of_file(words[0] if words else "-")
    if as_json:
        output.print_json({"findings": findings})
    else:
        output.print_lines([line for each in findings for line in _lines(each)] or [_HEALTHY])
    sys.exit(1 if errors(findings) else 0)


def _chosen_incident(words: Sequence[str], replica: int | None) -> Incident:
    generations = [word for word in words if word.isdecimal()]
    specs = [word for word in words if not word.isdecimal()]
    if len(generations) > 1 or len(specs) > 1:
        raise click.UsageError("--incident takes one GENERATION and one SPEC at most.")
    generation = click.INT(generations[0]) if generations else None
    return incidents.fetch_one(specs[0] if specs else None, generation, replica)


def _lines(finding: Finding) -> list[str]:
    headline, remedy = output.finding_lines([finding])
    line = getattr(finding, "line", None)
    return [headline, *([f"  > {line}"] if line else []), remedy]
