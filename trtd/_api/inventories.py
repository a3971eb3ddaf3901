"""Gets the hosts' inventories for `trtctl check`: from the daemons, or else by looking here."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from trtd._api import daemons, threads
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._daemon.client import NoDaemonError
from trtd._findings import Finding, TrtdError
from trtd._host import locks, network, ports
from trtd._mesh import keys
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.inventory import Inventory
from trtd._planning.names import member_prefix
from trtd._planning.planner import merge, plan
from trtd._spec.addresses import own_address
from trtd._spec.hostlist import fold
from trtd._spec.schema import Spec
from trtd._survey import snapshots
from trtd._survey.surveyor import Surveyor

# What the head knows and inventories do not show: why a host is absent, or offers less.
_MEMBER_CAUSES = (
    Cause.MESH_KEY_MISMATCH,
    Cause.MESH_NO_HANDSHAKE,
    Cause.MESH_VERSION_MISMATCH,
    Cause.HOST_UNRESOLVED,
    Cause.HOST_IDENTITY_MISMATCH,
    Cause.HOST_LIST_MISMATCH,
    Cause.DEPLOYMENT_MISMATCH,
    Cause.GPU_QUARANTINED,
    Cause.HOST_DRAINED,
)


@dataclass(frozen=True)
class HostInventories:
    """The inventories that could be had, with findings about the hosts that gave none."""

    inventories: Mapping[str, Inventory]
    findings: tuple[Finding, ...]
    constraints: PlacementConstraints
    drained: tuple[str, ...] = ()
    is_remote: bool = False  # they were asked from a machine that is none of the hosts


def gather(spec: Spec, chosen: str | None) -> HostInventories:
    """Return the hosts' inventories. Where no daemon runs, `chosen` says which host this is."""
    constraints = PlacementConstraints(spec.head, spec.ranks_per_host)
    try:
        try:
            if chosen and not spec.job and not daemons.running_here(str(spec.path)):
                return _from_this_machine(spec, chosen, constraints)
            daemon = daemons.connect(str(spec.path), own_first=True)
            return _from_daemons(daemon, spec, constraints)
        except NoDaemonError:
            if spec.job:  # its nodes are Slurm's again
                raise
            return _from_this_machine(spec, chosen, constraints)
    except TrtdError as error:
        return HostInventories({}, error.findings, constraints)


def _from_daemons(
    daemon: daemons.Daemon, spec: Spec, constraints: PlacementConstraints
) -> HostInventories:
    status = daemon.status

    def ask(host: str) -> Inventory | Finding:
        try:
            answer = daemon.client.ask(protocol.GetInventory(), Inventory | None, host)  # type: ignore[arg-type]
        except TrtdError as error:
            return msgspec.structs.replace(error.findings[0], where="")
        return answer or _NO_INVENTORY

    off = {each.host for each in status.members if each.role == "drained" and not each.answers}
    hosts = [host for host in spec.hosts if host not in off]
    answers = dict(zip(hosts, threads.map_all(ask, hosts), strict=True))
    seen = {host: each for host, each in answers.items() if isinstance(each, Inventory)}
    drained = tuple(member.host for member in status.members if member.role == "drained")
    if status.ranks and status.head in spec.hosts and not spec.replicas:  # it stays the head
        constraints = PlacementConstraints(status.head, constraints.ranks_per_host)
    absences = merge({h: [each] for h, each in answers.items() if isinstance(each, Finding)})
    present = {host: each for host, each in seen.items() if host not in drained}
    if status.state == "serving" or plan(present, constraints).layout:
        absences = tuple(map(Finding.as_warning, absences))
    else:
        absences = tuple(msgspec.structs.replace(each, severity="error") for each in absences)
    members = (each for each in status.findings if each.cause in _MEMBER_CAUSES)
    return HostInventories(
        seen,
        (*absences, *members, *_outdated(spec, seen, status.repository)),
        constraints,
        drained,
        status.is_remote,
    )


