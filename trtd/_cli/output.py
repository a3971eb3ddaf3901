"""Prints findings, JSON and tables."""

import itertools
import json
import re
import shutil
import time
from collections.abc import Iterable, Sequence

import click
import msgspec

from trtd._api.polling import Narrator, silent
from trtd._findings import Finding
from trtd._words import one_line, spans

JSON_KEY = "trtd.json"  # in click's context: whether errors are to be printed as JSON
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_LIST_BREAK = re.compile(r"(?<=,)(?! )")  # as in gpu[01,03], and not in a sentence
_NARROWEST_LIST = 30


def print_json(value: object, *, on_one_line: bool = False) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=None if on_one_line else 2))


def say(text: str = "", *, err: bool = False) -> None:
    click.echo(one_line(text), err=err)


def narrator(as_json: bool) -> Narrator:
    """Return what prints the steps of a command, which must stay out of JSON output."""
    return silent if as_json else say


def print_findings(findings: Iterable[Finding], *, err: bool = False) -> None:
    for line in finding_lines(findings):
        click.echo(line, err=err)


def warn(findings: Iterable[Finding]) -> None:
    print_findings(findings, err=True)


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        label = click.style(f"{finding.severity}:", fg=_COLOURS[finding.severity], bold=True)
        lines.append(f"{label} {one_line(str(finding))} [{finding.cause}]")
        lines.append(f"  {one_line(finding.remedy)}")
    return lines


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Name things by their numbers, as in "GPU 0" or "ranks 0-3". A bare 0 would read as none."""
    if not numbers:
        return ""
    return f"{noun}{'s' * (len(numbers) > 1)} {spans(numbers)}"


def next_launch(retry_at: float) -> str:
    return f"at {time.strftime('%T', time.localtime(retry_at))}, or now with `trtctl retry`"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return plain columns for grep and awk. Only a list that is too wide takes further lines."""
    cells = _fitted([header, *([one_line(cell) or "-" for cell in row] for row in rows)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [click.style(lines[0], bold=True), *lines[1:]]


def _fitted(rows: list[Sequence[str]]) -> list[Sequence[str]]:
    """Break the widest lists after commas, until the table fits the terminal."""
    columns = list(zip(*rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    excess = sum(widths) + 2 * (len(widths) - 1) - shutil.get_terminal_size().columns
    for place in sorted(range(len(widths)), key=lambda place: -widths[place]):
        least = max(len(item) for cell in columns[place] for item in _LIST_BREAK.split(cell))
        cut = max(min(excess, widths[place] - max(least, _NARROWEST_LIST)), 0)
        widths[place] -= cut
        excess -= cut
    return [
        line
        for row in rows
        for line in itertools.zip_longest(*map(_broken, row, widths), fillvalue="")
    ]


def _broken(cell: str, width: int) -> list[str]:
    lines = [""]
    for item in _LIST_BREAK.split(cell):
        if len(lines[-1] + item) > width:
            lines.append("")
        lines[-1] += item
    return lines


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))
