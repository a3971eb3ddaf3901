"""The head of a deployment with replicas, which launches nothing and is called its leader.

It takes the steps of `rollout`, and judges a new revision's trial. All that it knows comes from
its members' reports, so any other member can take its place at any moment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from trtd._core import incidents, targets
from trtd._core.config import CLAIM_TIMEOUT, FEW_HOSTS, HEARTBEAT, SILENCE, Config
from trtd._core.head import copy_reports, scheduling, state
from trtd._core.head.state import FailedLaunch, Head, Leading
from trtd._core.incidents import Incident
from trtd._core.messages import Outcome, Resignation
from trtd._core.persistent_state import Running
from trtd._core.replicas import placement, rollout
from trtd._core.replicas.copies import Copy, CopyOrders, ObservedCopy, Stage
from trtd._core.replicas.placement import Pool, Room
from trtd._core.replicas.rollout import Goal, Start, Step, Wait
from trtd._core.view import ReplicaView
from trtd._findings import Finding, errors
from trtd._planning.inventory import Inventory
from trtd._planning.names import Generation, short_hash
from trtd._planning.planner import plan

_STEPS_AT_ONCE = 8  # each may take a plan over all hosts, and the daemon must stay responsive
_UNFIT_SECONDS = 60.0  # for which to avoid a host that could not launch a copy
_HAS_RANKS = ("loading", "serving", "stalled")


def begin(expected: frozenset[str], last_view: Sequence[ReplicaView], now: float) -> Leading:
    """Return a new leader's phase. `last_view` tells of a replica lost with the last leader."""
    running = {
        each.replica: Running(Generation(each.generation, each.head, 0), each.revision)
        for each in last_view
        if each.state in _HAS_RANKS and each.head and each.revision
    }
    return Leading(expected=expected, running=running, busy_at=now)


def is_new(head: Head, now: float) -> bool:
    """Whether it is a leader that may not have heard of all copies, and so shows no view yet."""
    phase = head.phase
    return isinstance(phase, Leading) and not phase.has_gathered and now - head.since < HEARTBEAT


def restarted(head: Head, phase: Leading) -> Head:
    """Obey `trtctl restart`: every copy that there is has to be replaced."""
    after = max(
        head.membership.restarted_after,
        *(each.copy.after for each in phase.copies),
        phase.generation,
    )
    return replace(head, membership=replace(head.membership, restarted_after=after + 1))


def lead(head: Head, phase: Leading, config: Config, now: float, *, is_tick: bool) -> Head:
    """Look at the copies, take the steps that are due, and work out each host's orders."""
    own = head.membership.heard.get(config.host)
    if own and own.report.leaving:
        return state.enter(head, state.Resigned(Resignation()), now)
    if not is_tick and len(config.hosts) > FEW_HOSTS:
        return head
    phase = _noting_links(head, _observing(head, phase, config, now), phase.copies, config, now)
    if own is None or not _has_gathered(head, phase, config, now):
        return replace(head, phase=replace(phase, orders={}))
    head, phase = _judge_trial(head, replace(phase, has_gathered=True), config, now)
    goal, pool = goal_of(head, phase, config, now), pool_of(head, phase, config, now)
    # The leader's own member answers at once, so with no limit a wrong rule could loop for ever.
    for _ in range(_STEPS_AT_ONCE if now > phase.stepped_at else 0):
        step = rollout.next_step(goal, phase.copies, pool)
        if isinstance(step, Wait):
            phase = replace(phase, wait=step)
            break
        if step.start and _must_pause(head, step, config, now):
            if (urgent := rollout.step_without_a_start(goal, phase.copies)) is None:
                break
            step = urgent
        phase = _observing(head, _taking(head, phase, step, config, now), config, now)
        phase = replace(phase, stepped_at=now)
    if outcome := _outcome(head, phase, pool, config):
        return state.enter(head, state.Exiting(outcome), now)
    return replace(head, phase=replace(phase, orders=_orders(head, phase)))