def _outdated(spec: Spec, seen: Mapping[str, Inventory], origin: str | None) -> Iterator[Finding]:
    revisions = {each.revision for each in seen.values() if each.revision}
    with contextlib.suppress(TrtdError):  # the model's own findings say so
        own = snapshots.read_as_served(spec, origin) if revisions else None
        if own and own.revision not in revisions:
            yield Finding(
                cause=Cause.REVISION_CHANGED,
                severity="warning",
                message="The model or the spec has changed since the daemons read them. The "
                "hosts were checked against what they read.",
                remedy="`trtctl reload` checks the new one on every host, and switches to it.",
            )


def _from_this_machine(
    spec: Spec, chosen: str | None, constraints: PlacementConstraints
) -> HostInventories:
    hosts = [network.own_host(spec, chosen)] if chosen else network.own_hosts(spec)
    if not hosts:
        why = "This machine is none of the spec's hosts, so no host was checked."
        remedy = "Run this on one of them. If this is one under another name, give it with --host."
        return HostInventories({}, (_not_seen(list(spec.hosts), why, remedy),), constraints)
    if any(locks.is_held(member_prefix(spec.path, host)) for host in hosts):
        # Its own ports and GPUs would look like a stranger's.
        why = "A daemon of this deployment runs here and cannot be asked, so no host was checked."
        remedy = "If it has just started, try again. If it was run by hand, check as the same user."
        return HostInventories(
            {}, (_not_seen(list(spec.hosts), why, remedy).as_warning(),), constraints
        )

    findings = list(_key(spec)) if len(spec.hosts) > 1 else []
    if others := [host for host in spec.hosts if host not in hosts]:
        why = "These hosts were not checked, since no daemon runs here to ask."
        remedy = "Run this there too, or start trtd on all and run it again on any."
        findings.append(_not_seen(others, why, remedy))
    return HostInventories(asyncio.run(_survey(spec, hosts)), tuple(findings), constraints)


async def _survey(spec: Spec, hosts: list[str]) -> dict[str, Inventory]:
    inventories = {}
    for host in hosts:  # in turn, since they would try the same ports
        conditions = tuple(_daemon_ports(spec, host))
        inventory = (await Surveyor(spec, host, in_daemon=False).survey(conditions)).inventory
        findings = tuple(
            _for_this_user(each, spec.env_file) if each.cause == Cause.ENV_FILE_UNREADABLE else each
            for each in inventory.findings
        )
        inventories[host] = msgspec.structs.replace(inventory, findings=findings)
    return inventories


def _daemon_ports(spec: Spec, host: str) -> Iterator[Finding]:
    address = own_address(spec, host)
    if len(spec.hosts) > 1 and (mesh := ports.obstacle(address, spec.ports.mesh, "the mesh")):
        yield mesh
    if health := ports.obstacle(address, spec.ports.health, "trtd's /ready and /metrics"):
        yield health.as_warning()


def _key(spec: Spec) -> Iterator[Finding]:
    try:
        keys.read(spec.key_file)
    except TrtdError as error:
        yield from (_for_this_user(each, spec.key_file) for each in error.findings)


def _for_this_user(finding: Finding, secret: os.PathLike[str] | None) -> Finding:
    """Turn a finding into a note if this user may not read the secret, as is right for most."""
    try:
        os.close(os.open(secret or os.devnull, os.O_RDONLY | os.O_NONBLOCK))
    except PermissionError:
        message = "This user may not read this file, so it was not checked."
        remedy = "Check as root, or as the user that runs trtd."
        return msgspec.structs.replace(finding, severity="note", message=message, remedy=remedy)
    except OSError:
        pass
    return finding


def _not_seen(hosts: list[str], message: str, remedy: str) -> Finding:
    return Finding(
        cause=Cause.HOST_NOT_SEEN,
        severity="note",
        where=fold(hosts),
        message=message,
        remedy=remedy,
    )


_NO_INVENTORY = Finding(
    cause=Cause.HOST_NOT_SEEN,
    message="This host's trtd has not taken an inventory yet.",
    remedy="Try again in a few seconds.",
)
