"""Chains of jobs on real folders, with a stand-in for Slurm's commands."""

import os
import time
from dataclasses import replace

import msgspec
import pytest

from tests.repositories import engine_repository
from tests.slurm.test_sbatch_options import SHOWN
from trtd._api.stop import stop_job
from trtd._core.persistent_state import PersistentState
from trtd._core.view import View
from trtd._daemon import records
from trtd._daemon.mesh_client import MeshClient
from trtd._findings import TrtdError, refusal
from trtd._host import folders
from trtd._mesh import keys
from trtd._slurm import chain, queue, rendezvous, renewer, service
from trtd._slurm import folder as job_folder
from trtd._slurm.allocation import Allocation
from trtd._slurm.folder import JobFolder
from trtd._slurm.job_client import JobClient
from trtd._slurm.predecessor import NotNeededError, Predecessor
from trtd._slurm.renewal_policy import Progress
from trtd._spec.reader import read_spec
from trtd._survey import snapshots

SERVING = View(state="serving", summary="", head="a")


class StandInSlurm:
    """Its jobs have five minutes, so that a successor is due at once."""

    def __init__(self, spec_path):
        self.spec_path, self.entries, self.env, self.loses_answer = spec_path, {}, {}, False

    def submit(self, *arguments, env):
        number, now = len(self.entries) + 1, time.time()
        times = {"started_at": now - 200, "ends_at": now + 100}
        command = " ".join(each for each in arguments if not each.startswith("--"))
        entry = queue.QueueEntry("PENDING", os.geteuid(), "me", "a", "", command=command, **times)
        self.entries[number], self.env[number] = entry, env
        if self.loses_answer:
            raise refusal("slurm-unavailable", "Socket timed out.", "")
        return number

    def set(self, number, state, reason=""):
        self.entries[number] = replace(self.entries[number], state=state, reason=reason)

    def states(self):
        return [each.state for each in self.entries.values()]

    def start(self, number=None, attempt=0):
        number = number or self.submit("/serve.sbatch", env={})
        self.set(number, "RUNNING")
        return Task(self, number, attempt)


class Task:
    """What the task of a job's only node does, without a daemon."""

    def __init__(self, slurm, number, attempt):
        self.folder = JobFolder.of(number, str(attempt))
        self.folder.make()
        env = slurm.env[number] | ({"SLURM_RESTART_COUNT": "1"} if attempt else {})
        self._before = Predecessor.of(self.folder, env)
        allocation = Allocation(job=number, attempt="", nodes=("a",), node="a", has_gpus=True)
        self.spec = rendezvous.agree(allocation, self.folder, slurm.spec_path, self._before).spec
        self.folder.key.unlink()  # so that nobody asks for its members
        self.state_file = folders.member_state(self.spec, "a") / records.STATE_FILE
        self.renewer = self.new_head()

    def new_head(self):
        return renewer.Renewer(self.spec, self.folder, "a", self._before)

    def serve(self):
        memory = PersistentState(served=(snapshots.read(self.spec).launch_config(),))
        records.write(self.state_file, records.State(version=1, incarnation=1, persistent=memory))
        return self.renewer.advance(SERVING)

    def end(self, state="stopped", **options):
        chain.conclude(self.folder, job_folder.ending("chat", state, "Why.", **options))
        self.renewer.leave(was_signalled=False)

    def findings(self):
        return self.folder.read(chain.PROGRESS, Progress).findings


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    engine_repository(tmp_path / "v1", tp=1)
    (tmp_path / "current").symlink_to("v1")
    (tmp_path / "tritonserver").touch(0o755)
    (spec := tmp_path / "chat.toml").write_text(
        'model_repository = "current/repository"\ntritonserver = "./tritonserver"\n'
        "renew = true\nport_base = 18000\n"
    )
    slurm = StandInSlurm(spec)
    monkeypatch.setenv("TRTD_JOBS_DIR", str(tmp_path / "jobs"))
    monkeypatch.setattr(renewer, "_QUEUE_SECONDS", 0)
    for name, stand_in in {
        "look_up": lambda number, *_: slurm.entries.get(number),
        "own_jobs": lambda: slurm.entries,
        "submit": slurm.submit,
        "cancel": lambda number: slurm.set(number, "CANCELLED"),
        "describe": lambda _: SHOWN,
        "batch_script": lambda _: b"#!/bin/sh\n",
    }.items():
        monkeypatch.setattr(queue, name, stand_in)
    return slurm


