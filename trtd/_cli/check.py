"""`trtctl check`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
import msgspec

from trtd._api import daemons
from trtd._cli import options, output
from trtd._findings import Finding, by_importance, errors
from trtd._sizes import size
from trtd._spec.hostlist import fold
from trtd._words import count, spans

if TYPE_CHECKING:
    from trtd._api.check import CheckResult
    from trtd._collective.result import Result
    from trtd._planning.checks.preflight import GpuBudget


@click.command("check")
@options.spec_or_job
@click.option("--offline", is_flag=True, help="Read only the spec and the model's files.")
@click.option(
    "--deep",
    is_flag=True,
    help="Also import the server's tensorrt_llm, and compare the plan with its own Mapping.",
)
@click.option(
    "--collective",
    is_flag=True,
    help="Also test MPI on the planned hosts, through their daemons, and NCCL if the GPUs are "
    "free.",
)
@click.option(
    "--host",
    metavar="NAME",
    help="Which of the spec's hosts this machine is, where no daemon runs and its name does not "
    "tell.",
)
@options.as_json
def check_command(
    spec: daemons.Deployment,
    offline: bool,
    deep: bool,
    collective: bool,
    host: str | None,
    as_json: bool,
) -> None:
    """List everything that would keep a deployment from serving. Exits 1 if there is an error.

    If its daemons run, every host is checked. If not, only this one is.
    """
    from trtd._api.check import check

    if offline and (deep or collective or host):
        raise click.UsageError("--offline cannot go with --deep, --collective or --host.")
    spec = options.required_spec(spec)
    checked = check(spec, offline=offline, deep=deep, host=host, as_resumed=collective)
    findings, tables = checked.findings, [_budget_lines(checked.budgets)]
    tested: dict[str, object] = {"links": (), "nccl": None}
    if collective:
        from trtd._api.collective import run

        result = run(spec)
        findings = by_importance([*findings, *result.findings])
        tested = {"links": result.links, "nccl": result.nccl}
        tables += [_link_lines(result), _nccl_lines(result)]
    if as_json:
        hosts = {"checked": checked.hosts, "unseen": checked.unseen}
        output.print_json(
            {"findings": findings, "hosts": hosts, "budget": checked.budgets, **tested}
        )
    else:
        blocks = [*tables, output.finding_lines(findings), [_summary(checked, findings)]]
        click.echo("\n\n".join("\n".join(block) for block in blocks if block))
    sys.exit(1 if errors(findings) else 0)


def _summary(checked: "CheckResult", findings: Sequence[Finding]) -> str:
    warnings = sum(finding.severity == "warning" for finding in findings)
    scope = checked.read + (f", and {fold(checked.hosts)}" if checked.hosts else "")
    counts = f"{count(len(errors(findings)), 'error')}, {count(warnings, 'warning')}"
    if checked.unfit and not errors(findings):  # the others can serve, so these only warn
        return f"Checked {scope}: {counts}. {fold(checked.unfit)} cannot take ranks."
    return f"Checked {scope}: {counts}."


def _budget_lines(budgets: Sequence["GpuBudget"]) -> list[str]:
    gpus: dict[GpuBudget, list[int]] = {}
    for budget in budgets:
        gpus.setdefault(msgspec.structs.replace(budget, gpu=0), []).append(budget.gpu)
    hosts: dict[tuple[str, ...], list[str]] = {}
    for budget, indices in gpus.items():
        hosts.setdefault((spans(sorted(indices)), *_cells(budget)), []).append(budget.host)
    header = ("HOST", "GPU", "TYPE", "MEMORY", "WEIGHTS", "POOLS", "CONTEXTS", "KV CACHE")
    rows = [(fold(of), *cells) for cells, of in hosts.items()]
    return output.table(header, rows) if rows else []


def _cells(budget: "GpuBudget") -> tuple[str, ...]:
    cache = "" if budget.kv_cache is None else f"{size(budget.kv_cache)}, {budget.kv_tokens} tokens"
    weights = size(budget.weights) if budget.weights else ""
    contexts = f"about {size(budget.contexts)}"
    return budget.name, size(budget.memory), weights, size(budget.pools), contexts, cache


def _link_lines(result: "Result") -> list[str]:
    rows = [
        [
            *link.hosts,
            f"{link.latency_seconds * 1e6:.0f} us",
            f"{link.bytes_per_second / 1e6:.0f} MB/s",
        ]
        for link in result.links
    ]
    return output.table(("FROM", "TO", "LATENCY", "BANDWIDTH"), rows) if rows else []


def _nccl_lines(result: "Result") -> list[str]:
    routes = result.nccl.routes if result.nccl else ()
    rows = [[*route.hosts, ", ".join(route.transports)] for route in routes]
    return output.table(("FROM", "TO", "NCCL USES"), rows) if rows else []
