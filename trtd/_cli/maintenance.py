"""`trtctl drain`, `trtctl resume` and `trtctl quarantine`."""

import click
import msgspec

from trtd._api import daemons, host_state, maintenance
from trtd._cli import options, output, status
from trtd._spec.hostlist import fold
from trtd._words import local_time


@click.command()
@click.argument("host")
@options.spec_or_job
@click.option("--force", is_flag=True, help="Even if the other hosts cannot serve without it.")
@options.no_wait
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
    found = maintenance.members_on(host, spec, output.warn)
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
    found = maintenance.members_on(host, spec, output.warn)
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
    seen = daemons.connect(spec).status
    gpus = host_state.quarantined(seen)
    absent = [member.host for member in seen.members if not member.answers]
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


def _report_on_host(found: list[maintenance.Member], predicate: str, as_json: bool) -> None:
    if len(found) == 1:
        status.report(found[0].daemon, f"{found[0].host} {predicate}", as_json)
    elif as_json:
        every = [each.daemon.client.await_daemon() for each in found]
        output.print_json(msgspec.to_builtins(daemons.most_urgent(every)) | {"deployments": every})
    else:
        output.print_lines([f"{each.deployment}: {each.host} {predicate}" for each in found])


def _gpu_fields(gpus: host_state.QuarantinedGpus) -> list[dict[str, object]]:
    return [{"host": host, **msgspec.structs.asdict(gpu)} for host, gpu in gpus]
