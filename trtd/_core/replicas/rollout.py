"""From the copies that run and what is wanted, to the next step: start one, retire one, or both.

An update, a restart, a drain, a change of count and a fail-over are all made of these steps. A
planned change replaces one replica at a time. Where one more copy fits, the old one retires only
once the new one is in rotation. Where none fits, the old one retires first, but only while all
other replicas are in rotation.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from trtd._causes import Cause
from trtd._core.replicas import placement
from trtd._core.replicas.copies import Copy, ObservedCopy, Stage
from trtd._core.replicas.placement import Pool, Room
from trtd._core.targets import Target
from trtd._findings import Finding
from trtd._words import spans

INTERRUPTS = Finding(
    cause=Cause.ROLLOUT_INTERRUPTS,
    severity="warning",
    message="Only one replica serves, and no second copy fits beside it. So this costs one "
    "load with no service.",
    remedy="For changes that fail no request, add a replica, or free GPUs for one more copy.",
)
_ROOM_LOST = Finding(
    cause=Cause.ROLLOUT_HELD,
    message="The second copy no longer fits, so the only replica that serves was left running.",
    remedy="Repair the spare. Or repeat the command, which then costs one load with no service.",
)


def change_id(target: Target | None, restarted_after: int) -> str:
    """Return an id that is new with each reload, rollback and restart."""
    return f"{target.trial_id if target else ''}/{restarted_after}"


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What should serve."""

    replicas: int
    target: Target | None  # None before the first token, when the hosts' files count
    revisions: frozenset[str] = frozenset()  # of those files
    restarted_after: int = 0  # copies from before this generation are to be replaced
    before_trial: frozenset[int] | None = None  # the replicas that there were, if that is known
    had_room_for: str | None = None  # the last `change` for which a second copy was started

    @property
    def change(self) -> str:
        return change_id(self.target, self.restarted_after)

    @property
    def is_on_trial(self) -> bool:
        return self.target is not None and self.target.on_trial

    def is_target(self, copy: Copy) -> bool:
        if self.target is None:
            return not self.revisions or copy.layout.revision in self.revisions
        return copy.launch_config.key == self.target.launch_config.key

    def is_current(self, each: ObservedCopy) -> bool:
        """Whether no planned change has to replace the copy."""
        is_new = each.copy.after >= self.restarted_after
        return self.is_target(each.copy) and is_new and not each.drained


@dataclass(frozen=True, kw_only=True)
class Start:
    """A copy to make."""

    replica: int
    room: Room
    like: Copy | None = None  # whose launch config it gets, if not the target's
    is_planned: bool = False


@dataclass(frozen=True, kw_only=True)
class Step:
    """What to do next. A copy that starts may need the GPUs of the one that retires, and waits."""

    start: Start | None = None
    retire: ObservedCopy | None = None


@dataclass(frozen=True, kw_only=True)
class Wait:
    """Nothing is to be done now."""

    shortage: tuple[Finding, ...] | None = None  # why a replica has no hosts, if one has none
    held_by: tuple[int, ...] = ()  # replicas that are down, so that no other may go down
    no_room: tuple[Finding, ...] | None = None  # why no copy can be replaced, even in its place


def next_step(goal: Goal, copies: Sequence[ObservedCopy], pool: Pool) -> Step | Wait:
    """Return the first step that is due. Repairs come before planned changes."""
    rollout = _Rollout(goal, copies, pool)
    steps = itertools.chain(
        rollout.retire_extra_copies(),
        rollout.retire_extra_replicas(),
        rollout.move_broken_copies(),
        rollout.add_replicas(),
        rollout.replace_outdated(),
    )
    return next(steps, None) or Wait(
        shortage=rollout.shortage, held_by=rollout.held_by, no_room=rollout.no_room
    )


