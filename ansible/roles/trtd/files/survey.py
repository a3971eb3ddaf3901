"""Prints what a host has, as JSON. It changes nothing, and prints no key."""

from __future__ import annotations

import base64
import contextlib
import ctypes
import glob
import hashlib
import importlib.util
import json
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

SPECS = Path("/etc/trtd")
UNIT = Path("/etc/systemd/system/trtd@.service")
COMMANDS = ("/usr/local/bin/trtd", "/usr/local/bin/trtctl")
UNDO_VERSION = 1
# By systemd's ActiveState. Any other is "stopped".
STATES = {
    "activating": "starting",
    "active": "ready",
    "reloading": "ready",
    "deactivating": "stopping",
}


def survey(request: dict[str, Any]) -> dict[str, Any]:
    if sys.version_info < (3, 10):  # noqa: UP036 (this is where an older one is found)
        sys.exit(
            f"Python is {sys.version.split()[0]}, and trtd needs 3.10. Set trtd_python to one."
        )
    if not importlib.util.find_spec("ensurepip"):
        sys.exit("Python cannot make environments. Install python3-venv.")
    if "--reset-env" not in subprocess.getoutput("setpriv --help"):
        sys.exit(
            "setpriv is missing, or too old as on RHEL 8, where trtd's unit cannot run either."
        )
    if not os.path.isdir("/run/systemd/system"):
        sys.exit("systemd does not run here.")
    if os.geteuid() != 0:
        sys.exit("The role needs root. Set `become: true`.")

    envs = sorted(Path(request["install_dir"], "versions").glob("*"))
    running = "\0".join(map(text_of, glob.glob("/proc/[0-9]*/cmdline")))
    undo = Path(request["undo_dir"])
    return {
        "user": service_uid() is not None,
        "folder": SPECS.is_dir(),
        "envs": [str(env) for env in envs],
        "complete": [str(env) for env in envs if (env / "complete").exists()],
        "in_use": [str(env) for env in envs if f"{env}/" in running],
        "unit": text_of(UNIT),
        "links": [os.readlink(path) if os.path.islink(path) else "" for path in COMMANDS],
        "before": record(undo / "@version.json"),
        "deployments": {
            name: deployment(name, needs, undo) for name, needs in request["deployments"].items()
        },
    }


def deployment(name: str, needs: dict[str, Any], undo: Path) -> dict[str, Any]:
    names = "--property=ActiveState,UnitFileState,MainPID,InvocationID"
    shown = subprocess.check_output(["systemctl", "show", names, f"trtd@{name}.service"], text=True)
    unit = dict(line.split("=", 1) for line in shown.splitlines())
    key = SPECS / f"{name}.key"
    secret = text_of(key)
    main = command_of(unit["MainPID"])
    supervised = has_supervisor(main)
    daemons = daemons_below(unit["MainPID"]) if supervised else [main]
    return {
        "state": STATES.get(unit["ActiveState"], "stopped"),
        "enabled": unit.get("UnitFileState") == "enabled",
        "invocation": unit.get("InvocationID", ""),
        "command": " ".join(daemons[0]) if len(daemons) == 1 else "",  # the daemon's
        # `trtctl restart-daemon` starts whatever the supervisor's own command leads to by then.
        "follows_link": supervised and COMMANDS[0] in main,
        "has_own_unit": UNIT.with_name(f"trtd@{name}.service").is_file(),
        "spec": text_of(SPECS / f"{name}.toml"),
        "key": hashlib.sha256(secret.encode()).hexdigest()[:16] if secret else "",
        "key_is_private": bool(secret) and is_private(key),
        "before": record(undo / f"{name}.json"),
        "missing": missing(needs),
    }


def command_of(pid: str) -> list[str]:
    return text_of(f"/proc/{pid}/cmdline").split("\0")


def has_supervisor(command: list[str]) -> bool:
    """Whether the command runs in an environment whose trtd has a supervisor. 0.2.0 has none."""
    env = Path(command[0]).parent.parent
    return env.is_absolute() and any(env.glob("lib/python*/site-packages/trtd/_supervisor"))


def daemons_below(supervisor: str) -> list[list[str]]:
    """Return the commands of a supervisor's daemons. While one restarts, there are none or two."""
    pids = filter(str.isdigit, os.listdir("/proc"))
    parent = f"\nPPid:\t{supervisor}\n"
    children = [command_of(pid) for pid in pids if parent in text_of(f"/proc/{pid}/status")]
    return [each for each in children if any(word.endswith("/bin/trtd") for word in each)]


def missing(needs: dict[str, Any]) -> list[str]:
    absent = [
        program
        for program, candidates in needs["programs"].items()
        if not any(shutil.which(each, path=needs["path"]) for each in candidates)
    ]
    if needs["driver"]:
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            absent.append("driver")
    return absent


def record(path: Path) -> dict[str, Any] | None:
    """Return what undo.py saved of a change that is not finished, without the key."""
    if not path.exists():
        return None
    saved = json.loads(path.read_text())
    if saved["version"] != UNDO_VERSION:
        sys.exit(f"{path} is from another release of this role. Finish the rollout with that one.")
    files = {name: each for name, each in saved["files"].items() if each}
    spec = files.get(str(SPECS / f"{path.stem}.toml"), {}).get("content", "")
    return {
        "state": STATES.get(saved["state"], "stopped"),
        "invocation": saved["invocation"],
        "links": [files[name]["link"] for name in COMMANDS if "link" in files.get(name, {})],
        "spec": base64.b64decode(spec).decode(errors="replace"),
    }


def is_private(key: Path) -> bool:
    found = key.stat()
    return found.st_uid == service_uid() and found.st_mode & 0o777 == 0o600


def service_uid() -> int | None:
    with contextlib.suppress(KeyError):
        return pwd.getpwnam("trtd").pw_uid
    return None


def text_of(path: Path | str) -> str:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(path).read_bytes().decode(errors="replace")
    return ""


if __name__ == "__main__":
    json.dump(survey(json.loads(sys.argv[1])), sys.stdout)
