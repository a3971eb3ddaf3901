"""How `trtctl restart-daemon` goes about its members, and how an installed trtd is told apart."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from tests.cluster.loopback import BIN
from trtd._api import polling
from trtd._api import restart_daemons as api
from trtd._api.daemons import Daemon
from trtd._causes import Cause
from trtd._core.view import GpuView, IncidentView, MemberView
from trtd._daemon import installation_watch, protocol
from trtd._findings import refusal
from trtd._host import builds

GPUS = (GpuView(index=0, id="a"),)
MEMBERS = (
    MemberView(host="head", role="head", pid=1, gpus=GPUS),
    MemberView(host="worker", role="worker", pid=1, gpus=GPUS),
    MemberView(host="gone", role="absent"),
    MemberView(host="spare", role="spare", pid=1),
)
NAMES = {"deployment": "chat", "spec": "chat.toml", "host": "head", "head": "head"}
SERVING = protocol.Status(state="serving", summary="", generation=1, members=MEMBERS, **NAMES)


class StandInMembers:
    """Answers for all members. A restart takes one question, and `mishap` befalls the worker."""

    def __init__(self, mishap=None):
        self.mishap, self.tickets, self.is_away = mishap, {}, False
        self.looks = 0

    def ask(self, request, _answer, host):
        if isinstance(request, protocol.RestartDaemon):
            self.tickets[host], self.is_away = request.ticket, True
            return request.ticket
        mishap = self.mishap if host == "worker" and host in self.tickets else None
        if self.is_away or mishap == "stays away":
            self.is_away = False
            raise refusal(Cause.HOST_ABSENT, "It does not answer.", "")
        return self._state(host, mishap) if request == protocol.GetDaemon() else self._seen(mishap)

    def _state(self, host, mishap):
        state = "pending" if mishap == "is slow" else "done"
        if mishap == "is undone":  # once it has said that it is done
            state, self.looks = "failed" if self.looks else "done", self.looks + 1
        upgrade = protocol.Upgrade(ticket=self.tickets.get(host, ""), state=state)
        upgrade = None if mishap == "loses its supervisor" else upgrade
        return protocol.DaemonState(pid=2, version="9", build="9", upgrade=upgrade)

    def _seen(self, mishap):
        heard = self.tickets.keys() - (
            {"worker"} if mishap in ("is not heard", "is undone") else set()
        )
        members = [msgspec.structs.replace(m, pid=2) if m.host in heard else m for m in MEMBERS]
        lost = IncidentView(generation=1, at=0, cause=Cause.HOST_LOST, host="worker", rank=None)
        incident = lost if mishap == "loses its ranks" else None
        return msgspec.structs.replace(SERVING, members=members, last_incident=incident)


def test_the_spare_is_first_the_head_last_and_an_absent_member_only_a_warning():
    members = StandInMembers()
    report = api.restart_daemons(Daemon(members, SERVING), None)
    assert list(members.tickets) == ["spare", "worker", "head"]
    assert [each.result for each in report.members] == ["absent", *["restarted"] * 3]
    assert [(each.severity, each.where) for each in report.findings] == [("warning", "gone")]
    assert report.succeeded


@pytest.mark.parametrize(
    ("mishap", "timeout", "words"),
    [
        ("stays away", None, "It does not answer."),
        ("is not heard", None, "do not hear each other"),
        ("is undone", None, "The old trtd, 9, runs on."),
        ("is slow", 0.5, "Gave up after 0.5 s."),
        ("loses its supervisor", None, "Something else has restarted this member"),
        ("loses its ranks", None, "Generation 1 has failed during this daemon's restart"),
    ],
)
def test_the_head_is_left_alone_if_the_worker(monkeypatch, mishap, timeout, words):
    pauses = []  # only these make time pass
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(polling, "time", clock)
    members = StandInMembers(mishap)
    report = api.restart_daemons(Daemon(members, SERVING), timeout)
    assert [each.result for each in report.members[1:]] == ["restarted", "failed", "untouched"]
    assert words in report.findings[0].message
    assert ("head" in members.tickets, report.succeeded) == (False, False)


def test_other_code_under_the_same_version_is_another_build(tmp_path, monkeypatch):
    package = shutil.copytree(Path(builds.__file__).parents[1], tmp_path / "trtd")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def warning():
        installed = builds.of_command(BIN / "trtd")
        return installation_watch.difference(builds.running(), installed, BIN / "trtd")

    assert warning() is None
    (package / "_sizes.py").write_text((package / "_sizes.py").read_text() + "\n")
    assert f"but {builds.VERSION} (build " in warning().message
    (package / "__init__.py").write_text("import a_missing_module")
    assert "cannot replace it: ModuleNotFoundError: No module named" in warning().message
