"""What all commands share: how findings, JSON and tables are printed."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import click
import msgspec

from trtd._cli import completing, examples
from trtd._findings import Finding, TrtdError
from trtd._words import one_line

F = TypeVar("F", bound=Callable[..., Any])
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_JSON = "trtd.json"
HELP_OPTIONS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class Group(click.Group):
    """Shows a TrtdError as findings, in JSON if that was asked for, and exits with 1.

    It gives every command its examples, and the completion of SPEC and HOST.
    """

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if command := super().get_command(ctx, cmd_name):
            _equip(command, f"{self.name} {cmd_name}")
        return command

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.epilog = examples.epilog(self.name or "")
        super().format_epilog(ctx, formatter)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except TrtdError as error:
            if ctx.meta.get(_JSON):
                print_json({"findings": error.findings})
            else:
                print_findings(error.findings, err=True)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            finding = Finding(
                cause="system-error",
                where=str(error.filename or ""),
                message=f"{error.strerror or error}.",
                remedy="Check the current folder, the paths given, and where the output goes.",
            )
            print_findings([finding], err=True)
        sys.exit(1)


def _equip(command: click.Command, words: str) -> None:
    command.epilog = examples.epilog(words)
    command.short_help = command.get_short_help_str(limit=200)  # the first sentence, whole
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = completing.BY_PARAMETER.get(parameter.name or "", click.STRING)
    if isinstance(command, click.Group):
        for name, each in command.commands.items():
            _equip(each, f"{words} {name}")


def json_option(command: F) -> F:
    def note(context: click.Context, _: click.Parameter, value: bool) -> bool:
        context.meta[_JSON] = value
        return value

    return click.option("--json", "as_json", is_flag=True, callback=note, help="Print JSON.")(
        command
    )


def refuse(cause: str, message: str, remedy: str, where: str = "") -> NoReturn:
    raise TrtdError(Finding(cause=cause, where=where, message=message, remedy=remedy))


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
