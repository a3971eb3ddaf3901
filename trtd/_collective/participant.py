"""One host's side of the collective test: a launch like any other, of another program."""

import asyncio
import contextlib
import dataclasses
import json
import socket
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType

import msgspec
import psutil

from trtd._aio import Tasks, in_thread
from trtd._collective import mpi_program, nccl_program, pairs
from trtd._collective.messages import HostProgress, Order, RankStep
from trtd._core import actions, events
from trtd._core.incidents import Weight
from trtd._findings import Finding
from trtd._host import rdma
from trtd._launchers.interface import LauncherJob
from trtd._launchers.mpirun.launcher import MpirunJob, control_ports, data_ports
from trtd._planning.checks import rdma_rules
from trtd._planning.layout import HostPlacement
from trtd._runtime import logs
from trtd._runtime.launch import Launch
from trtd._runtime.launch_context import LaunchContext
from trtd._servers.interface import RankCommand
from trtd._spec.schema import Spec
from trtd._spec.secrets import redact
from trtd._survey.surveyor import LaunchInputs

_LEASE = 10.0  # without an order, the head has gone
_LOG_BYTES = 256 << 10


class _TestJob(MpirunJob):
    def prepare(self, secrets: Mapping[str, str]) -> None:
        """Leave the model as many ports as the test takes."""
        data_ports(self.spec.ports.mpi_data, 2 * self.placement.rank_count)
        super().prepare(secrets)

    def port_choices(self) -> range:
        """Leave the model the port that its mpirun would get."""
        (first,) = control_ports(super().port_choices(), 1)
        others = range(first - 1, self.spec.ports.mpi_control.start, -1)
        control_ports(others, 2)
        return others


class _MpiContext(LaunchContext):
    """A launch of the MPI program. It has no GPUs, and keeps its logs in /dev/shm."""

    @cached_property
    def job(self) -> LauncherJob:
        program = self.launch_inputs.programs.launcher
        return _TestJob(self.spec, self.layout, self.host, self.scratch, program)

    @property
    def placement(self) -> HostPlacement:
        """The host's placement without its GPUs, so that the keeper locks none."""
        return msgspec.structs.replace(super().placement, gpus=())

    def make_logs(self, root: Path) -> Path:
        return self.scratch.folder

    def commands(self) -> tuple[RankCommand, ...]:
        commands = super().commands()
        return tuple(dataclasses.replace(each, argv=self._argv(each.rank)) for each in commands)

    def _argv(self, rank: int) -> tuple[str, ...]:
        addresses = psutil.net_if_addrs().get(self.placement.interface or "", ())
        own = next((each.address for each in addresses if each.family == socket.AF_INET), "")
        firsts = [str(placement.first_rank) for placement in self.layout.placements]
        return "/usr/bin/env", "CUDA_VISIBLE_DEVICES=", *_python(mpi_program), own, *firsts


class _NcclContext(_MpiContext):
    """A launch of the NCCL program."""

    def _argv(self, rank: int) -> tuple[str, ...]:
        rounds = pairs.rounds(self.layout)
        settings = {
            "ordinal": rank - self.placement.first_rank,
            "pairs": [next((pair for pair in each if rank in pair), ()) for each in rounds],
            "seconds": (pairs.ALL_DEADLINE, pairs.PAIR_DEADLINE),
            "folder": str(self.scratch.folder),
            "wheel_first": self.launch_inputs.snapshot.needs.runtime != "backend",
        }
        return "/usr/bin/env", *_python(nccl_program), json.dumps(settings)


def _python(module: ModuleType) -> tuple[str, ...]:
    """Return a command that runs the module as text, which keeps its folder off the module path."""
    return "python3", "-c", Path(str(module.__file__)).read_text(encoding="utf-8")


