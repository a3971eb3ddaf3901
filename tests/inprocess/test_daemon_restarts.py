"""A daemon is killed, and its successor carries on under the same ranks."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster import faults
from tests.cluster.loopback import causes, roles
from tests.cluster.updates import reload, undisturbed
from tests.hosts import waiting
from tests.inprocess.deployment import CURRENT, StandInVersions
from tests.inprocess.stand_in_ranks import StandInLaunch
from trtd._daemon import checkpoint_file, records, staging
from trtd._daemon.reload import Reloader
from trtd._daemon.store import Store
from trtd._mesh import keys


def restart(deployment, *hosts):
    deployment.kill_daemons(*hosts)
    deployment.start_successors(*hosts)


def all_back(deployment):
    pids = {host: daemon.pid for host, daemon in deployment.daemons.items()}
    return deployment.until(
        lambda status: {each["host"]: each["pid"] for each in status["members"]} == pids,
        "the status to show every daemon",
    )


def checkpoint_of(deployment, host):
    folder = Path(deployment.daemons[host].supervisor.inheritance["run_folder"])
    (path,) = checkpoint_file.every(folder)
    return path


def hold_on(monkeypatch, owner, name, host):
    """Make the first call on that host wait for ever. The list gets an item when it has come."""
    inner, held = getattr(owner, name), []

    async def call(*arguments):
        if CURRENT.get().host == host and not held:
            held.append(host)
            await asyncio.Event().wait()
        return await inner(*arguments)

    monkeypatch.setattr(owner, name, call)
    return held


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def test_no_request_fails_and_ready_stays_whichever_daemons_are_killed(deploy):
    deployment = deploy(ranks=2, spares=1).start()
    deployment.serving()
    status = all_back(deployment)
    head, worker, spare = deployment.hosts
    with undisturbed(deployment, status, deployment.ask(status)):
        for hosts in ([worker], [head], [spare], deployment.hosts):
            restart(deployment, *hosts)
            assert roles(all_back(deployment)) == {head: "head", worker: "worker", spare: "spare"}
    assert deployment.ranks.loads == 1


def test_a_successor_runs_on_the_spec_the_key_and_the_revision_that_were_in_use(deploy, tiny):
    deployment = deploy(ranks=2, spares=1)
    versions = StandInVersions(deployment, tiny)
    status, key_file = deployment.start().serving(), deployment.folder / "cluster.key"
    secret = keys.read(key_file).secret
    assert secret not in checkpoint_of(deployment, status["head"]).read_bytes()

    versions.point_at(versions.build("second"))
    deployment.spec.write_text("broken")
    keys.write_new(key_file, replace=True)
    with undisturbed(deployment, status, versions.old_answer):
        for hosts in (deployment.hosts[1:2], deployment.hosts):
            restart(deployment, *hosts)
            all_back(deployment)

    deployment.daemons[deployment.hosts[1]].kill()  # the spare, too, has kept the revision
    faults.recovery(deployment, status, versions.old_answer)
    deployment.write_spec()
    reload(deployment, "switched")
    assert deployment.ask(deployment.serving()) == versions.new_answer


def test_a_lone_host_keeps_its_revision_and_its_settings_for_it(deploy, tiny):
    deployment = deploy(ranks=1)
    versions = StandInVersions(deployment, tiny)
    status = deployment.start().serving()
    versions.point_at(deployment.folder / "nowhere")
    deployment.write_spec(tritonserver="/bin/false")
    restart(deployment, status["head"])
    all_back(deployment)
    deployment.kill_rank(status, 0)
    faults.recovery(deployment, status, versions.old_answer)


@pytest.mark.parametrize("place", [0, 1], ids=["head", "worker"])
def test_a_claim_and_a_load_go_on(deploy, monkeypatch, place):
    deployment = deploy(ranks=2)
    host, deployment.ranks.holds_loads = deployment.hosts[place], True
    held = hold_on(monkeypatch, StandInLaunch, "_prepare", host)
    deployment.start()
    waiting.until(lambda: held, "the claim")
    restart(deployment, host)

    loading = deployment.until(lambda s: s["ranks"] and all(r["pid"] for r in s["ranks"]), "ranks")
    restart(deployment, host)
    deployment.ranks.holds_loads = False
    status = deployment.serving()
    assert (status["ranks"], deployment.ranks.loads) == (loading["ranks"], 1)
    assert deployment.incidents() == []


def test_a_drain_and_a_stop_go_on_and_their_commands_with_them(deploy, background):
    deployment = deploy(ranks=2, spares=1).start()
    head, worker, spare = deployment.hosts
    deployment.until(lambda status: roles(status).get(spare) == "spare", "a spare")
    status, ranks = deployment.serving(), deployment.ranks

    def restart_in_the_drain(generation, *hosts):
        draining = f"Finishing the requests of generation {generation}"
        waiting.until(lambda: draining in deployment.log(head), "the drain")
        restart(deployment, *hosts)
        ranks.holds_drains = False

    ranks.holds_drains = True
    restarting = background(restart_in_the_drain, 1, *deployment.hosts)
    deployment.trtctl("drain", worker, deployment.spec)
    restarting.result()
    status = deployment.serving(after=status["generation"])
    assert [rank["host"] for rank in status["ranks"]] == [head, spare]

    ranks.holds_drains = True
    deployment.daemons[head].terminate()
    restart_in_the_drain(2, head)
    assert deployment.daemons[head].wait() == 0
    assert (ranks.drains, ranks.loads, deployment.incidents()) == (2, 2, [])


@pytest.mark.parametrize("killed", [0, 1], ids=["head", "worker"])
def test_a_reload_goes_on_from_its_checks(deploy, tiny, monkeypatch, background, killed):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    deployment.start().serving()
    versions.point_at(versions.build("second"))
    held = hold_on(monkeypatch, staging, "survey", deployment.hosts[1])

    def interfere():
        waiting.until(lambda: held, "the checks")
        restart(deployment, deployment.hosts[killed])

    interfering = background(interfere)
    reload(deployment, "switched")
    interfering.result()
    assert deployment.ask(deployment.serving()) == versions.new_answer
    assert (deployment.ranks.loads, deployment.incidents()) == (2, [])


def test_a_host_takes_up_a_new_key_that_the_daemon_before_it_has_staged(
    deploy, monkeypatch, background
):
    deployment = deploy(ranks=2).start()
    status, (head, worker) = deployment.serving(), deployment.hosts
    key_file = deployment.folder / "cluster.key"
    keys.write_new(key_file, replace=True)
    public, inner, may_end = keys.read(key_file).public.decode(), staging.survey, []
    stage_on, answered = Reloader._stage_on, []

    async def slow_on_the_head(*arguments):
        while CURRENT.get().host == head and not may_end:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return await inner(*arguments)

    async def noting_answers(reloader, host, ticket):
        answer = await stage_on(reloader, host, ticket)
        answered.append(host)
        return answer

    def saved(host):
        return checkpoint_file.read(checkpoint_of(deployment, host))

    def interfere():  # any sooner, and the head would have the successor read the files again
        waiting.until(lambda: worker in answered, "the worker's answer")
        restart(deployment, worker)
        may_end.append(True)

    monkeypatch.setattr(staging, "survey", slow_on_the_head)
    monkeypatch.setattr(Reloader, "_stage_on", noting_answers)
    incarnation = saved(worker).node.incarnation
    with undisturbed(deployment, status, deployment.ask(status)):
        interfering = background(interfere)
        reload(deployment, "applied")
        interfering.result()
        assert saved(head).key == saved(worker).key == public
        assert saved(worker).node.incarnation == incarnation
        key_file.unlink()
        restart(deployment, worker)
        all_back(deployment)
    assert deployment.ranks.loads == 1


def test_a_trial_goes_back_to_the_settings_that_served(deploy, tiny, background):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    deployment.start().serving()
    versions.point_at(versions.build("second"))
    (broken := deployment.folder / "tritonserver").write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    deployment.write_spec(tritonserver=str(broken))
    deployment.ranks.holds_loads = True

    def interfere():
        waiting.until(lambda: deployment.ranks.loads == 2, "the trial")
        restart(deployment, *deployment.hosts)
        deployment.ranks.holds_loads = False

    interfering = background(interfere)
    reload(deployment, "rolled-back")
    interfering.result()
    assert (deployment.ask(deployment.serving()), deployment.ranks.loads) == (
        versions.old_answer,
        3,
    )


@pytest.mark.parametrize("rank", [0, 1])
def test_a_death_while_the_daemon_is_away_is_reported_by_its_successor(deploy, rank):
    deployment = deploy(ranks=2).start()
    status, host = deployment.serving(), deployment.hosts[rank]
    answer = deployment.ask(status)
    deployment.kill_daemons(host)
    deployment.kill_rank(status, rank)
    deployment.start_successors(host)
    deployment.until(lambda s: (s["last_incident"] or {}).get("cause") == "rank-killed", "blame")
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("rank-killed", host, rank)


@pytest.mark.parametrize("place", [0, 1], ids=["head", "worker"])
def test_a_spare_takes_over_from_a_daemon_that_does_not_come_back(deploy, place):
    deployment = deploy(ranks=2, spares=1).start()
    status, host = deployment.serving(), deployment.hosts[place]
    answer = deployment.ask(status)
    deployment.kill_daemons(host)
    waiting.until(lambda: deployment.ranks.loads == 2, "the spare's launch")
    assert deployment.leftovers(status["generation"]) == []
    assert deployment.get(host, "/ready")[0] == 503

    deployment.start_successors(host)
    # A head's successor first shows the view that it has inherited.
    waiting.until(lambda: roles(all_back(deployment))[host] in ("spare", "waiting"), "a spare")
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("host-lost", host, None)


def test_an_unreadable_checkpoint_undoes_an_upgrade_and_after_a_crash_ends_the_ranks(deploy):
    deployment = deploy(ranks=2).start()
    status, worker = deployment.serving(), deployment.hosts[1]
    answer = deployment.ask(status)

    deployment.kill_daemons(worker)
    path = checkpoint_of(deployment, worker)
    readable = path.read_text()
    path.write_text(later := json.dumps({"version": checkpoint_file.VERSION + 1}))
    deployment.start_successors(worker, on_trial=True)
    assert deployment.daemons[worker].wait() != 0
    assert "daemon-not-resumed" in deployment.log(worker)
    assert path.read_text() == later
    path.write_text(readable)
    deployment.start_successors(worker)
    all_back(deployment)
    faults.assert_untouched(deployment, status, answer)

    deployment.kill_daemons(worker)
    path.write_text(readable[:100])
    deployment.start_successors(worker)
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("host-lost", worker, None)


def test_an_unreadable_state_undoes_an_upgrade_and_stays_as_it_is(deploy, tmp_path):
    deployment = deploy(ranks=1).start()
    host = deployment.serving()["head"]
    deployment.kill_daemons(host)
    (path,) = tmp_path.rglob(records.STATE_FILE)
    path.write_text(later := json.dumps({"version": 99}))
    deployment.start_successors(host, on_trial=True)
    assert deployment.daemons[host].wait() != 0
    assert "daemon-not-resumed" in deployment.log(host)
    assert (path.read_text(), len(deployment.leftovers())) == (later, 1)


def test_a_successor_does_not_wait_for_a_state_folder_that_hangs(deploy, monkeypatch):
    deployment = deploy(ranks=1).start()
    status, has_healed = deployment.serving(), threading.Event()
    host, answer = status["head"], deployment.ask(status)

    def served_settings():
        return checkpoint_file.read(checkpoint_of(deployment, host)).served_settings

    before = waiting.until(served_settings, "the settings that have served")
    monkeypatch.setattr(Store, "load", lambda *_, **__: has_healed.wait())
    try:
        restart(deployment, host)
        all_back(deployment)
        faults.assert_untouched(deployment, status, answer)
        assert served_settings() == before
    finally:
        has_healed.set()


def test_the_checkpoint_is_discarded_once_four_daemons_have_crashed_on_it(deploy):
    deployment = deploy(ranks=2).start()
    status, worker = deployment.serving(), deployment.hosts[1]
    answer = deployment.ask(status)
    deployment.kill_daemons(worker)
    deployment.start_successors(worker, crashes=3)
    all_back(deployment)
    faults.assert_untouched(deployment, status, answer)

    deployment.kill_daemons(worker)
    deployment.start_successors(worker, crashes=4)
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("host-lost", worker, None)
    assert "4 daemons in a row have crashed" in deployment.log(worker)


def test_a_checkpoint_that_cannot_be_written_is_a_warning_and_leaves_no_old_one(deploy, loop):
    deployment = deploy(ranks=1).start()
    status = deployment.serving()
    path = checkpoint_of(deployment, status["head"])
    obstacle = path.with_name(f"{path.name}.new")
    loop.call(obstacle.mkdir)  # between two writes, each of which has a draft of that name
    deployment.kill_rank(status, 0)
    deployment.serving(after=1)
    deployment.until(lambda status: "state-unwritable" in causes(status), "the warning")
    assert not path.exists()
    refused = deployment.attempt("restart-daemon", deployment.spec, "--timeout", "5")
    assert (refused.returncode, "was not restarted" in refused.stderr) == (1, True)
    obstacle.rmdir()
    deployment.until(lambda status: "state-unwritable" not in causes(status), "it to go")
    assert checkpoint_file.read(path).node.member.grant.generation.number == 2
