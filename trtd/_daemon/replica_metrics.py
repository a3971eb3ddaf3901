"""The metrics that only a deployment with replicas has: by replica, and of its rollouts."""

import collections
import time
import typing
from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric

from trtd._causes import Cause
from trtd._core import describe_replicas, incidents
from trtd._core.incidents import Incident
from trtd._core.view import IncidentView, LiveState, ReplicaView, RolloutView, View
from trtd._daemon.metric_families import Families, Samples, no_restarts
from trtd._daemon.shell import Shell

_ROLLOUT_STATES = ("none", "going-on", "going-back", "stuck")
_KEPT_GENERATIONS = 8  # of each replica, so that no incident is counted twice


class ReplicaMetrics:
    """Counts each replica's failures, and renders them with what this member knows of it.

    A member that has only an outline of the status knows the replicas whose head it is.
    """

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._families = Families(shell.spec.name)
        self._started = time.time()
        self._looked_at: tuple[object, object] = (None, None)
        self._restarts: dict[int, collections.Counter[str]] = collections.defaultdict(no_restarts)
        self._counted: dict[int, collections.deque[int]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_KEPT_GENERATIONS)
        )
        # These outlast the copies that they come from.
        self._last_fault: dict[int, float] = {}
        self._recoveries: dict[int, Incident] = {}

    @property
    def restarts(self) -> collections.Counter[str]:
        """The failed generations of all replicas, by cause."""
        total = no_restarts()
        for counts in self._restarts.values():
            total.update(counts)
        return total

    @property
    def last_fault_at(self) -> float | None:
        return max(self._last_fault.values(), default=None)

    @property
    def last_recovery(self) -> Incident | None:
        """The newest incident of a copy on this host."""
        return max(self._recoveries.values(), key=lambda each: each.fault.at, default=None)

    @property
    def probe_latencies(self) -> dict[int, float]:
        """The seconds for each replica whose head is here. Of two copies, the slower counts."""
        found: dict[int, float] = {}
        for replica, copy in self._copies():
            if copy.launch and (seconds := copy.launch.probe_latency) is not None:
                found[replica] = max(seconds, found.get(replica, 0))
        return found

    def observe(self) -> None:
        member = self._shell.node.member
        if member.view is self._looked_at[0] and member.copies is self._looked_at[1]:
            return
        self._looked_at = member.view, member.copies
        seen = self._shell.view()
        for last in (seen.last_incident, *(each.last_incident for each in self._known(seen))):
            if last and last.replica:
                self._count(last.replica, last)
        self._keep_recoveries()

    def collect(self, seen: View) -> Iterator[Metric]:
        self._keep_recoveries()
        yield from self._of_deployment(seen)
        yield from self._of_replicas(self._known(seen))

    def _copies(self) -> list[tuple[int, Shell]]:
        running = self._shell.copies.values()
        return [(each.spec.copy.replica, each) for each in running if each.spec.copy]

    def _known(self, seen: View) -> Sequence[ReplicaView]:
        if not seen.is_outline:
            return seen.replicas
        node = self._shell.node
        hosted = describe_replicas.hosted(node.member, node.config)
        return [each for each in hosted if each.head == self._shell.host]

    def _count(self, replica: int, last: IncidentView) -> None:
        self._last_fault[replica] = max(last.at, self._last_fault.get(replica, 0))
        if last.generation not in self._counted[replica]:
            self._counted[replica].append(last.generation)
            self._restarts[replica][last.cause] += last.at >= self._started

    def _keep_recoveries(self) -> None:
        for replica, copy in self._copies():
            last = copy.node.member.persistent.incident
            if newer := incidents.newer(self._recoveries.get(replica), last):
                self._recoveries[replica] = newer

    def _of_deployment(self, seen: View) -> Iterator[Metric]:
        gauge, target = self._families.gauge, self._shell.node.member.target
        wanted, rollout = seen.wanted_replicas or 0, seen.rollout
        yield gauge("leader", "1 on the leader.", {(): seen.leader == self._shell.host})
        yield gauge("replicas_wanted", "The spec's `replicas`.", {(): wanted})
        yield gauge("replicas_ready", "Replicas that serve.", {(): seen.ready_replicas})
        updated = rollout.updated if rollout else seen.ready_replicas
        yield gauge("replicas_updated", "Replicas that serve and need no replacing.", {(): updated})
        states: Samples = {(each,): each == _state_of(rollout) for each in _ROLLOUT_STATES}
        yield gauge("rollout_state", "1 for the rollout's state.", states, "state")
        causes = [each.cause for each in target.findings] if target else []
        went_back = Cause.RELOAD_ROLLED_BACK in causes
        yield gauge("rolled_back", "1 if the last rollout went back by itself.", {(): went_back})

    def _of_replicas(self, entries: Sequence[ReplicaView]) -> Iterator[Metric]:
        gauge = self._families.gauge
        copies: dict[str, list[ReplicaView]] = {}
        for each in entries:
            copies.setdefault(str(each.replica), []).append(each)
        states: Samples = {
            (replica, state): state == describe_replicas.best(own).state
            for replica, own in copies.items()
            for state in typing.get_args(LiveState)
        }
        yield gauge("replica_state", "1 for the replica's state.", states, "replica", "state")
        places: Samples = {
            (str(each.replica), each.revision or "", each.head, str(each.slot)): 1
            for each in entries
            if each.head
        }
        labels = ("replica", "revision", "head", "slot")
        yield gauge("replica_info", "1 for each copy of the replica.", places, *labels)
        newest: Samples = {(n,): max(each.generation for each in own) for n, own in copies.items()}
        yield gauge("replica_generation", "Its newest generation's number.", newest, "replica")
        failures: Samples = {(n,): max(each.failures for each in own) for n, own in copies.items()}
        yield gauge("replica_failures", "Its failures in a row.", failures, "replica")
        yield from self._of_incidents(sorted(map(int, copies)))
        latency: Samples = {(str(n),): seconds for n, seconds in self.probe_latencies.items()}
        meaning = "Its last probe's time to its token."
        yield gauge("replica_probe_latency_seconds", meaning, latency, "replica")

    def _of_incidents(self, replicas: Sequence[int]) -> Iterator[Metric]:
        gauge, counter = self._families.gauge, self._families.counter
        restarts: Samples = {
            (str(n), cause): number for n in replicas for cause, number in self._restarts[n].items()
        }
        meaning = "Its failed generations since this daemon started."
        yield counter("replica_restarts", meaning, restarts, "replica", "cause")
        when: Samples = {(str(n),): self._last_fault[n] for n in replicas if n in self._last_fault}
        meaning = "When its last fault was."
        yield gauge("replica_last_incident_timestamp_seconds", meaning, when, "replica")
        phases: Samples = {
            (str(n), phase): seconds
            for n in replicas
            for phase, seconds in incidents.phases(self._recoveries.get(n)).items()
        }
        meaning = "Its last recovery, by phase."
        yield gauge("replica_recovery_seconds", meaning, phases, "replica", "phase")


def _state_of(rollout: RolloutView | None) -> str:
    if rollout is None:
        return "none"
    if rollout.is_stuck:
        return "stuck"
    return "going-back" if rollout.is_going_back else "going-on"
