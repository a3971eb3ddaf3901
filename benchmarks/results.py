"""What a benchmark has found, as rows of the manual's table, and the statistics behind them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

HEADING = "| Measure | trtd | Baseline | Ratio | Target |\n|---|---|---|---|---|"
# Student's t for a two-sided 95% interval, from 2 values on. More values take the last.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201)


class MeasurementError(Exception):
    """A measurement could not be made, or an answer was wrong."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """One measure beside its baseline and its target."""

    title: str
    trtd: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""  # without one, the row is only for information
    is_met: bool = True
    details: str = ""  # what the figure is made of, and so what bounds it

    def __str__(self) -> str:
        verdict = self.target and f"{self.target}: {'met' if self.is_met else '**MISSED**'}"
        return f"| {' | '.join((self.title, self.trtd, self.baseline, self.ratio, verdict))} |"


def figure(value: float) -> str:
    """Return it with three digits, but with no exponent and at most two decimals."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 2)}f}"


def spread(values: Sequence[float]) -> str:
    """Return the median, with the range if there are several values."""
    extent = f" ({figure(min(values))}-{figure(max(values))})" if len(values) > 1 else ""
    return figure(statistics.median(values)) + extent


def compared(
    title: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    target: str,
    *,
    below: float,
    details: str = "",
) -> Row:
    """Return the row of a measure whose median must not be above `below`."""
    median = statistics.median(ours)
    return Row(
        title=title,
        trtd=spread(ours),
        baseline=spread(theirs) if theirs else "",
        ratio=figure(median / statistics.median(theirs)) if theirs else "",
        target=target,
        is_met=median <= below,
        details=details,
    )


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """Return the geometric mean of the pairs' ratios, and the ends of its 95% interval."""
    logarithms = [math.log(one / other) for one, other in zip(ours, theirs, strict=True)]
    mean, count = statistics.mean(logarithms), len(logarithms)
    margin = _T[min(count - 2, len(_T) - 1)] * statistics.stdev(logarithms) / math.sqrt(count)
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def with_rows(page: str, rows: Iterable[Row]) -> str:
    """Return a page of the manual, with these rows in place of those that have their titles.

    Only the table under HEADING changes, since another one may have rows with the same titles.
    """
    new = {row.title: f"{row}\n" for row in rows}
    before, heading, rest = page.partition(HEADING)
    table, gap, after = rest.partition("\n\n")
    lines = (new.get(title_of(line), line) for line in (table + gap).splitlines(keepends=True))
    return "".join((before, heading, *lines, after))


def title_of(line: str) -> str:
    return line.split("|")[1].strip() if line.startswith("| ") else ""
