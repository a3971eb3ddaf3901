"""Real daemons as tasks of one event loop, and the real commands, all in the test's process."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
import signal
import threading

import structlog

from tests.cluster.loopback import Deployment
from tests.cluster.updates import Versions
from tests.hosts import waiting
from tests.inprocess.simulated_time import SimulatedLoop
from tests.inprocess.stand_in_ranks import StandInLaunch, StandInRanks, answer_of
from tests.inprocess.stand_in_supervisor import StandInSupervisor
from trtd._daemon import log, run
from trtd._supervisor import protocol

CURRENT = contextvars.ContextVar("the daemon whose code runs", default=None)
_PIDS = itertools.count(1 << 24)  # above any real one


class DaemonLoop(SimulatedLoop):
    """Runs in a thread, and gives each daemon its own tasks and signal handlers."""

    def __init__(self):
        super().__init__()
        self.errors = []  # that nobody has caught
        self.set_exception_handler(lambda _, context: self.errors.append(context))
        self._thread = threading.Thread(target=self.run_forever, daemon=True)
        self._thread.start()

    def create_task(self, coroutine, **options):
        task = super().create_task(coroutine, **options)
        if daemon := CURRENT.get():
            daemon.tasks.add(task)
            task.add_done_callback(daemon.tasks.discard)
        return task

    def add_signal_handler(self, number, handler):
        CURRENT.get().handlers[number] = handler, contextvars.copy_context()

    def call(self, function):
        """Call it between two turns of the loop, and return its result."""

        async def calling():
            return function()

        return asyncio.run_coroutine_threadsafe(calling(), self).result(waiting.TIMEOUT)

    def finish(self):
        self.call_soon_threadsafe(self.stop)
        self._thread.join()
        self.close()


class Daemon:
    """What `trtd run` runs, with the methods of a `subprocess.Popen`."""

    def __init__(self, loop, deployment, host, log_path, supervisor=None):
        """With the `supervisor` of a daemon that was killed alone, this one is its successor."""
        self.pid = next(_PIDS)
        self.supervisor = supervisor or loop.call(lambda: StandInSupervisor(next(_PIDS)))
        self._is_survived = False
        self.tasks, self.handlers = set(), {}
        self._loop, self._deployment, self.host = loop, deployment, host
        self._log_path = log_path
        self.is_killed = False
        self.writing = threading.Lock()  # held while one of its threads writes a record
        self._exit = concurrent.futures.Future()
        log_path.touch()
        self._task = loop.call(lambda: loop.create_task(self._live()))

    def terminate(self):
        if self.poll() is None:
            handler, context = self._loop.call(lambda: self.handlers[signal.SIGTERM])
            self._loop.call_soon_threadsafe(handler, context=context)

    def kill(self, *, alone=False):
        """End it with no word to anyone, and its supervisor too unless `alone`."""
        self._is_survived = alone
        with self.writing:
            self._loop.call(self._cut_off)
        self.wait()

    def poll(self):
        return self._exit.result() if self._exit.done() else None

    def wait(self, timeout=waiting.TIMEOUT):
        return self._exit.result(timeout)

    def write_log(self, line):
        if not self.is_killed:
            with self._log_path.open("a") as file:
                print(line, file=file)

    def new_launch(self, context, owner, emit, on_logs_lost, kept=None):
        if kept:
            return kept.attach(owner, emit)
        return StandInLaunch(self._deployment.ranks, context, owner, emit, on_logs_lost)

    async def find_keeper(self, *which):
        return self._deployment.ranks.kept(*which)

    async def end_keepers(self, _spec, host, keep=()):
        self._deployment.ranks.end(host, keep)

    async def _live(self):
        CURRENT.set(self)
        status, link = -signal.SIGKILL, self.supervisor.welcome()
        try:
            with contextlib.suppress(asyncio.CancelledError):
                status = await run.run(self._deployment.spec, self.host, link)
        finally:
            self._is_survived |= link.is_on_trial  # the release before comes back
            self._is_survived |= bool(link.last_upgrade and link.last_upgrade.state == "pending")
            if link.held(protocol.LOCK) is not None:  # else the ranks are another daemon's
                self._leave_ranks()
            while self.tasks:
                for task in self.tasks:
                    task.cancel()
                await asyncio.wait(self.tasks)
            link.close()
            self.supervisor.daemon_ended()
            if not self._is_survived:
                self.supervisor.close()
            self._exit.set_result(status)

    def _leave_ranks(self):
        if not self._is_survived:
            self._deployment.ranks.end(self.host)
        for launch in self._deployment.ranks.launches:
            if launch.context.host == self.host:
                launch.detach()

    def _cut_off(self):
        if not self.is_killed and not self._exit.done():
            self.is_killed = True
            for task in (self._task, *self.tasks):
                task.cancel()


class StandInVersions(Versions):
    def answer_of(self, _weights, folder):
        return answer_of(folder)


def route_log(_logger, level, event):
    """A structlog processor that puts each line in the log of the daemon that has said it."""
    CURRENT.get().write_log(log._sentence(None, level, event))
    raise structlog.DropEvent


class InProcessDeployment(Deployment):
    """A deployment with stand-in ranks. The spec, the files of the model and the mesh are real."""

    def __init__(self, loop, *arguments, **keys):
        self.ranks = StandInRanks()
        self._loop = loop
        super().__init__(*arguments, **keys)

    def start(self, *hosts):
        for host in hosts or self.hosts:
            self.daemons[host] = Daemon(self._loop, self, host, self._log_path(host))
        return self

    def kill_daemons(self, *hosts):
        """Kill these hosts' daemons alone. Their supervisors start none by themselves."""
        for host in hosts:
            self.daemons[host].kill(alone=True)

    def start_successors(self, *hosts, on_trial=False, crashes=0):
        for host in hosts:
            supervisor = self.daemons[host].supervisor
            supervisor.inheritance |= {"is_on_trial": on_trial, "crashes": crashes}
            self.daemons[host] = Daemon(self._loop, self, host, self._log_path(host), supervisor)

    def stop(self, *hosts):
        stopping = [self.daemons[host] for host in hosts or self.daemons]
        for daemon in stopping:
            daemon.terminate()
        return [daemon.wait() for daemon in stopping]

    def kill_rank(self, status, rank):
        assert self._loop.call(lambda: self.ranks.find(status, rank).launch.kill(rank))

    def attempt(self, *words):
        return self.attempt_here(*words)

    def ask(self, status):
        return self._loop.call(lambda: self.ranks.answer_at(status["endpoints"]["http"]))

    def leftovers(self, generation=None):
        return self._loop.call(lambda: self.ranks.running(generation))
