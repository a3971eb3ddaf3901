"""Verdicts on what was seen. Each is a list of complaints, and nothing here touches a host."""

import bisect
import collections
import itertools
import json
from typing import NamedTuple

from trtd._daemon import last_lines, log_file
from trtd._daemon.records import KEPT_INCIDENTS
from trtd._runtime.logs import KEPT_GENERATIONS

SLACK = 0.5  # seconds beyond a bound on /ready, for the witness and the hosts share their cores
BALANCER = 1.0  # seconds in which HAProxy notices a change of /ready
MEBIBYTE = 1 << 20
MEMORY = "bytes of memory"  # of its own: without the pages of its libraries, which cannot leak
RESIDENT = "resident bytes"  # with those
# What no sample may exceed. Those after memory are two to five times what a host holds.
LIMITS = {
    "generations of logs": KEPT_GENERATIONS,
    "incidents": KEPT_INCIDENTS,
    "files of last lines": last_lines.KEPT,
    "bytes of the daemon's log": 2 * log_file.MAX_BYTES + (128 << 10),  # and a last write to each
    RESIDENT: 100_000_000,
    "processes": 40,
    "threads": 40,
    "descriptors": 150,
    "files in shared memory": 400,
    "other files": 80,
}
# A warm process's memory may rise by so much for each sample, and once by so much more, since
# Python doubles its table of interned strings at a time of its own.
MEMORY_SLOPE, MEMORY_STEP = 10_000, 2 * MEBIBYTE
# By how much each of the other amounts may rise from one third of a series to the next.
ALLOWANCES = {
    "processes": 0,
    "threads": 1,
    "descriptors": 1,
    "files in shared memory": 0,
    "bytes of shared memory": 2 * MEBIBYTE,
    "other files": 0,
    "bytes of other files": 4096,
}
_ONCE_WARM = (MEMORY, "bytes of other files")  # both hold the last reloads, up to a limit
LASTING = ("supervisor", "daemon", "keeper")
SHORTEST_SERIES = 9


class Observation(NamedTuple):
    """One request of the witness's, and its outcome."""

    slot: str  # as HOST/NUMBER
    what: str  # "ready", "unready" or "mute", of /ready; "token" or "no-token", of Triton
    began: float
    ended: float


class Request(NamedTuple):
    """One request of a client of HAProxy's, which has an answer or an error."""

    client: str
    began: float
    ended: float
    answer: str | None
    error: str | None = None


class Spell(NamedTuple):
    """A time for which a slot's /ready was wrong."""

    seconds: float = 0.0
    slot: str = ""
    at: float = 0.0


class Sample(NamedTuple):
    """What a host, or one of trtd's processes on it, holds at one time."""

    host: str
    what: str  # "host", or one of LASTING
    role: str  # if the amounts depend on it
    life: str = ""  # a process's pid on this machine, and how far it has used gRPC
    is_warm: bool = True  # it has loaded all else that it loads at first use
    amounts: dict | None = None


def longest_false_ready(observations):
    """The longest spell in which /ready said 200, while Triton was asked and gave no token."""
    return _longest(observations, "ready", _spans_without_tokens)


def longest_false_unready(observations):
    """The longest spell in which /ready said 503, while Triton gave every token asked for."""
    return _longest(observations, "unready", _spans_with_tokens)


def _longest(observations, claim, contradictions):
    spells = [Spell()]
    for slot in {each.slot for each in observations}:
        own = sorted(
            (each for each in observations if each.slot == slot), key=lambda each: each.began
        )
        looks = [each for each in own if "token" not in each.what]
        spans = list(contradictions([each for each in own if "token" in each.what]))
        for what, run in itertools.groupby(looks, lambda each: each.what):
            times = [each.began for each in run]
            for start, end in spans if what == claim else ():
                within = bisect.bisect_right(times, end)
                if within and times[within - 1] >= start:
                    since = max(start, times[0])
                    spells.append(Spell(times[within - 1] - since, slot, since))
    return max(spells)


def _spans_without_tokens(asks):
    """Times from a failed request to the next one that got its token, however slowly."""
    since = None
    for ask in asks:
        since = ask.began if since is None else since
        if ask.what == "token":
            yield since, ask.began
            since = None
    if since is not None:
        yield since, asks[-1].ended


def _spans_with_tokens(asks):
    for what, run in itertools.groupby(asks, lambda each: each.what):
        if what == "token":
            tokens = list(run)
            yield tokens[0].ended, tokens[-1].began


def of_readiness(observations, *, false_ready, false_unready):
    """Complaints of spells that are longer than these bounds, in seconds."""
    spells = (
        (longest_false_ready(observations), false_ready, "200 with no token"),
        (longest_false_unready(observations), false_unready, "503 while tokens came"),
    )
    return [
        f"/ready on {spell.slot} said {what} for {spell.seconds:.2f} s from {spell.at:.2f} on, "
        f"and the bound is {bound:g} s."
        for spell, bound, what in spells
        if spell.seconds > bound + SLACK
    ]


def of_steady_readiness(observations, serving):
    """Complaints unless those slots, and no others, were ready throughout."""
    said = collections.Counter((each.slot, each.what) for each in observations)
    wrong = [
        f"/ready on {slot} was {what} {times} times."
        for (slot, what), times in said.items()
        if what == ("unready" if slot in serving else "ready")
    ]
    return wrong + [f"{slot} was never seen ready." for slot in serving if not said[slot, "ready"]]


