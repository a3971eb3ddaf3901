"""Tries a deployment from end to end, and writes a report of it."""

import asyncio
import contextlib
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import msgspec

from trtd._aio import with_timeout
from trtd._api import check, collective, daemons, incidents, waiting
from trtd._api.polling import Narrator
from trtd._causes import Cause
from trtd._collective.result import LinkSpeed
from trtd._core.incidents import phases
from trtd._core.view import Endpoints, ReplicaView
from trtd._daemon import protocol
from trtd._daemon.protocol import Status
from trtd._findings import Finding, TrtdError, errors, refusal
from trtd._host import programs
from trtd._planning.inventory import Inventory
from trtd._planning.model_facts import Probe
from trtd._servers.interface import ProbeError
from trtd._servers.registry import SERVERS
from trtd._spec.hostlist import fold
from trtd._spec.reader import read_spec
from trtd._spec.secrets import read_env_file, redact
from trtd._words import count

_INCIDENTS = 10  # in a report
_REQUESTS = 5
_REQUEST_SECONDS = 60.0


class AcceptanceStep(msgspec.Struct, frozen=True, kw_only=True):
    """How one step of an acceptance run went."""

    name: str
    passed: bool
    summary: str
    seconds: float
    findings: tuple[Finding, ...]


class ReportedIncident(msgspec.Struct, frozen=True, kw_only=True):
    """An incident without its last lines, which may hold prompts."""

    generation: int
    replica: int | None
    rank: int | None
    finding: Finding
    phases: dict[str, float]


class AcceptanceReport(msgspec.Struct, frozen=True, kw_only=True):
    """The report of a run. It is made to be published, so it holds no secret and no log."""

    version: int = 1
    passed: bool
    at: float
    trtd: str
    system: str
    steps: tuple[AcceptanceStep, ...]
    settings: dict[str, object]
    status: Status
    hosts: dict[str, Inventory]
    links: tuple[LinkSpeed, ...]
    incidents: tuple[ReportedIncident, ...]


_Outcome = tuple[str, tuple[Finding, ...]]  # a step's summary and findings


class AcceptanceRun:
    """One acceptance run of one deployment."""

    def __init__(self, spec: daemons.Deployment, timeout: float | None, say: Narrator) -> None:
        self._spec, self._timeout, self._say = spec, timeout, say
        self._steps: list[AcceptanceStep] = []
        self._links: tuple[LinkSpeed, ...] = ()
        if not (status := self._look()).spec:
            remedy = "Run this once the job has started, as after `trtctl wait --job ID`."
            early = Finding(cause=Cause.NOT_LAUNCHED, message=status.summary, remedy=remedy)
            raise TrtdError(*errors(status.findings) or [early])

    def steps(self, kill_rank: int | None, replica: int | None = None) -> Iterator[AcceptanceStep]:
        """Do each step, and yield how it went. Steps that depend on a failed one are left out."""
        yield (serving := self._step("serve", self._serve))
        yield self._step("check", self._check)  # not before: a host that is yet to join fails it
        if not serving.passed:
            return
        yield self._step("collective", self._collective)
        yield (tokens := self._step("tokens", self._tokens))
        if kill_rank is not None and tokens.passed:
            yield (recovery := self._step("recovery", partial(self._recover, kill_rank, replica)))
            if recovery.passed:
                yield self._step("tokens", self._tokens)

    def write_report(self, path: Path, *, passed: bool) -> AcceptanceReport:
        """Write the report of the steps so far, with what the hosts say now."""
        with contextlib.suppress(TrtdError):
            self._look()
        report = AcceptanceReport(
            passed=passed,
            at=time.time(),
            trtd=importlib.metadata.version("trtd"),
            system=f"{platform.platform()}, Python {platform.python_version()}",
            steps=tuple(self._steps),
            settings=_settings(Path(self._status.spec)),
            status=self._status,
            hosts=dict(_inventories(self._spec)),
            links=self._links,
            incidents=tuple(_incidents(self._spec))[-_INCIDENTS:],
        )
        path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        return report

    def _look(self) -> Status:
        found = daemons.statuses(self._spec)
        self._status = found[0] if len(found) == 1 else daemons.connect(self._spec).status
        return self._status

    def _step(self, name: str, work: Callable[[], _Outcome]) -> AcceptanceStep:
        started = time.monotonic()
        try:
            summary, findings = work()
        except TrtdError as error:
            summary, findings = "The step could not be done.", error.findings
        step = AcceptanceStep(
            name=name,
            passed=not errors(findings),
            summary=summary,
            seconds=round(time.monotonic() - started, 3),
            findings=findings,
        )
        self._steps.append(step)
        return step

    def _check(self) -> _Outcome:
        checked = check.check(self._status.spec, offline=False, deep=True, host=None)
        hosts = f", on {fold(checked.hosts)}" if checked.hosts else ""
        return f"Checked {checked.read}{hosts}.", checked.findings

    def _serve(self, killed: ReplicaView | None = None) -> _Outcome:
        """Wait until all replicas serve, and one that was `killed` in a later generation."""
        status, after = self._look(), killed.generation if killed else 0
        replica = killed.replica if killed else None
        if status.host is not None and (after or not waiting.serves(status)):
            # An incident from before this step is no reason to give up.
            failed = (each.last_incident for each in status.every_replica if each.last_incident)
            result = waiting.wait(
                self._spec,
                self._timeout,
                after=after or max((each.generation for each in failed), default=0),
                of_replica=replica,
                one_launch=True,
                say=self._say,
            )
            if result.timed_out:
                self._say(f"Gave up after {self._timeout:g} s.")
            status = self._status = result.statuses[0]
        if waiting.serves(status, after=after, of_replica=replica):
            return status.summary, ()
        message, remedy = f"The deployment is {status.state}.", "`trtctl status` says why."
        if status.state == "serving":
            message = "Not all replicas serve."
        finding = Finding(cause=Cause.NOT_LAUNCHED, message=message, remedy=remedy)
        return status.summary, errors(status.findings) or (finding,)

    def _collective(self) -> _Outcome:
        result = collective.run(self._status.spec)
        self._links = result.links
        if any(each.cause == Cause.COLLECTIVE_SKIPPED for each in result.findings):
            return "There is no MPI to try, since this server uses none.", result.findings
        return f"MPI was tried over {count(len(result.links), 'link')}.", result.findings

    def _tokens(self) -> _Outcome:
        """Ask each replica for tokens from this machine, and so over a client's path."""
        status, client = self._status, daemons.connect(self._spec).client
        serving = [each for each in status.every_replica if each.state == "serving"]
        medians, model = [], ""
        for each in serving:
            request = protocol.GetProbe(each.replica if status.wanted_replicas else None)
            probe = client.ask(request, Probe, each.head)
            env = _rank_environment(Path(status.spec)) if probe.key_variable else {}
            medians.append(
                statistics.median(asyncio.run(_time_requests(each.endpoints, probe, env)))
            )
            model = probe.model
        took = f"in a median of {1000 * max(medians):.0f} ms"
        if len(serving) > 1:
            model, took = f"{model} on each of {len(serving)} replicas", f"{took} on the slowest"
        return f"{_REQUESTS} requests to {model} each gave a token, {took}.", ()

    def _recover(self, rank: int, replica: int | None) -> _Outcome:
        daemon = daemons.connect(self._spec)
        status = self._status = daemon.status
        before = _serving_copy(status, replica)
        replica = before.replica if status.wanted_replicas else None
        host = next((each.host for each in before.ranks if each.rank == rank), before.head)
        started = time.monotonic()
        daemon.client.ask(protocol.KillRank(before.generation, rank, replica), type(None), host)
        summary, findings = self._serve(before)
        if findings:
            return summary, findings
        whose = f" of replica {replica}" if replica else ""
        summary = f"Rank {rank}{whose} on {host} was killed, and the next token came after "
        summary += f"{time.monotonic() - started:.1f} s."
        last = _serving_copy(self._status, before.replica).last_incident
        if last and (last.generation, last.rank) == (before.generation, rank):
            return summary, ()
        message = f"The incident does not blame rank {rank}."
        remedy = "Report this, with what `trtctl incidents show` prints."
        return summary, (Finding(cause=Cause.INTERNAL_ERROR, message=message, remedy=remedy),)


