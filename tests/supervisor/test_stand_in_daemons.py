"""The real supervisor, over stand-ins for the daemon and the keeper."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from tests import free_ports
from tests.hosts import waiting
from tests.supervisor.stand_in_daemon import install
from tests.supervisor.support import get, is_alive, polling
from trtd._supervisor import policy

READY, AWAY = (200, "ready\n"), (503, "not ready: the daemon is away\n")
NONE = {"killed": 0, "crashed": 0, "frozen": 0, "upgrade": 0}
_PTRACE_SEIZE = 0x4206
LONG = 60  # a host_timeout with which no verdict grows old, however busy the machine


class Member:
    """`trtd run` by a link to the environment `old`."""

    def __init__(self, folder, port, host_timeout, how, env):
        self.folder, self.port = folder, port
        self.link = folder / "trtd"
        self.link.symlink_to(install(folder / "old", how))
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [self.link, "run", str(port), str(host_timeout)],
                cwd=folder,
                stderr=log,
                env={**os.environ, **env},
                start_new_session=True,
            )

    def ready(self):
        return get("127.0.0.1", self.port, "/ready")

    def until(self, condition=bool):
        """What the first daemon that meets the condition has inherited."""

        def ask():
            with contextlib.suppress(ConnectionError):  # a daemon may take a request to its grave
                told = json.loads(get("127.0.0.1", self.port, "/inheritance")[1])
                return condition(told) and told
            return None

        return waiting.until(ask, "a daemon")

    def keeper_and_rank(self):
        waiting.until((self.folder / "pids").exists, "the keeper")
        return [psutil.Process(int(pid)) for pid in (self.folder / "pids").read_text().split()]

    def signal_daemon(self, number):
        """Return its successor's inheritance."""
        pid = self.until()["daemon"]
        os.kill(pid, number)
        return self.until(lambda told: told["daemon"] != pid)

    def does(self, how):
        (self.folder / "old/how.new").write_text(how)
        (self.folder / "old/how.new").rename(self.folder / "old/how")

    def move_link(self, target):
        self.link.unlink()
        self.link.symlink_to(target)

    def upgrade(self):
        self.until()
        get("127.0.0.1", self.port, "/upgrade")
        return self.until(lambda told: told["upgrade"] and told["upgrade"]["state"] != "pending")

    def log(self):
        return (self.folder / "log").read_text()

    def descendants(self):
        self.until()
        self.keeper_and_rank()
        return psutil.Process(self.process.pid).children(recursive=True)

    def leftovers(self, processes):
        return [*filter(is_alive, processes), *self.folder.glob("run folder")]


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(how="", host_timeout=LONG, **env):
            port = stack.enter_context(free_ports.reserved())
            member = Member(tmp_path, port, host_timeout, how, env)
            stack.enter_context(member.process)
            stack.callback(member.process.kill)
            stack.callback(lambda: print(member.log()))  # noqa: T201 - shown with a failure
            return member

        yield start


def test_a_daemon_that_is_killed_crashes_or_freezes_is_replaced_and_ready_stays_true(start):
    member = start(host_timeout=10)
    first, kept = member.until(), member.keeper_and_rank()
    assert (first["number"], first["pid"], first["version"]) == (0, member.process.pid, "old")
    with polling(member.ready) as answers:
        for number in (signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP):
            told = member.signal_daemon(number)
    assert set(answers) == {READY}
    assert told["restarts"] == {"killed": 1, "crashed": 1, "frozen": 1, "upgrade": 0}
    assert (told["number"], told["last_end"]["reason"]) == (3, "frozen")
    assert told["run_folder"] == str(member.folder / "run folder")
    assert all(map(is_alive, kept))
    assert member.log().count("[daemon-restarted]") == 3
    assert "warning: The daemon was killed by signal 9. It is started again." in member.log()


@pytest.mark.parametrize("step", ["import", "serving"])
def test_daemons_that_crash_at_each_start_end_readiness_then_the_ranks_and_the_member(start, step):
    member = start(host_timeout=2)
    processes, first = member.descendants(), psutil.Process(member.until()["daemon"])
    member.does(f"crash at {step}")
    with contextlib.suppress(psutil.NoSuchProcess):
        first.kill()
    waiting.until(lambda: member.ready() == AWAY, "the last verdict to grow old")
    assert member.process.wait(waiting.TIMEOUT) == 1
    assert member.leftovers(processes) == []
    assert member.log().count("[daemon-keeps-dying]") == 1