def of_crowd(counts, right):
    """Complaints of all but the right answer. In `counts`, None stands for a failed request."""
    wrong = [
        f"{times} requests failed." if answer is None else f"{times} answers were {answer!r}."
        for answer, times in counts.items()
        if answer != right
    ]
    return wrong if counts.get(right) else [*wrong, "No right answer came."]


def of_answers(requests, meanwhile, in_the_end, whole_at):
    """Complaints of wrong answers. From `whole_at` on, only the one version may give any."""
    wrong = collections.Counter(
        each.answer
        for each in requests
        if not each.error
        and each.answer not in ({in_the_end} if each.began > whole_at else meanwhile)
    )
    return [f"{times} answers were {answer!r}, which is wrong." for answer, times in wrong.items()]


def of_failures(requests, observations, cuts, *, may_be_down):
    """A complaint of the failed requests that no fault explains.

    A fault explains those in flight during one of the `cuts`, until HAProxy has noticed. If all
    replicas `may_be_down`, it also explains those for which no slot stayed ready.
    """

    def is_explained(request):
        since = request.began - BALANCER - SLACK
        if any(start <= request.ended and since <= end for start, end in cuts):
            return True
        said = collections.defaultdict(set)
        for each in observations:
            if "token" not in each.what and since <= each.ended and each.began <= request.ended:
                said[each.slot].add(each.what)
        return may_be_down and {"ready"} not in said.values()

    failed = [each for each in requests if each.error and not is_explained(each)]
    return [f"{len(failed)} requests failed with no fault to explain it: {failed[:3]}"] * bool(
        failed
    )


def of_loads(begun, called_for):
    """A complaint if the model has counted more loads than the events call for."""
    if begun <= called_for:
        return []
    return [f"The model began {begun} loads, and the events called for {called_for} at most."]


def of_first_loads(begun, replicas):
    """A complaint unless the start took a load for each replica, which shows that they count."""
    return [] if begun == replicas else [f"{replicas} replicas started with {begun} loads."]


def of_lasting(before, after, ended):
    """Complaints of new supervisors and daemons that no event called for.

    The first two have each process by its host and its `Ends`, and `ended` has each host's `Ends`.
    """
    return [
        f"The {which.name.lower()} of {host} has ended, though no event was aimed at it."
        for (host, which), process in before.items()
        if ended.get(host, 0) < which and after[host, which] != process
    ]


def of_command(words, done, *, exits, result=None):
    """A complaint of a trtctl that crashed, or gave another exit code or result, or no JSON."""
    output = done.stdout + done.stderr
    is_right = done.returncode in exits and "Traceback (most" not in output
    if "--json" in words:
        try:
            is_right &= result in (None, json.loads(done.stdout).get("result"))
        except ValueError:
            is_right = False
    return [] if is_right else [f"`trtctl {' '.join(words)}` exited {done.returncode}: {output}"]


def of_journal(host, journal):
    if not journal:
        return [f"The journal of {host} is empty."]
    return [f"The journal of {host} has a traceback."] if "Traceback (most" in journal else []


def of_limits(samples):
    return [
        f"The {sample.what} on {sample.host} has {amount} {name}, and the limit is {LIMITS[name]}."
        for sample in samples
        for name, amount in sample.amounts.items()
        if amount > LIMITS.get(name, amount)
    ]


def of_growth(samples, *, needs_long_series=True):
    """Complaints of leaks, and of each amount that has too few samples to tell."""
    if not samples:
        return ["No sample was taken."]
    series, lengths = collections.defaultdict(list), collections.defaultdict(int)
    for each in samples:
        for name in each.amounts.keys() & {MEMORY, *ALLOWANCES}:
            # A process keeps its memory when its role changes, and a head holds more than a spare.
            values = series[each.host, each.what, each.life, each.role * (name != MEMORY), name]
            if each.is_warm or name not in _ONCE_WARM:
                values.append(each.amounts[name])
            # A host has a keeper only while it has ranks.
            key = "any host" if each.what == "keeper" else each.host, each.what, name
            lengths[key] = max(lengths[key], len(values))
    leaks = [
        f"On {host}, the {name} grew in the {what} {life} as {role or 'any'}: {values}."
        for (host, what, life, role, name), values in series.items()
        if len(values) >= SHORTEST_SERIES
        and (_memory_grows(values) if name == MEMORY else _grows(values, ALLOWANCES[name]))
    ]
    return leaks + [
        f"On {host}, no series of the {what}'s {name} has the {SHORTEST_SERIES} samples that it "
        "takes to see growth."
        for (host, what, name), length in lengths.items()
        if needs_long_series and length < SHORTEST_SERIES
    ]


def _memory_grows(values):
    """Whether it ends too far above its start. Each end is the least of three, to pass a peak."""
    return min(values[-3:]) - min(values[:3]) > MEMORY_STEP + MEMORY_SLOPE * len(values)


def _grows(values, allowance):
    """Whether the floor rises twice in a row, over the whole series or over its last third.

    A first use lifts the floor once, and a peak not at all.
    """
    if (third := len(values) // 3) < SHORTEST_SERIES // 3:
        return False
    low, middle, high = min(values[:third]), min(values[third:-third]), min(values[-third:])
    return min(middle - low, high - middle) > allowance or _grows(values[-third:], allowance)
