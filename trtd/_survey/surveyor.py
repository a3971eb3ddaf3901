"""Takes this host's inventory, each part in a thread of its own and with a deadline."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import msgspec
import psutil

from trtd._aio import RepeatedCall
from trtd._causes import Cause
from trtd._findings import ConditionError, Finding, TrtdError
from trtd._host import builds, gpus, imex, network, ports
from trtd._launchers.interface import LauncherProgram
from trtd._planning.checks import versions
from trtd._planning.checks.waiver import waiving, waiving_warnings
from trtd._planning.inventory import Inventory
from trtd._planning.model_facts import Needs
from trtd._servers.registry import launcher_for, server_for
from trtd._servers.snapshot import ModelSnapshot, ServedModel
from trtd._spec.addresses import listen_address
from trtd._spec.schema import Spec
from trtd._spec.secrets import read_env_file
from trtd._survey import runtime_env, snapshots
from trtd._words import printable

T = TypeVar("T")
_DEADLINE = 10.0


@dataclass(frozen=True)
class Programs:
    """The server and the launcher, as they are installed on this host."""

    server: str
    launcher: LauncherProgram


def find_programs(spec: Spec) -> Programs:
    """Find both programs. It blocks, and a ConditionError names each one that is missing."""
    findings: list[Finding] = []
    try:
        server = server_for(spec).find_program(spec)
    except ConditionError as error:
        findings += error.findings
    try:
        launcher = launcher_for(spec).find_program(spec)
    except ConditionError as error:
        findings += error.findings
    if findings:
        raise ConditionError(*findings)
    return Programs(server, launcher)


@dataclass(frozen=True)
class LaunchInputs:
    """What a launch needs from its host's survey. It never leaves the host."""

    snapshot: ModelSnapshot
    programs: Programs
    secrets: Mapping[str, str]

    @property
    def model(self) -> ServedModel:
        return self.snapshot.model


@dataclass(frozen=True)
class SurveyResult:
    """What one survey has found."""

    inventory: Inventory
    refusal: tuple[Finding, ...]  # the errors that waiting cannot fix
    launch_inputs: LaunchInputs | None
    snapshot: ModelSnapshot | None
    model_faults: tuple[Finding, ...]  # why there is no snapshot