def goal_of(head: Head, phase: Leading, config: Config, now: float) -> Goal:
    """Return what should serve."""
    assert config.replicas
    membership = head.membership
    target = membership.target
    inventories = () if target else _inventories(head, config, now).values()
    return Goal(
        replicas=config.replicas,
        target=target,
        revisions=frozenset(each.revision for each in inventories if each.revision),
        restarted_after=membership.restarted_after,
        before_trial=phase.before_trial,
        had_room_for=phase.had_room_for,
    )


def pool_of(head: Head, phase: Leading, config: Config, now: float) -> Pool:
    """Return the hosts that could take a copy now."""
    membership = head.membership
    answering, inventories = membership.answering(config, now), _inventories(head, config, now)
    drained = {host for host, each in membership.heard.items() if each.report.drained}
    is_surveyed = all(host in inventories or host in drained for host in answering)
    # A member shows the GPUs of its copies as free. Only a copy can tell that they are not.
    for host, taken in (one for each in phase.copies for one in each.taken_gpus):
        if inventory := inventories.get(host):
            gpus = tuple(taken if gpu.id == taken.id else gpu for gpu in inventory.gpus)
            inventories[host] = msgspec.structs.replace(inventory, gpus=gpus)
    return Pool(
        inventories=inventories,
        constraints=membership.constraints(config),
        slots=config.slots,
        set_aside=tuple(each.set_aside for each in answering.values() if each.set_aside),
        unfit=frozenset(phase.unfit),
        reading_ahead=frozenset(membership.reading_ahead(answering, now)),
        is_surveyed=is_surveyed,
        is_whole=all(host in answering or host in drained for host in config.hosts),
    )


def may_drain(head: Head, phase: Leading, config: Config, host: str, now: float) -> bool:
    """Whether a replica would go on serving, or could be loaded, with that host drained too."""
    hosts = {host, *state.pending_drains(head, now)}
    live = [each for each in phase.copies if not each.is_retiring]
    concerned = [each for each in live if each.drained or hosts & set(each.copy.layout.hosts)]
    if not any(host in each.copy.layout.hosts for each in live):
        return True
    if any(each.stage >= Stage.READY for each in live if each not in concerned):
        return True
    pool = pool_for_a_change(head, phase, config, now)
    return isinstance(placement.find(pool, (), (), replica=0, without=hosts), Room)


def would_interrupt(
    head: Head, phase: Leading, config: Config, without: set[str], now: float
) -> bool:
    """Whether a change would stop the only replica that serves, since no further copy fits."""
    live = [each for each in phase.copies if not each.is_retiring]
    serving = [each.copy for each in live if each.stage >= Stage.READY]
    if len(serving) != 1 or (without and without.isdisjoint(serving[0].layout.hosts)):
        return False
    if not without and any(each.copy.replica != serving[0].replica for each in live):
        return False  # the rollout waits for that other replica, and only a drain would not
    staying = [each.copy for each in live]
    pool = pool_for_a_change(head, phase, config, now)
    return not isinstance(placement.find(pool, staying, (), replica=0, without=without), Room)


def pool_for_a_change(head: Head, phase: Leading, config: Config, now: float) -> Pool:
    """Return the hosts that could take a copy once a new change has begun."""
    unfit = {host for host, failed in _failed_lately(phase, now).items() if failed.change is None}
    unfit.update(host for each in phase.copies for host in each.unfit)
    return replace(pool_of(head, phase, config, now), unfit=frozenset(unfit))


def _inventories(head: Head, config: Config, now: float) -> dict[str, Inventory]:
    """Return the hosts' inventories, but none for a stored rollback that a reload has ended."""
    membership = head.membership
    return {
        host: inventory
        for host, inventory in membership.inventories(config, now).items()
        if membership.target or not membership.heard[host].report.target
    }


