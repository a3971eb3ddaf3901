"""Reads a spec for `trtctl proxy-config`, which needs no daemon, model or key."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtd._api import haproxy
from trtd._api.haproxy import ProxySettings
from trtd._causes import Cause
from trtd._findings import Finding, refusal
from trtd._spec import job
from trtd._spec.locate import locate
from trtd._spec.reader import read_for_job, read_spec
from trtd._spec.schema import DEFAULT_PORT_BASE, PORT_SPAN, Spec
from trtd._spec.server_keys import takes

_LEAST_DRAIN_DELAY = 1.0  # in which HAProxy's checks surely see /ready fall


@dataclass(frozen=True)
class ProxyConfig:
    """HAProxy's whole configuration, and what the operator should know of it."""

    text: str
    findings: tuple[Finding, ...]


def proxy_config(argument: str, hosts: Sequence[str], settings: ProxySettings) -> ProxyConfig:
    """Return the configuration for a spec. Any `hosts` replace its own list."""
    spec = read_spec(locate(argument), may_await_job=True)
    if hosts:
        spec = _on_hosts(spec, hosts)
    elif spec.awaits_job:
        raise refusal(
            Cause.SPEC_INVALID,
            "The spec has no `hosts`, so it is not known where a replica can appear.",
            "Name every node that a job may get, as in --hosts 'gpu[01-64]'.",
            str(spec.path),
        )
    findings = []
    if settings.grpc and not takes(spec.server, "grpc_port"):
        settings = replace(settings, grpc=None)
        message = f"{spec.server} has no gRPC, so nothing listens at the address of --grpc."
        findings.append(_warning(spec, message, "Leave that option out."))
    if spec.timeouts.drain_delay < _LEAST_DRAIN_DELAY:
        message = (
            f"With a `drain_delay` of {spec.timeouts.drain_delay:g} s, a replica may stop before "
            "HAProxy knows of it."
        )
        findings.append(_warning(spec, message, f"Make it at least {_LEAST_DRAIN_DELAY:g}."))
    return ProxyConfig(haproxy.configuration(spec, settings), tuple(findings))


def _on_hosts(spec: Spec, hosts: Sequence[str]) -> Spec:
    """Return the spec as a Slurm job on those hosts would read it."""

    def with_base(base: int) -> Spec:
        source = str(spec.source or spec.path)
        record = job.Record(
            version=1, job=1, spec=source, hosts=tuple(hosts), port_base=base, mesh_port=0
        )
        return read_for_job(record, spec.path)

    placed = with_base(DEFAULT_PORT_BASE)
    is_for_jobs = spec.awaits_job or spec.job is not None
    if is_for_jobs and placed.ports != with_base(DEFAULT_PORT_BASE + PORT_SPAN).ports:
        raise refusal(
            Cause.SPEC_INVALID,
            "The spec has no `port_base`, so each Slurm job would pick other ports.",
            "Set it to ports that nobody else uses on these nodes, as in port_base = 18000.",
            str(spec.source or spec.path),
        )
    return placed


def _warning(spec: Spec, message: str, remedy: str) -> Finding:
    return Finding(
        cause=Cause.PROXY_MISMATCH,
        severity="warning",
        where=str(spec.path),
        message=message,
        remedy=remedy,
    )