@pytest.mark.parametrize(("how", "status"), [("crash at import", 1), ("refuse at resume", 78)])
def test_a_first_daemon_that_does_not_start_or_refuses_gives_its_status_at_once(start, how, status):
    member = start(how)
    assert member.process.wait(waiting.TIMEOUT) == status
    assert "started again" not in member.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_goes_on_to_its_end_through_the_daemons_deaths(start, number):
    member = start("drain")
    processes, first = member.descendants(), member.until()
    member.does("drain\nhang at import")
    os.kill(first["daemon"], signal.SIGKILL)
    waiting.until(lambda: "started again" in member.log(), "the daemon to be away")
    member.process.send_signal(number)
    member.does("drain")
    member.until(lambda told: told["stopping"])
    member.signal_daemon(signal.SIGKILL)
    member.until(lambda told: told["stopping"])
    assert all(map(is_alive, member.keeper_and_rank()))
    member.does("")
    assert member.process.wait(waiting.TIMEOUT) == 0
    assert member.leftovers(processes) == []


def test_a_killed_supervisor_leaves_nothing_even_of_a_frozen_daemon(start):
    member = start()
    processes = member.descendants()
    os.kill(member.until()["daemon"], signal.SIGSTOP)
    member.process.kill()
    waiting.until(lambda: not member.leftovers(processes), "all to be gone")


def test_a_stop_wakes_a_frozen_keeper_so_that_it_ends_its_ranks(start):
    member = start()
    processes = member.descendants()
    member.keeper_and_rank()[0].suspend()
    member.process.terminate()
    assert member.process.wait(waiting.TIMEOUT) == 0
    assert (member.leftovers(processes), (member.folder / "kept well").exists()) == ([], True)


def test_a_frozen_keeper_is_woken_for_the_successor(start):
    member = start()
    keeper, rank = member.keeper_and_rank()
    keeper.suspend()
    waiting.until(lambda: keeper.status() == psutil.STATUS_STOPPED, "the keeper to stop")
    member.signal_daemon(signal.SIGKILL)
    waiting.until(lambda: keeper.status() == psutil.STATUS_SLEEPING, "the keeper to run again")
    assert is_alive(rank)


def test_what_a_killed_daemon_or_an_inherited_keeper_leaves_behind_is_ended(start):
    member = start("download")
    (download,) = waiting.until(
        lambda: [each for each in member.descendants() if each.name() == "tail"], "the download"
    )
    member.signal_daemon(signal.SIGKILL)
    waiting.until(lambda: not download.is_running(), "the download to be reaped")
    keeper, rank = member.keeper_and_rank()
    assert is_alive(rank)
    keeper.kill()
    waiting.until(lambda: not rank.is_running(), "the rank to be reaped")
    assert member.until()["restarts"] == {**NONE, "killed": 1}


def test_a_daemon_that_cannot_be_reaped_is_replaced_all_the_same(start):
    """A tracer holds it back here, as a thread that is stuck in the driver would."""
    member = start(host_timeout=1)
    pid = member.until()["daemon"]
    assert ctypes.CDLL(None).ptrace(*map(ctypes.c_long, (_PTRACE_SEIZE, pid, 0, 0))) == 0
    try:
        member.signal_daemon(signal.SIGKILL)
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    finally:
        os.waitpid(pid, 0)
    waiting.until(lambda: not psutil.pid_exists(pid), "it to be reaped after all")
    assert sum(member.until()["restarts"].values()) == 1


def test_a_pause_of_the_whole_member_is_no_freeze(start):
    member = start()
    first = member.until()
    os.killpg(member.process.pid, signal.SIGSTOP)  # as Ctrl-Z does, and a suspended job
    with pytest.raises(subprocess.TimeoutExpired):
        member.process.wait(policy.frozen_after(LONG) + 0.5)  # longer than a daemon may be silent
    os.killpg(member.process.pid, signal.SIGCONT)
    assert member.until()["daemon"] == first["daemon"]


