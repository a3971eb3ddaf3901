"""Answers trtctl's requests, here or by passing them to another member."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

import msgspec

from trtd._aio import Tasks, in_thread, with_timeout
from trtd._causes import Cause
from trtd._collective.messages import HostProgress, Order
from trtd._core import events, node
from trtd._core.incidents import Incident
from trtd._core.reload.messages import CheckLaunch, ReloadOrder
from trtd._daemon import askers, incident_sync, last_lines, log, log_parts, protocol, retrying
from trtd._daemon.collective import Collective
from trtd._daemon.host_files import HostFiles
from trtd._daemon.launch_check import LaunchCheck
from trtd._daemon.reload import Reloader
from trtd._daemon.shell import Shell
from trtd._daemon.stop import Stopper
from trtd._findings import TrtdError, refusal
from trtd._host import builds, folders, heap
from trtd._runtime import logs
from trtd._spec.secrets import read_env_file

T = TypeVar("T")
_MAX_READERS = 16
_PEER_SECONDS = 4.0
_LEADER_SECONDS = 1.5
_NAME_SECONDS = 0.5
_RESTART_SECONDS = 9.0  # for a peer whose daemon restarts. trtctl waits a little longer


class RequestHandlers:
    """Answers the control socket's requests, and those that come over the mesh."""

    def __init__(self, shell: Shell, tasks: Tasks, stopper: Stopper, trimmer: heap.Trimmer) -> None:
        self._shell = shell
        self._stopper = stopper
        self._readers = asyncio.Semaphore(_MAX_READERS)
        self._trimmer = trimmer
        self._collective = Collective(shell, tasks, self._order)
        self._launch_check = LaunchCheck(shell, tasks)
        self._reload = Reloader(shell, tasks, self._launch_check, trimmer)
        tasks.start(incident_sync.catch_up(shell))

    async def answer_user(self, data: bytes, trusted: bool, user: int) -> bytes:
        return await _or_refusal(self._answer_user(data, trusted, user))

    async def answer_member(self, data: bytes) -> bytes:
        return await _or_refusal(self._answer_member(data))

    async def _answer_user(self, data: bytes, trusted: bool, user: int) -> bytes:
        question, request = _read(data)
        if not isinstance(request, protocol.UserRequest if trusted else protocol.OpenRequest):
            raise refusal(
                Cause.PERMISSION_DENIED,
                "Only root, and the user or group that runs trtd, may do this.",
                "Use sudo, or join that group, which is `trtd` under systemd.",
            )
        if isinstance(request, protocol.OfReload):
            self._shell.reload_followed_at = self._shell.now()
        own, asker = self._shell.host, None
        if what := askers.change(request, question.host or own):
            _log_asker(asker := await self._name_asker(user, question.asker), what)
        if question.host is not None and question.host != own:
            return await self._pass_on(question.host, request, trusted, asker)
        return await self._answer(request, trusted, asker)

    async def _name_asker(self, user: int, claimed: protocol.Asker | None) -> protocol.Asker:
        """Return who asks at the socket. If the look-up of the name hangs, use the user's id."""
        host = self._shell.host
        with contextlib.suppress(asyncio.TimeoutError):
            naming = in_thread(lambda: askers.at_socket(user, host, claimed))
            return await with_timeout(naming, _NAME_SECONDS)
        return protocol.Asker(user=str(user), machine=host)

    async def _answer_member(self, data: bytes) -> bytes:
        question, request = _read(data)
        shell = self._shell
        # Deployments may share a key, and by mistake a port.
        if (question.deployment, question.host) != (shell.spec.name, shell.host):
            raise refusal(
                Cause.DEPLOYMENT_MISMATCH,
                f"The trtd that answers there is {shell.host} of '{shell.spec.name}'.",
                "Give each deployment its own `port_base`.",
                question.host or "",
            )
        asker = question.asker
        if what := askers.change(request, shell.host):
            _log_asker(asker, what)
        try:
            answering = self._answer(request, question.trusted, asker)
            return await with_timeout(answering, question.seconds)
        except asyncio.TimeoutError as error:
            message, remedy = "This host's trtd took too long to answer.", "Check that host's load."
            raise refusal(Cause.HOST_STALLED, message, remedy, shell.host) from error

    async def _pass_on(
        self,
        host: str,
        request: protocol.Request,
        trusted: bool,
        asker: protocol.Asker | None = None,
    ) -> bytes:
        try:
            if host not in self._shell.spec.hosts:
                raise OSError
            asking = retrying.ask(
                self._shell, host, request, _PEER_SECONDS, trusted=trusted, asker=asker
            )
            return await with_timeout(asking, _RESTART_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            remedy = "See `trtctl status`. If it runs, check the network, or run this on that host."
            raise refusal(
                Cause.HOST_ABSENT, "This host's trtd does not answer.", remedy, host
            ) from error

    async def _order(self, host: str, order: Order) -> HostProgress:
        if host == self._shell.host:
            return await self._collective.obey(order)
        return protocol.body_of(await self._pass_on(host, order, trusted=True), HostProgress)

    async def _answer(
        self, request: protocol.Request, trusted: bool, asker: protocol.Asker | None
    ) -> bytes:
        body = msgspec.json.encode(await self._body(request, trusted, asker))
        if isinstance(request, protocol.GetFile | protocol.GetIncidents):  # the largest answers
            self._trimmer.trim_soon()
        return msgspec.json.encode(protocol.Answer(body=msgspec.Raw(body)))

    async def _body(
        self, request: protocol.Request, trusted: bool, asker: protocol.Asker | None
    ) -> object:
        body: object = None
        if isinstance(request, protocol.OpenRequest):
            body = await self._tell(request, trusted)
        elif isinstance(request, protocol.Change):
            body = await self._change(request)
        elif isinstance(request, protocol.RestartDaemon):
            body = self._restart_daemon(request.ticket)
        elif isinstance(request, protocol.GetLog):
            body = await self._from_disk(lambda: in_thread(lambda: self._read_log(request)))
        elif isinstance(request, protocol.OfFiles | protocol.KeepLastLines):
            body = await self._of_files(request)
        elif isinstance(request, protocol.OfStop | protocol.StopMember):
            body = self._of_stop(request, asker)
        elif isinstance(request, protocol.StartCollective):
            self._collective.start()
        elif isinstance(request, protocol.GetCollective):
            body = _listed(self._collective.result())
        elif isinstance(request, protocol.OfRanks):
            body = self._of_ranks(request)
        elif isinstance(request, protocol.OfReload | ReloadOrder):
            body = await self._of_reload(request)
        elif isinstance(request, protocol.OfLaunchCheck | CheckLaunch):
            body = await self._of_launch_check(request)
        else:
            body = await self._collective.obey(request)
        return body

    async def _tell(self, request: protocol.OpenRequest, trusted: bool) -> object:
        shell = self._shell
        match request:
            case protocol.GetStatus():
                return await shell.whole_status(_LEADER_SECONDS)
            case protocol.GetIncidents(since):
                every = await self._from_disk(shell.store.incidents)
                kept = [each for each in every if each.generation.number >= since]
                return kept if trusted else list(map(_without_lines, kept))
            case protocol.CanDoWithout(host):
                return node.could_do_without(shell.node, host)
            case protocol.WouldInterrupt(drained):
                return node.would_interrupt(shell.node, drained)
            case protocol.GetInventory():
                return await shell.inventory()
            case protocol.CountDeployments():
                return await in_thread(lambda: folders.count_members(shell.host))
            case protocol.GetDaemon():
                return self._daemon_state(await in_thread(builds.running))
            case protocol.HasRanks():
                return bool(shell.launches() or shell.node.member.copies)

    async def _change(self, request: protocol.Change) -> object:
        """Make the change. For one that is stored, return whether it has reached the disk."""
        shell = self._shell
        match request:
            case protocol.Restart():
                shell.emit(events.RestartAsked())
                return None
            case protocol.Retry():
                shell.emit_with_copies(events.RetryAsked())
                return None
            case protocol.ProposeDrain(host):
                shell.emit(events.HostDrainProposed(host))
                return _listed(node.is_drain_approved(shell.node, host))
            case protocol.ClearSetAside(host):
                shell.emit(events.SetAsideCleared(host))
                return None
            case protocol.SetDrained(drained):
                shell.emit(events.HostDrainAsked(drained))
            case protocol.ClearQuarantine(ids):
                shell.emit_with_copies(events.QuarantineCleared(ids))
        return await shell.store.flush()

    def _daemon_state(self, build: builds.Build) -> protocol.DaemonState:
        return protocol.DaemonState(
            pid=self._shell.node.config.pid,
            version=build.version,
            build=str(build),
            upgrade=self._shell.supervisor.last_upgrade,
        )

    def _restart_daemon(self, ticket: str) -> str:
        supervisor = self._shell.supervisor
        last = supervisor.last_upgrade
        if last and (last.state == "pending" or last.ticket == ticket):
            return last.ticket
        for trouble in filter(
            None, (each.checkpointer.trouble for each in self._shell.with_copies)
        ):
            message = f"The daemon was not restarted. {trouble.message}"
            raise refusal(Cause.UPGRADE_FAILED, message, trouble.remedy, self._shell.host)
        supervisor.upgrade(ticket)
        return ticket

    def _of_ranks(self, request: protocol.OfRanks) -> object:
        for launch in self._shell.launches(request.replica):
            context = launch.context
            if isinstance(request, protocol.GetProbe):
                return context.launch_inputs.model.probe
            if context.generation.number == request.generation and launch.kill(request.rank):
                return None
        remedy = "See the ranks with `trtctl status`."
        raise refusal(Cause.NOT_LAUNCHED, "No such rank runs there.", remedy, self._shell.host)

    async def _of_reload(self, request: protocol.OfReload | ReloadOrder) -> object:
        match request:
            case protocol.StartRollback(caller):
                self._reload.start("rollback", caller)
                return None
            case protocol.StartDryRun(caller):
                self._reload.start("dry-run", caller)
                return None
            case protocol.StartReload(caller):
                self._reload.start("reload", caller)
                return None
            case protocol.GetReload(caller):
                return _listed(self._reload.decision(caller))
            case protocol.GetTrialRecord(trial):
                return _listed(self._reload.record_of(trial))
            case protocol.GetTarget():
                return _listed(self._shell.node.member.target)
            case protocol.GetServed():
                return self._shell.node.member.persistent.served
            case protocol.HasDrifted():
                return await self._reload.has_drifted()
            case _:
                return await self._reload.obey(request)

    async def _of_launch_check(self, request: protocol.OfLaunchCheck | CheckLaunch) -> object:
        match request:
            case protocol.StartLaunchCheck():
                self._launch_check.start()
                return None
            case protocol.GetLaunchCheck(drained):
                return _listed(self._launch_check.obstacles(drained))
            case _:
                return await self._launch_check.obey(request)

    def _of_stop(
        self, request: protocol.OfStop | protocol.StopMember, asker: protocol.Asker | None
    ) -> protocol.StopProgress | bool:
        if isinstance(request, protocol.StopMember):
            return self._stopper.stop_member()
        if isinstance(request, protocol.StartStop):
            self._stopper.start(asker)
        return self._stopper.progress()

    async def _of_files(self, request: protocol.OfFiles | protocol.KeepLastLines) -> object:
        shell = self._shell
        in_use = [
            (each.context.spec.replica, each.context.generation.number, each.log_folder)
            for each in shell.launches()
        ]
        files = HostFiles(shell.spec, shell.store.folder, self._seen_secrets(), in_use)
        work: Callable[[], object]
        match request:
            case protocol.ListFiles():
                work = files.listing
            case protocol.GetFile(name):
                work = partial(files.read, name)
            case protocol.GetLastLines():
                work = partial(last_lines.read, files.folder)
            case protocol.KeepLastLines(lines):
                work = partial(last_lines.write, files.folder, lines)
        return await self._from_disk(lambda: in_thread(work))

    async def _from_disk(self, read: Callable[[], Awaitable[T]]) -> T:
        """Read, unless too many reads run: on a file system that hangs, each keeps a thread."""
        if self._readers.locked():
            message, remedy = "The state folder does not answer.", "Check that file system."
            raise refusal(Cause.HOST_STALLED, message, remedy, self._shell.host)
        await self._readers.acquire()
        reading = asyncio.ensure_future(read())
        reading.add_done_callback(lambda _: self._readers.release())
        return await asyncio.shield(reading)  # a cancelled request cannot end its thread

    def _read_log(self, request: protocol.GetLog) -> protocol.LogPart:
        shell = self._shell
        root = logs.root_of(shell.store.folder, request.replica)
        folder, is_over = logs.folder_of(root, request.generation), True
        if request.replica == 1 and not folder.exists():  # it may be from before `replicas`
            folder = logs.folder_of(shell.store.log_root, request.generation)
        for launch in shell.launches(request.replica):
            if launch.context.generation.number == request.generation:
                folder, is_over = launch.log_folder, False
        return log_parts.read(folder, request, shell.host, self._secrets(), is_over=is_over)

    def _secrets(self) -> Mapping[str, str]:
        """Return the secrets to hide from a log. It blocks, and raises if they cannot be read."""
        shell, known = self._shell, self._seen_secrets()
        if shell.spec.env_file is None or known:
            return known
        return read_env_file(shell.spec.env_file)

    def _seen_secrets(self) -> dict[str, str]:
        return {k: value for each in self._shell.with_copies for k, value in each.secrets.items()}


async def _or_refusal(answer: Awaitable[bytes]) -> bytes:
    """Return the answer, or else a refusal with the error. No request may end the daemon."""
    try:
        return await answer
    except TrtdError as error:
        findings = error.findings
    except Exception as error:  # noqa: BLE001
        findings = (log.internal_error(error),)
    return msgspec.json.encode(protocol.Answer(refusal=findings))


def _log_asker(asker: protocol.Asker | None, what: str) -> None:
    log.logger.info(askers.sentence(asker, what), asker=msgspec.to_builtins(asker))


def _read(data: bytes) -> tuple[protocol.Question, protocol.Request]:
    remedy = "Install the same release of trtd everywhere, and restart the daemons."
    try:
        question = msgspec.json.decode(data, type=protocol.Question)
        if question.version not in (protocol.VERSION, *protocol.ALSO_READ):
            message = f"The request has version {question.version}, not {protocol.VERSION}."
            raise refusal(Cause.CONTROL_VERSION_MISMATCH, message, remedy)
        return question, msgspec.json.decode(question.request, type=protocol.Request)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        message = f"The daemon does not understand the request: {error}."
        raise refusal(Cause.CONTROL_VERSION_MISMATCH, message, remedy) from error


def _listed(answer: T | None) -> list[T]:
    """Return an optional answer as it travels: a list of one item or of none."""
    return [] if answer is None else [answer]


def _without_lines(incident: Incident) -> Incident:
    """Return the incident without the rank's last lines, which may hold prompts."""
    return msgspec.structs.replace(
        incident, fault=msgspec.structs.replace(incident.fault, lines=())
    )
