"""A stand-in for Triton's gRPC service, before models with NVIDIA's inputs."""

import contextlib
import threading
from concurrent import futures

import grpc
import numpy as np
from tritonclient import utils
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

from tests.hosts import waiting

HOLD = object()  # among the responses: wait for `go_on`
AWAIT_CLOSE = object()  # wait until the client cancels the call
BREAK = (grpc.StatusCode.UNAVAILABLE, "Socket closed")  # as from a killed server

_SAMPLING = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty")
_TYPES = {  # by a part of the input's name. With FP64, each number arrives as it was
    "STRING": ("text", "words", "stop"),
    "BOOL": ("stream", "exclude", "return"),
    "UINT64": ("seed",),
    "INT32": ("tokens", "_id", "top_k"),
    "FP64": ("",),
}


def config(name, required, optional, *, decoupled=True, **parameters):
    def described(each):
        kind = next(kind for kind, parts in _TYPES.items() if any(p in each for p in parts))
        dims = [-1 if "words" in each else 1]
        return {
            "name": each,
            "optional": each in optional,
            "data_type": f"TYPE_{kind}",
            "dims": dims,
        }

    return model_config_pb2.ModelConfig(
        name=name,
        max_batch_size=8,
        input=[described(each) for each in (*required, *optional)],
        model_transaction_policy={"decoupled": decoupled},
        parameters={key: {"string_value": value} for key, value in parameters.items()},
    )


def ensemble(name="ensemble", **settings):
    optional = ("bad_words", "stop_words", "exclude_input_in_output", "end_id", "stream")
    optional += (*_SAMPLING, "repetition_penalty", "random_seed")
    return config(name, ("text_input", "max_tokens"), optional, **settings)


def oldest_ensemble():
    return config("ensemble", ("text_input", "max_tokens", "bad_words", "stop_words"), ("stream",))


def llm_api():
    names = (*_SAMPLING, "max_tokens", "stop", "seed", "exclude_input_from_output")
    optional = ("streaming", "return_finish_reason", *(f"sampling_param_{n}" for n in names))
    return config("tensorrt_llm", ("text_input",), optional)


class StandInTriton(service_pb2_grpc.GRPCInferenceServiceServicer):
    endpoint = None

    def serve(self, *configs, says=("One", " two")):
        """`says` has texts, outputs by name, the steps above, and errors: a status with words."""
        self.configs = {each.name: each for each in configs}
        self.says, self.asked = says, []
        self.go_on, self.was_closed = threading.Event(), threading.Event()

    def ModelConfig(self, request, context):  # noqa: N802
        if request.name not in self.configs:
            context.abort(grpc.StatusCode.NOT_FOUND, f"Request for unknown model: {request.name}")
        return service_pb2.ModelConfigResponse(config=self.configs[request.name])

    def ModelStreamInfer(self, requests, context):  # noqa: N802
        (request,), says = requests, self.says
        values = dict(map(_value, request.inputs, request.raw_input_contents))
        if AWAIT_CLOSE in says:  # gRPC drops this generator if a cancel comes before that step
            context.add_callback(self.was_closed.set)
        self.asked.append((request.model_name, values))
        is_stream = values.get("stream") or values.get("streaming")
        if not is_stream and all(isinstance(each, str) for each in says):
            says = ["".join(says)]
        for each in says:
            if each is HOLD:
                self.go_on.wait(waiting.TIMEOUT)
            elif each is AWAIT_CLOSE:
                waiting.until(lambda: not context.is_active(), "the client to cancel")
            elif isinstance(each, tuple) and each[0] is None:  # as before 24.08
                yield service_pb2.ModelStreamInferResponse(error_message=each[1])
            elif isinstance(each, tuple):
                context.abort(*each)
            else:
                yield _response({"text_output": each} if isinstance(each, str) else each)


@contextlib.contextmanager
def running():
    triton, server = StandInTriton(), grpc.server(futures.ThreadPoolExecutor(4))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(triton, server)
    triton.endpoint = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    triton.serve(ensemble())
    server.start()
    try:
        yield triton
    finally:
        triton.go_on.set()
        server.stop(None).wait()


def _value(tensor, data):
    """The input's name, and its one value, or its list of words."""
    if tensor.datatype == "BYTES":
        values = [each.decode() for each in utils.deserialize_bytes_tensor(data)]
    else:
        values = np.frombuffer(data, utils.triton_to_np_dtype(tensor.datatype)).tolist()
    assert list(tensor.shape) == [1, len(values)]
    return tensor.name, values if "words" in tensor.name else values[0]


def _response(texts):
    arrays = (np.array([each.encode()], object) for each in texts.values())
    answer = service_pb2.ModelInferResponse(
        outputs=[{"name": name, "datatype": "BYTES", "shape": [1]} for name in texts],
        raw_output_contents=[utils.serialize_byte_tensor(each).item() for each in arrays],
    )
    return service_pb2.ModelStreamInferResponse(infer_response=answer)