class Surveyor:
    """Surveys one host for one spec. Use it again, so that a call that hangs is never doubled."""

    def __init__(
        self,
        spec: Spec,
        host: str,
        *,
        in_daemon: bool = True,
        read: Callable[[], ModelSnapshot] | None = None,
        read_deadline: float = _DEADLINE,
        own_ports: Collection[int] = (),
    ) -> None:
        """Take the model from `read`, if it is given, and count `own_ports` as free."""
        self._own_ports = own_ports
        self._spec = spec
        self._host = host
        self._known = runtime_env.SurveySoFar(spec=spec, host=host, in_daemon=in_daemon)
        files = "Check the file system that holds them."
        self._model = _part(
            read or partial(snapshots.fetch if in_daemon else snapshots.read, spec),
            "Reading the model's files",
            files,
            deadline=read_deadline,
        )
        self._runtime_env = _part(
            lambda: runtime_env.look(self._known),
            "Looking at the server's libraries",
            files,
            deadline=3 * _DEADLINE,
        )
        self._programs = _part(
            lambda: find_programs(spec), "Finding the server and its launcher", files
        )
        self._secrets = _part(self._read_secrets, "Reading `env_file`", files)
        self._ports = _part(self._check_ports, "Checking the ports", "Check the host's load.")
        self._interface = _part(
            lambda: network.interface(spec, host),
            "Looking up the hosts' names",
            "Check the name service, or set `interface`.",
        )
        self._imex = _part(
            lambda: imex.look(spec, self._known.secrets), "Opening an IMEX channel", files
        )
        self._gpus = _part(
            gpus.GpuFinder(host, spec.hosts[host], spec.waive).find,
            "A call to NVML",
            "If `nvidia-smi` is slow too, start nvidia-persistenced. If it hangs, the host needs "
            "a reboot.",
            cause=Cause.GPU_DRIVER_NOT_READY,
        )

    async def survey(self, conditions: tuple[Finding, ...]) -> SurveyResult:
        """Look at the host. `conditions` are what the caller already knows to be wrong here."""
        refusal: list[Finding] = []
        findings = list(conditions)
        model_faults: list[Finding] = []

        async def attempt(part: "RepeatedCall[T]", findings: list[Finding] = findings) -> T | None:
            try:
                return await part.run()
            except TrtdError as error:
                findings.extend(error.findings)
                if not isinstance(error, ConditionError):
                    refusal.extend(error.findings)
            except (OSError, UnicodeError, psutil.Error) as error:  # no reason to end the daemon
                findings.append(_failed(error))
            return None

        snapshot, found, secrets, obstacles, interface, devices = await asyncio.gather(
            attempt(self._model, model_faults),
            attempt(self._programs),
            attempt(self._secrets),
            attempt(self._ports),
            attempt(self._interface),
            attempt(self._gpus),
        )
        findings += model_faults
        spec = self._spec
        model, needs = (snapshot.model, snapshot.needs) if snapshot else (None, Needs())
        self._known = replace(self._known, model=model, needs=needs, secrets=secrets or {})
        runtime = await attempt(self._runtime_env) or runtime_env.RuntimeEnv()
        in_domain = devices is not None and any(gpu.nvlink_domain for gpu in devices.gpus)
        channel = await attempt(self._imex) if in_domain else None
        # The parts finish in any order, and an inventory must not change with it.
        findings.sort(key=lambda finding: finding.cause)
        releases = msgspec.structs.replace(
            runtime.installation.versions,
            mpi=runtime.launcher_version,
            driver=devices.driver if devices else "",
            trtd=builds.VERSION,
        )
        judged = [*runtime.findings, *(devices.findings if devices else ())]
        if model and runtime.installation.python:
            judged += versions.of_host(model.shape, needs, releases, runtime.installation.python)
        if found:
            judged += launcher_for(spec).review_interface(spec, found.launcher, interface)
        findings += [*waiving(judged, spec.waive), *(model.findings if model else ())]
        for_head = (
            *(obstacles or ()),
            *runtime.head_findings,
            *(model.head_findings if model else ()),
        )
        inventory = Inventory(
            gpus=devices.gpus if devices else (),
            slots=spec.hosts[self._host].slots,
            interface=interface,
            shape=model.shape if model else None,
            revision=snapshot.revision if snapshot else "",
            mpi_major=found.launcher.major if found else 0,
            findings=_sendable(waiving_warnings(findings, spec.waive)),
            head_findings=_sendable(waiving(for_head, spec.waive)),
            versions=releases,
            needs=needs,
            pools=runtime.installation.pools,
            rdma=runtime.rdma,
            imex=channel or "unknown",
            waived=tuple(sorted(spec.waive)),
        )
        launch_inputs = (
            LaunchInputs(snapshot, found, secrets)
            if snapshot and found and secrets is not None
            else None
        )
        return SurveyResult(
            inventory, _sendable(refusal), launch_inputs, snapshot, _sendable(model_faults)
        )

    def _read_secrets(self) -> Mapping[str, str]:
        return read_env_file(self._spec.env_file) if self._spec.env_file else {}

    def _check_ports(self) -> tuple[Finding, ...]:
        """Return the obstacles on the head's ports. Raise if the launcher has none."""
        spec, address = self._spec, listen_address(self._spec, self._host)
        launcher_for(spec).check_ports(spec)
        obstacles = (
            ports.obstacle(address, port, purpose)
            for port, purpose in server_for(spec).ports(spec).items()
            if port not in self._own_ports
        )
        return tuple(filter(None, obstacles))


def _sendable(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(
        msgspec.structs.replace(
            each,
            where=printable(each.where),
            message=printable(each.message),
            remedy=printable(each.remedy),
        )
        for each in findings
    )


def _failed(error: Exception) -> Finding:
    return Finding(
        cause=Cause.SYSTEM_ERROR,
        message=f"A part of this host cannot be looked at: {error}.",
        remedy="Check the limits of open files and processes, and access to /proc and /sys.",
    )


def _part(
    function: Callable[[], T],
    what: str,
    remedy: str,
    cause: Cause = Cause.HOST_STALLED,
    deadline: float = _DEADLINE,
) -> RepeatedCall[T]:
    message = f"{what} has taken more than {deadline:g} s."
    return RepeatedCall(function, deadline, Finding(cause=cause, message=message, remedy=remedy))