def _observing(head: Head, phase: Leading, config: Config, now: float) -> Leading:
    """Take in the reports, and forget the orders that they show to be done with."""
    heard = head.membership.heard
    reported = {each.copy.id for one in heard.values() for each in one.report.copies}
    ordered = {
        key: (copy, at)
        for key, (copy, at) in phase.ordered.items()
        if key not in reported and key not in phase.retired and now - at < CLAIM_TIMEOUT
    }
    # A start that is on its way may arrive after the order to retire, so that order is kept.
    back = _back_from_silence(head, phase, config, now)
    retired = {
        key: at
        for key, at in phase.retired.items()
        if key not in back and (key in reported or now - at < CLAIM_TIMEOUT)
    }
    new = (copy for copy, _ in ordered.values())
    copies = tuple(copy_reports.observe(head.membership, new, retired, config, head.since, now))
    known = {each.copy.replica for each in copies}
    running = {number: each for number, each in phase.running.items() if number not in known}
    for each in copies:
        if each.running and not each.is_retiring:
            running[each.copy.replica] = Running(each.running, each.copy.layout.revision)
    generation = max(phase.generation, head.membership.highest_generation())
    return replace(
        phase,
        copies=copies,
        ordered=ordered,
        retired=retired,
        running=running,
        unfit=_unfit(phase, copies, _last_change(head), now),
        generation=generation,
    )


def _back_from_silence(head: Head, phase: Leading, config: Config, now: float) -> set[str]:
    """Return the copies that have served, and are heard of again after the order to retire them.

    All their hosts were silent, so the order is late. Its reason may be gone, and the leader
    decides anew.
    """
    unseen = phase.retired.keys() - {each.copy.id for each in phase.copies}
    reports = head.membership.answering(config, now).values() if unseen else ()
    hosted = (each for one in reports for each in one.copies)
    return unseen & {each.copy.id for each in hosted if each.state.has_served}


def _last_change(head: Head) -> str:
    """Return an id that is new with each reload, rollback, restart and drain."""
    membership = head.membership
    drained = sorted(host for host, each in membership.heard.items() if each.report.drained)
    return "/".join([rollout.change_id(membership.target, membership.restarted_after), *drained])


def _unfit(
    phase: Leading, copies: Sequence[ObservedCopy], change: str, now: float
) -> dict[str, FailedLaunch]:
    """Return the hosts to avoid, since they could not launch a copy lately.

    A new change tries them again, since they may be repaired and a try costs no load. It does
    not try one that has failed in a planned change, or a repeated command would fail the same way.
    """
    unfit = {
        host: failed
        for host, failed in _failed_lately(phase, now).items()
        if failed.change in (None, change)
    }
    for each in copies:
        is_planned = each.copy.is_planned and not each.has_served
        unfit |= dict.fromkeys(each.unfit, FailedLaunch(now, None if is_planned else change))
    return unfit


def _failed_lately(phase: Leading, now: float) -> dict[str, FailedLaunch]:
    return {host: each for host, each in phase.unfit.items() if now - each.at < _UNFIT_SECONDS}


def _noting_links(
    head: Head, phase: Leading, known: Sequence[ObservedCopy], config: Config, now: float
) -> Leading:
    """Note when a partition begins to heal.

    A leader that was cut off from most hosts then hears one of them again. Any other may hear of a
    copy that it has not `known`, and that loads on hosts of which it has given some up for lost.
    """
    heard, answering = head.membership.heard, head.membership.answering(config, now)
    has_healed = any(
        host in answering and heard[host].incarnation == incarnation
        for host, incarnation in phase.cut_off_from.items()
    )
    if phase.has_gathered:
        loading = {e.copy.id for e in phase.copies if e.lost and e.stage is Stage.LOADING}
        has_healed |= not loading <= {each.copy.id for each in known}
    silent = (host for host in config.hosts if host in heard and host not in answering)
    is_minority = _is_minority(head, config, now)
    return replace(
        phase,
        cut_off_from={host: heard[host].incarnation for host in silent if is_minority},
        healing_since=now if has_healed else phase.healing_since,
    )


def _is_minority(head: Head, config: Config, now: float) -> bool:
    return 2 * len(head.membership.answering(config, now)) <= len(config.hosts)


def _has_gathered(head: Head, phase: Leading, config: Config, now: float) -> bool:
    """Whether the leader has heard enough to act, and has no rival.

    The links of a partition heal one by one. Until all have, it would take copies for lost.
    """
    membership = head.membership
    if membership.rivals(config, now):
        return False
    is_healing = now - phase.healing_since < config.timeouts.host
    if is_healing and len(membership.answering(config, now)) < len(config.hosts):
        return False
    if phase.has_gathered or now - head.since >= config.timeouts.gather:
        return True
    return all(membership.is_accounted_for(host, config, now) for host in phase.expected)


