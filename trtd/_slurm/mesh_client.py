"""Asks a job's members from outside the job, over the mesh and with the job's key."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import zmq.asyncio

from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._daemon.client import ControlClient
from trtd._findings import Finding, TrtdError
from trtd._mesh import keys, transport

T = TypeVar("T")
_STATUS_SECONDS = 2.0
_OTHER_SECONDS = 6.0
_HEAD_START = 0.2  # seconds by which the likeliest head is asked before the others
_AT_ONCE = 16  # any member that follows a head names it


@dataclass(frozen=True)
class MeshClient(ControlClient):
    """A control client that goes over the mesh. Its `path` is the job's record."""

    key: keys.ClusterKey
    port: int
    hosts: tuple[str, ...]  # the likeliest head first

    def status(self) -> protocol.Status:
        with _context() as context:
            return asyncio.run(self._best_status(context))

    def ask(self, request: protocol.Request, answer: type[T], host: str | None = None) -> T:
        host = host or self.status().host or self.hosts[0]
        with _context() as context:
            return asyncio.run(self._ask_member(context, host, request, answer, _OTHER_SECONDS))

    async def _best_status(self, context: zmq.asyncio.Context) -> protocol.Status:
        """Return the first status from a member that has a head or a leader, or else any."""

        async def ask(host: str) -> protocol.Status:
            await asyncio.sleep(0 if host == self.hosts[0] else _HEAD_START)
            request = protocol.GetStatus()
            return await self._ask_member(context, host, request, protocol.Status, _STATUS_SECONDS)

        best, refusals = None, []
        for answer in asyncio.as_completed(list(map(ask, self.hosts[:_AT_ONCE]))):
            try:
                best = await answer
            except TrtdError as error:
                refusals.append(error)
            if best and best.coordinator and not best.is_outline:
                break
        if best is None:
            raise refusals[0]
        return best

    async def _ask_member(
        self,
        context: zmq.asyncio.Context,
        host: str,
        request: protocol.Request,
        answer: type[T],
        seconds: float,
    ) -> T:
        question = protocol.question(request, host=host, deployment=self.path.stem, trusted=True)
        try:
            asking = transport.ask_member(context, self.key, host, self.port, question)
            data = await asyncio.wait_for(asking, seconds)
        except (OSError, asyncio.TimeoutError) as error:
            raise TrtdError(
                Finding(
                    cause=Cause.HOST_ABSENT,
                    where=host,
                    message=f"This node's trtd does not answer on port {self.port}.",
                    remedy="If the node is up, let this machine reach that port, or run this on "
                    "one of the job's nodes, with `srun --jobid=ID --overlap --nodes=1`.",
                )
            ) from error
        return protocol.body_of(data, answer)


@contextlib.contextmanager
def _context() -> Iterator[zmq.asyncio.Context]:
    context = zmq.asyncio.Context()
    try:
        yield context
    finally:
        context.destroy(linger=0)
