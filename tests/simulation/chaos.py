"""One seed's story: a deployment, a spell of random faults, and what must be so after it."""

import random
import traceback
from dataclasses import replace

from tests.simulation.job import finding
from tests.simulation.network import LONGEST_DELAY, Weather
from tests.simulation.referee import BrokenRuleError, require
from tests.simulation.world import World
from trtd._core import events
from trtd._core.incidents import Weight
from trtd._spec.schema import Restarts, Timeouts

# Short, so that more of them run out in a story.
_TIMEOUTS = Timeouts(gather=2, load=12, host=6, stop=3, stall=4, hang=9)
_RESTARTS = Restarts(budget=4, max_backoff=4)
_REVISIONS = ("first", "second", "third", "bad")
_RECOVERY = 90.0
_TRACE_LINES = 120
_SPREAD = 15.0  # in which a commit reaches every host, once the faults have stopped
_STAY = 12.0  # longer than any timeout that watches a serving gang


def attempt(seed, hosts=None):
    """The world at the story's end, and what went wrong in it, if anything did."""
    world = _world(seed, hosts)
    story = _Story(world)
    try:
        stories = [story.wild, story.deliberate, story.harmless, story.reloading, story.restarts]
        world.clock.random.choices(stories, [6, 1, 1, 1, 2])[0]()
    except Exception as error:  # noqa: BLE001 - a crash of the state machines has a seed too
        lines = world.clock.trace[-_TRACE_LINES:]
        if not isinstance(error, BrokenRuleError):
            lines.append(traceback.format_exc())
        size = f" --hosts {hosts}" if hosts else ""
        replay = f"python -m tests.simulation --first-seed {seed} --seeds 1{size} --trace"
        return world, "\n".join([*lines, f"Seed {seed}: {error!r}. Replay it: {replay}"])
    return world, None


def _world(seed, hosts):
    draw = random.Random(f"the world of {seed}")
    hosts = hosts or draw.choice([1, 2, 3, 3, 4, 4, 5, 6])
    return World(
        hosts,
        spares=draw.randint(0, min(hosts - 1, 3)),
        gpus=draw.choice([1, 1, 2]),
        head=f"h{draw.randint(1, hosts)}" if draw.random() < 0.1 else None,
        seed=seed,
        timeouts=_TIMEOUTS,
        restarts=_RESTARTS,
    )


