"""Collects what a deployment's hosts know into one file, within a deadline and with no secret."""

import concurrent.futures
import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from trtd._api import check, daemons, incidents, remote, threads
from trtd._api.archive import Archive, Missing
from trtd._api.polling import Deadline
from trtd._causes import Cause
from trtd._core.incidents import Incident
from trtd._daemon import last_lines, protocol, records
from trtd._daemon.client import ControlClient
from trtd._daemon.host_files import GENERATIONS, MAX_BYTES, HostFiles
from trtd._daemon.protocol import DaemonState, FileList, FileText, LastLines, Status
from trtd._findings import TrtdError, by_importance, refusal
from trtd._host import builds, folders
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.checks.preflight import check_hosts
from trtd._planning.inventory import Inventory
from trtd._sizes import MIB
from trtd._slurm.job_client import JobClient
from trtd._spec import job, redaction
from trtd._spec.locate import is_for_a_unit, locate
from trtd._spec.reader import read_spec
from trtd._spec.schema import Spec
from trtd._spec.secrets import read_env_file

T = TypeVar("T")
# One answer may take this long, or this share of the whole time if that is longer.
_ANSWER_SECONDS, _ANSWER_SHARE = 5.0, 1 / 6
_OWN_STATUSES = 16  # hosts whose own status is kept too. Only a few, since each lists all hosts
_JOURNAL_LINES = 2000


@dataclass(frozen=True)
class BundleReport:
    """What a bundle holds, and what it lacks."""

    output: str
    files: list[str]
    missing: list[Missing]


@dataclass
class _Source:
    """All that is known of a deployment before its hosts are asked."""

    path: Path  # of the spec, or of a job's record
    spec: Spec | None = None
    client: ControlClient | None = None
    status: Status | None = None
    missing: list[Missing] = field(default_factory=list)


def make(deployment: daemons.Deployment, output: Path, seconds: float) -> BundleReport:
    """Write the bundle. Whatever has not come within `seconds` is listed as missing."""
    deadline = Deadline(seconds)
    deployment = daemons.resolved(deployment)
    source = _find(deployment, deadline)
    archive = Archive(output, source.path.stem)
    collector = _Collector(deployment or str(source.path), source, archive, deadline)
    try:
        collector.run()
    finally:  # at Ctrl-C too, what has come so far is kept
        missing = collector.finish()
    return BundleReport(str(output), sorted(archive.names), missing)


def _find(deployment: daemons.Deployment, deadline: Deadline) -> _Source:
    """Find the spec and a client: this machine's daemon if it answers soon, else the mesh."""
    if isinstance(deployment, JobClient):
        source = _Source(_within(_left(deadline), deployment.record))
        with _noting_failure(source.missing, "the job's members"):
            source.client, source.status = _within(_answer_seconds(deadline), deployment.look)
    else:
        here: list[daemons.Daemon] = []
        with contextlib.suppress(TrtdError):
            here = _within(_answer_seconds(deadline) / 2, partial(daemons.running_here, deployment))
        source = _Source(locate(deployment) if deployment else _only_spec(here))
        if here:
            source.client, source.status = daemons.only(here).client, here[0].status
            source.path = Path(source.status.spec)
        elif not os.path.lexists(source.path):
            read_spec(source.path)  # which says that there is none
    with _noting_failure(source.missing, "the spec's hosts"):
        source.spec = _within(_answer_seconds(deadline), partial(read_spec, source.path))
    if source.client is None and source.spec and source.spec.has_mesh and not source.spec.job:
        with _noting_failure(source.missing, "the way to the other hosts"):
            source.client = remote.client(source.spec)
    return source


def _only_spec(here: list[daemons.Daemon]) -> Path:
    paths = [Path(each.status.spec) for each in here] or daemons.known_specs()
    if len(paths) == 1:
        return paths[0]
    if paths:
        message = f"Several deployments are known here: {', '.join(map(str, paths))}."
        raise refusal(Cause.SPEC_AMBIGUOUS, message, "Give one as SPEC.")
    raise refusal(Cause.NO_DAEMON, "No daemon runs on this host.", "Give the deployment's SPEC.")


