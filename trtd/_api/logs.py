"""Reads a rank's log from whichever host has it, or from the folder of a job that has ended."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from trtd._api import daemons
from trtd._causes import Cause
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._daemon.protocol import GetLog, LogPart, Status
from trtd._findings import TrtdError, refusal
from trtd._slurm.job_client import JobClient
from trtd._spec.hostlist import fold

_FOLLOW_SECONDS = 0.2
LogKind = Literal["output", "state", "mpi"]


@dataclass
class LogCursor:
    """One rank's log in one generation on one host, and how far it has been read."""

    host: str
    generation: int
    offset: int = 0
    older: bool = False  # the part that was moved aside when the log was full


class LogReader:
    """Reads one rank's log. With None for `generation`, it finds the likeliest one."""

    def __init__(
        self, spec: daemons.Deployment, kind: LogKind, rank: int, generation: int | None
    ) -> None:
        self._kind: LogKind = kind
        self._rank, self._generation = rank, generation
        self._client: ControlClient | None = None
        self._fetch: Callable[[GetLog, str], LogPart]  # from that host
        try:
            daemon = daemons.connect(spec := daemons.resolved(spec))
        except NoDaemonError as error:
            if isinstance(spec, JobClient):
                self.cursor = self._open_ended_job(spec)
                return
            places = " and ".join(map(str, daemons.state_folders(spec))) or "the spec's `state_dir`"
            remedy = f"Read this host's logs as files, under {places}."
            raise refusal(Cause.NO_DAEMON, error.findings[0].message, remedy) from None
        self._client, status = daemon.client, daemon.status
        self._fetch = lambda request, host: daemon.client.ask(request, LogPart, host)
        if kind == "state" and generation is None and status.last_incident:
            generation = status.last_incident.generation
        self.cursor = self._find(status, generation or status.generation)

    def read(self, last: int | None = None) -> list[str]:
        """Return the log's lines so far, or only so many of the last."""
        lines = self._rest(self.cursor)
        if last is None or len(lines) < last:
            older = LogCursor(self.cursor.host, self.cursor.generation, older=True)
            with contextlib.suppress(TrtdError):  # most logs have no older part
                lines[:0] = self._rest(older)
        return lines[0 if last is None else max(len(lines) - last, 0) :]

    def follow(self) -> Iterator[list[str] | LogCursor]:
        """Yield new lines as they come, and the new cursor on moving on to a later generation."""
        while self._client:
            time.sleep(_FOLLOW_SECONDS)
            with contextlib.suppress(TrtdError):  # its host, or this one's daemon, may be down
                yield self._rest(self.cursor)
            with contextlib.suppress(TrtdError):
                status = self._client.status()
                is_later = bool(status.ranks) and status.generation > self.cursor.generation
                if self._generation is None and is_later:
                    self.cursor = self._find(status, status.generation)
                    yield self.cursor

    def _open_ended_job(self, job: JobClient) -> LogCursor:
        from trtd._slurm import job_artifacts

        kept, generation = job_artifacts.JobLogs(record := job.record()), self._generation
        self._fetch = kept.read
        if self._kind == "state" and generation is None:
            failed = (each.generation.number for each in job_artifacts.incidents(record))
            generation = max(failed, default=0)
        return self._search(kept.hosts, generation or kept.newest_generation())

    def _find(self, status: Status, generation: int) -> LogCursor:
        """Search the rank's host, and then the others: an earlier generation may have used any."""
        present = [member.host for member in status.members if member.answers]
        placed = [each.host for each in status.ranks if each.rank == self._rank]
        absent = fold(member.host for member in status.members if not member.answers)
        return self._search([*placed, *present], generation, absent)

    def _search(self, hosts: list[str], generation: int, absent: str = "") -> LogCursor:
        for host in dict.fromkeys(hosts):
            try:
                self._part(cursor := LogCursor(host, generation))
            except TrtdError as error:
                if error.findings[0].cause not in (Cause.LOG_MISSING, Cause.HOST_ABSENT):
                    raise
            else:
                return cursor
        what = "saved state" if self._kind == "state" else "log"
        raise refusal(
            Cause.LOG_MISSING,
            f"No host that answers has a {what} of rank {self._rank} in generation {generation}."
            + (absent and f" No trtd answers on {absent}."),
            "See the ranks with `trtctl status`, and failed generations with `trtctl incidents`.",
        )

    def _rest(self, cursor: LogCursor) -> list[str]:
        lines: list[str] = []
        while (part := self._part(cursor)).offset != cursor.offset:
            cursor.offset = part.offset
            lines += part.text.splitlines()
        return lines

    def _part(self, cursor: LogCursor) -> LogPart:
        request = GetLog(
            kind=self._kind,
            rank=self._rank,
            generation=cursor.generation,
            older=cursor.older,
            offset=cursor.offset,
        )
        return self._fetch(request, cursor.host)
