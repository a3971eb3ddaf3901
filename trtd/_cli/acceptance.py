"""The steps of `trtctl accept`, and its report."""

import asyncio
import contextlib
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec

from trtd._cli import checking, collective, daemons, incidents
from trtd._cli.status import until_serving
from trtd._collective.result import Link
from trtd._daemon import protocol
from trtd._daemon.protocol import Status
from trtd._findings import Finding, TrtdError, errors
from trtd._gang.incident import phases
from trtd._health.errors import ProbeError
from trtd._health.probe import Prober
from trtd._model.facts import Probe
from trtd._plan.inventory import Inventory
from trtd._spec.hostlist import fold
from trtd._spec.reader import read_spec
from trtd._words import count

_REQUESTS = 5
_REQUEST_SECONDS = 60.0
_INCIDENTS = 10


class Step(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    passed: bool
    summary: str
    seconds: float
    findings: tuple[Finding, ...]


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    """An incident without its last lines, which may hold prompts."""

    generation: int
    rank: int | None
    finding: Finding
    phases: dict[str, float]


class Report(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    passed: bool
    at: float
    trtd: str
    system: str
    steps: tuple[Step, ...]
    settings: dict[str, object]
    status: Status
    hosts: dict[str, Inventory]
    links: tuple[Link, ...]
    incidents: tuple[Failure, ...]


Outcome = tuple[str, tuple[Finding, ...]]


class Run:
    def __init__(self, spec: daemons.Target, timeout: float | None) -> None:
        self._target = spec
        self._timeout = timeout
        self._done: list[Step] = []
        self._links: tuple[Link, ...] = ()
        found = daemons.statuses(spec)
        self._status = found[0] if len(found) == 1 else daemons.connect(spec).status
        if not self._status.spec:
            raise TrtdError(*self._status.findings)

    def steps(self, kill_rank: int | None) -> Iterator[Step]:
        yield self._step("check", self._check)
        yield (serving := self._step("serve", self._serve))
        if not serving.passed:
            return
        yield self._step("collective", self._collective)
        yield (tokens := self._step("tokens", self._tokens))
        if kill_rank is not None and tokens.passed:
            yield (recovery := self._step("recovery", partial(self._recover, kill_rank)))
            if recovery.passed:
                yield self._step("tokens", self._tokens)

    def report(self) -> Report:
        return Report(
            passed=all(step.passed for step in self._done),
            at=time.time(),
            trtd=importlib.metadata.version("trtd"),
            system=f"{platform.platform()}, Python {platform.python_version()}",
            steps=tuple(self._done),
            settings=self._settings(),
            status=self._status,
            hosts=dict(self._inventories()),
            links=self._links,
            incidents=tuple(self._failures())[-_INCIDENTS:],
        )

    def _step(self, name: str, work: Callable[[], Outcome]) -> Step:
        started = time.monotonic()
        try:
            summary, findings = work()
        except TrtdError as error:
            summary, findings = "It could not be done.", error.findings
        step = Step(
            name=name,
            passed=not errors(findings),
            summary=summary,
            seconds=round(time.monotonic() - started, 3),
            findings=findings,
        )
        self._done.append(step)
        return step

    def _check(self) -> Outcome:
        checked = checking.check(self._status.spec, offline=False, deep=True, host=None)
        hosts = f", on {fold(checked.hosts)}" if checked.hosts else ""
        return f"It read {checked.read}{hosts}.", checked.findings

    def _serve(self, after: int = 0) -> Outcome:
        if self._status.host is not None:
            # It gives up at the first failure that it has not seen before.
            last = self._status.last_incident
            seen = max(after, last.generation if last and self._status.state != "serving" else 0)
            (self._status, *_), _ = until_serving(
                self._target, self._timeout, seen, narrate=False, once=True
            )
        status = self._status
        if status.state == "serving" and status.generation > after:
            return status.summary, ()
        message, remedy = f"The deployment is {status.state}.", "`trtctl status` says why."
        finding = Finding(cause="not-launched", message=message, remedy=remedy)
        return status.summary, errors(status.findings) or (finding,)

    def _collective(self) -> Outcome:
        result = collective.run(self._status.spec)
        self._links = result.links
        return f"MPI was tried over {count(len(result.links), 'link')}.", result.findings

    def _tokens(self) -> Outcome:
        """From here, and so by the way that a client takes."""
        status = self._status
        client = daemons.connect(self._target).client
        probe = client.ask(protocol.GetProbe(), Probe, status.head)
        seconds = asyncio.run(_time_requests(status.endpoints.grpc or "", probe))
        took = f"{1000 * statistics.median(seconds):.0f} ms"
        return f"{_REQUESTS} requests to {probe.model} each gave a token, in {took} as a rule.", ()

    def _recover(self, rank: int) -> Outcome:
        daemon = daemons.connect(self._target)
        before = self._status = daemon.status
        host = next((each.host for each in before.ranks if each.rank == rank), before.head)
        started = time.monotonic()
        daemon.client.ask(protocol.KillRank(before.generation, rank), type(None), host)
        summary, findings = self._serve(before.generation)
        if findings:
            return summary, findings
        summary = f"Rank {rank} on {host} was killed, and the next token came after "
        summary += f"{time.monotonic() - started:.1f} s."
        last = self._status.last_incident
        if last and (last.generation, last.rank) == (before.generation, rank):
            return summary, ()
        message = f"The incident does not blame rank {rank}."
        remedy = "Report this, with what `trtctl incidents show` prints."
        return summary, (Finding(cause="internal-error", message=message, remedy=remedy),)

    def _settings(self) -> dict[str, object]:
        """Of the server's arguments and environment, only the names: a value may be a secret."""
        try:
            spec = read_spec(Path(self._status.spec))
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

    def _inventories(self) -> Iterator[tuple[str, Inventory]]:
        with contextlib.suppress(TrtdError):
            client = daemons.connect(self._target).client
            for host in (each.host for each in self._status.members if each.role != "absent"):
                with contextlib.suppress(TrtdError):
                    yield host, client.ask(protocol.GetInventory(), Inventory, host)

    def _failures(self) -> Iterator[Failure]:
        with contextlib.suppress(TrtdError):
            for each in incidents.fetch(self._target):
                yield Failure(
                    generation=each.generation.number,
                    rank=each.fault.rank,
                    finding=each.fault.finding,
                    phases=phases(each),
                )


async def _time_requests(endpoint: str, probe: Probe) -> list[float]:
    address, _, port = endpoint.rpartition(":")
    prober, seconds = Prober(address, int(port), probe), []
    try:
        for _ in range(_REQUESTS):
            started = time.monotonic()
            await asyncio.wait_for(prober.ask(), _REQUEST_SECONDS)
            seconds.append(time.monotonic() - started)
    except (ProbeError, asyncio.TimeoutError) as error:
        why = str(error) or f"no answer within {_REQUEST_SECONDS:g} s"
        raise TrtdError(
            Finding(
                cause="probe-failed",
                where=endpoint,
                message=f"A request for one token failed: {why}",
                remedy="Check that this machine may reach that port, and read rank 0's log.",
            )
        ) from error
    finally:
        await prober.close()
    return seconds
