"""The daemon's end of a keeper, which holds the GPUs' locks and parents all the processes."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from trtd._aio import in_thread
from trtd._causes import Cause
from trtd._findings import ConditionError, Finding
from trtd._host import gpus, locks, pidfd, procfs
from trtd._host.process import Process
from trtd._planning.names import SHARED_MEMORY, member_prefix
from trtd._runtime import first_death, keeper, keeper_reports
from trtd._runtime.keeper_channel import Channel, Message
from trtd._runtime.launch_context import LaunchContext

_SESSION_INTERVAL = 0.02


class KeeperConnection:
    """A channel to a keeper, driven by the event loop."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if no keeper listens there."""
        self._channel = Channel(socket.socket(socket.AF_UNIX))
        try:
            self._channel.socket.connect(os.fspath(path))
        except OSError:
            self._channel.close()
            raise
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._loop.add_reader(self._channel.socket, self._read)

    @property
    def socket(self) -> socket.socket:
        return self._channel.socket

    def send(self, kind: str, descriptors: Sequence[int] = (), /, **fields: object) -> None:
        self._channel.send({"type": kind, **fields}, descriptors)
        if self._channel.has_unsent:
            self._loop.add_writer(self._channel.socket, self._flush)

    async def receive(self) -> Message | None:
        """Return the next message, or None once the connection has ended."""
        return None if self._channel.is_closed and self._inbox.empty() else await self._inbox.get()

    def close(self) -> None:
        if not self._channel.is_closed:
            self._loop.remove_reader(self._channel.socket)
            self._loop.remove_writer(self._channel.socket)
            self._channel.close()
            self._inbox.put_nowait(None)

    def _read(self) -> None:
        with contextlib.suppress(ValueError):
            if (messages := self._channel.receive()) is not None:
                for message in messages:
                    self._inbox.put_nowait(message)
                return
        self.close()

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.has_unsent:
            self._loop.remove_writer(self._channel.socket)


class KeeperClient:
    """Starts a keeper or attaches to one, talks to it, and ends it."""

    def __init__(self, context: LaunchContext) -> None:
        self._context = context
        self._prefix = str(SHARED_MEMORY / context.scratch.prefix)
        self._locks = contextlib.ExitStack()
        self._child: subprocess.Popen[bytes] | None = None  # if this daemon has started it
        self._process: Process | None = None
        self._connection: KeeperConnection | None = None
        self._exit_code: int | None = None

    def start(self, lease: float) -> None:
        """Lock the GPUs, and start a keeper that inherits the locks. Raises ConditionError."""
        held, path = self._lock_gpus(), Path(self._prefix + keeper.SOCKET)
        try:
            with contextlib.ExitStack() as passed:
                if supervisor := self._context.supervisor:
                    lifeline = supervisor.lifeline
                else:
                    passed.callback(os.close, lifeline := pidfd.of(os.getpid()))
                descriptors = [passed.enter_context(listening(path)).fileno(), lifeline, *held]
                arguments = self._prefix, *map(str, (lease, *descriptors))
                self._child = subprocess.Popen(
                    (sys.executable, "-IS", keeper.__file__, *arguments),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C is for the daemon, which drains first
                    cwd="/",
                )
                process = Process(self._child.pid, pidfd.of(self._child.pid))
                self.attach(KeeperConnection(path), process)
        except OSError as error:
            raise ConditionError(
                Finding(
                    cause=Cause.LAUNCH_FAILED,
                    message=f"No process can be started: {error.strerror}.",
                    remedy="Check the host's memory and limits, and the room in /dev/shm.",
                )
            ) from error

    def attach(self, connection: KeeperConnection, process: Process) -> None:
        def note_exit() -> None:
            self._exit_code = process.exit_code()

        self._connection, self._process = connection, process
        process.on_exit(note_exit)
        connection.send("attach")

    def send(self, kind: str, descriptors: Sequence[int] = (), /, **fields: object) -> None:
        """Give an order. `keeper_service.py` has them all."""
        if self._connection:
            self._connection.send(kind, descriptors, **fields)

    def open(self, ranks: Sequence[Mapping[str, object]], manifest: Mapping[str, object]) -> None:
        """Have the keeper serve the launcher and the wrappers. From now on it can be attached."""
        scratch, supervisor, journal = self._context.scratch, self._context.supervisor, None
        if supervisor and supervisor.run_folder:
            journal = str(first_death.journal_path(supervisor.run_folder, scratch))
        with listening(scratch.socket) as listener:
            self.send("open", [listener.fileno()], ranks=ranks, manifest=manifest, journal=journal)

    async def reports(self) -> AsyncIterator[keeper_reports.Report]:
        """Yield all that the keeper reports, from its start until its end."""
        while self._connection and (message := await self._connection.receive()):
            if report := keeper_reports.read(message):
                yield report

    async def exit_code(self) -> int | None:
        """Return the keeper's exit code once it has ended. An inherited keeper's may be lost."""
        if self._process:
            await self._process.exited.wait()
        return self._exit_code

    async def end(self) -> None:
        """Return once every process and file of the generation is gone."""
        if process := self._process:
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGCONT)  # if it has been stopped, it would never end
            if await self.exit_code() != 0:
                await _end_session(process.pid)
        if self._child:
            self._child.poll()
        await in_thread(lambda: keeper.remove_files(self._prefix))
        self._locks.close()

    def close(self) -> None:
        """Let go of the keeper, which runs on unless it has been ended."""
        self._locks.close()
        if self._connection:
            self._connection.close()
        if process := self._process:
            self._process = None
            process.close()

    def _lock_gpus(self) -> list[int]:
        context, descriptors = self._context, []
        for gpu in context.placement.gpus:
            lock = locks.borrow(gpus.lock_name(context.host, context.spec.hosts[context.host], gpu))
            if lock is None:
                raise ConditionError(
                    Finding(
                        cause=Cause.GPU_TAKEN,
                        message=f"Another deployment has just taken GPU {gpu.index}.",
                        remedy="Give each deployment its own `gpus`.",
                    )
                )
            descriptors.append(self._locks.enter_context(lock).fileno())
        if descriptors and (own := locks.acquire(_ranks_lock(context.spec.path, context.host))):
            descriptors.append(self._locks.enter_context(own).fileno())
        return descriptors


def listening(path: Path) -> socket.socket:
    """Return a socket that listens for this user alone. Raises OSError."""
    with socket.socket(socket.AF_UNIX) as listener:
        os.fchmod(listener.fileno(), 0o600)  # Linux gives this mode to the file that `bind` makes
        listener.bind(os.fspath(path))
        listener.listen(socket.SOMAXCONN)
        return listener.dup()


async def _end_session(session: int) -> None:
    """Return once all that a killed keeper has left is gone.

    Its children have fallen to this daemon, or to the supervisor, which kills them likewise.
    """
    while True:
        await in_thread(lambda: keeper.end_children(session=session))
        if not await in_thread(lambda: procfs.find(session=session)):
            return
        await asyncio.sleep(_SESSION_INTERVAL)


def has_ranks(spec_path: Path, host: str) -> bool:
    """Whether a keeper of this member runs. It may have outlived the daemon that started it."""
    return locks.is_held(_ranks_lock(spec_path, host))


def _ranks_lock(spec_path: Path, host: str) -> str:
    return f"{member_prefix(spec_path, host)}ranks"
