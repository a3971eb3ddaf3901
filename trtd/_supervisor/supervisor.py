"""The supervisor's life: it starts one daemon after another, and holds what must outlast each."""

import os
import signal
import socket
import time

from trtd._causes import Cause
from trtd._supervisor import log, policy, processes, programs, protocol
from trtd._supervisor.cleaner import Cleaner
from trtd._supervisor.daemon_process import DaemonProcess
from trtd._supervisor.health import HealthPort
from trtd._supervisor.loop import Loop
from trtd._supervisor.orphans import Orphans
from trtd._supervisor.protocol import Message
from trtd._supervisor.systemd import Notifier

_TICK = 0.3  # seconds. A daemon's pings come a little sooner, so no tick wakes it between them
_REMEDY = "Read the lines before this one, and the kernel's log for a kill for memory."


def run() -> int:
    """Supervise the daemon of this process's command line, and return the exit status."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a link could become the log
        os.set_inheritable(spare, True)
    os.close(spare)
    return _Supervisor().run()


class _Supervisor:
    def __init__(self) -> None:
        self._loop, self._log, self._notifier = Loop(), log.Log(), Notifier()
        self._health = HealthPort(self._loop, self._pass_on)
        self._program = programs.started_by()
        self._command = programs.installed(self._program)  # of the last daemon that came up
        self._daemon: DaemonProcess | None = None
        self._candidate: DaemonProcess | None = None  # of an upgrade, until the daemon has left
        self._start_at = 0.0
        self._streak = policy.Streak()
        self._host_timeout: float | None = None
        self._is_stopping = False
        self._exit_status: int | None = None
        self._cleaner: Cleaner | None = None
        lifeline, self._lifeline = os.pipe()
        self._held = {protocol.LIFELINE: lifeline}
        self._orphans = Orphans(lifeline)
        self._last_ping = 0.0
        self._inheritance: Message = {  # what each daemon is told in its welcome
            "protocol": protocol.VERSION,
            "pid": os.getpid(),
            "program": self._program,
            "number": 0,
            "restarts": dict.fromkeys(policy.REASONS, 0),
        }

    def run(self) -> int:
        self._handle_signals()
        try:
            before = self._loop.time()
            while self._exit_status is None:
                self._turn(policy.counted(self._loop.time() - before))
                before = self._loop.time()
                until_start = _TICK if self._daemon else max(self._start_at - before, 0)
                ready = self._loop.wait(min(_TICK, until_start))
                for each in self._daemons():  # first, so that no answer is older than a verdict
                    self._hear(each)
                self._loop.call_back(ready)
            return self._exit_status
        finally:
            self._leave_nothing()

    def _handle_signals(self) -> None:
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGCHLD, *processes.STOP_SIGNALS):
            if not (number is signal.SIGHUP and is_under_nohup):
                signal.signal(number, lambda *_: None)
        self._loop.add_reader(self._signals, self._on_signals)

    def _daemons(self) -> list[DaemonProcess]:
        return [each for each in (self._daemon, self._candidate) if each]

    def _turn(self, elapsed: float) -> None:
        now = self._loop.time()
        self._notifier.alive(now)
        for each in self._daemons():
            self._watch(each, elapsed)
        if self._candidate and self._candidate.version:
            self._hand_over(self._candidate, elapsed)
        if self._daemon is None and now >= self._start_at:
            self._start()
        self._health.attend()

    def _watch(self, daemon: DaemonProcess, elapsed: float) -> None:
        if daemon is self._candidate and daemon.version:  # it waits for its welcome
            return
        daemon.silence += elapsed
        limit = policy.frozen_after(daemon.host_timeout)
        if daemon.silence >= limit + policy.DYING_SECONDS and daemon.killed_for:
            self._on_exit(daemon, -signal.SIGKILL)  # one of its threads is stuck in the kernel
        elif daemon.silence >= limit:
            daemon.kill(f"was frozen for {limit:g} s, and has been killed")
        elif daemon.is_on_trial and daemon.is_welcomed:
            daemon.on_trial_for += elapsed
            if daemon.on_trial_for >= (limit := policy.frozen_after(self._host_timeout)):
                daemon.kill(f"did not take over within {limit:g} s, and has been killed")

    def _start(self) -> None:
        if not os.path.exists(self._command[0]):  # its environment has been removed
            self._command = programs.installed(self._program)
        try:
            self._daemon = self._spawn(self._command)
        except OSError as error:
            self._after_death(None, "crashed", f"could not be started ({error.strerror})")

    def _spawn(self, command: list[str], *, is_on_trial: bool = False) -> DaemonProcess:
        daemon = DaemonProcess(command, is_on_trial=is_on_trial)
        self._loop.add_reader(daemon.link.fileno(), lambda: None)  # each turn reads all links
        if self._is_stopping:
            daemon.stop()
        return daemon

    def _pass_on(self, line: str, connection: int) -> bool:
        daemon = self._daemon
        is_there = daemon is not None and daemon.well_since is not None and not daemon.ending
        return bool(daemon and is_there and daemon.send("request", connection, line=line))

    # What a daemon says.

    def _hear(self, daemon: DaemonProcess) -> None:
        try:
            for message, descriptors in daemon.messages():
                self._on_message(daemon, message, descriptors)
        except EOFError:
            self._loop.remove_reader(daemon.link.fileno())

    def _on_message(self, daemon: DaemonProcess, message: Message, descriptors: list[int]) -> None:
        match message["kind"]:
            case "hello":
                self._on_hello(daemon, message)
            case "ping":
                self._on_ping(daemon, message)
            case "hold":
                self._hold(message["name"], descriptors.pop() if descriptors else None)
            case "own" if self._cleaner is None:
                self._inheritance["run_folder"] = message["run_folder"]
                self._log.context = message["context"]
                paths = [message["run_folder"], *message["files"]]
                self._cleaner = Cleaner(paths, self._held.get(protocol.LOCK))
            case "upgrade":
                self._begin_upgrade(message["ticket"])
            case "ending":
                daemon.ending = message
                if message["final"] and not daemon.is_on_trial:
                    self._notifier.status(log.one_line(message["status"]))
        for descriptor in descriptors:
            os.close(descriptor)

    def _on_hello(self, daemon: DaemonProcess, message: Message) -> None:
        daemon.version, self._log.as_json = message["version"], message["as_json"]
        self._inheritance.setdefault("version", daemon.version)  # the first one's is this code's
        if daemon is self._daemon:
            self._welcome(daemon)

    def _welcome(self, daemon: DaemonProcess) -> None:
        held = {**self._held, **({protocol.STDERR: 2} if daemon.is_on_trial else {})}
        fields = {**self._inheritance, "is_on_trial": daemon.is_on_trial, "names": list(held)}
        daemon.send("welcome", *held.values(), **fields)
        daemon.is_welcomed = True
        self._inheritance["number"] += 1

    def _on_ping(self, daemon: DaemonProcess, message: Message) -> None:
        now = self._last_ping = self._loop.time()
        self._notifier.status(log.one_line(message["status"]))
        if message["stopping"]:
            self._stop()
        if message["verdicts"] is None:
            return
        daemon.host_timeout = self._host_timeout = message["host_timeout"]
        self._health.believe(message["verdicts"], now + policy.verdicts_last(self._host_timeout))
        self._notifier.serving(message["serving"])
        self._notifier.is_reloading = message.get("reloading", False)
        if daemon.well_since is None:
            before, daemon.well_since, self._command = self._command, now, daemon.command
            if daemon.is_on_trial:
                daemon.is_on_trial, daemon.replaces = False, before
                self._log.say("info", f"The daemon now runs trtd {daemon.version}.")
                self._tell_of_upgrade(state="done")

    def _hold(self, name: str, descriptor: int | None) -> None:
        if name in self._held:
            os.close(self._held.pop(name))
        if descriptor is not None:
            self._held[name] = descriptor
            if name == protocol.HEALTH:
                self._health.listen(socket.socket(fileno=os.dup(descriptor)))

    # An upgrade: the installed code starts beside the daemon, which leaves only once it has.

    def _begin_upgrade(self, ticket: str) -> None:
        self._tell_of_upgrade(ticket=ticket, state="pending", reason="")
        if self._is_stopping:
            self._fail_upgrade("This member is stopping.")
        elif self._candidate is None:
            command = programs.installed(self._program)
            self._log.say("info", f"Starting the installed code, {command[0]}.")
            try:
                self._candidate = self._spawn(command, is_on_trial=True)
            except OSError as error:
                self._fail_upgrade(f"The installed code could not be started: {error.strerror}.")

    def _hand_over(self, candidate: DaemonProcess, elapsed: float) -> None:
        daemon = self._daemon
        if daemon is None:
            self._daemon, self._candidate = candidate, None
            self._welcome(candidate)
        elif daemon.leaving_for is None:
            if daemon.well_since is not None and daemon.send("leave"):
                daemon.leaving_for = 0.0
        else:
            daemon.leaving_for += elapsed
            if daemon.leaving_for >= policy.frozen_after(self._host_timeout):
                daemon.kill("did not make way for the installed code, and has been killed")

    def _fail_upgrade(self, reason: str) -> None:
        remedy = "The version that ran before goes on."
        self._log.say("warning", reason, cause=Cause.UPGRADE_FAILED.value, remedy=remedy)
        self._tell_of_upgrade(state="failed", reason=reason)

    def _tell_of_upgrade(self, **news: str) -> None:
        upgrade = self._inheritance["upgrade"] = {**self._inheritance.get("upgrade", {}), **news}
        if self._daemon and self._daemon.is_welcomed:
            self._daemon.send("upgrade", **upgrade)

    # Signals, and the ends of children.

    def _on_signals(self) -> None:
        if set(os.read(self._signals, 4096)) != {signal.SIGCHLD}:
            self._stop()
        self._reap()

    def _stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._notifier.stopping()
            for each in self._daemons():
                each.stop()

    def _reap(self) -> None:
        ended = dict(processes.reap())
        daemons = [each for each in self._daemons() if each.pid in ended]
        for each in daemons:
            each.is_reaped = True
        for each in daemons:
            self._on_exit(each, ended[each.pid])
        if ended:
            self._orphans.end_strays([*self._cleaners(), *(each.pid for each in self._daemons())])

    def _on_exit(self, daemon: DaemonProcess, code: int) -> None:
        is_candidate = daemon is self._candidate
        if is_candidate:
            self._candidate = None
        else:
            self._daemon = None
            self._hear(daemon)
        reason, how = daemon.how_it_ended(code)
        output = daemon.early_output()
        self._loop.remove_reader(daemon.link.fileno())
        daemon.close()
        if daemon.is_on_trial and not (self._is_stopping and code == 0):
            if output:
                self._log.say("info", f"The installed code wrote: {output}")
            self._fail_upgrade(f"The installed code's daemon {how}.")
        elif daemon.ending.get("final"):
            self._exit_status = code if code >= 0 else 1
        elif daemon.ending.get("for_upgrade"):
            self._inheritance["crashes"] = 0
            self._count("upgrade", "made way for the installed code")
        elif "version" not in self._inheritance and code >= 0:  # such as after --help
            self._exit_status = code
        elif not is_candidate:
            self._undo_failed_upgrade(daemon, reason, how)
            self._after_death(daemon, reason, how)

    def _undo_failed_upgrade(self, daemon: DaemonProcess, reason: str, how: str) -> None:
        """Go back to the old code if the new one has taken over, and has then failed at once."""
        if daemon.replaces is None or daemon.well_since is None or self._candidate:
            return
        if policy.undoes_upgrade(reason, self._last_ping - daemon.well_since):
            self._command = daemon.replaces
            self._fail_upgrade(f"Soon after it took over, the installed code's daemon {how}.")

    def _after_death(self, daemon: DaemonProcess | None, reason: str, how: str) -> None:
        now, was_welcomed = self._loop.time(), daemon is not None and daemon.is_welcomed
        well_for = None if daemon is None or daemon.well_since is None else now - daemon.well_since
        streak = policy.after_death(self._streak, reason, well_for, now, was_welcomed=was_welcomed)
        self._streak, self._inheritance["crashes"] = streak, streak.crashes
        self._health.doubt(streak.since + policy.verdicts_last(self._host_timeout))
        in_a_row = f", which makes {streak.deaths} in a row" if streak.deaths > 1 else ""
        what = f"The daemon {how}{in_a_row}"
        if self._is_stopping and self._cleaner is None:  # no daemon has started anything yet
            self._exit_status = 0
        elif policy.gives_up(streak, self._host_timeout, now):
            event = f"{what}. It is not started again, and this host's ranks are ended."
            self._log.say("error", event, cause=Cause.DAEMON_KEEPS_DYING.value, remedy=_REMEDY)
            self._notifier.status(log.one_line(f"Failed. {event}"))
            self._exit_status = 1
        else:
            event = f"{what}. It is started again."
            self._log.say("warning", event, cause=Cause.DAEMON_RESTARTED.value, remedy=_REMEDY)
            self._count(reason, how)
            self._start_at = now + policy.restart_delay(streak)

    def _count(self, reason: str, how: str) -> None:
        self._inheritance["restarts"][reason] += 1
        last_end = {"reason": reason, "how": how, "at": time.time()}
        self._inheritance["last_end"] = {**last_end, "silent_since": self._last_ping}

    def _leave_nothing(self) -> None:
        self._health.close()
        processes.kill([each.pid for each in self._daemons()])
        os.close(self._lifeline)
        for name in self._held.keys() - {protocol.LOCK}:
            self._hold(name, None)
        self._orphans.end_all(spared=self._cleaners())
        if self._cleaner:
            self._cleaner.clean()

    def _cleaners(self) -> list[int]:
        return [self._cleaner.pid] if self._cleaner and self._cleaner.pid else []
