"""Which events come, where and when. The seed decides, and nothing here touches a host."""

import collections
import enum
import itertools
import random
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

HEAD, WORKER = ("head",), ("worker",)
RANKED = (*HEAD, *WORKER)
ANY = (*RANKED, *RANKED, "leader", "spare")
FULL = 1000  # events in a full series
_FOLLOWERS = (0, 1, 1, 2, 2, 2, 2, 2)  # how many come on top of a fault
_ON_A_CHANGE = (1, 2, 2)  # and of a planned change that allows it
_HELD_BACK = 0.6  # of those that can come on top of a fault wait for one
_CALM_EPISODES, _CALM_EVENTS = 12, 2  # in each of a full series' two calm stretches
_SECONDS = (0.5, 1.5)  # short of each timeout that would cost a load
_PAUSES = (0.0, 1.2)


class Sort(enum.Enum):
    FAULT = "faults that cost a load"
    CHANGE = "planned changes"
    DISTURBANCE = "faults that must cost nothing"
    DAEMON = "faults of a daemon alone"
    COMMAND = "other commands"


class Ends(enum.IntEnum):
    """Which of a host's lasting processes an event ends. A new one hides what the old leaked."""

    NOTHING = 0
    DAEMON = 1
    SUPERVISOR = 2  # and its daemon


class Moment(enum.Enum):
    FIRST = ""
    AT_ONCE = "on top of that"  # a fault then strikes a copy that still serves
    IN_THE_LOAD = "in the load"  # and here the copy that loads
    BESIDE_THE_LOAD = "beside the load"
    MEANWHILE = "meanwhile"


@dataclass(frozen=True)
class Kind:
    name: str
    strike: Callable
    sort: Sort
    _: KW_ONLY
    times: int = 10  # in a full series. Cheap kinds share what is left, in this proportion
    bound: float = 0.0  # seconds for which /ready may stay 200 with no token
    cuts: float | None = None  # seconds after which it has failed its last request, if it fails any
    interrupts: bool = False  # it may leave no replica that serves
    roles: tuple = RANKED
    ends: Ends = Ends.NOTHING
    takes_host: bool = False  # until it is repaired
    leads: bool = False  # others that cost a load may come on top of it
    follows: bool = False  # it may come on top of those
    strikes_loads: bool = False
    after: str | None = None  # the kind whose episode comes right before its own
    commands: tuple = ()  # those of trtctl that it runs

    @property
    def is_cheap(self):
        return self.sort in (Sort.DAEMON, Sort.COMMAND)

    @property
    def is_slow(self):
        return bool(self.bound or self.ends) or self.sort is Sort.CHANGE


@dataclass(frozen=True)
class Step:
    kind: Kind
    role: str = "head"  # or the name of a host that has a rank
    moment: Moment = Moment.FIRST
    pick: int = 0  # among the hosts or copies that fit
    pause: float = 0.0  # before it


@dataclass(frozen=True)
class Episode:
    """Events that overlap, with all well before and after."""

    steps: tuple = ()
    cheap_steps: tuple = ()  # which come one after another, beside those
    seconds: float = _SECONDS[0]  # for which a fault lasts at least, if it needs a repair
    is_repaired_early: bool = False  # once the loads that it calls for have begun
    is_late: bool = False  # no daemon ends from here on

    @property
    def kinds(self):
        return [step.kind for step in (*self.steps, *self.cheap_steps)]

    @property
    def has_fault(self):
        return any(kind.sort is Sort.FAULT for kind in self.kinds)


def draw(kinds, seed, count):
    """Return episodes with `count` events in all, and every kind if there is room for that.

    So that growth can show, no supervisor ends after the first third, and no daemon after the
    second. Those two thirds each end in a calm stretch, which the keepers live through too.
    """
    chance = random.Random(seed)
    thirds = {ends: [] for ends in reversed(Ends)}
    for card in _deck(chance, kinds, count):
        allowed = [ends for ends in thirds if ends >= card[0].ends]
        # The first third has the costliest kinds to itself, so it gets fewer of the others.
        weights = [1 if ends is Ends.SUPERVISOR or card[0].is_cheap else 2 for ends in allowed]
        thirds[chance.choices(allowed, weights)[0]].append(card)
    episodes = []
    for ends, cards in thirds.items():
        calm = 0 if ends is Ends.SUPERVISOR else _CALM_EPISODES * count // FULL
        is_late = ends is Ends.NOTHING
        episodes += [replace(each, is_late=is_late) for each in _episodes(chance, cards, calm)]
    return episodes


