"""Rank 0's side towards Triton: requests in, responses and statistics out."""

import json
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from .llama import Feed
from .ranks import WORLD, Rank
from .scheduler import QueueFullError, Request, Scheduler
from .text import Tokenizer

_FINAL = backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_GAUGES = {
    "nv_trt_llm_general_metrics": ("general_type", ["iteration_counter"]),
    "nv_trt_llm_request_metrics": ("request_type", ["active", "scheduled"]),
}


class Frontend:
    """Checks Triton's requests, and runs the scheduler on them in a thread."""

    def __init__(self, rank: Rank, engine: Mapping[str, Any], args: Mapping[str, str]) -> None:
        self._rank = rank
        self._engine = engine
        self._tokenizer = Tokenizer()
        self._clients = weakref.WeakValueDictionary[str, _Client]()  # by their requests' ids
        config = json.loads(args["model_config"])
        self.statistics = Statistics(args, is_exported=_exports_counter(config["parameters"]))
        batching = config.get("dynamic_batching", {})
        self._scheduler = Scheduler(
            self._step,
            slots=engine["build_config"]["max_batch_size"],
            queue_size=batching.get("default_queue_policy", {}).get("max_queue_size", 0),
        )
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def accept(self, request: Any) -> None:  # noqa: ANN401
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if "stop" in inputs and inputs["stop"].any():
            if stopped := self._clients.get(request.request_id()):
                stopped.is_stopped = True
            request.get_response_sender().send(flags=_FINAL)
            return
        streaming = "streaming" in inputs and inputs["streaming"].any()
        client = _Client(request.get_response_sender(), self._is_whole_text if streaming else None)
        if request.request_id():
            self._clients[request.request_id()] = client
        try:
            self._scheduler.submit(self._parse(inputs, client))
        except ValueError as error:
            client.refuse(str(error), backend.TritonError.INVALID_ARG)
        except QueueFullError:
            client.refuse("Exceeds maximum queue size", backend.TritonError.UNAVAILABLE)

    def close(self) -> None:
        """Finish the requests in flight, and then tell the other ranks to stop."""
        self._scheduler.close()
        self._thread.join()
        self.statistics.close()
        self._rank.dismiss()

    def _parse(self, inputs: Mapping[str, Any], client: "_Client") -> Request:
        model, limits = self._engine["pretrained_config"], self._engine["build_config"]
        if len(inputs["input_ids"]) != 1:
            raise ValueError("A request must hold exactly one prompt.")
        ids, length = inputs["input_ids"][0], inputs["input_lengths"].item()
        wanted = inputs["request_output_len"].item()
        if not 1 <= length <= len(ids):
            raise ValueError(f"The prompt is empty, or has fewer ids than input_lengths {length}.")
        if wanted < 1:
            raise ValueError(f"max_tokens (request_output_len) is {wanted} and must be 1 or more.")
        if length + wanted > limits["max_seq_len"]:
            raise ValueError(
                f"The request is too long: {length} tokens of prompt and {wanted} of answer "
                f"are more than max_seq_len {limits['max_seq_len']}."
            )
        prompt = ids[:length].tolist()
        if min(prompt) < 0 or max(prompt) >= model["vocab_size"]:
            raise ValueError(f"Token ids must be from 0 to {model['vocab_size'] - 1}.")
        end_id = inputs["end_id"].item() if "end_id" in inputs else model["eos_token_id"]
        return Request(prompt, length + wanted, end_id, client)

    def _is_whole_text(self, tokens: list[int]) -> bool:
        """Whether the tokens end on a whole character. Postprocessing sees each response alone."""
        return not self._tokenizer.decode(tokens).endswith("\N{REPLACEMENT CHARACTER}")

    def _step(self, feeds: Sequence[Feed]) -> list[int]:
        tokens = self._rank.lead(feeds)
        self.statistics.add_iteration(scheduled=len(feeds), active=len(feeds))
        return tokens

    def _run(self) -> None:
        try:
            self._scheduler.run()
        except Exception:  # noqa: BLE001
            # Without this thread Triton would stay ready and never answer.
            traceback.print_exc()
            WORLD.Abort(1)


class Statistics:
    """TensorRT-LLM's gauges. Those of requests describe the last iteration, also while idle."""

    def __init__(self, args: Mapping[str, str], *, is_exported: bool) -> None:
        self._families = []
        self._gauges: dict[str, Any] = {}
        for name, (label, values) in _GAUGES.items() if is_exported else ():
            family = backend.MetricFamily(name, "TRT LLM metrics", backend.MetricFamily.GAUGE)
            self._families.append(family)
            labels = {"model": args["model_name"], "version": args["model_version"]}
            self._gauges |= {each: family.Metric(labels={label: each, **labels}) for each in values}

    def add_iteration(self, *, scheduled: int, active: int) -> None:
        if self._gauges:
            self._gauges["active"].set(active)
            self._gauges["scheduled"].set(scheduled)
            self._gauges["iteration_counter"].increment(1)

    def close(self) -> None:
        """Drop the metrics. Triton's stub crashes on any that last until Python exits."""
        self._gauges.clear()
        self._families.clear()


def _exports_counter(parameters: Mapping[str, Any]) -> bool:
    setting: str = parameters.get("export_iteration_counter", {}).get("string_value", "true")
    if setting.lower() not in ("true", "false"):
        raise ValueError(f"export_iteration_counter is '{setting}' and must be true or false.")
    return setting.lower() == "true"


class _Client:
    def __init__(self, sender: Any, may_send: Callable[[list[int]], bool] | None) -> None:  # noqa: ANN401
        """With no `may_send`, the whole answer goes in one response."""
        self.is_stopped = False  # by another request with its id
        self._sender = sender
        self._may_send = may_send
        self._unsent: list[int] = []

    def deliver(self, token: int, *, last: bool) -> None:
        self._unsent.append(token)
        if last or (self._may_send and self._may_send(self._unsent)):
            outputs = [
                backend.Tensor("output_ids", np.array([[self._unsent]], np.int32)),
                backend.Tensor("sequence_length", np.array([[len(self._unsent)]], np.int32)),
            ]
            self._sender.send(backend.InferenceResponse(outputs), _FINAL if last else 0)
            self._unsent = []

    def hung_up(self) -> bool:
        if not (self.is_stopped or self._sender.is_cancelled()):
            return False
        self.refuse("The request was cancelled.", backend.TritonError.CANCELLED)
        return True

    def refuse(self, message: str, code: object) -> None:
        error = backend.TritonError(message, code)
        self._sender.send(backend.InferenceResponse(error=error), _FINAL)
