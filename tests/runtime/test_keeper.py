"""The keeper as a program: it reports exits, outlives daemons, and leaves nothing behind."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.hosts import waiting
from trtd._runtime import keeper
from trtd._runtime.keeper_channel import VERSION, Channel
from trtd._runtime.keeper_client import listening

# A grandchild in a session of its own, whose parent has gone, and which ignores SIGTERM.
STRAY = "trap '' TERM; (setsid sleep 600 &); exec sleep 600"


class Keeper:
    def __init__(self, folder, lease=3600):
        self.folder, self.log, self.lock = folder, folder / "log", folder / "lock"
        self.daemon = None
        lifeline, written = os.pipe()
        self.supervisor = open(written, "wb")  # noqa: SIM115 - a test closes it, or `close`
        with self.lock.open("w") as lock, listening(folder / "g1_keeper") as listener:
            fcntl.flock(lock, fcntl.LOCK_EX)
            passed = listener.fileno(), lifeline, lock.fileno()
            command = [sys.executable, "-IS", keeper.__file__, str(folder / "g1_"), str(lease)]
            self.process = subprocess.Popen([*command, *map(str, passed)], pass_fds=passed)
            os.close(lifeline)

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.folder / "g1_keeper"))
        return Channel(connection)

    def attach(self):
        """Be a new daemon, and return the reports from before."""
        if self.daemon:
            self.daemon.close()
        self.daemon, self.unread = self.connect(), []
        self.daemon.send({"type": "attach"})
        return list(iter(self.report, {"type": "caught_up"}))

    def close(self):
        self.supervisor.close()
        self.daemon.close()
        self.process.wait(waiting.TIMEOUT)

    def run(self, script, program="/bin/sh", name="job"):
        env = {"PATH": os.defpath, "WORD": "hello"}
        order = {"name": name, "argv": [program, "-c", script], "env": env, "log": str(self.log)}
        self.daemon.send({"type": "run", **order})
        # What a full socket has not taken goes only with a later flush.
        waiting.until(lambda: self.daemon.flush() or not self.daemon.has_unsent, "the order to go")

    def report(self):
        """The next that tells of more than a start. None at the keeper's end."""
        while not self.unread:
            if (reports := receive(self.daemon)) is None:
                return None
            self.unread += [each for each in reports if each["type"] != "running"]
        del self.unread[0]["descriptors"]
        return self.unread.pop(0)

    def strays(self):
        self.run(STRAY, name="strays")
        parent = psutil.Process(self.process.pid)

        def names():
            with contextlib.suppress(psutil.NoSuchProcess):  # the child of an earlier order
                return [each.name() for each in parent.children()]
            return None

        waiting.until(lambda: names() == ["sleep"] * 2, "the strays")
        return parent.children()

    def holds_lock(self):
        with self.lock.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def receive(channel):
    assert select.select([channel.socket], [], [], waiting.TIMEOUT)[0]
    return channel.receive()


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("k")  # short enough for a socket


@pytest.fixture
def kept(folder):
    made = Keeper(folder)
    made.attach()
    yield made
    made.close()


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", -9), ("kill -PIPE $$", -13)]
)
def test_each_exit_is_reported(kept, script, status):
    kept.run(script)
    assert kept.report() == {"type": "ended", "name": "job", "status": status}


def test_a_child_has_its_environment_and_log_and_none_of_the_keepers_descriptors(kept):
    kept.run("echo $WORD >&2; cat; ls /proc/$$/fd; true")
    assert kept.report()["status"] == 0
    assert kept.log.read_text().split() == ["hello", "0", "1", "2"]


def test_it_outlives_a_missing_program_and_a_signal_to_a_childs_group(kept, folder):
    kept.run("", program=str(folder / "missing"))
    assert kept.report() == {"type": "not_run", "name": "job", "error": "No such file or directory"}
    kept.run("kill -9 0", name="second")
    assert kept.report()["status"] == -9
    kept.run("exit 1", name="third")
    assert kept.report()["status"] == 1


