"""How many ranks each host gets, by the arithmetic of TensorRT-LLM's runtime.

The runtime takes rank // gpus_per_node for a rank's host and rank % gpus_per_node for its GPU,
whatever MPI did. So hosts must hold equal, consecutive blocks of ranks.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from trtd._causes import Cause
from trtd._findings import Finding
from trtd._planning.model_facts import Shape
from trtd._words import alternatives, count

ASSUMED_GPUS_PER_NODE = 8  # by runtimes that do not read it from the engine
_UPGRADE = "Upgrade TensorRT-LLM to 0.11 or later and rebuild the engine."
_RESIZE = {
    "engine": "rebuild the engine with another TP and PP",
    "llm-api": "change TP and PP in model.yaml",
    "other": "change `world_size`",
    "trtllm-serve": "change `tensor_parallel` and `pipeline_parallel`",
    "vllm": "change `tensor_parallel` and `pipeline_parallel`",
}


@dataclass(frozen=True)
class PlacementConstraints:
    """The choices that the spec has made, which a layout must follow."""

    head: str | None = None
    ranks_per_host: int | None = None


@dataclass(frozen=True)
class Offer:
    """The GPUs that a host offers, and its slots in the hostfile."""

    gpus: int
    slots: int | None = None

    @property
    def ranks(self) -> int:
        return self.gpus if self.slots is None else min(self.gpus, self.slots)


@dataclass(frozen=True)
class Block:
    """The consecutive ranks that one host gets."""

    host: str
    ranks: int
    visible_gpus: int  # more than `ranks` only on a short last host


def place(
    shape: Shape, offers: Mapping[str, Offer], constraints: PlacementConstraints
) -> tuple[Block, ...] | Finding:
    """Return the blocks in rank order, or why there are none. `offers` is in the list's order."""
    sizes = _legal_sizes(shape, constraints)
    return _best(shape, offers, constraints, sizes) or _why_not(shape, offers, constraints, sizes)


def _best(
    shape: Shape, offers: Mapping[str, Offer], constraints: PlacementConstraints, sizes: list[int]
) -> tuple[Block, ...] | None:
    position = {host: number for number, host in enumerate(offers)}

    def preference(blocks: tuple[Block, ...]) -> tuple[bool, int, list[int]]:
        is_uneven = blocks[-1].ranks != blocks[0].ranks
        return is_uneven, len(blocks), [position[block.host] for block in blocks]

    largest = max((offer.ranks for offer in offers.values()), default=0)
    possible = (size for size in reversed(sizes) if size <= largest)  # each takes a pass over all
    layouts = (_fill(shape.world_size, size, offers, constraints.head) for size in possible)
    return min(filter(None, layouts), key=preference, default=None)


def _fill(
    world: int, size: int, offers: Mapping[str, Offer], head: str | None
) -> tuple[Block, ...] | None:
    full_hosts, rest = divmod(world, size)
    able = [host for host, offer in offers.items() if offer.ranks >= size]
    chosen = sorted(able, key=lambda host: host != head)[:full_hosts]
    if len(chosen) < full_hosts or head not in (None, chosen[0]):
        return None
    blocks = tuple(Block(host, size, size) for host in chosen)
    if not rest:
        return blocks
    # The runtime insists on seeing gpus_per_node GPUs on a short host too, or exactly one.
    visible = 1 if rest == 1 else size
    for host, offer in offers.items():
        if host not in chosen and offer.ranks >= rest and offer.gpus >= visible:
            return (*blocks, Block(host, rest, visible))
    return None


def _aligned_sizes(shape: Shape, constraints: PlacementConstraints) -> list[int]:
    """Return the block sizes with which each TP group and stage is inside a host or fills hosts."""
    world = shape.world_size
    sizes = (
        [min(constraints.ranks_per_host, world)]
        if constraints.ranks_per_host
        else range(1, world + 1)
    )
    groups = (shape.tp, shape.tp * shape.cp)
    if shape.kind != "engine":  # a rank's GPU is its number modulo the GPUs that it sees
        sizes = [size for size in sizes if world % size == 0]
    return [size for size in sizes if all(size % each == 0 or each % size == 0 for each in groups)]


def _legal_sizes(shape: Shape, constraints: PlacementConstraints) -> list[int]:
    return [
        size for size in _aligned_sizes(shape, constraints) if not _release_objection(shape, size)
    ]


