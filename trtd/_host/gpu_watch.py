"""Watches GPUs for fatal Xids and for getting lost, and NVML itself for calls that hang."""

import asyncio
import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Sequence

import pynvml

from trtd._aio import in_thread
from trtd._causes import Cause
from trtd._findings import Finding
from trtd._host.gpu_readings import recovery_action
from trtd._host.gpus import DECLARED
from trtd._planning.checks import gpu_rules, xids
from trtd._planning.inventory import Gpu

STALL_AFTER = 10.0
LOOK_INTERVAL = 1.0  # for a lost GPU. An Xid is reported as it comes.

_Handle = ctypes.c_void_p


async def watch(
    gpus: Sequence[Gpu],
    on_fault: Callable[[Gpu, Finding], None],
    on_stall: Callable[[Finding | None], None],
    on_look: Callable[[tuple[Finding, ...]], None] = lambda _: None,
) -> None:
    """Report each GPU's first fault, until cancelled.

    `on_look` gets the warnings about recovery actions, which the driver may set with no Xid.
    Without a driver it keeps trying in silence, since the survey reports that.
    """
    session = _Session([gpu for gpu in gpus if gpu.name != DECLARED])

    def report() -> None:
        while session.faults:
            on_fault(*session.faults.pop(0))

    async def call(step: Callable[[], None]) -> None:
        pending = in_thread(step)
        await asyncio.wait([pending], timeout=STALL_AFTER)
        if not pending.done():
            report()  # a GPU that has just been found lost may be why the next call hangs
            on_stall(_stalled())
            await asyncio.wait([pending])
            on_stall(None)
        pending.result()
        report()

    try:
        while session.healthy:
            await call(session.look)
            on_look(session.warnings)
            await call(session.wait)
    finally:
        threading.Thread(target=session.end, daemon=True).start()
    await asyncio.Event().wait()


class _Session:
    """The blocking calls to NVML. They run in a thread, one at a time."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.healthy = list(gpus)
        self.faults: list[tuple[Gpu, Finding]] = []
        self.warnings: tuple[Finding, ...] = ()
        self._handles: dict[Gpu, _Handle] = {}
        self._events: _Handle | None = None
        self._open = contextlib.ExitStack()
        self._busy = threading.Lock()
        self._ended = False

    def look(self) -> None:
        with self._busy:
            if self._ended:
                return
            try:
                self._attach()
            except pynvml.NVMLError:
                self._close()
            for gpu, handle in list(self._handles.items()):
                self._check(gpu, handle)
            found = (
                (gpu, gpu_rules.recovery(recovery_action(h))) for gpu, h in self._handles.items()
            )
            self.warnings = gpu_rules.for_gpus(
                (gpu, each.as_warning()) for gpu, each in found if each
            )

    def wait(self) -> None:
        """Wait for an Xid, for at most LOOK_INTERVAL."""
        deadline = time.monotonic() + LOOK_INTERVAL
        with self._busy:
            while not self._ended and not self.faults and (left := deadline - time.monotonic()) > 0:
                if self._events is None:
                    time.sleep(left)
                else:
                    self._take_event(left)

    def end(self) -> None:
        self._ended = True
        with self._busy:  # NVML must not be shut down under a call
            self._close()

    def _attach(self) -> None:
        if self._events is None:
            pynvml.nvmlInit()
            self._open.callback(pynvml.nvmlShutdown)
            self._events = pynvml.nvmlEventSetCreate()
            self._open.callback(pynvml.nvmlEventSetFree, self._events)
        if not (wanted := [gpu for gpu in self.healthy if gpu not in self._handles]):
            return
        handles, errors = _all_devices()
        for gpu in wanted:
            if gpu.id in handles:
                self._register(gpu, handles[gpu.id])
            elif gpu.index in errors:
                self._judge_error(gpu, errors[gpu.index])
            elif not errors:
                self._add_fault(gpu, "is lost: the driver no longer lists it", xids.REBOOT)

    def _register(self, gpu: Gpu, handle: _Handle) -> None:
        try:
            with contextlib.suppress(pynvml.NVMLError_NotSupported):  # it is still looked at
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
            self._handles[gpu] = handle
        except pynvml.NVMLError as error:
            self._judge_error(gpu, error)
            return
        # NVML does not replay an Xid from before this watch, as from while no daemon ran.
        if fatal := xids.FATAL_ACTIONS.get(recovery_action(handle)):
            self._add_fault(gpu, f"has had a fault, and the driver asks for {fatal[0]}", fatal[1])

    def _check(self, gpu: Gpu, handle: _Handle) -> None:
        try:
            pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError as error:
            self._judge_error(gpu, error)

    def _take_event(self, timeout: float) -> None:
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, int(timeout * 1000) + 1)
        except pynvml.NVMLError_Timeout:
            return
        except pynvml.NVMLError:  # it does not say which GPU is to blame; the next look finds out
            self._close()
            return
        xid = int(event.eventData)
        # Handles are compared by address, since a lost GPU no longer tells its UUID.
        for gpu, handle in list(self._handles.items()):
            if bytes(handle) == bytes(event.device):
                action = recovery_action(handle) if xids.needs_recovery_action(xid) else 0
                if verdict := xids.fatal_meaning(xid, action):
                    self._add_fault(gpu, f"reported Xid {xid}: {verdict.meaning}", verdict.remedy)

    def _judge_error(self, gpu: Gpu, error: Exception) -> None:
        if isinstance(error, pynvml.NVMLError_GpuIsLost):
            self._add_fault(
                gpu, "is lost: it has fallen off the bus or does not answer", xids.REBOOT
            )
        elif isinstance(error, pynvml.NVMLError_ResetRequired):
            self._add_fault(gpu, "cannot be used until it is reset", xids.RESET)

    def _add_fault(self, gpu: Gpu, what: str, remedy: str) -> None:
        self.healthy.remove(gpu)
        self._handles.pop(gpu, None)
        message = f"GPU {gpu.index} ({gpu.id}) {what}."
        self.faults.append(
            (gpu, Finding(cause=Cause.GPU_HARDWARE_FAULT, message=message, remedy=remedy))
        )

    def _close(self) -> None:
        self._events = None
        self._handles.clear()
        with contextlib.suppress(pynvml.NVMLError):
            self._open.close()


def _all_devices() -> tuple[dict[str, _Handle], dict[int, Exception]]:
    """Return handles by UUID, and errors by index. A look-up by UUID fails if any GPU is lost."""
    handles, errors = {}, {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            handles[pynvml.nvmlDeviceGetUUID(handle)] = handle
        except pynvml.NVMLError as error:  # one GPU's error must not hide the rest
            errors[index] = error
    return handles, errors


def _stalled() -> Finding:
    return Finding(
        cause=Cause.GPU_DRIVER_NOT_READY,
        message=f"A call to NVML has taken more than {STALL_AFTER:g} s.",
        remedy="See whether `nvidia-smi` hangs too. If so, the host needs a reboot.",
    )