def step_without_a_start(goal: Goal, copies: Sequence[ObservedCopy]) -> Step | None:
    """Return what cannot wait while no copy may start: a failed copy of a rejected revision ends.

    Until its successor starts, its head would launch it again and again.
    """
    if goal.target is None or goal.is_on_trial:
        return None
    for each in copies:
        is_rejected = each.copy.launch_config.revision in goal.target.rejected
        has_failed = each.failure and each.stage < Stage.STALLED
        if is_rejected and has_failed and not (each.is_retiring or goal.is_target(each.copy)):
            return Step(retire=each)
    return None


def is_under_way(goal: Goal, copies: Sequence[ObservedCopy]) -> bool:
    """Whether a planned change has yet to end.

    It does not wait for a copy whose hosts are all gone, nor for a new one that is broken.
    """
    present = [each for each in copies if len(each.lost) < len(each.copy.layout.hosts)]
    return not all(map(goal.is_current, present)) or any(
        each.copy.is_planned and not (each.has_served or each.is_broken or each.is_retiring)
        for each in present
    )


def is_trial_passed(goal: Goal, copies: Sequence[ObservedCopy]) -> bool:
    """Whether the target has replaced all other copies, and has served for `min_ready_time`."""
    is_proven = any(goal.is_target(each.copy) and each.stage is Stage.PROVEN for each in copies)
    return is_proven and not is_under_way(goal, copies)


def held(wait: Wait) -> Finding | None:
    """Return the finding for a planned change that waits for replicas which are down."""
    if not wait.held_by:
        return None
    return Finding(
        cause=Cause.ROLLOUT_HELD,
        message=f"No further copy fits, and replica {spans(wait.held_by)} does not serve, so no "
        "other replica is stopped to be replaced.",
        remedy="Repair that replica or its hosts, add a spare, or lower `replicas` and reload.",
    )


def too_few(placed: int, wanted: int) -> Finding:
    """Return the warning that not all replicas fit."""
    return Finding(
        cause=Cause.TOO_FEW_REPLICAS,
        severity="warning",
        message=f"The hosts have free GPUs for only {placed} of {wanted} replicas.",
        remedy="Add hosts or GPUs, bring back those that are away, or lower `replicas`.",
    )


