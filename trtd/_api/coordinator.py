"""Asks the member that takes an operator's orders: the head or, with replicas, the leader."""

import concurrent.futures
from functools import partial
from typing import TypeVar

from trtd._api import threads
from trtd._api.polling import POLL_SECONDS, Deadline, pause
from trtd._causes import Cause
from trtd._daemon import protocol
from trtd._daemon.client import ControlClient
from trtd._daemon.protocol import Status
from trtd._findings import TrtdError, refusal

T = TypeVar("T")
_ELECTION_SECONDS = 10.0  # in which a leader's death is noticed, and the next one has taken over


class Coordinator:
    """The head or the leader, as one command follows it.

    Replicas serve on when their leader dies, so a request that it leaves unanswered goes to the
    next leader. Without replicas there is no such second try.
    """

    def __init__(self, client: ControlClient, status: Status) -> None:
        self._client = client
        self._status = status  # the newest that was seen
        self._work: protocol.Request | None = None  # of the last `start`
        self._answered: str | None = None  # the leader that has answered last

    def ask(self, request: protocol.Request, answer: type[T]) -> T:
        """Return its answer to a request that depends on no earlier one."""
        self._work = None
        return self.poll(request, answer)

    def start(self, work: protocol.Request) -> None:
        """Have it begin work whose result `poll` asks for."""
        self.ask(work, type(None))
        self._work = work

    def poll(self, request: protocol.Request, answer: type[T]) -> T:
        """Ask about the work of the last `start`. A new leader is first told to begin it anew."""
        if not self._status.wanted_replicas:
            return self._client.ask(request, answer, self._status.head)
        deadline = Deadline(_ELECTION_SECONDS)
        while True:
            leader = self._await_leader(deadline)
            work = self._work if leader != self._answered else None
            asking = threads.start(partial(self._ask_leader, leader, work, request, answer))
            if self._is_replaced(leader, asking):
                continue
            if not _is_absence(asking.exception()) or deadline.has_passed:
                result, self._answered = asking.result(), leader
                return result
            pause()
            self._look()

    def current_status(self) -> Status:
        """Return a status whose leader answers. A member shows a dead leader for a moment."""
        if self._status.wanted_replicas and self._status.state != "stopping":
            self.ask(protocol.HasRanks(), bool)
        return self._status

    def _ask_leader(
        self, leader: str, work: protocol.Request | None, request: protocol.Request, answer: type[T]
    ) -> T:
        if work:
            self._client.ask(work, type(None), leader)
        return self._client.ask(request, answer, leader)

    def _is_replaced(self, leader: str, asking: "concurrent.futures.Future[T]") -> bool:
        """Wait until the question has ended, or return True as soon as another member leads."""
        while not concurrent.futures.wait([asking], POLL_SECONDS).done:
            if self._look().leader not in (leader, None):
                return True
        return False

    def _await_leader(self, deadline: Deadline) -> str:
        while (leader := self._status.leader) is None:
            if deadline.has_passed:
                message = f"No leader answers. {self._status.summary}"
                remedy = "Try again once `trtctl status` shows a leader."
                raise refusal(Cause.HOST_ABSENT, message, remedy)
            pause()
            self._look()
        return leader

    def _look(self) -> Status:
        self._status = self._client.await_daemon()
        return self._status


def _is_absence(error: BaseException | None) -> bool:
    return isinstance(error, TrtdError) and error.findings[0].cause == Cause.HOST_ABSENT
