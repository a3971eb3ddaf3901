"""One attempt to download a model, in a process of its own.

The hub's client reads its settings from the environment at its import, and a thread that downloads
could not be stopped.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from trtd._findings import ConditionError, TrtdError
from trtd._servers.huggingface import hub_cache, hub_findings, names
from trtd._servers.huggingface.hub_cache import HubModel
from trtd._servers.huggingface.hub_findings import Report

_PROGRAM = Path(__file__).with_name("hub_program.py")


class Download:
    """A download that goes on in the background. It ends with this process, at the latest."""

    def __init__(
        self, model: HubModel, python: str, env: Mapping[str, str], *, prefers_consolidated: bool
    ) -> None:
        self.commit = ""  # once the hub has named it
        self.failure: TrtdError | None = None
        self.ended_at: float | None = None
        self._model = model
        self._prefers_consolidated = prefers_consolidated
        self._sizes: dict[str, int] = {}  # of the files that are wanted
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run, args=(python, env), daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def cancel(self) -> None:
        if self._process:
            self._process.terminate()

    def missing_bytes(self) -> int:
        """Return the bytes of the files that are not yet whole."""
        return sum(self._missing_files().values())

    @property
    def has_all_files(self) -> bool:
        return bool(self.commit) and not self._missing_files()

    def _bytes_here(self) -> int:
        """Return the bytes that are here. The first file that is missing is the one under way."""
        missing = list(self._missing_files().values())
        under_way = min(self._model.unfinished_bytes(), missing[0]) if missing else 0
        return sum(self._sizes.values()) - sum(missing) + under_way

    def progress(self) -> ConditionError:
        return hub_findings.progress(self._model, self.commit, self._sizes, *self.downloaded())

    def downloaded(self) -> tuple[int, int]:
        """Return the whole files and the bytes that are here."""
        return len(self._sizes) - len(self._missing_files()), self._bytes_here()

    def _missing_files(self) -> dict[str, int]:
        folder = self._model.snapshot(self.commit)
        return {
            name: size for name, size in self._sizes.items() if not os.path.exists(folder / name)
        }

    def _run(self, python: str, env: Mapping[str, str]) -> None:
        model = self._model
        # With -c, the modules beside the program cannot hide those that the client imports.
        program = _PROGRAM.read_text(encoding="utf-8")
        try:
            with subprocess.Popen(
                [python, "-c", program, model.name, model.revision, model.cache],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**env, "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                cwd="/",
                start_new_session=True,
            ) as self._process:
                last = self._exchange_lines(self._process)
                if self._process.wait() or not self.commit:
                    raise hub_findings.failure(model, last, python)
            model.note_commit(self.commit)
        except TrtdError as error:
            self.failure = error
        except OSError as error:
            report = Report(errors=(type(error).__name__,))
            is_started = self._process is not None
            self.failure = (
                hub_findings.failure(model, report, python)
                if is_started
                else hub_findings.without_client(model, python)
            )
        finally:
            self.ended_at = time.monotonic()

    def _exchange_lines(self, process: "subprocess.Popen[bytes]") -> Report:
        """Tell the program which files are wanted, and return its last report."""
        assert process.stdin
        assert process.stdout
        report = Report()
        for line in process.stdout:
            with contextlib.suppress(msgspec.DecodeError):  # the client's own output
                report = msgspec.json.decode(line, type=Report)
            if hub_cache.COMMIT.fullmatch(report.commit) and not self.commit:
                process.stdin.write(f"{json.dumps(self._choose(report))}\n".encode())
                process.stdin.flush()
            elif report.commit and not self.commit:
                process.terminate()
        return report

    def _choose(self, report: Report) -> list[str]:
        """Return the files to fetch. Weights come last, so that all else is checked early."""
        weights, _ = names.weights(report.sizes, prefers_consolidated=self._prefers_consolidated)
        self._sizes = {
            name: report.sizes[name] for name in names.supporting(report.sizes) + weights
        }
        self.commit, cache = report.commit, self._model.cache
        existing = next(each for each in (cache, *cache.parents) if os.path.exists(each))
        if self.missing_bytes() > shutil.disk_usage(existing).free:
            raise hub_findings.too_large(self._model, self.missing_bytes())
        return list(self._missing_files())


def python_for(program: str, env: Mapping[str, str]) -> str:
    """Return trtd's Python if it has the hub's client, else that of the server, which needs it."""
    if importlib.util.find_spec("huggingface_hub"):
        return sys.executable
    found = shutil.which(program, path=env["PATH"])
    beside = [os.path.dirname(os.path.realpath(found))] if found else []
    return shutil.which("python3", path=os.pathsep.join([*beside, env["PATH"]])) or "python3"