class _Collector:
    """Asks each host in a thread, and reads the state folder of one that does not answer."""

    def __init__(
        self, deployment: str | JobClient, source: _Source, archive: Archive, deadline: Deadline
    ) -> None:
        self._deployment, self._source = deployment, source
        self._archive, self._deadline = archive, deadline
        self._missing = source.missing
        self._pending: set[tuple[str, str]] = set()  # (host, what) that has neither come nor failed
        self._secrets: dict[str, str] = {}
        self._versions: dict[str, DaemonState] = {}
        self._inventories: dict[str, Inventory] = {}
        self._incidents: list[Incident] = []
        self._last_lines: list[LastLines] = []
        members = source.status.members if source.status else ()
        self._present = {each.host for each in members if each.answers}
        hosts = [*(source.spec.hosts if source.spec else ()), *(each.host for each in members)]
        self._hosts = sorted(dict.fromkeys(hosts), key=lambda host: host not in self._present)

    def run(self) -> None:
        self._pending |= {(host, "everything") for host in self._hosts}
        self._attempt("", "spec.toml", self._add_spec)
        others = [
            threads.start(partial(self._attempt, "", what, work))
            for what, work in (
                ("status.json", self._add_status),
                ("journal.log", self._add_journal),
            )
        ]
        of_hosts = threads.start_each(self._add_host, self._hosts)
        concurrent.futures.wait(of_hosts, _left(self._deadline))
        others.append(threads.start(partial(self._attempt, "", "checks.json", self._add_checks)))
        # Checks of inventories take no I/O, so they get a moment even after the deadline.
        concurrent.futures.wait(others, max(_left(self._deadline), 0.5))
        for each in (*of_hosts, *others):
            if each.done():
                each.result()  # a bug must not pass for a missing file

    def finish(self) -> list[Missing]:
        found = incidents.latest_versions(list(self._incidents))
        self._add_json("incidents.json", last_lines.added(found, list(self._last_lines)))
        self._add_json("versions.json", {"trtctl": builds.VERSION, "hosts": dict(self._versions)})
        why = f"It had not come after {self._deadline.elapsed:.0f} s."
        late = [Missing(host=host, what=what, why=why) for host, what in self._pending.copy()]
        missing = sorted(
            msgspec.structs.replace(each, why=redaction.scrub(each.why, self._secrets))
            for each in (*self._missing, *late)
        )
        self._archive.close(missing)
        return missing

    def _add_spec(self) -> None:
        """Add the spec, and learn the secrets to hide. So this comes before all else."""
        path, spec = self._source.path, self._source.spec
        if spec and spec.env_file:
            with contextlib.suppress(TrtdError):  # each host hides its own
                self._secrets |= _within(
                    _answer_seconds(self._deadline), partial(read_env_file, spec.env_file)
                )
        path = Path(job.read_record(path).spec) if job.is_record(path) else path
        text, own = _within(_answer_seconds(self._deadline), partial(redaction.spec_file, path))
        self._secrets |= own
        self._archive.add("spec.toml", redaction.scrub(text, self._secrets))

    def _add_status(self) -> None:
        status = self._source.status
        if status is None or isinstance(self._deployment, JobClient):
            status = daemons.statuses(self._deployment)[0]
        self._add_json("status.json", status)

    def _add_journal(self) -> None:
        """Add this host's journal of the unit, which has what systemd and the supervisor say."""
        path = self._source.path
        if not (is_for_a_unit(path) and self._is_on_a_host()):
            return
        units = [f"--unit={unit}@{path.stem}.service" for unit in ("trtd", "trtd-container")]
        command = [
            "journalctl",
            "--quiet",
            "--output=short-iso",
            f"--lines={_JOURNAL_LINES}",
            *units,
        ]
        done = subprocess.run(
            command, capture_output=True, timeout=_left(self._deadline), check=False
        )
        if not done.stdout:
            message = "This machine's journal has no lines of the unit that this user may read."
            raise refusal(Cause.LOG_MISSING, message, "Use sudo.")
        text = done.stdout.decode(errors="replace")
        self._archive.add("journal.log", redaction.scrub(text, self._secrets))

    def _is_on_a_host(self) -> bool:
        spec = self._source.spec
        return spec is None or remote.is_a_host(spec)

    def _add_checks(self) -> None:
        spec, seen = self._source.spec, dict(self._inventories)
        if spec and seen:
            constraints = PlacementConstraints(spec.head, spec.ranks_per_host)
            seen = {host: seen[host] for host in spec.hosts if host in seen}
            members = self._source.status.members if self._source.status else ()
            drained = [each.host for each in members if each.role == "drained"]
            checked = check_hosts(spec, seen, offline=(), constraints=constraints, drained=drained)
            findings = checked.findings
            hosts = tuple(seen)
        else:
            result = check.check(str(self._source.path), offline=False, deep=False, host=None)
            findings, hosts = result.findings, result.hosts
        self._add_json("checks.json", {"hosts": hosts, "findings": by_importance(findings)})

    def _add_host(self, host: str) -> None:
        client, answers = self._source.client, False
        with _noting_failure(self._missing, "its daemon's answers", host):
            if client is None:
                raise refusal(Cause.NO_DAEMON, "No daemon could be asked.", "")
            _within(_answer_seconds(self._deadline), partial(self._require_answer, client, host))
            answers = True
        if client and answers:
            self._add_answers(client, host)
        else:
            self._attempt(host, "its state folder", partial(self._add_from_disk, host))
        self._pending.discard((host, "everything"))

    def _require_answer(self, client: ControlClient, host: str) -> None:
        """Raise TrtdError unless the host answers. It does not wait for one with no member."""
        spec, status = self._source.spec, self._source.status
        is_present = status and (host == status.host or host in self._present)
        if spec and not is_present and remote.has_no_member(spec, host):
            raise refusal(Cause.NO_DAEMON, "It refuses connections at trtd's ports.", "")
        client.ask(protocol.HasRanks(), bool, host)

    def _add_answers(self, client: ControlClient, host: str) -> None:
        def ask(request: protocol.Request, answer: type[T]) -> T:
            return client.ask(request, answer, host)

        def add_version() -> None:
            self._versions[host] = ask(protocol.GetDaemon(), DaemonState)

        def add_incidents() -> None:
            self._incidents.extend(ask(protocol.GetIncidents(), list[Incident]))
            with contextlib.suppress(TrtdError):  # the list of files says why not
                self._last_lines.extend(ask(protocol.GetLastLines(), list[LastLines]))

        def add_status() -> None:
            if host in self._hosts[:_OWN_STATUSES]:
                self._add_json(f"hosts/{host}/status.json", ask(protocol.GetStatus(), Status))

        def add_inventory() -> None:
            if inventory := ask(protocol.GetInventory(), Inventory | None):  # type: ignore[arg-type]
                self._inventories[host] = inventory
                self._add_json(f"hosts/{host}/inventory.json", inventory)

        def add_files() -> None:
            listing = ask(protocol.ListFiles(), FileList)
            self._add_files(host, listing, lambda name: ask(protocol.GetFile(name), FileText))

        # A survey may hang on a file system, and must not keep the logs out.
        inventory = threads.start(partial(self._attempt, host, "inventory.json", add_inventory))
        steps = {
            "its version": add_version,
            "its incidents": add_incidents,
            "status.json": add_status,
            "its spec and logs": add_files,
        }
        self._pending |= {(host, what) for what in steps}
        self._pending.discard((host, "everything"))
        for what, work in steps.items():
            self._attempt(host, what, work)
        inventory.result()

    def _add_from_disk(self, host: str) -> None:
        """Read the host's state folder, if it is on this machine or on a shared file system."""
        spec = self._source.spec
        places = (each / host for each in (folders.state_folders_of(spec) if spec else ()))
        if spec is None or (folder := next(filter(Path.is_dir, places), None)) is None:
            return
        self._incidents.extend(records.read_incidents(folder / records.INCIDENT_FOLDER))
        self._last_lines.extend(last_lines.read(folder))
        files = HostFiles(spec, folder)
        self._add_files(host, files.listing(), files.read)

    def _add_files(self, host: str, listing: FileList, read: Callable[[str], FileText]) -> None:
        def add(name: str) -> None:
            file = read(name)
            self._archive.add(f"hosts/{host}/{name}", file.text)
            if file.is_cut:
                why = f"Only the last {MAX_BYTES // MIB} MiB of a log is taken."
                self._missing.append(Missing(host=host, what=f"the start of {name}", why=why))

        if listing.left_out:
            why = f"Only the newest {GENERATIONS} generations are taken. `trtctl logs` has more."
            self._missing.append(Missing(host=host, what=", ".join(listing.left_out), why=why))
        self._pending |= {(host, name) for name in listing.names}
        for name in listing.names:
            self._attempt(host, name, partial(add, name))

    def _add_json(self, name: str, value: object) -> None:
        self._archive.add_json(name, redaction.scrub_all(msgspec.to_builtins(value), self._secrets))

    def _attempt(self, host: str, what: str, work: Callable[[], None]) -> None:
        self._pending.add((host, what))
        with _noting_failure(self._missing, what, host):
            work()
        self._pending.discard((host, what))


@contextlib.contextmanager
def _noting_failure(missing: list[Missing], what: str, host: str = "") -> Iterator[None]:
    """Go on after a failure in the block, and add its reason to the list."""
    try:
        yield
    except TrtdError as error:
        found = error.findings[0]
        why = found.message if found.where == host else str(found)
        missing.append(Missing(host=host, what=what, why=why))
    except (OSError, subprocess.SubprocessError) as error:
        missing.append(Missing(host=host, what=what, why=f"{error}."))


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Return the work's result, or raise TrtdError after so long and leave it running."""
    try:
        return threads.start(work).result(seconds)
    except concurrent.futures.TimeoutError:
        message = f"No answer came within {seconds:.2g} s."
        raise refusal(Cause.HOST_STALLED, message, "Try a longer `--timeout`.") from None


def _left(deadline: Deadline) -> float:
    return deadline.left or 0


def _answer_seconds(deadline: Deadline) -> float:
    """Return the seconds to wait for one answer, which leave time to do without it."""
    patience = max(_ANSWER_SECONDS, _ANSWER_SHARE * (deadline.seconds or 0))
    return min(patience, _left(deadline) / 2)
