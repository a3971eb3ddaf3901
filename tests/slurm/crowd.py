"""Clients that never pause or try again, outside a cluster. Run as a module, this is them."""

import contextlib
import json
import signal
import sys
import types

from tests.hosts import image, waiting


class CrowdOutside:
    """It returns once every client has had answers."""

    def __init__(self, cluster, http, grpc):
        program = (sys.executable, "-m", __name__, http, grpc)
        self._process = cluster.client.start("env", "--chdir", image.CHECKOUT, *program)
        assert (line := self._process.stdout.readline()) == "answered\n", line

    def leave(self):
        """The failures, and the distinct answers, once every client has had some more."""
        self._process.terminate()
        text, _ = self._process.communicate(timeout=waiting.TIMEOUT)
        assert self._process.returncode == 0, text
        return json.loads(text.splitlines()[-1])


def _ask_until_told(http, grpc):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    from tests.proxy import clients  # only now, since gRPC's threads must not get the signal

    with contextlib.ExitStack() as stack:
        askers = clients.of_triton(types.SimpleNamespace(http=http, grpc=grpc), stack)
        with clients.Crowd(askers) as crowd:
            crowd.wait_for_answers()
            print("answered", flush=True)  # noqa: T201
            signal.sigwait([signal.SIGTERM])
            crowd.wait_for_answers()
    every = [answer for answers in crowd.answers.values() for answer in answers]
    outcome = {"failures": crowd.failures, "answers": sorted(set(every)), "count": len(every)}
    print(json.dumps(outcome))  # noqa: T201


if __name__ == "__main__":
    _ask_until_told(*sys.argv[1:])
