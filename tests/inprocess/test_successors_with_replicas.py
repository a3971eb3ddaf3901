"""Successors and upgrades of daemons that run the copies of replicas."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.updates import reload, undisturbed
from tests.hosts import waiting
from tests.inprocess.deployment import CURRENT
from tests.inprocess.replicas import QUICK, all_serving, pids, ready_slots
from tests.supervisor.support import polling
from trtd._causes import Cause
from trtd._daemon import checkpoint_file, successor
from trtd._daemon.copies import CopyShell
from trtd._daemon.supervisor import Supervisor
from trtd._findings import Finding, TrtdError


def two_on_one_host(deploy):
    deployment = deploy(ranks=1, size=1)
    gpus = [f"{deployment.port_base}-{n}" for n in range(2)]
    deployment.write_spec(replicas=2, declared_gpus=gpus, **QUICK)
    return deployment, all_serving(deployment.start(), 2)


def before_each_copy_resumes(monkeypatch, work):
    resume = successor.resume

    async def after_work(shell, tasks):
        if isinstance(shell, CopyShell):
            await work()
        await resume(shell, tasks)

    monkeypatch.setattr(successor, "resume", after_work)


@pytest.mark.parametrize("step", ["__init__", "resume"])
def test_an_upgrade_is_undone_if_a_copy_cannot_carry_on(deploy, monkeypatch, step):
    def fail(*_):
        raise TrtdError(Finding(cause=Cause.KEEPER_UNREADABLE, message="Planted.", remedy=""))

    async def fail_later(*_):
        await asyncio.sleep(0.5)
        fail()

    deployment, before = two_on_one_host(deploy)
    (host,) = deployment.hosts
    deployment.kill_daemons(host)
    with monkeypatch.context() as patch:
        if step == "resume":
            before_each_copy_resumes(patch, fail_later)
        else:
            patch.setattr(CopyShell, step, fail)
        deployment.start_successors(host, on_trial=True)
        assert deployment.daemons[host].wait() != 0
    deployment.start_successors(host)
    assert (pids(all_serving(deployment, 2)), ready_slots(deployment, host)) == (
        pids(before),
        [0, 1],
    )


def test_a_successor_calls_only_those_slots_ready_whose_ranks_it_has_found(deploy, monkeypatch):
    deployment, before = two_on_one_host(deploy)
    (host,), told, ping = deployment.hosts, [], Supervisor.ping

    def note(supervisor, status, *, verdicts=None, **more):
        told.extend([(verdicts["/ready/0"][0], verdicts["/ready/1"][0])] if verdicts else [])
        ping(supervisor, status, verdicts=verdicts, **more)

    deployment.kill_daemons(host)
    deployment.ranks.holds_loads = True
    deployment._loop.call(deployment.ranks.find(before["replicas"][1], 0).launch.vanish)
    monkeypatch.setattr(Supervisor, "ping", note)
    before_each_copy_resumes(monkeypatch, lambda: asyncio.sleep(0.5))
    deployment.start_successors(host)
    waiting.until(lambda: deployment.ranks.loads == 3, "the next launch")
    assert set(told) == {(True, False)}


def test_the_gang_outlives_a_daemon_that_dies_as_it_makes_it_the_first_replica(deploy, monkeypatch):
    deployment = deploy(ranks=2, size=2).start()
    before, worker, write = deployment.serving(), deployment.hosts[1], checkpoint_file.write
    dead = []

    def die_after_the_first_half(path, saved):
        daemon = CURRENT.get()
        if daemon not in dead:
            write(path, saved)
        if not dead and daemon.host == worker and (saved.spec.replicas or saved.spec.copy):
            dead.append(daemon)

    monkeypatch.setattr(checkpoint_file, "write", die_after_the_first_half)
    with undisturbed(deployment, before, deployment.ask(before)):
        deployment.write_spec(replicas=1)
        reload(deployment, "applied")
        waiting.until(lambda: dead, "the worker to take up the spec")
        deployment.kill_daemons(worker)
        deployment.start_successors(worker)
        pid = deployment.daemons[worker].pid
        all_serving(deployment, 1, lambda status: status["members"][1]["pid"] == pid)
    deployment.kill_rank(before, 1)
    all_serving(deployment, 1, lambda status: status["generation"] == 2)
    assert [each["cause"] for each in deployment.incidents()] == ["rank-killed"]


def test_restart_daemon_takes_the_leader_last_and_leaves_every_replica_serving(deploy):
    deployment = deploy(ranks=2, size=5, replicas=2, **QUICK).start()
    before = all_serving(deployment, 2, lambda status: all(m["pid"] for m in status["members"]))
    leader, worker, head, other_worker, spare = deployment.hosts
    turns = [spare, worker, other_worker, head, leader]

    def be_the_supervisors():
        for host in turns:
            assert deployment.daemons[host].wait() == 0
            deployment.start_successors(host, on_trial=True)

    def readiness():
        return [deployment.get(host, "/ready")[0] for host in (leader, head)]

    with ThreadPoolExecutor() as pool, polling(readiness, 0.05) as answers:
        supervising = pool.submit(be_the_supervisors)
        done = deployment.attempt("restart-daemon", deployment.spec, "--json")
        supervising.result()
    results = [(each["host"], each["result"]) for each in json.loads(done.stdout)["members"]]
    assert results == [(host, "restarted") for host in turns]
    assert set(map(tuple, answers)) == {(200, 200)}
    assert (pids(all_serving(deployment, 2)), deployment.ranks.loads) == (pids(before), 2)
