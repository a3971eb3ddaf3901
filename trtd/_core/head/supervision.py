"""A head with a launched generation: it watches it, ends it, and judges why it failed.

A hang is judged in `_without_tokens`, by the health that `grants.with_health` gives rank 0.
"""

from dataclasses import replace

import msgspec

from trtd._causes import Cause
from trtd._core import incidents, suspects
from trtd._core.config import (
    DRAIN_MARGIN,
    OVERDUE,
    SETTLE_TIME,
    SILENCE,
    STACKS_TIMEOUT,
    TEARDOWN_TIMEOUT,
    Config,
)
from trtd._core.head import gangs, scheduling, state, trial
from trtd._core.head.gangs import Gang
from trtd._core.head.state import Head, Loading, SavingStacks, Serving, Stopping
from trtd._core.incidents import Fault, Incident, Weight
from trtd._core.messages import Health
from trtd._spec.hostlist import fold


def watch(
    head: Head, phase: Loading | Serving, config: Config, now: float, *, is_tick: bool
) -> Head:
    """Decide whether the generation is ready, goes on, or ends. The first rule that fits decides.

    A wrong restart costs a load of the model, so in doubt the head waits.
    """
    gang, membership = phase.gang, head.membership
    if leaving := gangs.leaving(gang, membership):
        why = "this copy retires" if config.is_copy else f"trtd is stopping on {fold(leaving)}"
        return state.wind_down(head, config, why, now)
    if withdrawn := gangs.withdrawn(gang, membership):
        why = f"the grant of {fold(withdrawn)} ended before the launch"
        return state.wind_down(head, config, why, now)
    if fault := incidents.weightiest(_faults(head, gang, config, now)):
        return state.enter(head, Stopping(gang.failed(fault, now)), now)
    if reason := _ordered_end(head, gang, now):
        return state.wind_down(head, config, reason, now)
    if isinstance(phase, Loading) and now - head.since >= config.timeouts.load:
        fault = gangs.load_timeout(gang, config, now)
        return state.enter(head, SavingStacks(gang.failed(fault, now)), now)
    if health(head) == "steady":
        return _on_tokens(head, replace(phase, gang=replace(gang, steady_at=now)), config, now)
    return _without_tokens(head, phase, config, now, is_tick=is_tick)


def health(head: Head) -> Health:
    """Return how long rank 0 has shown no progress, as the head's own member reports it."""
    own = state.grant_status(head, head.gang.generation.head) if head.gang else None
    return own.health if own else "none"


def await_stacks(head: Head, gang: Gang, now: float) -> Head:
    """Stop the ranks once every host has saved their stacks, or is late with that."""
    done = all(status.done == "examine" for status in state.grant_statuses(head).values())
    late = now - head.since >= STACKS_TIMEOUT
    return state.enter(head, Stopping(gang), now) if done or late else head


def await_balancers(head: Head, gang: Gang, config: Config, now: float) -> Head:
    """Serve on for `drain_delay`, so that what a load balancer still sends is answered."""
    if _faults(head, gang, config, now):
        return state.enter(head, Stopping(gang), now)
    is_over = now - head.since >= config.timeouts.drain_delay
    return state.enter(head, state.Draining(gang), now) if is_over else head


def await_requests(head: Head, gang: Gang, config: Config, now: float) -> Head:
    """Stop the ranks once the server has finished its requests, or `stop_timeout` is over."""
    own = state.grant_status(head, config.host)
    # Ranks and their stubs exit as the drain ends, so only a fault from outside cuts it short.
    broken = any(fault.weight >= Weight.LOST for fault in _faults(head, gang, config, now))
    late = now - head.since >= config.timeouts.stop + DRAIN_MARGIN
    if broken or late or (own and own.done == "drain"):
        return state.enter(head, Stopping(gang), now)
    return head


def await_teardown(head: Head, gang: Gang, config: Config, now: float) -> Head:
    """Record the incident, if there was one, and gather anew once the hosts' ranks are gone."""
    membership = head.membership

    def has_ranks(host: str) -> bool:
        is_heard = now - membership.heard[host].at < SILENCE
        return is_heard and state.grant_status(head, host) is not None

    # A host that is not done in time goes on reporting its grant, which keeps it out of plans.
    if now - head.since < TEARDOWN_TIMEOUT and any(map(has_ranks, gang.incarnations)):
        return head
    newest = head.incident
    if gangs.leaving(gang, membership):
        expected = frozenset(config.hosts)  # a pause, in case the others are being stopped too
    else:
        answering = membership.answering(config, now)
        expected = frozenset(host for host, report in answering.items() if not report.grant_status)
        newest = incidents.newer(newest, _incident(head, gang, config, now))
    phase = state.Gathering(expected=expected)
    head = Head(phase=phase, since=now, membership=membership, incident=newest)
    return scheduling.gather(head, phase, config, now, is_tick=False)


