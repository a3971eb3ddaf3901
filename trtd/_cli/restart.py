"""`trtctl restart` and `trtctl retry`."""

import sys
from collections.abc import Iterable

import click
import msgspec

from trtd._api import daemons
from trtd._api.reload import ReloadReport
from trtd._api.restart import Begun, end_backoffs, restart
from trtd._api.waiting import WaitResult
from trtd._cli import options, output, reload, status
from trtd._daemon.protocol import Status
from trtd._findings import Finding, by_importance, errors
from trtd._slurm import service
from trtd._slurm.job_client import JobClient


@click.command("restart")
@options.spec_or_job
@click.option(
    "--force", is_flag=True, help="Skip the hosts' checks. A restart by reload still makes them."
)
@options.no_wait
@options.timeout
@options.as_json
def restart_command(
    spec: daemons.Deployment, force: bool, no_wait: bool, timeout: float | None, as_json: bool
) -> None:
    """Let requests finish, launch the ranks anew, and wait for a token. Exits 1 if that fails.

    Every host first checks what it would launch, `env_file` too, while the old ranks serve. If
    the model's files have changed, it restarts by a reload, which rolls back if they fail.
    Replicas are replaced one at a time, and it returns when that rollout has ended.
    """
    daemon, say = daemons.connect(spec), output.narrator(as_json)
    warnings: list[Finding] = []  # for the JSON
    warn = warnings.extend if as_json else output.warn
    result = restart(daemon, timeout, force=force, wait=not no_wait, say=say, warn=warn)
    match result:
        case Begun.RESTART:
            status.report(daemon, "The restart has begun.", as_json)
        case Begun.RELOAD:
            status.report(daemon, "The model's files have changed, so a reload has begun.", as_json)
        case ReloadReport() if as_json:
            _print_status(daemon.client.await_daemon(), result.findings)
        case ReloadReport():
            reload.tell(result, has_replicas=bool(daemon.status.wanted_replicas))
        case WaitResult() if as_json:
            _print_status(result.statuses[0], [*filter(None, [result.failure]), *warnings])
        case WaitResult(succeeded=False):
            if result.timed_out:
                output.say(f"Gave up after {timeout:g} s.", err=True)
            output.warn([*filter(None, [result.failure]), *errors(result.statuses[0].findings)])
    sys.exit(0 if isinstance(result, Begun) or result.succeeded else 1)


@click.command()
@options.spec_or_job
@options.as_json
def retry(spec: daemons.Deployment, as_json: bool) -> None:
    """End a back-off, and launch now. With replicas, it ends that of each.

    A Slurm job that has failed to renew itself also tries that again.
    """
    daemon = daemons.connect(spec)
    resubmits = isinstance(spec, JobClient) and service.retry_successor(spec)
    if replicas := end_backoffs(daemon):
        whose = (
            f" of {output.numbered('replica', replicas)}" if daemon.status.wanted_replicas else ""
        )
        status.report(daemon, f"The back-off{whose} has ended.", as_json)
    elif resubmits:
        status.report(daemon, "The job submits a successor again.", as_json)
    else:
        status.report(daemon, f"There is no back-off to end. {daemon.status.summary}", as_json)


def _print_status(seen: Status, first: Iterable[Finding]) -> None:
    findings = by_importance([*first, *seen.findings])
    output.print_json(msgspec.structs.replace(seen, findings=findings))