@pytest.fixture
def first(slurm):
    """A job that serves, and whose successor, job 2, is in the queue."""
    task = slurm.start()
    task.serve()
    assert slurm.states() == ["RUNNING", "PENDING"]
    return task


def test_a_job_that_has_not_served_submits_nothing(slurm):
    slurm.start().renewer.advance(View(state="backoff", summary="", head="a"))
    assert slurm.states() == ["RUNNING"]


def test_a_new_head_goes_on_with_the_same_successor(slurm, first):
    (first.folder.path / chain.PROGRESS).unlink()  # the last head died as it submitted
    first.new_head().advance(SERVING)
    assert (slurm.states(), service.status_of(JobClient(1)).job.successor) == (
        ["RUNNING", "PENDING"],
        2,
    )


def test_a_job_that_sbatch_made_in_spite_of_an_error_ends_as_it_starts(slurm):
    slurm.loses_answer, task = True, slurm.start()
    task.serve()
    assert "Socket timed out." in task.findings()[0].message
    slurm.loses_answer = False
    task.serve()
    with pytest.raises(NotNeededError, match="no longer counts"):
        slurm.start(2)
    assert slurm.start(3).spec.ports.health == 18104


def test_a_successor_submits_only_once_its_predecessor_has_gone(slurm, first):
    second = slurm.start(2)
    second.serve()
    first.end(passes_on=True)
    second.serve()
    assert len(slurm.entries) == 2
    slurm.set(1, "COMPLETED")
    second.serve()
    assert slurm.start(3).spec.ports == first.spec.ports


@pytest.mark.parametrize(
    ("state", "reason", "after"),
    [
        ("COMPLETING", "", "CANCELLED"),
        ("COMPLETING", "TimeLimit", "PENDING"),
        ("RUNNING", "", "PENDING"),
    ],
)
def test_a_signal_takes_the_successor_along_only_at_a_cancel(slurm, first, state, reason, after):
    slurm.set(1, state, reason)
    first.renewer.leave(was_signalled=True)
    assert slurm.entries[2].state == after


@pytest.mark.parametrize(
    ("state", "after"), [("stopped", "CANCELLED"), ("refused", "CANCELLED"), ("failed", "PENDING")]
)
def test_a_failure_leaves_the_service_to_the_successor(slurm, first, state, after):
    first.end(state)
    assert slurm.entries[2].state == after


@pytest.mark.parametrize(("state", "ends"), [("CANCELLED", True), ("NODE_FAIL", False)])
def test_a_successor_learns_from_slurm_how_a_killed_predecessor_ended(slurm, first, state, ends):
    second = slurm.start(2)
    slurm.set(1, state)
    endings = [second.renewer.advance(SERVING) for _ in range(2)]
    assert any(endings) is ends


def test_a_requeued_job_and_its_successor_never_both_go_on(slurm, first):
    again = slurm.start(1, attempt=1)
    assert slurm.entries[2].state == "CANCELLED"
    with pytest.raises(NotNeededError, match="requeued"):
        slurm.start(2)

    again.serve()
    again.end(passes_on=True)
    with pytest.raises(NotNeededError, match="left the service to job 3"):
        slurm.start(1, attempt=2)


def test_a_successor_inherits_the_revision_while_its_files_are_there(slurm, first, tmp_path):
    served = snapshots.read(first.spec).revision
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("nowhere")
    second = slurm.start(2)
    target = records.read(second.state_file, records.State).persistent.rolled_back
    assert (target.launch_config.revision, target.inherited) == (served, True)
    assert snapshots.find(second.spec, target.launch_config).spec.ports.http == 18100


def test_a_successor_says_so_if_it_serves_another_revision(slurm, first, tmp_path, monkeypatch):
    (tmp_path / "v1").rename(tmp_path / "gone")
    engine_repository(tmp_path / "v1", tp=1)
    with next((tmp_path / "v1").rglob("rank0.engine")).open("ab") as engine:
        engine.write(b"more")
    second, client = slurm.start(2), JobClient(2)
    assert not second.state_file.exists()
    status = msgspec.structs.replace(
        client.look()[1], revision=snapshots.read(second.spec).revision
    )
    monkeypatch.setattr(client, "look", lambda: (None, status))
    assert [each.cause for each in service.status_of(client).findings] == ["successor-revision"]


