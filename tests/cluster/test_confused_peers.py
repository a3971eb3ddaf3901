"""What a confused peer sends to a deployment's own ports. It serves on, and holds little of it."""

import contextlib
import json
import random
import re
import socket
import tempfile
from pathlib import Path

import msgspec
import pytest
import zmq

from tests.cluster import faults
from tests.cluster.daemon_clock import DaemonClock
from tests.cluster.loopback import Deployment, causes
from tests.hosts import waiting
from tests.mesh.support import message, new_key
from trtd._daemon import connection_limits, protocol
from trtd._daemon.client import ControlClient
from trtd._demo.reference import repository
from trtd._host.folders import socket_pattern
from trtd._mesh import keys, sockets, wire

pytestmark = pytest.mark.cluster

MEBIBYTE = 1 << 20
FLOOD = 256 * MEBIBYTE  # what a peer sends, if the daemon lets it
ROOM = 64 * MEBIBYTE  # by which the daemon may grow
MANY = 400  # connections
NOISE = random.Random(0).randbytes(4096)
ZMTP_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
STATUS = protocol.question(protocol.GetStatus())


class Target:
    """The head of a deployment that serves."""

    def __init__(self, deployment):
        self.deployment, self.status = deployment, deployment.serving()
        self.answer = deployment.ask(self.status)
        self.host = self.status["head"]
        daemon = deployment.daemon(self.host)
        self.processes = (daemon, daemon.parent())  # the supervisor has the HTTP port
        self.key = keys.read(deployment.folder / "cluster.key")
        runtime = Path(deployment.env["TRTD_RUNTIME_DIR"])
        self.control = runtime / socket_pattern("demo", deployment.spec, self.host)
        self.ports = {"mesh": deployment.port_base + 3, "http": deployment.port_base + 4}

    def connect(self, port):
        if port in self.ports:
            return socket.create_connection((self.host, self.ports[port]), waiting.TIMEOUT)
        peer = socket.socket(socket.AF_UNIX)
        peer.connect(str(self.control))  # with a timeout, it would not wait for the backlog
        peer.settimeout(waiting.TIMEOUT)
        return peer

    def reply(self, port, *pieces):
        """All that comes back before the daemon hangs up."""
        with self.connect(port) as peer:
            with contextlib.suppress(OSError):
                for piece in pieces:
                    peer.sendall(piece)
                peer.shutdown(socket.SHUT_WR)
            return read_to_end(peer)

    @contextlib.contextmanager
    def dealer(self, server_key=None, own_key=None):
        """By default with the right key. Gives the socket and its monitor."""
        with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
            peer.linger, peer.reconnect_ivl, peer.sndhwm = 0, -1, 4
            peer.sndtimeo = peer.rcvtimeo = 1000 * waiting.TIMEOUT
            own_key = own_key or self.key
            peer.curve_serverkey = (server_key or self.key).public
            peer.curve_publickey, peer.curve_secretkey = own_key.public, own_key.secret
            watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            with peer.get_monitor_socket(watched) as monitor:
                monitor.rcvtimeo = peer.rcvtimeo
                peer.connect(f"tcp://{self.host}:{self.ports['mesh']}")
                try:
                    yield peer, monitor
                finally:
                    peer.disable_monitor()

    def memory(self, field="VmRSS"):
        texts = (Path(f"/proc/{each.pid}/status").read_text() for each in self.processes)
        return sum(int(re.search(rf"{field}:\s*(\d+) kB", text)[1]) << 10 for text in texts)

    def descriptors(self):
        return sum(each.num_fds() for each in self.processes)

    def assert_serves(self):
        status = ControlClient(self.control).status()
        assert (status.state, status.generation) == ("serving", self.status["generation"])
        assert [each.pid for each in status.members] == [m["pid"] for m in self.status["members"]]
        assert faults.is_ready(self.deployment, self.status)
        assert self.deployment.ask(self.status) == self.answer


