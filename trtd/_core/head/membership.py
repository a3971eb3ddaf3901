"""What a head has heard of each host, and why some are absent."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from trtd._causes import Cause
from trtd._core import targets
from trtd._core.config import SILENCE, Config
from trtd._core.messages import MemberReport
from trtd._findings import Finding
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.inventory import Inventory
from trtd._planning.planner import merge


@dataclass(frozen=True)
class Heard:
    """A host's latest report, and when it came."""

    report: MemberReport
    incarnation: int
    at: float  # later than now while its daemon restarts, if it has announced that
    ended_at: float | None = None  # when the daemon before this one was last heard
    is_assumed: bool = False  # by a head that has resumed, and has yet to hear from that host


@dataclass(frozen=True)
class Membership:
    """All that a head knows of its members. It outlasts generations."""

    heard: Mapping[str, Heard] = field(default_factory=dict)
    troubles: Mapping[str, Finding | None] = field(default_factory=dict)
    target: targets.Target | None = None  # the newest
    newest_target: targets.TargetVersion = (
        0,
        0,
    )  # that any member has known, also before its last start
    restarted_after: int = 0  # the highest that any member knows
    draining: Mapping[str, float] = field(default_factory=dict)  # approved, but not yet reported

    def with_report(self, host: str, heard: Heard) -> "Membership":
        newest = max(self.newest_target, heard.report.newest_target)
        target = targets.newer(
            *(targets.unless_outdated(p, newest) for p in (self.target, heard.report.target))
        )
        if known := self.heard.get(host):
            is_new = known.incarnation != heard.incarnation
            heard = replace(heard, ended_at=known.at if is_new else known.ended_at)
        membership = replace(
            self,
            heard={**self.heard, host: heard},
            target=target,
            newest_target=newest,
            restarted_after=max(self.restarted_after, heard.report.restarted_after),
        )
        if heard.report.drained and host in self.draining:
            others = {each: at for each, at in self.draining.items() if each != host}
            membership = replace(membership, draining=others)
        return membership.with_trouble(host, None)

    def with_trouble(self, host: str, trouble: Finding | None) -> "Membership":
        """Record why the link to a host fails, or with None that it works."""
        if self.troubles.get(host) == trouble:
            return self
        return replace(self, troubles={**self.troubles, host: trouble})

    def constraints(self, config: Config) -> PlacementConstraints:
        return self.target.launch_config.constraints if self.target else config.constraints

    def answering(self, config: Config, now: float) -> dict[str, MemberReport]:
        """Return the reports of the hosts that are present, in the host list's order."""
        heard = ((host, self.heard.get(host)) for host in config.hosts)
        return {
            host: each.report
            for host, each in heard
            if each
            and now - each.at < SILENCE
            and (each.report.grant_status or not each.report.leaving)
        }

    def inventories(self, config: Config, now: float) -> dict[str, Inventory]:
        """Return the inventories of the hosts that follow this head and could take ranks now."""
        return {
            host: report.inventory
            for host, report in self.answering(config, now).items()
            if report.inventory and self._is_free(report, config)
        }

    def is_accounted_for(self, host: str, config: Config, now: float) -> bool:
        """Whether the host could take ranks now, or has said that it will take none."""
        each = self.heard.get(host)
        if each is None:
            return False
        is_free = now - each.at < SILENCE and self._is_free(each.report, config)
        return is_free or each.report.drained

    def prospects(self, config: Config, now: float) -> dict[str, Inventory]:
        """Return the inventories of the hosts that could take ranks after this generation."""
        return {
            host: report.inventory
            for host, report in self.answering(config, now).items()
            if report.inventory and report.following == config.host
            if not report.drained and not report.leaving
        }

    def lingers(self, config: Config, now: float) -> bool:
        """Whether a host of the last launch still waits for its ranks or their GPU memory."""
        reports = self.answering(config, now).values()
        last = max((report.last_launched for report in reports), default=0)
        return any(report.lingering and report.last_launched == last for report in reports)

    def reading_ahead(self, hosts: Iterable[str], now: float) -> list[str]:
        """Return those of the hosts that have yet to read the target's files ahead, and will."""
        key, heard = targets.key(self.target), ((host, self.heard.get(host)) for host in hosts)
        states = (
            (h, each.report.read_ahead) for h, each in heard if each and now - each.at < SILENCE
        )
        return [host for host, each in states if each and (each.is_reading or each.key != key)]

    def rivals(self, config: Config, now: float) -> list[str]:
        """Return the other heads that some member prefers to this one."""
        followed = (report.following for report in self.answering(config, now).values())
        return list(dict.fromkeys(host for host in followed if host and host != config.host))

    def has_heard(self, host: str) -> bool:
        """Whether the host itself has reported to this daemon."""
        return host in self.heard and not self.heard[host].is_assumed

    def highest_generation(self) -> int:
        return max((each.report.highest_generation for each in self.heard.values()), default=0)

    def switched_off(self, config: Config, remembered: Collection[str], now: float) -> set[str]:
        """Return the drained hosts that are not present.

        `remembered` are the hosts that were drained under an earlier head. It counts only for
        those that this head has never heard.
        """
        answering = self.answering(config, now)
        drained = {host for host in remembered if host not in self.heard}
        drained |= {host for host, each in self.heard.items() if each.report.drained}
        return {host for host in config.hosts if host in drained and host not in answering}

    def absences(
        self, config: Config, now: float, excused: Collection[str] = ()
    ) -> tuple[Finding, ...]:
        """Return a finding for each host that is not present, with the reason if it is known."""
        answering = self.answering(config, now)
        absent = (host for host in config.hosts if host not in answering and host not in excused)
        usual = _ABSENT_IN_A_JOB if config.gives_up else _ABSENT
        return merge({host: [self.troubles.get(host) or usual] for host in absent})

    def _is_free(self, report: MemberReport, config: Config) -> bool:
        busy = report.grant_status or report.leaving or report.drained
        if busy or not report.fresh or report.inventory is None:
            return False
        is_target_config = targets.key(self.target) in (
            None,
            report.launch_config_key or report.inventory.revision,
        )
        return is_target_config and report.following == config.host


_ABSENT = Finding(
    cause=Cause.HOST_ABSENT,
    severity="warning",
    message="No trtd of this deployment answers there.",
    remedy="See that the host is up and that trtd runs on it. If it does, let the mesh port "
    "through the firewall.",
)
_ABSENT_IN_A_JOB = msgspec.structs.replace(
    _ABSENT, remedy="The job's output says whether that node has left the job, and why."
)
