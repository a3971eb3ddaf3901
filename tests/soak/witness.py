"""Notes what each slot's /ready says, whether its Triton gives a token, and what clients get.

Run as a module, it does so from the client's network.
"""

import contextlib
import itertools
import json
import socket
import sys
import threading
import time
import types

from tests.hosts import image
from tests.hosts.haproxy import PROXY
from tests.soak.judge import Observation, Request

CLIENTS = ("http", "http stream", "grpc", "grpc stream")
_INTERVAL = 0.2
_TIMEOUT = 2  # as HAProxy's checks have
_ONE_TOKEN = json.dumps({"text_input": "Hi", "max_tokens": 1})


class Witness:
    def __init__(self, rig, record, *, asks):
        """Unless it `asks` for tokens, it sees only /ready, and has no clients."""
        self.observations, self.requests = [], []
        record.touch()
        self._record, self._offset = record, 0
        mode = "asks" if asks else "looks"
        program = (sys.executable, "-m", __name__, record, mode, json.dumps(rig.slots))
        self.process = rig.cluster.client.start("env", "--chdir", image.CHECKOUT, *program)

    def catch_up(self):
        assert self.process.poll() is None, self.process.stdout.read()
        with self._record.open("rb") as record:
            record.seek(self._offset)
            whole, end, _ = record.read().rpartition(b"\n")
        self._offset += len(whole + end)
        for who, *rest in map(json.loads, whole.splitlines()):
            if who in CLIENTS:
                self.requests.append(Request(who, *rest))
            else:
                self.observations.append(Observation(who, *rest))

    def take(self):
        """Return the observations and the requests since the last call."""
        self.catch_up()
        taken, self.observations, self.requests = (self.observations, self.requests), [], []
        return taken

    def has_seen_ready(self, slots):
        self.catch_up()
        return slots <= {each.slot for each in self.observations if each.what == "ready"}

    def has_seen_service(self, slots, since, *, anew):
        """Whether those slots have been ready and given a token, and all clients got answers.

        With `anew`, an answer counts only if it was asked for since then.
        """
        self.catch_up()
        seen = {(each.slot, each.what) for each in self.observations if each.began > since}
        answers = (each for each in self.requests if not each.error)
        answered = {each.client for each in answers if (each.began if anew else each.ended) > since}
        return seen >= set(itertools.product(slots, ("ready", "token"))) and answered == {*CLIENTS}


def slot_name(host, slot):
    return f"{host}/{slot}"


def _status_of(address, request, body=""):
    """With a bare socket, since http.client would take a good part of a core."""
    head = f"{request} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(body)}"
    with contextlib.suppress(OSError, ValueError), socket.socket() as connection:
        connection.settimeout(_TIMEOUT)
        connection.connect(address)
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        return int(connection.recv(4096)[9:12])
    return None


def _look(address, slot, _port):
    status = _status_of((address, 8004), f"GET /ready/{slot}" if slot else "GET /ready")
    return {200: "ready", None: "mute"}.get(status, "unready")


def _ask(address, _slot, port):
    status = _status_of((address, port), "POST /v2/models/ensemble/generate", _ONE_TOKEN)
    return "token" if status == 200 else "no-token"


def _keep_noting(note, see, host, slot, port):
    address = socket.gethostbyname(host)
    while True:
        began, what = time.monotonic(), see(address, slot, port)
        note(slot_name(host, slot), what, began, time.monotonic())
        time.sleep(_INTERVAL)


def _keep_asking(note, client, ask):
    while True:
        began, answer, error = time.monotonic(), None, None
        try:
            answer = ask()
        except Exception as failure:  # noqa: BLE001 (each one is a failed request)
            error = repr(failure)[:300]
        note(client, began, time.monotonic(), answer, error)


def _main(path, mode, slots):
    from tests.proxy import clients

    def start(work, *arguments):
        threading.Thread(target=work, args=(note, *arguments), daemon=True).start()

    def note(*values):
        record.write(f"{json.dumps(values)}\n".encode())

    with open(path, "ab", buffering=0) as record, contextlib.ExitStack() as stack:
        for slot in json.loads(slots):
            for see in (_look, _ask) if mode == "asks" else (_look,):
                start(_keep_noting, see, *slot)
        proxy = types.SimpleNamespace(http=f"{PROXY}:8000", grpc=f"{PROXY}:8001")
        for client, ask in clients.of_triton(proxy, stack).items() if mode == "asks" else ():
            start(_keep_asking, client, ask)
        threading.Event().wait()


if __name__ == "__main__":
    _main(*sys.argv[1:])
