"""Finds a deployment by its spec and its key, where no daemon of this machine can be asked."""

import asyncio
import contextlib
import os
from pathlib import Path

from trtd._causes import Cause
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._daemon.mesh_client import MeshClient
from trtd._daemon.protocol import Status
from trtd._findings import Finding, TrtdError, refusal
from trtd._host import folders, listeners, locks, network
from trtd._mesh import keys
from trtd._planning.names import member_prefix
from trtd._spec.hostlist import fold
from trtd._spec.reader import read_spec
from trtd._spec.schema import Spec


class CannotKnowError(TrtdError):
    """No member has answered, and nothing shows that none runs."""


def find(path: Path, *, unless_member: bool = False) -> tuple[ControlClient, Status] | None:
    """Return a client and its status, or None if no member runs. Raises CannotKnowError.

    With `unless_member`, a machine that is one of the spec's hosts asks no other.
    """
    try:
        spec = read_spec(path, may_await_job=True) if os.path.lexists(path) else None
        if spec is None or spec.awaits_job or (unless_member and network.own_hosts(spec)):
            return None
        if not spec.has_mesh:
            _require_refusal(spec)
        else:
            with contextlib.suppress(NoDaemonError):
                found = client(spec)
                status = found.status()
                with contextlib.suppress(OSError):
                    folders.stop_marker(path).unlink()
                return found, status
        _require_stopped(spec)
    except TrtdError as error:
        raise CannotKnowError(*error.findings) from error
    return None


def client(spec: Spec) -> MeshClient:
    """Return a client for the members, without asking any. Raises TrtdError without the key."""
    try:
        key = keys.read(spec.key_file)
    except TrtdError as error:
        remedy = "Run this on a host whose daemon runs, or as a user who can read the members' key."
        (found,) = error.findings
        raise refusal(found.cause, found.message, remedy, found.where) from error
    hosts = tuple(sorted(spec.hosts, key=lambda host: host != spec.head))
    return MeshClient(spec.path, key, spec.ports.mesh, hosts, spec.ports.health)


def has_no_member(spec: Spec, host: str) -> bool:
    return asyncio.run(listeners.all_refused(host, [spec.ports.mesh, spec.ports.health]))


def is_a_host(spec: Spec) -> bool:
    """Whether this machine is in the host list, or has run a member under another name."""
    return bool(network.own_hosts(spec) or folders.deployment_states(spec.path))


def runs_here(spec: Spec) -> bool:
    return any(locks.is_held(member_prefix(spec.path, host)) for host in spec.hosts)


def is_in_use_here(path: Path) -> bool:
    with contextlib.suppress(TrtdError):
        return runs_here(read_spec(path))
    return False


def _require_refusal(spec: Spec) -> None:
    """Raise unless the only host of a deployment refuses connections at its health port."""
    (host,) = spec.hosts
    if not (runs_here(spec) or asyncio.run(listeners.all_refused(host, [spec.ports.health]))):
        message = "A deployment of one host has no mesh, so only its own daemon can be asked."
        remedy = "Run this on that host, with the spec that trtd runs."
        raise refusal(Cause.HOST_ABSENT, message, remedy, host)


def _require_stopped(spec: Spec) -> None:
    """Raise unless the deployment must be stopped, given that all hosts refuse connections.

    A firewall that rejects this machine looks the same. So the refusals count only on one of the
    hosts, which must let one another through, and after a stop from this machine.
    """
    if runs_here(spec):  # it is starting, or the spec now names other ports
        raise TrtdError(_NO_SOCKET)
    if not (is_a_host(spec) or os.path.exists(folders.stop_marker(spec.path))):
        raise refusal(
            Cause.NO_DAEMON,
            "Every host refuses connections at trtd's ports. So the deployment is stopped, unless "
            "a firewall rejects this machine.",
            "To be sure, run `trtctl status` on one of the hosts.",
            fold(spec.hosts),
        )


_NO_SOCKET = Finding(
    cause=Cause.DAEMON_SILENT,
    message="A daemon of this deployment runs here, but this user finds no control socket of it.",
    remedy="Try again in a few seconds: it makes its socket anew. If it was run by hand, ask as "
    "the same user.",
)