class _Rollout:
    """One look at the copies. Each rule yields its steps, of which only the first is taken."""

    def __init__(self, goal: Goal, copies: Sequence[ObservedCopy], pool: Pool) -> None:
        self._goal = goal
        self._pool = pool
        self._live = [each for each in copies if not each.is_retiring]
        self._retiring = [each.copy for each in copies if each.is_retiring]
        self._replicas: dict[int, list[ObservedCopy]] = {}  # with the copy to keep first
        for each in sorted(self._live, key=self._worth, reverse=True):
            self._replicas.setdefault(each.copy.replica, []).append(each)
        self._is_proven = not goal.is_on_trial or any(
            goal.is_target(each.copy) and each.stage is Stage.PROVEN for each in self._live
        )
        self.shortage: tuple[Finding, ...] | None = None
        self.held_by: tuple[int, ...] = ()
        self.no_room: tuple[Finding, ...] | None = None

    def retire_extra_copies(self) -> Iterator[Step]:
        """Leave each replica one copy, as soon as that costs no capacity."""
        for kept, *others in self._replicas.values():
            is_way_back = self._goal.is_on_trial and self._goal.is_target(kept.copy)
            for other in others:
                # An old copy that is loading after a fault is needed if the new revision fails.
                is_useful = not other.is_broken and (
                    (other.stage >= Stage.STALLED and not other.needs_a_load)
                    or (is_way_back and not self._goal.is_target(other.copy))
                )
                if self._has_taken_over(kept) or not is_useful:
                    yield Step(retire=other)

    def retire_extra_replicas(self) -> Iterator[Step]:
        """Lower the count. Replicas that do not serve go first, and then the highest numbers."""

        def worth(copies: list[ObservedCopy]) -> tuple[Stage, bool, int]:
            stage = min(max(each.stage for each in copies), Stage.READY)
            return stage, not copies[0].is_broken, -copies[0].copy.replica

        by_worth = sorted(self._replicas.values(), key=worth, reverse=True)
        for copies in by_worth[self._goal.replicas :]:
            yield Step(retire=copies[-1])

    def move_broken_copies(self) -> Iterator[Step]:
        """Give a replica other hosts. During a trial it keeps its revision, and awaits its turn."""
        set_aside = {each.host for each in self._pool.set_aside}
        for each, *others in self._in_order_of_moves():
            number = each.copy.replica
            is_blamed = each.stage is Stage.IDLE and not set_aside.isdisjoint(
                each.copy.layout.hosts
            )
            if not (each.is_broken or is_blamed):
                continue
            is_kept = self._goal.is_on_trial and not self._goal.is_target(each.copy)
            like = each.copy if is_kept else None
            without = {*each.unfit, *(() if each.is_broken else set_aside)}
            room = self._find(number, instead_of=each, like=like, without=without, last_resort=True)
            if isinstance(room, Room):
                start = Start(replica=number, room=room, like=like, is_planned=bool(others))
                yield Step(start=start, retire=each)
            elif each.taken_gpus:  # another deployment may be waiting for the rest of them
                yield Step(retire=each)
            elif each.is_broken:
                self.shortage = room
                yield from self._pool_what_is_left(each, like)

    def add_replicas(self) -> Iterator[Step]:
        """Raise the count, or bring back a replica of which nothing is left.

        While a new revision is unproven, one copy of it is all there is. A replica from before
        the trial comes back with the old revision, and a new one waits.
        """
        if len(self._replicas) >= self._goal.replicas:
            return
        number = next(each for each in itertools.count(1) if each not in self._replicas)
        is_new = self._goal.before_trial is not None and number not in self._goal.before_trial
        like = None if self._is_proven or is_new else self._of_fallback()
        if like is None and not self._is_proven and self._has_target_copy():
            return
        room = self._find(number, like=like, last_resort=True)
        if isinstance(room, Room):
            yield Step(start=Start(replica=number, room=room, like=like))
        else:
            self.shortage = room

    def replace_outdated(self) -> Iterator[Step]:
        """Take the next step of a planned change, once the last has ended."""
        single = [copies[0] for copies in self._replicas.values() if len(copies) == 1]
        outdated = [each for each in single if not self._goal.is_current(each)]
        # Those that do not serve first, since nothing is lost with them. Then a drained host's.
        outdated.sort(
            key=lambda each: (each.stage >= Stage.STALLED, not each.drained, each.copy.replica)
        )
        if not outdated or not self._pool.is_surveyed:
            return
        if not self._goal.is_on_trial:
            for each in (each for each in outdated if each.stage < Stage.STALLED):
                yield from self._in_place(each)
        is_busy = len(single) < len(self._replicas) or any(map(self._is_taking_over, single))
        if is_busy:
            return
        if isinstance(room := self._find(outdated[0].copy.replica), Room):
            yield Step(start=Start(replica=outdated[0].copy.replica, room=room, is_planned=True))
        for each in outdated:
            if each.stage < Stage.STALLED or self._may_go_down(each):
                yield from self._in_place(each)

    def _in_order_of_moves(self) -> list[list[ObservedCopy]]:
        """Return each replica's copies. Replicas that have lost their head come last, in reverse.

        Where a partition cuts through several replicas, its sides then begin with different ones.
        Two copies of the same replica would cost a load, since one retires when the sides meet.
        """
        kept: list[list[ObservedCopy]] = []
        lost: list[list[ObservedCopy]] = []
        for copies in self._replicas.values():
            (lost if copies[0].copy.layout.head in copies[0].lost else kept).append(copies)
        return [*kept, *reversed(lost)]

    def _pool_what_is_left(self, each: ObservedCopy, like: Copy | None) -> Iterator[Step]:
        """Retire another broken copy, if what is left of them all makes room for this one."""
        broken = [one for one in self._live if one.is_broken]
        if len(broken) < 2:
            return
        room = placement.find(
            self._pool,
            [one.copy for one in self._live if not one.is_broken],
            [*self._retiring, *(one.copy for one in broken)],
            replica=each.copy.replica,
            like=like,
            without={host for one in broken for host in one.unfit},
            last_resort=True,
        )
        needed = set(room.layout.hosts if isinstance(room, Room) else ())
        for other in broken:
            if other is not each and not needed.isdisjoint(other.copy.layout.hosts):
                yield Step(retire=other)

    def _in_place(self, each: ObservedCopy) -> Iterator[Step]:
        number = each.copy.replica
        room = self._find(number, instead_of=each, last_resort=each.stage < Stage.STALLED)
        if isinstance(room, Room):
            yield Step(start=Start(replica=number, room=room, is_planned=True), retire=each)
        elif each.drained:  # the drain was approved, or forced
            yield Step(retire=each)
        else:
            self.no_room = room

    def _may_go_down(self, each: ObservedCopy) -> bool:
        """Whether a copy that serves may retire before its successor has loaded."""
        others = [c[0] for number, c in self._replicas.items() if number != each.copy.replica]
        down = [other for other in others if other.stage < Stage.IN_ROTATION]
        if each.drained:  # it has to go, so it waits only for those that are about to serve
            return not any(other.is_about_to_serve for other in down)
        if not others and self._goal.had_room_for == self._goal.change:
            self.no_room = (_ROOM_LOST,)  # its command has given no warning of an outage
            return False
        self.held_by = tuple(sorted(other.copy.replica for other in down))
        # A replica that has no copy here may have one beyond a partition, and be going down too.
        if len(self._replicas) < self._goal.replicas and not self._pool.is_whole:
            missing = (n for n in itertools.count(1) if n not in self._replicas)
            self.held_by += (next(missing),)
        # Its hosts first read the new revision ahead, which shortens the time without it.
        return not self.held_by and self._pool.reading_ahead.isdisjoint(each.copy.layout.hosts)

    def _find(
        self,
        replica: int,
        *,
        instead_of: ObservedCopy | None = None,
        like: Copy | None = None,
        without: Collection[str] = (),
        last_resort: bool = False,
    ) -> Room | tuple[Finding, ...]:
        pool = self._pool
        if instead_of and not instead_of.is_broken:  # its hosts may only be unfit for a second copy
            pool = replace(pool, unfit=pool.unfit.difference(instead_of.copy.layout.hosts))
        return placement.find(
            pool,
            [each.copy for each in self._live if each is not instead_of],
            [*self._retiring, *([instead_of.copy] if instead_of else [])],
            replica=replica,
            like=like,
            without=without,
            last_resort=last_resort,
        )

    def _worth(self, each: ObservedCopy) -> tuple[bool, bool, Stage, int, str]:
        """Return a sort key. Of a replica's copies, the one with the highest is kept."""
        stage = Stage.IDLE if each.needs_a_load else min(each.stage, Stage.READY)
        return (
            not each.is_broken,
            self._goal.is_current(each),
            stage,
            -each.copy.after,
            each.copy.id,
        )

    def _has_taken_over(self, each: ObservedCopy) -> bool:
        is_unproven = not self._is_proven and self._goal.is_target(each.copy)
        return each.stage >= Stage.IN_ROTATION and not is_unproven

    def _is_taking_over(self, each: ObservedCopy) -> bool:
        """Whether it is the last step's new copy, and that step has not ended."""
        if self._goal.is_on_trial and self._goal.is_target(each.copy):
            return not self._has_taken_over(each) and not (self._is_proven and each.is_broken)
        is_new = each.copy.is_planned and self._goal.is_current(each) and not each.is_broken
        return is_new and not each.has_served and not each.failure

    def _has_target_copy(self) -> bool:
        return any(self._goal.is_target(each.copy) for each in self._live)

    def _of_fallback(self) -> Copy | None:
        """Return a copy of the launch config that a failed trial would go back to."""
        fallback = self._goal.target.fallback if self._goal.target else None
        every = (*(each.copy for each in self._live), *self._retiring)
        return next((c for c in every if fallback and c.launch_config.key == fallback.key), None)