@pytest.fixture(scope="module")
def served(triton, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("confused")
    tp, pp = repository.parallelism(tiny, 2)
    models = repository.build(tiny, folder / "model", tp=tp, pp=pp)
    with tempfile.TemporaryDirectory(prefix="trtd-run-") as runtime:
        deployment = Deployment(folder, triton, models, size=2, runtime=runtime)
        with contextlib.closing(deployment):
            deployment.clock = DaemonClock(deployment, {"trtd._supervisor.health._DEADLINE": 4})
            yield deployment.start()


@pytest.fixture(scope="module")
def head(served):
    return Target(served)


@contextlib.contextmanager
def unharmed(head, *, held=0):
    """`held` is what ZeroMQ may keep on top of that, for a while."""
    descriptors, memory = head.descriptors(), head.memory()
    logged = len(head.deployment.log(head.host))
    for process in head.processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak so far
    yield
    head.assert_serves()
    assert head.memory("VmHWM") - memory < ROOM + held
    waiting.until(lambda: head.descriptors() <= descriptors, "its descriptors to be closed")
    waiting.until(lambda: head.memory() - memory < ROOM, "its memory to be given back")
    log = head.deployment.log(head.host)[logged:]
    assert "Traceback" not in log
    assert len(log) < 64 << 10


def read_to_end(peer):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := peer.recv(MEBIBYTE):
            data += piece
    return data


def flood(piece):
    return [piece * (MEBIBYTE // len(piece))] * (FLOOD // MEBIBYTE)


def next_event(monitor):
    return int.from_bytes(monitor.recv_multipart()[0][:2], "little")


def wait_until_read(peer):
    """The daemon answers a message of another version, and takes a peer's messages in order."""
    peer.send(msgspec.msgpack.encode((wire.VERSION + 1, None)))
    while peer.recv() != wire.encode(None):
        pass


def refusal(answer):
    (finding,) = json.loads(answer)["refusal"]
    return finding["cause"]


UNKNOWN_QUESTIONS = [
    b"",
    b"[]",
    NOISE.replace(b"\n", b""),
    b"[" * 50_000,
    STATUS[:-9],
    STATUS.replace(b'"status"', b'"dance"'),
    STATUS.replace(b'"version":1', b'"version":2'),
]


@pytest.mark.parametrize("port", ["mesh", "control", "http"])
def test_another_protocol_and_an_endless_line_get_no_further(head, port):
    others = [b"GET / HTTP/1.1\r\n\r\n", STATUS + b"\n\n", ZMTP_GREETING, b"\x16\x03\x01", NOISE]
    own = {"http": others[0], "control": others[1], "mesh": others[2]}[port]
    with unharmed(head):
        for data in others:
            if data != own:
                reply = head.reply(port, data)
                assert b"serving" not in reply
                assert b"200 OK" not in reply
        assert len(head.reply(port, *flood(b"x"))) <= len(ZMTP_GREETING)


@pytest.mark.parametrize(
    ("port", "whole"),
    [
        ("mesh", ZMTP_GREETING + b"\x04\xc8\x05HELLO"),
        ("control", STATUS + b"\n"),
        ("http", b"GET /ready HTTP/1.1\r\n\r\n"),
    ],
    ids=["mesh", "control", "http"],
)
def test_a_request_that_is_cut_short_anywhere_gets_no_answer(head, port, whole):
    with unharmed(head):
        for length in range(len(whole)):
            reply = head.reply(port, whole[:length])
            assert len(reply) <= len(ZMTP_GREETING) * (port == "mesh"), length


def test_slow_peers_hold_up_no_one_and_are_sent_away(head):
    beginnings = {"mesh": ZMTP_GREETING[:20], "control": STATUS[:20], "http": b"GET /ready HT"}
    with unharmed(head), contextlib.ExitStack() as stack:
        peers = []
        for port, beginning in beginnings.items():
            for data in (b"", beginning):
                peers.append(stack.enter_context(head.connect(port)))
                peers[-1].sendall(data)
        head.assert_serves()
        with head.deployment.clock.hurried():
            replies = list(map(read_to_end, peers))
        assert replies[2:] == [b""] * 4


@pytest.mark.parametrize("port", ["control", "http"])
def test_of_many_idle_connections_only_the_newest_are_kept(head, port):
    with unharmed(head), contextlib.ExitStack() as stack:
        descriptors = head.descriptors()
        peers = [stack.enter_context(head.connect(port)) for _ in range(MANY)]
        head.assert_serves()  # over connections that came after all of those
        assert head.descriptors() < descriptors + connection_limits._MAX_CONNECTIONS + 10 < MANY
        assert read_to_end(peers[0]) == b""


def test_many_connections_to_the_mesh_shut_out_no_member_and_are_closed(head):
    """Until its handshake times out, each can have ZeroMQ hold one frame."""
    unfinished = ZMTP_GREETING + b"\x06" + wire.MAX_BYTES.to_bytes(8, "big") + bytes(4 * MEBIBYTE)
    with unharmed(head, held=32 * len(unfinished)), contextlib.ExitStack() as stack:
        peers = [stack.enter_context(head.connect("mesh")) for _ in range(MANY)]
        for peer in peers[-32:]:
            with contextlib.suppress(ConnectionError):
                peer.sendall(unfinished)
        with head.dealer() as (member, _):
            wait_until_read(member)
        head.assert_serves()
        assert all(len(read_to_end(peer)) <= len(ZMTP_GREETING) for peer in peers)


def test_http_refuses_unknown_methods_and_paths_and_holds_no_body_or_headers(head):
    with unharmed(head):
        assert head.reply("http", b"BREW /ready HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 405")
        assert head.reply("http", b"GET /\xff%00/.. HTTP/9\r\n\r\n").startswith(b"HTTP/1.1 404")
        header = b"X-Padding: " + b"x" * 8179 + b"\r\n"
        assert head.reply("http", b"GET /live HTTP/1.1\r\n", *flood(header)) == b""
        post = b"POST /ready HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % FLOOD
        assert b"200 OK" not in head.reply("http", post, *flood(b"x"))


def test_unknown_questions_are_refused_on_the_control_socket_and_the_mesh(head):
    with unharmed(head), head.dealer() as (peer, _):
        for question in UNKNOWN_QUESTIONS:
            assert refusal(head.reply("control", question + b"\n")) == "control-version-mismatch"
            peer.send_multipart([b"ask", question])
            assert refusal(peer.recv()) == "control-version-mismatch"
        peer.send_multipart([b"ask", STATUS])
        assert refusal(peer.recv()) == "deployment-mismatch"


def test_peers_with_a_wrong_key_are_kept_out(head):
    with unharmed(head):
        for _ in range(50):
            other = new_key()
            for server_key in (other, head.key):
                with head.dealer(server_key, other) as (_, monitor):
                    assert next_event(monitor) == zmq.EVENT_DISCONNECTED


def test_cut_and_unknown_messages_are_dropped(head):
    whole = wire.encode(message("127.0.0.9", "call"))
    unknown = whole.replace(b"call", b"sing")
    with unharmed(head), head.dealer() as (peer, _):
        for data in (*(whole[:length] for length in range(len(whole))), unknown, NOISE):
            peer.send(data)
        peer.send_multipart([b"tell", b"", NOISE])
        wait_until_read(peer)
        assert "deployment-mismatch" not in causes(head.deployment.status())


def test_an_oversized_frame_ends_its_connection_unread(head):
    with unharmed(head):
        with head.dealer() as (peer, monitor):
            assert next_event(monitor) == zmq.EVENT_HANDSHAKE_SUCCEEDED
            peer.send(bytes(2 * ROOM))
            assert next_event(monitor) == zmq.EVENT_DISCONNECTED
        in_the_handshake = ZMTP_GREETING + b"\x06" + FLOOD.to_bytes(8, "big")
        assert len(head.reply("mesh", in_the_handshake, *flood(b"x"))) <= len(ZMTP_GREETING)


def test_many_frames_without_the_key_end_their_connection_unread(head):
    frame = b"\x03" + (MEBIBYTE - 9).to_bytes(8, "big") + bytes(MEBIBYTE - 9)
    with unharmed(head):
        assert len(head.reply("mesh", ZMTP_GREETING, *flood(frame))) <= len(ZMTP_GREETING)


@pytest.mark.parametrize(
    ("frames", "size"), [(128, MEBIBYTE), (100_000, 0)], ids=["large", "empty"]
)
def test_a_message_of_many_frames_is_dropped_and_its_memory_given_back(head, frames, size):
    """ZeroMQ itself holds all of a message before it shows any, and cannot be told otherwise."""
    with unharmed(head, held=2 * frames * size), head.dealer() as (peer, _):
        peer.send_multipart([bytes(size)] * frames)
        wait_until_read(peer)


def test_of_a_stream_of_large_messages_only_a_queue_is_held(head):
    queue = sockets._OPTIONS[zmq.RCVHWM] * MEBIBYTE
    with unharmed(head, held=queue), head.dealer() as (peer, _):
        for data in flood(b"x"):
            peer.send(data)
        wait_until_read(peer)


@pytest.mark.parametrize(
    ("senders", "name", "text"),
    [(200, 10, 10), (128, MEBIBYTE, 10), (128, 10, MEBIBYTE)],
    ids=["many", "long-names", "long-terms"],
)
def test_members_of_other_deployments_are_not_remembered_without_bound(head, senders, name, text):
    with unharmed(head), head.dealer() as (peer, _):
        for number in range(senders):
            stranger = message(f"{number:0{name}}", "report", text="x" * text)
            identity = msgspec.structs.replace(stranger.identity, deployment="demo")
            peer.send(wire.encode(msgspec.structs.replace(stranger, identity=identity)))
        wait_until_read(peer)
        assert len(ControlClient(head.control).status().findings) < 50
