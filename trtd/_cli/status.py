"""`trtctl status` and `trtctl wait`."""

import contextlib
import itertools
import sys
import time

import click
import msgspec

from trtd._api import daemons, waiting
from trtd._cli import options, output, replica_table
from trtd._core.view import MemberView
from trtd._daemon.protocol import JobView, Status
from trtd._spec.hostlist import fold
from trtd._words import generation_name, local_time, one_line, spans

_WATCH_SECONDS = 0.25
_PLACES = {"head": 0, "worker": 1}  # in the table of hosts, before all other roles
_COLOURS = {"serving": "green", "refused": "red", "failed": "red", "stopped": "red"}


@click.command()
@options.spec_or_job
@options.as_json
@click.option("--watch", is_flag=True, help="Show each change, until Ctrl-C.")
@click.option("--all", "every", is_flag=True, help="Show each replica, also where many are alike.")
def status(spec: daemons.Deployment, as_json: bool, watch: bool, every: bool) -> None:
    """Show a deployment, or all on this host. Exits 0 only when serving, with any replica."""
    found = daemons.statuses(spec)
    _show(found, spec, as_json=as_json, watch=watch, every=every)
    with contextlib.suppress(KeyboardInterrupt):
        while watch:
            time.sleep(_WATCH_SECONDS)
            before, found = found, daemons.statuses(spec)
            if found != before:
                _show(found, spec, as_json=as_json, watch=watch, every=every)
    sys.exit(0 if daemons.most_urgent(found).state == "serving" else 1)


