"""A stand-in for a daemon's I/O in a reload. The real state machines decide and commit."""

import itertools
from dataclasses import dataclass

from tests.simulation.job import finding
from trtd._core import actions, events, targets
from trtd._core.messages import Adopt
from trtd._core.reload.messages import (
    Candidate,
    LaunchChecked,
    ReloadChecks,
    RollbackChecks,
    Staged,
)
from trtd._spec.schema import Timeouts

_REKEY_DELAY = 0.2


@dataclass(frozen=True)
class Settings:
    """What a host's spec and key file hold, apart from the model."""

    hosts: tuple[str, ...]
    timeouts: Timeouts
    key: bytes = b"first"


class Reloader:
    def __init__(self, world, daemon, staged):
        self._world = world
        self._clock = world.clock
        self._daemon = daemon
        self.staged = dict(
            staged
        )  # by ticket: the settings that were read, and the key then in use
        self._numbers = itertools.count(1)

    def coordinate(self, seconds, before_commit):
        """The ticket. Each host is asked within those seconds, or at once."""
        ticket, answers = self._ticket(), {}
        hosts = self._daemon.host.settings.hosts

        def stage(host):
            peer = self._reach(host)
            answers[host] = peer and peer.reloader.stage(ticket)
            if len(answers) == len(hosts):
                checks = self._checks(hosts, answers)
                before_commit()
                self._daemon.emit(events.ChecksEnded(ticket, "reload", checks))

        for host in hosts:
            if seconds:
                self._clock.after((0, seconds), stage, host)
            else:
                stage(host)
        return ticket

    def roll_back(self):
        """The ticket."""
        member, ticket = self._daemon.node.member, self._ticket()
        peers = {host: peer for host in self._daemon.settings.hosts if (peer := self._reach(host))}
        present = member.launch_config or targets.LaunchConfig(key="", revision="")
        served = [peer.node.member.persistent.served for peer in peers.values()]
        previous = targets.before(served, present)
        answers = {host: peer.reloader.check(previous) for host, peer in peers.items() if previous}
        checks = RollbackChecks(present=present, previous=previous, answers=answers)
        self._daemon.emit(events.ChecksEnded(ticket, "rollback", checks))
        return ticket

    def stage(self, ticket):
        daemon, host = self._daemon, self._daemon.host
        new = host.settings
        if daemon.name not in new.hosts:
            return (finding("host-not-listed"),)
        self.staged[ticket] = new, daemon.key
        config = daemon.config_for(new)
        daemon.emit(events.SettingsStaged(ticket, config))
        member, view, found = daemon.node.member, daemon.status(), host.launch_config
        way_back = targets.way_back(member.target)
        return Staged(
            identity=config.identity,
            public_key=new.key,
            candidate=Candidate(launch_config=found, inventory=host.inventory(found), parts={}),
            has_changed=new != daemon.settings,
            target=member.target,
            revision=member.launch_config.revision if member.launch_config else "",
            needs_launch=host.has_other_server,
            can_go_back=way_back is not None and host.has_files(way_back),
            has_ranks=host.launch is not None,
            drained=member.persistent.drained,
            generation=member.persistent.highest_generation,
            serving_on=tuple({rank.host: None for rank in view.ranks if view.state == "serving"}),
        )

    def check(self, launch_config):
        host, persistent = self._daemon.host, self._daemon.node.member.persistent
        return LaunchChecked(
            inventory=host.inventory(launch_config),
            has_ranks=host.launch is not None,
            drained=persistent.drained,
            generation=persistent.highest_generation,
        )

    def obey(self, order):
        """Whether it could."""
        if not isinstance(order, Adopt):
            self._daemon.emit(events.StopAsked())
        elif self._daemon.node.commits.ticket(order.ticket):
            self._daemon.emit(events.AdoptAsked(order))
        else:
            return False
        return True

    def perform(self, action):
        daemon = self._daemon
        if isinstance(action, actions.SendOrder):
            for key in sorted({self.staged[action.ticket][1], daemon.key}):
                self._world.network.ask(daemon, key, action)
        elif action.with_settings:
            daemon.settings = self.staged[action.order.ticket][0]
            self._clock.note(daemon.name, f"> uses {action.order.ticket}: {daemon.settings}")
            self._clock.after(_REKEY_DELAY, daemon.rekey)

    def _ticket(self):
        daemon = self._daemon
        life = f"{daemon.incarnation % 1000}-{daemon.node.restarts}"
        return f"{daemon.name}.{life}.{next(self._numbers)}"

    def _reach(self, host):
        return self._world.network.reach(self._daemon, self._daemon.key, host)

    def _checks(self, hosts, answers):
        others = (host for host in self._daemon.settings.hosts if host not in hosts)
        dropped = [peer.host for host in others if (peer := self._reach(host))]
        return ReloadChecks(
            answers={host: answers[host] for host in hosts if answers[host]},
            absent=[host for host in hosts if not answers[host]],
            dropped_with_ranks=[host.name for host in dropped if host.launch],
            dropped_without_ranks=[host.name for host in dropped if not host.launch],
        )
