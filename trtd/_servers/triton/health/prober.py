"""Asks a model for one token, over a gRPC stream, which serves decoupled models too."""

import math
import struct

import grpc

from trtd._planning.model_facts import Probe, Tensor
from trtd._servers.interface import ProbeError
from trtd._servers.triton.repository import schema

_SERVICE = schema.service()
_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 1000),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # or an old generation's back-off would carry over
]
_FORMATS = {
    "BOOL": "?", "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q",
    "UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q",
    "FP16": "e", "FP32": "f", "FP64": "d", "BF16": "f",
}  # fmt: skip


class GrpcProber:
    """One gRPC channel to the server."""

    def __init__(self, address: str, port: int) -> None:
        self.endpoint = f"{address}:{port}"
        self._channel = grpc.aio.insecure_channel(self.endpoint, _CHANNEL)
        # To the server, one request and then its end is a stream like any other.
        self._infer = self._channel.unary_stream(
            _METHOD, response_deserializer=_SERVICE.ModelStreamInferResponse.FromString
        )

    async def ask(self, probe: Probe) -> None:
        """Return once a token has come, however long that takes."""
        responses = self._infer(request(probe), metadata=probe.headers)
        answered = False
        try:
            async for response in responses:
                if response.error_message:
                    raise ProbeError(response.error_message)
                answered |= any(o.name == probe.output for o in response.infer_response.outputs)
        except grpc.RpcError as error:
            raise ProbeError(error.details() or str(error.code())) from error
        finally:
            responses.cancel()
        if not answered:
            raise ProbeError(f"The answer has no {probe.output}.")

    async def close(self) -> None:
        await self._channel.close()


def request(probe: Probe, request_id: str = "") -> bytes:
    """Serialise the probe. Triton's client would make the same bytes, but only with NumPy."""
    made = _SERVICE.ModelInferRequest(model_name=probe.model, id=request_id)
    for tensor in probe.inputs:
        made.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        made.raw_input_contents.append(b"".join(_packed(tensor, each) for each in tensor.values))
    return bytes(made.SerializeToString())


def _packed(tensor: Tensor, value: float | str) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", len(data := value.encode())) + data
    try:
        data = struct.pack(f"<{_FORMATS[tensor.datatype]}", value)
    except OverflowError:
        return _packed(tensor, math.copysign(math.inf, value))
    return data[2:] if tensor.datatype == "BF16" else data
