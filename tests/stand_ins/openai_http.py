"""A stand-in for the HTTP side of vLLM and trtllm-serve, with the habits of their uvicorn.

/health is 200 whatever the engine does. A stream gets its headers before it is scheduled, and an
error inside its 200. A request whose client has gone is aborted. An idle connection is closed
after 5 s. It imports only the standard library, so any Python can load it by its path.
"""

import collections
import contextlib
import http.server
import itertools
import json
import select
import socket
import socketserver
import threading
import time
import uuid
from pathlib import Path

POLL = 0.01
_KEEP_ALIVE = 5.0
_KINDS = {"/v1/completions": "text_completion", "/v1/chat/completions": "chat.completion"}


class EngineError(Exception):
    """An engine raises it to fail one request."""

    def __init__(self, message, status=500):
        super().__init__(message)
        self.status = status


class HttpSwitches:
    """Faults of a running stand-in. They are files, so they outlast a generation."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def hang(self):
        """No request gets another token, until `resume`."""
        self._write("hang", True)

    def resume(self):
        (self.folder / "hang").unlink()

    def slow(self, seconds):
        """Each token takes so much longer."""
        self._write("token-seconds", seconds)

    def limit(self, requests):
        """Only so many requests run at once. The others wait, in the order of their arrival."""
        self._write("slots", requests)

    def shed(self, status=503, message="Try again later."):
        """A request that would have to wait is refused at once."""
        self._write("shed", [message, status])

    def fail(self, status=500, message="The engine is dead."):
        """Each request fails where its next token was due."""
        self._write("fail", [message, status])

    def fail_answers(self):
        """The engine finishes each request, and then its answer fails with status 500."""
        self._write("fail-answers", True)

    def lose_next(self):
        """The next request is never answered, though all others are."""
        self._write("lose", True)

    def requests(self):
        """Return the requests for tokens so far, each with its `body` and its client's `port`."""
        with contextlib.suppress(FileNotFoundError):
            lines = (self.folder / "requests").read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines]
        return []

    def read(self, name):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / name).read_text())
        return None

    def take(self, name):
        """Switch it off, and return whether it was on."""
        with contextlib.suppress(FileNotFoundError):
            (self.folder / name).unlink()
            return True
        return False

    def record(self, **request):
        with (self.folder / "requests").open("a") as file:
            file.write(json.dumps(request) + "\n")

    def _write(self, name, value):
        draft = self.folder / f"draft-{name}"
        draft.write_text(json.dumps(value))
        draft.rename(self.folder / name)


def counting(_body):
    """The simplest engine: it answers " 1 2 3" and so on.

    An engine takes a request's JSON and yields each token's text. While it has none yet it should
    yield None now and then, so that an abort is noticed. If it ends, the reason is "stop".
    """
    return (f" {number}" for number in itertools.count(1))


