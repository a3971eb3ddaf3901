"""A simulated deployment, with what can be done to it and asked of it."""

from dataclasses import replace

from tests.simulation.clock import Clock
from tests.simulation.host import Daemon, Host
from tests.simulation.job import Job, Model, finding
from tests.simulation.network import Network
from tests.simulation.referee import Referee, require
from trtd._core import events, incidents, node
from trtd._core.incidents import Weight
from trtd._core.persistent_state import PersistentState
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.model_facts import Shape
from trtd._spec.schema import Restarts, Timeouts

_GLANCE = 0.1
_FAREWELL = 0.2  # from the announcement of a restart to the daemon's end


class World:
    """Hosts h1, h2 and so on. The model needs all the GPUs of all but `spares` of them."""

    def __init__(
        self, hosts=3, *, spares=0, gpus=1, seed=0, head=None, timeouts=None, restarts=None
    ):
        self.names = tuple(f"h{number + 1}" for number in range(hosts))
        self.shape = Shape(tp=gpus, pp=hosts - spares, release=(1, 0))
        self.constraints = PlacementConstraints(head)
        self.timeouts = timeouts or Timeouts()
        self.restarts = restarts or Restarts()
        self.gives_up = False
        self.model = Model()
        self.survey_time = (0.005, 0.1)
        self.clock = Clock(seed)
        self.hosts = {name: Host(self, name, gpus) for name in self.names}
        self.network = Network(self.clock, self.hosts)
        self.referee = Referee(self)
        self.jobs = {}
        self.seconds_deciding = 0.0  # of the processor, in the state machines

    # Time

    @property
    def now(self):
        return self.clock.now

    def run(self, seconds):
        self.clock.run(seconds)

    def until(self, condition, within=60.0, rule="What was awaited comes"):
        """The seconds that it took."""
        start = self.now
        while not condition():
            require(self.now - start < within, f"{rule}, but did not in {within:g} s.")
            self.run(_GLANCE)
        return self.now - start

    def serve(self, within=60.0):
        """The job that serves, once it is the only one and every daemon says so."""
        self.until(self.agreed, within, "One gang comes to serve")
        return self.agreed()

    # What is so

    @property
    def daemons(self):
        return [host.daemon for host in self.hosts.values() if host.daemon]

    @property
    def launched(self):
        jobs = (job for job in self.jobs.values() if job.launched_at is not None)
        return sorted(jobs, key=lambda job: job.launched_at)

    @property
    def incidents(self):
        """As `trtctl incidents` lists them: the newest record of each."""
        best = {}
        for host in self.hosts.values():
            for generation, record in host.incidents.items():
                best[generation] = incidents.newer(best.get(generation), record)
        return sorted(best.values(), key=incidents.version)

    def status(self, host):
        return self.hosts[host].daemon.status()

    def agreed(self):
        busy = (host for host in self.hosts.values() if host.launch)
        jobs = list({h.launch.job: None for h in busy if not (h.stuck and h.launch.releasing)})
        if len(jobs) != 1 or not jobs[0].flows:
            return None
        expected = "serving", jobs[0].generation.number, jobs[0].generation.head
        views = (daemon.status() for daemon in self.daemons)
        return jobs[0] if all((v.state, v.generation, v.head) == expected for v in views) else None

    def job_of(self, generation, layout):
        if generation not in self.jobs:
            self.jobs[generation] = Job(self, generation, layout)
        return self.jobs[generation]

    # Daemons and hosts

    def start(self, *names):
        for name in names or self.names:
            host = self.hosts[name]
            if host.daemon is None and (host.inheritance or name in host.settings.hosts):
                self.clock.note(name, "! starts")
                host.outcome, host.daemon = None, Daemon(self, host)
                self.referee.on_birth(host.daemon)
                if host.daemon.is_successor:
                    host.daemon.resume()
                self.network.reconnect(name)

    def start_anew(self, name):
        """Start a successor that cannot read the checkpoint."""
        if self.hosts[name].inheritance:
            self.clock.note(name, "! loses its checkpoint")
            self.hosts[name].end_daemon(quietly=False)
        self.start(name)

    def restart_daemon(self, name, *, away=0.5, announced=False, in_a_step=False):
        """End the daemon alone. Its successor starts after `away` seconds, or with None never.

        With `in_a_step` it ends between its next checkpoint and the last action that follows it.
        """
        host = self.hosts[name]
        if (daemon := host.daemon) is None:
            return

        def end():
            if not daemon.alive:
                return
            self.clock.note(name, f"! its daemon ends, for {away and round(away, 2)} s")
            host.lose_daemon()
            if away is not None:
                self.clock.after(away, succeed, host.inheritance)

        def succeed(inheritance):
            if host.inheritance is inheritance:
                self.start(name)

        if in_a_step:
            daemon.last_act = end
        elif announced and not daemon.frozen and not host.is_older:
            daemon.has_announced = True
            daemon.emit(events.RestartAnnounced())
            self.clock.after(_FAREWELL, end)
        else:
            end()

    def tell(self, name, event):
        if daemon := self.hosts[name].daemon:
            daemon.emit(event)

    def stop(self, *names):
        for name in names or self.names:
            self.tell(name, events.StopAsked())

    def edit(self, **changes):
        """Change the hosts, the timeouts or the key in every host's files."""
        self.clock.note("operator", f"! edits {changes}")
        for host in self.hosts.values():
            host.edited_settings = replace(host.settings, **changes)

    def reload(
        self, revision=None, *, in_place=False, by=None, seconds=0, before_commit=lambda: None
    ):
        """Give every host the revision, if there is one, and have `by` or a head check the files.

        Returns the ticket. The checks take those seconds, or no time.
        """
        self.clock.note("operator", f"! reloads {revision or 'the settings'}")
        for host in self.hosts.values() if revision else ():
            host.kept_revisions = () if in_place else (*host.kept_revisions, host.revision)
            host.revision = revision
        daemon = self.hosts[by].daemon if by else self._head()
        return (
            daemon.reloader.coordinate(seconds, before_commit)
            if daemon and not daemon.frozen
            else None
        )

    def roll_back(self):
        """The revision that a head goes back to, if it does."""
        self.clock.note("operator", "! rolls back")
        if daemon := self._head():
            ticket = daemon.reloader.roll_back()
            decision = node.reload_decision(daemon.node, ticket)
            return decision.target.launch_config.revision if decision.target else None
        return None

    def _head(self):
        return next((each for each in self.daemons if each.node.head and not each.frozen), None)

    def drain(self, name):
        """As `trtctl drain` does without --force. Returns whether a head has approved it."""
        if approved := self.propose_drain(name):
            self.tell(name, events.HostDrainAsked(drained=True))
        return approved

    def propose_drain(self, name):
        for daemon in [daemon for daemon in self.daemons if daemon.node.head][:1]:
            daemon.emit(events.HostDrainProposed(name))
            return bool(node.is_drain_approved(daemon.node, name))
        return False

    def kill(self, name):
        self.clock.note(name, "! its supervisor is killed")
        self.hosts[name].end_daemon(quietly=False)

    def cut_power(self, name):
        self.clock.note(name, "! loses power")
        self.hosts[name].end_daemon(quietly=True)

    def wipe(self, name):
        self.cut_power(name)
        self.clock.note(name, "! loses its disk")
        self.hosts[name].saved, self.hosts[name].saved_incarnation = PersistentState(), 0
        self.referee.on_wipe(name)

    def freeze(self, name):
        if daemon := self.hosts[name].daemon:
            self.clock.note(name, "! its daemon is frozen")
            daemon.frozen = True

    def thaw(self, name):
        if (daemon := self.hosts[name].daemon) and daemon.frozen:
            self.clock.note(name, "! its daemon runs again")
            daemon.thaw()
            self.network.reconnect(name)

    def set(self, name, **facts):
        self.clock.note(name, f"! {', '.join(f'{key}: {value}' for key, value in facts.items())}")
        for key, value in facts.items():
            assert hasattr(self.hosts[name], key)
            setattr(self.hosts[name], key, value)

    def fail_gpu(self, name, index=0):
        gpu = self.hosts[name].gpus[index]
        self.tell(name, events.GpuFailed(gpu, finding("gpu-hardware-fault")))

    def clear_quarantine(self, name):
        self.tell(name, events.QuarantineCleared(tuple(gpu.id for gpu in self.hosts[name].gpus)))

    def kill_rank(self, job, rank):
        self.clock.note(f"rank {rank}", "! is killed")
        job.lose_rank(rank, "rank-killed", Weight.KILLED)

    # The network

    def cut(self, sources, targets=None, *, both_ways=True, ranks_too=True):
        """Without `targets`, from all other hosts."""
        targets = targets or [name for name in self.names if name not in sources]
        what = f"{'all' if ranks_too else 'the mesh'} {'between' if both_ways else 'from'}"
        self.clock.note("network", f"! cuts {what} {sources} and {targets}")
        self.network.cut(sources, targets, ranks_too=ranks_too)
        if both_ways:
            self.network.cut(targets, sources, ranks_too=ranks_too)

    def heal(self):
        self.clock.note("network", "! heals")
        self.network.heal()
