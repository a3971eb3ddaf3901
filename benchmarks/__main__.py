"""Measures trtd against its targets, and prints the table of docs/performance.md.

A missed target is printed as MISSED. The exit status is 1 only if a measurement could not be made,
or an answer was wrong.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks import changes, explain, faults, gather, idle, launch, results, spare, tokens
from benchmarks.results import Row
from benchmarks.rig import Rig

_CHECKOUT = Path(__file__).parents[1]
_PAGES = (_CHECKOUT / "README.md", _CHECKOUT / "docs/performance.md")
# Each with its usual number of rounds.
_BENCHMARKS: dict[str, tuple[Callable[[Rig, int], list[Row]], int]] = {
    "launch": (launch.measure, 7),
    "spare": (spare.measure, 2),
    "changes": (changes.measure_changes, 1),
    "replicas": (changes.measure_killed_rank, 3),
    "tokens": (tokens.measure, 8),
    "idle": (idle.measure, 3),
    "faults": (faults.measure, 1),
    "explain": (lambda _, rounds: explain.measure(rounds), 3),
    "gather": (lambda _, rounds: gather.measure(rounds), 3),
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_BENCHMARKS, default=list(_BENCHMARKS))
    parser.add_argument("--rounds", type=int, help="in place of each benchmark's own number")
    parser.add_argument("--write", action="store_true", help="put the results into the manual")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    return options


def main() -> None:
    options = _options()
    rows: list[Row] = []
    failed = []
    with Rig(plot=_CHECKOUT / "docs/recovery.svg" if options.write else None) as rig:
        for name in options.only:
            measure, rounds = _BENCHMARKS[name]
            started = time.monotonic()
            print(f"Measuring {name}", file=sys.stderr)
            try:
                rows += measure(rig, options.rounds or rounds)
            except results.MeasurementError as error:
                print(f"{name}: {error}", file=sys.stderr)
                failed.append(name)
            except Exception:  # noqa: BLE001 (the other benchmarks can still run)
                traceback.print_exc()
                failed.append(name)
            print(f"That took {time.monotonic() - started:.0f} s", file=sys.stderr)

    print("", results.HEADING, *rows, "", sep="\n")
    for row in rows:
        if row.details or not row.is_met:
            print(f"- {'' if row.is_met else 'MISSED: '}{row.title}. {row.details}")
    for page in _PAGES if options.write else ():
        page.write_text(results.with_rows(page.read_text("utf-8"), rows), "utf-8")
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
