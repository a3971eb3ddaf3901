"""The commands that start a daemon: that of the installed code, and that of the running code."""

import os
import sys


def started_by() -> str | None:
    """Return the path by which the `trtd` script was called, with its links as they are."""
    path = os.path.join(os.getcwd(), sys.argv[0]) if not os.path.isabs(sys.argv[0]) else sys.argv[0]
    is_script = sys.orig_argv[-len(sys.argv)] == sys.argv[0] and os.access(path, os.X_OK)
    return path if is_script and os.path.isfile(path) and not path.endswith(".py") else None


def installed(program: str | None) -> list[str]:
    """Return the command with which `trtd run` would start now.

    The links are resolved, so the same command still starts the same code after one has moved.
    """
    if program is None:  # such as under `python -m`
        return [sys.executable, *sys.orig_argv[1:]]
    return [os.path.realpath(program), *sys.argv[1:]]
