"""`trtctl completion`."""

import contextlib
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from trtd._findings import TrtdError
from trtd._spec.locate import SPEC_FOLDER, is_name


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script with which a shell completes trtd and trtctl.

    It completes commands, options, deployments, hosts and files.
    """
    from click import shell_completion

    writer = shell_completion.get_completion_class(shell)
    assert writer is not None
    for program in ("trtctl", "trtd"):
        # The script only names the program, which is asked again at each Tab.
        click.echo(writer(completion, {}, program, f"_{program.upper()}_COMPLETE").source())


if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# The commands for which a NAME means only /etc/trtd/NAME.toml, and no deployment that runs.
_OF_A_FILE = ("check", "init", "job", "plan", "run")


class SpecArgument(click.types.StringParamType):
    """A SPEC, which completes to the names in /etc/trtd and of what runs here, or to files."""

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        from trtd._api import daemons
        from trtd._host import folders

        names = {path.stem for path in folders.matches(SPEC_FOLDER, "*.toml")}
        if ctx.command.name not in _OF_A_FILE and is_name(incomplete):
            with contextlib.suppress(TrtdError, OSError):
                names |= {each.status.deployment for each in daemons.running_here(None)}
        return _offer(sorted(names), incomplete) or [CompletionItem(incomplete, type="file")]


class HostArgument(click.types.StringParamType):
    """A HOST, which completes to the members of the deployments that run here."""

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from trtd._api import daemons

        with contextlib.suppress(TrtdError, OSError):
            statuses = daemons.statuses(ctx.params.get("spec"))
            return _offer((each.host for status in statuses for each in status.members), incomplete)
        return []


def _offer(words: Iterable[str], start: str) -> "list[CompletionItem]":
    from click.shell_completion import CompletionItem

    # bash puts a word on the command line as it is, so one that needs quotes is left out.
    plain = (word for word in dict.fromkeys(words) if shlex.quote(word) == word)
    return [CompletionItem(word) for word in plain if word.startswith(start)]


BY_PARAMETER = {"spec": SpecArgument(), "host": HostArgument()}
