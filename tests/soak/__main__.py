"""Puts replicas on real hosts through seeded faults and changes, and then a load. It needs root."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.hosts import image, needs
from tests.hosts.cluster import Cluster
from tests.hosts.sandbox import Sandbox
from tests.soak import rig, series
from tests.soak.kinds import KINDS
from tests.soak.soak import Soak

_IDLE_SECONDS = 5
_EVENTS_FOR_GROWTH = 900


def main():
    options = _options()
    if reason := needs.why_no_hosts():
        return reason
    kinds = [kind for kind in KINDS if not options.kinds or kind.name in options.kinds]
    episodes = series.draw(kinds, options.seed, options.events)
    is_long = options.events >= _EVENTS_FOR_GROWTH and not options.kinds
    evidence = Path(tempfile.mkdtemp(prefix="trtd-soak-", dir=options.evidence))
    with Sandbox() as sandbox, Cluster(image.with_trtd(sandbox.folder), rig.SIZE) as cluster:
        print(f"Seed {options.seed}. The evidence goes to {evidence}.", flush=True)  # noqa: T201
        cluster.power_on()
        soak = Soak(
            rig.Rig(cluster, load_seconds=options.load_seconds),
            evidence,
            idle_seconds=_IDLE_SECONDS,
            keeps_going=options.keep_going,
        )
        if episodes:
            soak.events(episodes, needs_long_series=is_long)
        if options.load_minutes:
            soak.load(60 * options.load_minutes)
    failures = [*soak.complaints, *soak.late]
    notes = [] if is_long else ["The series was too short to rule out growth."]
    last = f"{len(failures)} checks failed. See {evidence}."
    print(*failures, *notes, last, sep="\n")  # noqa: T201
    return 1 if failures else 0


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    add, names = parser.add_argument, [kind.name for kind in KINDS]
    add("--seed", type=int, default=0, help="default: 0")
    add("--events", type=int, default=series.FULL, help="default: 1000. 100 have every kind")
    add("--kinds", nargs="+", choices=names, metavar="KIND", help="only these, of kinds.py")
    add("--load-seconds", type=float, default=1, help="the model's pause in a load. Default: 1")
    add("--load-minutes", type=float, default=2, help="of saturation. Default: 2. May be 0")
    add("--keep-going", action="store_true", help="after a failure, bring all back and go on")
    add("--evidence", type=Path, metavar="FOLDER", help="in which its folder is made")
    options = parser.parse_args()
    amounts = (options.events, options.load_seconds, options.load_minutes)
    if not all(0 <= each < float("inf") for each in amounts):
        parser.error("--events, --load-seconds and --load-minutes must be 0 or more")
    if options.load_seconds > 10:
        parser.error("--load-seconds must be 10 at most, or the soak would not wait for a rollout")
    if not (options.events or options.load_minutes):
        parser.error("with no events and no load, there is nothing to do")
    if options.evidence and not options.evidence.is_dir():
        parser.error(f"{options.evidence} is no folder")
    for kind in KINDS:
        if options.kinds and kind.after and kind.name in options.kinds:
            options.kinds.append(kind.after)
        elif options.kinds and kind.after in options.kinds and kind.name != "rollback":
            options.kinds.append(kind.name)  # which undoes it
    return options


if __name__ == "__main__":
    sys.exit(main())