def test_a_successor_whose_ports_have_moved_is_refused(slurm, first):
    slurm.spec_path.write_text(slurm.spec_path.read_text().replace("18000", "19000"))
    with pytest.raises(TrtdError, match="port_base"):
        slurm.start(2)


def test_a_job_without_slurms_commands_says_that_it_cannot_renew(slurm, monkeypatch, tmp_path):
    task = slurm.start()
    monkeypatch.undo()
    monkeypatch.setenv("PATH", str(tmp_path))
    task.renewer.advance(View(state="loading", summary="", head="a"))
    assert [each.cause for each in task.findings()] == ["successor-not-submitted"]


def test_a_name_leads_to_the_job_that_serves_or_will(slurm, first):
    named = service.NamedJob("chat")
    assert named.number == 1
    first.end(passes_on=True)
    slurm.set(1, "COMPLETED")
    assert (named.look()[1].state, named.number) == ("waiting", 2)
    slurm.start(2).end("failed")
    slurm.set(2, "FAILED")
    assert service.find("chat") == 2
    with pytest.raises(TrtdError, match='No job of yours serves "chats"'):
        service.find("chats")


def test_a_name_is_ambiguous_only_between_chains(slurm, first):
    slurm.start(2)
    assert service.find("chat") == 1
    slurm.start()
    with pytest.raises(TrtdError, match=r"Several jobs serve .*: 1, 3"):
        service.find("chat")


@pytest.mark.parametrize("number", [1, 2])
def test_a_stop_of_either_job_ends_both(slurm, first, number):
    second = slurm.start(2)
    stop_job(JobClient(number), None, wait=False)
    for task in (first, second):
        assert not task.folder.read(job_folder.ENDING, job_folder.JobEnding).passes_on


def test_a_stop_of_a_job_that_has_ended_reaches_its_successor_but_no_stranger(slurm, first):
    first.end(passes_on=True)
    slurm.set(1, "COMPLETED")
    successor = slurm.entries[2]
    slurm.entries[2] = replace(successor, command="/other.sbatch")  # the id was used again
    stop_job(JobClient(1), None, wait=False)
    assert slurm.entries[2].state == "PENDING"
    slurm.entries[2] = successor
    stop_job(JobClient(1), None, wait=False)
    assert slurm.entries[2].state == "CANCELLED"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("", "needs a `port_base`"),
        ("port_base = 65400", "too high"),
        ("port_base = 9000\nhttp_port = 9103", "9103, which is also"),
        ('port_base = 9000\nrenew_args = ["-p", "gpu"]', "--NAME=VALUE"),
    ],
)
def test_a_spec_that_cannot_be_renewed_is_refused(tmp_path, keys, said):
    (spec := tmp_path / "s.toml").write_text(f'model_repository = "/m"\nrenew = true\n{keys}')
    with pytest.raises(TrtdError, match=said):
        read_spec(spec, may_await_job=True)


def test_a_reload_makes_a_successor_with_the_earlier_revision_stop(slurm, first, tmp_path):
    second = slurm.start(2)
    engine_repository(tmp_path / "v2", tp=1)
    with next((tmp_path / "v2").rglob("rank0.engine")).open("ab") as engine:
        engine.write(b"more")
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("v2")
    slurm.entries[1] = replace(slurm.entries[1], ends_at=time.time() + 3600)
    first.serve()
    assert "revision" in second.folder.read(job_folder.ENDING, job_folder.JobEnding).reason


def test_a_command_waits_for_the_key_that_a_leaving_task_has_taken(slurm, first, monkeypatch):
    first.folder.publish(job_folder.SIGNALLED, job_folder.ending("chat", "stopped", "Why."))
    monkeypatch.setattr(time, "sleep", lambda _: keys.write_new(first.folder.key))
    monkeypatch.setattr(MeshClient, "status", lambda _: SERVING)
    assert JobClient(1).look()[1] == SERVING
