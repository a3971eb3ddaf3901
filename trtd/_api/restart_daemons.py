"""Restarts the daemons of a deployment from the installed code, one by one, under their ranks."""

import uuid
from collections.abc import Callable
from typing import Literal, TypeVar

import msgspec

from trtd._api.daemons import Daemon
from trtd._api.polling import Deadline, Narrator, pause, silent
from trtd._causes import Cause
from trtd._core.view import MemberView
from trtd._daemon import protocol
from trtd._daemon.protocol import DaemonState, Status
from trtd._findings import Finding, TrtdError, errors, refusal
from trtd._spec.hostlist import fold

T = TypeVar("T")
SILENCE_SECONDS = 60.0  # for which a restarted daemon may be out of reach, or go unheard
Result = Literal["restarted", "failed", "untouched", "absent"]


class MemberResult(msgspec.Struct, frozen=True, kw_only=True):
    """What became of one member's daemon, and the version that it was last seen to run."""

    host: str
    result: Result
    version: str | None


class RestartReport(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `trtctl restart-daemon`, with the members in the order of their turns."""

    members: list[MemberResult]
    findings: list[Finding]

    @property
    def succeeded(self) -> bool:
        return not errors(self.findings)


def _in_order(status: Status) -> list[MemberView]:
    """Return the members in the order of their restarts: spares, workers, heads, the leader."""
    heads, last = {each.head for each in status.replicas}, status.coordinator
    return sorted(
        status.members, key=lambda each: (each.host == last, each.host in heads, bool(each.gpus))
    )


def restart_daemons(daemon: Daemon, timeout: float | None, say: Narrator = silent) -> RestartReport:
    """Restart each member's daemon, and stop at the first that fails."""
    if daemon.status.coordinator is None:
        message = f"No head answers, so the members are not known. {daemon.status.summary}"
        raise refusal(Cause.HOST_ABSENT, message, "Try again once `trtctl status` shows a head.")
    status, deadline = _whole_status(daemon, None), Deadline(timeout)
    present = [member.host for member in status.members if member.answers]
    _require_supervisors(daemon, present)
    results: list[MemberResult] = []
    failure: tuple[Finding, ...] = ()
    for member in _in_order(status):
        result: Result = "untouched" if member.host in present else "absent"
        version = member.version
        if result == "untouched" and not failure:
            try:
                restart = _Restart(daemon, member.host, deadline)
                new = restart.run()
                say(f"{member.host} runs trtd {new.build}.")
                result, version = "restarted", new.version
                restart.require_no_incident()
            except TrtdError as error:
                result, failure = "failed", error.findings
        results.append(MemberResult(host=member.host, result=result, version=version))
    absent = [member.host for member in status.members if not member.answers]
    return RestartReport(members=results, findings=[*failure, *_absent(absent)])


class _Restart:
    """The restart of one member's daemon. Its methods raise TrtdError where it fails."""

    def __init__(self, daemon: Daemon, host: str, deadline: Deadline) -> None:
        self._daemon, self._client = daemon, daemon.client
        self._host, self._deadline = host, deadline
        self._before = self._status()

    def run(self) -> DaemonState:
        """Return the new daemon, once it and the head have heard from each other."""
        ticket = self._client.ask(protocol.RestartDaemon(uuid.uuid4().hex), str, self._host)
        while (new := self._retrying(self._state)).upgrade and new.upgrade.state == "pending":
            self._pause()
        if new.upgrade is None or new.upgrade.ticket != ticket:
            raise self._failure("Something else has restarted this member meanwhile.")
        if new.upgrade.state == "failed":
            raise self._failure(
                f"{new.upgrade.reason} The old trtd, {new.build}, runs on.",
                "Install a trtd that works, or the one that runs, and try again.",
            )
        return new

    def require_no_incident(self) -> None:
        """Raise if the ranks have failed meanwhile, since the new daemon may be the reason."""
        before, now = self._before, self._retrying(self._status)
        known = {each.last_incident for each in before.every_replica}
        served = {each.generation for each in before.every_replica if each.state == "serving"}
        for incident in {each.last_incident for each in now.every_replica} - known:
            if incident is None or incident.generation not in served:
                continue
            raise self._failure(
                f"Generation {incident.generation} has failed during this daemon's restart: "
                f"{incident.cause}.",
                "See `trtctl incidents show`. If the new trtd is not the reason, try again.",
            )

    def _state(self) -> DaemonState:
        """Return the member's daemon. A new one counts only once the head hears it."""
        state = self._client.ask(protocol.GetDaemon(), DaemonState, self._host)
        if state.upgrade and state.upgrade.state == "done":
            self._require_heard(state.pid)
        return state

    def _status(self) -> Status:
        return _whole_status(self._daemon, self._host)

    def _require_heard(self, pid: int) -> None:
        status = self._status()
        pids = {member.host: member.pid for member in status.members}
        if status.coordinator is None or pids.get(self._host) != pid:
            raise self._failure("The new daemon and the head do not hear each other.")
        heard = (each.host for each in self._before.members if each.pid and each.host in pids)
        if status.coordinator == self._host and (
            lost := [host for host in heard if not pids[host]]
        ):
            raise self._failure(f"The new daemon, the head, does not hear {fold(lost)}.")

    def _retrying(self, attempt: Callable[[], T]) -> T:
        """Repeat the attempt until it raises no error, since a restarting daemon is away."""
        silence = Deadline(SILENCE_SECONDS)
        while True:
            try:
                return attempt()
            except TrtdError:
                if silence.has_passed:
                    raise
            self._pause()

    def _pause(self) -> None:
        if self._deadline.has_passed:
            seconds = self._deadline.seconds
            raise self._failure(f"Gave up after {seconds:g} s. This daemon's restart goes on.")
        pause()

    def _failure(
        self, message: str, remedy: str = "See `trtctl status`, and that host's log."
    ) -> TrtdError:
        return refusal(Cause.UPGRADE_FAILED, message, remedy, self._host)


def _whole_status(daemon: Daemon, host: str | None) -> Status:
    """Return that member's status, or its leader's where the member has only an outline."""
    status = daemon.client.ask(protocol.GetStatus(), Status, host)
    if status.is_outline:
        return daemon.client.ask(protocol.GetStatus(), Status, status.coordinator)
    return status


def _require_supervisors(daemon: Daemon, hosts: list[str]) -> None:
    def lacks_one(host: str) -> bool:
        with protocol.unless_unknown():
            daemon.client.ask(protocol.GetDaemon(), DaemonState, host)
            return False
        return True

    # An old daemon would not pass this request on, so the one that is connected to goes first.
    asked = daemon.status.host or ""
    if old := [asked] if lacks_one(asked) else list(filter(lacks_one, hosts)):
        raise refusal(
            Cause.SUPERVISOR_MISSING,
            "This host runs trtd 0.2.0 or earlier, whose ranks end with their daemon. "
            "No daemon was restarted.",
            "Install the new trtd, then stop the deployment on all hosts and start it again. "
            "That costs one load, and later upgrades none.",
            fold(old),
        )


def _absent(hosts: list[str]) -> list[Finding]:
    warning = Finding(
        cause=Cause.HOST_ABSENT,
        severity="warning",
        where=fold(hosts),
        message="This host's trtd does not answer, so it was not restarted.",
        remedy="Install the same trtd there. If its daemon still runs, run this again later.",
    )
    return [warning] if hosts else []
