"""Finds a spec's file from the SPEC of a command line, and its deployment's name."""

import os
import unicodedata
from pathlib import Path

from trtd._causes import Cause
from trtd._findings import Finding, TrtdError

SPEC_FOLDER = Path("/etc/trtd")


def is_name(argument: str) -> bool:
    return "/" not in argument and not argument.lower().endswith(".toml")


def locate(argument: str) -> Path:
    """Return the path of the spec's file, which need not exist."""
    if is_name(argument):
        return absolute(SPEC_FOLDER / f"{argument}.toml")
    return absolute(Path(os.path.expanduser(argument)))


def is_for_a_unit(path: Path) -> bool:
    """Whether the spec is in /etc/trtd, where the systemd unit looks for it."""
    return path == absolute(SPEC_FOLDER / path.name)


def absolute(path: Path) -> Path:
    # A symlinked file stays as it is: the link's name is the deployment's.
    return Path(os.path.realpath(path.parent), path.name)


def name_of(path: Path) -> str:
    # Path.stem takes ".toml" for a name with no suffix, and from Python 3.14 on "..toml" too.
    name = path.name[: -len(".toml")] if path.name.lower().endswith(".toml") else path.stem
    # Cs is how Python holds bytes of a file name that are not text.
    if not name.strip(" .") or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise TrtdError(
            Finding(
                cause=Cause.SPEC_INVALID,
                where=ascii(str(path)),
                message="A deployment is named after its spec file, "
                "and this file's name is empty, is only dots or holds a control character.",
                remedy="Give the file a name such as mixtral.toml.",
            )
        )
    return name
