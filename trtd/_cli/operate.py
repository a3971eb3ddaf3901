"""Commands that change a running deployment: restart, retry, drain, resume, quarantine and stop."""

import sys
from collections.abc import Iterable

import click
import msgspec

from trtd._api import daemons, host_state, maintenance
from trtd._api import restart as restarting
from trtd._api import stop as stopping
from trtd._api.reload import ReloadReport
from trtd._api.waiting import WaitResult
from trtd._cli import options, output, reload
from trtd._daemon.protocol import Status
from trtd._findings import Finding, by_importance, errors
from trtd._slurm import service
from trtd._slurm.job_client import JobClient
from trtd._spec.hostlist import fold
from trtd._words import local_time

_no_wait = click.option("--no-wait", is_flag=True, help="Return once the daemon has the request.")


@click.command()
@options.spec_or_job
@click.option(
    "--force", is_flag=True, help="Skip the hosts' checks. A restart by reload still makes them."
)
@_no_wait
@options.timeout
@options.as_json
def restart(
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
    result = restarting.restart(daemon, timeout, force=force, wait=not no_wait, say=say, warn=warn)
    match result:
        case restarting.Begun.RESTART:
            _report(daemon, "The restart has begun.", as_json)
        case restarting.Begun.RELOAD:
            _report(daemon, "The model's files have changed, so a reload has begun.", as_json)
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
    sys.exit(0 if isinstance(result, restarting.Begun) or result.succeeded else 1)


@click.command()
@options.spec_or_job
@options.as_json
def retry(spec: daemons.Deployment, as_json: bool) -> None:
    """End a back-off, and launch now. With replicas, it ends that of each.

    A Slurm job that has failed to renew itself also tries that again.
    """
    daemon = daemons.connect(spec)
    resubmits = isinstance(spec, JobClient) and service.retry_successor(spec)
    if replicas := restarting.retry(daemon):
        whose = (
            f" of {output.numbered('replica', replicas)}" if daemon.status.wanted_replicas else ""
        )
        _report(daemon, f"The back-off{whose} has ended.", as_json)
    elif resubmits:
        _report(daemon, "The job submits a successor again.", as_json)
    else:
        _report(daemon, f"There is no back-off to end. {daemon.status.summary}", as_json)


@click.command()
@click.argument("host")
@options.spec_or_job
@click.option("--force", is_flag=True, help="Even if the other hosts cannot serve without it.")
@_no_wait
@options.timeout
@options.as_json
def drain(
    host: str,
    spec: daemons.Deployment,
    force: bool,
    no_wait: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Move the ranks off HOST, and keep them off until `resume`.

    Without SPEC it covers every deployment here that lists HOST. The other hosts are checked and
    requests finish first. It returns once HOST has no ranks, while a model may still load on the
    others: `trtctl wait` waits for that.
    """
    found = maintenance.listings(host, spec, output.warn)
    maintenance.drain(found, timeout, force=force, wait=not no_wait, warn=output.warn)
    done = "is drained: it has no ranks, and gets none until it is resumed."
    _report_on_host(found, "is being drained." if no_wait else done, as_json)


@click.command()
@click.argument("host")
@options.spec_or_job
@options.as_json
def resume(host: str, spec: daemons.Deployment, as_json: bool) -> None:
    """Let a HOST that is drained or set aside take ranks again. No running ranks move.

    Without SPEC it covers every deployment here that lists HOST.
    """
    found = maintenance.listings(host, spec, output.warn)
    for each in found:
        output.warn(host_state.resume(each.daemon, each.host))
    _report_on_host(found, "may take ranks again.", as_json)


@click.group()
def quarantine() -> None:
    """List or clear the GPUs that a hardware fault has taken out of use."""


@quarantine.command("list")
@options.spec_or_job
@options.as_json
def list_gpus(spec: daemons.Deployment, as_json: bool) -> None:
    """Show the GPUs in quarantine, on all hosts."""
    status = daemons.connect(spec).status
    gpus = host_state.quarantined(status)
    absent = [member.host for member in status.members if not member.answers]
    if as_json:
        output.print_json({"quarantine": _gpu_fields(gpus), "absent": absent})
        return
    rows = [[host, str(gpu.index), gpu.id, local_time(gpu.since), gpu.reason] for host, gpu in gpus]
    header = ("HOST", "GPU", "UUID", "SINCE", "REASON")
    output.print_lines(output.table(header, rows) if rows else ["No GPU is in quarantine."])
    if absent:
        output.say(f"Nothing is known of {fold(absent)}, where no trtd answers.")


@quarantine.command()
@options.spec_or_job
@click.option("--host", metavar="NAME", help="Only this host's GPUs.")
@click.option("--gpu", metavar="GPU", help="Only this GPU: its UUID, or with --host its index.")
@click.option("--all", "every", is_flag=True, help="All GPUs in quarantine, on every host.")
@options.as_json
def clear(
    spec: daemons.Deployment, host: str | None, gpu: str | None, every: bool, as_json: bool
) -> None:
    """Put repaired GPUs back in use. A model that serves stays where it is."""
    daemon = daemons.connect(spec)
    host = None if host is None else daemon.host_named(host)
    chosen = host_state.choose_quarantined(daemon, host, gpu, every=every)
    for where, each in chosen:
        output.warn(host_state.clear_quarantine(daemon, where, each))
    if as_json:
        output.print_json({"cleared": _gpu_fields(chosen)})
        return
    for where, each in chosen:
        output.say(f"GPU {each.index} of {where} is back in use.")
    if not chosen:
        output.say(f"No GPU is in quarantine{f' on {host}' if host else ''}.")


@click.command()
@options.spec_or_job
@click.option("--no-wait", is_flag=True, help="Return once all have the request.")
@options.timeout
@options.as_json
def stop(spec: daemons.Deployment, no_wait: bool, timeout: float | None, as_json: bool) -> None:
    """Let requests finish, and end a deployment on all its hosts. It needs SPEC or --job.

    systemd does not start it again before `systemctl start` or a boot. A Slurm job ends with its
    predecessor and successor. It exits 1 if a host could not be told.
    """
    say, spec = output.narrator(as_json), daemons.resolved(spec)
    if spec is None:
        raise click.UsageError("Say what to stop, with SPEC or --job.")
    if isinstance(spec, JobClient):
        result = stopping.stop_job(spec, timeout, wait=not no_wait, say=say)
    else:
        result = stopping.stop(spec, timeout, wait=not no_wait, say=say)
        if not (as_json or result.succeeded):
            output.warn(result.statuses[0].findings)
    if as_json:
        output.print_json(result.statuses[0])
    elif result.timed_out:
        output.say(f"Gave up after {timeout:g} s. It goes on stopping.", err=True)
    sys.exit(0 if result.succeeded else 1)


def _report(daemon: daemons.Daemon, sentence: str, as_json: bool) -> None:
    if as_json:
        output.print_json(daemon.client.await_daemon())
    else:
        output.say(sentence)


def _print_status(status: Status, first: Iterable[Finding]) -> None:
    findings = by_importance([*first, *status.findings])
    output.print_json(msgspec.structs.replace(status, findings=findings))


def _report_on_host(found: list[maintenance.Listing], predicate: str, as_json: bool) -> None:
    if len(found) == 1:
        _report(found[0].daemon, f"{found[0].host} {predicate}", as_json)
    elif as_json:
        every = [each.daemon.client.await_daemon() for each in found]
        output.print_json(msgspec.to_builtins(daemons.most_urgent(every)) | {"deployments": every})
    else:
        output.print_lines([f"{each.name}: {each.host} {predicate}" for each in found])


def _gpu_fields(gpus: host_state.QuarantinedGpus) -> list[dict[str, object]]:
    return [{"host": host, **msgspec.structs.asdict(gpu)} for host, gpu in gpus]
