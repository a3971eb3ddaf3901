"""What `trtctl proxy-config` writes, under the real HAProxy, in front of stand-ins for replicas."""

import contextlib
import http.client
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests import free_ports
from tests.hosts import waiting
from tests.proxy import haproxy
from tests.proxy.stand_in_replica import SERVICE, StandInMember, StandInReplica
from trtd._api.haproxy import _MOST_PAUSE_MS
from trtd._spec.reader import read_spec

A, B, OFF = "127.0.0.2", "127.0.0.3", "127.0.0.4"
LARGE = 1 << 20


class Site:
    """Two members, a host that is off, and clients of HAProxy with one connection or channel."""

    def __init__(self, folder, stack):
        self._stack, self._path = stack, folder / "m.toml"
        base = stack.enter_context(free_ports.reserved())
        keys = f"hosts = '127.0.0.[2-4]'\nreplicas = 2\nport_base = {base}\n"
        self._path.write_text(f"model_repository = '/absent'\n{keys}")
        self.ports = read_spec(self._path).ports
        self.pool = stack.enter_context(ThreadPoolExecutor(16))
        self._members = {host: StandInMember(host, self.ports.health) for host in (A, B)}
        for member in self._members.values():
            stack.callback(member.close)

    def replica(self, host, slot, *, ready=True):
        replica = StandInReplica(self._members[host], host, self.ports.of_slot(slot))
        self._stack.callback(replica.die)
        replica.set_ready(ready=ready)
        return replica

    def new_proxy(self, *options, checked=True):
        """With `checked`, once it no longer takes a place that is not ready to be up."""
        proxy = self._stack.enter_context(haproxy.running(self._path, *options))
        if checked:
            ready = sum(len(member.ready) for member in self._members.values())
            waiting.until(lambda: len(proxy.never_down()) <= ready, "HAProxy's first checks")
        return proxy

    def start(self, *options, checked=True):
        self.proxy = self.new_proxy(*options, checked=checked)
        channel = grpc.insecure_channel(self.proxy.grpc, [("grpc.enable_http_proxy", 0)])
        self._stack.enter_context(channel)
        self._unary = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        self.stream = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")

    def until_known(self, replica, *, up):
        name = replica.name.decode()
        waiting.until(lambda: (name in self.proxy.serving()) == up, f"HAProxy to check {name}")

    def connect(self, address=None):
        connection = http.client.HTTPConnection(address or self.proxy.http, timeout=waiting.TIMEOUT)
        self._stack.callback(connection.close)
        return connection

    def http(self, size=1, connection=None):
        connection = connection or self.connect()
        connection.request("POST", "/whole", b"x" * size)
        response = connection.getresponse()
        return response.read() if response.status == 200 else response.status

    def grpc(self, size=1):
        return self._unary(b"x" * size, timeout=waiting.TIMEOUT)

    def closed_stream(self, size=1):
        (answer,) = self.stream(iter([b"x" * size]), timeout=waiting.TIMEOUT)
        return answer

    def open_stream(self, size=1):
        """As Triton's client asks: the stream stays open until the answer has come."""
        requests = queue.SimpleQueue()
        requests.put(b"x" * size)
        try:
            return next(self.stream(iter(requests.get, None), timeout=waiting.TIMEOUT))
        finally:
            requests.put(None)

    def ask_in_every_way(self):
        ways = (self.http, self.grpc, self.closed_stream, self.open_stream)
        return [self.pool.submit(way) for way in ways]


@pytest.fixture
def site(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path, stack)


def results(futures):
    return [each.result(waiting.TIMEOUT) for each in futures]


def answer(replica, size=1):
    return b"%s %d" % (replica.name, size)


def test_from_its_first_moment_only_a_ready_replica_is_asked_and_the_least_busy_one(
    site, monkeypatch
):
    # The first checks must end within one pause, and this process may be slow to answer them.
    monkeypatch.setattr("trtd._api.haproxy._LEAST_PAUSE_MS", _MOST_PAUSE_MS)
    busy, loading = site.replica(B, 7), site.replica(A, 0, ready=False)
    site.start(checked=False)
    assert results(site.ask_in_every_way()) == [answer(busy)] * 4
    assert loading.requests == 0

    busy.go.clear()
    slow = [site.pool.submit(way) for way in (site.http, site.grpc)]
    waiting.until(lambda: busy.requests == 6, "the slow requests to arrive")
    loading.set_ready(ready=True)
    site.until_known(loading, up=True)
    assert [way() for way in (site.http, site.grpc)] == [answer(loading)] * 2
    busy.go.set()
    assert results(slow) == [answer(busy)] * 2


