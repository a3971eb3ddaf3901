"""A member and heads: whom it follows, how it obeys, and what it does when its head is silent."""

from dataclasses import replace

import msgspec

from trtd._core import actions, incidents
from trtd._core.config import SILENCE, Config
from trtd._core.member import grants, hosting, state, surveys
from trtd._core.member.grants import Grant
from trtd._core.member.state import FollowedHead, Member, Result
from trtd._core.messages import Assignment, ElectionPriority, HeadHeartbeat, SilentHead
from trtd._core.persistent_state import Running
from trtd._findings import errors
from trtd._planning.names import Generation


def would_follow(member: Member, head: str, priority: ElectionPriority) -> bool:
    """Whether the member obeys that head. With launched ranks, it obeys only their own head."""
    if member.grant and member.launched:
        return head == member.grant.generation.head
    followed = member.followed
    return followed is None or followed.host == head or priority > followed.priority


def on_heartbeat(
    member: Member, config: Config, head: str, incarnation: int, beat: HeadHeartbeat, now: float
) -> Result:
    """Obey a head that `would_follow` has accepted. No assignment is the order to end the ranks."""
    if member.grant and member.launched and member.grant.generation.incarnation != incarnation:
        message = "The head's trtd ended without stopping the ranks, and has started again."
        member = state.with_lost_host(member, head, message, config, now)
    member = _learn(member, head, beat, now)
    if beat.resignation:
        return state.release(_without_head(member))
    last = member.followed
    if last is None or (last.host, last.incarnation) != (head, incarnation):
        member = _without_head(member)
    sent_at = now + config.epoch if beat.at is None else beat.at
    followed = FollowedHead(head, incarnation, beat.priority, beat.incident_version, now, sent_at)
    member = replace(member, followed=followed)
    if beat.incarnation != config.incarnation:
        return state.release(member)  # the head has not heard of this daemon, so gave it no ranks

    if beat.view:
        has_served = member.has_served or beat.view.state == "serving"
        member = replace(member, view=beat.view, view_id=beat.view_id, has_served=has_served)
        member = state.with_drained_hosts(member, beat.view)
    if beat.outcome:
        return state.release(state.leaving(member, beat.outcome, now))
    if beat.copy_orders and member.grant is None:
        return hosting.obey(member, config, beat.copy_orders)
    if beat.assignment:
        return _on_assignment(member, config, beat.assignment)
    if member.reserved and beat.priority.generation > member.last_launched:
        member = replace(member, reserved=())  # a later generation does without this host
    if member.fault and member.grant is None and not beat.priority.stage:
        member = replace(member, fault=None)  # the head has nothing launched, so it has judged it
    return state.release(member) if member.grant else state.survey_if_outdated(member, now)


def on_tick(member: Member, config: Config, now: float) -> Result:
    """Notice that the head has fallen silent."""
    silent, followed = member.silent_head, member.followed
    if silent and now - member.silent_since >= config.timeouts.host:
        member = replace(member, silent_head=msgspec.structs.replace(silent, overdue=True))
    if followed is None or now - followed.heard_at < SILENCE:
        return member, []
    if member.grant and member.launched:
        return _with_silent_head(member, member.grant, followed, config, now)
    if followed.priority.stage and member.view and member.view.state != "stopping":
        generation = Generation(followed.priority.generation, followed.host, followed.incarnation)
        silent = SilentHead(generation=generation, at=followed.sent_at)
        member = replace(member, silent_head=silent, silent_since=followed.heard_at)
    return state.release(_without_head(member))


def _learn(member: Member, head: str, beat: HeadHeartbeat, now: float) -> Member:
    """Take from a heartbeat what a later head may need to be told."""
    member = state.without_outdated_target(member, beat.newest_target)
    if beat.target:
        member = state.with_target(member, beat.target)
    if beat.incident:
        newest = incidents.newer(member.persistent.incident, beat.incident)
        member = member.persisting(replace(member.persistent, incident=newest))
    # A spare counts generations too, since spares may be all that is left to start the next.
    highest = max(beat.priority.generation, beat.incident_version.number)
    if highest > member.persistent.highest_generation:
        member = member.persisting(replace(member.persistent, highest_generation=highest))
    if beat.restarted_after > member.persistent.restarted_after:
        member = member.persisting(replace(member.persistent, restarted_after=beat.restarted_after))
    silent, cache = member.silent_head, member.inventory_cache
    if silent and (beat.priority.stage or head == silent.generation.head):
        member = replace(member, silent_head=None)
    # Time alone must not clear them, or a slow head would never come to try a spare.
    if cache.prepare_errors and (beat.unschedulable or beat.priority.stage):
        member = replace(member, inventory_cache=surveys.without_prepare_errors(cache, now))
    return member


def _on_assignment(member: Member, config: Config, assignment: Assignment) -> Result:
    if member.grant is None:
        return _on_claim(member, config, assignment)
    if member.grant.generation != assignment.generation:
        return state.release(member)
    grant, todo = grants.obey(member.grant, assignment, config)
    member = replace(member, grant=grant)
    if member.launched and member.persistent.running is None:
        gpus, number = grant.layout.placement(config.host).gpus, grant.generation.number
        member = replace(member, last_launched=number, last_gpus=gpus, reserved=gpus)
        running = Running(grant.generation, grant.layout.revision)
        member = member.persisting(replace(member.persistent, running=running))
    return member, todo


def _on_claim(member: Member, config: Config, assignment: Assignment) -> Result:
    """Grant the GPUs that a new generation asks for, if the host still offers them."""
    generation, layout = assignment.generation, assignment.layout
    if layout is None or generation.number <= member.persistent.highest_generation:
        return member, []
    if member.inventory_cache.is_inherited and not member.outcome:
        return member, []  # the claim comes again, and is answered after the survey
    # A report with this number and no grant tells the head that the claim was turned down.
    member = member.persisting(replace(member.persistent, highest_generation=generation.number))
    offer = member.offer
    if member.outcome or member.persistent.drained or not member.is_fresh or offer is None:
        return member, []
    wanted = {gpu.id for gpu in layout.placement(config.host).gpus}
    is_fit = offer.revision == layout.revision and not errors(offer.findings)
    if not is_fit or not wanted <= {gpu.id for gpu in offer.gpus}:
        return member, []
    member = replace(member, grant=Grant(generation, layout), fault=None)
    return member, [actions.Prepare(generation, layout)]


def _with_silent_head(
    member: Member, grant: Grant, followed: FollowedHead, config: Config, now: float
) -> Result:
    """Keep the ranks while rank 0 gives tokens, since only the head's daemon may be silent."""
    quiet = now - max(followed.heard_at, grant.progress_at or followed.heard_at)
    limit = config.timeouts.host
    if now - member.rival_heard_at >= SILENCE:
        # No other head could use these GPUs, and waiting for the network costs less than a load.
        limit = max(limit, config.timeouts.until_hung(counts_iterations=True))
    if member.outcome is None:
        if member.fault is None and quiet < limit:
            grant, todo = grants.probe(grant, on=True)
            return replace(member, grant=grant), todo
        message = "The head's trtd fell silent, and rank 0 gave no token."
        member = state.with_lost_host(member, followed.host, message, config, now)
    return state.release(_without_head(member))


def _without_head(member: Member) -> Member:
    return replace(member, followed=None, view=None, view_id=0)
