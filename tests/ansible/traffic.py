"""Clients that never retry, and count what fails. Run as a module, this is their process."""

import contextlib
import http.client
import json
import sys
import threading
import time
from urllib.parse import urlsplit

from tests.hosts import image, waiting
from tests.hosts.deployment import PROMPT

_PAUSE = 0.05  # between requests, since the hosts share this machine's cores
_OK = "ok"


def requests_for(endpoints):
    """Return the URLs and bodies of a whole answer and of a stream, for a status's endpoints."""
    if url := endpoints.get("url"):
        messages = [{"role": "user", "content": PROMPT}]
        chat = {"model": endpoints["model_name"], "messages": messages, "max_tokens": 4}
        return [(f"{url}/chat/completions", chat | {"stream": each}) for each in (False, True)]
    url = f"http://{endpoints['http']}/v2/models/ensemble/generate"
    body = {"text_input": PROMPT, "max_tokens": 4}
    return [(url, body), (f"{url}_stream", body | {"stream": True})]


@contextlib.contextmanager
def no_failed_request(cluster, *endpoints):
    """Keep clients asking from before the block until after it. All their requests must succeed."""
    requests = [request for each in endpoints for request in requests_for(each)]
    record = cluster.sandbox.folder / "traffic"
    record.write_text("")
    program = (sys.executable, "-m", __name__, record, json.dumps(requests))
    process = cluster.client.start("env", "--chdir", image.CHECKOUT, *program)

    def outcomes():
        assert process.poll() is None, process.stdout.read()
        return [json.loads(line) for line in record.read_text().split("\n")[:-1]]

    def wait_for_each_client():
        """Wait for two more requests of each, since the first may have been sent earlier."""
        earlier = len(outcomes())

        def have_asked():
            clients = [client for client, _, _ in outcomes()[earlier:]]
            return all(clients.count(number) >= 2 for number in range(len(requests)))

        waiting.until(have_asked, "every client to ask")

    try:
        wait_for_each_client()
        yield
        wait_for_each_client()
        every = outcomes()
        failed = [(requests[client][0], at, how) for client, at, how in every if how != _OK]
        print(f"{len(failed)} of {len(every)} requests failed.")  # noqa: T201
        assert failed == []
    finally:
        process.kill()


def _outcome(connection, path, body):
    try:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        return repr(error)
    has_text = '"text_output"' in text or '"content"' in text
    is_good = response.status == 200 and has_text and '"error"' not in text
    return _OK if is_good else f"{response.status} {text[-200:]}"


def _keep_asking(record, client, url, body):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=waiting.TIMEOUT)
    while True:
        outcome = _outcome(connection, parts.path, body)
        record.write(f"{json.dumps([client, time.strftime('%T'), outcome])}\n".encode())
        time.sleep(_PAUSE)


def _main(path, requests):
    with open(path, "ab", buffering=0) as record:
        for client, request in enumerate(json.loads(requests)):
            threading.Thread(target=_keep_asking, args=(record, client, *request)).start()
        threading.Event().wait()


if __name__ == "__main__":
    _main(*sys.argv[1:])
