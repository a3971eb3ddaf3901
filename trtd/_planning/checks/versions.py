"""Whether the driver, the engine and the hosts' software belong together."""

import re
from collections.abc import Iterator, Mapping

from packaging.version import InvalidVersion, Version

from trtd._causes import Cause
from trtd._findings import Finding, Severity
from trtd._planning.inventory import Inventory, Versions
from trtd._planning.layout import Layout
from trtd._planning.model_facts import Needs, Shape
from trtd._spec.hostlist import fold

_LAST_WITH_OLD_LAYOUT = (0, 9)
_FIRST_WITHOUT_ENGINES = (1, 3)
_EVERY_HOST_DOWNLOADS = (1, 1)
# The first release whose images have CUDA 13, then CUDA 12, with the oldest driver for each.
_DRIVERS = (((1, 0, 3), 13, 580), ((0,), 12, 525))
_SHARED = {
    "mpi": (Cause.MPI_VERSION_MISMATCH, "Open MPI"),
    "triton": (Cause.TRITON_VERSION_MISMATCH, "Triton"),
    "tensorrt_llm": (Cause.TENSORRT_LLM_VERSION_MISMATCH, "tensorrt_llm"),
    "vllm": (Cause.VLLM_VERSION_MISMATCH, "vLLM"),
}
# The ranks of these servers send each other Python objects, which only the same release can read.
_OF_SERVERS = {"trtllm-serve": "tensorrt_llm", "vllm": "vllm"}


def of_host(shape: Shape, needs: Needs, versions: Versions, python: str) -> Iterator[Finding]:
    """Check a host's TensorRT-LLM against the engine and the driver.

    `python` names the server's Python, for messages.
    """
    if needs.runtime == "none":
        return
    installed = versions.tensorrt_llm
    if not installed:
        yield _not_installed(needs, python)
    elif needs.has_engine:
        yield from _engine(shape, installed, python)
    if _release(installed):
        yield from _driver(installed, versions.driver)


def across_hosts(inventories: Mapping[str, Inventory]) -> Iterator[Finding]:
    """Warn of releases that differ between hosts. They often work together anyway."""
    return _differing(inventories, _SHARED)


def of_server(inventory: Inventory) -> str:
    """Return the release that all hosts of a layout must share. Empty if any will do."""
    field = _OF_SERVERS.get(inventory.shape.kind) if inventory.shape else None
    if field is None or _SHARED[field][0] in inventory.waived:
        return ""
    release: str = getattr(inventory.versions, field)
    return release.partition("+")[0]  # the rest names a build of the same code


def other_server(ours: Mapping[str, Inventory], theirs: Mapping[str, Inventory]) -> Finding | None:
    """Return an error if two groups of hosts are known to have different releases of the server."""
    one, other = (max(group.values(), key=of_server) for group in (ours, theirs))
    here, there = of_server(other), of_server(one)
    if not (one.shape and one.shape == other.shape and here and there) or here == there:
        return None
    cause, program = _SHARED[_OF_SERVERS[one.shape.kind]]
    return Finding(
        cause=cause,
        where=fold(theirs),
        message=f"This host has {program} {here}, but {there} is on {fold(ours)}.",
        remedy=f"Install the same {program} on every host.",
    )


def hub_download(layout: Layout, inventory: Inventory) -> Iterator[Finding]:
    """Warn if only the head would download the model. The hosts may share a cache, though."""
    installed = inventory.versions.tensorrt_llm
    is_old = (_release(installed) or _EVERY_HOST_DOWNLOADS) < _EVERY_HOST_DOWNLOADS
    if inventory.needs.from_hub and len(layout.placements) > 1 and is_old:
        yield Finding(
            cause=Cause.MODEL_PATH_MISSING,
            severity="warning",
            message=f"model.yaml names a model on the hub, and tensorrt_llm {installed} downloads "
            "it on the head only. The other hosts find no weights, unless they share its cache.",
            remedy="Download it to the same path on every host and set `model` to that path, or "
            "set HF_HOME in the spec's [env] to a shared folder.",
        )


def of_trtd(versions: Mapping[str, str | None]) -> Iterator[Finding]:
    remedy = "Install the same trtd on every host, and run `trtctl restart-daemon`."
    return _minorities(versions, Cause.TRTD_VERSION_MISMATCH, "trtd", remedy)


