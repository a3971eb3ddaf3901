"""TensorRT-LLM's fatal log lines."""

import re

from trtd._causes import Cause
from trtd._servers.interface import STICKY_CUDA_ERRORS, FatalLine

# TensorRT-LLM's loggers. Releases put the rank and the module before or after the level.
_TAGS = rb"(?:\[[\w ]{2,24}\] ?){0,3}"
_PYTHON = re.compile(
    rb"(?:\[(?P<time>\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d)\] )?\[TRT-LLM\] ?%b\[E\] ?%b" % (_TAGS, _TAGS)
)
_CPP = re.compile(rb"\[TensorRT-LLM\]\[ERROR\](?:\[\d+\])? ")
_PRINTED = re.compile(rb"")

# An error in one iteration fails its requests and no more, unless it is one of these.
_STICKY_CUDA_ERROR = re.compile(rb"\w+(?: function)?: .*(?:%b)" % STICKY_CUDA_ERRORS)
_TASK_FAILED = re.compile(rb"\d+ task \[.*\] failed with exception")
# worker_main logs its exception before it raises it again.
_TRACEBACK = FatalLine(_PYTHON, b"Traceback (most recent call last):", None)

TENSORRT_LLM = (
    FatalLine(_PYTHON, b"Failed to initialize executor on rank ", Cause.MODEL_LOAD_FAILED),
    FatalLine(_PYTHON, b"Error in event loop: ", Cause.EXECUTOR_CRASHED),
    FatalLine(_PYTHON, b"Hang detected", Cause.INFERENCE_HANG),
    FatalLine(_PYTHON, b"Encountered an error in ", Cause.EXECUTOR_CRASHED, _STICKY_CUDA_ERROR),
    FatalLine(_CPP, b"Encountered an error in ", Cause.EXECUTOR_CRASHED, _STICKY_CUDA_ERROR),
    FatalLine(_PRINTED, b"MpiCommSession rank", Cause.EXECUTOR_CRASHED, _TASK_FAILED, _TRACEBACK),
    # The launcher outlives a leader node that ends too soon to be found, as on an import error.
    FatalLine(_PRINTED, b"Rank0 MGMN leader node exit code: ", None),
    FatalLine(_PRINTED, b"MPI Comm server exited before the task", None),
)
