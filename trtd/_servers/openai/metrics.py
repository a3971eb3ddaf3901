"""What a server's Prometheus metrics say of its work."""

import math
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

ANSWERED = ("stop", "length")  # the reasons for a request's end, other than an abort or an error


@dataclass(frozen=True, kw_only=True)
class MetricNames:
    """Where one kind of server shows its work. The names are samples', with any `_total`.

    All samples of all the names in a field are added up, so it may list each release's spelling.
    """

    route: str | None = None  # of Prometheus text. Never one that a read empties
    tokens: tuple[str, ...] = ()  # counters of generated tokens
    answers: tuple[str, ...] = ()  # counters of finished requests, by `finished_reason`
    requests: tuple[str, ...] = ()  # gauges of the requests that run or wait


@dataclass(frozen=True, kw_only=True)
class Counts:
    """The server's counters at one moment. One that it does not show stays at 0."""

    tokens: float = 0
    answers: float = 0
    requests: float = 0


def parse(text: str, names: MetricNames) -> Counts:
    """Return the counts in Prometheus text. Raises ValueError."""
    wanted = (*names.tokens, *names.answers, *names.requests)
    lines = (line for line in text.splitlines() if line.startswith(wanted))
    samples = [
        sample
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if math.isfinite(sample.value)
        and sample.labels.get("finished_reason", ANSWERED[0]) in ANSWERED
    ]

    def total(field: tuple[str, ...]) -> float:
        return sum(sample.value for sample in samples if sample.name in field)

    return Counts(
        tokens=total(names.tokens),
        answers=total(names.answers),
        requests=total(names.requests),
    )
