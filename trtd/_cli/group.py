"""What both commands do around each of their subcommands."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence

import click

from trtd._causes import Cause
from trtd._cli import completion, examples, output
from trtd._findings import Finding, TrtdError

HELP_OPTIONS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class LazyCommands(Mapping[str, click.Command]):
    """Commands by name, each imported only when it is used. That keeps `trtctl status` quick."""

    def __init__(self, places: Mapping[str, str]) -> None:
        """Each place is MODULE:FUNCTION in this package."""
        self._places = places

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = pkgutil.resolve_name(f"{__package__}.{self._places[name]}")
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Group(click.Group):
    """Shows a TrtdError as findings, in JSON if that was asked for, and exits with 1.

    It gives every command its examples, and the completion of SPEC and HOST.
    """

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if command := super().get_command(ctx, cmd_name):
            _add_help_and_completion(command, f"{self.name} {cmd_name}")
        return command

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.epilog = examples.epilog(self.name or "")
        super().format_epilog(ctx, formatter)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except TrtdError as error:
            _show(ctx, error.findings)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            finding = Finding(
                cause=Cause.SYSTEM_ERROR,
                where=str(error.filename or ""),
                message=f"{error.strerror or error}.",
                remedy="Check the current folder, the paths given, and where the output goes.",
            )
            try:
                _show(ctx, [finding])
            except OSError:  # the output is what fails
                output.print_findings([finding], err=True)
        sys.exit(1)


def _show(ctx: click.Context, findings: Sequence[Finding]) -> None:
    if ctx.meta.get(output.JSON_KEY):
        output.print_json({"findings": findings})
    else:
        output.print_findings(findings, err=True)


def _add_help_and_completion(command: click.Command, words: str) -> None:
    command.epilog = examples.epilog(words)
    command.short_help = command.get_short_help_str(limit=200)  # the first sentence, whole
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = completion.BY_PARAMETER.get(parameter.name or "", click.STRING)
    if isinstance(command, click.Group):
        for name, each in command.commands.items():
            _add_help_and_completion(each, f"{words} {name}")
