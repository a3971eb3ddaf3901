"""Asks a deployment's members from any machine that has its key, over the mesh."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import zmq.asyncio

from trtd._aio import with_timeout
from trtd._causes import Cause
from trtd._daemon import askers, protocol
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._findings import Finding, TrtdError
from trtd._host import listeners
from trtd._mesh import keys, transport
from trtd._spec import job
from trtd._spec.hostlist import fold

T = TypeVar("T")
_STATUS_SECONDS = 2.0  # for one member
_SEARCH_SECONDS = 5.0  # for all
_OTHER_SECONDS = 9.0  # enough for a daemon that restarts
_HEAD_START = 0.2  # seconds by which the likeliest head is asked before the others
_AT_ONCE = 32


@dataclass(frozen=True)
class MeshClient(ControlClient):
    """A control client that goes over the mesh. Its `path` is the spec, or a job's record."""

    key: keys.ClusterKey
    port: int
    hosts: tuple[str, ...]  # the likeliest head first
    health_port: int | None = None  # with it, a host on which no member runs is known at once

    def status(self) -> protocol.Status:
        """Return a member's status. NoDaemonError means that every host refuses connections."""
        with _context() as context:
            return self._as_seen_here(asyncio.run(self._best_status(context)))

    def await_daemon(self) -> protocol.Status:
        with contextlib.suppress(TrtdError):  # all daemons may be restarting
            return self.status()
        return self.status()

    def ask(self, request: protocol.Request, answer: type[T], host: str | None = None) -> T:
        host = host or self.await_daemon().host or self.hosts[0]
        with _context() as context:
            return asyncio.run(self._ask_member(context, host, request, answer, _OTHER_SECONDS))

    def _as_seen_here(self, status: protocol.Status) -> protocol.Status:
        """Return the status with this machine's spec, by which a command can connect again."""
        return msgspec.structs.replace(status, spec=str(self.path), is_remote=True)

    async def _best_status(self, context: zmq.asyncio.Context) -> protocol.Status:
        """Return the first status from a member that has a head or a leader, or else any."""
        turns = asyncio.Semaphore(_AT_ONCE)
        others_may_start = asyncio.Event()

        async def ask(host: str) -> protocol.Status:
            if host != self.hosts[0]:
                await others_may_start.wait()
            try:
                async with turns:
                    return await self._status_of(context, host)
            finally:
                asyncio.get_running_loop().call_later(0.01, others_may_start.set)

        asyncio.get_running_loop().call_later(_HEAD_START, others_may_start.set)
        best, without_member, refusals = None, 0, []
        for answer in asyncio.as_completed(list(map(ask, self.hosts)), timeout=_SEARCH_SECONDS):
            try:
                best = await answer
            except NoDaemonError:
                without_member += 1
            except TrtdError as error:
                refusals.append(error)
            except asyncio.TimeoutError:
                break
            if best and best.coordinator and not best.is_outline:
                break
        if best:
            return best
        if without_member == len(self.hosts):
            raise NoDaemonError(self._silence(fold(self.hosts), refuses=True))
        raise refusals[0] if refusals else TrtdError(self._silence(fold(self.hosts)))

    async def _status_of(self, context: zmq.asyncio.Context, host: str) -> protocol.Status:
        # The supervisor keeps the health port open while its daemon restarts.
        if self.health_port and await listeners.all_refused(host, (self.port, self.health_port)):
            raise NoDaemonError(self._silence(host, refuses=True))
        request = protocol.GetStatus()
        return await self._ask_member(context, host, request, protocol.Status, _STATUS_SECONDS)

    async def _ask_member(
        self,
        context: zmq.asyncio.Context,
        host: str,
        request: protocol.Request,
        answer: type[T],
        seconds: float,
    ) -> T:
        question = protocol.question(
            request, host=host, deployment=self.path.stem, trusted=True, asker=askers.own(request)
        )
        try:
            asking = transport.ask_through_restarts(context, self.key, host, self.port, question)
            data = await with_timeout(asking, seconds)
        except (OSError, asyncio.TimeoutError) as error:
            raise TrtdError(self._silence(host)) from error
        return protocol.body_of(data, answer)

    def _silence(self, where: str, *, refuses: bool = False) -> Finding:
        message = f"No trtd answers on port {self.port} there."
        remedy = (
            "See that trtd runs there, that this machine can reach that port, and that it has the "
            "same key as the members."
        )
        if refuses:
            message = f"Nothing listens on the ports {self.port} and {self.health_port} there."
        if job.is_record(self.path):
            remedy = (
                "If the node is up, let this machine reach that port, or run this on one of the "
                "job's nodes, with `srun --jobid=ID --overlap --nodes=1`."
            )
        return Finding(cause=Cause.HOST_ABSENT, where=where, message=message, remedy=remedy)


@contextlib.contextmanager
def _context() -> Iterator[zmq.asyncio.Context]:
    context = zmq.asyncio.Context()
    try:
        yield context
    finally:
        context.destroy(linger=0)
