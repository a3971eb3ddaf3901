"""A head on its way to a launch: it gathers inventories, chooses the hosts, and claims GPUs.

A spare takes over here. After a fault the head plans anew from the hosts that answer, so the
planner's usual order (fewest hosts, then the host list) chooses the spare.
"""

from collections.abc import Mapping
from dataclasses import replace

from trtd._causes import Cause
from trtd._core import incidents, suspects
from trtd._core.config import CLAIM_TIMEOUT, SILENCE, Config
from trtd._core.head import gangs, state, trial
from trtd._core.head.gangs import Gang
from trtd._core.head.state import Gathering, Head
from trtd._core.incidents import Incident
from trtd._core.messages import Outcome, Resignation, SilentHead
from trtd._findings import Finding, by_importance
from trtd._planning.inventory import Inventory
from trtd._planning.layout import Layout
from trtd._planning.names import Generation
from trtd._planning.planner import Plan, plan


def gather(head: Head, phase: Gathering, config: Config, now: float, *, is_tick: bool) -> Head:
    """Plan from the inventories at hand, and go on to the claim if nothing speaks against it."""
    own = head.membership.heard.get(config.host)
    if own and own.report.leaving:
        return state.enter(head, state.Resigned(Resignation()), now)
    head, phase = trial.judged(head, phase, config, now)
    complete = all(head.membership.is_accounted_for(host, config, now) for host in phase.expected)
    if not is_tick and not complete:
        return head  # planning anew for each of hundreds of arrivals would take quadratic time

    inventories = head.membership.inventories(config, now)
    head = replace(head, plan=_plan(head, config, inventories, now))
    layout = head.plan.layout
    unschedulable = layout is None and (complete or now - head.since >= config.timeouts.gather)
    phase = replace(phase, unschedulable=unschedulable, retry_at=None)
    if layout is None or head.membership.rivals(config, now):
        if is_hopeless(head) and len(inventories) == len(config.hosts):
            return state.enter(head, state.Exiting(Outcome("refused", head.plan.findings)), now)
        return replace(head, phase=replace(phase, possible_since=None))

    since = now if phase.possible_since is None else phase.possible_since
    phase = replace(phase, possible_since=since)
    head = replace(head, phase=phase)
    waited = now - since
    if silent := silent_head(head, config, now):
        if not silent.overdue:
            return head
        head = _with_lost_head(head, silent, layout, config, now)
        waited = max(waited, config.timeouts.host - SILENCE)  # the spares have waited so long
    gathered = complete or waited >= config.timeouts.gather
    # Hand over before the back-off, or a successor with another clock would sit it out once more.
    if gathered and layout.head != config.host:
        handover = Resignation(successor=layout.head, present=tuple(inventories))
        return state.enter(head, state.Resigned(handover), now)
    last = _last_failure(head, layout.revision)
    if last and config.gives_up and incidents.is_spent(last, config.restarts):
        return state.enter(head, state.Exiting(Outcome("failed", budget_spent(last))), now)
    if last and (retry_at := _backoff_end(head, config, last, layout)) > now:
        return replace(head, phase=replace(phase, retry_at=retry_at))
    return _start_claim(head, layout, config, now) if gathered else head


def silent_head(head: Head, config: Config, now: float) -> SilentHead | None:
    """Return an earlier head that spares no longer hear, if its gang may still be serving."""
    answering = head.membership.answering(config, now)
    reported = (report.silent_head for report in answering.values() if report.silent_head)
    open_cases = (
        each
        for each in reported
        if each.generation.head not in answering
        if not incidents.is_past(each.generation, head.incident)
    )
    return max(open_cases, key=lambda each: (each.generation.number, each.overdue), default=None)


def claim(head: Head, gang: Gang, config: Config, now: float) -> Head:
    """Launch once every host has granted its GPUs, and give up if one declines or is late."""
    is_declined = any(_declines(head, gang, host, now) for host in gang.incarnations)
    if is_declined or now - head.since >= CLAIM_TIMEOUT:
        return state.enter(head, state.Stopping(gang), now)
    if not all_granted(head, gang) or _may_be_replaced(head, config, now):
        return head
    if head.incident and head.incident.recovered_by is None:
        head = replace(head, incident=head.incident.reaching("launched", now + config.epoch))
    return state.enter(head, state.Loading(replace(gang, launched=True)), now)


