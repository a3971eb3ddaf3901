"""The state machines of one copy on one host: how they begin, and what they tell the member."""

from dataclasses import replace

import msgspec

from trtd._core import incidents, node
from trtd._core.config import FAILED_CLAIMS, OVERDUE, SILENCE, Config
from trtd._core.head import supervision
from trtd._core.head.membership import Membership
from trtd._core.head.state import Head
from trtd._core.member.state import Member
from trtd._core.node import Node
from trtd._core.persistent_state import PersistentState
from trtd._core.reload.commit import Commits
from trtd._core.replicas.copies import Copy, CopyState, Stage
from trtd._core.targets import Target
from trtd._core.view import View
from trtd._findings import errors
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.inventory import Gpu


def start(copy: Copy, config: Config, of_member: PersistentState, now: float) -> Node:
    """Return a new copy's node. It continues the replica's generation numbers and back-off."""
    persistent = PersistentState(
        highest_generation=copy.after, incident=copy.incident, quarantine=of_member.quarantine
    )
    new = node.start(config, persistent, now)
    return replace(new, member=replace(new.member, target=_target(copy)))


def taken_over(copy: Copy, config: Config, of_member: Node) -> Node:
    """Return the node of a first copy. `of_member` is from before the member gave up its ranks."""
    target, head, old = _target(copy), of_member.head, of_member.config
    config = replace(config.with_daemon_of(old), endpoints=old.endpoints)
    persistent = replace(of_member.member.persistent, rolled_back=None, drained=False)
    if head:
        heard = {host: head.membership.heard[host] for host in copy.layout.hosts}
        head = replace(head, membership=Membership(heard=heard, target=target))
    return replace(
        of_member,
        config=config,
        member=replace(of_member.member, target=target, persistent=persistent, warnings=()),
        head=head,
        commits=Commits(),
        trial=None,
    )


def state_of(copy: Copy, of_copy: Node, now: float) -> CopyState:
    """Return what the host reports to its leader of that copy. `now` is the shell's time."""
    member, config, head = of_copy.member, of_copy.config, of_copy.head
    view, last = node.status(of_copy, now), member.persistent.incident
    now -= of_copy.paused
    is_head = head is not None and config.host == copy.layout.head
    stage = _stage(member, view, now)
    if head and is_head and stage is Stage.READY:
        stage = _how_long_ready(of_copy, head, now)
    is_own = last is not None and last.generation.number > copy.after
    return CopyState(
        stage=stage,
        generation=member.grant.generation if member.grant and member.launched else None,
        highest_generation=member.persistent.highest_generation,
        has_served=member.has_served,
        failure=last.fault.finding
        if last and is_own and not incidents.is_loss(last.fault)
        else None,
        incident=last if stage < Stage.READY else None,
        is_unfit=_is_unfit(copy, member, config.host),
        taken_gpus=_taken_gpus(member),
        is_lingering=_is_lingering(member),
        is_stuck=_is_stuck(copy, of_copy, now),
        is_in_touch=_is_in_touch(of_copy, view, now),
        unheard=_unheard(of_copy, now),
        view=view if is_head else None,
    )


def with_highest_generation(of_copy: Node, highest: int) -> Node:
    """Have the copy's next generation count on from the deployment's newest.

    Two copies of one replica then have different numbers. Only a head with launched ranks is told,
    since a member declines a claim whose number it has passed.
    """
    member = of_copy.member
    if of_copy.head is None or not member.launched:
        return of_copy
    if highest <= member.persistent.highest_generation:
        return of_copy
    persistent = replace(member.persistent, highest_generation=highest)
    return replace(of_copy, member=member.persisting(persistent))


def _target(copy: Copy) -> Target:
    """Return the one target that a copy ever has. It allows no layout but the leader's."""
    constraints = PlacementConstraints(copy.layout.head, copy.layout.gpus_per_node)
    launch_config = msgspec.structs.replace(copy.launch_config, constraints=constraints)
    return Target(launch_config=launch_config, after=copy.after)


def _stage(member: Member, view: View, now: float) -> Stage:
    grant = member.grant
    # A head whose own ranks have gone still waits for the others, and then records the incident.
    if view.state == "stopping" or (grant and grant.stage == "releasing"):
        return Stage.STOPPING
    if grant is None or grant.stage != "launched":
        return Stage.IDLE
    # While its head is silent, a worker asks rank 0 for tokens itself.
    has_token = view.head is None and now - (grant.progress_at or float("-inf")) < OVERDUE
    if view.state == "serving" or has_token:
        return Stage.READY
    return Stage.LOADING if grant.step == "launch" else Stage.STALLED


def _how_long_ready(of_copy: Node, head: Head, now: float) -> Stage:
    timeouts, ready_for = of_copy.config.timeouts, now - head.since
    if ready_for < timeouts.drain_delay:
        return Stage.READY
    is_proven = ready_for >= timeouts.min_ready_time and supervision.health(head) == "steady"
    return Stage.PROVEN if is_proven else Stage.IN_ROTATION


def _is_unfit(copy: Copy, member: Member, host: str) -> bool:
    offer = member.offer
    if member.grant or offer is None:
        return False
    findings = (*offer.findings, *(offer.head_findings if host == copy.layout.head else ()))
    return bool(errors(findings)) or not copy.gpus_on(host) <= {gpu.id for gpu in offer.gpus}


def _taken_gpus(member: Member) -> tuple[Gpu, ...]:
    gpus = member.inventory.gpus if member.inventory and member.grant is None else ()
    return tuple(gpu for gpu in gpus if gpu.taken or gpu.holders)


def _is_stuck(copy: Copy, of_copy: Node, now: float) -> bool:
    """Whether the head has long had no plan, or this host keeps failing to prepare its ranks."""
    head, member = of_copy.head, of_copy.member
    if head and head.unschedulable and now - head.since >= of_copy.config.timeouts.gather:
        return True
    claims = member.persistent.highest_generation - max(copy.after, member.last_launched)
    return bool(member.inventory_cache.prepare_errors) and claims >= FAILED_CLAIMS


def _is_in_touch(of_copy: Node, view: View, now: float) -> bool:
    if of_copy.head is None:
        return view.head is not None
    heard = of_copy.head.membership.heard
    return all(host in heard and now - heard[host].at < SILENCE for host in of_copy.config.hosts)


def _unheard(of_copy: Node, now: float) -> tuple[str, ...]:
    """Return the hosts that a head has not heard for `host_timeout`.

    A worker that hears no head makes itself one, so both ends of a broken link name each other.
    """
    if (head := of_copy.head) is None:
        return ()
    config, heard = of_copy.config, head.membership.heard
    heard_at = {host: heard[host].at if host in heard else head.since for host in config.hosts}
    return tuple(host for host, at in heard_at.items() if now - at >= config.timeouts.host)


def _is_lingering(member: Member) -> bool:
    gpus = member.inventory.gpus if member.inventory and member.grant is None else ()
    return any(gpu.held and not gpu.holders and not gpu.taken for gpu in gpus)
