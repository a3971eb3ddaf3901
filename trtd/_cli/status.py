"""`trtctl status` and `trtctl wait`."""

import contextlib
import itertools
import sys
import time

import click
import msgspec

from trtd._api import daemons, waiting
from trtd._cli import options, output
from trtd._core.view import MemberView
from trtd._daemon.protocol import Status
from trtd._spec.hostlist import fold
from trtd._words import local_time, one_line

_WATCH_SECONDS = 0.25
_COLUMNS = ("HOSTS", "ROLE", "RANKS", "GPUS", "GPU TYPE", "TRTD")
_COLOURS = {"serving": "green", "refused": "red", "failed": "red", "stopped": "red"}


@click.command()
@options.spec_or_job
@options.as_json
@click.option("--watch", is_flag=True, help="Show each change, until Ctrl-C.")
def status(spec: daemons.Deployment, as_json: bool, watch: bool) -> None:
    """Show a deployment, or all on this host. Exits 0 only when serving."""
    found = daemons.statuses(spec)
    _show(found, spec, as_json=as_json, watch=watch)
    with contextlib.suppress(KeyboardInterrupt):
        while watch:
            time.sleep(_WATCH_SECONDS)
            before, found = found, daemons.statuses(spec)
            if found != before:
                _show(found, spec, as_json=as_json, watch=watch)
    sys.exit(0 if daemons.most_urgent(found).state == "serving" else 1)


@click.command()
@options.spec_or_job
@options.timeout
@click.option("--after", type=int, default=0, metavar="N", help="Wait for a generation above N.")
@click.option("--daemon", is_flag=True, help="Wait only until this host's daemon answers.")
@click.option(
    "--fail-fast",
    is_flag=True,
    help=f"Also give up once {waiting.MAX_FAILED_LAUNCHES} launches in a row have failed, or the "
    "unit trtd@NAME has ended or keeps crashing.",
)
@options.as_json
def wait(
    spec: daemons.Deployment,
    timeout: float | None,
    after: int,
    daemon: bool,
    fail_fast: bool,
    as_json: bool,
) -> None:
    """Wait until a deployment serves. Exits 1 at the timeout, a refusal, or a job's end."""
    say = output.narrator(as_json)
    result = waiting.wait(
        spec, timeout, after=after, for_daemon=daemon, fail_fast=fail_fast, say=say
    )
    found = result.statuses
    if result.failure:
        urgent = daemons.most_urgent(found)
        findings = (result.failure, *urgent.findings)
        found[found.index(urgent)] = msgspec.structs.replace(urgent, findings=findings)
    if as_json:
        _show(found, spec, as_json=True, watch=False)
    elif not result.succeeded:
        if result.timed_out and not result.failure:
            output.say(f"Gave up after {timeout:g} s.", err=True)
        output.print_findings(itertools.chain(*(each.findings for each in found)), err=True)
    sys.exit(0 if result.succeeded else 1)


def lines(status: Status) -> list[str]:
    state = click.style(status.state, fg=_COLOURS.get(status.state, "yellow"), bold=True)
    name = f"{one_line(status.deployment)}: " if status.deployment else ""
    shown = [f"{name}{state}", one_line(status.summary), *_facts(status)]
    if status.head:
        shown += ["", *output.table(_COLUMNS, _rows(status))]
    findings = [finding for finding in status.findings if finding.message != status.summary]
    if findings:
        return [*shown, "", *output.finding_lines(findings)]
    return [*shown, *(one_line(finding.remedy) for finding in status.findings)]


def _show(found: list[Status], spec: daemons.Deployment, *, as_json: bool, watch: bool) -> None:
    if as_json:
        fields = msgspec.to_builtins(daemons.most_urgent(found))
        every = {"deployments": found} if spec is None or len(found) > 1 else {}
        output.print_json(fields | every, on_one_line=watch)
        return
    if watch:
        click.clear()  # only on a terminal
        click.echo(f"--- {time.strftime('%F %T')}")
    click.echo("\n\n".join("\n".join(lines(each)) for each in found))


def _facts(status: Status) -> list[str]:
    facts: dict[str, str] = {}
    endpoints = status.endpoints
    if endpoints.url:
        facts["URL"], facts["Model name"] = endpoints.url, endpoints.model_name or ""
    if endpoints.http:
        facts["Endpoints"] = ", ".join([f"HTTP {endpoints.http}", *endpoints.besides_http])
    if status.parallelism:
        facts["Model"] = f"{status.parallelism}, gpus_per_node {status.gpus_per_node}"
    if status.revision:
        facts["Revision"] = f"{status.revision}, from {status.repository}"
    if status.retry_at:
        at = time.strftime("%T", time.localtime(status.retry_at))
        facts["Next launch"] = f"at {at}, or now with `trtctl retry`"
    if last := status.last_incident:
        when = local_time(last.at)
        where = f" on {last.host}" if last.host else ""
        facts["Last incident"] = f"{when}, generation {last.generation}: {last.cause}{where}"
    return [f"  {name + ':':15}{one_line(text)}" for name, text in facts.items()]


def _rows(status: Status) -> list[list[str]]:
    """Return one row for each set of hosts that are alike, the head first."""
    ranks: dict[str, list[int]] = {}
    for rank in status.ranks:
        ranks.setdefault(rank.host, []).append(rank.rank)
    groups: dict[tuple[str, ...], list[str]] = {}
    for member in status.members:
        alike = (member.role, _gpus(member), member.gpu_name, member.version or "")
        groups.setdefault(alike, []).append(member.host)
    rows = []
    for (role, *others), hosts in sorted(groups.items(), key=lambda each: each[0][0] != "head"):
        own = sorted(rank for host in hosts for rank in ranks.get(host, ()))
        rows.append([fold(hosts), role, output.numbered("rank", own), *others])
    return rows


def _gpus(member: MemberView) -> str:
    used = [gpu.index for gpu in member.gpus]
    free = [index for index in member.offered_gpus if index not in used]
    quarantined = [gpu.index for gpu in member.quarantine]
    taken = (list(member.taken_gpus), "held by another deployment")
    states = ((free, "free"), taken, (quarantined, "quarantined"))
    phrases = [output.numbered("GPU", used)] if used else []
    for indices, state in states:
        if indices:
            verb = "is" if len(indices) == 1 else "are"
            phrases.append(f"{output.numbered('GPU', indices)} {verb} {state}")
    return "; ".join(phrases)
