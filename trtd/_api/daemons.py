"""Finds a deployment's daemons: on this host, else over the mesh, or else what they have left."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from trtd._api import threads
from trtd._api.coordinator import Coordinator
from trtd._causes import Cause
from trtd._core.view import State
from trtd._daemon import records
from trtd._daemon.client import ControlClient, NoDaemonError
from trtd._daemon.protocol import Status
from trtd._findings import Finding, TrtdError, refusal
from trtd._host import folders
from trtd._slurm import service
from trtd._slurm.job_client import JobClient
from trtd._spec import hostlist, job
from trtd._spec.locate import SPEC_FOLDER, is_name, locate
from trtd._words import local_time

Deployment = str | JobClient | None  # a SPEC, a Slurm job, or whichever one runs on this host
_Ask = Callable[[ControlClient], Status]


@dataclass(frozen=True)
class Daemon:
    """A daemon that answers, with the status that it gave when it was found."""

    client: ControlClient
    status: Status

    @cached_property
    def coordinator(self) -> Coordinator:
        return Coordinator(self.client, self.status)

    def refreshed(self) -> "Daemon":
        """Return this daemon with its present status."""
        return Daemon(self.client, self.client.await_daemon()).with_leader()

    def with_leader(self) -> "Daemon":
        """Return this daemon once its replicas have a leader that answers, if one comes soon.

        Without a leader, a member knows only of its own host.
        """
        with contextlib.suppress(TrtdError):
            return Daemon(self.client, self.coordinator.current_status())
        return self

    def host_named(self, name: str) -> str:
        """Return the host list's spelling of a name that the operator typed."""
        hosts = [member.host for member in self.status.members]
        if found := hostlist.find(name, hosts):
            return found
        if self.status.coordinator is None:  # it knows only itself, so the daemon has to judge
            return name
        message = f"'{name}' is not among the hosts of {self.status.deployment}."
        raise refusal(Cause.HOST_NOT_LISTED, message, f"Name one of {hostlist.fold(hosts)}.")


def resolved(spec: Deployment) -> Deployment:
    """Turn the path of a job's record, which its status gives as `spec`, into that job."""
    if isinstance(spec, str) and job.is_record(path := locate(spec)):
        return JobClient(job.read_record(path).job)
    return spec


def statuses(spec: Deployment, *, own_first: bool = False) -> list[Status]:
    """Return the status of that deployment, or of all here, also where no daemon runs.

    With `own_first`, a machine that is one of the deployment's hosts asks no other.
    """
    if isinstance(spec := resolved(spec), JobClient):
        return [service.status_of(spec)]
    return _statuses_of_all(own_first) if spec is None else _statuses_of(spec, own_first)


def _statuses_of(spec: str, own_first: bool) -> list[Status]:
    daemons, silent = _running(spec)
    if daemons:
        return [each.status for each in daemons]
    if silent:
        return [_bare_status("unknown", spec, silent[0])]
    exits = _last_exits(spec)
    # If this host's daemon has refused or failed, that is shown whatever the others do.
    if all(each.state == "stopped" for each in exits) and (
        remote := _remote_statuses(spec, own_first)
    ):
        return remote
    return [_exit_status(exits[-1]) if exits else _bare_status("stopped", spec, _no_daemon(spec))]


def _statuses_of_all(own_first: bool) -> list[Status]:
    daemons, silent = _running(None)
    found = [each.status for each in daemons]
    running = {each.spec for each in found}
    ended = [_exit_status(each) for each in _last_exits(None) if each.spec not in running]
    if not (found or silent) and (remote := _remote_statuses(None, own_first)):
        failed = {each.spec: each for each in ended if each.state != "stopped"}
        return [*(each for each in remote if each.spec not in failed), *failed.values()]
    found += [*ended, *(_bare_status("unknown", None, each) for each in silent)]
    return found or [_bare_status("stopped", None, _no_daemon(None))]