def _differing(
    inventories: Mapping[str, Inventory], programs: Mapping[str, tuple[Cause, str]]
) -> Iterator[Finding]:
    seen = {host: each.versions for host, each in inventories.items() if not each.assumed_like}
    for field, (cause, program) in programs.items():
        versions = {host: getattr(each, field) for host, each in seen.items()}
        remedy = f"Install the same {program} on every host."
        yield from _minorities(versions, cause, program, remedy)


def _minorities(
    versions: Mapping[str, str | None], cause: Cause, program: str, remedy: str
) -> Iterator[Finding]:
    """Yield a finding for each version of a program other than the one that most hosts have."""
    hosts: dict[str, list[str]] = {}
    for host, version in versions.items():
        if version:
            hosts.setdefault(version, []).append(host)
    by_number = sorted(hosts, key=lambda version: -len(hosts[version]))
    for version in by_number[1:]:
        yield Finding(
            cause=cause,
            severity="warning",
            where=fold(hosts[version]),
            message=f"This host has {program} {version}, but {by_number[0]} is on "
            f"{fold(hosts[by_number[0]])}.",
            remedy=remedy,
        )


def _engine(shape: Shape, installed: str, python: str) -> Iterator[Finding]:
    has, release = f"{python} has tensorrt_llm {installed}", _release(installed)
    remedy = "Build and serve with the same image: rebuild the engine, or change the server."
    severity: Severity = "error"
    if shape.version and _are_equal(shape.version, installed):
        return
    if _lacks_engines(installed):
        message = f"The model is a prebuilt engine, and {has}: engines are gone from 1.3 on."
        remedy = "Serve it with the release that built it, or move to the LLM API."
        severity = "warning" if release == shape.release else "error"
    elif shape.version is None:
        message = f"The engine's config.json has the old layout, with no version, and {has}."
        severity = "warning" if release and release > _LAST_WITH_OLD_LAYOUT else "note"
        remedy = f"If the load fails with 'd == a + length', the releases differ. {remedy}"
    else:
        message = f"The engine was built by TensorRT-LLM {shape.version}, and {has}."
        if release in (None, shape.release):
            message += " Releases so close may load each other's engines, but often do not."
            severity = "warning"
    yield Finding(
        cause=Cause.ENGINE_VERSION_MISMATCH, severity=severity, message=message, remedy=remedy
    )


def _not_installed(needs: Needs, python: str) -> Finding:
    if needs.runtime == "backend":  # some images hold the backend's libraries and no wheel
        return Finding(
            cause=Cause.TENSORRT_LLM_VERSION_UNKNOWN,
            severity="note",
            message=f"The backend's release is unknown, since {python} has no tensorrt_llm.",
            remedy="See to it that the engine was built by the backend's own release.",
        )
    return Finding(
        cause=Cause.BACKEND_LIBRARY_BROKEN,
        severity="warning",  # the model's code may find it in a place of its own
        message=f"The model imports tensorrt_llm, and {python} has none installed.",
        remedy="Install it there, or put the right python3 first on PATH in the spec's [env].",
    )


def _lacks_engines(version: str) -> bool:
    """Whether the release is known to have no engine backend. Candidates of 1.3.0 may have one."""
    is_candidate = re.match(r"1\.3\.0\.?(rc|dev)", version)
    return not is_candidate and (_release(version) or ()) >= _FIRST_WITHOUT_ENGINES


def _driver(installed: str, driver: str) -> Iterator[Finding]:
    release = tuple(map(int, re.findall(r"[0-9]{1,4}", re.split(r"[^0-9.]", installed)[0])))
    cuda, oldest = next((cuda, oldest) for first, cuda, oldest in _DRIVERS if release >= first)
    if (found := _release(driver)) and found[0] < oldest:
        yield Finding(
            cause=Cause.GPU_DRIVER_NOT_READY,
            severity="warning",
            message=f"The driver is {driver}, and tensorrt_llm {installed} usually comes with "
            f"CUDA {cuda}, which needs {oldest} or later.",
            remedy="Upgrade the driver, unless CUDA's forward compatibility package is in use.",
        )


def _release(version: str) -> tuple[int, int] | None:
    found = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", version)
    return (int(found[1]), int(found[2])) if found else None


def _are_equal(one: str, other: str) -> bool:
    try:
        return Version(Version(one).public) == Version(Version(other).public)
    except InvalidVersion:
        return one == other
