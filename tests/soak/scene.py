"""One episode as it is played: what is broken just now, what that may cost, and the repairs."""

import collections
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from tests.hosts import waiting
from tests.hosts.host import Host
from tests.soak.rig import GPUS, RANKS, member_of
from tests.soak.series import Moment, Sort

_PATIENCE = 50  # seconds, after which what has not happened is taken not to happen
_POLL = 0.1
_REST = 6  # seconds between two faults of one host's daemon, or the gaps would use up the lease


class Aim(NamedTuple):
    """Where a step strikes."""

    host: Host
    copy: dict | None  # an entry of the status's `replicas` that has a rank there
    pick: int


class Scene:
    def __init__(self, rig, status, episode, struck_at):
        """`struck_at` has the time at which each host's daemon was last struck, and is updated."""
        self.rig, self.before, self.episode, self.struck_at = rig, status, episode, struck_at
        self.status = status  # as it was at the last costly step
        self.loads = 0  # that the steps call for, at most
        self.cuts = []  # spans of time in which a request that is in flight may fail
        self.versions = set()  # of the model, that may answer besides the one that did before
        self.expected_version = None  # in the end, if that is certain
        self.out = set()  # hosts that can have no ranks until the repairs
        self.is_blocked = False  # or no host can
        self.parted = set()  # two hosts that can have ranks, but not together
        self.ended = {}  # by host, which of its lasting processes have been ended
        self.dying = []  # processes whose end is awaited
        self.repairs = []
        self.chores = []  # an operator's, for when every daemon is back
        self.aiming = threading.Lock()
        self._doomed, self._cut_off = set(), set()  # launches that must end, and that may
        self._loads_before = rig.slow.loads()
        self._pool, self._work = ThreadPoolExecutor(8), []

    def in_background(self, work, *arguments):
        self._work.append(self._pool.submit(work, *arguments))

    def look(self):
        """The status of a member that no fault has taken, once it has heard from a leader."""

        def of_any():
            hosts = sorted(self._members(), key=lambda host: self.struck_at.get(host, 0))
            statuses = map(self.rig.status, hosts)
            return next((each for each in statuses if each["leader"] and each["members"]), None)

        return until(of_any, "a status with a leader")

    def aim(self, step):
        """Where to strike, once the moment has come."""
        if self.loads and step.moment in (Moment.IN_THE_LOAD, Moment.BESIDE_THE_LOAD):
            deadline = time.monotonic() + _REST  # a fault may leave no room for a load
            until(lambda: self._new_loads() or time.monotonic() > deadline, "a load")
        time.sleep(step.pause / 2)
        if step.kind.sort is Sort.CHANGE and step.moment is not Moment.FIRST:
            self.status = self.look()
            return Aim(self.member(step.pick), None, step.pick)
        return until(lambda: self._find(step), "a copy to strike")

    def aim_cheaply(self, step):
        """A member for a command, or one whose daemon has had its rest."""
        time.sleep(step.pause)

        def rested():
            now, leader = time.monotonic(), self.look()["leader"]
            with self.aiming:
                hosts = [h for h in self._members() if now - self.struck_at.get(h, 0) > _REST]
                hosts = [h for h in hosts if h.name == leader and step.role == "leader"] or hosts
                if hosts:
                    self.struck_at[host := hosts[step.pick % len(hosts)]] = now
                    return host
            return None

        host = until(rested, "a daemon to strike") if step.kind.ends else self.member(step.pick)
        return Aim(host, None, step.pick)

    def member(self, pick):
        hosts = self._members()
        return hosts[pick % len(hosts)]

    def process(self, find, aim):
        """One of the rank's, by a function of tests.cluster.faults."""
        if (server := self.rig.process(aim.host, rank_of(aim)["pid"])) is None:
            raise psutil.NoSuchProcess(rank_of(aim)["pid"])
        return find({"ranks": [{"pid": server.pid}]}, 0)

    def daemon(self, host):
        """The host's daemon and its pid there, once it has one that answers."""

        def find():
            own = self.rig.status(host)
            pid = own["members"] and member_of(own, host)["pid"]
            daemon = pid and self.rig.process(host, pid)
            return daemon and daemon not in self.dying and (daemon, pid)

        return until(find, f"a daemon on {host.name}")

    def doom(self, copy):
        """Note that this launch must end, which calls for one load."""
        self._doomed.add(launch_of(copy))
        self.loads += 1

    def take(self, host, *, ends_ranks=True):
        """Note that the host is out, which calls for a load for each copy that it has."""
        self.out.add(host)
        copies = self.copies_on(host)
        (self._doomed if ends_ranks else self._cut_off).update(map(launch_of, copies))
        self.loads += len(copies)

    def part(self, one, other):
        """Note that their link is cut, which calls for a load for each copy that they share.

        If one of them leads, the other is out. So neither one's status can be relied on.
        """
        self.parted = {one, other}
        copies = [each for each in self.copies_on(one) if each in self.copies_on(other)]
        self._cut_off.update(map(launch_of, copies))
        self.loads += len(copies)

    def copies_on(self, host):
        return [each for each in self.status["replicas"] if host.name in each["hosts"]]

    def endure(self):
        """With the faults in force, it must serve again as far as the hosts that are left allow."""
        if not self.repairs:
            return
        time.sleep(self.episode.seconds)
        if self.is_blocked:
            until(lambda: not self._has_doomed(self.look()), "the copy to be given up")
        elif self.episode.has_fault:
            until(self._has_made_do, "the replicas to move, with the faults in force")

    def repair(self):
        while self.repairs:
            self.repairs.pop()()

    def conclude(self):
        """The status, once all is repaired, every command has ended, and all replicas serve."""
        self.repair()
        while self._work:
            self._work.pop(0).result()
        until(lambda: not any(map(_lives, self.dying)), "the processes that were struck to end")
        if self.chores:
            until(lambda: self._agreed(_has_all_members), "every member to be back")
        while self.chores:
            self.chores.pop(0)()
        return self.whole()

    def whole(self):
        what = f"all members to agree that {self.rig.replicas} replicas serve, and no more"
        return until(lambda: self._agreed(self._is_whole), what)

    def abandon(self):
        """Repair what can be repaired, and wait for what runs in the background."""
        while self.repairs:
            with contextlib.suppress(Exception):
                self.repair()
        self._pool.shutdown(cancel_futures=True)

    def _members(self):
        return [host for host in self.rig.hosts if host not in self.out | self.parted]

    def _new_loads(self):
        return self.rig.slow.loads() - self._loads_before

    def _untouched(self, status):
        """The copies that have hosts, and that no fault has struck."""
        out = {host.name for host in self.out}
        return [
            each
            for each in status["replicas"]
            if each["head"] and not each["retiring"] and out.isdisjoint(each["hosts"])
            if launch_of(each) not in self._doomed | self._cut_off
        ]

    def _find(self, step):
        self.status = status = self.look()
        started = [c for c in self._untouched(status) if all(rank["pid"] for rank in c["ranks"])]
        started = [each for each in started if step.role not in GPUS or step.role in each["hosts"]]
        by_state = {
            state: [each for each in started if each["state"] == state]
            for state in ("loading", "serving")
        }
        copies = (step.moment is Moment.IN_THE_LOAD and by_state["loading"]) or by_state["serving"]
        if not copies:
            return None
        copy = copies[step.pick % len(copies)]
        free = [host.name for host in self._members()]
        names = {
            **{name: [name] for name in GPUS},
            "head": [copy["head"]],
            "leader": [name for name in free if name == status["leader"]],
            "spare": [name for name in free if not self.copies_on(self.rig.host(name))],
        }.get(step.role) or [name for name in copy["hosts"] if name != copy["head"]]
        host = self.rig.host(names[0])
        return Aim(host, copy if host.name in copy["hosts"] else None, step.pick)

    def _has_doomed(self, status):
        running = (each for each in status["replicas"] if each["state"] in ("loading", "serving"))
        return not self._doomed.isdisjoint(map(launch_of, running))

    def _has_made_do(self):
        status = self.look()
        copies = self._untouched(status)
        good = ("serving", "loading") if self.episode.is_repaired_early else ("serving",)
        # A copy on a GPU that is sound may stay on a host that is out.
        running = {
            each["replica"]
            for each in status["replicas"]
            if each["state"] in good and launch_of(each) not in self._doomed | self._cut_off
        }
        used = collections.Counter(name for each in copies for name in each["hosts"])
        free = {host for host in self.rig.hosts if used[host.name] < GPUS[host.name]} - self.out
        # Of two hosts that are parted, one at least can be used.
        room = len(free - self.parted) + (len(free & self.parted) > 1)
        has_no_room = room < RANKS and all(each["state"] in good for each in copies)
        return len(running) >= self.rig.replicas or (has_no_room and not self._has_doomed(status))

    def _agreed(self, condition):
        first, *others = self.rig.hosts
        if not condition(status := self.rig.status(first)):
            return None
        rest = map(self.rig.status, others)
        if not all(condition(each) and _gist(each) == _gist(status) for each in rest):
            return None
        pids = ((host, member_of(status, host)["pid"]) for host in self.rig.hosts)
        return status if all(self.rig.process(*each) for each in pids) else None

    def _is_whole(self, status):
        states = [(each["state"], each["retiring"]) for each in status["replicas"]]
        return (
            _has_all_members(status)
            and states == [("serving", False)] * self.rig.replicas
            and not status["rollout"]
            and not self._has_doomed(status)
            and not any(each["quarantine"] for each in status["members"])
        )


def until(condition, what):
    """As `waiting.until`, but it looks less often, and gives up sooner."""
    deadline = time.monotonic() + min(_PATIENCE, waiting.TIMEOUT)
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {_PATIENCE} s for {what}.")
        time.sleep(_POLL)
    return value


def launch_of(copy):
    return copy["replica"], copy["generation"], copy["head"]


def rank_of(aim):
    (rank,) = (each for each in aim.copy["ranks"] if each["host"] == aim.host.name)
    return rank


def _lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _has_all_members(status):
    return bool(status["leader"]) and sum(bool(m["pid"]) for m in status["members"]) == len(GPUS)


def _gist(status):
    members = [(each["pid"], each["role"]) for each in status["members"]]
    return status["leader"], members, [each["ranks"] for each in status["replicas"]]