def _must_pause(head: Head, step: Step, config: Config, now: float) -> bool:
    """Whether a start should wait, since a load may be spent for nothing.

    All hosts may be stopping, one after another. And a new leader must give a host that it has
    not heard as long as any other leader would, since a whole copy may serve there.
    """
    heard = head.membership.heard
    if any(one.report.leaving and now - one.at < SILENCE for one in heard.values()):
        return True
    is_early = now - head.since < config.timeouts.host - SILENCE
    is_running = head.membership.target is not None and any(h not in heard for h in config.hosts)
    return is_early and is_running and step.retire is None


def _taking(head: Head, phase: Leading, step: Step, config: Config, now: float) -> Leading:
    if step.retire:
        phase = replace(phase, retired={**phase.retired, step.retire.copy.id: now})
    if step.start:
        copy = _new_copy(head, phase, step.start, step.retire, config, now)
        ordered = {**phase.ordered, copy.id: (copy, now)}
        phase = replace(phase, ordered=ordered, made=phase.made + 1)
        if step.start.is_planned and not step.retire:
            phase = replace(phase, had_room_for=goal_of(head, phase, config, now).change)
    return phase


def _new_copy(
    head: Head, phase: Leading, start: Start, old: ObservedCopy | None, config: Config, now: float
) -> Copy:
    membership, layout = head.membership, start.room.layout
    if start.like:
        launch_config = start.like.launch_config
    elif membership.target:
        launch_config = membership.target.launch_config
    else:
        surveyed = membership.heard[layout.head].report.launch_config
        assert surveyed  # with no target, every member that has an inventory reports it
        launch_config = surveyed
    incident = old.incident if old else _vanished(head, phase, start.replica, config, now)
    if incident and start.is_planned:  # an operator's order ends the back-off
        incident = incident.as_retried()
    since_change = max(
        membership.restarted_after, membership.target.after if membership.target else 0
    )
    after = max(phase.generation, since_change, incidents.version(incident).number)
    return Copy(
        id=short_hash(config.host, str(config.incarnation), repr(head.since), str(phase.made)),
        replica=start.replica,
        launch_config=launch_config,
        layout=layout,
        slot=start.room.slot,
        after=after,
        is_planned=start.is_planned,
        incident=incident if incident and incident.recovered_by is None else None,
    )


def _vanished(
    head: Head, phase: Leading, replica: int, config: Config, now: float
) -> Incident | None:
    """Return the incident of a replica that had ranks, and of which no host knows any more."""
    running = phase.running.get(replica)
    if running is None or any(each.copy.replica == replica for each in phase.copies):
        return None
    host = running.generation.head
    heard = head.membership.heard.get(host)
    at = ((heard.ended_at or heard.at) if heard else head.since - SILENCE) + config.epoch
    return copy_reports.loss(running.generation, running.revision, host, at, None, config, now)


def _judge_trial(head: Head, phase: Leading, config: Config, now: float) -> tuple[Head, Leading]:
    """Make the first revision that serves the target, and end a later one's trial."""
    target, goal = head.membership.target, goal_of(head, phase, config, now)
    newest = phase.generation
    if target is None or not target.on_trial:
        live = [each for each in phase.copies if not each.is_retiring]
        serving = (each.copy for each in live if each.stage >= Stage.READY)
        if first := next((c for c in serving if target is None or goal.is_target(c)), None):
            head = _with_target(head, targets.settled(target, first.launch_config, newest))
        replicas = frozenset(each.copy.replica for each in live)
        return head, replace(phase, busy_at=now, before_trial=replicas)
    if _is_cut_off(head, phase, config, now):
        return head, replace(phase, busy_at=now)
    tried = [each for each in phase.copies if goal.is_target(each.copy)]
    # A rollback's target may have copies from before, whose faults say nothing of this trial.
    tried = [each for each in tried if each.copy.after >= target.after and not each.is_retiring]
    has_served = any(each.has_served for each in tried)
    if failures := tuple(each.failure for each in tried if each.failure):
        back = targets.given_up(target, failures[:1], newest, launched=True, served=has_served)
        return _with_target(head, back), phase
    if rollout.is_trial_passed(goal, phase.copies):
        return _with_target(head, targets.settled(target, target.launch_config, newest)), phase
    hosts = (host for each in phase.copies for host in each.copy.layout.hosts)
    if head.membership.reading_ahead(hosts, now):
        return head, replace(phase, busy_at=now)
    if any(_is_busy(each, goal, now - phase.busy_at, config) for each in phase.copies):
        is_lingering = all(each.stage in (Stage.IDLE, Stage.PROVEN) for each in phase.copies)
        return head, phase if is_lingering else replace(phase, busy_at=now)
    if now - phase.busy_at < config.timeouts.gather + config.timeouts.host:
        return head, phase
    reasons = _obstacles(head, phase, config, now)
    back = targets.given_up(target, reasons, newest, launched=False, served=has_served)
    return _with_target(head, back), phase


