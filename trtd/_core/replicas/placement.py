"""Finds the hosts, the GPUs and the slot for one more copy."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from trtd._core.replicas.copies import Copy
from trtd._core.suspects import Suspect
from trtd._core.targets import LaunchConfig
from trtd._findings import Finding, errors
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.inventory import Inventory
from trtd._planning.layout import Layout
from trtd._planning.planner import plan


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The hosts that could take a copy. Their inventories show the copies' own GPUs as free."""

    inventories: Mapping[str, Inventory]  # in the host list's order
    constraints: PlacementConstraints
    slots: int  # of each host
    set_aside: tuple[Suspect, ...] = ()
    unfit: frozenset[str] = frozenset()  # hosts that have just been unable to launch a copy
    reading_ahead: frozenset[str] = frozenset()  # hosts that have yet to read the target's files
    is_surveyed: bool = True  # every host that answers is in `inventories`, or is drained
    is_whole: bool = True  # and every other host is drained


@dataclass(frozen=True)
class Room:
    """Where a copy fits."""

    layout: Layout
    slot: int


def find(
    pool: Pool,
    staying: Sequence[Copy],
    leaving: Sequence[Copy],
    *,
    replica: int,
    like: Copy | None = None,
    without: Collection[str] = (),
    last_resort: bool = False,
) -> Room | tuple[Finding, ...]:
    """Return room beside the copies that are `staying`, or the planner's findings if there is none.

    The GPUs of those that are `leaving` count as free. The room is for the revision of the
    inventories, or for that of `like`. Hosts with other replicas and hosts that are set aside are
    used only if need be. Unfit hosts, and one that alone has failed with its error, are used only
    as a `last_resort`.
    """
    free = _free(pool, staying, like, without)
    constraints = like.launch_config.constraints if like else pool.constraints
    load = Counter(
        host for each in staying if each.replica != replica for host in each.layout.hosts
    )
    findings: tuple[Finding, ...] = ()
    for choice in _choices(free, load, pool, last_resort=last_resort):
        hosts = choice
        while hosts:
            planned = plan({host: free[host] for host in hosts}, constraints)
            findings = planned.findings
            if planned.layout:
                head = planned.layout.head
                if (slot := _slot(head, pool.slots, staying, leaving, replica)) is not None:
                    return Room(planned.layout, slot)
            else:  # a host that cannot be a head, for a port that is taken, may be in the way
                head = next((host for host in hosts if errors(free[host].head_findings)), "")
                if not head:
                    break
            hosts = [host for host in hosts if host != head]
    return findings


def preview(pool: Pool, replicas: int) -> list[Room]:
    """Return the rooms of those replicas that fit in an empty pool, and then of one more copy."""
    copies: list[Copy] = []
    config = LaunchConfig(key="", revision="", constraints=pool.constraints)
    for replica in (*range(1, replicas + 1), 1):
        room = find(pool, copies, (), replica=replica)
        if not isinstance(room, Room):
            break
        copies.append(
            Copy(
                id="",
                replica=replica,
                launch_config=config,
                layout=room.layout,
                slot=room.slot,
                after=0,
            )
        )
    return [Room(each.layout, each.slot) for each in copies]


def _free(
    pool: Pool, staying: Sequence[Copy], like: Copy | None, without: Collection[str]
) -> dict[str, Inventory]:
    """Return the inventories without the GPUs of those copies, for the hosts that have any left."""
    used: dict[str, set[str]] = {}
    for placement in (each for copy in staying for each in copy.layout.placements):
        used.setdefault(placement.host, set()).update(gpu.id for gpu in placement.gpus)
    free = {}
    for host, whole in pool.inventories.items():
        inventory = whole
        if taken := used.get(host):
            gpus = tuple(gpu for gpu in whole.gpus if gpu.id not in taken)
            slots = None if whole.slots is None else whole.slots - len(taken)
            if not gpus or (slots is not None and slots <= 0):
                continue
            inventory = msgspec.structs.replace(whole, gpus=gpus, slots=slots)
        if like and inventory.revision != like.layout.revision:
            shape, revision = like.layout.shape, like.layout.revision
            inventory = msgspec.structs.replace(inventory, shape=shape, revision=revision)
        if host not in without:
            free[host] = inventory
    return free


def _choices(
    hosts: Collection[str], load: Mapping[str, int], pool: Pool, *, last_resort: bool
) -> Iterator[list[str]]:
    """Yield the lists of hosts to plan with, the best first."""
    causes = Counter(each.error.cause for each in pool.set_aside)
    # An error that has struck several hosts is more likely the model's than theirs.
    to_blame = pool.unfit | {each.host for each in pool.set_aside if causes[each.error.cause] == 1}
    in_doubt = pool.unfit | {each.host for each in pool.set_aside}
    by_load = sorted(hosts, key=lambda host: load.get(host, 0))
    tried: list[list[str]] = []
    for avoided in (in_doubt, to_blame, frozenset()) if last_resort else (in_doubt, to_blame):
        allowed = [host for host in by_load if host not in avoided]
        for choice in ([host for host in allowed if not load.get(host)], allowed):
            if choice not in tried:
                tried.append(choice)
                yield choice


def _slot(
    head: str, slots: int, staying: Sequence[Copy], leaving: Sequence[Copy], replica: int
) -> int | None:
    """Return a free slot. A replica keeps its own if it can, and else avoids having to wait."""
    taken = {each.slot for each in staying if each.layout.head == head}
    vacated = {each.slot: each.replica for each in leaving if each.layout.head == head}
    return min(
        (slot for slot in range(slots) if slot not in taken),
        key=lambda slot: (vacated.get(slot) != replica, slot in vacated, slot),
        default=None,
    )