@pytest.mark.parametrize(
    "end",
    [
        lambda kept: kept.supervisor.close(),
        lambda kept: kept.process.send_signal(signal.SIGTERM),
        lambda kept: kept.daemon.send({"type": "end"}),
    ],
    ids=["supervisor-gone", "sigterm", "order"],
)
def test_its_end_takes_every_descendant_and_only_the_generations_files(kept, folder, end):
    strays = kept.strays()
    strays[0].suspend()
    (folder / "g1_files").mkdir()
    for name in ("g1_files/hostfile", "g1_region", "g11_region", "models/weights"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    (folder / "g1_link").symlink_to(folder / "models")
    (folder / "g1_files/link").symlink_to(folder / "models")
    assert kept.holds_lock()

    end(kept)
    assert kept.process.wait(waiting.TIMEOUT) == 0
    assert not any(each.is_running() for each in strays)
    left = {str(path.relative_to(folder)) for path in folder.rglob("*")}
    assert left == {"g11_region", "models", "models/weights", "lock", "log"}
    assert not kept.holds_lock()
    assert kept.report() is None  # its own kills are no faults


def test_a_successor_is_told_what_has_ended_and_starts_nothing_twice(kept):
    strays = kept.strays()
    kept.run("echo once; exit 3")
    kept.daemon.close()
    parent = psutil.Process(kept.process.pid)
    waiting.until(lambda: kept.log.read_text() and parent.children() == strays, "the exit")

    for _ in range(2):
        (report,) = kept.attach()
        assert report.pop("ago") > 0
        assert report == {"type": "ended", "name": "job", "status": 3}
    kept.run("echo twice")
    kept.run("exit 4", name="other")
    assert kept.report()["name"] == "other"
    assert (kept.log.read_text(), parent.children(), kept.holds_lock()) == ("once\n", strays, True)


def test_a_daemon_that_reads_nothing_holds_nothing_up(kept):
    for number in range(100):  # far more than a socket holds
        kept.run("", program="/missing", name=f"{number:9999}")
    strays = kept.strays()
    frozen, kept.daemon = kept.daemon, None
    assert len(kept.attach()) == 100
    frozen.close()
    assert all(each.is_running() for each in strays)


@pytest.mark.parametrize(
    "nonsense", [b"\xff\n", b"[]\n", b"{}\n", b'{"type": "extend"}\n', b'{"descriptors": "x"}\n']
)
def test_nonsense_costs_only_its_own_connection(kept, nonsense):
    other = kept.connect()
    other.socket.sendall(nonsense)
    assert receive(other) is None
    other.close()
    kept.daemon.send({"type": "of a later release"})
    kept.run("exit 3")
    assert kept.report()["status"] == 3


def test_a_look_gives_the_version_and_leaves_the_daemon_attached(kept):
    other = kept.connect()
    other.send({"type": "look"})
    (snapshot,) = receive(other)
    os.close(*snapshot["descriptors"])
    other.close()
    assert (snapshot["version"], snapshot["pid"]) == (VERSION, kept.process.pid)
    kept.run("exit 3")
    assert kept.report()["status"] == 3
    assert (kept.folder / "g1_keeper").stat().st_mode & 0o777 == 0o600


def test_it_ends_the_ranks_when_an_attached_daemon_renews_nothing(kept):
    strays = kept.strays()
    kept.daemon.send({"type": "renew", "seconds": 1})  # its last, which shortens the lease
    assert kept.report() == {"type": "lease_expired"}
    assert kept.process.wait(waiting.TIMEOUT) == 0
    assert not any(each.is_running() for each in strays)
    assert not kept.holds_lock()


def test_it_ends_with_its_first_lease_if_no_daemon_attaches(folder):
    kept = Keeper(folder, lease=0.1)
    with kept.supervisor:
        assert kept.process.wait(waiting.TIMEOUT) == 0
    assert not kept.holds_lock()
