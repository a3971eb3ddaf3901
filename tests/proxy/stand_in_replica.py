"""Stand-ins for a member's health port, and for a replica's HTTP, gRPC and metrics.

The gRPC is the real library's, under Triton's names, with plain bytes for messages.
"""

import contextlib
import http.server
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

SERVICE = "inference.GRPCInferenceService"


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address, handler, owner):
        self.owner, self.connections = owner, set()
        super().__init__(address, handler)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_bind(self):  # without its look-up of a name
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        """HAProxy resets the connections of its checks."""

    def die(self):
        self.shutdown()
        self.socket.close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def begin(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()


class _Health(_Handler):
    def do_GET(self):
        self.begin(200 if self.path in self.server.owner.ready else 503, 0)


class StandInMember:
    """Answers 200 for the paths in `ready`."""

    def __init__(self, host, port):
        self.ready = set()
        self.close = _Server((host, port), _Health, self).die


class _Model(_Handler):
    def do_GET(self):
        name = self.server.owner.name
        self.begin(200, len(name))
        self.wfile.write(name)

    def do_POST(self):
        replica = self.server.owner
        answer = replica.take(self.rfile.read(int(self.headers["Content-Length"])))
        first = answer[:1] if self.path == "/stream" else b""
        if first:
            self.begin(200, len(answer))
            self.wfile.write(first)
        replica.go.wait()
        if not first:
            self.begin(replica.status, len(answer))
        self.wfile.write(answer[len(first) :])


class StandInReplica:
    """Answers with its name and the request's size, as soon as `go` is set."""

    def __init__(self, member, host, ports):
        self.name = f"{host}:{ports.http}".encode()
        self.requests, self.status, self.go = 0, 200, threading.Event()
        self.go.set()
        self._member, self._path = member, f"/ready/{ports.slot}" if ports.slot else "/ready"
        self._servers = [
            _Server((host, port), _Model, self) for port in (ports.http, ports.metrics)
        ]
        methods = {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._whole),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
        self._grpc = grpc.server(ThreadPoolExecutor(16), handlers)
        # gRPC would tell its clients of its end, which a killed process does not.
        inner = self._grpc.add_insecure_port(f"{host}:0")
        self._grpc.start()
        self._servers.append(_Server((host, ports.grpc), _relay_to((host, inner)), self))
        self._is_dead = False

    def take(self, body):
        self.requests += 1
        return b"%s %d" % (self.name, len(body))

    def set_ready(self, *, ready):
        (self._member.ready.add if ready else self._member.ready.discard)(self._path)

    def die(self):
        """Close every connection with no word. /ready stays as it is."""
        if not self._is_dead:
            self._is_dead = True
            for server in self._servers:
                server.die()
            self._grpc.stop(0)
            self.go.set()

    def _whole(self, request, _):
        answer = self.take(request)
        self.go.wait()
        return answer

    def _stream(self, requests, context):
        for request in requests:
            yield self._whole(request, context)


def _relay_to(address):
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def relay(client, *_):
        with socket.create_connection(address) as server:
            threading.Thread(target=copy, args=[server, client], daemon=True).start()
            copy(client, server)

    return relay