@click.command()
@options.spec_or_job
@options.timeout
@click.option("--after", type=int, default=0, metavar="N", help="Wait for a generation above N.")
@click.option(
    "--replicas", type=click.IntRange(min=1), metavar="N", help="Wait only until N replicas serve."
)
@click.option("--rollout", is_flag=True, help="Also wait until any rollout has ended.")
@click.option("--daemon", is_flag=True, help="Wait only until this host's daemon answers.")
@click.option(
    "--fail-fast",
    is_flag=True,
    help=f"Also give up once {waiting.MAX_FAILED_LAUNCHES} launches in a row have failed, a "
    "rollout is stuck, or the unit trtd@NAME has ended or keeps crashing.",
)
@options.as_json
def wait(
    spec: daemons.Deployment,
    timeout: float | None,
    after: int,
    replicas: int | None,
    rollout: bool,
    daemon: bool,
    fail_fast: bool,
    as_json: bool,
) -> None:
    """Wait until a deployment serves, with all its replicas.

    Exits 1 at the timeout, a refusal or a job's end, and with --rollout if that is stuck.
    """
    say = output.narrator(as_json)
    result = waiting.wait(
        spec,
        timeout,
        after=after,
        replicas=replicas,
        for_rollout=rollout,
        for_daemon=daemon,
        fail_fast=fail_fast,
        say=say,
        warn=output.warn,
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


def report(daemon: daemons.Daemon, sentence: str, as_json: bool) -> None:
    """Print what a command has done: that sentence, or as JSON the status that it has led to."""
    if as_json:
        output.print_json(daemon.client.await_daemon())
    else:
        output.say(sentence)


def lines(status: Status, *, every: bool = False) -> list[str]:
    """Return one deployment's status as text. With `every`, alike replicas do not share a row."""
    is_short = status.state == "serving" and not waiting.serves(status)
    colour = "yellow" if is_short else _COLOURS.get(status.state, "yellow")
    state = click.style(status.state, fg=colour, bold=True)
    name = f"{one_line(status.deployment)}: " if status.deployment else ""
    shown = [f"{name}{state}", one_line(status.summary), *_facts(status)]
    if status.wanted_replicas and status.replicas:
        shown += ["", *replica_table.lines(status, every=every)]
    if status.coordinator:
        has = "REPLICAS" if status.wanted_replicas else "RANKS"
        columns, rows = ["HOSTS", "ROLE", has, "GPUS", "GPU TYPE", "TRTD"], _rows(status)
        columns += ["WARM"] if any(row[-1] for row in rows) else []
        shown += ["", *output.table(columns, [row[: len(columns)] for row in rows])]
    findings = [finding for finding in status.findings if finding.message != status.summary]
    if findings:
        return [*shown, "", *output.finding_lines(findings)]
    return [*shown, *(one_line(finding.remedy) for finding in status.findings)]


def _show(
    found: list[Status],
    spec: daemons.Deployment,
    *,
    as_json: bool,
    watch: bool,
    every: bool = False,
) -> None:
    if as_json:
        fields = msgspec.to_builtins(daemons.most_urgent(found))
        listed = {"deployments": found} if spec is None or len(found) > 1 else {}
        output.print_json(fields | listed, on_one_line=watch)
        return
    if watch:
        click.clear()  # only on a terminal
        click.echo(f"--- {time.strftime('%F %T')}")
    click.echo("\n\n".join("\n".join(lines(each, every=every)) for each in found))


def _facts(status: Status) -> list[str]:
    facts: dict[str, str] = {}
    endpoints = status.endpoints
    is_single = not status.wanted_replicas  # else each replica has its own, in its row
    if endpoints.url and is_single:
        facts["URL"] = endpoints.url
    if endpoints.url:
        facts["Model name"] = endpoints.model_name or ""
    if endpoints.http and is_single:
        facts["Endpoints"] = ", ".join([f"HTTP {endpoints.http}", *endpoints.besides_http])
    if status.parallelism:
        facts["Model"] = f"{status.parallelism}, gpus_per_node {status.gpus_per_node}"
    if status.revision:
        facts["Revision"] = f"{status.revision}, from {status.repository}"
    if status.is_remote and status.host and not status.job:
        facts["Answered by"] = f"{status.host}, over the mesh"
    if status.leader:
        facts["Leader"] = status.leader
    if status.retry_at and is_single:
        facts["Next launch"] = output.next_launch(status.retry_at)
    if last := status.last_incident:
        when = local_time(last.at)
        where = f" on {last.host}" if last.host else ""
        which = generation_name(last.generation, last.replica)
        facts["Last incident"] = f"{when}, {which}: {last.cause}{where}"
    if status.job:
        facts |= _job_facts(status.job)
    return [f"  {name + ':':15}{one_line(text)}" for name, text in facts.items()]


def _job_facts(job: JobView) -> dict[str, str]:
    facts = {"Job": f"{job.id}, after job {job.predecessor}" if job.predecessor else str(job.id)}
    if job.ends_at is not None and job.minutes_left is not None:
        hours, minutes = divmod(job.minutes_left, 60)
        facts["Time left"] = f"{hours} h {minutes} min, until {local_time(job.ends_at)}"
    if job.health_port:
        facts["Health port"] = str(job.health_port)
    if job.successor:
        facts["Successor"] = f"job {job.successor}. {job.successor_summary or ''}".strip()
    elif job.successor_due_at:
        facts["Successor"] = f"due to be submitted at {local_time(job.successor_due_at)}"
    return facts


def _rows(status: Status) -> list[list[str]]:
    """Return one row for each set of hosts that are alike."""
    numbers: dict[str, set[int]] = {}  # of each host's ranks, or of its replicas
    for each in status.every_replica:
        for rank in each.ranks:
            number = each.replica if status.wanted_replicas else rank.rank
            numbers.setdefault(rank.host, set()).add(number)
    groups: dict[tuple[str, ...], list[str]] = {}
    for member in status.members:
        is_shown = member.role == "spare" and member.warm_percent is not None
        warm = f"{member.warm_percent}%" if is_shown else ""
        alike = (member.role, _gpus(member), member.gpu_name, member.version or "", warm)
        groups.setdefault(alike, []).append(member.host)
    rows = []
    for (role, *others), hosts in sorted(
        groups.items(), key=lambda each: _PLACES.get(each[0][0], 2)
    ):
        own = sorted({number for host in hosts for number in numbers.get(host, ())})
        has = spans(own) if status.wanted_replicas else output.numbered("rank", own)
        rows.append([fold(hosts), role, has, *others])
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
