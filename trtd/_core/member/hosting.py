"""A member's part in replicas: it takes on the copies that its leader names, and retires them.

A member gives each GPU and each slot to one copy at a time, whatever its leaders say.
"""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from trtd._core import actions, events, suspects
from trtd._core.config import Config
from trtd._core.member import state as member_state
from trtd._core.member.state import Member, Result
from trtd._core.replicas.copies import Copy, CopyOrders, CopyState, HostedCopy, Stage


def obey(member: Member, config: Config, orders: CopyOrders) -> Result:
    """Carry out the leader's orders. An order that is repeated does nothing twice."""
    member, todo = _retire(member, lambda each: each.copy.id in orders.retire, at_once=False)
    member, more = _retire(member, lambda each: each.copy.id in orders.abort, at_once=True)
    for copy in orders.start:
        if _can_take(member, config.host, copy):
            member = replace(member, copies=(*member.copies, HostedCopy(copy=copy)))
    member, started = _start_queued(member, config.host)
    return member, [*todo, *more, *started]


def retire_if_leaving(member: Member) -> Result:
    """Retire every copy of a daemon that is on its way out."""
    return _retire(member, lambda _: member.outcome is not None, at_once=False)


def on_event(member: Member, config: Config, event: events.CopyEvent, now: float) -> Result:
    if isinstance(event, events.CopyEnded):
        others = tuple(each for each in member.copies if each.copy.id != event.copy)
        # Until the next survey, the inventory shows the copy's GPUs as free.
        were_taken = any(each.state.taken_gpus for each in member.copies if each not in others)
        survey = member_state.survey_anew if were_taken else member_state.survey
        member, todo = _start_queued(replace(member, copies=others), config.host)
        member, more = survey(member, now)
        return member, todo + more
    copies = tuple(
        msgspec.structs.replace(each, state=event.state) if each.copy.id == event.copy else each
        for each in member.copies
    )
    return _remember(replace(member, copies=copies), config.host, event.state), []


def _can_take(member: Member, host: str, copy: Copy) -> bool:
    if member.outcome or member.persistent.drained:
        return False
    return not any(
        each.copy.id == copy.id or (not each.is_retiring and each.copy.collides(copy, host))
        for each in member.copies
    )


def _retire(member: Member, is_meant: Callable[[HostedCopy], bool], *, at_once: bool) -> Result:
    todo: list[actions.HostAction] = []
    kept = []
    for each in member.copies:
        if not is_meant(each) or (each.is_retiring and not at_once):
            kept.append(each)
        elif not each.is_queued:
            kept.append(msgspec.structs.replace(each, is_retiring=True))
            todo.append(actions.RetireCopy(each.copy.id, at_once))
    is_same = tuple(kept) == member.copies
    return member if is_same else replace(member, copies=tuple(kept)), todo


def _start_queued(member: Member, host: str) -> Result:
    running = [each.copy for each in member.copies if not each.is_queued]
    due = [
        each.copy
        for each in member.copies
        if each.is_queued and not any(each.copy.collides(other, host) for other in running)
    ]
    if not due:
        return member, []
    copies = tuple(
        msgspec.structs.replace(each, is_queued=False) if each.copy in due else each
        for each in member.copies
    )
    return replace(member, copies=copies), [actions.StartCopy(copy) for copy in due]


def _remember(member: Member, host: str, state: CopyState) -> Member:
    """Keep what must outlast the copy: the newest generation, and launches that failed here."""
    persistent = member.persistent
    highest = max(persistent.highest_generation, state.highest_generation)
    set_aside = persistent.set_aside
    if state.stage >= Stage.READY:
        set_aside = None
    elif state.failure and state.incident:
        blamed = (each for each in state.incident.suspects if each.failures >= suspects.LAUNCHES)
        set_aside = next((each for each in blamed if each.host == host), set_aside)
    return member.persisting(replace(persistent, highest_generation=highest, set_aside=set_aside))
