"""`trtctl logs`."""

import contextlib

import click

from trtd._api import daemons
from trtd._api.logs import LogCursor, LogKind, LogReader
from trtd._cli import options, output
from trtd._words import generation_name, one_line


@click.command()
@options.spec_or_job
@click.option("-r", "--rank", type=click.IntRange(0, 1 << 30), default=0, help="Default: 0.")
@click.option("-g", "--generation", type=click.IntRange(1, 1 << 62), help="Default: the newest.")
@options.replica("Default: the first.")
@click.option("-n", "--lines", type=click.IntRange(min=0), help="Only the last so many lines.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing, into later generations too.")
@click.option("--state", is_flag=True, help="What was saved of the rank after a hang.")
@click.option("--mpi", is_flag=True, help="The output of MPI on the rank's host.")
@options.as_json
def logs(
    spec: daemons.Deployment,
    rank: int,
    generation: int | None,
    replica: int | None,
    lines: int | None,
    follow: bool,
    state: bool,
    mpi: bool,
    as_json: bool,
) -> None:
    """Print a rank's output, from whichever host has it."""
    if state and (mpi or follow):
        raise click.UsageError("--state goes with neither --mpi nor --follow.")
    kind: LogKind = "state" if state else "mpi" if mpi else "output"
    reader = LogReader(spec, kind, rank, generation, replica)
    if reader.replica:
        _say_where(reader)
    _print(reader.read(lines), reader, rank, as_json)
    with contextlib.suppress(KeyboardInterrupt):
        for news in reader.follow() if follow else ():
            if isinstance(news, LogCursor):
                _say_where(reader)
            else:
                _print(news, reader, rank, as_json)


def _say_where(reader: LogReader) -> None:
    cursor = reader.cursor
    output.say(
        f"--- {generation_name(cursor.generation, reader.replica)}, on {cursor.host}", err=True
    )


def _print(lines: list[str], reader: LogReader, rank: int, as_json: bool) -> None:
    cursor = reader.cursor
    where = {
        "generation": cursor.generation,
        "replica": reader.replica,
        "rank": rank,
        "host": cursor.host,
    }
    for line in lines:
        if as_json:
            output.print_json({**where, "line": line}, on_one_line=True)
        else:
            click.echo(one_line(line.expandtabs()))
