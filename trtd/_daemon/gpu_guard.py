"""Watches this host's GPUs for the daemon, and turns what NVML says of them into events."""

import asyncio
import time
from collections.abc import Callable, Iterable

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core import events
from trtd._core.member.state import Member
from trtd._daemon.store import Warn
from trtd._findings import Finding, errors
from trtd._host import gpu_readings, gpu_watch
from trtd._host.gpus import DECLARED
from trtd._planning.checks import gpu_rules
from trtd._planning.inventory import Gpu
from trtd._spec.schema import Spec

# The message is stored as the quarantine's reason, which tells it from a GPU's own fault.
DRIVER_HUNG = Finding(
    cause=Cause.GPU_HARDWARE_FAULT,
    message="The driver has stopped answering: a call to NVML never returned.",
    remedy="See whether `nvidia-smi` hangs too. If so, the host needs a reboot. The quarantine "
    "ends by itself when NVML answers.",
)
_RELEASED = Finding(
    cause=Cause.NVML_RELEASED,
    severity="note",
    message="trtd has closed NVML here, so that a GPU can be reset or the driver reloaded. The "
    "GPUs are shown as they were last read.",
    remedy="Afterwards, run `trtctl quarantine clear` or `trtctl resume`.",
)


class GpuGuard:
    """Keeps a watch on the GPUs in use, and closes NVML while one awaits repair."""

    def __init__(self, tasks: Tasks, emit: Callable[[events.Event], None], warn: Warn) -> None:
        self._tasks = tasks
        self._emit = emit
        self._warn = warn
        self._gpus: dict[str, Gpu] = {}  # those that are watched
        self._watching: asyncio.Task[None] | None = None
        self._recoveries: tuple[Finding, ...] = ()
        self._stalled_since: float | None = None
        self._behind_hung_driver: set[str] = set()

    def observe(self, member: Member, spec: Spec, of_copies: Iterable[Member] = ()) -> None:
        """Follow the member's state. Call it after every change, and so at least once a tick."""
        self._behind_hung_driver = _quarantined(member) - _faulty(member)
        gpus = member.inventory.gpus if member.inventory else ()
        if awaits_repair(member):
            self._restart_watch({})
        else:
            faulty = _faulty(member)
            self._add(gpu for gpu in gpus if gpu.id not in faulty and gpu.name != DECLARED)
        is_paused = may_stop_reading(member)
        gpu_readings.set_paused(paused=is_paused)
        # Last, since each event calls this again with a newer state.
        if self._stalled_since is None:
            self._lift(gpu.id for gpu in gpus if member.is_fresh)
        elif any(
            is_driver_to_blame(each, spec, time.monotonic() - self._stalled_since)
            for each in (member, *of_copies)
        ):
            self._quarantine_all()
        is_real = any(gpu.name != DECLARED for gpu in gpus)
        self._warn(Cause.NVML_RELEASED, _RELEASED if is_paused and is_real else None)
        # Without ranks, the surveys report these.
        self._warn("gpu-recovery", *(self._recoveries if member.grant else ()))

    def _add(self, gpus: Iterable[Gpu]) -> None:
        """Watch these too. A GPU that leaves the inventory stays, so that its loss is found."""
        self._restart_watch({gpu.id: gpu for gpu in gpus} | self._gpus)

    def _restart_watch(self, gpus: dict[str, Gpu]) -> None:
        if gpus == self._gpus and bool(gpus) == bool(self._watching):
            return
        if self._watching:
            self._watching.cancel()
        self._gpus = gpus
        self._watching = self._tasks.supervise(self._watch) if gpus else None

    async def _watch(self) -> None:
        try:
            await gpu_watch.watch(
                list(self._gpus.values()), self._on_fault, self._on_stall, self._on_look
            )
        finally:
            self._recoveries = ()
            self._on_stall(None)

    def _on_fault(self, gpu: Gpu, finding: Finding) -> None:
        self._lift([gpu.id])  # or this fault would be forgotten when the driver answers again
        self._gpus.pop(gpu.id, None)  # so that it is watched anew once it is cleared
        self._emit(events.GpuFailed(gpu, finding))

    def _on_look(self, warnings: tuple[Finding, ...]) -> None:
        self._recoveries = warnings

    def _on_stall(self, stall: Finding | None) -> None:
        self._stalled_since = time.monotonic() if stall else None
        self._warn("nvml", stall and stall.as_warning())

    def _quarantine_all(self) -> None:
        """Quarantine every watched GPU, since NVML does not say which one holds up the driver."""
        for gpu in list(self._gpus.values()):
            if gpu.id not in self._behind_hung_driver:
                self._behind_hung_driver.add(gpu.id)
                self._emit(events.GpuFailed(gpu, DRIVER_HUNG))

    def _lift(self, ids: Iterable[str]) -> None:
        if lifted := self._behind_hung_driver.intersection(ids):
            self._behind_hung_driver -= lifted
            self._emit(events.QuarantineCleared(tuple(sorted(lifted))))


def is_driver_to_blame(member: Member, spec: Spec, stalled_for: float) -> bool:
    """Whether a call to NVML hangs under the ranks of a model that makes no progress either.

    NVML alone proves nothing: it is slow on a busy host, and during a load.
    """
    grant = member.grant
    if grant is None or not member.launched:
        return False
    if grant.step == "examine":  # the head has found the model hung
        return True
    is_stalled = member.view is not None and member.view.state == "stalled"
    limit = spec.timeouts.until_hung(counts_iterations=grant.counts_iterations)
    return is_stalled and stalled_for >= limit


def awaits_repair(member: Member) -> bool:
    """Whether someone may be about to reset a GPU here, which any open NVML session prevents."""
    return member.is_idle and (member.persistent.drained or bool(_faulty(member)))


def may_stop_reading(member: Member) -> bool:
    """Whether surveys may do without NVML: a repair is due, and no plan waits for other GPUs."""
    offer = member.offer
    if offer is None or not (awaits_repair(member) and member.is_fresh):
        return False
    if member.persistent.drained:  # but not before the driver has freed its last ranks' memory
        return not any(gpu.held and not gpu.holders for gpu in offer.gpus)
    return not (
        gpu_rules.held(offer.gpus)
        or any(each.cause == Cause.GPU_DRIVER_NOT_READY for each in errors(offer.findings))
        or any(gpu.exclusive for gpu in offer.gpus)
        or any(
            each.cause in (Cause.GPU_RECOVERING, Cause.GPU_NOT_PERMITTED) for each in offer.findings
        )
    )


def _quarantined(member: Member) -> set[str]:
    return {each.id for each in member.persistent.quarantine}


def _faulty(member: Member) -> set[str]:
    return {each.id for each in member.persistent.quarantine if each.reason != DRIVER_HUNG.message}
