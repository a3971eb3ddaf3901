"""Reads a rank's log from whichever host has it, or from the folder of a job that has ended."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from trtd._api import daemons
from trtd._api.polling import pause
from trtd._causes import Cause
from trtd._core.view import ReplicaView
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._daemon.protocol import GetLog, LogPart, Status
from trtd._findings import TrtdError, refusal
from trtd._slurm.job_client import JobClient
from trtd._spec.hostlist import fold
from trtd._words import generation_name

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
    """Reads one rank's log. With None for `generation` or `replica`, it finds the likeliest one."""

    def __init__(
        self,
        spec: daemons.Deployment,
        kind: LogKind,
        rank: int,
        generation: int | None,
        replica: int | None = None,
    ) -> None:
        self._kind: LogKind = kind
        self._rank, self._generation = rank, generation
        self.replica = replica  # None for a deployment without replicas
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
        self.replica = _chosen_replica(status, replica, generation, after_fault=kind == "state")
        self.cursor = self._find(status, generation or self._likeliest_generation(status))

    def read(self, last: int | None = None) -> list[str]:
        """Return the log's lines so far, or only so many of the last."""
        lines = self._rest(self.cursor)
        if last is None or len(lines) < last:
            older = LogCursor(self.cursor.host, self.cursor.generation, older=True)
            with contextlib.suppress(TrtdError):  # most logs have no older part
                lines[:0] = self._rest(older)
        return lines[0 if last is None else max(len(lines) - last, 0) :]

    def follow(self) -> Iterator[list[str] | LogCursor]:
        """Yield new lines as they come, and the cursor whenever the next ones are from another log.

        While a replica is being replaced, both its copies are followed, since either may stay.
        """
        cursors = {self.cursor.generation: self.cursor}
        is_first = True
        while self._client:
            with contextlib.suppress(TrtdError):  # this host's daemon may be down
                yield from self._add_launched(cursors, self._client.status(), is_first=is_first)
                is_first = False
            pause(_FOLLOW_SECONDS)
            for cursor in list(cursors.values()):
                with contextlib.suppress(TrtdError):  # the log's host may be down
                    lines = self._rest(cursor)
                    if lines and cursor is not self.cursor:
                        self.cursor = cursor
                        yield cursor
                    yield lines

    def _add_launched(
        self, cursors: dict[int, LogCursor], status: Status, *, is_first: bool
    ) -> Iterator[LogCursor]:
        """Open the logs of generations that have begun, and drop those that have ended."""
        launched = self._launched(status) if self._generation is None else []
        for generation in (each for each in launched if each not in cursors):
            cursor = self._find(status, generation)
            is_earlier = is_first and generation < self.cursor.generation
            cursors[generation] = cursor
            if is_earlier:
                self._rest(cursor)  # skip what it has logged so far
            else:
                self.cursor = cursor
                yield cursor
        for generation in list(cursors) if launched else ():
            if generation not in launched:
                del cursors[generation]

    def _copies(self, status: Status) -> list[ReplicaView]:
        return [each for each in status.every_replica if each.replica == (self.replica or 1)]

    def _launched(self, status: Status) -> list[int]:
        """Return the replica's generations that have ranks, the newest last."""
        copies = self._copies(status)
        return sorted(each.generation for each in copies if any(rank.pid for rank in each.ranks))

    def _likeliest_generation(self, status: Status) -> int:
        copies = self._copies(status)
        failed = [each.last_incident.generation for each in copies if each.last_incident]
        if self._kind == "state" and failed:
            return max(failed)
        if not status.wanted_replicas:
            return status.generation
        if not (known := self._launched(status) or failed):
            message = f"Replica {self.replica} has not been launched."
            remedy = "See the replicas with `trtctl status`. For an earlier log, give --generation."
            raise refusal(Cause.LOG_MISSING, message, remedy)
        return max(known)

    def _open_ended_job(self, job: JobClient) -> LogCursor:
        from trtd._slurm import job_artifacts

        kept = job_artifacts.JobLogs(record := job.record(), self.replica)
        self._fetch, self.replica, generation = kept.read, kept.replica, self._generation
        if self._kind == "state" and generation is None:
            own = (each for each in job_artifacts.incidents(record) if each.replica == self.replica)
            failed = (each.generation.number for each in own)
            generation = max(failed, default=0)
        return self._search(kept.hosts, generation or kept.newest_generation())

    def _find(self, status: Status, generation: int) -> LogCursor:
        """Search the rank's host, and then the others: an earlier generation may have used any."""
        present = [member.host for member in status.members if member.answers]
        copies = sorted(self._copies(status), key=lambda each: each.generation != generation)
        placed = [rank.host for each in copies for rank in each.ranks if rank.rank == self._rank]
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
        which = generation_name(generation, self.replica)
        raise refusal(
            Cause.LOG_MISSING,
            f"No host that answers has a {what} of rank {self._rank} in {which}."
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
            replica=self.replica,
            older=cursor.older,
            offset=cursor.offset,
        )
        return self._fetch(request, cursor.host)


def _chosen_replica(
    status: Status, given: int | None, generation: int | None, *, after_fault: bool
) -> int | None:
    """Return the given replica, or else one that is known to have that generation, or the first."""
    if not status.wanted_replicas:
        if given not in (None, 1):
            remedy = "Leave out --replica."
            raise refusal(Cause.LOG_MISSING, "This deployment has only one replica.", remedy)
        return None
    if given:
        return given
    if after_fault and generation is None and status.last_incident:
        return status.last_incident.replica
    known = (
        each.replica
        for each in status.replicas
        if generation
        in (None, each.generation, each.last_incident and each.last_incident.generation)
    )
    return next(known, 1)
