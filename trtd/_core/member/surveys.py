"""A member's latest inventory, and when it surveys its host again."""

from dataclasses import dataclass, replace

import msgspec

from trtd._core import actions, events
from trtd._core.persistent_state import Quarantined
from trtd._core.targets import LaunchConfig
from trtd._findings import Finding
from trtd._planning.inventory import Inventory

# In seconds.
INTERVAL = 2.0
INTERVAL_WHILE_SERVING = 20.0  # of a spare


@dataclass(frozen=True)
class InventoryCache:
    """What the last survey of this host found, and whether a head may plan with it."""

    inventory: Inventory | None = None
    launch_config: LaunchConfig | None = None  # what the survey was made for
    refusal: tuple[Finding, ...] = ()  # errors that waiting cannot fix
    fresh: bool = False  # the survey was made since the last generation ended
    is_inherited: bool = False  # an earlier daemon made it, and this one's first is yet to end
    surveying: bool = False
    surveyed_at: float = float("-inf")
    prepare_errors: tuple[Finding, ...] = ()  # they keep the host out of plans until cleared
    prepare_errors_until: float = 0.0  # the earliest time at which they may be cleared


def offer(cache: InventoryCache, quarantine: tuple[Quarantined, ...]) -> Inventory | None:
    """Return the inventory for the head: without quarantined GPUs, and with any prepare errors."""
    inventory = cache.inventory
    if inventory is None or not (cache.prepare_errors or quarantine):
        return inventory
    barred = {each.id for each in quarantine}
    return msgspec.structs.replace(
        inventory,
        gpus=tuple(gpu for gpu in inventory.gpus if gpu.id not in barred),
        findings=cache.prepare_errors + inventory.findings,
    )


def is_for(cache: InventoryCache, wanted: LaunchConfig | None) -> bool:
    """Whether the last survey was made for that launch config. With None, any will do."""
    surveyed = cache.launch_config
    return wanted is None or (surveyed is not None and surveyed.key == wanted.key)


def start(
    cache: InventoryCache, wanted: LaunchConfig | None, interval: float, now: float
) -> tuple[InventoryCache, list[actions.HostAction]]:
    """Begin a survey, unless one runs, or the last fits and is younger than `interval`."""
    if cache.surveying or (now - cache.surveyed_at < interval and is_for(cache, wanted)):
        return cache, []
    return replace(cache, surveying=True), [actions.Survey(wanted)]


def ended(cache: InventoryCache, found: events.Surveyed | None, now: float) -> InventoryCache:
    """Record that a survey has ended. With `found=None`, keep the previous inventory."""
    cache = replace(cache, surveying=False, surveyed_at=now, is_inherited=False)
    if found is None:
        return cache
    return replace(
        cache,
        inventory=found.inventory,
        launch_config=found.launch_config,
        refusal=found.refusal,
        fresh=True,
    )


def with_prepare_errors(
    cache: InventoryCache, findings: tuple[Finding, ...], now: float
) -> InventoryCache:
    return replace(cache, prepare_errors=findings, prepare_errors_until=now + INTERVAL)


def without_prepare_errors(cache: InventoryCache, now: float) -> InventoryCache:
    """Clear them, unless they are so new that another try would fail the same way."""
    return replace(cache, prepare_errors=()) if now >= cache.prepare_errors_until else cache
