"""`trtctl bundle`."""

from pathlib import Path

import click

from trtd._api import daemons
from trtd._cli import options, output
from trtd._words import count

_SHOWN = 20  # of the things that are missing


@click.command()
@options.spec_or_job
@click.option(
    "--output",
    "-o",
    "path",
    required=True,
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="The .tar.gz to write.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=1, max=86400),
    callback=options.refuse_nan,
    default=30,
    metavar="SECONDS",
    help="Leave out what has not come after this long. Default: 30.",
)
@options.as_json
def bundle(spec: daemons.Deployment, path: Path, timeout: float, as_json: bool) -> None:
    """Collect the status, specs, versions, checks, incidents and logs of all hosts in one file.

    It works in an outage too, and lists what it could not get. The file has no key or secret, but
    its logs may hold prompts.
    """
    from trtd._api.bundle import make

    report = make(spec, path, timeout)
    if as_json:
        output.print_json(report)
        return
    output.say(f"The bundle is in {path}, with {count(len(report.files), 'file')}.")
    output.say("It has no key or secret. Its logs may hold prompts: read them before you send it.")
    if report.missing:
        output.print_lines(["It lacks:", *(f"  {each}" for each in report.missing[:_SHOWN])])
    if len(report.missing) > _SHOWN:
        output.say(f"  Its README.txt lists {len(report.missing) - _SHOWN} more.")
