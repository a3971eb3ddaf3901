"""What all commands share: how findings, JSON and tables are printed."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import click
import msgspec

from trtd._findings import Finding, refusal
from trtd._words import one_line

F = TypeVar("F", bound=Callable[..., Any])
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
JSON_KEY = "trtd.json"  # in click's context


def json_option(command: F) -> F:
    def note(context: click.Context, _: click.Parameter, value: bool) -> bool:
        context.meta[JSON_KEY] = value
        return value

    return click.option("--json", "as_json", is_flag=True, callback=note, help="Print JSON.")(
        command
    )


def refuse(cause: str, message: str, remedy: str, where: str = "") -> NoReturn:
    raise refusal(cause, message, remedy, where)


def print_json(value: object, *, on_one_line: bool = False) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=None if on_one_line else 2))


def local_time(unix_time: float) -> str:
    return time.strftime("%F %T", time.localtime(unix_time))


def say(text: str = "", *, err: bool = False) -> None:
    click.echo(one_line(text), err=err)


def print_findings(findings: Iterable[Finding], *, err: bool = False) -> None:
    for line in finding_lines(findings):
        click.echo(line, err=err)


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        label = click.style(f"{finding.severity}:", fg=_COLOURS[finding.severity], bold=True)
        lines.append(f"{label} {one_line(str(finding))} [{finding.cause}]")
        lines.append(f"  {one_line(finding.remedy)}")
    return lines


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Plain columns that are never cut or wrapped, so that grep and awk can read them."""
    cells = [header, *([one_line(cell) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [click.style(lines[0], bold=True), *lines[1:]]


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))
