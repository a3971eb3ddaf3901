"""Reads all that NVML says of this host's GPUs."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import psutil
import pynvml

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding
from trtd._planning.checks.gpu_rules import Fabric, GpuReading, Holder
from trtd._planning.inventory import Gpu

T = TypeVar("T")
_CPU_MASK_WORDS = 64
_RECOVERY_ACTION_FIELD = 230  # older releases of pynvml have no name for it
_CLUSTER_UUID_BYTES = 16
_PEER_READ = 0  # pynvml's own constant is a tuple, which ctypes rejects
_PEERS_OK_OR_UNKNOWN = (0, 6)
_FABRIC_STATES: dict[int, Fabric] = {1: "not started", 2: "in progress", 3: "ready"}
_cpu_masks: dict[str, str] = {}  # by UUID. It is the one slow call, and its answer stays.


@dataclasses.dataclass(frozen=True)
class Readings:
    """All that one pass over NVML has read."""

    gpus: tuple[GpuReading, ...]
    unreadable: tuple[Finding, ...] = ()
    driver: str = ""


@dataclasses.dataclass
class _Driver:
    """The state of NVML, which the whole process shares."""

    is_paused: bool = False
    last: Readings | Finding | None = None  # a finding if NVML could not be opened


_driver = _Driver()


def set_paused(*, paused: bool) -> None:
    """Make `read_all` repeat its last answer, or not. An open NVML blocks a GPU's reset."""
    _driver.is_paused = paused


def forget() -> None:
    """Make the next `read_all` ask NVML, even while paused."""
    _driver.last = None


def read_all() -> Readings:
    outcome = _driver.last
    if outcome is None or not _driver.is_paused:
        try:
            outcome = _read_all()
        except pynvml.NVMLError as error:
            outcome = _no_driver(error)
        _driver.last = outcome
    if isinstance(outcome, Finding):
        raise ConditionError(outcome)
    return outcome


def _read_all() -> Readings:
    readings, handles, unreadable = [], {}, []
    with _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                readings.append(_read(index, handle))
                handles[index] = handle
            except pynvml.NVMLError_NoPermission:
                unreadable.append(_not_permitted(index))
            except pynvml.NVMLError as error:
                unreadable.append(_unreadable(index, error))
        return Readings(
            tuple(_with_peers(reading, handles) for reading in readings),
            tuple(unreadable),
            _optional(pynvml.nvmlSystemGetDriverVersion, ""),
        )


