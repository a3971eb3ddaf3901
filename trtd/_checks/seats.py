"""Which GPUs a layout may draw on, and what is wrong with the seats that it has made of them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from trtd._checks import budget, links
from trtd._checks.waiver import waiving
from trtd._findings import Finding
from trtd._plan.inventory import Gpu, Inventory
from trtd._plan.layout import Layout

GpusByHost = Mapping[str, tuple[Gpu, ...]]


def too_small(inventory: Inventory, waived: Collection[str]) -> Mapping[Gpu, Finding]:
    return {} if budget.TOO_SMALL in waived else budget.too_small(inventory)


def choices(inventories: Mapping[str, Inventory], waived: Collection[str]) -> Iterator[GpusByHost]:
    """The GPUs of each compute capability alone, the commonest first, and then all together."""
    usable = {}
    for host, inventory in inventories.items():
        unfit = too_small(inventory, waived)
        usable[host] = tuple(gpu for gpu in inventory.free_gpus if not (unfit and gpu in unfit))
    kinds = Counter(gpu.capability for gpus in usable.values() for gpu in gpus if gpu.capability)
    for kind, _ in kinds.most_common() if len(kinds) > 1 else ():
        yield {
            host: tuple(gpu for gpu in gpus if gpu.capability in (kind, ""))
            for host, gpus in usable.items()
        }
    yield usable


def review(
    layout: Layout, inventories: Mapping[str, Inventory], waived: Collection[str]
) -> dict[str, tuple[Finding, ...]]:
    """For each host of the layout. An error means that it cannot have that seat."""
    mixed = tuple(links.mixed_types(layout, inventories[layout.head]))
    largest = max(
        gpu.memory or float("inf") for seat in layout.seats for gpu in seat.gpus[: seat.rank_count]
    )
    found = {}
    for seat in layout.seats:
        inventory = inventories[seat.host]
        findings = (
            *budget.review(seat, inventory, largest),
            *links.peer_access(layout, seat, inventory),
            *links.rdma(layout, inventory),
            *mixed,
        )
        found[seat.host] = waiving(findings, waived)
    return found
