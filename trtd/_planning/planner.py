"""Chooses a layout from the members' inventories. Every member would choose the same one."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import msgspec

from trtd._causes import Cause
from trtd._findings import Finding, by_importance, errors
from trtd._planning.blocks import Block, Offer, PlacementConstraints, place
from trtd._planning.checks import gpu_rules, links, placements, versions
from trtd._planning.checks.waiver import waiving
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.layout import HostPlacement, Layout
from trtd._planning.model_facts import Shape
from trtd._spec.hostlist import fold
from trtd._words import spans

# These keep GPUs out of a plan, and may be fixed while the daemons wait.
_FIXABLE = (
    Cause.GPU_HARDWARE_FAULT,
    Cause.GPU_RECOVERING,
    Cause.GPU_EXCLUSIVE_MODE,
    Cause.IMEX_CHANNEL_MISSING,
)
_ByHost = Mapping[str, Iterable[Finding]]


@dataclass(frozen=True)
class Plan:
    """A layout, or None if there is none, with the findings that explain the choice."""

    layout: Layout | None
    findings: tuple[Finding, ...]
    hopeless: bool = False  # no host is faulty or busy, so waiting for these hosts cannot help


@dataclass(frozen=True)
class _Attempt:
    layout: Layout | None
    findings: _ByHost  # of its placements, and of the GPUs and hosts that it had to do without
    shortage: Finding | None = None


def plan(inventories: Mapping[str, Inventory], constraints: PlacementConstraints) -> Plan:
    """Place the ranks on the largest group of hosts that have the same model, MPI and server.

    `inventories` is in the host list's order.
    """
    waived = {cause for inventory in inventories.values() for cause in inventory.waived}
    groups: dict[tuple[Shape, str, int, str], dict[str, Inventory]] = {}
    releases = {host: versions.of_server(each) for host, each in inventories.items()}
    usual = Counter(filter(None, releases.values())).most_common(1)  # stands in for an unknown one
    for host, inventory in inventories.items():
        if inventory.shape and not errors(inventory.findings):
            mpi = 0 if Cause.MPI_VERSION_MISMATCH in waived else inventory.mpi_major
            release = releases[host] or (usual[0][0] if usual else "")
            groups.setdefault((inventory.shape, inventory.revision, mpi, release), {})[host] = (
                inventory
            )
    largest_first = sorted(groups.items(), key=lambda item: -len(item[1]))
    own = {host: (*each.findings, *gpu_rules.held(each.gpus)) for host, each in inventories.items()}
    findings = list(_merged_by_origin(own, inventories))

    failures = []
    for (shape, revision, *_), group in largest_first:
        attempt = _attempt(shape, revision, group, constraints, waived)
        if (layout := attempt.layout) is None:
            failures.append(attempt)
            continue
        findings += _differences(group, groups.values())
        findings += waiving(versions.across_hosts(group), waived)
        findings += _merged_by_origin(attempt.findings, inventories)
        obstacles = merge({layout.head: group[layout.head].head_findings})
        if errors(obstacles):
            return Plan(None, by_importance([*obstacles, *findings]))
        return Plan(layout, by_importance(map(_at_most_warning, [*obstacles, *findings])))

    if largest_first:
        findings += _differences(largest_first[0][1], groups.values())
    findings += taken_gpus(inventories)
    of_placements = (f for failure in failures for each in failure.findings.values() for f in each)
    may_change = (
        errors(findings)
        or any(finding.cause in _FIXABLE for finding in (*findings, *of_placements))
        or any(inventory.shape is None for inventory in inventories.values())
        or constraints.head not in (None, *inventories)
    )
    hopeless = (bool(failures) and not may_change) or _suits_no_host(inventories)
    if constraints.head and constraints.head in inventories:
        findings += merge({constraints.head: inventories[constraints.head].head_findings})
    for failure in failures[:1]:
        findings += [
            *_merged_by_origin(failure.findings, inventories),
            *filter(None, [failure.shortage]),
        ]
    return Plan(None, by_importance(findings), hopeless)


def merge(findings: Mapping[str, Iterable[Finding]]) -> tuple[Finding, ...]:
    """Return equal findings of several hosts as one, with those hosts folded in `where`."""
    hosts: dict[Finding, list[str]] = {}
    for host, own in findings.items():
        for finding in dict.fromkeys(own):
            hosts.setdefault(finding, []).append(host)
    return tuple(
        msgspec.structs.replace(finding, where=", ".join(filter(None, [fold(of), finding.where])))
        for finding, of in hosts.items()
    )


def _merged_by_origin(
    findings: _ByHost, inventories: Mapping[str, Inventory]
) -> tuple[Finding, ...]:
    """Merge findings. Those of an assumed inventory go to the host that it was copied from."""
    seen: dict[str, list[Finding]] = {}
    for host, own in findings.items():
        seen.setdefault(inventories[host].assumed_like or host, []).extend(own)
    return merge(seen)


def _attempt(
    shape: Shape,
    revision: str,
    group: Mapping[str, Inventory],
    constraints: PlacementConstraints,
    waived: Collection[str],
) -> _Attempt:
    unfit = {
        host: gpu_rules.for_gpus(placements.too_small(inventory, waived).items())
        for host, inventory in group.items()
    }
    shortage = None
    for choice in placements.choices(group, waived, shape.world_size, constraints.ranks_per_host):
        usable, refused = dict(choice), dict(unfit)
        while not isinstance(placed := place(shape, _offers(usable, group), constraints), Finding):
            layout = Layout(
                shape=shape,
                revision=revision,
                placements=_host_placements(shape, placed, usable, group),
            )
            reviews = placements.review(layout, group, waived)
            if not any(map(errors, reviews.values())):
                return _Attempt(layout, {h: (*refused[h], *reviews.get(h, ())) for h in group})
            # Hosts that are built alike are dropped together, or hundreds would each take a round.
            hardware_of = {host: _hardware(gpus, group[host]) for host, gpus in usable.items()}
            faults = {
                hardware_of[host]: errors(each) for host, each in reviews.items() if errors(each)
            }
            for host in [host for host, hardware in hardware_of.items() if hardware in faults]:
                refused[host] += faults[hardware_of[host]]
                del usable[host]
        shortage = placed
    # A shortage is not reported if held or unfit GPUs explain it, since those are.
    every = {host: tuple(g for g in each.gpus if not g.taken) for host, each in group.items()}
    if every != usable and not isinstance(
        place(shape, _offers(every, group), constraints), Finding
    ):
        shortage = None
    return _Attempt(None, refused, shortage)


def _hardware(gpus: Iterable[Gpu], inventory: Inventory) -> tuple[object, ...]:
    """Return all of a host's properties that decide whether its placement is refused."""
    each = ((g.index, g.memory, g.no_peers, g.exclusive, g.nvlink_domain) for g in gpus)
    return inventory.imex, *each


