"""Clients that never pause and never try again, each on one connection or channel."""

import contextlib
import http.client
import json
import queue
import threading
from collections import Counter

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.cluster.loopback import PROMPT
from tests.hosts import waiting

TOKENS = 16


class FailedError(Exception):
    pass


class Crowd:
    """Runs each asker again and again. An asker returns the answer's text, or raises."""

    def __init__(self, askers):
        self.answers = {kind: [] for kind in askers}
        self.failures = []  # as (kind, error)
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=each) for each in askers.items()]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def wait_for_answers(self):
        """Wait until each has two more, since the first may have been asked for earlier."""
        enough = {kind: len(answers) + 2 for kind, answers in self.answers.items()}
        try:
            waiting.until(
                lambda: all(len(self.answers[kind]) >= n for kind, n in enough.items()), "answers"
            )
        except TimeoutError as error:
            raise TimeoutError(f"{error} The last failures: {self.failures[-5:]}") from None

    def take_failures(self):
        """How many requests of each kind have failed since the last call."""
        taken, self.failures = self.failures, []
        print(*taken[:10], sep="\n", end="")  # noqa: T201 - pytest shows it at a failure
        return Counter(kind for kind, _ in taken)

    def _ask(self, kind, ask):
        while not self._done.is_set():
            try:
                self.answers[kind].append(ask())
            except Exception as error:  # noqa: BLE001 - each one is a failed request
                self.failures.append((kind, repr(error)[:300]))


def of_triton(proxy, stack):
    """The askers of the reference model's ensemble. `stack` closes their connections."""
    return {
        "http": _generate(_poster(proxy.http, stack), stream=False),
        "http stream": _generate(_poster(proxy.http, stack), stream=True),
        "grpc": _infer(proxy.grpc, stack, stream=False),
        "grpc stream": _infer(proxy.grpc, stack, stream=True),
    }


def of_openai(proxy, stack, *, model, key):
    headers = {"Authorization": f"Bearer {key}"}
    return {
        "http": _chat(_poster(proxy.http, stack, headers), model, stream=False),
        "http stream": _chat(_poster(proxy.http, stack, headers), model, stream=True),
    }


def _poster(address, stack, headers=()):
    connection = http.client.HTTPConnection(address, timeout=waiting.TIMEOUT)
    stack.callback(connection.close)

    def post(path, body):
        with contextlib.ExitStack() as at_a_failure:
            at_a_failure.callback(connection.close)
            every = {"Content-Type": "application/json", **dict(headers)}
            connection.request("POST", path, json.dumps(body), every)
            response = connection.getresponse()
            text = response.read().decode()
            at_a_failure.pop_all()
        if response.status != 200:
            raise FailedError(response.status, text)
        return text

    return post


def _events(text):
    return [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]


def _joined(pieces, *, stream):
    if len(pieces) != (TOKENS if stream else 1):
        raise FailedError(pieces)
    return "".join(pieces)


def _generate(post, *, stream):
    def ask():
        body = {"text_input": PROMPT, "max_tokens": TOKENS, "end_id": -1, "stream": stream}
        text = post("/v2/models/ensemble/generate" + "_stream" * stream, body)
        answers = list(map(json.loads, _events(text) if stream else [text]))
        if any("error" in each for each in answers):
            raise FailedError(answers[-1])
        return _joined([each["text_output"] for each in answers], stream=stream)

    return ask


def _infer(address, stack, *, stream):
    """A stream stays open until its last token, as with Triton's own client."""
    channel = grpc.insecure_channel(
        address, [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
    )
    stub = service_pb2_grpc.GRPCInferenceServiceStub(stack.enter_context(channel))
    request = service_pb2.ModelInferRequest(model_name="ensemble")
    for name, kind, contents in (
        ("text_input", "BYTES", {"bytes_contents": [PROMPT.encode()]}),
        ("max_tokens", "INT32", {"int_contents": [TOKENS]}),
        ("end_id", "INT32", {"int_contents": [-1]}),
        ("stream", "BOOL", {"bool_contents": [stream]}),
    ):
        request.inputs.add(name=name, datatype=kind, shape=[1, 1], contents=contents)

    def ask():
        requests, pieces = queue.SimpleQueue(), []
        requests.put(request)
        if not stream:
            requests.put(None)
        try:
            for reply in stub.ModelStreamInfer(iter(requests.get, None), timeout=waiting.TIMEOUT):
                if reply.error_message:
                    raise FailedError(reply.error_message)
                names = [each.name for each in reply.infer_response.outputs]
                raw = reply.infer_response.raw_output_contents[names.index("text_output")]
                pieces.append(raw[4:].decode())  # after its length
                if len(pieces) == TOKENS:
                    requests.put(None)
        finally:
            requests.put(None)
        return _joined(pieces, stream=stream)

    return ask


def _chat(post, model, *, stream):
    def ask():
        messages = [{"role": "user", "content": PROMPT}]
        body = {"model": model, "messages": messages, "max_tokens": TOKENS, "stream": stream}
        text = post("/v1/chat/completions", {**body, "ignore_eos": True, "temperature": 0})
        if not stream:
            return json.loads(text)["choices"][0]["message"]["content"]
        *chunks, last = _events(text)
        choices = [json.loads(each)["choices"][0] for each in chunks]
        if (last, choices[-1]["finish_reason"]) != ("[DONE]", "length"):
            raise FailedError(text[-200:])
        return "".join(each["delta"].get("content") or "" for each in choices)

    return ask
