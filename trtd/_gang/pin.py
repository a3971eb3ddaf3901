"""What a deployment has settled on serving. Members pass it on, and the newest counts.

It is never stored, so it lasts until a reload or until all members have stopped.
"""

import msgspec

from trtd._findings import Finding
from trtd._plan.placement import Pins

KEEP_VERSIONS = (
    "Keep each version in a folder of its own, and point `model_repository` at a link to it."
)
_NO_WAY_BACK = "reload-no-way-back"


class Source(msgspec.Struct, frozen=True, kw_only=True):
    """How a member that starts later finds a revision to which its own spec no longer leads."""

    repository: bytes = b""  # paths have their links resolved, and need not be UTF-8
    engines: tuple[tuple[str, bytes], ...] = ()  # by the parameter that names each
    server_args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    server_ports: tuple[int, int, int] = (0, 0, 0)  # HTTP, gRPC, metrics
    world_size: int | None = None
    mpi_model: str | None = None


class Edition(msgspec.Struct, frozen=True, kw_only=True):
    """A revision, and each host's own settings for it. A change of either is a relaunch."""

    key: str  # the revision itself, unless a reload made it
    revision: str
    pins: Pins = Pins()
    source: Source = Source()


class Pin(msgspec.Struct, frozen=True, kw_only=True):
    edition: Edition
    # The newest generation when it was made. Those numbers outlast a stop, unlike the serial.
    after: int
    serial: int = 1
    on_trial: bool = False  # it has yet to give a token
    fallback: Edition | None = None
    findings: tuple[Finding, ...] = ()  # why the last reload failed


def newer(one: Pin | None, other: Pin | None) -> Pin | None:
    if one is None or other is None:
        return one or other
    return other if _order(other) > _order(one) else one


def key(pin: Pin | None) -> str | None:
    return pin.edition.key if pin else None


def needed(pin: Pin | None) -> set[str]:
    """The keys of the editions that may yet be launched."""
    return {each.key for each in (pin.edition, pin.fallback) if each} if pin else set()


def settled(pin: Pin | None, edition: Edition, generation: int) -> Pin:
    """That generation has given a token."""
    if pin is None:
        return Pin(edition=edition, after=generation)
    if pin.edition.key != edition.key:  # a member has brought it from before a stop of the others
        return _next(pin, edition, generation)
    if pin.on_trial or any(finding.cause == _NO_WAY_BACK for finding in pin.findings):
        return _next(pin, pin.edition, generation)
    return pin


def renewed(pin: Pin, edition: Edition) -> Pin:
    """A reload has found the pinned revision again, perhaps in another place."""
    if pin.on_trial:
        return pin
    return _next(pin, msgspec.structs.replace(edition, key=pin.edition.key), pin.after)


def switched(pin: Pin | None, edition: Edition, fallback: Edition | None, generation: int) -> Pin:
    serial = pin.serial + 1 if pin else 1
    return Pin(
        edition=msgspec.structs.replace(edition, key=f"{edition.revision}.{generation}.{serial}"),
        after=max(generation, pin.after if pin else 0),
        serial=serial,
        on_trial=True,
        fallback=fallback,
    )


def way_back(pin: Pin | None) -> Edition | None:
    """One that is still on trial is none."""
    if pin is None:
        return None
    return pin.fallback if pin.on_trial else pin.edition


def given_up(pin: Pin, reasons: tuple[Finding, ...], generation: int) -> Pin:
    failed = f"Revision {pin.edition.revision} gave no token after its reload"
    if pin.fallback:
        verdict = Finding(
            cause="reload-rolled-back",
            message=f"{failed}, so the deployment has gone back to {pin.fallback.revision}.",
            remedy="Mend it or put the old one back, then run `trtctl reload`. Until then, a stop "
            "of all members would bring the failed one up.",
        )
        return _next(pin, pin.fallback, generation, (verdict, *reasons))
    verdict = Finding(
        cause=_NO_WAY_BACK,
        message=f"{failed}, and there is none to go back to.",
        remedy=f"Mend it or restore the old files, then run `trtctl reload`. {KEEP_VERSIONS}",
    )
    return _next(pin, pin.edition, pin.after, (verdict, *reasons))


def _next(pin: Pin, edition: Edition, after: int, findings: tuple[Finding, ...] = ()) -> Pin:
    return Pin(
        edition=edition, after=max(after, pin.after), serial=pin.serial + 1, findings=findings
    )


def _order(pin: Pin) -> tuple[int, int, bool, str, bool]:
    # A trial may end while the next reload is checked, and in a partition it may end in two ways.
    return pin.after, pin.serial, pin.on_trial, pin.edition.key, not pin.findings
