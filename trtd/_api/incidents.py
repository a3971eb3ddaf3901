"""Gathers a deployment's incidents from its members, or from disk where no daemon runs."""

import contextlib
import itertools
from collections.abc import Iterable

from trtd._api import daemons, threads
from trtd._causes import Cause
from trtd._core.incidents import Incident, version
from trtd._daemon import last_lines, protocol, records
from trtd._daemon.client import NoDaemonError
from trtd._findings import TrtdError, refusal
from trtd._host import folders
from trtd._slurm.job_client import JobClient
from trtd._spec.locate import locate
from trtd._words import spans

_MOST_MEMBERS = 16  # that are asked, unless the deployment has replicas


def fetch(spec: daemons.Deployment, replica: int | None = None) -> list[Incident]:
    """Return the incidents, the newest last, each in the latest version that any member has."""
    return [each for each in _fetch(spec) if replica in (None, each.replica or 1)]


def _fetch(spec: daemons.Deployment) -> list[Incident]:
    try:
        daemon = daemons.connect(spec := daemons.resolved(spec))
    except NoDaemonError:
        if spec is None:
            raise
        found = latest_versions(_of_job(spec) if isinstance(spec, JobClient) else _from_disk(spec))
        return last_lines.added(found, _lines_on_disk(spec, found))
    status = daemon.status

    def of_peer(host: str) -> list[Incident]:
        with contextlib.suppress(TrtdError):
            return daemon.client.ask(protocol.GetIncidents(), list[Incident], host)
        return []

    present = sorted((m.host for m in status.members if m.pid), key=lambda h: h != status.head)
    # A replica's incidents are kept by the hosts that have run it, which may be any.
    asked = present if status.wanted_replicas else present[:_MOST_MEMBERS]
    peers = [host for host in asked if host != status.host]
    own = daemon.client.ask(protocol.GetIncidents(), list[Incident])
    found = latest_versions(itertools.chain(own, *threads.map_all(of_peer, peers)))
    # A worker's record of a generation that still runs is left out: the head has yet to judge it.
    live = {
        (each.replica, each.generation)
        for each in status.every_replica
        if each.ranks and each.state not in ("waiting", "backoff")
    }
    return [
        each
        for each in last_lines.added(found, _lines_of_peers(daemon, found))
        if not (each.provisional and (each.replica or 1, each.generation.number) in live)
    ]


def fetch_one(
    spec: daemons.Deployment, generation: int | None, replica: int | None = None
) -> Incident:
    """Return the incident of that generation, or with None the newest."""
    found = [each for each in fetch(spec, replica) if generation in (None, each.generation.number)]
    if not found:
        which = "" if generation is None else f" of generation {generation}"
        which += "" if replica is None else f" of replica {replica}"
        remedy = "List them with `trtctl incidents`."
        raise refusal(Cause.INCIDENT_MISSING, f"There is no incident{which}.", remedy)
    replicas = sorted({each.replica for each in found if each.replica})
    if generation is not None and len(replicas) > 1:
        message = f"Replicas {spans(replicas)} each had a generation {generation} that failed."
        raise refusal(Cause.REPLICA_AMBIGUOUS, message, "Choose one with --replica.")
    return found[-1]


def _lines_of_peers(daemon: daemons.Daemon, found: list[Incident]) -> list[protocol.LastLines]:
    """Return the last lines of lost hosts, which the next hosts in the list have kept."""

    def of_peer(host: str) -> list[protocol.LastLines]:
        with contextlib.suppress(TrtdError):  # such as for a user who may not read logs
            return daemon.client.ask(protocol.GetLastLines(), list[protocol.LastLines], host)
        return []

    status = daemon.status
    hosts = [each.host for each in status.members]
    present = {each.host for each in status.members if each.pid}
    asked = {status.host or ""}
    lost = {each.fault.host or "" for each in found if last_lines.are_wanted(each)}
    for host in lost:
        asked.update([e for e in last_lines.after(host, hosts) if e in present][:_MOST_MEMBERS])
    answers = threads.map_all(of_peer, list(asked) if lost else [])
    return list(itertools.chain(*answers))


def _lines_on_disk(spec: str | JobClient, found: list[Incident]) -> list[protocol.LastLines]:
    from trtd._spec.reader import read_spec

    if any(map(last_lines.are_wanted, found)):
        with contextlib.suppress(TrtdError):  # a job's spec may be long gone
            read = read_spec(spec.record() if isinstance(spec, JobClient) else locate(spec))
            places = (e for at in folders.state_folders_of(read) for e in folders.matches(at, "*"))
            return [lines for folder in places for lines in last_lines.read(folder)]
    return []


def _of_job(job: JobClient) -> list[Incident]:
    from trtd._slurm import job_artifacts

    folder = job.folder
    if folder and folder.record() is None:  # it was refused before any launch
        return []
    return job_artifacts.incidents(job.record())


def _from_disk(spec: str) -> list[Incident]:
    from trtd._spec.reader import read_spec

    places = folders.state_folders_of(read_spec(locate(spec)))
    kept = [each for at in places for each in folders.matches(at, f"*/{records.INCIDENT_FOLDER}")]
    found = [incident for folder in kept for incident in records.read_incidents(folder)]
    if kept and not found:
        message = "No daemon runs, and the incidents kept here cannot be read."
        raise refusal(Cause.PERMISSION_DENIED, message, "Use sudo.", str(kept[0]))
    return found


def latest_versions(copies: Iterable[Incident]) -> list[Incident]:
    """Return each incident once, in the latest version among several members' records."""
    latest = {(each.replica, each.generation): each for each in sorted(copies, key=version)}
    if any(replica for replica, _ in latest):  # each counts its own generations
        return sorted(latest.values(), key=lambda each: (each.fault.at, each.generation.number))
    return sorted(latest.values(), key=lambda each: (each.generation.number, each.fault.at))
