"""Plays many seeds: `python -m tests.simulation --seeds 5000`, or `--seeds 5 --hosts 256`."""

import argparse
import sys
import time

from tests.simulation import chaos
from tests.simulation.replicas import chaos as with_replicas


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many (default: 1000)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--hosts", type=int, help="default: 1 to 6, by the seed")
    parser.add_argument("--replicas", action="store_true", help="deployments with replicas")
    parser.add_argument("--trace", action="store_true", help="print each seed's whole trace")
    options = parser.parse_args()
    if options.seeds < 1 or (options.hosts is not None and options.hosts < 1):
        parser.error("--seeds and --hosts must be at least 1")

    failed, simulated, messages, started = 0, 0.0, 0, time.process_time()
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        story = with_replicas if options.replicas else chaos
        world, failure = story.attempt(seed, options.hosts)
        simulated += world.now
        messages += world.network.messages
        if options.trace:
            print(*world.clock.trace, sep="\n")  # noqa: T201
        if failure:
            # One trace is enough to start from.
            brief = failed or options.trace
            print(failure.splitlines()[-1] if brief else failure, flush=True)  # noqa: T201
            failed += 1
    print(  # noqa: T201
        f"{failed} of {options.seeds} seeds failed: {simulated:.0f} simulated seconds and "
        f"{messages} messages in {time.process_time() - started:.1f} s of one core."
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
