"""`trtctl completion`."""

import click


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
