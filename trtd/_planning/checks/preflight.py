"""The findings of `trtctl check`: all that is wrong with the hosts, in one pass."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from trtd._causes import Cause
from trtd._findings import Finding, by_importance, errors
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.checks import budget
from trtd._planning.checks.waiver import waiving_warnings
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.layout import Layout
from trtd._planning.planner import merge, plan, taken_gpus
from trtd._spec.hostlist import fold
from trtd._spec.schema import Spec

_PLACEMENT = (Cause.NOT_ENOUGH_GPUS, Cause.MPI_NOT_ENOUGH_SLOTS, Cause.RANK_GPU_MAPPING)


class GpuBudget(budget.Budget, frozen=True, kw_only=True):
    """One GPU's row in the memory budget of `trtctl check`."""

    host: str
    gpu: int
    name: str


@dataclass(frozen=True)
class Preflight:
    """The findings of a check, and the layout and memory budgets that it expects."""

    findings: tuple[Finding, ...] = ()
    layout: Layout | None = None  # the one that there would be if all errors were fixed
    budgets: tuple[GpuBudget, ...] = ()
    inventories: Mapping[str, Inventory] = field(default_factory=dict)  # seen or assumed


def check_hosts(
    spec: Spec,
    seen: Mapping[str, Inventory],
    *,
    offline: Collection[Finding],
    constraints: PlacementConstraints,
    drained: Collection[str] = (),
    taken: Mapping[str, Collection[int]] | None = None,
) -> Preflight:
    """Check the inventories that were `seen`, as if the deployment were to launch now.

    A host that was not seen is assumed to be like one that was, and that never causes an error.
    Other deployments hold only those of its GPUs whose indices are in `taken`.
    `offline` are the findings of the spec and the model alone, which are not repeated.
    """
    seen = {host: _without(offline, each) for host, each in seen.items() if host not in drained}
    if not seen:
        return Preflight()
    like = max(seen, key=lambda host: (not errors(seen[host].findings), len(seen[host].free_gpus)))
    hosts = [host for host in spec.hosts if host not in drained]
    inventories = {
        host: seen.get(host) or _assumed(spec, host, like, seen[like], (taken or {}).get(host, ()))
        for host in hosts
    }

    if len(spec.hosts) == 1:
        # The only host is the head, so its ports are checked even if there is no plan.
        constraints = PlacementConstraints(hosts[0], constraints.ranks_per_host)
    actual = plan(inventories, constraints)
    layout, findings = actual.layout, list(actual.findings)
    if layout:
        findings += map(_as_avoided, taken_gpus(inventories))
    else:
        # A host that is kept out hides what else would be wrong with it, and makes GPUs look few.
        fixed = plan({host: _as_if_fixed(each) for host, each in inventories.items()}, constraints)
        reported = {each.message for each in fixed.findings}
        findings = [each for each in findings if each.where and each.message not in reported]
        findings += [each for each in fixed.findings if each.where]
        if fixed.layout:
            findings += merge({fixed.layout.head: inventories[fixed.layout.head].head_findings})
        if not _shortage_is_secondary(seen, offline):
            shortage = (each for each in fixed.findings if not each.where)
            findings += _uncertain(shortage, [host for host in hosts if host not in seen])
        lenient = (
            *spec.waive,
            Cause.GPU_OUT_OF_MEMORY,
            Cause.PEER_ACCESS_UNSUPPORTED,
            Cause.GPU_EXCLUSIVE_MODE,
            Cause.IMEX_CHANNEL_MISSING,
        )
        forced = {host: _as_if_fixed(each, lenient) for host, each in inventories.items()}
        layout = fixed.layout or plan(forced, constraints).layout
    findings += _as_possible_head(seen, findings)
    return Preflight(
        by_importance(waiving_warnings(findings, spec.waive)),
        layout,
        tuple(_budgets(layout, inventories)) if layout else (),
        inventories,
    )


def _without(reported: Collection[Finding], inventory: Inventory) -> Inventory:
    return msgspec.structs.replace(
        inventory,
        findings=tuple(each for each in inventory.findings if each not in reported),
        head_findings=tuple(each for each in inventory.head_findings if each not in reported),
    )


def _assumed(
    spec: Spec, host: str, like: str, inventory: Inventory, taken: Collection[int]
) -> Inventory:
    settings, other, gpus = spec.hosts[host], spec.hosts[like], inventory.gpus
    if (settings.gpus, settings.declared_gpus) != (other.gpus, other.declared_gpus):
        named = settings.declared_gpus if settings.gpus is None else settings.gpus
        number = len(gpus if named is None else named)
        gpus = tuple(Gpu(id=str(index), index=index) for index in range(number))
    gpus = tuple(
        msgspec.structs.replace(
            gpu, taken=gpu.index in taken, tested=False, held=0 if gpu.taken else gpu.held
        )
        for gpu in gpus
    )
    return msgspec.structs.replace(
        inventory, gpus=gpus, slots=settings.slots, head_findings=(), assumed_like=like
    )


def _as_avoided(taken: Finding) -> Finding:
    remedy = "Nothing needs doing: the other GPUs are enough."
    return msgspec.structs.replace(taken, severity="note", remedy=remedy)


def _as_if_fixed(inventory: Inventory, waived: tuple[str, ...] = ()) -> Inventory:
    """Return the inventory without its errors, and with all of its GPUs free."""
    return msgspec.structs.replace(
        inventory,
        gpus=tuple(
            msgspec.structs.replace(gpu, taken=False, tested=False, held=0)
            for gpu in inventory.gpus
        ),
        findings=tuple(each for each in inventory.findings if each.severity != "error"),
        head_findings=(),
        waived=waived or inventory.waived,
    )


def _shortage_is_secondary(seen: Mapping[str, Inventory], offline: Iterable[Finding]) -> bool:
    """Whether a shortage of GPUs only follows from an error that is reported anyway."""
    is_blind = any(
        errors(each.findings) and (each.shape is None or not each.gpus) for each in seen.values()
    )
    return is_blind or any(each.cause in _PLACEMENT for each in errors(offline))


def _uncertain(findings: Iterable[Finding], unseen: list[str]) -> Iterator[Finding]:
    for finding in findings:
        if unseen:
            message = f"{finding.message} That takes {fold(unseen)} to be like what was seen."
            yield msgspec.structs.replace(finding, severity="warning", message=message)
        else:
            yield finding


def _as_possible_head(
    seen: Mapping[str, Inventory], reported: Iterable[Finding]
) -> tuple[Finding, ...]:
    messages = {each.message for each in reported}
    return merge(
        {
            host: [
                msgspec.structs.replace(
                    each.as_warning(), message=f"{each.message} That matters if it becomes head."
                )
                for each in errors(inventory.head_findings)
                if each.message not in messages
            ]
            for host, inventory in seen.items()
        }
    )


def _budgets(layout: Layout, inventories: Mapping[str, Inventory]) -> Iterator[GpuBudget]:
    shown = set()
    # A host that was seen goes before its copies, which stand for it if it has no ranks.
    for placement in sorted(
        layout.placements, key=lambda p: bool(inventories[p.host].assumed_like)
    ):
        host = inventories[placement.host].assumed_like or placement.host
        if host not in shown:
            shown.add(host)
            for gpu, each in budget.of_placement(placement, inventories[placement.host]):
                fields = msgspec.structs.asdict(each)
                yield GpuBudget(host=host, gpu=gpu.index, name=gpu.name, **fields)
