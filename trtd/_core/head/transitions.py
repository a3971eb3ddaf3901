"""Moves a head on to its next phase, when a report or the time calls for it."""

from dataclasses import replace

from trtd._core import incidents
from trtd._core.config import SILENCE, Config
from trtd._core.head import gangs, leader, scheduling, state, supervision
from trtd._core.head.membership import Heard
from trtd._core.head.state import Head
from trtd._core.messages import Resignation


def on_tick(head: Head, config: Config, now: float) -> Head:
    return _advance(head, config, now, is_tick=True)


def on_report(head: Head, config: Config, host: str, heard: Heard, now: float) -> Head:
    known = head.membership.heard.get(host)
    newcomer = known is None or known.incarnation != heard.incarnation
    if newcomer and head.outcome:
        return head  # the outcome is not meant for a daemon that has started since
    newest = incidents.newer(head.incident, heard.report.incident)
    head = replace(head, membership=head.membership.with_report(host, heard), incident=newest)
    if known and not newcomer and (known.report == heard.report or _can_wait(head, host)):
        return head
    return _advance(head, config, now, is_tick=False)


def _can_wait(head: Head, host: str) -> bool:
    """Whether a worker's report is good news that the next tick may act on.

    Going over all hosts for each such report would take quadratic time.
    """
    gang = head.gang
    if gang is None or host == gang.generation.head or host not in gang.incarnations:
        return False
    if not gangs.is_in_order(gang, head.membership, host):
        return False
    if isinstance(head.phase, state.Claiming):
        return not scheduling.all_granted(head, gang)
    if isinstance(head.phase, state.Loading):
        return supervision.health(head) != "steady"
    return isinstance(head.phase, state.Serving | state.Unready | state.Draining)


def _advance(head: Head, config: Config, now: float, *, is_tick: bool) -> Head:
    match head.phase:
        case state.Gathering() as phase:
            return scheduling.gather(head, phase, config, now, is_tick=is_tick)
        case state.Claiming(gang):
            return scheduling.claim(head, gang, config, now)
        case state.Loading() | state.Serving() as phase:
            return supervision.watch(head, phase, config, now, is_tick=is_tick)
        case state.SavingStacks(gang):
            return supervision.await_stacks(head, gang, now)
        case state.Unready(gang):
            return supervision.await_balancers(head, gang, config, now)
        case state.Draining(gang):
            return supervision.await_requests(head, gang, config, now)
        case state.Stopping(gang):
            return supervision.await_teardown(head, gang, config, now)
        case state.Leading() as phase:
            return leader.lead(head, phase, config, now, is_tick=is_tick)
        case state.Exiting():
            return _await_members(head, config, now)
        case state.Resigned():
            return head


def _await_members(head: Head, config: Config, now: float) -> Head:
    """Resign once every member has heard that the deployment ends."""
    answering = head.membership.answering(config, now).values()
    told = all(report.leaving or report.following != config.host for report in answering)
    if told or now - head.since >= SILENCE:
        return state.enter(head, state.Resigned(Resignation()), now)
    return head