class Participant:
    """Runs one job of the test on this host, by the head's orders. Without orders it ends."""

    def __init__(
        self, spec: Spec, host: str, launch_inputs: LaunchInputs, order: Order, tasks: Tasks
    ) -> None:
        self.generation = order.generation
        self.needs_gpus = order.nccl
        self._gpus = contextlib.ExitStack()
        self._context = (_NcclContext if order.nccl else _MpiContext)(
            spec=spec,
            host=host,
            generation=order.generation,
            layout=order.layout,
            # `env_file` may hold settings of NCCL's.
            launch_inputs=launch_inputs
            if order.nccl
            else dataclasses.replace(launch_inputs, secrets={}),
            log_root=Path(),
        )
        self._progress = HostProgress()
        self._begun: set[type] = set()
        self._launch = Launch(self._context, tasks, self._on_event, lambda _: None)
        self._lease: asyncio.TimerHandle | None = None

    @property
    def is_over(self) -> bool:
        return self._progress.released

    def use_gpus(self, locks: contextlib.ExitStack) -> None:
        """Take over the GPUs' locks, which are closed when this part's processes are gone."""
        if actions.Release in self._begun:
            locks.close()
        else:
            self._gpus = locks
            self._progress = msgspec.structs.replace(self._progress, has_gpus=True)

    def give_up_gpus(self, reason: Finding) -> None:
        """End the test and free the locks at once. The test's ranks end before a launch's."""
        self.needs_gpus = False
        self._gpus.close()
        self._progress = msgspec.structs.replace(self._progress, no_gpus=reason)
        self._once(actions.Release())

    async def obey(self, order: Order) -> HostProgress:
        if self._lease:
            self._lease.cancel()
        self._lease = asyncio.get_running_loop().call_later(_LEASE, self._once, actions.Release())
        if order.end:
            self._once(actions.Release())
        if actions.Release in self._begun or not (order.launch and self._progress.prepared):
            return self._progress
        if self._context.host == order.layout.head:
            self._once(actions.StartLauncher())
        if order.command:
            self._once(actions.RunRemoteCommand(order.command))
        steps = await in_thread(self._read_steps)
        connected = bool(steps) or not order.command or await in_thread(self._has_connected)
        has_rdma = self.needs_gpus and bool(rdma_rules.active(await in_thread(rdma.ports)))
        return msgspec.structs.replace(
            self._progress, steps=steps, connected=connected, has_rdma=has_rdma
        )

    def _once(self, action: actions.LaunchAction) -> None:
        if type(action) not in self._begun:
            self._begun.add(type(action))
            self._launch.perform(action)

    def _on_event(self, event: events.Event) -> None:
        now, changed = self._progress, msgspec.structs.replace
        match event:
            case events.Prepared():
                self._progress = changed(now, prepared=True)
            case events.Released():
                self._gpus.close()
                self._progress = changed(now, released=True)
            case events.RemoteCommandWanted(host=host, command=command):
                self._progress = changed(now, commands={**now.commands, host: command})
            case events.NotPrepared(findings=findings):
                self._progress = changed(now, faults=((Weight.CRASH, self._here(findings[0])),))
            case events.Faulted(finding=finding, weight=weight):
                self._progress = changed(now, faults=(*now.faults, (weight, self._here(finding))))

    def _here(self, finding: Finding) -> Finding:
        return msgspec.structs.replace(finding, where=self._context.host)

    def _read_steps(self) -> dict[int, tuple[RankStep, ...]]:
        steps = {}
        for rank in self._context.placement.ranks:
            lines = logs.tail(
                logs.path_of(self._context.scratch.folder, logs.rank_log(rank)), _LOG_BYTES
            )
            own = [
                line.removeprefix(mpi_program.MARK)
                for line in lines
                if line.startswith(mpi_program.MARK)
            ]
            with contextlib.suppress(msgspec.DecodeError):  # a line is still being written
                if own:
                    steps[rank] = tuple(map(self._step, own))
        return steps

    def _step(self, line: str) -> RankStep:
        step, secrets = msgspec.json.decode(line, type=RankStep), self._context.secrets
        lines = tuple(redact(each, secrets) if "WARN" in each else each for each in step.lines)
        return msgspec.structs.replace(step, lines=lines)

    def _has_connected(self) -> bool:
        """Whether MPI's daemon here has got through to mpirun."""
        folder, control = str(self._context.scratch.folder), self._context.spec.ports.mpi_control
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == folder and any(
                    each.status == psutil.CONN_ESTABLISHED
                    and each.raddr
                    and each.raddr.port in control
                    for each in process.net_connections("tcp")
                ):
                    return True
        return False