def all_granted(head: Head, gang: Gang) -> bool:
    # Grants come roughly in the list's order, so a search from its end is soon over.
    statuses = (state.grant_status(head, host) for host in reversed(list(gang.incarnations)))
    return all(status and status.stage == "granted" for status in statuses)


def _plan(head: Head, config: Config, inventories: Mapping[str, Inventory], now: float) -> Plan:
    """Return the best plan that avoids as many set-aside hosts as possible."""
    # Hosts whose old ranks are only slow to go are a better hope than one that keeps failing.
    waits = now - head.since < config.timeouts.wait and head.membership.lingers(config, now)
    for excluded in suspects.exclusions(state.avoided(head, inventories)):
        others = {host: each for host, each in inventories.items() if host not in excluded}
        if (planned := plan(others, head.membership.constraints(config))).layout or waits:
            break
    return planned


def _start_claim(head: Head, layout: Layout, config: Config, now: float) -> Head:
    membership = head.membership
    highest = max(membership.highest_generation(), incidents.version(head.incident).number)
    target, own = membership.target, membership.heard[config.host].report
    launch_config = target.launch_config if target else own.launch_config
    assert launch_config  # the plan gives the head ranks, so its host has been surveyed
    gang = Gang(
        Generation(highest + 1, config.host, config.incarnation),
        layout,
        layout.outline(),
        launch_config,
        {host: membership.heard[host].incarnation for host in layout.hosts},
    )
    return state.enter(head, state.Claiming(gang), now)


def _may_be_replaced(head: Head, config: Config, now: float) -> bool:
    """Whether its daemon has just been away, and another head may have launched meanwhile."""
    if now - config.resumed_at >= SILENCE:
        return False
    membership = head.membership
    return not all(map(membership.has_heard, config.hosts)) or bool(membership.rivals(config, now))


def _declines(head: Head, gang: Gang, host: str, now: float) -> bool:
    heard = head.membership.heard[host]
    if now - heard.at >= SILENCE or not gangs.is_willing(gang, host, heard):
        return True
    if state.grant_status(head, host):
        return not gangs.is_in_order(gang, head.membership, host)
    return heard.report.highest_generation >= gang.generation.number


def _with_lost_head(
    head: Head, silent: SilentHead, layout: Layout, config: Config, now: float
) -> Head:
    message = "The head's trtd fell silent, and no host with ranks could be reached."
    incident = incidents.record(
        incidents.host_lost(silent.generation, silent.generation.head, message, silent.at),
        head.incident,
        author=config.host,
        revision=layout.revision,
        noticed=now + config.epoch,
    )
    return replace(head, incident=incident)


def is_hopeless(head: Head) -> bool:
    """Whether no plan can ever be found, so that the daemons should exit with the reason.

    A deployment that has served, or whose GPUs may be repaired, waits instead.
    """
    reports = (each.report for each in head.membership.heard.values())
    if head.membership.target or any(report.has_served or report.quarantine for report in reports):
        return False
    causes = {finding.cause for finding in head.plan.findings}
    return head.plan.hopeless and Cause.GPU_HARDWARE_FAULT not in causes


def _last_failure(head: Head, revision: str) -> Incident | None:
    """Return the incident that sets the back-off, or None if a reload has come since."""
    last, target = head.incident, head.membership.target
    if last is None or last.revision != revision:
        return None
    if target and (target.on_trial or target.findings) and last.generation.number <= target.after:
        return None
    return last


def budget_spent(last: Incident) -> tuple[Finding, ...]:
    spent = Finding(
        cause=Cause.RESTART_BUDGET_SPENT,
        message=f"The model has failed {last.streak} times in a row, which spends the budget.",
        remedy="Fix the first error, and submit the job again.",
    )
    return by_importance([last.first_error, last.fault.finding, spent])


def _backoff_end(head: Head, config: Config, last: Incident, layout: Layout) -> float:
    if last.tried and gangs.layout_digest(layout) not in last.tried:
        return head.since  # the failures so far say nothing of other hosts or GPUs
    # The time of the failure may be by another host's clock, so it may only shorten the wait.
    failed_at = min(last.timeline[-1].at - config.epoch, head.since)
    return failed_at + incidents.backoff(last, config.restarts)
