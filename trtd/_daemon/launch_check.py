"""Has every host look at what it would launch, before a restart, a drain or a rollback."""

import asyncio
from collections.abc import Callable
from functools import partial

from trtd._aio import Tasks
from trtd._causes import Cause
from trtd._core.reload import launch_check
from trtd._core.reload.messages import CheckLaunch, LaunchAnswers, LaunchChecked
from trtd._core.targets import LaunchConfig
from trtd._daemon import log, protocol, retrying, staging
from trtd._daemon.shell import Shell
from trtd._findings import Finding, TrtdError

QUICK_SECONDS = 1.5  # for a question that needs no survey
SURVEY_SECONDS = 100.0  # beyond the deadlines of a survey
_OWN_SURVEY_SECONDS = 5.0  # once the check itself has ended


class LaunchCheck:
    """A daemon's part in the check, as the one that asks all hosts and as one of them."""

    def __init__(self, shell: Shell, tasks: Tasks) -> None:
        self._shell = shell
        self._tasks = tasks
        self._running: asyncio.Task[None] | None = None
        self._judge: Callable[[str | None], tuple[Finding, ...]] = lambda _: ()

    def start(self) -> None:
        """Check the revision in use. A check that is under way serves this caller too."""
        if self._running is None or self._running.done():
            self._running = self._tasks.start(self._check())

    def obstacles(self, drained: str | None) -> tuple[Finding, ...] | None:
        """Return the obstacles to a drain of that host, or else to a restart. None until known."""
        if self._running is None:  # the daemon before this one had begun it
            self.start()
            return None
        return self._judge(drained) if self._running.done() else None

    async def answers(self, launch_config: LaunchConfig) -> LaunchAnswers:
        hosts = list(self._shell.spec.hosts)
        answers = await asyncio.gather(*(self._check_on(host, launch_config) for host in hosts))
        return dict(zip(hosts, answers, strict=True))

    async def obey(self, order: CheckLaunch) -> LaunchChecked:
        shell = self._shell
        # A spare launches with what its own last survey has read, such as `env_file`.
        surveyed = self._tasks.start(shell.surveys.refresh())
        own = shell.occupied()
        snapshot = await staging.snapshot_of(
            partial(shell.snapshots.find, shell.spec, order.launch_config)
        )
        shell.snapshots.put(order.launch_config.key, snapshot)
        inventory = await staging.inventory_for(shell.spec, shell.host, snapshot, own)
        await asyncio.wait([surveyed], timeout=_OWN_SURVEY_SECONDS)
        persistent = shell.node.member.persistent
        return LaunchChecked(
            inventory=inventory,
            has_ranks=bool(own.gpus),
            drained=persistent.drained,
            generation=persistent.highest_generation,
        )

    async def _check(self) -> None:
        self._judge = lambda _: ()
        if (launch_config := self._shell.node.member.launch_config) is None:
            return
        try:
            answers = await self.answers(launch_config)
        except Exception as error:  # noqa: BLE001 - a check that broke has not passed
            fault = log.internal_error(error)
            self._judge = lambda _: (fault,)
            return
        self._judge = lambda drained: (
            launch_check.obstacles(answers, launch_config, [drained])
            if drained
            else launch_check.obstacles_to_restart(answers, launch_config)
        )

    async def _check_on(
        self, host: str, launch_config: LaunchConfig
    ) -> LaunchChecked | tuple[Finding, ...]:
        order = CheckLaunch(launch_config)
        try:
            if host == self._shell.host:
                return await self.obey(order)
            # A quick question first, or an absent host would cost a whole survey's deadline.
            await retrying.ask(self._shell, host, protocol.HasRanks(), QUICK_SECONDS)
            answer = await retrying.ask(self._shell, host, order, SURVEY_SECONDS)
            return protocol.body_of(answer, LaunchChecked)
        except TrtdError as error:
            is_older = protocol.is_unknown_request(error.findings)
            return (self._as_last_reported(host) if is_older else None) or error.findings
        except OSError:
            return (_ABSENT,)

    def _as_last_reported(self, host: str) -> LaunchChecked | None:
        """Return the last report of a 0.2.0 member, which cannot check while it has ranks."""
        head = self._shell.node.head
        report = (
            head.membership.heard[host].report if head and host in head.membership.heard else None
        )
        if report is None or report.inventory is None:
            return None
        return LaunchChecked(
            inventory=report.inventory,
            has_ranks=report.grant_status is not None,
            drained=report.drained,
            generation=report.highest_generation,
        )


_ABSENT = Finding(
    cause=Cause.HOST_ABSENT,
    severity="warning",
    message="This host's trtd does not answer, so it was not checked.",
    remedy="See `trtctl status`.",
)