class OpenAiHttp(socketserver.ThreadingTCPServer):
    """Binds its port at once, and refuses connections until `start`."""

    daemon_threads = True
    request_queue_size = 2048

    def __init__(
        self, address, port, engine=counting, *, name, switches, key="", reuses_address=True
    ):
        self.allow_reuse_address = reuses_address
        super().__init__((address, port), _Handler, bind_and_activate=False)
        self.engine, self.name, self.key = engine, name, key
        self.switches = HttpSwitches(switches)
        # Each gives a status, and a text or else JSON. Add or replace any.
        self.routes = {"/health": lambda: (200, ""), "/v1/models": self._models}
        self.review = self.require_name  # gets a request's JSON, and may raise EngineError
        self.tokens = 0
        self.finished = collections.Counter()  # by reason: stop, length, abort or error
        self.running, self.waiting = [], []
        self.is_closing = False
        self.lock = threading.Lock()
        self._connections = set()
        self.server_bind()

    def start(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(POLL,), daemon=True).start()

    def close(self):
        """Do as uvicorn does at a signal, and so wait with no limit for the requests in flight."""
        self.is_closing = True
        self.shutdown()
        self.socket.close()
        while self._connections:
            time.sleep(POLL)

    def require_name(self, body):
        if body.get("model") != self.name:
            raise EngineError(f"There is no model {body.get('model')!r}.", 404)

    def error_body(self, error):
        return {"error": {"message": str(error), "type": "StandInError", "code": error.status}}

    def process_request(self, request, client_address):
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self._connections.discard(request)

    def _models(self):
        model = {"id": self.name, "object": "model", "created": 0, "owned_by": "stand-in"}
        return 200, {"object": "list", "data": [model]}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.close_connection = False
        with contextlib.suppress(ConnectionError):
            while not self.close_connection and self._is_asked():
                self.handle_one_request()

    def version_string(self):
        return "uvicorn"

    def log_message(self, _format, *_values):
        pass

    def do_GET(self):
        if self._is_let_in():
            self._send(*self.server.routes.get(self.path, lambda: (404, {"detail": "Not Found"}))())

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self._is_let_in():
            return
        try:
            if self.path not in _KINDS:
                raise EngineError("Not Found", 404)
            body = _parsed(data, "messages" if "chat" in self.path else "prompt")
            self.server.switches.record(body=body, port=self.client_address[1])
            self.server.review(body)
            with self._queued():
                if body.get("stream"):
                    self._stream(body)
                    return
                answer = self._answer(body)
            self._send(200, answer)  # only now, so that the counters never lag behind an answer
        except EngineError as error:
            self._send(error.status, self.server.error_body(error))

    def _is_asked(self):
        deadline = time.monotonic() + _KEEP_ALIVE
        while not self.server.is_closing and time.monotonic() < deadline:
            if select.select([self.connection], [], [], 5 * POLL)[0]:
                return True
        return False

    def _is_let_in(self):
        key = self.server.key
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            self._send(401, {"error": "Unauthorized"})
            return False
        return True

    @contextlib.contextmanager
    def _queued(self):
        server = self.server
        if server.switches.take("lose"):
            self._wait_until(lambda: False)
        with server.lock:
            shed, slots = server.switches.read("shed"), server.switches.read("slots")
            if shed and slots is not None and len(server.running + server.waiting) >= slots:
                raise EngineError(*shed)
            server.waiting.append(self)
        self._reason = "abort"
        try:
            yield
        finally:
            with server.lock:
                (server.running if self in server.running else server.waiting).remove(self)
                server.finished[self._reason] += 1

    def _is_scheduled(self):
        server = self.server
        with server.lock:
            slots = server.switches.read("slots")
            if server.waiting[0] is not self or (
                slots is not None and len(server.running) >= slots
            ):
                return False
            server.running.append(server.waiting.pop(0))
        return True

    def _tokens(self, body):
        """Yield each token's text, and leave the reason for the end in `_reason`."""
        limit, count = body.get("max_completion_tokens") or body.get("max_tokens") or 16, 0
        self._wait_until(self._is_scheduled)
        try:
            for token in self.server.engine(body):
                if token is None:
                    self._require_client(POLL)
                    continue
                self._obey_switches()
                with self.server.lock:
                    self.server.tokens += 1
                yield token
                if (count := count + 1) == limit:
                    break
        except EngineError:
            self._reason = "error"
            raise
        self._reason = "length" if count == limit else "stop"

    def _obey_switches(self):
        switches, began = self.server.switches, time.monotonic()
        self._wait_until(lambda: time.monotonic() - began >= (switches.read("token-seconds") or 0))
        self._wait_until(lambda: not switches.read("hang"))
        if failure := switches.read("fail"):
            raise EngineError(*failure)

    def _wait_until(self, condition):
        while not condition():
            self._require_client(POLL)

    def _require_client(self, seconds):
        is_readable = select.select([self.connection], [], [], seconds)[0]
        if is_readable and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionAbortedError

    def _answer(self, body):
        tokens = list(self._tokens(body))
        if self.server.switches.read("fail-answers"):
            raise EngineError("The answer cannot be serialised.")
        answer = self._envelope("".join(tokens), self._reason, "message")
        return answer | {"usage": _usage(body, len(tokens))}

    def _stream(self, body):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        try:
            for token in self._tokens(body):
                self._event(json.dumps(self._envelope(token, None, "delta")))
            self._event(json.dumps(self._envelope("", self._reason, "delta")))
        except EngineError as error:
            self._event(json.dumps(self.server.error_body(error)))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _envelope(self, text, reason, part):
        kind, choice = _KINDS[self.path], {"index": 0, "logprobs": None, "finish_reason": reason}
        if "chat" in kind:
            kind += ".chunk" if part == "delta" else ""
            choice[part] = {"role": "assistant", "content": text}
        else:
            choice["text"] = text
        return {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self.server.name,
            "choices": [choice],
        }

    def _event(self, text):
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _send(self, status, content):
        is_text = isinstance(content, str)
        data = (content if is_text else json.dumps(content, separators=(",", ":"))).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(data)))
        self.send_header("content-type", "text/plain" if is_text else "application/json")
        self.end_headers()
        self.wfile.write(data)


def _parsed(data, needed):
    with contextlib.suppress(ValueError):
        if isinstance(body := json.loads(data), dict) and needed in body:
            return body
    raise EngineError(f"The request must be a JSON object with `{needed}`.", 400)


def _usage(body, tokens):
    words = len(str(body.get("prompt") or body.get("messages")).split())
    return {"prompt_tokens": words, "completion_tokens": tokens, "total_tokens": words + tokens}
