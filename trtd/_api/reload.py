"""Starts a reload or a rollback, and waits for the daemons to say how it ended."""

import secrets
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from trtd._api import rollouts
from trtd._api.daemons import Daemon
from trtd._api.polling import Deadline, Narrator, Warn, pause, silent, without_repeats
from trtd._causes import Cause
from trtd._core.persistent_state import ReloadRecord, ReloadResult
from trtd._core.reload import outcome
from trtd._core.reload.messages import Decision
from trtd._core.targets import Target
from trtd._daemon import protocol
from trtd._findings import Finding, TrtdError, by_importance, refusal
from trtd._words import sentences

T = TypeVar("T")
_SILENCE_TIMEOUT = 15.0  # with daemons that do not answer


class ReloadReport(msgspec.Struct, frozen=True):
    """How a reload ended. Field names are those of `trtctl reload --json`."""

    result: ReloadResult
    findings: tuple[Finding, ...]

    @property
    def succeeded(self) -> bool:
        return self.result in ("unchanged", "applied", "switched")


class ReloadFollower:
    """Starts one reload and follows it. Apart from a download, it goes on without the command."""

    def __init__(
        self,
        daemon: Daemon,
        timeout: float | None,
        *,
        say: Narrator = silent,
        warn: Warn = silent,
    ) -> None:
        self._daemon = daemon
        self._client = daemon.client
        self._deadline = Deadline(timeout)
        self._say = without_repeats(say, daemon.status.summary)
        self._warn = warn

    def run(self, *, rollback: bool = False) -> ReloadReport:
        decided = self._check(protocol.StartRollback if rollback else protocol.StartReload)
        if decided.result == "applied":
            return self._follow_count(decided)
        if decided.result != "switching":
            return ReloadReport(decided.result, decided.findings)
        assert decided.target
        self._trial = outcome.Trial(decided.target, time.monotonic())
        record = self._until(self._record)
        return ReloadReport(record.result, by_importance([*record.findings, *decided.findings]))

    def run_dry(self) -> ReloadReport:
        """Return how a reload would end, if any launch that it needs went well."""
        decided = self._check(protocol.StartDryRun)
        result = "switched" if decided.result == "switching" else decided.result
        return ReloadReport(result, decided.findings)

    def _check(self, start: type[protocol.StartReload]) -> Decision:
        is_rollback = start is protocol.StartRollback
        checked = "the earlier revision" if is_rollback else "the spec, the key and the model"
        self._say(f"Checking {checked} on every host.")
        # A rollback must be judged before it begins. A reload's decision brings this warning.
        interruption = rollouts.interruption(self._daemon) if is_rollback else []
        decided = self._decision(start)
        while not is_rollback and decided.downloads and self._await_downloads(decided):
            decided = self._decision(start)
        if decided.result == "switching":
            findings = by_importance([*interruption, *decided.findings])
            decided = msgspec.structs.replace(decided, findings=findings)
        self._warn([each for each in decided.findings if each.severity == "warning"])
        return decided

    def _follow_count(self, decided: Decision) -> ReloadReport:
        """Wait for the replicas that the reload adds or retires, if it has changed their count."""
        before = self._daemon.status
        wanted = self._count()
        if wanted is None or wanted == before.wanted_replicas:
            return ReloadReport("applied", decided.findings)
        result = rollouts.follow_count(before, wanted, self._deadline.left, self._say)
        if result.timed_out:
            raise self._too_late()
        if result.failure:
            return ReloadReport("failed", (result.failure, *decided.findings))
        short = [f for f in result.statuses[0].findings if f.cause == Cause.TOO_FEW_REPLICAS]
        self._warn(short)
        return ReloadReport("applied", by_importance([*short, *decided.findings]))

    def _count(self) -> int | None:
        """Return the `replicas` in force. None too if the reload has ended this host's daemon."""
        try:
            return self._client.await_daemon().wanted_replicas
        except TrtdError:
            return None

    def _decision(self, start: type[protocol.StartReload]) -> Decision:
        poll = protocol.GetReload(secrets.token_hex(8))
        coordinator = self._daemon.coordinator
        coordinator.start(start(poll.caller))
        (decided,) = self._until(lambda: coordinator.poll(poll, list[Decision]))
        return decided

    def _await_downloads(self, decided: Decision) -> bool:
        """Show the downloads' progress by dry runs, until they end. Return False at the timeout."""
        try:
            while downloads := decided.downloads:
                self._say(sentences(*downloads))
                decided = self._decision(protocol.StartDryRun)
        except TrtdError:
            if self._deadline.has_passed:
                return False
            raise
        return True

    def _record(self) -> ReloadRecord | None:
        """Return this host's record of the trial, since the head may be lost during it."""
        try:
            request = protocol.GetTrialRecord(self._trial.target)
            record = next(iter(self._client.ask(request, list[ReloadRecord])), None)
        except TrtdError as error:
            if not protocol.is_unknown_request(error.findings):
                raise
            record = self._judge_here()
        status = self._client.status()
        if record or status.summary != self._daemon.status.summary:
            self._say(status.summary)
        return record

    def _judge_here(self) -> ReloadRecord | None:
        """Judge the trial by the daemons' own rule, for a 0.2.0 daemon, which keeps no record."""
        target = next(iter(self._client.ask(protocol.GetTarget(), list[Target])), None)
        status = self._client.status()
        judged = outcome.judge(self._trial, target, status, time.monotonic(), time.time())
        if isinstance(judged, ReloadRecord):
            return judged
        self._trial = judged
        return None

    def _until(self, look: Callable[[], T | None]) -> T:
        """Poll until there is a result. Errors count only once they have lasted for a while."""
        silence = Deadline(_SILENCE_TIMEOUT)
        while True:
            try:
                if found := look():
                    return found
                silence = Deadline(_SILENCE_TIMEOUT)
            except TrtdError:
                if silence.has_passed:
                    raise
            if self._deadline.has_passed:
                raise self._too_late()
            pause()

    def _too_late(self) -> TrtdError:
        message = f"The reload has not ended within {self._deadline.seconds:g} s. It goes on."
        return refusal(Cause.RELOAD_INTERRUPTED, message, "Follow it with `trtctl status`.")
