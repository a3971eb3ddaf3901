"""The arguments and options that several commands share."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import click

from trtd._api.daemons import Deployment
from trtd._cli import output
from trtd._slurm.job_client import JobClient
from trtd._slurm.service import NamedJob
from trtd._spec.schema import MAX_REPLICAS

F = TypeVar("F", bound=Callable[..., Any])
_JOB_ID = click.IntRange(1, 1 << 32)


class _Job(click.types.StringParamType):
    """A Slurm job's id, or else the name of the deployment that it serves."""

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value.removeprefix("-").isdecimal():
            return str(_JOB_ID.convert(int(value), param, ctx))
        if not value or "/" in value or not value.isprintable():
            self.fail("Give a job's id, or its spec's name without the folder.", param, ctx)
        return value


JOB = _Job()


def job_client(job: str) -> JobClient:
    return JobClient(int(job)) if job.isdecimal() else NamedJob(job.removesuffix(".toml"))


def spec_or_job(command: F) -> F:
    """Add SPEC and --job. With --job, the command gets a JobClient as its `spec`."""

    @click.argument("spec", required=False)
    @click.option(
        "--job", type=JOB, metavar="ID|NAME", help="A Slurm job of yours, in place of SPEC."
    )
    @functools.wraps(command)
    def with_job(*, spec: str | None, job: str | None, **others: object) -> object:
        if job is not None and spec is not None:
            raise click.UsageError("Give either SPEC or --job.")
        return command(spec=spec if job is None else job_client(job), **others)

    return cast("F", with_job)


def required_spec(spec: Deployment) -> str:
    """Return the spec for a command that reads it, and so cannot do without one."""
    if spec is None:
        raise click.UsageError("Missing argument 'SPEC'.")
    return str(spec.record()) if isinstance(spec, JobClient) else spec


def _note_json(context: click.Context, _: click.Parameter, value: bool) -> bool:
    context.meta[output.JSON_KEY] = value
    return value


def refuse_nan(_: click.Context, __: click.Parameter, seconds: float | None) -> float | None:
    if seconds and math.isnan(seconds):
        raise click.BadParameter("nan is not a number of seconds.")
    return seconds


as_json = click.option("--json", "as_json", is_flag=True, callback=_note_json, help="Print JSON.")
no_wait = click.option("--no-wait", is_flag=True, help="Return once the daemon has the request.")


def replica(help_text: str) -> Callable[[F], F]:
    return click.option(
        "--replica", type=click.IntRange(1, MAX_REPLICAS), metavar="N", help=help_text
    )


timeout = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    callback=refuse_nan,
    metavar="SECONDS",
    help="Stop waiting after this long, and exit 1. Default: never.",
)
