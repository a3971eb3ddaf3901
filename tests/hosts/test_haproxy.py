"""examples/haproxy.cfg under the real HAProxy."""

import json
import re
from collections import Counter

import pytest

from tests.hosts import waiting
from tests.hosts.clients import LONG_ANSWER, Brake, IdleConnection, LongRequest
from tests.hosts.deployment import PROMPT, finish
from tests.hosts.haproxy import PROXY, SteadyClient, start_haproxy
from tests.hosts.recovery import HOST_LOST, NEVER, Service

pytestmark = pytest.mark.hosts

DRAIN_DELAY = 5  # far longer than HAProxy needs, since the machine may be slow


def ask_before_haproxy_knows(demo, proxy, head):
    """Begin to stop the head. Returns that command, and the reply to a request that HAProxy sends
    there after /ready has fallen. It is paused meanwhile, so that its checks come too late."""
    proxy.run("systemctl", "kill", "--signal=STOP", "haproxy")
    stop = demo.begin("stop", head)
    waiting.until(lambda: not demo.ready([head]), "readiness to end")
    body = json.dumps({"text_input": PROMPT, "max_tokens": 1})
    request = f"POST /v2/models/ensemble/generate HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    script = f'exec 3<>/dev/tcp/{PROXY}/8000; printf %s "$0" >&3; echo sent; cat <&3'
    asking = demo.cluster.client.start("bash", "-c", script, request + body)
    assert asking.stdout.readline() == "sent\n"
    proxy.run("systemctl", "kill", "--signal=CONT", "haproxy")
    return stop, asking.stdout.read()


def test_one_address_works_across_a_power_cut_and_a_stop_of_the_head(boot):
    cluster = boot(4)
    node1, node2, node3, proxy = cluster.hosts
    timeouts = {"host_timeout": 3, "stop_timeout": NEVER, "drain_delay": DRAIN_DELAY}
    demo = Service(cluster, hosts=[node1, node2, node3], gather_timeout=2, **timeouts)
    brake = Brake(demo)
    demo.override([node2], TimeoutStopSec=DRAIN_DELAY - 2)  # the daemon must extend it
    first = demo.start()
    incidents = [(first["generation"], "node1", HOST_LOST)]
    start_haproxy(proxy)
    live = f"{PROXY}:8000/v2/health/live"
    waiting.until(lambda: not cluster.client.attempt("curl", "-f", live).returncode, "HAProxy")
    idle = IdleConnection(demo, PROXY)
    to_triton = ("ss", "--no-header", "--tcp", "state", "established", "sport = 8000")
    waiting.until(lambda: not node1.run(*to_triton), "HAProxy to close its connection to Triton")
    assert idle.is_open()
    clients = {protocol: SteadyClient(demo, protocol) for protocol in ("http", "grpc")}

    def failures():
        return Counter({protocol: client.failures() for protocol, client in clients.items()})

    def assert_served():
        for client in clients.values():
            client.wait_for_answers()
            assert set(client.answers()) == {demo.expected}

    assert_served()
    assert failures().total() == 0
    brake.on()
    doomed = LongRequest(demo, f"{PROXY}:8000", stream=True)
    waiting.until(doomed.has_begun, "the stream's first token")
    # So that a call is caught unacknowledged, which keep-alive probes do not cover.
    cluster.network.drop([proxy], [node1])
    waiting.until(
        lambda: "grpc/gpu01:8001 is DOWN" in proxy.journal("--unit=haproxy"), "a failed check"
    )
    node1.power_off()
    brake.off()
    cluster.network.heal()
    second = demo.assert_recovered(first, incidents=incidents, hosts=[node2, node3])
    assert second["head"] == "node2"
    assert_served()
    assert doomed.was_cut()
    by_the_power_cut = failures()
    assert by_the_power_cut.total() > 0

    node1.power_on()
    demo.one_gang()
    brake.on()
    stream = LongRequest(demo, f"{PROXY}:8000", stream=True)
    waiting.until(stream.has_begun, "the stream's first token")
    assert failures() == by_the_power_cut
    so_far = len(proxy.journal("--unit=haproxy"))
    stop, reply = ask_before_haproxy_knows(demo, proxy, node2)
    assert (reply.split()[1:2], "text_output" in reply) == (["200"], True), reply

    def log():
        return proxy.journal("--unit=haproxy")[so_far:]

    waiting.until(lambda: "http/gpu02:8000 is DOWN" in log(), "HAProxy to see it")
    assert demo.ask("node2:8000", max_tokens=1)
    assert stream.is_running()
    brake.off()
    assert len(stream.pieces()) == LONG_ANSWER
    finish([stop])
    demo.assert_stopped_cleanly([node2])
    third = demo.assert_recovered(second, incidents=incidents, hosts=[node1, node3])
    assert third["head"] == "node1"
    assert_served()
    assert set(re.findall(r" (?:http|grpc)/gpu02:\d+ \S+ (\d+) ", log())) == {"200"}

    # A stop fails only the requests that HAProxy itself turns away, while there is no head.
    def turned_away():
        return Counter(re.findall(r" (http|grpc)/pause \S+ 503 ", log()))

    proxy.run("journalctl", "--sync")
    assert failures() - by_the_power_cut == turned_away()