def test_only_an_upgrade_follows_a_moved_link(start):
    member = start()
    member.until()
    member.move_link(install(member.folder / "new"))
    with polling(member.ready) as answers:
        assert member.signal_daemon(signal.SIGKILL)["runs"] == "old"
        told = member.upgrade()
        assert (told["runs"], told["version"], told["upgrade"]["state"]) == ("new", "old", "done")
        member.move_link(member.folder / "old/trtd")
        told = member.signal_daemon(signal.SIGKILL)
        assert (told["runs"], told["restarts"]) == ("new", {**NONE, "killed": 2, "upgrade": 1})
    assert set(answers) == {READY}
    shutil.rmtree(member.folder / "new")  # which its daemon does not survive
    member.until(lambda told: told["runs"] == "old")


@pytest.mark.parametrize(
    ("how", "reason", "is_undisturbed"),
    [
        (None, "No such file or directory", True),
        ("crash at import", "status 1 (ImportError: planted at import)", True),
        ("hang at import", "was frozen for 3 s", True),
        ("refuse at resume", "status 78 (No)", False),
        ("never confirm", "did not take over within 3 s", False),
    ],
)
def test_the_old_version_goes_on_if_the_new_one_fails(start, how, reason, is_undisturbed):
    member = start(host_timeout=10, **({"START_SECONDS": "3"} if how == "hang at import" else {}))
    first, kept = member.until(), member.keeper_and_rank()
    member.move_link(install(member.folder / "new", how) if how else "nowhere")
    with polling(member.ready) as answers:
        told = member.upgrade()
    assert (told["runs"], told["upgrade"]["state"], set(answers)) == ("old", "failed", {READY})
    assert reason in told["upgrade"]["reason"]
    assert (told["daemon"] == first["daemon"]) is is_undisturbed
    assert told["restarts"] == {**NONE, "upgrade": 0 if is_undisturbed else 1}
    assert all(map(is_alive, kept))
    assert "[upgrade-failed]" in member.log()


def test_the_old_version_comes_back_if_the_new_one_crashes_once_it_has_taken_over(start):
    member = start()
    member.until()
    member.move_link(install(member.folder / "new", "crash at serving"))
    with polling(member.ready) as answers:
        told = member.upgrade()
    assert (told["runs"], told["upgrade"]["state"], set(answers)) == ("old", "failed", {READY})
    assert "planted" in member.log()
    assert "Soon after it took over" in told["upgrade"]["reason"]


@pytest.mark.parametrize(("step", "is_counted"), [("import", False), ("resume", True)])
def test_only_crashes_after_a_welcome_count_against_the_checkpoint(start, step, is_counted):
    member = start()
    first = member.until()
    member.does(f"crash at {step}")
    os.kill(first["daemon"], signal.SIGKILL)
    waiting.until(lambda: "makes 2 in a row" in member.log(), "a crash")
    member.does("")
    assert bool(member.until()["crashes"]) is is_counted


def test_an_upgrade_goes_on_if_the_old_daemon_dies_instead_of_leaving(start):
    member = start("crash at leave")
    member.until()
    member.move_link(install(member.folder / "new"))
    assert member.upgrade()["runs"] == "new"


def test_only_the_supervisor_talks_to_systemd_and_a_restart_is_no_news_to_it(start):
    def hear(word):
        while not heard or word not in heard[-1]:
            heard.append(systemd.recv(4096).decode())

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(waiting.TIMEOUT)
        address, heard = f"@{systemd.getsockname()[1:].decode()}", []
        member = start(NOTIFY_SOCKET=address, WATCHDOG_USEC="8000000")
        hear("READY=1")
        assert heard[0] == "WATCHDOG=1\nEXTEND_TIMEOUT_USEC=8000000"
        while heard[-1] != "WATCHDOG=1":  # the model serves, so there is nothing to wait for
            heard.append(systemd.recv(4096).decode())
        member.does("reload")
        hear("EXTEND_TIMEOUT_USEC")
        assert "NOTIFY_SOCKET" not in member.signal_daemon(signal.SIGKILL)["env"]
        member.process.terminate()
        hear("STATUS=Stopped.")
    news = [each for each in heard if not each.startswith("WATCHDOG=1")]
    assert news == ["STATUS=Serving.", "READY=1", "STOPPING=1", "STATUS=Stopped."]
