"""The watcher against a lone stand-in process: each kind of evidence, and each kind of trouble."""

import asyncio
import json
import socket
import struct
import subprocess
import sys

import pytest

from tests.host.support import until
from tests.openai_servers.conftest import HOST, KEY_VARIABLE
from trtd._core.config import endpoints_of
from trtd._host import connections
from trtd._host.connections import to_port
from trtd._servers import probe_rules
from trtd._servers.interface import ProbeError
from trtd._servers.openai import progress
from trtd._servers.openai.traffic import waiting_requests

ENDLESS = 10**9
BACKLOG_PACE = 0.2  # seconds for an answer, so that a backlog outlasts a pause of the watcher


@pytest.fixture
def patient(monkeypatch):
    """No probe is taken for lost, however slow this machine is."""
    monkeypatch.setattr(probe_rules, "OVERDUE", 1000)


def test_an_idle_model_is_probed_with_new_prompts_and_the_key_and_through_no_proxy(
    scene, monkeypatch
):
    it = scene("tokens", key="open sesame")

    async def test():
        it.watch()
        assert await it.more_signs(3) == [None] * 3
        await until(lambda: it.watcher.counts_iterations, "the counter to be seen moving")

    with socket.socket() as proxy:  # which does not listen
        proxy.bind((HOST, 0))
        monkeypatch.setenv("http_proxy", f"http://{HOST}:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        it.run(test, env={KEY_VARIABLE: "open sesame"})
    assert len({each["body"]["prompt"] for each in it.probes()}) > 1
    assert {each["body"]["max_tokens"] for each in it.probes()} == {1}
    assert it.watcher.latency is not None


@pytest.mark.parametrize(
    ("key", "error"),
    [
        ("hush", "HTTP 401: Unauthorized"),
        ("hush\r", "The API key cannot be sent in an HTTP header."),
    ],
)
def test_a_wrong_key_is_an_error_that_does_not_quote_it(scene, key, error):
    it = scene(key="open sesame")

    async def test():
        it.watch()
        assert await it.more_signs(1) == [error]

    it.run(test, env={KEY_VARIABLE: key})


@pytest.mark.parametrize("habits", [("tokens", "answers"), ()], ids=["counters", "traffic"])
def test_a_hang_shows_no_progress_while_clients_and_health_checks_keep_coming(scene, habits):
    it = scene(*habits)

    async def keep_asking():
        while True:
            it.start(it.complete(5))
            it.start(it.complete(5, stream=True))
            assert await it.get("/health") == 200
            await asyncio.sleep(0.05)

    async def test():
        it.watch()
        await it.more_signs(2)
        it.switches.hang()
        await it.more_probes(2)
        it.signs.clear()
        it.start(keep_asking())
        await it.more_probes(2)
        assert it.signs == []
        it.switches.resume()
        assert await it.more_signs(1) == [None]

    it.run(test)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("habits", [("tokens",), ("tokens", "frozen"), ()], ids=str)
def test_a_stream_that_fills_the_batch_is_progress(scene, habits):
    it = scene(*habits)
    it.switches.limit(1)

    async def test():
        it.watch()
        await it.more_signs(1)
        it.switches.slow(0.005)
        it.start(it.complete(ENDLESS, stream=True))
        await it.with_requests(1)
        assert await it.more_signs(8) == [None] * 8  # though no probe can be answered
        assert it.watcher.counts_iterations == (habits == ("tokens",))

    it.run(test)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("habits", [("answers",), ()], ids=["answers", "traffic"])
def test_a_backlog_of_whole_answers_is_progress_while_the_probe_waits_behind_it(scene, habits):
    it = scene(*habits)
    it.switches.limit(1)

    async def test():
        watching = it.watch()
        await it.more_signs(1)
        watching.cancel()
        it.switches.hang()
        backlog = [it.start(it.complete(1)) for _ in range(40)]
        await it.with_requests(40)
        it.start(it.complete(ENDLESS))  # so that no probe is ever answered
        await it.with_requests(41)
        it.watch()
        await it.more_probes(1)
        it.switches.slow(BACKLOG_PACE)
        it.switches.resume()
        assert await it.more_signs(3) == [None] * 3
        assert any(each.done() for each in backlog)

    it.run(test)


async def complete_as_haproxy_does(it):
    """The request has a connection of its own, which is reset at the answer or on giving up."""
    body = json.dumps({"model": "chat", "prompt": "Count", "max_tokens": 1})
    reader, writer = await asyncio.open_connection(HOST, it.spec.ports.http)
    linger = struct.pack("ii", 1, 0)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    try:
        head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        await reader.readuntil(b"}}")
    finally:
        writer.transport.abort()


@pytest.mark.usefixtures("patient")
def test_a_backlog_behind_a_load_balancer_is_progress_and_clients_that_give_up_are_not(
    scene, monkeypatch
):
    it, closed, after_sample = scene(), {}, progress.after_sample
    it.switches.limit(1)

    def noting(tracker, sample, *others, **keys):
        closed.update(sample.closed)
        return after_sample(tracker, sample, *others, **keys)

    monkeypatch.setattr(progress, "after_sample", noting)
    # An answer that is seen on an open connection would prove nothing here.
    monkeypatch.setattr(
        connections,
        "to_port",
        lambda *place: {key: each for key, each in to_port(*place).items() if not each.written},
    )

    async def test():
        watching = it.watch()
        await it.more_signs(1)
        watching.cancel()
        it.switches.hang()
        backlog = [it.start(complete_as_haproxy_does(it)) for _ in range(40)]
        await it.with_requests(40)
        it.start(it.complete(ENDLESS))  # so that no probe is ever answered
        await it.with_requests(41)
        it.signs.clear()
        it.watch()
        await until(lambda: it.watcher._closed, "the watcher to listen")
        for each in backlog[:5]:
            each.cancel()
        await until(lambda: len(closed) >= 5, "the watcher to hear of them")
        assert it.signs == []
        it.switches.slow(BACKLOG_PACE)
        it.switches.resume()
        assert await it.more_signs(3) == [None] * 3

    it.run(test)
    assert it.watcher._closed is None


def test_errors_count_when_the_engine_works_for_clients_and_every_answer_fails(scene, monkeypatch):
    it = scene("tokens", "answers")
    monkeypatch.setattr(progress, "_LONGEST_WITHOUT_PROBE", 0.2)
    monkeypatch.setattr(probe_rules, "SHEDDING_GRACE", 0.1)

    async def keep_asking():
        while True:
            await it.complete(5)

    async def test():
        it.watch()
        it.start(keep_asking())
        await until(lambda: it.watcher.counts_iterations, "the counter to be seen moving")
        it.switches.fail_answers()
        errors = ["HTTP 500: The answer cannot be serialised."] * 5
        await until(lambda: it.signs[-5:] == errors, "five errors with no progress between them")

    it.run(test)


@pytest.mark.parametrize("habits", [("tokens",), ()], ids=["tokens", "traffic"])
def test_shedding_is_no_fault_while_another_request_runs(scene, habits):
    it = scene(*habits)
    it.switches.limit(1)
    it.switches.shed(500, "Any words at all.")
    it.switches.hang()  # as in a long prefill

    async def test():
        it.start(it.complete(1))
        await it.with_requests(1)
        await until(lambda: waiting_requests(to_port(HOST, it.spec.ports.http)), "it to wait")
        it.watch()
        await it.more_probes(6)
        assert it.signs == []
        it.switches.resume()
        await until(lambda: None in it.signs, "progress")

    it.run(test)


def test_errors_count_when_nobody_gets_an_answer(scene):
    it = scene("tokens", "answers")
    it.switches.fail(400, "The executor has gone.")

    async def test():
        it.watch()
        assert await it.more_signs(5) == ["HTTP 400: The executor has gone."] * 5

    it.run(test)


def test_a_lost_probe_is_asked_again_on_another_connection(scene):
    it = scene()
    it.switches.lose_next()

    async def test():
        it.watch()
        assert await it.more_signs(1) == [None]

    it.run(test)
    lost, again, *_ = it.probes()
    assert lost["port"] != again["port"]


def test_a_worker_sees_progress_by_the_counters(scene):
    it = scene("tokens")
    it.switches.limit(1)
    it.switches.slow(0.005)

    async def test():
        it.start(it.complete(ENDLESS))
        await it.with_requests(1)
        it.watch()
        assert await it.more_signs(2) == [None] * 2
        assert await it.watcher.connections() is None

    it.run(test, host="127.0.0.3")


def test_a_client_gets_a_token_at_the_endpoint_of_the_status_and_an_error_once_it_is_gone(scene):
    it = scene(key="open sesame")

    async def test():
        prober = it.server.prober(endpoints_of(it.spec, HOST), {KEY_VARIABLE: "open sesame"})
        await prober.ask(it.probe)
        it.process.kill()
        it.process.wait()
        with pytest.raises(ProbeError):
            await prober.ask(it.probe)
        await prober.close()

    it.run(test)
    assert len(it.probes()) == 1


def test_no_http_client_is_loaded_before_a_probe():
    code = "import sys, trtd._servers.openai.server; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
