"""Checks a deployment: its spec and model, its hosts, and then TensorRT-LLM itself."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from trtd._causes import Cause
from trtd._core.replicas import placement, rollout
from trtd._findings import Finding, TrtdError, by_importance, errors
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.checks.preflight import GpuBudget, Preflight, check_hosts
from trtd._planning.checks.waiver import waiving, waiving_warnings
from trtd._spec.locate import is_for_a_unit, locate
from trtd._spec.reader import read_spec
from trtd._spec.schema import Spec
from trtd._survey import offline_check

if TYPE_CHECKING:
    from trtd._api.inventories import HostInventories


@dataclass(frozen=True)
class CheckResult:
    """What a check has found, and how far it got."""

    findings: tuple[Finding, ...]
    read: str = "the spec and the model"  # completes "Checked ..."
    hosts: tuple[str, ...] = ()  # that were checked
    unseen: tuple[str, ...] = ()  # that were not
    unfit: tuple[str, ...] = ()  # that were checked, and could not take ranks
    budgets: tuple[GpuBudget, ...] = ()


def check(
    argument: str, *, offline: bool, deep: bool, host: str | None, as_resumed: bool = False
) -> CheckResult:
    """Return all that would keep a deployment from serving.

    With `as_resumed`, drained hosts are checked and counted like the others.
    """
    try:
        path = locate(argument)
        spec = read_spec(path, may_await_job=not is_for_a_unit(path))
    except TrtdError as error:
        return CheckResult(by_importance(error.findings), read="the spec")
    own = waiving_warnings(offline_check.findings(spec), spec.waive)
    if spec.awaits_job:
        return CheckResult(_with_waivers(spec, *own, _NO_HOSTS))
    if offline:
        return CheckResult(_with_waivers(spec, *own), unseen=tuple(spec.hosts))

    from trtd._api.inventories import gather
    from trtd._api.neighbours import taken_gpus

    seen = gather(spec, host)
    if seen.is_remote and not spec.job:
        own = ()  # the model need not be on this machine, and each host has checked its own
    drained = () if as_resumed else seen.drained
    preflight = check_hosts(
        spec,
        seen.inventories,
        offline=own,
        constraints=seen.constraints,
        drained=drained,
        taken=taken_gpus(spec) if len(seen.inventories) < len(spec.hosts) else None,
    )
    deeper = [_check_import(spec, seen, preflight)] if deep else []
    return CheckResult(
        _with_waivers(
            spec,
            *own,
            *preflight.findings,
            *_too_few(spec, preflight),
            *waiving(deeper, spec.waive),
            *seen.findings,
        ),
        hosts=tuple(host for host in spec.hosts if host in seen.inventories),
        unseen=tuple(host for host in spec.hosts if host not in seen.inventories),
        unfit=tuple(host for host, each in seen.inventories.items() if errors(each.findings)),
        budgets=preflight.budgets,
    )


def _too_few(spec: Spec, preflight: Preflight) -> list[Finding]:
    """Return a warning if some replicas fit, but not all."""
    if not spec.replicas:
        return []
    constraints = PlacementConstraints(None, spec.ranks_per_host)
    pool = placement.Pool(
        inventories=preflight.inventories, constraints=constraints, slots=spec.slots
    )
    fit = len(placement.preview(pool, spec.replicas))
    return [rollout.too_few(fit, spec.replicas)] if 0 < fit < spec.replicas else []


def _check_import(spec: Spec, seen: "HostInventories", preflight: Preflight) -> Finding:
    from trtd._host import network, programs
    from trtd._servers.tensorrt_llm import import_check
    from trtd._spec.secrets import read_env_file

    if not seen.inventories:
        return import_check.skipped("no host was seen", "Run it on one of the spec's hosts.")
    if spec.job and not network.own_hosts(spec):
        remedy = "Run it inside the job, under `srun --jobid=ID --overlap --nodes=1`."
        return import_check.skipped("this machine is none of the job's nodes", remedy)
    if preflight.layout is None:
        return import_check.skipped("there is no plan", "Fix the other errors first.")
    secrets = {}
    with contextlib.suppress(TrtdError):  # the host's findings say so
        secrets = read_env_file(spec.env_file) if spec.env_file else {}
    runtime = max((each.needs.runtime for each in seen.inventories.values()), key="import".__eq__)
    return import_check.check(preflight.layout, runtime, programs.environment(spec), secrets)


def _with_waivers(spec: Spec, *findings: Finding) -> tuple[Finding, ...]:
    """Apply the spec's `waive`, and say so of each error that it names but cannot lift."""
    return by_importance(
        msgspec.structs.replace(each, remedy=f"{each.remedy} `waive` cannot lift this one.")
        if each.cause in spec.waive and each.severity == "error"
        else each
        for each in waiving_warnings(findings, spec.waive)
    )


_NO_HOSTS = Finding(
    cause=Cause.HOST_NOT_SEEN,
    severity="note",
    message="The spec has no `hosts` or `hostfile`, so it is for a Slurm job, and no host was "
    "checked.",
    remedy="Check a running job's nodes with --job ID. For `trtd run`, add the hosts.",
)
