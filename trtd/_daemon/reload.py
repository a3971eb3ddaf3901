"""The I/O of a reload or a rollback: it reads files, asks the hosts, and changes the key.

The state machines decide, commit and record the outcome. See `trtd._core.reload`.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core import actions, events, node, targets
from trtd._core.config import identity_of
from trtd._core.messages import Adopt
from trtd._core.persistent_state import ReloadRecord, ReloadResult
from trtd._core.reload import decision, outcome
from trtd._core.reload.messages import (
    Decision,
    ReloadChecks,
    ReloadOrder,
    Retire,
    RollbackChecks,
    Stage,
    Staged,
)
from trtd._core.targets import LaunchConfig, Target
from trtd._daemon import log, protocol, retrying, staging
from trtd._daemon.checkpoint_file import Command, SavedRun
from trtd._daemon.launch_check import QUICK_SECONDS, SURVEY_SECONDS, LaunchCheck
from trtd._daemon.shell import Shell
from trtd._findings import Finding, TrtdError, refusal
from trtd._host.heap import Trimmer
from trtd._mesh.keys import ClusterKey
from trtd._survey import snapshots

_Checks = ReloadChecks | RollbackChecks
_KEPT_CALLERS = 1024
_KEPT_RUNS = 16  # each with its findings, of which a refusal may have hundreds
_KEPT_SNAPSHOTS = 3  # of the newest tickets. An older one that is adopted reads its model again
_SAVED_RUNS = 4  # the newest, for a successor
_REPLY_SECONDS = 0.2  # for an answer to leave under the old key
_SWITCHING = "A {} has passed its checks, so its revision takes over."
_ENDINGS: dict[ReloadResult, str] = {
    "refused": "A {} was refused, and nothing was changed.",
    "unchanged": "A {} has found no change.",
    "applied": "A {} has changed the spec or the key, with no relaunch.",
    "switched": "A {} has ended, and its revision serves.",
    "rolled-back": "A {} has failed, and the revision before it serves again.",
    "failed": "A {} has not led to a model that serves.",
}


@dataclass(eq=False)
class _Run:
    """One round of checks, for all the callers that share it."""

    command: Command
    ticket: str = field(default_factory=lambda: secrets.token_hex(8))
    decision: Decision | None = None


class Reloader:
    """A daemon's part in reloads, as the one that coordinates and as one of the hosts."""

    def __init__(self, shell: Shell, tasks: Tasks, check: LaunchCheck, trimmer: Trimmer) -> None:
        self._shell = shell
        self._tasks = tasks
        self._check = check
        self._trimmer = trimmer
        self._reading = asyncio.Lock()  # so that tickets are in the order of their files
        self._rekeying: asyncio.Task[None] | None = None
        self._running = asyncio.Lock()
        self._queued: dict[Command, _Run] = {}
        self._runs: dict[str, _Run] = {}  # by caller
        self._changed = asyncio.Event()
        self._logged = shell.node.member.persistent.reloads
        shell.perform_for_reload = self._perform
        shell.observers += [self._log_endings, self._changed.set]
        for saved in shell.runs:
            self._resume(saved)

    def start(self, command: Command, caller: str) -> None:
        """Queue a command. Callers share one that has not begun, as when all hosts ask at once.

        Nobody joins one that has begun, since it may have read the files before they changed.
        """
        if caller and caller in self._runs:
            return  # it has asked again, since the answer was lost
        if command not in self._queued:
            self._queued[command] = _Run(command)
            self._tasks.start(self._run(self._queued[command]))
        self._runs.pop(caller, None)
        self._runs[caller] = self._queued[command]
        newest = list(dict.fromkeys(self._runs.values()))[-_KEPT_RUNS:]
        callers = list(self._runs.items())[-_KEPT_CALLERS:]
        self._runs = {each: run for each, run in callers if run in newest}
        self._save_runs()

    def decision(self, caller: str) -> Decision | None:
        """Return the decision on that caller's command. None while there is none yet."""
        if caller not in self._runs:
            raise _interrupted("The head has started again, or many reloads have come since.")
        return self._runs[caller].decision

    def record_of(self, trial: Target) -> ReloadRecord | None:
        """Return how that trial ended. None while it goes on."""
        self._shell.emit(events.TrialFollowed(trial))
        return outcome.find(self._shell.node.member.persistent, trial.trial_id)

    async def has_drifted(self) -> bool:
        """Whether the spec leads to other files than those in use, and not to rejected ones."""
        shell = self._shell
        await shell.has_resumed.wait()
        target, in_use = shell.node.member.target, shell.snapshot_in_use()
        if target is None or in_use is None:
            return False
        if target.findings or target.rejected:
            return not await staging.is_intact(in_use)
        return await staging.has_drifted(shell.spec, shell.host, in_use)

    async def obey(self, order: ReloadOrder) -> Staged | None:
        match order:
            case Stage(ticket):
                return await self._stage(ticket)
            case Adopt(ticket):
                if self._shell.node.commits.ticket(ticket) is None:
                    raise _interrupted("This host has not staged that reload.")
                self._shell.emit(events.AdoptAsked(order))
            case Retire():
                self._shell.emit(events.StopAsked())
        return None

    # The checks

    def _resume(self, saved: SavedRun) -> None:
        """Go on with a command of the last daemon. Checks that it had not ended are made anew."""
        run = _Run(saved.command, decision=saved.decision)
        coordination = self._shell.node.commits.coordination
        if coordination and coordination.ticket == saved.ticket:
            run.ticket = saved.ticket
        self._runs |= dict.fromkeys(saved.callers, run)
        if run.decision is None:
            self._tasks.start(self._run(run))

    def _save_runs(self) -> None:
        callers: dict[_Run, list[str]] = {}
        for caller, run in self._runs.items():
            callers.setdefault(run, []).append(caller)
        self._shell.runs = tuple(
            SavedRun(
                command=run.command, ticket=run.ticket, callers=tuple(of), decision=run.decision
            )
            for run, of in list(callers.items())[-_SAVED_RUNS:]
        )
        self._shell.save()

    async def _run(self, run: _Run) -> None:
        async with self._running:
            await self._shell.has_resumed.wait()
            if self._queued.get(run.command) is run:
                del self._queued[run.command]
            try:
                if self._rekeying:  # the last reload's, which replaces the connections
                    await asyncio.wait([self._rekeying], timeout=QUICK_SECONDS)
                run.decision = await self._coordinate(run.command, run.ticket)
            finally:  # a change of key cancels the questions that are in flight
                findings = _interrupted("The checks were interrupted.").findings
                run.decision = run.decision or Decision(result="refused", findings=findings)
            self._save_runs()

    async def _coordinate(self, command: Command, ticket: str) -> Decision:
        shell = self._shell
        check = self._check_rollback if command == "rollback" else lambda: self._stage_all(ticket)
        if command == "dry-run":
            checks = await _or_findings(check)
            foreseen = decision.decide(checks, shell.node.member, is_staged=True)
            if isinstance(checks, ReloadChecks):
                return node.with_interruption(shell.node, ticket, checks, foreseen)
            return foreseen
        last = shell.node.commits.coordination
        if last is None or last.ticket != ticket:  # else the daemon before this one has decided it
            shell.emit(events.ChecksEnded(ticket, command, await _or_findings(check)))
        while (decided := node.reload_decision(shell.node, ticket)) is None:
            self._changed.clear()
            await self._changed.wait()
        if decided.result != "refused" or decided.downloads:  # else they go with its record
            for finding in decided.findings:
                log.finding(finding)
        if decided.result == "switching":
            log.logger.info(_SWITCHING.format(command))
        return decided

    async def _check_rollback(self) -> RollbackChecks:
        member = self._shell.node.member
        present = member.launch_config or LaunchConfig(key="", revision="")
        if decision.is_rolling_back(member):
            return RollbackChecks(present=present, previous=None, answers={})
        histories = await asyncio.gather(*map(self._served_on, self._shell.spec.hosts))
        previous = targets.before(histories, present)
        answers = await self._check.answers(previous) if previous else {}
        return RollbackChecks(present=present, previous=previous, answers=answers)

    async def _stage_all(self, ticket: str) -> ReloadChecks:
        old = self._shell.spec
        hosts = (await staging.settings(old, self._shell.host)).spec.hosts
        dropped = [host for host in old.hosts if host not in hosts]
        answers = await asyncio.gather(*(self._stage_on(host, ticket) for host in hosts))
        have_ranks = await asyncio.gather(*map(self._has_ranks, dropped))
        of_dropped = list(zip(dropped, have_ranks, strict=True))
        return ReloadChecks(
            answers={host: each for host, each in zip(hosts, answers, strict=True) if each},
            absent=[host for host, each in zip(hosts, answers, strict=True) if not each],
            dropped_with_ranks=[host for host, has in of_dropped if has],
            dropped_without_ranks=[host for host, has in of_dropped if has is False],
        )

    async def _served_on(self, host: str) -> tuple[LaunchConfig, ...]:
        if host == self._shell.host:
            return self._shell.node.member.persistent.served
        try:
            answer = await retrying.ask(self._shell, host, protocol.GetServed(), QUICK_SECONDS)
            return protocol.body_of(answer, tuple[LaunchConfig, ...])
        except (OSError, TrtdError):
            return ()

    async def _has_ranks(self, host: str) -> bool | None:
        """Return whether the host has ranks. None if no member of this deployment answers there."""
        try:
            answer = await retrying.ask(self._shell, host, protocol.HasRanks(), QUICK_SECONDS)
            return protocol.body_of(answer, bool)
        except (OSError, TrtdError):
            return None

    async def _stage_on(self, host: str, ticket: str) -> Staged | tuple[Finding, ...] | None:
        """Return the host's answer, or why it refuses. None if it is absent."""
        try:
            if host == self._shell.host:
                return await self._stage(ticket)
            if await self._has_ranks(host) is None:  # or an absent host would cost a whole survey
                return None
            answer = await retrying.ask(self._shell, host, Stage(ticket), SURVEY_SECONDS)
            return protocol.body_of(answer, Staged)
        except TrtdError as error:
            return error.findings
        except OSError:
            return _interrupted("The trtd on this host fell silent during the check.").findings

    async def _stage(self, ticket: str) -> Staged:
        shell, host = self._shell, self._shell.host
        await shell.has_resumed.wait()
        async with self._reading:
            new = await staging.settings(shell.spec, host)
            shell.staged[ticket] = files = staging.StagedFiles(new, shell.mesh_manager.key)
            shell.emit(events.SettingsStaged(ticket, shell.config_for(new.spec)))
        own = shell.occupied()
        in_use = shell.snapshot_in_use()
        revision = in_use.revision if in_use else ""
        found = await staging.survey(new.spec, host, revision, own)
        shell.staged[ticket] = replace(files, snapshot=found.snapshot)
        self._forget_old_files()
        self._trimmer.trim_soon()
        way_back = targets.way_back(shell.node.member.target)
        fallback = shell.snapshots.get(way_back.key) if way_back else None
        can_go_back = await staging.is_intact(fallback)
        member, view = shell.node.member, shell.view()
        return Staged(
            identity=identity_of(new.spec),
            public_key=new.key.public if new.key else b"",
            candidate=found.candidate,
            faults=found.faults,
            has_changed=(new.spec, new.key) != (shell.spec, shell.mesh_manager.key)
            or list(new.spec.hosts) != list(shell.spec.hosts),
            needs_launch=in_use is not None
            and new.spec != snapshots.for_launch(new.spec, in_use, host),
            can_go_back=can_go_back,
            target=member.target,
            revision=revision,
            has_ranks=bool(own.gpus),
            drained=member.persistent.drained,
            generation=member.persistent.highest_generation,
            serving_on=view.serving_hosts,
        )

    def _forget_old_files(self) -> None:
        shell = self._shell
        tickets = [each.id for each in shell.node.commits.tickets]
        shell.staged = {
            ticket: files if ticket in tickets[-_KEPT_SNAPSHOTS:] else replace(files, snapshot=None)
            for ticket, files in shell.staged.items()
            if ticket in tickets
        }

    # The commit

    def _perform(self, action: actions.SendOrder | actions.UseStaged) -> None:
        shell = self._shell
        if isinstance(action, actions.SendOrder):
            # The host may or may not have changed its key by now.
            for key in {shell.staged[action.ticket].old_key, shell.mesh_manager.key}:
                self._tasks.start(self._send(action, key))
            return
        files, config_key = shell.staged[action.order.ticket], action.order.key
        if files.snapshot and config_key and config_key.startswith(files.snapshot.revision):
            is_newest = action.with_settings or shell.snapshots.get(config_key) is None
            if is_newest:
                shell.snapshots.put(config_key, files.snapshot)
        if action.with_settings:
            shell.use_settings(files.settings)
            if self._rekeying:
                self._rekeying.cancel()
            self._rekeying = self._tasks.supervise(lambda: self._use_key(files.settings))

    async def _send(self, action: actions.SendOrder, key: ClusterKey | None) -> None:
        try:
            answer = await self._shell.ask(action.host, action.order, QUICK_SECONDS, key=key)
            protocol.body_of(answer, type(None))
        except OSError:
            return  # the state machines send it again
        except TrtdError:
            self._shell.emit(events.OrderAnswered(action.ticket, action.host, obeyed=False))
        else:
            self._shell.emit(events.OrderAnswered(action.ticket, action.host, obeyed=True))

    async def _use_key(self, settings: staging.StagedSettings) -> None:
        await asyncio.sleep(_REPLY_SECONDS)
        await asyncio.shield(self._shell.mesh_manager.use(settings.spec, settings.key))
        await self._shell.listen()

    def _log_endings(self) -> None:
        logged, self._logged = self._logged, self._shell.node.member.persistent.reloads
        for record in (each for each in self._logged if each not in logged):
            for finding in record.findings if record.result == "refused" else ():
                log.finding(finding)
            log.logger.info(_ENDINGS[record.result].format(record.command))


async def _or_findings(check: Callable[[], Awaitable[_Checks]]) -> _Checks | tuple[Finding, ...]:
    try:
        return await check()
    except TrtdError as error:
        return error.findings
    except Exception as error:  # noqa: BLE001 - the caller must get an answer
        return (log.internal_error(error),)


def _interrupted(message: str) -> TrtdError:
    return refusal(Cause.RELOAD_INTERRUPTED, message, "See `trtctl status`, and reload again.")
