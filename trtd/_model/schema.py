"""Triton's schema of config.pbtxt, from its client library.

Importing that package would load gRPC and NumPy too, which only the probe needs. They double the
memory of a member and the time of a check. So the one generated module is loaded by itself.
"""

import importlib.util
from importlib.machinery import PathFinder

import tritonclient

_spec = PathFinder.find_spec("model_config_pb2", [f"{each}/grpc" for each in tritonclient.__path__])
assert _spec
assert _spec.loader
_generated = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_generated)

DataType = _generated.DataType
ModelConfig = _generated.ModelConfig
ModelInput = _generated.ModelInput
ModelInstanceGroup = _generated.ModelInstanceGroup
