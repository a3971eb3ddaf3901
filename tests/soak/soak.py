"""Plays the events and the load, has all that it sees judged, and keeps the evidence."""

import collections
import contextlib
import json
import threading
import time
import traceback

from tests.soak import crowd, judge, kinds, usage
from tests.soak.judge import RESIDENT
from tests.soak.rig import REPLICAS, SHORT_TIMEOUTS, member_of, version_of
from tests.soak.scene import Scene, until
from tests.soak.series import Ends, Episode, Sort
from tests.soak.witness import Witness, slot_name
from trtd._core.config import HEARTBEAT, PROBE_INTERVAL
from trtd._core.reload.outcome import KEPT_RECORDS

# A head that stops is not ready, and serves for `drain_delay`. Else the next probe tells it.
FALSE_UNREADY = max(SHORT_TIMEOUTS["drain_delay"], PROBE_INTERVAL) + HEARTBEAT
_SAMPLES_UNDER_LOAD = 30
_WARM_UP_ROUNDS = 3


class Soak:
    """One run on a rig. It has passed if `complaints` and `late` are empty."""

    def __init__(self, rig, evidence, *, idle_seconds, keeps_going=False):
        self.complaints = []
        self.late = []  # about times, which a busy machine can stretch
        self._rig, self._evidence, self._idle_seconds = rig, evidence, idle_seconds
        self._keeps_going = keeps_going
        self._started = self._episode_began = time.monotonic()
        self._counts, self._totals = collections.Counter(), collections.Counter()
        self._longest = collections.defaultdict(float)  # 200 with no token, by its bound
        self._samples, self._heads, self._struck_at, self._loads = [], set(), {}, 0
        self._counting, self._is_counting, self._is_warm = threading.Lock(), True, False

    def events(self, episodes, *, needs_long_series=True):
        """Play the episodes. Series that are long enough to show growth take some 600 events."""
        rig = self._rig
        with self._phase("events"), contextlib.ExitStack() as stack:
            rig.start_for_faults()
            witness = Witness(rig, self._evidence / "witness-events.jsonl", asks=True)
            stack.callback(witness.process.kill)
            stack.callback(self._report_events)
            status = self._begin(witness)
            self._complain(judge.of_first_loads(rig.slow.loads(), REPLICAS))
            is_on_course = True
            for episode in episodes:
                if self.complaints and not self._keeps_going:
                    return
                if needs_long_series and episode.is_late and not self._is_warm:
                    status = self._warm_up(status, witness)
                if is_on_course or not any(kind.after for kind in episode.kinds):
                    status, is_on_course = self._come_through(episode, status, witness)
            stack.close()
            self._complain(judge.of_growth(self._samples, needs_long_series=needs_long_series))
            self._report_usage(status, "with the stand-in for NVML, which polls")

    def load(self, seconds):
        """Saturate new daemons. With no fault to come, they are warm as soon as they serve."""
        if self.complaints and not self._keeps_going:
            return
        rig, self._samples, self._is_warm = self._rig, [], True
        with self._phase("load"), contextlib.ExitStack() as stack:
            rig.start_as_shipped()
            before = self._scene(None, Episode()).whole()
            processes, loads = self._lasting_processes(before), rig.slow.loads()
            witness = Witness(rig, self._evidence / "witness-load.jsonl", asks=False)
            stack.callback(witness.process.kill)
            until(lambda: witness.has_seen_ready(_slots(before)), "the witness's first looks")
            clients, began = crowd.Crowd(rig), time.monotonic()
            self._say(f"{crowd.CLIENTS} clients ask without a pause for {seconds:g} s.")
            for _ in range(count := min(_SAMPLES_UNDER_LOAD, int(seconds))):
                time.sleep(seconds / count)
                self._sample(before)
            answers = clients.disperse()
            rate = sum(answers.values()) / (time.monotonic() - began)
            self._say(f"{sum(answers.values())} answers, {rate:.1f} a second.")
            self._complain(judge.of_crowd(answers, rig.answers[version_of(before)]))
            self._complain(judge.of_steady_readiness(witness.take()[0], _slots(before)))
            stack.close()
            after = self._scene(before, Episode()).whole()
            self._complain(judge.of_loads(rig.slow.loads() - loads, 0))
            self._complain(judge.of_lasting(processes, self._lasting_processes(after), {}))
            is_long = count >= judge.SHORTEST_SERIES
            self._complain(judge.of_growth(self._samples, needs_long_series=is_long))
            self._report_usage(after, "as shipped")

    @contextlib.contextmanager
    def _phase(self, name):
        """A phase of the run, which must end with the daemons stopped and nothing left of them."""
        rig = self._rig
        try:
            with self._going_on():
                yield
            with self._going_on():
                rig.systemctl("stop")
                rig.assert_stopped_cleanly()
        finally:
            for host in rig.hosts:
                journal = rig.journal(host)
                (self._evidence / f"journal-{host.name}.txt").write_text(journal)
                self._complain(judge.of_journal(host.name, journal))
        self._say(f"The {name} phase is over.")

    def _scene(self, status, episode):
        return Scene(self._rig, status, episode, self._struck_at)

    def _begin(self, witness):
        """Return the status once all serves, and forget what the witness saw until then."""
        status, _ = self._settle(self._scene(None, Episode()), witness)
        witness.take()
        self._loads = self._rig.slow.loads()
        self._say(f"      {_placements(status)}")
        return status

    def _warm_up(self, status, witness):
        """Have each daemon explain a crash, fill its record of reloads, and serve a bundle."""

        def play(*steps):
            return self._come_through(Episode(steps), status, witness)[0]

        self._say("Warming the daemons up, with events that are not counted.")
        self._is_counting, cold = False, {host.name for host in self._rig.hosts}
        for _ in range(_WARM_UP_ROUNDS):
            status = play(kinds.step("raise-count"))
            ranked = sorted(cold & {name for each in status["replicas"] for name in each["hosts"]})
            status = (
                play(*(kinds.step("crash-stub", name) for name in ranked)) if ranked else status
            )
            status = play(kinds.step("lower-count"))
            if not (cold := cold.difference(ranked)):
                break
            status = play(kinds.step("restart"))  # which spreads the replicas anew
        self._complain([f"The daemon of {name} could not be warmed up." for name in cold])
        for _ in range(KEPT_RECORDS):  # of updates, since a reload with no change takes less room
            status = play(kinds.step("update"))
        status = play(kinds.step("bundle"))
        self._is_counting = self._is_warm = True
        return status

    def _come_through(self, episode, before, witness):
        """Play one episode. Return the status afterwards, and whether that needed no new start."""
        self._episode_began, scene = time.monotonic(), self._scene(before, episode)
        with self._going_on():
            processes = self._lasting_processes(before)
            for step in episode.steps[:1]:
                self._strike(scene, step, scene.aim(step))
            scene.in_background(self._strike_cheaply, scene)
            for step in episode.steps[1:]:
                self._strike(scene, step, scene.aim(step))
            scene.endure()
            status, whole_at = self._settle(scene, witness)
            scene.abandon()
            self._judge(scene, status, whole_at, witness)
            self._complain(
                judge.of_lasting(processes, self._lasting_processes(status), scene.ended)
            )
            self._sample(status)
            return status, True
        scene.abandon()
        return (self._start_over(scene, witness) if self._keeps_going else before), False

    def _strike_cheaply(self, scene):
        for step in scene.episode.cheap_steps:
            self._strike(scene, step, scene.aim_cheaply(step))

    def _strike(self, scene, step, aim):
        kind, began = step.kind, time.monotonic()
        where = ""
        if kind.sort in (Sort.FAULT, Sort.DISTURBANCE, Sort.DAEMON) or kind.name == "drain":
            where = f" on {aim.host.name}"
            if aim.copy:
                part = "head" if aim.copy["head"] == aim.host.name else "worker"
                where += f", {part} of replica {aim.copy['replica']}, {aim.copy['state']}"
        with self._counting:
            self._counts[kind] += self._is_counting
            when = f" ({step.moment.value})" if step.moment.value and scene.episode.steps else ""
            self._say(f"{self._counts.total():4}  {kind.name}{where}{when}")
            if kind.ends and kind.sort is not Sort.CHANGE:
                scene.ended[aim.host] = max(kind.ends, scene.ended.get(aim.host, Ends.NOTHING))
        kind.strike(scene, aim)
        if kind.cuts is not None:
            scene.cuts.append((began, time.monotonic() + kind.cuts))

    def _settle(self, scene, witness):
        """Return the status once all is whole, clean and seen to serve, and when it was whole."""
        status, whole_at = scene.conclude(), time.monotonic()
        slots, anew = _slots(status), bool(scene.versions)
        for host in self._rig.hosts:
            try:
                until(lambda host=host: not self._rig.stray_resources(host, status), "a clean host")
            except TimeoutError as error:
                found = self._rig.stray_resources(host, status)
                raise TimeoutError(f"{error} {host.name} has {found}") from None
        until(lambda: witness.has_seen_service(slots, whole_at, anew=anew), f"answers of {slots}")
        for finding in status["findings"]:
            if finding["cause"] == "host-set-aside":
                self._rig.hosts[0].run("trtctl", "resume", finding["where"])
        return status, whole_at

    def _judge(self, scene, status, whole_at, witness):
        rig, episode, (observations, requests) = self._rig, scene.episode, witness.take()
        loads, self._loads = rig.slow.loads() - self._loads, rig.slow.loads()
        failed = sum(bool(each.error) for each in requests)
        self._say(
            f"      whole after {time.monotonic() - self._episode_began:.1f} s, {loads} loads of "
            f"{scene.loads} allowed, {failed} failed requests: {_placements(status)}"
        )
        which = "with a fault" if any(k.interrupts for k in episode.kinds) else "without"
        self._totals.update({("requests", which): len(requests), ("failed", which): failed})
        self._totals.update(loads=loads, allowed=scene.loads, episodes=1)

        first, last = version_of(scene.before), version_of(status)
        expected = scene.expected_version or (last if last in scene.versions else first)
        meanwhile = {rig.answers[each] for each in (first, *scene.versions)}
        away = kinds.DAEMON_AWAY * any(kind.ends is Ends.DAEMON for kind in episode.kinds)
        cuts = [(start, end + away) for start, end in scene.cuts]
        may_be_down = any(kind.interrupts for kind in episode.kinds)
        self._complain(
            [
                *judge.of_answers(requests, meanwhile, rig.answers[expected], whole_at),
                *judge.of_failures(requests, observations, cuts, may_be_down=may_be_down),
                *judge.of_loads(loads, scene.loads),
            ]
        )
        bound = max(kind.bound for kind in episode.kinds) + away * episode.has_fault
        spell = judge.longest_false_ready(observations).seconds
        self._longest[bound] = max(self._longest[bound], spell)
        late = judge.of_readiness(
            observations, false_ready=bound, false_unready=FALSE_UNREADY + away
        )
        self._complain(late, to=self.late)

    def _start_over(self, scene, witness):
        """Bring service back after a failed episode. Should this fail too, the phase ends."""
        self._say("      starting over")
        rig, self._is_warm = self._rig, False
        for host in rig.hosts:
            host.attempt("trtctl", "resume", host.name)
            host.attempt("chmod", "-R", "u+w", "/var/lib/trtd")
        for switch in rig.switch("").iterdir():
            switch.unlink()
        rig.systemctl("stop")
        rig.link_to(rig.new_version(unlike=None))
        rig.set_replicas(REPLICAS)
        rig.share_key()
        rig.start_members()
        scene = self._scene(None, Episode())
        scene.chores.append(lambda: rig.hosts[0].run("trtctl", "quarantine", "clear", "--all"))
        scene.conclude()
        return self._begin(witness)

    def _lasting_processes(self, status):
        rig, fields = self._rig, {Ends.DAEMON: "pid", Ends.SUPERVISOR: "supervisor_pid"}
        return {
            (host, which): rig.process(host, member_of(status, host)[field])
            for host in rig.hosts
            for which, field in fields.items()
        }

    def _sample(self, status):
        samples = usage.sample(self._rig, status, self._heads, is_warm=self._is_warm)
        self._samples += samples
        with (self._evidence / "samples.jsonl").open("a") as record:
            record.writelines(f"{json.dumps([self._counts.total(), *each])}\n" for each in samples)
        self._complain(judge.of_limits(samples))

    def _report_events(self):
        counts, totals = self._counts, self._totals
        self._say(f"{counts.total()} events in {totals['episodes']} episodes that came through:")
        for sort in Sort:
            own = {kind.name: counts[kind] for kind in kinds.KINDS if kind.sort is sort}
            listed = ", ".join(f"{name} {count}" for name, count in own.items())
            self._say(f"  {sum(own.values())} {sort.value}: {listed}")
        self._say(f"{totals['loads']} loads, where the events allowed {totals['allowed']}.")
        for which, words in (
            ("without", "with no fault that costs a load, and no stop of all"),
            ("with a fault", "with one of those"),
        ):
            failed, requests = totals["failed", which], totals["requests", which]
            self._say(f"{failed} of {requests} requests failed in the episodes {words}.")
        for bound, spell in sorted(self._longest.items()):
            self._say(f"Longest 200 with no token: {spell:.2f} s, where the bound is {bound:g} s.")

    def _report_usage(self, status, how):
        lasting = self._lasting_processes(status)
        daemons = [lasting[host, Ends.DAEMON] for host in self._rig.hosts]
        percents = ", ".join(f"{p:.1f}" for p in usage.idle_percent(daemons, self._idle_seconds))
        self._say(f"The daemons, {how}, and idle but for HAProxy: {percents}% of a core.")
        for what in judge.LASTING:
            lives = collections.defaultdict(list)
            for each in (each for each in self._samples if each.what == what and each.is_warm):
                lives[each.host, each.life].append(each.amounts[RESIDENT] / 1e6)
            for (host, _), sizes in sorted(lives.items(), key=lambda each: -len(each[1]))[:3]:
                self._say(
                    f"  A {what} of {host}: {sizes[0]:.1f} MB at first, "
                    f"{sizes[len(sizes) // 2]:.1f} halfway and {sizes[-1]:.1f} at last, "
                    f"in {len(sizes)} samples"
                )

    @contextlib.contextmanager
    def _going_on(self):
        try:
            yield
        except Exception as error:  # noqa: BLE001 (it is reported, and fails the run)
            self._complain([f"{type(error).__name__}: {error}"], traceback.format_exc())

    def _complain(self, complaints, details="", *, to=None):
        if not complaints:
            return
        path = self._evidence / f"failure-{len(self.complaints) + len(self.late) + 1}.txt"
        since = f"--since=-{time.monotonic() - self._episode_began + 5:.0f}s"
        journals = (host.journal(since, "--unit=trtd*") for host in self._rig.hosts)
        parts = [*complaints, details, "#### The journals"]
        parts += sorted("".join(journals).splitlines(), key=lambda line: line[:22])
        for host in self._rig.hosts:
            with contextlib.suppress(OSError):  # a log may go meanwhile
                parts += [f"#### {host.name}", json.dumps(self._rig.status(host)), host.evidence()]
        path.write_text("\n".join(parts))
        for complaint in complaints:
            text = f"{complaint[:600]} See {path}."
            (self.complaints if to is None else to).append(
                f"By event {self._counts.total()}: {text}"
            )
            self._say(f"FAILED: {text}")

    def _say(self, text):
        now = time.time()
        clock = f"{time.strftime('%T', time.localtime(now))}.{int(now % 1 * 10)}"
        line = f"{clock} {time.monotonic() - self._started:6.1f}  {text}"
        print(line, flush=True)  # noqa: T201
        with (self._evidence / "soak.txt").open("a") as record:
            record.write(f"{time.monotonic():.2f} {line}\n")


def _slots(status):
    return {slot_name(each["head"], each["slot"]) for each in status["replicas"]}


def _placements(status):
    copies = (
        f"{each['replica']} in generation {each['generation']} on {'+'.join(each['hosts'])}"
        for each in status["replicas"]
    )
    return f"{', '.join(copies)}, led by {status['leader']}"
