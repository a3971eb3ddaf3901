"""The file of a bundle, which several threads fill, and its list of what is missing."""

import io
import json
import os
import tarfile
import threading
import time
from pathlib import Path

import msgspec

from trtd._words import one_line, printable

_README = """\
This is a bundle of the trtd deployment {name}, made at {when}.

THE LOGS AND THE INCIDENTS MAY HOLD PROMPTS AND ANSWERS. Read them before you pass this on.

It has no cluster key and no env_file. The values of env_file, and what looks like a key, a token
or a password, read [redacted]. A secret that trtd was never told of and that looks like nothing
special cannot be found.

  status.json      the deployment's status
  checks.json      the findings of the hosts' checks
  incidents.json   every incident that a host keeps
  versions.json    the release of trtd on each host, and that of this trtctl
  spec.toml        the spec of the machine on which this was made, without its comments
  missing.json     the list below
  hosts/HOST/      that host's spec, inventory and daemon.log, and its ranks' logs in
                   logs/gGENERATION/ or replicas/REPLICA/logs/gGENERATION/

{missing}
"""


class Missing(msgspec.Struct, frozen=True, order=True, kw_only=True):
    """Something that a bundle lacks, and why."""

    host: str = ""
    what: str
    why: str

    def __str__(self) -> str:
        return one_line(f"{self.host + ': ' if self.host else ''}{self.what}: {self.why}")


class Archive:
    """A .tar.gz that only its owner can read. What comes after `close` is dropped."""

    def __init__(self, path: Path, deployment: str) -> None:
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb")
        if path.is_file():
            os.fchmod(self._file.fileno(), 0o600)
        self._tar = tarfile.open(fileobj=self._file, mode="w:gz", compresslevel=4)  # noqa: SIM115
        self._deployment = printable(deployment)
        self._lock = threading.RLock()
        self._error: OSError | None = None
        self.names: list[str] = []

    def add(self, name: str, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        parts = (part for part in name.split("/") if part not in ("", ".", ".."))
        entry = tarfile.TarInfo("/".join([f"{self._deployment}-bundle", *parts]))
        entry.size, entry.mode, entry.mtime = len(data), 0o600, int(time.time())
        with self._lock:
            if not self._file.closed and self._error is None:
                try:
                    self._tar.addfile(entry, io.BytesIO(data))
                except OSError as error:
                    self._error = error
                self.names.append(name)

    def add_json(self, name: str, value: object) -> None:
        self.add(name, json.dumps(msgspec.to_builtins(value), indent=2) + "\n")

    def close(self, missing: list[Missing]) -> None:
        """Add the list and the README, and end the file. Raises OSError if any write has failed."""
        listed = "\n  ".join(["It lacks:", *map(str, missing)]) if missing else "It lacks nothing."
        when = time.strftime("%F %T %z")
        with self._lock, self._file:
            self.add_json("missing.json", missing)
            self.add("README.txt", _README.format(name=self._deployment, when=when, missing=listed))
            if self._error:
                raise self._error
            self._tar.close()
