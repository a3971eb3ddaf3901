"""Gives the status to the log, and to the supervisor, which tells systemd and answers /ready."""

import asyncio
import time

from trtd._core.view import View
from trtd._daemon import log, records
from trtd._daemon.http import verdicts
from trtd._daemon.shell import Shell
from trtd._daemon.supervisor import Supervisor, Verdicts

_PING_INTERVAL = 0.25
_RELOAD_SECONDS = 20.0  # for which a reload counts as under way after a command asked about it


class StatusReporter:
    """Logs each new status, and pings the supervisor with it, also before there is a shell."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.is_stopping = False
        self._supervisor = supervisor
        self._shell: Shell | None = None
        self._summary = "Reading the spec, the key and the state."
        self._verdicts: Verdicts | None = None  # in the last ping
        self._told: View | None = None
        self._narrator = log.Narrator()
        self._copy_narrator = log.CopyNarrator()

    def follow(self, shell: Shell) -> None:
        """Report that shell's status from now on."""
        self._shell = shell
        shell.observers += [
            lambda: self._pass_on_verdicts(shell),
            lambda: self._tell_of_copies(shell),
            lambda: self.tell(shell.view()),
        ]

    def tell(self, view: View) -> None:
        if view == self._told or view.state in records.EXIT_STATUS:  # the exit tells the end
            return
        is_news, self._told, self._summary = view.summary != self._summary, view, view.summary
        if is_news and self._verdicts is not None:
            self.ping()  # so that systemd's status line is never behind `trtctl status`
        # Each step of a replica is in the logs of its own hosts and of the leader.
        is_led = self._shell is not None and view.leader not in (None, self._shell.host)
        self._narrator.tell(view, time.monotonic(), is_brief=is_led and view.state == "serving")

    async def keep_pinging(self) -> None:
        while True:
            self.ping()
            await asyncio.sleep(_PING_INTERVAL)

    def ping(self) -> None:
        if (shell := self._shell) is None:
            self._supervisor.ping(self._summary, stopping=self.is_stopping)
            return
        view = shell.view()
        self._verdicts = verdicts(view, shell.node.member)
        is_reload_followed = shell.now() - shell.reload_followed_at < _RELOAD_SECONDS
        self._supervisor.ping(
            self._summary,
            stopping=self.is_stopping,
            serving=view.state == "serving",
            reloading=bool(view.rollout) or is_reload_followed,
            host_timeout=shell.spec.timeouts.host,
            verdicts=self._verdicts,
        )

    def _pass_on_verdicts(self, shell: Shell) -> None:
        """Tell the supervisor of a change at once, so that /ready is never behind the status."""
        if verdicts(shell.view(), shell.node.member) != self._verdicts:
            self.ping()

    def _tell_of_copies(self, shell: Shell) -> None:
        copies = shell.copies.values()
        self._copy_narrator.tell({each.spec.copy: each.view() for each in copies if each.spec.copy})
