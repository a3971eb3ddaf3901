"""`trtctl stop`."""

import sys

import click

from trtd._api import daemons
from trtd._api.stop import stop, stop_job
from trtd._cli import options, output
from trtd._slurm.job_client import JobClient


@click.command("stop")
@options.spec_or_job
@click.option("--no-wait", is_flag=True, help="Return once all have the request.")
@options.timeout
@options.as_json
def stop_command(
    spec: daemons.Deployment, no_wait: bool, timeout: float | None, as_json: bool
) -> None:
    """Let requests finish, and end a deployment on all its hosts. It needs SPEC or --job.

    systemd does not start it again before `systemctl start` or a boot. A Slurm job ends with its
    predecessor and successor. It exits 1 if a host could not be told.
    """
    say, spec = output.narrator(as_json), daemons.resolved(spec)
    if spec is None:
        raise click.UsageError("Say what to stop, with SPEC or --job.")
    if isinstance(spec, JobClient):
        result = stop_job(spec, timeout, wait=not no_wait, say=say)
    else:
        result = stop(spec, timeout, wait=not no_wait, say=say)
        if not (as_json or result.succeeded):
            output.warn(result.statuses[0].findings)
    if as_json:
        output.print_json(result.statuses[0])
    elif result.timed_out:
        output.say(f"Gave up after {timeout:g} s. It goes on stopping.", err=True)
    sys.exit(0 if result.succeeded else 1)