def _is_cut_off(head: Head, phase: Leading, config: Config, now: float) -> bool:
    """Whether it hears at most half of the hosts, and no whole copy.

    It then knows nothing of the trial, and its verdict would undo the rollout of the others.
    """
    return _is_minority(head, config, now) and all(each.silent for each in phase.copies)


def _is_busy(each: ObservedCopy, goal: Goal, idle_for: float, config: Config) -> bool:
    """Whether the copy does something that a trial has to wait for."""
    if each.is_lingering:
        return idle_for < config.timeouts.load
    if each.is_broken or each.stage is Stage.IDLE:
        return False
    is_settled = each.stage >= (Stage.PROVEN if goal.is_target(each.copy) else Stage.IN_ROTATION)
    return each.is_retiring or not (is_settled or each.silent)


def _obstacles(head: Head, phase: Leading, config: Config, now: float) -> tuple[Finding, ...]:
    """Return what keeps a trial from making progress."""
    of_copies = (each.view.findings for each in phase.copies if each.view and each.is_broken)
    return (
        *filter(None, [rollout.held(phase.wait)]),
        *errors(phase.wait.no_room or ()),
        *(finding for findings in of_copies for finding in errors(findings)),
        *head.membership.absences(config, now),
    )


def _with_target(head: Head, target: targets.Target) -> Head:
    return replace(head, membership=replace(head.membership, target=target))


def _outcome(head: Head, phase: Leading, pool: Pool, config: Config) -> Outcome | None:
    """Return why the deployment must end: nothing can ever run, or a job's budget is spent."""
    if not phase.copies and len(pool.inventories) == len(config.hosts):
        planned = plan(pool.inventories, pool.constraints)
        is_hopeless = scheduling.is_hopeless(replace(head, plan=planned))
        return Outcome("refused", planned.findings) if is_hopeless else None
    last = [each.incident for each in phase.copies if not (each.is_retiring or each.is_broken)]
    if (
        config.gives_up
        and last
        and all(each and each.streak > config.restarts.budget for each in last)
    ):
        worst = max(filter(None, last), key=lambda each: each.streak)
        if all(each.recovered_by is None for each in filter(None, last)):
            return Outcome("failed", scheduling.budget_spent(worst))
    return None


def _orders(head: Head, phase: Leading) -> Mapping[str, CopyOrders]:
    """Return what each host has yet to be told. A host that has all it should gets nothing."""
    start: dict[str, list[Copy]] = {}
    retire: dict[str, list[str]] = {}
    abort: dict[str, list[str]] = {}
    for each in phase.copies:
        for host in each.copy.layout.hosts:
            heard = head.membership.heard.get(host)
            hosted = {one.copy.id: one for one in heard.report.copies} if heard else {}
            own = hosted.get(each.copy.id)
            if own is None and not each.is_retiring:
                start.setdefault(host, []).append(each.copy)
            # A host that is lost to the leader alone can still finish its copy's requests.
            elif own and each.is_retiring and each.lost and not own.state.is_in_touch:
                abort.setdefault(host, []).append(each.copy.id)
            elif own and each.is_retiring and not own.is_retiring:
                retire.setdefault(host, []).append(each.copy.id)
    return {
        host: CopyOrders(
            start=tuple(start.get(host, ())),
            retire=tuple(retire.get(host, ())),
            abort=tuple(abort.get(host, ())),
        )
        for host in {**start, **retire, **abort}
    }
