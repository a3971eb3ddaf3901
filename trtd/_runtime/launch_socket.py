"""The keeper's socket for the launcher and the ranks' wrappers."""

import socket
from collections.abc import Sequence

from trtd._runtime.keeper_channel import Channel, Message
from trtd._runtime.keeper_journal import Journal
from trtd._runtime.keeper_loop import Loop, peer_of


class LaunchSocket:
    """Gives each wrapper its rank's command, and passes the launcher's remote commands on.

    A wrapper ends its server when its connection closes, so no daemon may hold that.
    """

    def __init__(self, loop: Loop, journal: Journal) -> None:
        self._loop = loop
        self._journal = journal
        self._orders: dict[int, Message] = {}  # of the ranks that have yet to connect
        self._wrappers: dict[Channel, int] = {}  # with their ranks
        self._started: dict[int, Channel] = {}  # the wrappers that run a server, by rank
        self._dismissed: set[int] = set()
        self._agents: list[Channel] = []  # in the order of their requests

    def open(self, listener: socket.socket, orders: Sequence[Message]) -> None:
        self._orders = {order["rank"]: order for order in orders}
        self._loop.listen(listener, self._on_message, self._on_end)

    def flush(self, rank: int) -> None:
        """Have the rank's wrapper copy all its output so far to the log, and report that."""
        if wrapper := self._started.get(rank):
            wrapper.send({"type": "flush"})
        else:
            self._journal.tell({"type": "flushed", "rank": rank})

    def answer(self, number: int, *, is_accepted: bool) -> None:
        """Let an agent end, whose remote command a daemon has passed on or refused."""
        if is_accepted:
            self._agents[number].send({"type": "accepted"})
        self._loop.close(self._agents[number])

    def _on_message(self, channel: Channel, message: Message) -> None:
        match message["type"]:
            case "agent":
                request = {key: message[key] for key in ("type", "host", "command")}
                self._journal.add({**request, "number": len(self._agents)})
                self._agents.append(channel)
            case "rank":
                channel.send(self._orders.pop(rank := message["rank"]))
                self._wrappers[channel] = rank
                self._journal.add({"type": "asked", "rank": rank})
            case "started":
                self._started[rank := self._wrappers[channel]] = channel
                report = {"type": "started", "rank": rank}
                self._journal.watch(report, peer_of(channel)[0], *dict.fromkeys(message["pids"]))
            case "flushed":
                self._journal.tell({"type": "flushed", "rank": self._wrappers[channel]})
            case "dismissed":
                self._dismissed.add(self._wrappers[channel])

    def _on_end(self, channel: Channel) -> None:
        if (rank := self._wrappers.pop(channel, None)) is not None:
            dismissed = self._started.pop(rank, None) is None or rank in self._dismissed
            self._journal.add({"type": "wrapper_ended", "rank": rank, "dismissed": dismissed})
            self.flush(rank)
