"""Which parts of a model's files a host reads ahead, so that a later load finds them in memory."""

from collections.abc import Mapping
from pathlib import Path

import msgspec


class ReadAhead(msgspec.Struct, frozen=True, kw_only=True):
    """How far a host has read a launch config's files ahead."""

    key: str  # of the launch config
    percent: int = 0  # of the files' bytes, as they were in memory when last looked at
    is_reading: bool = True  # it has yet to go through them once


def choose(
    sizes: Mapping[Path, int], ranks: Mapping[Path, int], first_rank: int | None, room: int
) -> list[tuple[Path, int]]:
    """Return the files to read, the most useful first, each with how many of its bytes fit.

    `ranks` has the files that only one rank opens. A plan gives out ranks in the host list's
    order. So a spare is likely to get the last ones, and a host whose ranks begin at `first_rank`
    to keep those or to get the ones before them.
    """
    likeliest = max(ranks.values(), default=0) if first_rank is None else first_rank

    def distance(path: Path) -> int:
        return abs(ranks[path] - likeliest) if path in ranks else -1

    chosen = []
    for path in sorted(sizes, key=distance):
        if size := min(sizes[path], room):
            chosen.append((path, size))
            room -= size
    return chosen