def most_urgent(found: list[Status]) -> Status:
    """Return the status to look at first. Ended daemons count only if no other runs."""
    running = [each for each in found if each.host or each.state == "unknown"] or found
    return min(running, key=lambda each: (each.state == "serving", not _lacks_replicas(each)))


def _lacks_replicas(status: Status) -> bool:
    return status.state == "serving" and status.ready_replicas < (status.wanted_replicas or 0)


def connect(spec: Deployment, *, own_first: bool = False) -> Daemon:
    """Return a daemon of the one deployment that is meant. `own_first` is as for `statuses`."""
    return find(spec, own_first=own_first).with_leader()


def find(spec: Deployment, *, own_first: bool = False) -> Daemon:
    """Like `connect`, but do not wait for a leader."""
    if isinstance(spec := resolved(spec), JobClient):
        return Daemon(*spec.connect())
    daemons, silent = _running(spec)
    if silent and not daemons:  # it may be restarting
        daemons, silent = _running(spec, ControlClient.await_daemon)
    if silent and not daemons:
        raise TrtdError(*silent)
    return only(daemons or _remote_daemons(spec, own_first)[0])


def only(daemons: list[Daemon]) -> Daemon:
    """Return the one daemon. If there are several, ask the operator for a SPEC."""
    if len(daemons) > 1:
        names = ", ".join(daemon.status.spec for daemon in daemons)
        message = f"Several deployments run here: {names}."
        raise refusal(Cause.SPEC_AMBIGUOUS, message, "Give one as SPEC.")
    return daemons[0]


def connect_all() -> tuple[list[Daemon], list[Finding]]:
    """Return a daemon of each deployment here, and a finding for each that does not answer."""
    daemons, silent = _running(None)
    if silent and not daemons:
        raise TrtdError(*silent)
    if not daemons:
        daemons, silent = _remote_daemons(None, own_first=False)
    return [each.with_leader() for each in daemons], silent


def running_here(spec: str | None) -> list[Daemon]:
    """Return the daemons that answer at a control socket, one of each deployment."""
    return _running(spec)[0]


def has_spec(spec: str) -> bool:
    return os.path.exists(locate(spec))


def known_specs() -> list[Path]:
    """Return the specs in /etc/trtd, and the others of which a member runs here."""
    paths = [locate(str(each)) for each in folders.matches(SPEC_FOLDER, "*.toml")]
    if linked := folders.linked_specs():
        from trtd._api import remote

        paths += filter(remote.is_in_use_here, linked)
    return paths


def state_folders(spec: str | None) -> list[Path]:
    """Return the deployments' state folders on this machine, without reading any `state_dir`."""
    return folders.deployment_states(None if spec is None else locate(spec))


def _running(
    spec: str | None, ask: _Ask = ControlClient.status
) -> tuple[list[Daemon], list[Finding]]:
    """Return one daemon of each deployment, and a finding for each that does not answer."""
    patterns = [folders.socket_pattern(None, spec if spec is None else locate(spec), None)]
    if spec is not None and is_name(spec):
        patterns.append(folders.socket_pattern(spec, None, None))
    paths = next(filter(None, map(folders.find_sockets, patterns)), [])
    answers = threads.map_all(partial(_ask_socket, ask), paths)
    # Several members may share this machine. Prefer the head, and then one that follows a head.
    daemons = sorted(
        (answer for answer in answers if isinstance(answer, Daemon)),
        key=lambda each: (
            each.status.state == "serving" and each.status.coordinator == each.status.host,
            each.status.coordinator == each.status.host,
            each.status.coordinator is not None,
        ),
    )
    best = {daemon.status.spec: daemon for daemon in daemons}
    heard = {
        folders.socket_pattern(d.status.deployment, Path(d.status.spec), None) for d in daemons
    }
    silent = [
        answer
        for path, answer in zip(paths, answers, strict=True)
        if isinstance(answer, Finding) and not any(map(path.match, heard))
    ]
    return [best[spec] for spec in sorted(best)], silent