def _offers(gpus: placements.GpusByHost, inventories: Mapping[str, Inventory]) -> dict[str, Offer]:
    return {host: Offer(len(own), inventories[host].slots) for host, own in gpus.items()}


def _host_placements(
    shape: Shape,
    blocks: tuple[Block, ...],
    gpus: placements.GpusByHost,
    inventories: Mapping[str, Inventory],
) -> tuple[HostPlacement, ...]:
    group = min(shape.tp, blocks[0].ranks)
    return tuple(
        HostPlacement(
            host=block.host,
            first_rank=position * blocks[0].ranks,
            rank_count=block.ranks,
            gpus=links.connected_first(gpus[block.host], group)[: block.visible_gpus],
            interface=inventories[block.host].interface,
        )
        for position, block in enumerate(blocks)
    )


def _suits_no_host(inventories: Mapping[str, Inventory]) -> bool:
    """Whether no host's release can load the engine, so that the model is what is wrong."""
    return bool(inventories) and all(
        any(
            finding.cause == Cause.ENGINE_VERSION_MISMATCH for finding in errors(inventory.findings)
        )
        for inventory in inventories.values()
    )


def _differences(
    chosen: Mapping[str, Inventory], groups: Iterable[Mapping[str, Inventory]]
) -> Iterable[Finding]:
    ours = next(iter(chosen.values()))
    for group in groups:
        theirs = next(iter(group.values()))
        if group is not chosen and theirs.mpi_major != ours.mpi_major:
            yield Finding(
                cause=Cause.MPI_VERSION_MISMATCH,
                where=fold(group),
                message=f"This host has Open MPI {theirs.mpi_major}, but Open MPI "
                f"{ours.mpi_major} is on {fold(chosen)}.",
                remedy="Install the same Open MPI on every host, or name it with `mpirun`.",
            )
        elif mismatch := versions.other_server(chosen, group):
            yield mismatch
        elif group is not chosen:
            yield Finding(
                cause=Cause.REVISION_MISMATCH,
                where=fold(group),
                message="This host's model files, `env`, `server_args` or ports differ from those "
                f"on {fold(chosen)}.",
                remedy="Copy the same model and spec to every host, then run `trtctl reload`.",
            )


def taken_gpus(inventories: Mapping[str, Inventory]) -> tuple[Finding, ...]:
    """Return an error for the hosts on which something else of trtd's holds GPUs."""
    findings = {}
    for host, inventory in inventories.items():
        if tested := [gpu.index for gpu in inventory.gpus if gpu.tested]:
            message = f"`trtctl check --collective` is testing GPU {spans(tested)}."
            findings[host] = [
                Finding(cause=Cause.GPU_TAKEN, message=message, remedy="Wait for it.")
            ]
        elif taken := [gpu.index for gpu in inventory.gpus if gpu.taken]:
            finding = Finding(
                cause=Cause.GPU_TAKEN,
                message=f"Another deployment holds GPU {spans(taken)}.",
                remedy="Use other hosts or GPUs, or stop that deployment if it is not needed. "
                "`trtctl status` on the host lists its deployments.",
            )
            findings[host] = [finding]
    return merge(findings)


def _at_most_warning(finding: Finding) -> Finding:
    """Lower an error to a warning, for a plan that does without the faulty host."""
    return finding.as_warning() if finding.severity == "error" else finding
