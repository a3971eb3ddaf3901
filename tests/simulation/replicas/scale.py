"""What a host sends, with a replica for each 16: `python -m tests.simulation.replicas.scale N`."""

import sys

from tests.simulation.replicas.world import World

_QUIET = 5.0


def measure(hosts):
    """By spell: the messages and the bytes for each host and simulated second, and the seconds."""
    world = World(hosts, hosts // 16, ranks=64, gpus=8)
    world.load_time = (4.0, 4.0)

    def start():
        world.start()
        world.settle()

    def replace_one():
        world.drain("h2")
        world.settle()

    costs = {}
    for name, spell in {
        "start": start,
        "quiet": lambda: world.run(_QUIET),
        "drain": replace_one,
    }.items():
        before = world.now, world.network.messages, world.network.bytes
        spell()
        seconds = world.now - before[0]
        sent = world.network.messages - before[1], world.network.bytes - before[2]
        costs[name] = (*(each / hosts / seconds for each in sent), seconds)
    return costs


if __name__ == "__main__":
    sys.stdout.write("hosts  spell  messages/s  bytes/s  simulated s\n")
    for size in map(int, sys.argv[1:]):
        for name, (messages, sent, seconds) in measure(size).items():
            sys.stdout.write(f"{size:5}  {name:5} {messages:11.1f} {sent:8.0f} {seconds:12.1f}\n")
