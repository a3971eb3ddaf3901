"""Where a member keeps its control socket and its state, and where trtctl looks for them."""

import contextlib
import glob
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path

from trtd._causes import Cause
from trtd._findings import refusal
from trtd._planning.names import SHARED_MEMORY, short_hash
from trtd._spec import job
from trtd._spec.locate import is_for_a_unit
from trtd._spec.schema import Spec

# systemd makes a folder for each deployment in these two.
_SYSTEM_RUNTIME = Path("/run/trtd")
_SYSTEM_STATE = Path("/var/lib/trtd")
# Not XDG_RUNTIME_DIR, which goes when its user logs out, and which a Slurm job lacks.
_SHARED_TEMPORARY = Path("/tmp")
_LONGEST_RUN_PARENT = 35  # bytes, which makes 60 with the run folder's name
RUNTIME_VARIABLE = "TRTD_RUNTIME_DIR"
JOBS_VARIABLE = "TRTD_JOBS_DIR"
_SPEC_LINK = ".spec"  # no host can have that name
NODES_FOLDER = "nodes"  # beside a job's record


def make_socket_path(spec_path: Path, host: str) -> Path:
    folder = _SYSTEM_RUNTIME / spec_path.stem
    if chosen := os.environ.get(RUNTIME_VARIABLE):
        folder = _make_private(Path(chosen))
    elif not _is_own(folder):
        folder = _make_private(_SHARED_TEMPORARY / f"trtd-{os.geteuid()}")
    return folder / socket_pattern(spec_path.stem, spec_path, host)


def make_run_folder(spec_path: Path, host: str) -> Path:
    """Make a private folder in memory, and remove any that this member has left before.

    The caller must have the member's lock. The path is short, since sockets are made below it.
    """
    start, parent = run_folder_prefix(spec_path, host), _SYSTEM_RUNTIME / spec_path.stem
    is_short = len(os.fsencode(parent)) <= _LONGEST_RUN_PARENT
    if not (is_short and _is_own(parent)) or os.environ.get(RUNTIME_VARIABLE):
        parent = SHARED_MEMORY
    for old in filter(_is_own, matches(parent, f"{start}*")):
        shutil.rmtree(old, ignore_errors=True)
    try:
        return Path(tempfile.mkdtemp(prefix=start, dir=parent))
    except OSError as error:
        raise refusal(
            Cause.FOLDER_NOT_WRITABLE,
            f"The run folder cannot be made here: {error.strerror}.",
            "Make it writable, or free some room there.",
            str(parent),
        ) from error


def run_folder_prefix(spec_path: Path, host: str) -> str:
    return f"trtd-{short_hash(spec_path, host)}-"


def socket_pattern(name: str | None, spec_path: Path | None, host: str | None) -> str:
    """Return a glob for control sockets' names, in which None matches any.

    The names are hashes, since a socket's path is limited to 107 bytes.
    """
    parts = ("*" if part is None else short_hash(part) for part in (name, spec_path, host))
    return "-".join(parts) + ".sock"


def find_sockets(pattern: str) -> list[Path]:
    if chosen := os.environ.get(RUNTIME_VARIABLE):
        return matches(Path(chosen), pattern)
    of_units = matches(_SYSTEM_RUNTIME, f"*/{pattern}")
    if of_units and pattern != socket_pattern(None, None, None):
        return of_units  # no user's own daemon may answer in a unit's name
    return [*of_units, *matches(_SHARED_TEMPORARY, f"trtd-[0-9]*/{pattern}")]


def count_members(host: str) -> int:
    """Return how many deployments have a member for that host on this machine. It blocks."""
    return sum(map(_is_listened_on, find_sockets(socket_pattern(None, None, host))))


def matches(folder: Path, pattern: str) -> list[Path]:
    """Return the paths that match. Unlike Path.glob, it takes a closed folder for an empty one."""
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def member_state(spec: Spec, host: str) -> Path:
    chosen = spec.state_dir and spec.state_dir / deployment_key(spec.path)
    return (chosen or deployment_state(spec.path)) / host


def deployment_state(spec_path: Path) -> Path:
    """Return a deployment's state folder.

    A run by hand keeps out of the unit's folder, where its files would be in the way.
    """
    if job.is_record(spec_path):
        return spec_path.with_name(NODES_FOLDER)
    system, own = (root / deployment_key(spec_path) for root in state_roots())
    return system if _is_own(system) else own


def link_spec(spec_path: Path) -> None:
    """Note where a spec outside /etc/trtd is, for trtctl when it is given none. Raises OSError."""
    link = deployment_state(spec_path) / _SPEC_LINK
    if not (is_for_a_unit(spec_path) or job.is_record(spec_path) or link.is_symlink()):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(spec_path)


def linked_specs() -> list[Path]:
    """Return the specs that `link_spec` has noted."""
    links = (link for root in state_roots() for link in matches(root, f"*/{_SPEC_LINK}"))
    return [link.readlink() for link in links if link.is_symlink()]


def exit_folder(spec_path: Path, host: str | None) -> Path:
    """Return where a daemon records its exit. A job's nodes share a state folder, but not this."""
    folder = deployment_state(spec_path)
    return folder / host if host and job.is_record(spec_path) else folder


def deployment_states(spec_path: Path | None) -> list[Path]:
    """Return the state folders that exist in the usual places, of that deployment or of all."""
    pattern = "*" if spec_path is None else glob.escape(deployment_key(spec_path))
    return [folder for root in state_roots() for folder in matches(root, pattern)]


def state_roots() -> tuple[Path, Path]:
    return _SYSTEM_STATE, _state_home() / "trtd"


def state_folders_of(spec: Spec) -> list[Path]:
    """Return each folder that may hold the members' state folders, the one in use first."""
    return list(dict.fromkeys([member_state(spec, ""), *deployment_states(spec.path)]))


def stop_marker(spec_path: Path) -> Path:
    """Return the file that says that this user has stopped the deployment over the mesh."""
    return _state_home() / "trtd-stops" / deployment_key(spec_path)


def jobs_root() -> Path:
    """Return the folder of Slurm jobs' records, which the login node and the nodes must share."""
    return Path(os.path.realpath(os.environ.get(JOBS_VARIABLE) or _state_home() / "trtd-jobs"))


def deployment_key(spec_path: Path) -> str:
    """Return a name for a deployment's folder. Specs outside /etc/trtd may share their own name."""
    if is_for_a_unit(spec_path):
        return spec_path.stem
    return f"{spec_path.stem}-{short_hash(spec_path)}"


def _is_listened_on(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        return client.connect_ex(str(path)) == 0


def _state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))


def _is_own(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        status = folder.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return False


def _make_private(folder: Path) -> Path:
    problem = "it is not a folder of this user's"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        problem = error.strerror or problem
    if not _is_own(folder):
        raise refusal(
            Cause.FOLDER_NOT_WRITABLE,
            f"The control socket cannot be put here: {problem}.",
            f"Remove it, or set {RUNTIME_VARIABLE} for both trtd and trtctl.",
            str(folder),
        )
    return folder