def _deck(chance, kinds, count):
    """Return the events as cards, shuffled. A card has a kind, and any that must come next."""
    left = {kind.name: 1 if kind.is_cheap else max(1, kind.times * count // FULL) for kind in kinds}
    named, cards = {kind.name: kind for kind in kinds}, []
    for kind in sorted(kinds, key=lambda kind: not kind.after):
        card = (named[kind.after], kind) if kind.after else (kind,)
        cards += [card] * left[kind.name]
        if kind.after:
            left[kind.after] -= left[kind.name]
    chance.shuffle(cards)
    while sum(map(len, cards)) > count:
        cards.pop()
    cheap = [kind for kind in kinds if kind.is_cheap] or [k for k in kinds if not k.after]
    turns = [(kind,) for kind in cheap for _ in range(kind.times)]
    chance.shuffle(turns)
    cards += itertools.islice(itertools.cycle(turns), count - sum(map(len, cards)))
    chance.shuffle(cards)
    return cards


def _episodes(chance, cards, calm):
    turns = collections.Counter()

    def comes_alone(kind):
        """Every other planned change does, so that no fault can excuse a failed request."""
        turns[kind] += 1
        return kind.sort is Sort.CHANGE and turns[kind] % 2

    def is_held_back(card):
        return card[0].follows and (card[0].sort is Sort.FAULT or chance.random() < _HELD_BACK)

    def led_by(kind, *, is_alone):
        steps = (_step(chance, kind, Moment.FIRST),)
        return steps if is_alone else _followed(chance, steps, others)

    cheap = [_step(chance, kind, Moment.MEANWHILE) for kind, *_ in cards if kind.is_cheap]
    alone, others = [], []
    for card in (card for card in cards if not card[0].is_cheap):
        (alone if len(card) > 1 or comes_alone(card[0]) else others).append(card)
    others.sort(key=is_held_back)  # those that cannot follow lead first, while others are left
    groups = [
        [led_by(first, is_alone=True), *(led_by(k, is_alone=comes_alone(k)) for k in sequels)]
        for first, *sequels in alone
    ]
    while others:
        groups.append([led_by(others.pop(0)[0], is_alone=False)])
    chance.shuffle(groups)
    stretch = [
        Episode(cheap_steps=tuple(replace(cheap.pop(), pause=0) for _ in range(_CALM_EVENTS)))
        for _ in range(min(calm, len(cheap) // _CALM_EVENTS))
    ]
    return [*_with_cheap(chance, [steps for each in groups for steps in each], cheap), *stretch]


def _followed(chance, steps, cards):
    """Return the steps with those that come on top, which are taken from the cards."""
    first = steps[0].kind
    wanted = chance.choice(_FOLLOWERS if first.sort is Sort.FAULT else _ON_A_CHANGE)
    for _ in range(wanted if first.leads else 0):
        fit = [card for card in cards if _may_follow(card[0], steps)]
        if not fit:
            break
        # Faults that take long to notice come side by side, and the others during their loads.
        is_beside = len(steps) == 1 and first.is_slow
        weights = [8 if card[0].is_slow == is_beside else 1 for card in fit]
        cards.remove(card := chance.choices(fit, weights)[0])
        moments = [Moment.BESIDE_THE_LOAD, *[Moment.IN_THE_LOAD] * card[0].strikes_loads]
        if first.sort is Sort.FAULT:
            moments += [Moment.AT_ONCE] * (6 if len(steps) == 1 else 1)
        steps += (_step(chance, card[0], chance.choice(moments)),)
    return steps


def _may_follow(kind, steps):
    kinds = [kind, *(step.kind for step in steps)]
    changes, hosts = sum(k.sort is Sort.CHANGE for k in kinds), sum(k.takes_host for k in kinds)
    is_new = kind not in kinds[1:]
    return kind.follows and is_new and changes <= 1 and hosts <= 2


def _with_cheap(chance, costly, cheap):
    """Return episodes of those costly steps, among which the cheap ones are shared out."""
    beside = [[] for _ in costly]
    alone = []
    for step in cheap:
        # A daemon that crashes right after an upgrade undoes it, and a stop leaves none to crash.
        fit = [
            n
            for n, steps in enumerate(costly)
            if not step.kind.ends
            or not any(each.kind.sort is Sort.CHANGE and each.kind.ends for each in steps)
        ]
        # The longer an episode takes, the more it has time for.
        room = [_room(costly[n]) / (1 + len(beside[n])) ** 2 for n in fit]
        (beside[chance.choices(fit, room)[0]] if fit else alone).append(step)
    episodes = [
        Episode(steps, tuple(own), chance.uniform(*_SECONDS), chance.random() < 0.5)
        for steps, own in zip(costly, beside, strict=True)
    ]
    return [*episodes, *(Episode(cheap_steps=(step,)) for step in alone)]


def _room(steps):
    return sum(0.2 if each.kind.sort is Sort.DISTURBANCE else 1 for each in steps) ** 2


def _step(chance, kind, moment):
    pause = 0.0 if moment is Moment.FIRST else chance.uniform(*_PAUSES)
    return Step(kind, chance.choice(kind.roles), moment, chance.randrange(60), pause)