def recovery_action(handle: object) -> int:
    """Return the action that the driver asks for: 0 for none, as always before release 570."""
    try:
        (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
    except pynvml.NVMLError:
        return 0
    return int(field.value.uiVal) if field.nvmlReturn == pynvml.NVML_SUCCESS else 0


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _optional(call: Callable[..., T], default: T, *arguments: object) -> T:
    """Return the call's result, or `default` where the GPU or its driver lacks that call."""
    try:
        return call(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the latter from an old driver
        return default


def _read(index: int, handle: object) -> GpuReading:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, (), handle)
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, 0, handle)
    fabric, domain = _fabric(handle)
    gpu = Gpu(
        id=uuid,
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        memory=_memory(handle),
        cpu_mask=_optional(_cpu_mask, "0", handle, uuid),
        capability=".".join(map(str, capability)),
        exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        shares_memory=_is_numa_node(handle) or _has_no_memory(handle),
        nvlink_domain=domain,
    )
    processes: list[Any] = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, [], handle)
    *_, pending, failed = _optional(pynvml.nvmlDeviceGetRemappedRows, (0, 0, 0, 0), handle)
    used = _used(handle, processes)
    # Such a GPU's free memory is its node's free pages, so the kernel's file cache reads as used.
    unlisted = max(used - _sum_of(processes), 0) if _is_numa_node(handle) else 0
    return GpuReading(
        gpu=gpu,
        used=used - unlisted,
        cached=unlisted,
        holders=tuple(map(_holder, sorted({process.pid for process in processes}))),
        mig=_optional(pynvml.nvmlDeviceGetMigMode, [0], handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
        prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
        recovery_action=recovery_action(handle),
        remap_pending=bool(pending),
        remap_failed=bool(failed),
        fabric=fabric,
        persistent=bool(_optional(pynvml.nvmlDeviceGetPersistenceMode, 1, handle)),
    )


def _memory(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        return 0  # it shares the host's memory, or is split by MIG


def _has_no_memory(handle: object) -> bool:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return isinstance(error, pynvml.NVMLError_NotSupported)
    return False


def _used(handle: object, computing: list[Any]) -> int:
    """Return the bytes in use, with those of processes that are ending or in another container."""
    try:
        # Only the second version counts the driver's own reserve apart.
        used = int(pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used)
    except pynvml.NVMLError:
        return _sum_of(computing)
    pids = {process.pid for process in computing}
    drawing: list[Any] = _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, [], handle)
    return max(used - _sum_of([each for each in drawing if each.pid not in pids]), 0)


def _sum_of(processes: list[Any]) -> int:
    return sum(process.usedGpuMemory or 0 for process in processes)


def _is_numa_node(handle: object) -> bool:
    """Whether the kernel manages the GPU's memory, as it does by default on GH200 and GB200."""
    try:
        return int(pynvml.nvmlDeviceGetNumaNodeId(handle)) >= 0
    except (pynvml.NVMLError, AttributeError):  # older releases of pynvml lack the call
        return False


def _holder(pid: int) -> Holder:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return Holder(pid, process.name().encode(errors="replace").decode())
    return Holder(pid)


def _cpu_mask(handle: object, uuid: str) -> str:
    if uuid not in _cpu_masks:
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, _CPU_MASK_WORDS)
        _cpu_masks[uuid] = f"{sum(word << 64 * place for place, word in enumerate(words)):x}"
    return _cpu_masks[uuid]


def _fabric(handle: object) -> tuple[Fabric, str]:
    """Return the state of the GPU's NVLink fabric, and its domain. A UUID of zeros is no domain."""
    try:
        info = pynvml.c_nvmlGpuFabricInfo_t()  # the newer form is not in driver 535
        pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    except (pynvml.NVMLError, AttributeError):  # pynvml will drop this form with CUDA 14
        return "unknown", ""
    state = _FABRIC_STATES.get(info.state, "unknown")
    if state == "ready" and info.status != pynvml.NVML_SUCCESS:
        return "failed", ""
    # By its place, since older releases of pynvml cut this field short at a zero byte.
    cluster = bytes(info)[:_CLUSTER_UUID_BYTES]
    clique = getattr(info, "cliqueId", 0)  # which they lack
    return state, f"{cluster.hex()}.{clique}" if state == "ready" and any(cluster) else ""


def _with_peers(reading: GpuReading, handles: Mapping[int, object]) -> GpuReading:
    own = handles[reading.gpu.index]
    apart = tuple(
        index
        for index, other in handles.items()
        if other is not own
        if _optional(pynvml.nvmlDeviceGetP2PStatus, 0, own, other, _PEER_READ)
        not in _PEERS_OK_OR_UNKNOWN
    )
    return dataclasses.replace(reading, gpu=msgspec.structs.replace(reading.gpu, no_peers=apart))


def _no_driver(error: Exception) -> Finding:
    return Finding(
        cause=Cause.GPU_DRIVER_NOT_READY,
        message=f"NVIDIA's driver is absent or does not answer (NVML: {error}).",
        remedy="Install or repair the driver until `nvidia-smi` works. For a model that needs no "
        "GPU, set `declared_gpus` in the spec.",
    )


def _unreadable(index: int, error: Exception) -> Finding:
    return Finding(
        cause=Cause.GPU_HARDWARE_FAULT,
        severity="warning",
        message=f"GPU {index} is left out, since it cannot be read (NVML: {error}).",
        remedy="Look at it with `nvidia-smi`, and for an Xid in the kernel's log.",
    )


def _not_permitted(index: int) -> Finding:
    return Finding(
        cause=Cause.GPU_NOT_PERMITTED,
        severity="note",
        message=f"GPU {index} is left out, since this process may not open it.",
        remedy="If it is needed, check the mode of /dev/nvidia* and the cgroup's device list.",
    )
