"""The real supervisor over a real daemon, which waits for its model and so launches nothing."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests import free_ports
from tests.daemon.test_requests import status, waiting_spec
from tests.hosts import waiting
from tests.supervisor.support import get, is_alive, polling
from trtd._host import folders
from trtd._planning.names import SHARED_MEMORY

HOST = "127.0.0.2"
TRTD = [sys.executable, "-m", "trtd._cli.start"]


class Member:
    def __init__(self, folder, base, before, options):
        self.folder, self.port, self.spec = folder, base + 4, waiting_spec(folder, base)
        self.env = {"TRTD_RUNTIME_DIR": str(folder / "run"), "XDG_STATE_HOME": str(folder / "s")}
        self.command = [*before, *TRTD, "run", self.spec, "--host", HOST, *options]
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdout=log, stderr=log, start_new_session=True
            )

    def daemon(self):
        pid = waiting.until(lambda: status(self.folder), "a daemon").members[0].pid
        return psutil.Process(pid)

    def files(self):
        run_folders = SHARED_MEMORY.glob(f"{folders.run_folder_prefix(self.spec, HOST)}*")
        return [*self.folder.glob("run/*"), *run_folders]

    def log(self):
        return (self.folder / "log").read_text()


@contextlib.contextmanager
def started(*options, before=()):
    with tempfile.TemporaryDirectory(prefix="trtd-") as name, free_ports.reserved() as base:
        member = Member(Path(name), base, before, options)
        with member.process:
            try:
                yield member
            finally:
                member.process.kill()
                print(member.log())  # noqa: T201 - shown with a failure


def test_commands_wait_for_the_next_daemon_and_the_restart_is_logged_and_counted():
    with started("--log-format=json") as member:
        first, files = member.daemon(), member.files()
        assert first.ppid() == member.process.pid
        waiting.until(lambda: _answers(member), "the health port")
        with polling(lambda: get(HOST, member.port, "/ready")[0]) as answers:
            first.kill()
            waiting.until(lambda: not is_alive(first), "its end")
            assert status(member.folder).members[0].pid != first.pid  # asked only once
        assert (set(answers), member.files()) == ({503}, files)
        counted = 'trtd_daemon_restarts_total{deployment="demo",reason="killed"} 1.0'
        assert counted in get(HOST, member.port, "/metrics")[1]

        waiting.until(lambda: "model-path-missing" in member.log(), "a finding of the daemon's")
        lines = list(map(json.loads, member.log().splitlines()))
        (restart,) = [each for each in lines if each.get("cause") == "daemon-restarted"]
        like = next(each for each in lines if each.get("cause") == "model-path-missing")
        assert (restart.keys(), restart["host"]) == (like.keys(), HOST)

        second = subprocess.run(member.command, env=member.env, capture_output=True, check=False)
        assert (second.returncode, b"already-running" in second.stderr) == (78, True)
        assert member.files() == files
        assert psutil.Process(member.process.pid).memory_info().rss < 15_000_000


def _answers(member):
    with contextlib.suppress(ConnectionError):
        return get(HOST, member.port, "/live") == (200, "live\n")
    return False


@pytest.mark.parametrize(
    ("send", "number", "code"),
    [(os.killpg, signal.SIGINT, 0), (os.killpg, signal.SIGHUP, 0), (os.kill, signal.SIGKILL, -9)],
    ids=["Ctrl-C", "a closed terminal", "SIGKILL"],
)
def test_nothing_is_left(send, number, code):
    with started() as member:
        member.daemon()
        waiting.until(lambda: _answers(member), "the supervisor to know of the daemon's files")
        children = psutil.Process(member.process.pid).children()
        assert [each.stat().st_mode & 0o777 for each in member.files()] == [0o666, 0o700]
        send(member.process.pid, number)
        assert member.process.wait(waiting.TIMEOUT) == code
        if code:
            waiting.until(lambda: not any(map(is_alive, children)), "its children to end")
        assert [*member.files(), *filter(is_alive, children)] == []
        assert ("Stopped." in member.log(), "warning" in member.log()) == (code == 0, False)


def test_under_nohup_a_closed_terminal_stops_nothing_and_ctrl_c_may_come_during_a_start():
    with started(before=["nohup"]) as member:
        first = member.daemon()
        os.killpg(member.process.pid, signal.SIGHUP)
        assert member.daemon() == first
        first.kill()
        waiting.until(lambda: "started again" in member.log(), "the restart")
        assert "Stop" not in member.log()
        os.killpg(member.process.pid, signal.SIGINT)
        assert member.process.wait(waiting.TIMEOUT) == 0
        assert (member.log().count("started again"), "Traceback" in member.log()) == (1, False)


def test_a_child_that_the_shell_has_handed_over_is_left_alone():
    with started(before=["sh", "-c", 'sleep 600 & exec "$@"', "sh"]) as member:
        first = member.daemon()
        children = psutil.Process(member.process.pid).children
        (stranger,) = waiting.until(
            lambda: [each for each in children() if each.name() == "sleep"], "the shell's child"
        )
        try:
            first.kill()
            waiting.until(lambda: "started again" in member.log(), "the restart")
            member.process.terminate()
            assert (member.process.wait(waiting.TIMEOUT), is_alive(stranger)) == (0, True)
        finally:
            stranger.kill()
