"""Asks a health port, and watches /ready as a load balancer does."""

import contextlib
import http.client
import threading

import psutil

from tests.hosts import waiting


def get(host, port, path):
    with contextlib.closing(http.client.HTTPConnection(host, port, waiting.TIMEOUT)) as client:
        client.request("GET", path)
        response = client.getresponse()
        return response.status, response.read().decode()


@contextlib.contextmanager
def polling(ask, pause=0.01):
    """Give the list of all that `ask` returns or raises while the block runs, with no retries."""
    answers, done = [], threading.Event()

    def poll():
        is_last = False
        while not is_last:
            is_last = done.wait(pause)
            try:
                answers.append(ask())
            except Exception as error:  # noqa: BLE001 - the test judges it
                answers.append(repr(error))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
