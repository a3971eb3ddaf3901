"""The rules that hold at every moment, judged by what daemons are told and what they do."""

from tests.simulation.host import LONGEST_WRITE
from tests.simulation.job import command_for
from trtd._core import actions, events
from trtd._core.config import HEARTBEAT


class BrokenRuleError(AssertionError):
    pass


def require(condition, rule):
    if not condition:
        raise BrokenRuleError(rule)


class Referee:
    def __init__(self, world):
        self._world = world
        self._clock = world.clock
        self._births = {}  # (host, incarnation): when
        self._heard = {}  # (daemon, sender): the incarnation, and the last sequence of each kind
        self._numbers = {name: [(0.0, 0)] for name in world.names}  # (since, highest seen)
        self._adopted, self._refused = set(), set()  # the tickets of reloads

    def on_birth(self, daemon):
        self._births.setdefault((daemon.name, daemon.incarnation), self._clock.now)

    def on_death(self, daemon):
        """What was not yet on disk may be forgotten."""
        first, *later = self._numbers[daemon.name]
        safe = self._clock.now - LONGEST_WRITE
        self._numbers[daemon.name] = [first, *(each for each in later if each[0] < safe)]

    def on_wipe(self, host):
        del self._numbers[host][1:]

    def on_step(self, daemon, before, event, todo):
        after = daemon.node
        if isinstance(event, events.Received):
            is_peer = event.message.identity == before.config.identity
            stale = is_peer and self._is_stale(daemon, event.message)
        elif isinstance(event, events.Tick):
            stale = False
            self._check_readiness(daemon)
        elif isinstance(event, events.GrantEvent):
            launch = daemon.host.launch
            stale = launch is not None and launch.job.generation != event.generation
        else:
            stale = False
        if isinstance(event, events.ChecksEnded):
            if after.commits.coordination.decision.result == "refused":
                self._refused.add(event.ticket)
            self._check_refusals()
        if stale:
            unmoved = not todo and (after.member, after.head) == (before.member, before.head)
            require(unmoved, f"Old news has no effect, but had on {daemon.name}.")
        if (launch := daemon.host.launch) and not launch.releasing:
            locked = set(launch.placement.gpus) <= set(daemon.host.reserved)
            require(locked, f"GPUs in use are reserved, but those of {daemon.name} are not.")
        if (view := after.member.view) and view.state == "serving":
            self._see(daemon.name, view.generation)

    def on_action(self, daemon, action, *, is_repeat=False):
        """`is_repeat`: a successor does it, and the daemon before may have."""
        name, launch = daemon.name, daemon.host.launch
        match action:
            case actions.Prepare(generation, layout):
                self._check_grant(daemon, generation, layout.placement(name), is_repeat)
            case actions.UseStaged(order):
                self._adopted.add(order.ticket)
                self._check_refusals()
            case actions.StartLauncher() if launch and not (is_repeat and launch.job.launched_at):
                self._check_launch(launch.job)
            case actions.RunRemoteCommand(command) if launch:
                own = command == command_for(launch.job.generation, name)
                require(own, f"A host runs one generation, but {name} ran {command}.")

    def _check_refusals(self):
        both = self._adopted & self._refused
        require(not both, f"A reload that is refused changes nothing, but {both} did.")

    def _check_grant(self, daemon, generation, placement, is_repeat):
        name, persistent = daemon.name, daemon.node.member.persistent
        if launch := daemon.host.launch:
            twice = set(placement.gpus) & set(launch.placement.gpus)
            require(not twice, f"No GPU is granted twice, but one of {name} was.")
            require(False, f"A host runs one generation, but {name} took a second.")
        highest = self._numbers[name][-1][1]
        require(
            generation.number > highest - is_repeat,
            f"Generation numbers grow, but {name} took {generation.number} after {highest}.",
        )
        self._see(name, generation.number)
        if is_repeat:
            return
        barred = {each.id for each in persistent.quarantine} & {gpu.id for gpu in placement.gpus}
        require(not barred, f"A GPU in quarantine is not granted, but one of {name} was.")
        require(not persistent.drained, f"A drained host takes no ranks, but {name} did.")

    def _check_launch(self, job):
        require(job.launched_at is None, "A generation launches once.")
        for host in job.hosts:
            launch = job.launches.get(host)
            require(launch and launch.prepared, f"A launch needs every grant, but lacks {host}'s.")
            same = launch.revision == job.layout.revision
            require(same, f"A launch is of one revision, but {host} has another.")

    def _check_readiness(self, daemon):
        if daemon.node.view is None or daemon.node.view.state != "serving":
            return
        launch = daemon.host.launch
        require(launch and launch.job.progress_at, "Ready means a token, but none has come.")
        quiet = self._clock.now - max(launch.job.progress_at, daemon.running_since)
        limit = self._world.timeouts.stall + 2 * HEARTBEAT
        require(quiet < limit, f"Ready means a token, but none has come for {quiet:.1f} s.")

    def _is_stale(self, daemon, message):
        sender, kind = message.sender, type(message.body)
        incarnation, sequences = self._heard.get((daemon, sender), (message.incarnation, {}))
        if message.incarnation != incarnation:
            older = self._births[sender, message.incarnation] < self._births[sender, incarnation]
            if older != (message.incarnation < incarnation):  # it has lost its disk and its clock
                del self._heard[daemon, sender]
                return False
            if older:
                return True
            sequences = {}
        if message.sequence <= sequences.get(kind, 0):
            return True
        self._heard[daemon, sender] = message.incarnation, sequences | {kind: message.sequence}
        return False

    def _see(self, host, number):
        if number > self._numbers[host][-1][1]:
            self._numbers[host].append((self._clock.now, number))
