"""The logs and incidents that a job's nodes have left in the shared folder."""

import contextlib
from pathlib import Path

from trtd._core.incidents import Incident
from trtd._daemon import log_parts, protocol, records
from trtd._findings import TrtdError
from trtd._host import folders
from trtd._runtime import logs
from trtd._spec.reader import read_spec
from trtd._spec.secrets import read_env_file


def incidents(record: Path) -> list[Incident]:
    pattern = f"*/{records.INCIDENT_FOLDER}"
    kept = (each for root in _state_roots(record) for each in folders.matches(root, pattern))
    return [incident for folder in kept for incident in records.read_incidents(folder)]


class JobLogs:
    """The logs of a job that has ended. The spec's `env_file` says which secrets to hide."""

    def __init__(self, record: Path, replica: int | None = None) -> None:
        spec = read_spec(record)
        self.replica = (replica or 1) if spec.replicas else None
        self._roots = {
            host: logs.root_of(folders.member_state(spec, host), self.replica)
            for host in spec.hosts
        }
        self._secrets = read_env_file(spec.env_file) if spec.env_file else {}

    @property
    def hosts(self) -> list[str]:
        return list(self._roots)

    def newest_generation(self) -> int:
        return max((n for root in self._roots.values() for n in logs.generations(root)), default=0)

    def read(self, request: protocol.GetLog, host: str) -> protocol.LogPart:
        folder = logs.folder_of(self._roots[host], request.generation)
        return log_parts.read(folder, request, host, self._secrets, is_over=True)


def _state_roots(record: Path) -> list[Path]:
    roots = [folders.deployment_state(record)]
    with contextlib.suppress(TrtdError):  # the spec may be long gone
        if chosen := read_spec(record).state_dir:
            roots.append(chosen / folders.deployment_key(record))
    return roots