def _release_objection(shape: Shape, size: int) -> str | None:
    """Return why the engine's release cannot run blocks of this size, if it cannot."""
    if shape.kind != "engine":
        return None
    if shape.world_size % size and not shape.allows_short_last_host:
        return "needs the same number of ranks on every host, which changed in 0.11"
    if shape.reads_gpus_per_node:
        return None
    assumption = f"takes every host to have {ASSUMED_GPUS_PER_NODE} GPUs"
    if shape.custom_all_reduce and shape.tp > ASSUMED_GPUS_PER_NODE:
        return f"{assumption}, and cannot use custom all-reduce across hosts"
    if size != min(ASSUMED_GPUS_PER_NODE, shape.world_size):
        return f"{assumption}, and no setting changes that"
    return None


def _why_not(
    shape: Shape, offers: Mapping[str, Offer], constraints: PlacementConstraints, sizes: list[int]
) -> Finding:
    usable = sum(offer.ranks for offer in offers.values())
    fits = _what_would_fit(shape.world_size, sizes)
    if usable < shape.world_size:
        return _too_few(
            shape, offers, fits if _legal_sizes(shape, PlacementConstraints()) else _UPGRADE
        )

    any_size = PlacementConstraints(constraints.head)
    if constraints.head and _best(
        shape, offers, PlacementConstraints(None, constraints.ranks_per_host), sizes
    ):
        return _head_unfit(constraints.head, offers)
    if free := _best(shape, offers, any_size, _legal_sizes(shape, any_size)):
        message = (
            f"{shape} has no legal layout here with ranks_per_host = {constraints.ranks_per_host}."
        )
        return _no_layout(message, f"Set it to {free[0].ranks}, or leave it out.")
    aligned = _aligned_sizes(shape, any_size)
    if newer := _best(shape, offers, any_size, aligned):
        engine = f"from release {shape.version}" if shape.version else "in the old config layout"
        return _no_layout(
            f"{shape} would fit with {count(newer[0].ranks, 'rank')} on a host, but an engine "
            f"{engine} {_release_objection(shape, newer[0].ranks)}.",
            f"{_UPGRADE} {fits}".strip(),
        )
    if constraints.head and _best(shape, offers, PlacementConstraints(), aligned):
        return _head_unfit(constraints.head, offers)
    group = "TP" if shape.cp == 1 else "each of TP and TP x CP"
    rule = (
        "" if shape.kind == "other" else f", and the block size and {group} must divide one another"
    )
    resize = _RESIZE[shape.kind]
    return _no_layout(
        f"The hosts have enough GPUs ({usable}) for {shape}, but no legal layout: hosts must hold "
        f"equal blocks of ranks{rule}.",
        f"{fits} Or {resize}." if fits else f"{resize[0].upper()}{resize[1:]}.",
    )


def _head_unfit(head: str, offers: Mapping[str, Offer]) -> Finding:
    if head not in offers:
        return _no_layout(
            f"The spec makes {head} the head, and it is not among the hosts that can take part.",
            f"Start trtd on {head} or fix its errors, or leave `head` out.",
        )
    return _no_layout(
        f"The spec makes {head} the head, and no layout gives it rank 0.",
        "Set `head` to a host with more free GPUs, or leave it out.",
    )


def _too_few(shape: Shape, offers: Mapping[str, Offer], advice: str) -> Finding:
    world = shape.world_size
    usable = sum(offer.ranks for offer in offers.values())
    if sum(offer.gpus for offer in offers.values()) >= world:
        return Finding(
            cause=Cause.MPI_NOT_ENOUGH_SLOTS,
            message=f"{shape} needs {world} ranks and the hostfile's slots allow {usable}.",
            remedy=f"Raise the slots in the hostfile, or add hosts. {advice}".strip(),
        )
    missing = world - usable
    return Finding(
        cause=Cause.NOT_ENOUGH_GPUS,
        message=f"{shape} needs {count(world, 'GPU')} and the hosts offer {usable}: "
        f"{count(missing, 'GPU')} {'is' if missing == 1 else 'are'} missing.",
        remedy=f"Add hosts or GPUs, or {_RESIZE[shape.kind]}. {advice}".strip(),
    )


def _what_would_fit(world: int, sizes: list[int]) -> str:
    equal = [size for size in reversed(sizes) if world % size == 0]
    options = [f"{count(world // size, 'host')} with {count(size, 'GPU')}" for size in equal]
    return f"It would fit on {alternatives(options)}." if options else ""


def _no_layout(message: str, remedy: str) -> Finding:
    return Finding(cause=Cause.RANK_GPU_MAPPING, message=message, remedy=remedy)
