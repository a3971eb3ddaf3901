"""A member's Prometheus metrics. Most describe the whole deployment, as its head last told it."""

import collections
import typing
from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector, CollectorRegistry

from trtd._causes import Cause
from trtd._core import incidents, view
from trtd._daemon.metric_families import Families, Samples, no_restarts
from trtd._daemon.replica_metrics import ReplicaMetrics
from trtd._daemon.shell import Shell
from trtd._host import builds
from trtd._planning.names import Generation


class Metrics(Collector):
    """Counts what happens on this member, and renders it with the status for /metrics."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._families = Families(shell.spec.name)
        self._replica_metrics: ReplicaMetrics | None = None
        self._restarts = no_restarts()
        earlier = shell.store.persistent.incident
        self._counted: Generation | None = earlier.generation if earlier else None
        self._registry = CollectorRegistry()
        self._registry.register(self)

    @property
    def _replicas(self) -> ReplicaMetrics | None:
        """None until the spec has `replicas`, which a reload can add."""
        if self._replica_metrics is None and self._shell.spec.replicas:
            self._replica_metrics = ReplicaMetrics(self._shell)
        return self._replica_metrics

    def observe(self) -> None:
        last = self._shell.node.member.persistent.incident
        if self._replicas:
            self._replicas.observe()
        elif last and last.generation != self._counted:
            self._counted = last.generation
            self._restarts[last.fault.finding.cause] += 1

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        seen = self._shell.view()
        yield from self._of_deployment(seen)
        if not seen.is_outline:  # it lacks them, and the leader has them
            yield from self._of_members(seen)
        if self._replicas:
            yield from self._replicas.collect(seen)
        yield from self._of_incidents()
        yield from self._of_host()

    def _of_deployment(self, seen: view.View) -> Iterator[Metric]:
        gauge, shell = self._families.gauge, self._shell
        states: Samples = {
            (state,): float(state == seen.state) for state in typing.get_args(view.LiveState)
        }
        yield gauge("state", "1 for the deployment's state.", states, "state")
        here = [each.view() for each in shell.copies.values()] if self._replicas else [seen]
        ready = any(each.state == "serving" and each.head == shell.host for each in here)
        yield gauge("ready", "1 where /ready is 200, for any slot.", {(): ready})
        yield gauge("generation", "The newest generation's number.", {(): seen.generation})
        yield gauge("failures", "Failures in a row.", {(): seen.failures})
        revision: Samples = {(seen.revision,): 1} if seen.revision else {}
        yield gauge("revision_info", "The revision in the status.", revision, "revision")

    def _of_members(self, seen: view.View) -> Iterator[Metric]:
        gauge = self._families.gauge
        roles = collections.Counter(member.role for member in seen.members)
        roles["absent"] += len(self._shell.spec.hosts) - len(seen.members)
        members: Samples = {(role,): float(roles[role]) for role in typing.get_args(view.Role)}
        yield gauge("members", "Hosts in each role.", members, "role")
        drained: Samples = {(each.host,): 1 for each in seen.members if each.role == "drained"}
        yield gauge("host_drained", "1 for each drained host.", drained, "host")
        findings = collections.Counter((each.cause, str(each.severity)) for each in seen.findings)
        counts: Samples = {(cause, severity): n for (cause, severity), n in findings.items()}
        yield gauge("findings", "Findings in the status.", counts, "cause", "severity")
        yield gauge("gpus", "The members' GPUs in each state.", gpus_by_state(seen), "state")

    def _of_incidents(self) -> Iterator[Metric]:
        gauge, counter = self._families.gauge, self._families.counter
        if replicas := self._replicas:
            restarts, at, last = replicas.restarts, replicas.last_fault_at, replicas.last_recovery
            restarts.update(self._restarts)  # those from before the spec had replicas
        else:
            last = self._shell.node.member.persistent.incident
            restarts, at = self._restarts, last.fault.at if last else None
        counts: Samples = {(cause,): number for cause, number in restarts.items()}
        yield counter("restarts", "Failed generations since this daemon started.", counts, "cause")
        when: Samples = {} if at is None else {(): at}
        yield gauge("last_incident_timestamp_seconds", "When the last fault was.", when)
        phases: Samples = {(name,): time for name, time in incidents.phases(last).items()}
        yield gauge("recovery_seconds", "The last recovery, by phase.", phases, "phase")

    def _of_host(self) -> Iterator[Metric]:
        gauge, counter = self._families.gauge, self._families.counter
        restarts: Samples = {(why,): n for why, n in self._shell.supervisor.restarts.items()}
        meaning = "Daemons that this member's supervisor has started again."
        yield counter("daemon_restarts", meaning, restarts, "reason")
        member, launch = self._shell.node.member, self._shell.launch
        yield gauge("host", "This member's name.", {(self._shell.host,): 1}, "host")
        version: Samples = {(builds.VERSION,): 1}
        yield gauge("version_info", "The trtd that this daemon runs.", version, "version")
        differs = any(each.cause == Cause.INSTALLED_TRTD_DIFFERS for each in member.warnings)
        yield gauge("installed_differs", "1 if another is installed here.", {(): differs})
        seconds = launch.probe_latency if launch else None
        if self._replicas:
            seconds = max(self._replicas.probe_latencies.values(), default=None)
        latency: Samples = {} if seconds is None else {(): seconds}
        yield gauge("probe_latency_seconds", "The last probe's time to its token.", latency)
        health: dict[tuple[str, ...], float] = {
            (gpu.id, str(gpu.index)): 1
            for gpu in (member.inventory.gpus if member.inventory else ())
        }
        health |= {(gpu.id, str(gpu.index)): 0 for gpu in member.persistent.quarantine}
        yield gauge("gpu_healthy", "0 for a GPU in quarantine here.", health, "uuid", "index")


def gpus_by_state(seen: view.View) -> Samples:
    """Count the members' GPUs. Those of a drained or an absent host are not free."""
    counts = dict.fromkeys(("in-use", "free", "taken", "quarantined"), 0)
    for member in seen.members:
        unused = set(member.offered_gpus) - {gpu.index for gpu in member.gpus}
        counts["in-use"] += len(member.gpus)
        counts["taken"] += len(member.taken_gpus)
        counts["quarantined"] += len(member.quarantine)
        if member.role not in ("drained", "absent"):
            counts["free"] += len(unused - set(member.taken_gpus))
    return {(state,): number for state, number in counts.items()}
