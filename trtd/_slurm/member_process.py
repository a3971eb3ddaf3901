"""Runs a task's member, watches its status, and cleans up after it."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from trtd._aio import Tasks, in_thread
from trtd._daemon import records
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._daemon.protocol import Status
from trtd._findings import TrtdError
from trtd._host import folders
from trtd._planning.names import SHARED_MEMORY, member_prefix
from trtd._runtime import keeper
from trtd._slurm import policy
from trtd._slurm.allocation import Allocation
from trtd._spec.schema import Spec
from trtd._supervisor import programs

LOG_FILE = "trtd.log"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class MemberExit:
    """How a member ended."""

    how: str  # completes "This node's trtd ..."
    record: records.ExitRecord | None = None  # if it refused or failed, and could say so


class MemberProcess:
    """The supervisor of one node, which restarts that node's daemon itself."""

    def __init__(
        self, spec: Spec, allocation: Allocation, on_status: Callable[[Status], None], tasks: Tasks
    ) -> None:
        self._tasks = tasks
        self._spec, self._node, self._on_status = spec, allocation.node, on_status
        self.folder = folders.exit_folder(spec.path, self._node)
        self._env = dict(os.environ)
        if not allocation.has_gpus and spec.hosts[self._node].gpus is None:
            self._env["CUDA_VISIBLE_DEVICES"] = ""  # those of this node may be other jobs'
        self._was_frozen = False
        self._before = set(_triton_folders())

    async def run(self, stop: asyncio.Event) -> MemberExit:
        """Run the member to its end. Setting `stop` sends it SIGTERM."""
        try:
            # Not the usual folder, which would stay on the node. A socket's path must be short.
            with tempfile.TemporaryDirectory(
                prefix=f"trtd-job{self._spec.job}-", dir="/tmp", ignore_cleanup_errors=True
            ) as sockets:
                code = await self._run_process(Path(sockets), stop)
        except OSError as error:  # such as a full /tmp, which the other nodes may well outlive
            return MemberExit(f"could not be started ({error})")
        with self._tasks.reporting():
            await in_thread(self._clean_up)
        if self._was_frozen:
            return MemberExit("was frozen, and has been killed")
        if code < 0:
            return MemberExit(f"was killed by signal {-code}")
        return MemberExit(
            f"exited with status {code}", await in_thread(self._record) if code else None
        )

    def _record(self) -> records.ExitRecord | None:
        with contextlib.suppress(OSError, ValueError):
            return records.read(self.folder / records.EXIT_FILE, records.ExitRecord)
        return None

    async def _run_process(self, sockets: Path, stop: asyncio.Event) -> int:
        output = await in_thread(self._open_log)
        try:
            process = await asyncio.create_subprocess_exec(
                *_trtd(),
                *("run", f"--host={self._node}", self._spec.path),
                env={**self._env, folders.RUNTIME_VARIABLE: str(sockets)},
                cwd="/",  # or a folder named trtd beside the spec would be imported
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=_stop_with_parent(),
            )
        finally:
            os.close(output)
        name = folders.socket_pattern(self._spec.name, self._spec.path, self._node)
        helpers = [
            self._tasks.supervise(lambda: self._watch(process, ControlClient(sockets / name))),
            self._tasks.supervise(lambda: _terminate_on(stop, process)),
        ]
        try:
            return await process.wait()
        finally:
            for helper in helpers:
                helper.cancel()

    def _open_log(self) -> int:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / records.EXIT_FILE).unlink(missing_ok=True)
            return os.open(self.folder / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        return os.dup(sys.stderr.fileno())  # a full disk must not keep the daemon down

    async def _watch(self, process: asyncio.subprocess.Process, client: ControlClient) -> None:
        silence = 0.0
        while not policy.is_frozen(silence, self._spec.timeouts.host):
            await asyncio.sleep(_POLL_SECONDS)
            asked = time.monotonic()
            try:
                self._on_status(await in_thread(client.status))
            except NoDaemonError:  # it is starting, or ending
                continue
            except TrtdError:
                silence += policy.counted(time.monotonic() - asked) + _POLL_SECONDS
            else:
                silence = 0.0
        self._was_frozen = True
        with contextlib.suppress(ProcessLookupError):
            process.kill()

    def _clean_up(self) -> None:
        """End the processes and remove the files that a killed supervisor has left."""
        # This task's own session has the Slurm commands that it runs, such as scancel.
        keeper.end_children(spared_session=os.getsid(0))
        for prefix in (member_prefix, folders.run_folder_prefix):
            keeper.remove_files(str(SHARED_MEMORY / prefix(self._spec.path, self._node)))
        # Nothing says whose they are, so only empty ones go, and only if no server could own them.
        new = set(_triton_folders()) - self._before
        if all(each.info["name"] != "tritonserver" for each in _own_processes()):
            for folder in new:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def _trtd() -> list[str]:
    """Return the command by which this task was called, so that an upgrade follows its links."""
    if program := programs.started_by():
        return [program]
    return [sys.executable, *["-I"] * sys.flags.isolated, "-m", "trtd._cli.start"]


def _triton_folders() -> list[Path]:
    """Return the folders that Triton's Python backend makes whatever TMPDIR says."""
    return folders.matches(Path("/tmp"), "python_env_??????")


def _own_processes() -> list[psutil.Process]:
    everyone = psutil.process_iter(["name", "uids"])
    return [each for each in everyone if each.info["uids"] and os.geteuid() in each.info["uids"]]


async def _terminate_on(stop: asyncio.Event, process: asyncio.subprocess.Process) -> None:
    await stop.wait()
    with contextlib.suppress(ProcessLookupError):
        process.terminate()


def _stop_with_parent() -> Callable[[], None]:
    """Return a hook that has the child get SIGTERM when this task dies.

    Where Slurm follows parent links, it loses the member of a task that was killed.
    """
    prctl = ctypes.CDLL(None).prctl  # looked up before the fork, after which no lock is safe
    return lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