def test_requests_with_no_byte_of_an_answer_are_tried_again_and_a_begun_stream_is_cut(site):
    doomed, other = site.replica(A, 0), site.replica(A, 1, ready=False)
    site.start()
    assert site.http() == answer(doomed)
    doomed.go.clear()
    asked = [(site.http, 1), (site.http, LARGE), (site.grpc, 1), (site.grpc, LARGE)]
    futures = [site.pool.submit(way, size) for way, size in asked]
    (stream := site.connect()).request("POST", "/stream", b"x")
    begun = stream.getresponse()
    waiting.until(lambda: doomed.requests == 2 + len(asked), "all requests to arrive")
    other.set_ready(ready=True)
    site.until_known(other, up=True)

    doomed.die()
    assert results(futures) == [answer(other, size) for _, size in asked]
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        begun.read()
    assert other.requests == len(asked)
    # /ready has not fallen, so these meet a closed port first.
    assert results(site.ask_in_every_way()) == [answer(other)] * 4


def test_an_error_of_the_server_is_tried_elsewhere_a_few_times_and_the_clients_own_never(site):
    broken, other = site.replica(A, 0), site.replica(B, 0)
    broken.status = 500
    site.start("--hold", 600)
    assert {site.http() for _ in range(6)} == {answer(other)}
    assert broken.requests > 0
    for status, tries in ((500, 4), (400, 1)):
        broken.status = other.status = status
        before = broken.requests + other.requests
        assert site.http() == status
        assert broken.requests + other.requests - before == tries


def test_a_planned_move_fails_nothing_though_the_old_replica_leaves_before_the_new_is_seen(site):
    old = site.replica(A, 0)
    site.start()
    kept = site.connect()
    assert (site.http(connection=kept), site.grpc()) == (answer(old),) * 2
    socket = kept.sock
    old.go.clear()
    (stream := site.connect()).request("POST", "/stream", b"x")
    begun, long = stream.getresponse(), site.ask_in_every_way()
    waiting.until(lambda: old.requests == 7, "the long requests to arrive")

    new = site.replica(B, 2, ready=False)
    old.set_ready(ready=False)
    site.until_known(old, up=False)
    between = [*site.ask_in_every_way(), site.pool.submit(site.http, connection=kept)]
    new.set_ready(ready=True)
    assert results(between) == [answer(new)] * 5
    old.go.set()
    assert [begun.read(), *results(long)] == [answer(old)] * 5
    old.die()
    assert (site.http(connection=kept), site.grpc()) == (answer(new),) * 2
    assert kept.sock is socket


def test_hold_keeps_requests_for_longer_than_they_wait_without_it_and_then_ends(site):
    doomed = site.replica(A, 0)
    site.start("--hold", 600, "--retry-mib", 2)
    assert site.http() == answer(doomed)
    doomed.go.clear()
    held = [site.pool.submit(way, 2 * LARGE) for way in (site.http, site.grpc)]
    waiting.until(lambda: doomed.requests == 3, "the requests to arrive")
    doomed.set_ready(ready=False)
    site.until_known(doomed, up=False)
    doomed.die()
    held += site.ask_in_every_way()

    refused = []
    for options in ((), ("--hold", 1)):
        connection = site.connect(site.new_proxy(*options).http)
        refused.append(site.pool.submit(site.http, connection=connection))
    assert results(refused) == [503, 504]
    assert not any(each.done() for each in held)
    back = site.replica(B, 0)
    assert results(held) == [answer(back, 2 * LARGE)] * 2 + [answer(back)] * 4


def test_prometheus_finds_each_replicas_own_metrics_and_reaches_nothing_else(site):
    replicas = [site.replica(A, 0), site.replica(A, 3)]
    site.start()
    site.http()  # which waits for the first checks
    connection = site.connect(site.proxy.metrics)

    def get(url):
        connection.request("GET", url)
        response = connection.getresponse()
        return response.status, response.read().strip()

    (group,) = json.loads(get("/targets")[1])
    path = group["labels"]["__metrics_path__"]
    scraped = {target: get(f"http://{target}{path}") for target in group["targets"]}
    assert {status for status, _ in scraped.values()} == {200}
    assert {target: text for target, (_, text) in scraped.items() if text} == {
        f"{A}:{site.ports.of_slot(slot).metrics}": replica.name
        for slot, replica in zip((0, 3), replicas, strict=True)
    }
    assert get(f"http://{A}:{site.ports.http}/metrics") == (200, b"")
    assert get(f"http://{A}:{site.ports.metrics}/other")[0] == 404
