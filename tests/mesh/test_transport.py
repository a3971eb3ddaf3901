import asyncio
import os
import socket

import msgspec
import pytest
import zmq
import zmq.asyncio

from tests.host.support import TIMEOUT, in_loop, until
from tests.mesh.support import (
    HEAD,
    OTHER,
    WORKER,
    bare_client,
    cluster,
    message,
    monitor_event,
    new_key,
)
from trtd._aio import with_timeout
from trtd._mesh import link, sockets, transport, wire

HANDSHAKE_OVER = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED


@pytest.fixture
def quick_renewal(monkeypatch):
    monkeypatch.setattr(link, "_RENEW_AFTER", 0.5)


@in_loop
async def test_a_head_talks_with_hosts_that_started_before_it_and_after_it():
    async with cluster() as hosts:
        early = await hosts.listening(WORKER)
        head = await hosts.dialling(WORKER, OTHER)
        await head.talk_with(early)
        head.mesh.send(OTHER, message(HEAD, "call", text="stale"))
        late = await hosts.listening(OTHER)
        await head.talk_with(late)
        assert set(late.received) == {message(HEAD, "call")}
        assert {each.sender for each in head.received} == {WORKER, OTHER}
        assert not any(head.link_states(WORKER) + head.link_states(OTHER))


@in_loop
async def test_the_first_of_many_links_gets_on_before_the_last_is_opened(monkeypatch):
    steps = []

    async def run(self):
        steps.append(("opened", self._host))
        await asyncio.sleep(0)
        steps.append(("went on", self._host))

    monkeypatch.setattr(link.Link, "run", run)
    names = [f"host{number}" for number in range(8)]
    async with cluster() as hosts:
        await hosts.dialling(*names)
        await until(lambda: len(steps) == 2 * len(names))
    assert [host for step, host in steps if step == "opened"] == names
    assert steps.index(("went on", names[0])) < steps.index(("opened", names[-1]))


@in_loop
async def test_two_heads_can_call_each_other():
    async with cluster() as hosts:
        rival, head = await hosts.listening(WORKER), await hosts.dialling(WORKER)
        rival.mesh.dial([HEAD])
        await head.talk_with(rival, 1)
        await rival.talk_with(head, 2)


@in_loop
async def test_a_link_comes_back_after_either_end_restarts():
    async with cluster() as hosts:
        worker, head = await hosts.listening(WORKER), await hosts.dialling(WORKER)
        await head.talk_with(worker, 1)
        await hosts.stop(worker)
        worker = await hosts.listening(WORKER)
        await head.talk_with(worker, 2)
        await hosts.stop(head)
        await (await hosts.dialling(WORKER)).talk_with(worker, 3)


@in_loop
async def test_a_last_message_before_closing_arrives():
    async with cluster() as hosts:
        worker, head = await hosts.listening(WORKER), await hosts.dialling(WORKER)
        await head.talk_with(worker)
        farewell = message(WORKER, "report", text="leaving")
        worker.mesh.send(HEAD, farewell)
        await hosts.stop(worker)
        await until(lambda: farewell in head.received)


@in_loop
async def test_a_host_that_is_no_longer_dialled_gets_nothing():
    async with cluster() as hosts:
        worker, head = await hosts.listening(WORKER), await hosts.dialling(WORKER)
        await head.talk_with(worker, 1)
        head.mesh.dial([])
        head.mesh.send(WORKER, message(HEAD, "call", sequence=2))
        head.mesh.dial([WORKER])
        await head.talk_with(worker, 3)
        assert {each.sequence for each in worker.received} == {1, 3}


@in_loop
async def test_a_wrong_key_is_kept_out_and_named_until_it_is_fixed(monkeypatch):
    monkeypatch.setattr(link, "_GREETING_TIMEOUT", TIMEOUT)  # or a slow stranger counts as frozen
    async with cluster() as hosts:
        stranger, head = await hosts.listening(WORKER, new_key()), await hosts.dialling(WORKER)
        stranger.mesh.dial([HEAD])

        def both_know():
            head.mesh.send(WORKER, message(HEAD, "call"))
            stranger.mesh.send(HEAD, message(WORKER, "call"))
            return head.link_states(WORKER) and stranger.link_states(HEAD)

        await until(both_know)
        assert {*head.link_states(WORKER), *stranger.link_states(HEAD)} == {"mesh-key-mismatch"}
        assert head.received == stranger.received == []
        await hosts.stop(stranger)
        await head.talk_with(await hosts.listening(WORKER))
        await until(lambda: head.link_states(WORKER)[-1] is None)