def _serving_copy(status: Status, replica: int | None) -> ReplicaView:
    """Return the entry of that replica, or with None of the first that serves."""
    for each in status.every_replica:
        if each.state == "serving" and replica in (None, each.replica):
            return each
    message = f"Replica {replica} does not serve." if replica else "No replica serves."
    raise refusal(Cause.NOT_LAUNCHED, message, "See the replicas with `trtctl status`.")


def _rank_environment(spec_path: Path) -> dict[str, str]:
    """Return the ranks' variables as this machine has them. No daemon gives out an API key."""
    spec = read_spec(spec_path)
    return {**programs.environment(spec), **(read_env_file(spec.env_file) if spec.env_file else {})}


async def _time_requests(endpoints: Endpoints, probe: Probe, env: Mapping[str, str]) -> list[float]:
    prober, seconds = SERVERS[probe.server].server.prober(endpoints, env), []
    try:
        for _ in range(_REQUESTS):
            started = time.monotonic()
            await with_timeout(prober.ask(probe), _REQUEST_SECONDS)
            seconds.append(time.monotonic() - started)
    except (ProbeError, asyncio.TimeoutError) as error:
        why = (
            redact(str(error), {probe.key_variable: env.get(probe.key_variable, "")})
            or f"no answer within {_REQUEST_SECONDS:g} s"
        )
        message = f"A request for one token failed: {why}"
        remedy = "Check that this machine may reach that port, and read rank 0's log."
        if probe.key_variable:
            remedy += f" An API key is taken from {probe.key_variable}, in this machine's env file."
        raise refusal(Cause.PROBE_FAILED, message, remedy, prober.endpoint) from error
    finally:
        await prober.close()
    return seconds


def _settings(spec_path: Path) -> dict[str, object]:
    """Return the spec's settings, without the values of arguments and variables, for secrecy."""
    try:
        spec = read_spec(spec_path)
    except TrtdError:
        return {}
    flags = [word.partition("=")[0] for word in spec.server_args if word.startswith("--")]
    return {
        "server_args": flags,
        "env": sorted(spec.env),
        "timeouts": spec.timeouts,
        "restarts": spec.restarts,
        "waive": sorted(spec.waive),
    }


def _inventories(spec: daemons.Deployment) -> Iterator[tuple[str, Inventory]]:
    with contextlib.suppress(TrtdError):
        daemon = daemons.connect(spec)
        for host in (each.host for each in daemon.status.members if each.answers):
            with contextlib.suppress(TrtdError):
                yield host, daemon.client.ask(protocol.GetInventory(), Inventory, host)


def _incidents(spec: daemons.Deployment) -> Iterator[ReportedIncident]:
    with contextlib.suppress(TrtdError):
        for each in incidents.fetch(spec):
            yield ReportedIncident(
                generation=each.generation.number,
                replica=each.replica,
                rank=each.fault.rank,
                finding=each.fault.finding,
                phases=phases(each),
            )
