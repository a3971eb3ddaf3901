"""A folder and a cgroup that hold all that some hosts are made of, and are always removed.

A janitor process removes them when its input closes, which happens however the tests end.
If it is killed too, the next sandbox sweeps up.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.hosts import cache, waiting

_PREFIX = "trtd-sandbox-"
_JOIN_THEN_RUN = 'until [ "$1" = -- ]; do echo $$ >"$1" || exit; shift; done; shift; exec "$@"'


class Cgroup:
    """The same path in each hierarchy that systemd uses."""

    def __init__(self, path):
        top = Path("/sys/fs/cgroup")
        hybrid = [top / name for name in ("unified", "systemd") if (top / name).exists()]
        self.folders = [hierarchy / path for hierarchy in hybrid or [top]]

    def wrap(self, argv):
        """The command that joins this cgroup and then becomes `argv`."""
        for folder in self.folders:
            folder.mkdir(parents=True, exist_ok=True)
        lists = [folder / "cgroup.procs" for folder in self.folders]
        return ["sh", "-c", _JOIN_THEN_RUN, "sh", *lists, "--", *argv]

    def pids(self):
        pids = set()
        for folder in self._tree():
            with contextlib.suppress(OSError):  # removed meanwhile
                pids.update(map(int, (folder / "cgroup.procs").read_text().split()))
        return pids - {0}  # one that is just ending may read as 0, which to kill() is this group

    def destroy(self):
        waiting.until(self._try_to_destroy, f"the processes in {self.folders[0]} to end")

    def _try_to_destroy(self):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for folder in self._tree():
            with contextlib.suppress(OSError):  # still busy
                folder.rmdir()
        return not any(folder.exists() for folder in self.folders)

    def _tree(self):
        walks = (os.walk(folder, topdown=False) for folder in self.folders)
        return [Path(folder) for walk in walks for folder, _, _ in walk]


class Sandbox:
    def __enter__(self):
        cache.folder().mkdir(parents=True, exist_ok=True)
        # Or another run could sweep up the new folder before it is locked.
        with _locked(cache.folder()):
            _sweep()
            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=cache.folder()))
            with _locked(self.folder) as lock:
                self.janitor = subprocess.Popen(
                    [sys.executable, "-m", __name__, self.folder],
                    cwd=Path(__file__).parents[2],
                    stdin=subprocess.PIPE,
                    pass_fds=[lock],
                    start_new_session=True,
                )
        return self

    def __exit__(self, *_):
        self.janitor.communicate()
        assert self.janitor.returncode == 0, f"{self.folder} could not be removed"

    def cgroup(self, name):
        return Cgroup(f"{self.folder.name}/{name}")


@contextlib.contextmanager
def _locked(folder, flags=0):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield descriptor
    finally:
        os.close(descriptor)


def _sweep():
    for folder in cache.folder().glob(f"{_PREFIX}*"):
        in_use_or_just_removed = contextlib.suppress(BlockingIOError, FileNotFoundError)
        with in_use_or_just_removed, _locked(folder, fcntl.LOCK_NB):
            _remove(folder)


def _remove(folder):
    Cgroup(folder.name).destroy()
    shutil.rmtree(folder)


if __name__ == "__main__":
    sys.stdin.read()
    _remove(Path(sys.argv[1]))