@pytest.mark.usefixtures("quick_renewal")
@in_loop
async def test_a_wrong_key_is_forgotten_once_its_daemon_has_gone():
    async with cluster() as hosts:
        stranger, head = await hosts.listening(WORKER, new_key()), await hosts.dialling(WORKER)
        await until(lambda: "mesh-key-mismatch" in head.link_states(WORKER))
        await hosts.stop(stranger)
        await until(lambda: head.link_states(WORKER)[-1] is None)


@pytest.mark.parametrize("own_key", [new_key(), None], ids=["public key only", "no encryption"])
@in_loop
async def test_a_client_without_the_secret_is_kept_out(own_key):
    async with cluster() as hosts:
        worker = await hosts.listening(WORKER)
        with bare_client(hosts.port, hosts.key.public, own_key) as (client, monitor):
            client.send(wire.encode(message(OTHER, "call")))
            assert await monitor_event(monitor, HANDSHAKE_OVER) == zmq.EVENT_DISCONNECTED
            await (await hosts.dialling(WORKER)).talk_with(worker)
        assert {each.sender for each in worker.received} == {HEAD}


@pytest.mark.usefixtures("quick_renewal")
@pytest.mark.parametrize("says", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"], ids=["mute", "http"])
@in_loop
async def test_another_program_on_the_port_is_not_blamed_on_the_key(says):
    def answer(_reader, writer):
        writer.write(says)
        writer.close()

    async with cluster() as hosts:
        async with await asyncio.start_server(answer, WORKER, hosts.port):
            head = await hosts.dialling(WORKER)
            # Each renewal tells it again, and the first may come right after the first report.
            assert set(await until(lambda: head.link_states(WORKER))) == {"mesh-no-handshake"}
        await head.talk_with(await hosts.listening(WORKER))


@in_loop
async def test_a_frozen_program_on_the_port_is_reported(monkeypatch):
    # The limits keep their proportions.
    handshake = sockets._OPTIONS[zmq.HANDSHAKE_IVL] // 10
    monkeypatch.setitem(sockets._OPTIONS, zmq.HANDSHAKE_IVL, handshake)
    for name in ("_RENEW_AFTER", "_GREETING_TIMEOUT"):
        monkeypatch.setattr(link, name, getattr(link, name) / 10)
    async with cluster() as hosts:
        with socket.create_server((WORKER, hosts.port)):
            head = await hosts.dialling(WORKER)
            assert await until(lambda: head.link_states(WORKER)) == ["mesh-no-handshake"]


@in_loop
async def test_garbage_is_dropped_and_another_version_is_answered():
    async with cluster() as hosts:
        worker = await hosts.listening(WORKER)
        with bare_client(hosts.port, hosts.key.public, hosts.key) as (client, _):
            for data in (b"", b"garbage", msgspec.msgpack.encode((wire.VERSION + 1, {}))):
                client.send(data)
            client.send(wire.encode(message(OTHER, "call")))
            assert await until(lambda: worker.received) == [message(OTHER, "call")]
            await until(lambda: client.poll(0))
            assert msgspec.msgpack.decode(client.recv()) == [wire.VERSION, None]


@in_loop
async def test_a_head_reports_another_version_and_another_name(monkeypatch):
    async with cluster() as hosts:
        worker, head = await hosts.listening(WORKER), await hosts.dialling(WORKER)
        await head.deliver(worker, "call")
        worker.mesh.send(HEAD, message(OTHER, "report"))
        await until(lambda: "host-identity-mismatch" in head.link_states(WORKER))
        with monkeypatch.context() as patch:
            patch.setattr(wire, "VERSION", wire.VERSION + 1)
            worker.mesh.send(HEAD, message(WORKER, "report"))
        await until(lambda: "mesh-version-mismatch" in head.link_states(WORKER))
        assert head.received == []


@pytest.mark.usefixtures("quick_renewal")
@pytest.mark.parametrize("kind", ["call", "report"])
@in_loop
async def test_an_oversized_message_is_dropped_and_the_link_recovers(kind):
    async with cluster() as hosts:
        worker, head = await hosts.listening(WORKER), await hosts.dialling(WORKER)
        await head.talk_with(worker, 1)
        sender, receiver = (head, worker) if kind == "call" else (worker, head)
        sender.mesh.send(receiver.host, message(sender.host, kind, text="x" * wire.MAX_BYTES))

        def talking_again():
            head.mesh.send(WORKER, message(HEAD, "call", sequence=2))
            worker.mesh.send(HEAD, message(WORKER, "report", sequence=2))
            return all(each.received[-1].sequence == 2 for each in (head, worker))

        await until(talking_again)
        assert {each.sequence for each in receiver.received} == {1, 2}


@in_loop
async def test_a_taken_port_is_named_and_can_be_tried_again():
    async with cluster() as hosts:
        worker = hosts.add(WORKER)
        with socket.create_server((WORKER, hosts.port)):
            finding = await worker.mesh.listen()
        assert finding.cause == "port-in-use"
        assert f"Port {hosts.port} (the mesh)" in finding.message
        assert f"pid {os.getpid()}" in finding.message
        assert [await worker.mesh.listen(), await worker.mesh.listen()] == [None, None]
        await (await hosts.dialling(WORKER)).talk_with(worker)


@in_loop
async def test_a_name_without_an_address_is_reported():
    name = "a" * 64  # refused without asking a name server
    async with cluster() as hosts:
        head = await hosts.dialling(name)
        assert set(await until(lambda: head.link_states(name))) == {"host-unresolved"}


@in_loop
async def test_a_command_asks_the_successor_of_a_daemon_that_ends_under_its_question():
    asked = []

    async def answer(question):
        asked.append(question)
        if len(asked) == 1:
            await asyncio.Event().wait()
        return question.upper()

    async with cluster() as hosts:
        with zmq.asyncio.Context() as context:
            asking = transport.ask_through_restarts(context, hosts.key, WORKER, hosts.port, b"hi")
            command, first = asyncio.create_task(asking), hosts.add(WORKER)
            assert await first.mesh.listen(answer) is None
            await until(lambda: asked)
            await hosts.stop(first)
            assert await hosts.add(WORKER).mesh.listen(answer) is None
            assert await with_timeout(command, TIMEOUT) == b"HI"
    assert asked == [b"hi"] * 2


@in_loop
async def test_a_slow_answer_holds_up_neither_other_questions_nor_messages():
    asked, go_on = [], asyncio.Event()

    async def answer(question):
        asked.append(question)
        if question == b"slow":
            await go_on.wait()
        return question.upper()

    async with cluster() as hosts:
        worker, head = hosts.add(WORKER), await hosts.dialling(WORKER)
        slow = asyncio.create_task(head.mesh.ask(WORKER, b"slow"))
        assert await worker.mesh.listen(answer) is None
        await until(lambda: asked)
        assert await with_timeout(head.mesh.ask(WORKER, b"quick"), TIMEOUT) == b"QUICK"
        await head.talk_with(worker)
        go_on.set()
        assert await with_timeout(slow, TIMEOUT) == b"SLOW"


@in_loop
async def test_a_link_whose_input_is_unread_outlasts_its_connection():
    """With a limit on the input, libzmq would abort this process when it connects again."""
    key = new_key()
    with zmq.asyncio.Context() as context:
        authenticator = sockets.start_authenticator(context, key)
        with sockets.dealer(context, key) as dealer:
            dealer.immediate, dealer.linger = False, 0
            with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
                with sockets.router(context, key) as router:
                    router.sndhwm, router.linger = 0, -1
                    dealer.connect(
                        f"tcp://{WORKER}:{router.bind_to_random_port(f'tcp://{WORKER}')}"
                    )
                    await dealer.send(b"call")
                    route, _ = await router.recv_multipart()
                    for _ in range(300):
                        await router.send_multipart([route, b"report"])
                await monitor.recv_multipart()
                dealer.disable_monitor()
            assert [await dealer.recv() for _ in range(300)] == [b"report"] * 300
        authenticator.stop()
