"""A member's Prometheus metrics. Most describe the whole deployment, as its head last told it."""

import collections
import typing
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from trtd._causes import Cause
from trtd._core import incidents, view
from trtd._core.incidents import Incident
from trtd._daemon.shell import Shell
from trtd._host import builds
from trtd._planning.names import Generation

Samples = Mapping[tuple[str, ...], float]
# They start at 0, since Prometheus sees no increase in a series that is born with a 1.
_USUAL_CAUSES = (
    Cause.GPU_HARDWARE_FAULT,
    Cause.HOST_LOST,
    Cause.INFERENCE_HANG,
    Cause.MODEL_LOAD_FAILED,
    Cause.PYTHON_STUB_DEAD,
    Cause.RANK_EXITED,
    Cause.RANK_KILLED,
)


class Metrics(Collector):
    """Counts what happens on this member, and renders it with the status for /metrics."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._restarts: collections.Counter[str] = collections.Counter(
            dict.fromkeys(_USUAL_CAUSES, 0)
        )
        earlier = shell.store.persistent.incident
        self._counted: Generation | None = earlier.generation if earlier else None
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def observe(self) -> None:
        last = self._shell.node.member.persistent.incident
        if last and last.generation != self._counted:
            self._counted = last.generation
            self._restarts[last.fault.finding.cause] += 1

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        yield from self._of_deployment(self._shell.view())
        yield from self._of_incidents(self._shell.node.member.persistent.incident)
        yield from self._of_host()

    def _of_deployment(self, seen: view.View) -> Iterator[Metric]:
        states: Samples = {
            (state,): float(state == seen.state) for state in typing.get_args(view.LiveState)
        }
        yield self._gauge("state", "1 for the deployment's state.", states, "state")
        ready = seen.state == "serving" and seen.head == self._shell.host
        yield self._gauge("ready", "1 where /ready is 200.", {(): ready})
        yield self._gauge("generation", "The newest generation's number.", {(): seen.generation})
        yield self._gauge("failures", "Failures in a row.", {(): seen.failures})
        roles = collections.Counter(member.role for member in seen.members)
        roles["absent"] += len(self._shell.spec.hosts) - len(seen.members)
        members: Samples = {(role,): float(roles[role]) for role in typing.get_args(view.Role)}
        yield self._gauge("members", "Hosts in each role.", members, "role")
        drained: Samples = {(each.host,): 1 for each in seen.members if each.role == "drained"}
        yield self._gauge("host_drained", "1 for each drained host.", drained, "host")
        findings = collections.Counter((each.cause, str(each.severity)) for each in seen.findings)
        counts: Samples = {(cause, severity): n for (cause, severity), n in findings.items()}
        yield self._gauge("findings", "Findings in the status.", counts, "cause", "severity")

    def _of_incidents(self, last: Incident | None) -> Iterator[Metric]:
        restarts = CounterMetricFamily(
            "trtd_restarts",
            "Failed generations since this daemon started.",
            labels=_labels("cause"),
        )
        for cause, number in self._restarts.items():
            restarts.add_metric([self._shell.spec.name, cause], number)
        yield restarts
        when: Samples = {(): last.fault.at} if last else {}
        yield self._gauge("last_incident_timestamp_seconds", "When the last fault was.", when)
        phases: Samples = {(name,): time for name, time in incidents.phases(last).items()}
        yield self._gauge("recovery_seconds", "The last recovery, by phase.", phases, "phase")

    def _of_host(self) -> Iterator[Metric]:
        restarts = CounterMetricFamily(
            "trtd_daemon_restarts",
            "Daemons that this member's supervisor has started again.",
            labels=_labels("reason"),
        )
        for reason, number in self._shell.supervisor.restarts.items():
            restarts.add_metric([self._shell.spec.name, reason], number)
        yield restarts
        member, launch = self._shell.node.member, self._shell.launch
        yield self._gauge("host", "This member's name.", {(self._shell.host,): 1}, "host")
        version: Samples = {(builds.VERSION,): 1}
        yield self._gauge("version_info", "The trtd that this daemon runs.", version, "version")
        differs = any(each.cause == Cause.INSTALLED_TRTD_DIFFERS for each in member.warnings)
        yield self._gauge("installed_differs", "1 if another is installed here.", {(): differs})
        seconds = launch.probe_latency if launch else None
        latency: Samples = {} if seconds is None else {(): seconds}
        yield self._gauge("probe_latency_seconds", "The last probe's time to its token.", latency)
        health: dict[tuple[str, ...], float] = {
            (gpu.id, str(gpu.index)): 1
            for gpu in (member.inventory.gpus if member.inventory else ())
        }
        health |= {(gpu.id, str(gpu.index)): 0 for gpu in member.persistent.quarantine}
        yield self._gauge("gpu_healthy", "0 for a GPU in quarantine here.", health, "uuid", "index")

    def _gauge(self, name: str, meaning: str, samples: Samples, *labels: str) -> Metric:
        gauge = GaugeMetricFamily(f"trtd_{name}", meaning, labels=_labels(*labels))
        for values, number in samples.items():
            gauge.add_metric([self._shell.spec.name, *values], number)
        return gauge


def _labels(*others: str) -> list[str]:
    return ["deployment", *others]
