"""Stops all members of a deployment, in an order that leaves none of them a reason to launch."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from trtd._aio import Tasks, with_timeout
from trtd._causes import Cause
from trtd._core.view import View
from trtd._daemon import protocol, retrying
from trtd._daemon.shell import Shell
from trtd._findings import Finding, TrtdError
from trtd._host import listeners
from trtd._planning.planner import merge
from trtd._runtime import keeper_lease

_PEER_SECONDS = 3.0
_LOOK_INTERVAL = 0.25
_MARGIN = 30.0  # beyond the spec's timeouts, for the ranks to end
_FETCH_SECONDS = 2.0  # for the command to fetch the result
_REPLY_SECONDS = 0.2  # for the last answer to leave


class Stopper:
    """This member's part in a stop. The member that was asked tells the others, and leaves last."""

    def __init__(self, shell: Shell, tasks: Tasks, stop_own: Callable[[], None]) -> None:
        self._shell = shell
        self._tasks = tasks
        self._stop_own = stop_own
        self._is_asked = False
        self._running: asyncio.Task[None] | None = None
        self._has_told_all = False
        self._stopping: set[str] = set()
        self._also_asked: set[str] = set()  # hosts that wait for the others' end, like this one
        self._behind_firewall: set[str] = set()  # hosts whose health port refuses while they run
        self._failures: dict[str, Finding] = {}
        self._fetched = asyncio.Event()

    def stop_member(self) -> bool:
        """Stop this member, and return whether it waits for the others' end."""
        self._is_asked = True
        self._stop_own()
        return self._running is not None

    def start(self, asker: protocol.Asker | None) -> None:
        if self._running is None:
            self._stopping = set(self._shell.spec.hosts)
            self._running = self._tasks.start(self._run(asker))

    def progress(self) -> protocol.StopProgress:
        is_over = self._running is None or self._running.done()
        if self._running and is_over:
            self._fetched.set()
        return protocol.StopProgress(
            has_begun=self._running is not None,
            has_told_all=self._has_told_all,
            is_over=is_over,
            stopping=tuple(host for host in self._shell.spec.hosts if host in self._stopping),
            findings=merge({host: [each] for host, each in self._failures.items()}),
        )

    async def finish(self) -> None:
        """Wait until whoever asked has its answer. The daemon calls it when its ranks are gone."""
        if self._running:
            await asyncio.wait([self._running])
            with contextlib.suppress(asyncio.TimeoutError):
                await with_timeout(self._fetched.wait(), _FETCH_SECONDS)
        if self._is_asked:
            await asyncio.sleep(_REPLY_SECONDS)

    async def _run(self, asker: protocol.Asker | None) -> None:
        shell = self._shell
        for hosts in in_order(await shell.whole_status(_PEER_SECONDS), shell.spec.hosts):
            await asyncio.gather(*(self._tell(host, asker) for host in hosts))
        self._has_told_all = True
        await asyncio.gather(*map(self._await_end, tuple(self._stopping)))

    async def _tell(self, host: str, asker: protocol.Asker | None) -> None:
        if host == self._shell.host:
            self.stop_member()
            return
        try:
            if await self._has_no_member(host):
                self._stopping.remove(host)
                return
            if await listeners.all_refused(host, [self._shell.spec.ports.health]):
                self._behind_firewall.add(host)
            order = protocol.StopMember()
            answer = await retrying.ask(self._shell, host, order, _PEER_SECONDS, asker=asker)
            if protocol.body_of(answer, bool):
                self._also_asked.add(host)
        except OSError:
            if await self._has_no_member(host):
                self._stopping.remove(host)
            else:
                self._fail(
                    host, Cause.HOST_ABSENT, "This host does not answer, so it was not told."
                )
        except TrtdError as error:
            self._fail(host, error.findings[0].cause, f"This host has refused. {error}")

    async def _await_end(self, host: str) -> None:
        shell, timeouts = self._shell, self._shell.spec.timeouts
        deadline = shell.now() + timeouts.drain_delay + timeouts.stop + _MARGIN
        seen_at = shell.now()
        while not await self._has_ended(host):
            if host == shell.host or not await listeners.all_refused(host, [shell.spec.ports.mesh]):
                if (seen_at := shell.now()) >= deadline:
                    message = "This host was told, but has not ended."
                    self._fail(host, Cause.SHUTDOWN_TIMEOUT, message)
                    return
            elif shell.now() - seen_at >= keeper_lease.length(timeouts.host):
                break  # with no daemon for this long, the keeper has ended the ranks
            await asyncio.sleep(_LOOK_INTERVAL)
        self._stopping.remove(host)

    async def _has_ended(self, host: str) -> bool:
        """Whether that is certain. A closed mesh port may only mean that the daemon restarts."""
        if host == self._shell.host:
            return self._shell.outcome.done()
        if host in self._also_asked:  # its daemon waits for this one, so only its ranks can end
            with contextlib.suppress(OSError, TrtdError):
                answer = await self._shell.ask(host, protocol.HasRanks(), _PEER_SECONDS)
                return not protocol.body_of(answer, bool)
        return host not in self._behind_firewall and await self._has_no_member(host)

    async def _has_no_member(self, host: str) -> bool:
        """Whether not even a supervisor runs there, which has the health port between daemons."""
        ports = self._shell.spec.ports
        return await listeners.all_refused(host, [ports.mesh, ports.health])

    def _fail(self, host: str, cause: Cause, message: str) -> None:
        remedy = "If trtd still runs there, stop it on that host, as with `systemctl stop`."
        self._failures[host] = Finding(cause=cause, message=message, remedy=remedy)
        self._stopping.remove(host)


def in_order(view: View, hosts: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the hosts to stop first, and then the rest. Spares go first, or they would take over.

    Absent hosts are among the rest, so that the stop does not wait for them.
    """
    busy = {host for each in view.every_replica for host in each.hosts} | {view.coordinator}
    present = {each.host for each in view.members if each.answers}
    spares = present - busy
    return [host for host in hosts if host in spares], [h for h in hosts if h not in spares]
