"""Clients of HAProxy that never pause, eight for each place in the model's batch.

Run as a module, this is they.
"""

import collections
import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.hosts import image, waiting
from tests.hosts.haproxy import http_asker
from trtd._demo.reference.engine import MAX_BATCH_SIZE

CLIENTS = 8 * MAX_BATCH_SIZE  # the queue has room for them, so none may be refused


class Crowd:
    def __init__(self, rig):
        program = (sys.executable, "-m", __name__)
        self._process = rig.cluster.client.start("env", "--chdir", image.CHECKOUT, *program)
        first = self._process.stdout.readline()
        assert first == "\n", first + self._process.stdout.read()

    def disperse(self):
        """How often each answer came, once the last requests are over."""
        self._process.terminate()
        output, _ = self._process.communicate(timeout=waiting.TIMEOUT)
        assert self._process.returncode == 0, output
        return dict(json.loads(output))


def _keep_asking(over):
    ask, answers = http_asker(), collections.Counter()
    while not over.is_set():
        answers[ask()] += 1
    return answers


def _main():
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(_keep_asking, over) for _ in range(CLIENTS)]
        print(flush=True)  # noqa: T201
        while not over.is_set():  # `wait` takes a lock, which the signal's handler needs too
            time.sleep(0.1)
    answers = sum((client.result() for client in clients), collections.Counter())
    json.dump(list(answers.items()), sys.stdout)


if __name__ == "__main__":
    _main()
