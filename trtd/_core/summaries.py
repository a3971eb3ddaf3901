"""The sentence at the top of a status: what the deployment is doing, or what it waits for."""

from trtd._causes import Cause
from trtd._core import incidents
from trtd._core.config import Config
from trtd._core.head import gangs, scheduling, trial
from trtd._core.head import state as head_state
from trtd._core.head.state import Gathering, Head, grant_statuses
from trtd._core.incidents import Incident
from trtd._core.member.state import Member
from trtd._core.messages import Outcome
from trtd._core.view import (
    State,
)
from trtd._findings import Finding, by_importance, errors
from trtd._planning.names import Generation
from trtd._spec.hostlist import fold
from trtd._words import count, sentences


def of_head(
    head: Head, config: Config, obstacles: tuple[Finding, ...], now: float
) -> tuple[State, str]:
    """Return the deployment's state and its summary. `obstacles` are what may explain a wait."""
    if head.outcome:
        return head.outcome.state, of_outcome(head.outcome)
    if isinstance(head.phase, head_state.GangPhase):
        return _progress(head, head.phase, config, now)
    if isinstance(head.phase, Gathering) and head.phase.retry_at is not None and head.incident:
        return "backoff", _backoff(head.incident, config)
    return "waiting", _waiting(head, config, obstacles, now)


def of_member(member: Member, config: Config) -> str:
    """Return the summary of a member that has no view from a head."""
    outcome = member.outcome
    decider = "leader" if config.replicas else "head"
    if outcome:
        return of_outcome(outcome) if outcome.findings else "Stopping."
    if member.followed is None and member.silent_head and not member.silent_head.overdue:
        return _awaiting(member.silent_head.generation, config)
    if member.followed is None:
        return f"Waiting to hear from a {decider}."
    if member.followed.host == config.host:
        return "Looking for the other hosts." if config.hosts[1:] else "Surveying this host."
    return f"Waiting to hear from the {decider}, {member.followed.host}."


def of_outcome(outcome: Outcome) -> str:
    reasons = errors(outcome.findings)
    return f"{outcome.state.capitalize()}. {reasons[0] if reasons else ''}".strip()


def _progress(
    head: Head, phase: head_state.GangPhase, config: Config, now: float
) -> tuple[State, str]:
    gang = phase.gang
    layout, generation = gang.layout, f"generation {gang.generation.number}"
    ranks = f"{count(layout.shape.world_size, 'rank')} on {fold(layout.hosts)}"
    silent = fold(gangs.silent(gang, head.membership, now))
    if isinstance(phase, head_state.Claiming):
        return "loading", f"Preparing {generation}: {ranks}."
    if head.ready:
        serving = f"Serving {generation} at {config.endpoints.http}: {ranks}."
        is_outdated = trial.is_outdated(head, gang)
        if is_outdated and (reading := head.membership.reading_ahead(layout.hosts, now)):
            serving += f" Waiting for {fold(reading)} to read the new revision ahead."
        return "serving", serving
    if isinstance(phase, head_state.Serving):
        awaited = f"{silent}, which has fallen silent" if silent else "a token"
        return "stalled", f"No token comes from {generation}: waiting for {awaited}."
    if isinstance(phase, head_state.Loading):
        started = {host: len(each.pids) for host, each in grant_statuses(head).items()}
        late = [
            placement.host
            for placement in layout.placements
            if started.get(placement.host, 0) < placement.rank_count
        ]
        awaited = f"the ranks to start on {fold(late)}" if late else "the first token"
        awaited = f"{silent}, which has fallen silent" if silent else awaited
        return "loading", f"Loading {generation}: waiting for {awaited}."
    doing = {
        head_state.SavingStacks: "Saving the state of the ranks",
        head_state.Unready: "Waiting for load balancers to let go",
        head_state.Draining: "Finishing the requests",
        head_state.Stopping: "Stopping the ranks",
    }[type(phase)]
    if gang.fault:
        return "stopping", f"{doing} of {generation}, which has failed. {gang.fault.finding}"
    return "stopping", f"{doing} of {generation}{gang.reason and ', since '}{gang.reason}."


def _backoff(last: Incident, config: Config) -> str:
    seconds = incidents.backoff(last, config.restarts)
    is_spent = last.streak - last.hosts_lost > config.restarts.budget
    spent = ", which spends the restart budget" if is_spent else ""
    first = "the same." if last.first_error == last.fault.finding else last.first_error
    return sentences(
        f"Backing off for {seconds:g} s after {last.streak} failures in a row{spent}.",
        f"The latest: {last.fault.finding}",
        f"The first: {first}",
    )


def _awaiting(generation: Generation, config: Config) -> str:
    return (
        f"Waiting for {generation.head} (at most {config.timeouts.host:g} s), "
        f"whose generation {generation.number} may still be serving."
    )


def _waiting(head: Head, config: Config, obstacles: tuple[Finding, ...], now: float) -> str:
    if rivals := head.membership.rivals(config, now):
        return f"Waiting to hear from {fold(rivals)}, which other members follow as head."
    if head.plan.layout and (silent_head := scheduling.silent_head(head, config, now)):
        return _awaiting(silent_head.generation, config)
    answering = head.membership.answering(config, now)
    ready = head.membership.inventories(config, now)
    unclean = [host for host, report in answering.items() if report.grant_status]
    busy = [host for host, report in answering.items() if host not in ready and not report.drained]
    if absent := [host for host in config.hosts if host not in answering]:
        limit = f" (at most {config.timeouts.gather:g} s)" if head.plan.layout else ""
        opening = f"Waiting for {fold(absent)}{limit}."
    elif unclean:
        opening = f"Waiting for the old ranks to end on {fold(unclean)}."
    elif busy:
        opening = f"Waiting for the inventory of {fold(busy)}."
        obstacles = tuple(finding for finding in obstacles if finding.where)
    else:
        opening = "Waiting."
    relevant = [
        finding for finding in by_importance(obstacles) if finding.cause != Cause.HOST_ABSENT
    ]
    return sentences(opening, *relevant[:2])
