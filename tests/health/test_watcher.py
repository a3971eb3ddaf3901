"""When the watcher begins to probe. Plain listening sockets stand in for Triton's ports."""

import asyncio
import contextlib
import socket
from dataclasses import replace

from tests import repositories
from tests.host.support import TIMEOUT, in_loop, until
from tests.planning.support import spec
from trtd._aio import with_timeout
from trtd._servers.triton.health import watcher
from trtd._servers.triton.repository.model import read_model
from trtd._spec.schema import Ports

HOST = "127.0.0.2"


@in_loop
async def test_the_first_token_waits_for_the_http_port_which_triton_opens_later(
    tmp_path, monkeypatch
):
    class AnsweringProber:
        async def ask(self, probe):
            pass

        async def close(self):
            pass

    tried, connect = [], asyncio.open_connection
    monkeypatch.setattr(watcher, "prober_class", lambda: lambda *_: AnsweringProber())
    monkeypatch.setattr(asyncio, "open_connection", lambda *to: tried.append(to[1]) or connect(*to))
    model = read_model(repositories.engine_repository(tmp_path, tp=1), tmp_path)
    with contextlib.ExitStack() as stack:
        sockets = {
            name: stack.enter_context(socket.socket()) for name in ("http", "grpc", "metrics")
        }
        for each in sockets.values():
            each.bind((HOST, 0))
        ports = replace(Ports.from_base(), **{n: s.getsockname()[1] for n, s in sockets.items()})
        sockets["grpc"].listen()
        signs = watcher.TritonWatcher(spec([HOST], ports=ports), HOST, HOST, model).watch()
        first = asyncio.ensure_future(anext(signs))

        await until(lambda: first.done() or tried.count(ports.http) > 1)
        assert not first.done()

        sockets["http"].listen()
        assert await with_timeout(first, TIMEOUT) is None
        await signs.aclose()