def _ask_socket(ask: _Ask, path: Path) -> Daemon | Finding | None:
    """Return the daemon at that socket, or why it does not answer. None if nothing listens."""
    client = ControlClient(path)
    try:
        return Daemon(client, ask(client))
    except NoDaemonError:
        return None
    except TrtdError as error:
        return error.findings[0]


def _over_mesh(spec: str | None, own_first: bool) -> list[Daemon | Status]:
    """Return a daemon of each deployment, or else the status "unknown". Stopped ones have none."""
    paths = known_specs() if spec is None else [locate(spec)] if has_spec(spec) else []
    if not paths:
        return []
    from trtd._api import remote  # only now, since ZeroMQ is slow to import

    def look(path: Path) -> Daemon | Status | None:
        try:
            found = remote.find(path, unless_member=own_first)
        except remote.CannotKnowError as error:
            summary = f"Whether {path.stem} serves cannot be known: its daemon cannot be asked."
            if not remote.is_in_use_here(path):
                summary = (
                    f"No daemon runs on this host. Whether {path.stem} serves cannot be known "
                    "from here."
                )
            return Status(
                state="unknown",
                summary=summary,
                findings=error.findings,
                deployment=path.stem,
                spec=str(path),
                host=None,
                is_remote=True,
            )
        return Daemon(*found) if found else None

    return list(filter(None, threads.map_all(look, paths)))


def _remote_statuses(spec: str | None, own_first: bool) -> list[Status]:
    return [
        each.status if isinstance(each, Daemon) else each for each in _over_mesh(spec, own_first)
    ]


def _remote_daemons(spec: str | None, own_first: bool) -> tuple[list[Daemon], list[Finding]]:
    """Return the daemons that answer, and why the others do not. Raises NoDaemonError."""
    found = _over_mesh(spec, own_first)
    doubts = [each.findings[0] for each in found if isinstance(each, Status)]
    if daemons := [each for each in found if isinstance(each, Daemon)]:
        return daemons, doubts
    raise NoDaemonError(_no_daemon(spec), *doubts)


def _last_exits(spec: str | None) -> list[records.ExitRecord]:
    """Return how the last daemon of each deployment ended, unless that was a plain stop."""
    exits = []
    for folder in state_folders(spec):
        with contextlib.suppress(OSError, ValueError):
            exits.append(records.read(folder / records.EXIT_FILE, records.ExitRecord))
    if spec is None:  # a spec that has been removed is no deployment any more
        exits = [each for each in exits if os.path.isfile(each.spec)]
    return list({each.spec: each for each in sorted(exits, key=lambda each: each.at)}.values())


def _exit_status(ended: records.ExitRecord) -> Status:
    did = "refused to start" if ended.state == "refused" else ended.state
    return Status(
        state=ended.state,
        summary=f"No daemon runs on this host. The last one {did} at {local_time(ended.at)}.",
        findings=ended.findings,
        deployment=ended.deployment,
        spec=ended.spec,
        host=None,
    )


def _bare_status(state: State, spec: str | None, finding: Finding) -> Status:
    """Return the status of a deployment of which only that finding is known."""
    path = None if spec is None else locate(spec)
    return Status(
        state=state,
        summary=finding.message,
        findings=(finding,),
        deployment=path.stem if path else "",
        spec=str(path or ""),
        host=None,
    )


def _no_daemon(spec: str | None) -> Finding:
    if spec is None:
        message, start = "No daemon runs on this host.", "`systemctl start trtd@NAME`"
    else:
        message = f"No daemon of {locate(spec).stem} runs on this host."
        start = f"`systemctl start trtd@{spec}`" if is_name(spec) else f"`trtd run {spec}`"
        if not os.path.exists(locate(spec)):
            message += f" There is no spec {locate(spec)} either."
    remedy = (
        f"Start one with {start}. One that another user runs by hand is seen only by them, "
        "and a Slurm job's only with --job."
    )
    return Finding(cause=Cause.NO_DAEMON, message=message, remedy=remedy)
