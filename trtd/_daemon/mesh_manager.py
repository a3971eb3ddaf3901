"""A member's mesh. A reload may change its key, and opens or closes it as the hosts change."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from trtd._aio import Tasks
from trtd._core import events
from trtd._core.messages import Message
from trtd._findings import Finding
from trtd._mesh.keys import ClusterKey
from trtd._mesh.transport import Mesh
from trtd._spec.addresses import own_address
from trtd._spec.schema import Spec


class MeshManager:
    """Holds the mesh under the key in use, and replaces it when that changes."""

    def __init__(self, host: str, tasks: Tasks, emit: Callable[[events.Event], None]) -> None:
        self.answer: Callable[[bytes], Awaitable[bytes]] | None = None  # other members' questions
        self.key: ClusterKey | None = None
        self._host = host
        self._tasks = tasks
        self._emit = emit
        self._mesh: Mesh | None = None
        self._dialled: dict[str, tuple[str, ...]] = {}  # by copy, and "" for the member itself
        self._channels: dict[str, Callable[[events.Event], None]] = {}  # likewise
        self._changing = asyncio.Lock()

    async def use(self, spec: Spec, key: ClusterKey | None) -> None:
        async with self._changing:
            if key == self.key:
                return
            await self.close()
            self.key = key
            if key:
                address, port = own_address(spec, self._host), spec.ports.mesh
                self._mesh = Mesh(key, address, port, tasks=self._tasks, emit=self._deliver)
                self._dial_all()

    async def listen(self) -> tuple[Finding, ...]:
        """Start listening, or return why that fails. It is safe to repeat."""
        obstacle = await self._mesh.listen(self.answer) if self._mesh else None
        return (obstacle,) if obstacle else ()

    def dial(self, hosts: tuple[str, ...], copy: str = "") -> None:
        self._dialled[copy] = hosts
        self._dial_all()

    def open_channel(self, copy: str, emit: Callable[[events.Event], None]) -> "MeshManager":
        """Return the mesh as a copy's shell uses it. Its messages share the member's links."""
        self._channels[copy] = emit
        return _Channel(self, copy, self._host, self._tasks, emit)

    def close_channel(self, copy: str) -> None:
        del self._channels[copy]
        self._dialled.pop(copy, None)
        self._dial_all()

    def send(self, host: str, message: Message) -> None:
        if self._mesh:
            self._mesh.send(host, message)

    async def ask(self, host: str, question: bytes, key: ClusterKey | None = None) -> bytes:
        """Return a member's answer. It waits until it is cancelled, or raises OSError."""
        if self._mesh is None:
            raise OSError
        return await self._mesh.ask(host, question, key)

    async def close(self) -> None:
        mesh, self._mesh = self._mesh, None
        if mesh:
            await mesh.close()

    def _dial_all(self) -> None:
        if self._mesh:
            self._mesh.dial(host for hosts in self._dialled.values() for host in hosts)

    def _deliver(self, event: events.Event) -> None:
        """Give a message to the shell that it is for, and news of a link to all that use it."""
        if isinstance(event, events.LinkChanged):
            copies = [copy for copy, hosts in self._dialled.items() if event.host in hosts]
        else:
            copies = [event.message.copy if isinstance(event, events.Received) else ""]
        for copy in copies:
            if emit := self._channels.get(copy) if copy else self._emit:
                emit(event)


class _Channel(MeshManager):
    """One copy's share of the member's mesh."""

    def __init__(
        self,
        of_member: MeshManager,
        copy: str,
        host: str,
        tasks: Tasks,
        emit: Callable[[events.Event], None],
    ) -> None:
        super().__init__(host, tasks, emit)
        self._of_member = of_member
        self._copy = copy

    async def listen(self) -> tuple[Finding, ...]:
        return await self._of_member.listen()

    def dial(self, hosts: tuple[str, ...], copy: str = "") -> None:
        self._of_member.dial(hosts, copy or self._copy)

    def send(self, host: str, message: Message) -> None:
        self._of_member.send(host, msgspec.structs.replace(message, copy=self._copy))