def _on_tokens(head: Head, phase: Loading | Serving, config: Config, now: float) -> Head:
    gang, last = phase.gang, head.incident
    generation, layout = gang.generation, gang.layout
    if isinstance(phase, Loading):
        started = sum(len(each.pids) for each in state.grant_statuses(head).values())
        if started < layout.shape.world_size:
            return replace(head, phase=phase)
        if last and last.recovered_by is None:
            last = last.reaching("token", now + config.epoch).as_recovered(generation.number)
        head = replace(head, since=now, incident=last)
        if last:
            kept = suspects.after_token(last.suspects, layout.hosts, layout.revision)
            head = state.with_suspects(head, kept)
    elif last and (last.recovered_by is None or incidents.is_past(generation, last)):
        # Late news, from a host that has returned or from the other side of a partition.
        head = replace(head, incident=last.as_recovered(generation.number))
    elif last and not last.settled and now - head.since >= SETTLE_TIME:
        head = replace(head, incident=last.as_settled())
    return trial.on_token(replace(head, phase=Serving(gang, ready=True)), gang)


def _without_tokens(
    head: Head, phase: Loading | Serving, config: Config, now: float, *, is_tick: bool
) -> Head:
    """Blame a silent host for the lack of tokens, or else, once it has lasted, a hang."""
    gang, membership, quiet = phase.gang, head.membership, health(head)
    if silent := gangs.silent(gang, membership, now):
        # While tokens flowed, a host's silence was only a warning.
        since = max(min(membership.heard[host].at for host in silent), gang.steady_at - OVERDUE)
        overdue = is_tick and now - since >= config.timeouts.host
        if overdue and state.could_do_without(head, config, silent, now):
            fault = next(gangs.lost(gang, membership, config, now))
            return state.enter(head, Stopping(gang.failed(fault, now)), now)
        return replace(head, phase=_not_ready(replace(phase, gang=replace(gang, cut_at=now))))
    # After a network cut, TCP's own back-off may take as long again to resume.
    if quiet == "hung" and now - gang.cut_at >= config.timeouts.until_hung(counts_iterations=True):
        since = state.grant_statuses(head)[config.host].hung_since or now + config.epoch
        return state.enter(head, SavingStacks(gang.failed(gangs.hang(gang, since), now)), now)
    return head if quiet == "overdue" else replace(head, phase=_not_ready(phase))


def _not_ready(phase: Loading | Serving) -> Loading | Serving:
    return replace(phase, ready=False) if isinstance(phase, Serving) else phase


def _faults(head: Head, gang: Gang, config: Config, now: float) -> list[Fault]:
    membership = head.membership
    reported = gangs.reported_faults(gang, membership)
    return [*reported, *gangs.without_ranks(gang, membership, config, now)]


def _ordered_end(head: Head, gang: Gang, now: float) -> str | None:
    """Return why an operator's order ends this generation, if one does."""
    if drained := [h for h in gang.incarnations if head.membership.heard[h].report.drained]:
        return f"{fold(drained)} is being drained"
    if not trial.is_outdated(head, gang):
        return None
    # While it serves, the hosts read the new revision ahead, which shortens the gap.
    if head.ready and head.membership.reading_ahead(gang.incarnations, now):
        return None
    target = head.membership.target
    return f"a {'rollback' if target and target.is_rollback else 'reload'} replaces it"


def _incident(head: Head, gang: Gang, config: Config, now: float) -> Incident | None:
    """Return the incident of a generation that failed, with the weightiest fault as its cause.

    It is made after the teardown, since only then has every member reported what it saw.
    """
    membership = head.membership
    if gang.fault is None:
        return None
    later = [*gangs.reported_faults(gang, membership), *gangs.lost(gang, membership, config, now)]
    fault = incidents.weightiest([gang.fault, *later]) or gang.fault
    if gang.fault.finding.cause == Cause.INFERENCE_HANG:  # whatever its cause, it began then
        fault = msgspec.structs.replace(fault, at=min(fault.at, gang.fault.at))
    # What a head finds as it wakes from a pause may only be how the others gave up on it.
    has_slept = abs(gang.noticed_at - config.resumed_at) < 2 * SILENCE
    incident = incidents.record(
        fault,
        head.incident,
        author=config.host,
        revision=gang.layout.revision,
        noticed=gang.noticed_at + config.epoch,
        provisional=has_slept,
        layout_digest=gangs.layout_digest(gang.layout),
    ).reaching("stopped", now + config.epoch)
    if fault.host is None or gang.has_served or has_slept or incidents.is_loss(fault):
        return incident
    return incident.with_suspects(
        suspects.after_failed_launch(
            incident.suspects, fault.host, incident.revision, fault.finding
        )
    )
