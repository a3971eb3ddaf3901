"""Random stories of faults and planned changes. Each must end with the replicas serving."""

import random

from tests.simulation.network import Weather
from tests.simulation.referee import BrokenRuleError, require
from tests.simulation.replicas.world import World
from trtd._core import events
from trtd._core.incidents import Weight

_TRACE_LINES = 150


def attempt(seed, hosts=None):
    """The world after that seed's story, and the rule that it has broken with the trace, if any."""
    chance = random.Random(seed)
    ranks, gpus = chance.choice([(1, 1), (2, 1), (2, 1), (3, 1), (1, 4), (2, 4)])
    replicas = chance.randint(1, 3)
    needed = -(-(replicas + chance.randint(0, 2)) * ranks // gpus) + chance.randint(0, 1)
    hosts = max(hosts or 0, needed)
    world = World(hosts, replicas, ranks=ranks, gpus=gpus, seed=seed)
    try:
        world.start()
        world.settle()
        (_planned_changes if seed % 3 == 0 else _faults_and_changes)(world, chance)
    except BrokenRuleError as error:
        trace = "\n".join(world.clock.trace[-_TRACE_LINES:])
        return world, f"{trace}\n--replicas --first-seed {seed} --seeds 1: {error}"
    return world, None


def _planned_changes(world, chance):
    """With no fault but those of daemons, each change costs what it should, and no more."""
    for number in range(3):
        wanted = world.settings.replicas
        has_room = world.fits > wanted
        world.watch()
        change = chance.choice(["good", "bad", "brief", "restart"])
        if change == "restart":
            world.restart()
        else:
            world.reload(f"{change}{number}")
        for _ in range(chance.randint(0, 3)):
            world.run(chance.uniform(0, 10))
            world.interrupt_daemon(chance.choice(world.names), chance.uniform(0.3, 1.2))
        world.run(2)
        served = {job.layout.revision for job in world.settle()}
        promised = wanted if has_room else wanted - 1
        rule = f"A planned change keeps {promised} replicas ready, but kept {world.least_ready}."
        require(world.least_ready >= promised, rule)
        if change in ("good", "restart"):
            rule = f"A change costs {wanted} loads, but cost {len(world.loads)}."
            require(len(world.loads) == wanted, rule)
        require((served == {f"{change}{number}"}) == (change == "good"), f"{served} serve.")


def _faults_and_changes(world, chance):
    world.network.weather = chance.choice([Weather(), Weather(loss=0.05, repeat=0.05, delay=0.02)])
    for number in range(chance.randint(3, 12)):
        _act(world, chance, number)
        world.run(chance.choice([0.1, 1, 4, 12, 25]) * chance.random())
    world.network.weather = Weather()
    world.heal()
    for host in world.hosts.values():
        host.condition, host.fails_loads = None, False
    world.run(50)  # for daemons that are stopping
    world.start()
    for name in world.names:
        world.tell(name, events.HostDrainAsked(drained=False))
    world.run(20)
    world.reload("last")
    served = {job.layout.revision for job in world.settle(within=600)}
    require(served == {"last"}, f"A good revision takes over, but {served} serve.")
    world.watch()
    world.run(30)
    require(not world.loads, "Nothing is loaded with no cause.")


def _act(world, chance, number):
    name = chance.choice(world.names)
    host = world.hosts[name]

    def kill_rank():
        for ranks in host.ranks[:1]:
            ranks.job.crash(name, "rank-killed", Weight.KILLED)

    def cut_the_leader():
        if leader := world.leader:
            world.cut_power(leader.name)

    chance.choice(
        [
            lambda: world.reload(f"{chance.choice(['good', 'good', 'bad', 'brief'])}{number}"),
            lambda: world.reload(f"good{number}"),
            world.roll_back,
            world.restart,
            lambda: world.drain(name),
            lambda: world.tell(name, events.HostDrainAsked(drained=False)),
            kill_rank,
            cut_the_leader,
            lambda: world.cut_power(name),
            lambda: world.tell(name, events.StopAsked()),
            world.start,
            lambda: world.interrupt_daemon(name, chance.uniform(0.3, 1.5)),
            lambda: world.interrupt_daemon(name, chance.uniform(2, 8), as_successor=False),
            lambda: world.split(chance.sample(world.names, len(world.names) // 2)),
            world.heal,
            lambda: setattr(host, "fails_loads", True),
            lambda: setattr(host, "condition", "program-missing"),
        ]
    )()