class _Story:
    def __init__(self, world):
        self.world = world
        self.clock = world.clock
        self.random = world.clock.random
        self.over = False

    def wild(self):
        world = self.world
        for host in world.hosts.values() if self.clock.chance(0.3) else ():
            host.is_older = self.clock.chance(0.5)
        self._boot()
        faults = [*self._orders(), *self._harms()]
        self._spell(self.random.sample(faults, self.random.randint(2, len(faults))))
        self._mend()
        calm = world.now
        self._stays(world.serve(_RECOVERY))
        founded = [job.generation for job in world.launched if job.launched_at > calm]
        failed = [each.generation for each in world.incidents if each.generation in founded]
        require(not failed, f"What is launched in peace does not fail, but {failed} did.")
        require(len(founded) <= 2, f"Peace takes few launches, but took {len(founded)}.")
        self._next_failure_is_recorded()

    def deliberate(self):
        """Only operators act."""
        self._boot()
        self._spell(self._orders())
        self._mend()
        self._stays(self.world.serve(_RECOVERY))
        require(not self.world.incidents, "What operators ask for is no incident, but was.")

    def harmless(self):
        """Nothing lasts as long as a timeout."""
        world = self.world
        self._boot()
        world.run(3)
        job = world.serve()
        for _ in range(3):
            self.random.choice([self._brief_cut, self._brief_freeze, self._drizzle, self._skew])()
            world.run(3)
            world.heal()
            for name in world.names:
                world.thaw(name)
            world.network.weather = Weather()
            world.run(3)
        require(world.serve() is job, "What is harmless restarts nothing, but did.")
        require(not world.incidents, "What is harmless is no incident, but was.")

    def restarts(self):
        """Daemons restart under their ranks, in a first load and in an operator's change."""
        world, draw = self.world, self.random
        if self.clock.chance(0.3):
            world.hosts[draw.choice(world.names)].is_older = True
        world.start()
        self._restart_daemons()
        world.serve()
        world.run(3)
        job, leads = world.serve(), self._elections()
        self._restart_daemons()
        require(world.serve() is job, "A daemon's restart ends no generation, but did.")
        if not any(host.is_older for host in world.hosts.values()):
            require(self._elections() == leads, "A daemon's restart holds no election, but did.")

        revision = draw.choice(["first", "second"])
        if revision == "first":
            world.tell(job.generation.head, events.RestartAsked())
        else:
            world.reload(revision)
        self._restart_daemons()
        world.until(lambda: world.agreed() not in (None, job), rule="A change goes on to its end")
        self._stays(job := world.agreed())
        loads = [each.generation.number for each in world.launched if each.has_begun_to_load]
        require(len(loads) == 2, f"A daemon's restart ends no generation, but {loads} loaded.")
        require(not world.incidents, "A daemon's restart is no incident, but was.")
        require(
            job.layout.revision == revision, "A daemon's restart keeps the target, but did not."
        )
        for daemon in world.daemons if revision == "second" else ():
            results = [each.result for each in daemon.node.member.persistent.reloads]
            require(results == ["switched"], f"A reload is recorded, but {results} was.")

    def _restart_daemons(self):
        world = self.world
        able = [name for name, host in world.hosts.items() if not host.is_older]
        is_mixed = len(able) < len(world.names)
        for _ in range(self.random.randint(1, 4)) if able else ():
            self._until_turning_point()
            names = able if self.clock.chance(0.2) else [self.random.choice(able)]
            way = self.random.choice([{}, {"in_a_step": True}, {"announced": True}])
            longest = 12.0 if "announced" in way and not is_mixed else 3.0
            for name in names:
                away = self.random.uniform(0.05, self.random.choice([1.0, longest]))
                world.restart_daemon(name, away=away, **way)
            world.run(0.6)
            for daemon in world.daemons:
                daemon.last_act = None
            world.until(lambda: len(world.daemons) == len(world.names))
            world.run(0.7)  # or two absences in a row could look like one that is too long

    def _elections(self):
        return sum(line.endswith("> leads") for line in self.clock.trace)

    def reloading(self):
        """Settings change under a serving gang, and their commit meets faults. Nobody helps."""
        world = self.world
        self._boot()
        world.run(3)
        job = world.serve()
        self._edit()
        leaders = self.random.sample(world.names, min(self.random.choice([1, 2]), len(world.names)))
        seconds = self.random.choice([0, 0.5])
        tickets = [world.reload(by=name, seconds=seconds) for name in leaders]
        end = world.now + seconds
        while world.now < end and not self._adopted():
            self.clock.run_next(end)
        world.run(self.random.choice([0, 0.001]))
        is_harmless = self.clock.chance(0.4)
        if is_harmless:
            self._weather(Weather(loss=self.random.choice([0.05, 0.3]), repeat=0.3))
            world.run(1.5)
        else:
            for fault in self.random.sample([self._storm, self._brief_cut, self._brief_freeze], 2):
                fault()
            if self.clock.chance(0.5):
                world.run(self.random.choice([0, 0.002, 1]))
                world.kill(leaders[0])
            world.run(self.random.choice([1, 20]))
        world.heal()
        world.network.weather = Weather()
        for name in world.names:
            world.thaw(name)
        world.start()
        world.run(_SPREAD)
        self._commits_have_spread()
        if is_harmless and len(world.names) == len(world.hosts["h1"].settings.hosts):
            require(
                world.serve() is job, f"A change of settings needs no launch, but {tickets} did."
            )
        self._mend()
        self._stays(world.serve(_RECOVERY))

    def _adopted(self):
        return {order.ticket for each in self.world.daemons for order in each.node.commits.adopted}

    def _commits_have_spread(self):
        daemons = [each for each in self.world.daemons if not each.node.member.outcome]
        for one in daemons:
            for other in (each for each in daemons if each.name in one.settings.hosts):
                staged = (other.node.commits.ticket(o.ticket) for o in one.node.commits.adopted)
                missed = [ticket.id for ticket in staged if ticket and not ticket.order]
                rule = f"A commit reaches every host, but {other.name} lacks {missed}."
                require(not missed, rule)
            if one.node.commits.adopted:
                is_current = one.key == one.settings.key
                is_current &= one.node.config.hosts == one.settings.hosts
                is_current &= one.node.config.timeouts == one.settings.timeouts
                require(is_current, f"What is adopted is in effect, but not on {one.name}.")

    def _undo_edits(self):
        """An operator puts the first files back, and restarts the daemons that use others."""
        world = self.world
        for host in world.hosts.values():
            host.edited_settings = None
        others = [each.name for each in world.daemons if each.settings != each.host.settings]
        if others:
            world.stop(*others)

    def _boot(self):
        for name in self.world.names:
            self.clock.after((0, self.random.choice([0.01, 1, 3])), self.world.start, name)

    def _spell(self, faults):
        pace = self.random.choice([0.3, 2, 5])
        self.world.run(self.random.choice([0.05, 1, 6]))
        for _ in range(self.random.randint(1, 14)):
            self.random.choice(faults)()
            if self.clock.chance(0.4):
                self._until_turning_point()
            else:
                self.world.run(self.random.expovariate(1 / pace))

    def _until_turning_point(self):
        """Claims and teardowns are short, so chance alone would seldom strike within one."""

        def phases():
            return [d.node.head and type(d.node.head.phase) for d in self.world.daemons]

        for _ in range(self.random.randint(1, 4)):
            before, end = phases(), self.world.now + 3
            while phases() == before and self.world.now < end:
                self.clock.run_next(end)
        self.world.run(self.random.choice([0, 0.001, 0.02]))

    def _mend(self):
        """All that a plan needs. As many hosts as there are spares may stay as they are."""
        world = self.world
        self.clock.note("story", "! the faults stop")
        self.over = True
        world.heal()
        world.model.crashes, world.model.bad_revisions = False, ()
        spares = len(world.names) - world.shape.pp
        others = [name for name in world.names if name != world.constraints.head]
        unmended = self.random.sample(others, self.random.randint(0, min(spares, len(others))))
        for daemon in world.daemons:
            daemon.last_act = None
        for name, host in world.hosts.items():
            world.thaw(name)
            if host.inheritance:
                world.start(name)
            host.fails_loads, host.memory_lag = False, 0.0
            if name not in unmended:
                host.stuck, host.revision, host.kept_revisions = False, "first", _REVISIONS
                host.condition = host.hidden_condition = None
        stormy, world.network.weather = world.network.weather != Weather(), Weather()
        world.run(LONGEST_DELAY if stormy else 0)
        if any(host.edited_settings for host in world.hosts.values()):
            world.run(_SPREAD)
            self._commits_have_spread()
            self._undo_edits()
        world.until(self._none_is_leaving, _RECOVERY, "A daemon that is told to stop exits")
        for name in world.names:
            if name not in unmended:
                world.start(name)
                world.tell(name, events.HostDrainAsked(drained=False))
                world.clear_quarantine(name)
        world.run(2)

    def _none_is_leaving(self):
        return not any(daemon.node.member.outcome for daemon in self.world.daemons)

    def _stays(self, job):
        world, generations = self.world, len(self.world.jobs)
        world.run(_STAY)
        stayed = world.agreed() is job and len(world.jobs) == generations
        require(stayed, "A gang that serves in peace stays, but did not.")
        for daemon in world.daemons:
            errors = [f.cause for f in daemon.status().findings if f.severity == "error"]
            require(not errors, f"A serving gang shows no error, but {daemon.name} has {errors}.")
            target = daemon.node.member.target
            is_settled = (
                target
                and not target.on_trial
                and target.launch_config.revision == job.layout.revision
            )
            require(is_settled, f"What serves is the target, but {daemon.name} has {target}.")

    def _next_failure_is_recorded(self):
        world = self.world
        job = world.agreed()
        rank = self.random.randrange(world.shape.world_size)
        world.kill_rank(job, rank)
        world.serve(_RECOVERY)
        expected = job.generation.number, "rank-killed", job.launch_of(rank).placement.host, rank
        for daemon in world.daemons:
            last = daemon.status().last_incident
            told = last and (last.generation, last.cause, last.host, last.rank)
            require(told == expected, f"A failure is recorded, but {daemon.name} has {told}.")

    # Faults

    def _orders(self):
        changes = [self._restart, self._reload, self.world.roll_back]
        return [self._stop, self._stop_all, self._drain, *changes]

    def _harms(self):
        return [
            *(self._kill, self._cut_power, self._wipe, self._freeze, self._skew, self._stick),
            *(self._partition, self._partition, self._cut_one_link, self._storm, self._storm),
            *(self._kill_rank, self._hang, self._break_probe, self._crash_loop, self._fail_gpu),
            *(self._condition, self._new_revision, self._slow_down, self._late_event),
            *(self._bad_reload, self._spoil_host, self._hold_memory, self._change_settings),
            *(self._restart_daemon, self._restart_daemon, self._lose_checkpoint),
        ]

    def _host(self):
        """Heads matter most, and among hundreds of hosts chance would spare them."""
        heads = [daemon.name for daemon in self.world.daemons if daemon.node.head]
        return self.random.choice(heads if heads and self.clock.chance(0.3) else self.world.names)

    def _job(self):
        jobs = [job for job in self.world.launched if not job.broken]
        return self.random.choice(jobs) if jobs else None

    def _later(self, undo, *arguments, **facts):
        def unless_over():
            if not self.over:
                undo(*arguments, **facts)

        self.clock.after((0, self.random.choice([0.3, 3, 10, 30])), unless_over)

    def _stop(self, name=None):
        name = name or self._host()
        self.world.stop(name)
        self._later(self.world.start, name)

    def _stop_all(self):
        for name in self.world.names:
            self._stop(name)

    def _drain(self):
        name = self._host()
        self.world.tell(name, events.HostDrainAsked(drained=True))
        self._later(self.world.tell, name, events.HostDrainAsked(drained=False))

    def _restart(self):
        event = self.random.choice([events.RestartAsked(), events.RetryAsked()])
        for name in self.world.names:
            self.world.tell(name, event)

    def _end(self, how):
        name = self._host()
        how(name)
        self._later(self.world.start, name)

    def _kill(self):
        self._end(self.world.kill)

    def _restart_daemon(self):
        """It may stay away for longer than its lease."""
        way = self.random.choice([{}, {"in_a_step": True}, {"announced": True}])
        away = self.random.uniform(0, self.random.choice([0.5, 3, 10, 30]))
        self.world.restart_daemon(self._host(), away=away, **way)

    def _lose_checkpoint(self):
        """Its successor is of a release that cannot read it, and so ends the ranks."""
        name = self._host()
        self.world.restart_daemon(name, away=None)
        self._later(self.world.start_anew, name)

    def _cut_power(self):
        self._end(self.world.cut_power)

    def _wipe(self):
        self._end(self.world.wipe)

    def _freeze(self):
        name = self._host()
        self.world.freeze(name)
        self._later(self.world.thaw, name)

    def _brief_freeze(self):
        self.world.freeze(self._host())

    def _skew(self):
        self.world.set(self._host(), skew=self.random.choice([-3600, -5, 5, 3600]))

    def _for_a_while(self, **facts):
        name = self._host()
        usual = {key: getattr(self.world.hosts[name], key) for key in facts}
        self.world.set(name, **facts)
        self._later(self.world.set, name, **usual)

    def _stick(self):
        self._for_a_while(stuck=True)

    def _spoil_host(self):
        self._for_a_while(fails_loads=True)
        self._kill_rank()

    def _hold_memory(self):
        self._for_a_while(memory_lag=self.random.choice([1, 10]))

    def _condition(self):
        kind = self.random.choice(["condition", "hidden_condition"])
        self._for_a_while(**{kind: finding("port-in-use")})

    def _new_revision(self):
        self._for_a_while(revision="second")

    def _reload(self):
        self.world.reload(self.random.choice(_REVISIONS[:-1]), seconds=self.random.choice([0, 0.5]))

    def _edit(self):
        """Other hosts, other timeouts, another key, or several of those."""
        world, draw = self.world, self.random
        others = [name for name in world.names if name != world.constraints.head]
        dropped = draw.sample(others, min(draw.randint(0, 1), len(world.names) - world.shape.pp))
        hosts = [name for name in world.names if name not in dropped]
        changes = {
            "hosts": tuple(draw.sample(hosts, len(hosts)) if self.clock.chance(0.3) else hosts),
            "timeouts": replace(world.timeouts, stop=draw.choice([2, 4])),
            "key": draw.choice([b"second", b"third"]),
        }
        world.edit(**dict(draw.sample(list(changes.items()), draw.randint(1, 3))))

    def _change_settings(self):
        self._edit()
        for by in (None, self._host())[: self.random.randint(1, 2)]:
            self.world.reload(by=by, seconds=self.random.choice([0, 0.5]))

    def _bad_reload(self):
        self.world.model.bad_revisions = ("bad",)
        self.world.reload("bad", in_place=self.clock.chance(0.3))

    def _slow_down(self):
        self.world.survey_time = (0.005, 1.5)
        self.world.model.teardown = (0.02, 3.0)

    def _brief_cut(self):
        names = self.world.names
        side = self.random.sample(names, self.random.randint(1, max(len(names) // 2, 1)))
        self._cut(side, None)

    def _partition(self):
        self._brief_cut()
        self._later(self.world.heal)

    def _cut_one_link(self):
        one, other = self._host(), self._host()
        if one != other:
            self._cut([one], [other])
            self._later(self.world.heal)

    def _cut(self, sources, targets):
        both_ways, ranks_too = self.clock.chance(0.6), self.clock.chance(0.7)
        self.world.cut(sources, targets, both_ways=both_ways, ranks_too=ranks_too)

    def _storm(self):
        loss, repeat, delay = (self.random.choice([0, 0.05, 0.3]) for _ in range(3))
        self._weather(Weather(loss, repeat, delay, self.random.choice([0.3, LONGEST_DELAY])))

    def _drizzle(self):
        self._weather(Weather(loss=0.05, repeat=0.3, delay=0.3, longest_delay=1.0))

    def _weather(self, weather):
        self.clock.note("network", f"! {weather}")
        self.world.network.weather = weather

    def _kill_rank(self):
        if job := self._job():
            self.world.kill_rank(job, self.random.randrange(self.world.shape.world_size))

    def _hang(self):
        if job := self._job():
            self.clock.note("ranks", "! hang")
            job.hung = True
            self._later(setattr, job, "hung", False)

    def _break_probe(self):
        if job := self._job():
            self.clock.note("ranks", "! answer with errors")
            job.probe_error = "Simulated."

    def _crash_loop(self):
        self.clock.note("ranks", "! crash at each start")
        self.world.model.crashes = True
        self._kill_rank()
        self._later(setattr, self.world.model, "crashes", False)

    def _fail_gpu(self):
        name = self._host()
        self.world.fail_gpu(name)
        self._later(self.world.clear_quarantine, name)

    def _late_event(self):
        host = self.world.hosts[self._host()]
        old = [g for g, job in self.world.jobs.items() if host.launch and job != host.launch.job]
        if old:
            generation = self.random.choice(old)
            fault = events.Faulted(generation, finding("rank-exited"), Weight.CRASH, 0)
            self.world.tell(host.name, self.random.choice([fault, events.Released(generation)]))
