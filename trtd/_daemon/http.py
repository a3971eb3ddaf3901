"""The health port's routes. The supervisor takes each request, and answers /ready itself.

It passes the others on to the daemon's loop, so a frozen daemon does not answer /live.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from trtd._aio import Tasks, in_thread, with_timeout
from trtd._core.member.state import Member
from trtd._core.view import View
from trtd._daemon.store import Warn
from trtd._daemon.supervisor import Supervisor, Verdicts
from trtd._host import ports
from trtd._spec.schema import MAX_SLOTS
from trtd._supervisor import health, protocol
from trtd._words import one_line

_RETRY_INTERVAL = 2.0
_DEADLINE = 10.0
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


def verdicts(view: View, member: Member) -> Verdicts:
    """Return what each path that asks about readiness is to answer: one for each slot."""
    views = {0: view} if view.wanted_replicas is None else {}
    for each in member.copies:
        if each.state.view:  # which only its head has
            views[each.copy.slot] = each.state.view
    found = {f"/ready/{slot}": _verdict(views.get(slot), member.host) for slot in range(MAX_SLOTS)}
    return {"/ready": found["/ready/0"], **found}


def _verdict(view: View | None, host: str) -> tuple[bool, str]:
    if view is None:
        return False, "not ready: no replica has its head in this slot"
    if view.state == "serving" and view.head == host:
        return True, "ready"
    why = f"the head is {view.head}" if view.state == "serving" else view.state
    return False, f"not ready: {one_line(why)}"


class HealthServer:
    """The daemon's part of the HTTP server that load balancers and Prometheus ask."""

    def __init__(
        self,
        supervisor: Supervisor,
        tasks: Tasks,
        metrics: Callable[[], bytes],
        targets: Callable[[], bytes],
    ) -> None:
        self._supervisor, self._tasks = supervisor, tasks
        self._metrics, self._targets = metrics, targets

    async def serve(self, address: str, port: int, warn: Warn) -> None:
        """Give the supervisor the port. A taken one is only a warning: the model still serves."""
        while self._supervisor.held(protocol.HEALTH) is None:
            try:
                with await _listener(address, port) as listener:
                    self._supervisor.hold(protocol.HEALTH, listener.fileno())
            except OSError as error:
                obstacle = await ports.why_not(address, port, "trtd's /ready", error.errno or 0)
                warn("health", obstacle.as_warning())
                await asyncio.sleep(_RETRY_INTERVAL)
        warn("health", None)

    def answer(self, line: str, connection: socket.socket) -> None:
        self._tasks.start(self._answer(line, connection))

    async def _answer(self, line: str, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
            connection.setblocking(False)
            sending = asyncio.get_running_loop().sock_sendall(connection, self._response(line))
            await with_timeout(sending, _DEADLINE)

    def _response(self, line: str) -> bytes:
        method, path = health.parse(line)
        if path == "/live":
            return health.response(method, "200 OK", b"live\n")
        if path == "/metrics":
            return health.response(method, "200 OK", self._metrics(), _PROMETHEUS)
        if path == "/targets":
            return health.response(method, "200 OK", self._targets(), "application/json")
        routes = b"There are /live, /ready, /metrics and /targets.\n"
        return health.response(method, "404 Not Found", routes)


async def _listener(address: str, port: int) -> socket.socket:
    found = await in_thread(lambda: socket.getaddrinfo(address, port, family=socket.AF_INET))
    return socket.create_server((str(found[0][4][0]), port))
