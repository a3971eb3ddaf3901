"""`trtctl incidents`."""

import click

from trtd._api import daemons, incidents
from trtd._causes import Cause
from trtd._cli import options, output
from trtd._core.incidents import Incident, phases
from trtd._slurm.job_client import JobClient
from trtd._words import generation_name, local_time, one_line

_MILESTONES = {
    "fault": "the fault",
    "noticed": "noticed by the head",
    "stopped": "the old ranks are gone",
    "launched": "the next generation is launched",
    "token": "first token",
}


class _ListByDefault(click.Group):
    """Takes a call without a subcommand as `list`, or with a number as `show`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = list(args)
        if command := next((word for word in args if word in self.commands), None):
            rest.remove(command)
        elif args[:1] and args[0] in ctx.help_option_names:
            return super().parse_args(ctx, args)
        before = ["", *args]
        numbered = any(
            word.isdecimal() and before[i] not in ("--job", "--replica")
            for i, word in enumerate(args)
        )
        return super().parse_args(ctx, [command or ("show" if numbered else "list"), *rest])


@click.group("incidents", cls=_ListByDefault)
def group() -> None:
    """Show the generations that failed, and why. With no command, it lists them."""


@group.command("list")
@options.spec_or_job
@options.replica("Only this replica's.")
@options.as_json
def list_incidents(spec: daemons.Deployment, replica: int | None, as_json: bool) -> None:
    """List the incidents, the newest last."""
    found = incidents.fetch(spec, replica)
    if as_json:
        output.print_json({"incidents": list(map(_fields, found))})
        return
    header = ["REPLICA", "GENERATION", "TIME", "CAUSE", "HOST", "RANK", "RECOVERY"]
    first = 0 if any(each.replica for each in found) else 1
    table = output.table(header[first:], (_row(each)[first:] for each in found))
    output.print_lines(table if found else ["No incidents."])


@group.command()
@click.argument("generation", required=False)
@options.spec_or_job
@options.replica("Only among this replica's.")
@options.as_json
def show(
    generation: str | None, spec: daemons.Deployment, replica: int | None, as_json: bool
) -> None:
    """Show the incident of a GENERATION, or the newest: its fault, last lines and timeline."""
    if generation is not None and not generation.isdecimal():
        if isinstance(spec, JobClient):
            raise click.UsageError("Give either SPEC or --job.")
        generation, spec = spec, generation
    incident = incidents.fetch_one(spec, click.INT(generation), replica)
    if as_json:
        output.print_json(_fields(incident))
    else:
        output.print_lines(lines(incident))


def lines(incident: Incident, *, last_lines: bool = True) -> list[str]:
    fault = incident.fault
    name = generation_name(incident.generation.number, incident.replica).capitalize()
    shown = [
        click.style(f"{name} failed at {local_time(fault.at)}.", bold=True),
        *output.finding_lines([fault.finding]),
    ]
    if incident.streak > 1:
        shown.append(
            one_line(f"Failure {incident.streak} in a row. The first: {incident.first_error}")
        )
    shown += ["", "Timeline:"]
    names = _MILESTONES | (
        {"fault": "the last progress"} if fault.finding.cause == Cause.INFERENCE_HANG else {}
    )
    for moment in incident.timeline:
        shown.append(f"  {moment.at - incident.timeline[0].at:+9.3f} s  {names[moment.milestone]}")
    if fault.lines and last_lines:
        shown += ["", "Last lines:", *(f"  {one_line(line)}" for line in fault.lines)]
    return shown


def _recovery_seconds(incident: Incident) -> float | None:
    return None if incident.recovered_by is None else round(sum(phases(incident).values()), 3)


def _fields(incident: Incident) -> dict[str, object]:
    fault, finding = incident.fault, incident.fault.finding
    return {
        "generation": incident.generation.number,
        "replica": incident.replica,
        "at": fault.at,
        "cause": finding.cause,
        "host": fault.host,
        "rank": fault.rank,
        "message": finding.message,
        "remedy": finding.remedy,
        "lines": fault.lines,
        "timeline": incident.timeline,
        "phases": phases(incident),
        "failures": incident.streak,
        "recovered_by": incident.recovered_by,
        "recovery_seconds": _recovery_seconds(incident),
    }


def _row(incident: Incident) -> list[str]:
    fault, seconds = incident.fault, _recovery_seconds(incident)
    return [
        str(incident.replica or ""),
        str(incident.generation.number),
        local_time(fault.at),
        fault.finding.cause,
        fault.host or "",
        "" if fault.rank is None else str(fault.rank),
        "" if seconds is None else f"{seconds:.1f} s",
    ]
