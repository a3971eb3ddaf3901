"""Asks a model for one token, over a gRPC stream, which serves decoupled models too."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc.aio as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from trtd._health.errors import ProbeError
from trtd._model.facts import Probe, Tensor

_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 1000),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # or an old generation's back-off would carry over
]


class Prober:
    def __init__(self, address: str, port: int, probe: Probe) -> None:
        self._probe = probe
        self._client = triton.InferenceServerClient(f"{address}:{port}", channel_args=_CHANNEL)

    async def ask(self) -> None:
        """Returns once a token has come, however long that takes."""
        responses = self._client.stream_infer(self._request())
        answered = False
        try:
            async for result, error in responses:
                if error:
                    raise ProbeError(error.message())
                answered |= result.get_output(self._probe.output) is not None
        except InferenceServerException as error:
            raise ProbeError(error.message()) from error
        except grpc.RpcError as error:  # the client lets a lost connection through as it is
            raise ProbeError(error.details() or str(error.code())) from error
        finally:
            responses.cancel()
        if not answered:
            raise ProbeError(f"The answer has no {self._probe.output}.")

    async def close(self) -> None:
        await self._client.close()

    async def _request(self) -> AsyncIterator[dict[str, Any]]:
        inputs = [_input(tensor) for tensor in self._probe.inputs]
        yield {"model_name": self._probe.model, "inputs": inputs}


def _input(tensor: Tensor) -> Any:  # noqa: ANN401
    values = np.array(tensor.values, dtype=triton_to_np_dtype(tensor.datatype))
    made = triton.InferInput(tensor.name, list(tensor.shape), tensor.datatype)
    made.set_data_from_numpy(values.reshape(tensor.shape))
    return made
