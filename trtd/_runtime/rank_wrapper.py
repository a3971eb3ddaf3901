"""The program that the launcher starts for each rank. It runs what its host's keeper tells it to.

The server is its child, which it never reaps. So the keeper can read how the server ended, and
hears of it before the launcher kills the other ranks and blurs the first fault. It also gives
the server a terminal for its standard output, as mpirun would, and copies that to the rank's log.

The LLM API's launcher runs rank 0's server in the background, splits its arguments at spaces and
drops its exit status. So the launcher is given a script, which starts the server as an orphan, and
this program adopts it.

Every rank waits for this program's start. So it imports nothing that needs `re`, `enum` or
`functools`, which would double that time, and uses the C halves of `json`, `signal` and `socket`.
"""
# ruff: noqa: SIM105 - contextlib needs functools

import _json
import _socket
import ctypes
import os
import select
import sys
import tty

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, NoReturn
else:
    import _signal as signal

_PIDFD_OPEN = 434  # conda's builds of Python lack the function
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
# The id is written once the inner shell has gone. The launcher ends the rank if the script ends.
_ORPHAN_SCRIPT = 'exec 3>&1\necho "$({server} >&3 3>&- & echo $!)" >{pipe}\nexec sleep infinity\n'
_LOG_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_BATCH = 128 << 10  # more than a terminal holds
_UNFINISHED_SECONDS = 0.2  # for which the start of a line waits for its end


class _JsonOptions:
    """The defaults of `json.loads`, as its scanner takes them."""

    strict, parse_int, parse_float, parse_constant = True, int, float, float

    def __getattr__(self, hook: str) -> None:
        """Set no hook. Which of them the scanner asks for depends on the release of Python."""


class _Output:
    """Copies the rank's standard output from a terminal to its log.

    To a file C and Python write in blocks, and a killed process loses the last one. No variable
    cures that, since Triton's Python stub may ignore them all. Standard error goes straight to the
    log, so only whole lines are copied. Where no terminal can be had, both go straight there.
    """

    def __init__(self, log: str) -> None:
        self.terminal: int | None = None  # the rank's end
        self._sources: list[int] = []
        self._unfinished = b""
        try:
            self._log = os.open(log, _LOG_FLAGS, 0o640)
            source, self.terminal = os.openpty()
            tty.setraw(self.terminal)
            os.set_blocking(source, False)
            self._sources = [source]
        except OSError:
            pass

    def copy_until(self, *descriptors: int) -> list[int]:
        """Copy output until one of the descriptors can be read, and return those that can."""
        while True:
            timeout = _UNFINISHED_SECONDS if self._unfinished else None
            ready = select.select([*descriptors, *self._sources], [], [], timeout)[0]
            self.copy(whole_lines=bool(ready))
            if wanted := [each for each in descriptors if each in ready]:
                return wanted

    def copy(self, *, whole_lines: bool = False) -> None:
        data = bytearray(self._unfinished)
        for source in self._sources:
            try:
                while len(data) < 2 * _BATCH and (more := os.read(source, _BATCH)):
                    data += more
            except OSError:  # it has no more for now
                pass
        end = data.rfind(b"\n") + 1
        if not whole_lines or len(data) - end > _BATCH:
            end = len(data)
        self._unfinished = bytes(data[end:])
        if end:
            try:
                os.write(self._log, data[:end])
            except OSError:  # a full disk must not stop the rank
                pass


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _become(order: "dict[str, Any]", terminal: int | None) -> "NoReturn":
    """Replace this forked process with the rank's command."""
    try:
        log = os.open(order["log"], _LOG_FLAGS, 0o640)
        os.dup2(log if terminal is None else terminal, 1)
        os.dup2(log, 2)
        os.chdir(order["cwd"])
        os.setpgid(0, 0)  # mpirun kills by group, and its kills would pass for first faults
        if cpus := os.sched_getaffinity(0).intersection(order["cpus"]):
            os.sched_setaffinity(0, cpus)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        # Under Yama, only this process and its descendants may debug it or copy its sockets.
        _prctl(_PR_SET_PTRACER, order["tracer"])
        env = {"NO_COLOR": "1", **os.environ, **order["env"]}  # the terminal is only a log
        os.execvpe(order["argv"][0], order["argv"], {k: v for k, v in env.items() if v is not None})
    except OSError as error:
        os.write(2, f"trtd cannot start {order['argv'][0]}: {error}\n".encode(errors="replace"))
    os._exit(127)


def _tell(keeper: _socket.socket, kind: str, **numbers: int | list[int]) -> None:
    fields = "".join(f', "{name}": {value}' for name, value in numbers.items())
    keeper.sendall(f'{{"type": "{kind}"{fields}}}\n'.encode())


def _ask_for_order(keeper: _socket.socket, rank: int) -> "dict[str, Any]":
    _tell(keeper, "rank", rank=rank)
    reply = b""
    while not reply.endswith(b"\n"):
        if not (more := keeper.recv(_BATCH)):
            sys.exit(f"trtd did not plan rank {rank} on this host.")
        reply += more
    scan = _json.make_scanner(_JsonOptions())  # type: ignore[arg-type]
    return dict(scan(reply.decode(), 0)[0])


def _leave_dismissed(keeper: _socket.socket, output: _Output) -> None:
    """Tell the keeper that the launcher has ended this rank, and end.

    A launcher sends SIGTERM first, so a wrapper that ends without saying so was killed by another.
    """
    _tell(keeper, "dismissed")
    output.copy()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _divert_server(order: "dict[str, Any]", folder: str) -> int:
    """Put the script in the server's place, and return the pipe on which the server's pid comes."""
    import shlex

    script, pipe = f"{folder}/server", f"{folder}/server-pid"
    launcher, *server = order["argv"]
    os.mkfifo(pipe, 0o600)
    with open(script, "wb") as file:
        text = _ORPHAN_SCRIPT.format(server=shlex.join(server), pipe=shlex.quote(pipe))
        file.write(os.fsencode(text))
    order["argv"] = [launcher, "/bin/sh", script]
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    return os.open(pipe, os.O_RDWR)


def _adopted_server(pipe: int, launcher: int, keeper: _socket.socket, output: _Output) -> int:
    """Return the server's pid, or that of the LLM API's launcher if it ends first."""
    pidfd = ctypes.CDLL(None).syscall(_PIDFD_OPEN, launcher, 0)
    ready = output.copy_until(pipe, pidfd, keeper.fileno())
    return int(os.read(pipe, 64)) if pipe in ready else launcher


def main(address: str) -> None:
    keeper = _socket.socket(_socket.AF_UNIX)
    keeper.connect(address)
    order = _ask_for_order(keeper, int(os.environ[os.environ["TRTD_RANK_VARIABLE"]]))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the kernel would reap
    pipe = _divert_server(order, os.path.dirname(address)) if order["behind_launcher"] else None
    output = _Output(order["log"])
    if (child := os.fork()) == 0:
        _become(order, output.terminal)
    try:
        server = child if pipe is None else _adopted_server(pipe, child, keeper, output)
        signal.signal(signal.SIGTERM, lambda *_: _leave_dismissed(keeper, output))
        _tell(keeper, "started", pids=[server, child])
        # A flush is asked for before a dead rank's last lines are read.
        while output.copy_until(keeper.fileno()) and keeper.recv(4096):
            output.copy()
            _tell(keeper, "flushed")
    finally:  # the keeper has been killed
        os.kill(child, signal.SIGKILL)
        try:
            os.killpg(child, signal.SIGKILL)
        except ProcessLookupError:
            pass


if __name__ == "__main__":
    main(*sys.argv[1:])
