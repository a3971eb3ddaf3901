"""Real daemons run the copies of replicas: their ports, their checkpoints and their files."""

from pathlib import Path

from tests.cluster.loopback import causes
from tests.cluster.updates import finding, reload, undisturbed
from tests.hosts import waiting
from tests.inprocess.deployment import StandInVersions
from tests.inprocess.replicas import QUICK, all_serving, pids, ready_slots
from trtd._daemon import checkpoint_file
from trtd._host import heap


def test_one_host_runs_several_replicas_each_on_its_own_ports(deploy, tiny):
    deployment = deploy(ranks=2, size=1)
    versions = StandInVersions(deployment, tiny)
    keys = {"replicas": 2, "declared_gpus": [f"{deployment.port_base}-{n}" for n in range(6)]}
    deployment.write_spec(**keys, **QUICK)
    status = all_serving(deployment.start(), 2)
    (host,) = deployment.hosts
    assert (ready_slots(deployment, host), deployment.get(host, "/ready")[0]) == ([0, 1], 200)
    assert len({each["endpoints"]["http"] for each in status["replicas"]}) == 2
    assert {deployment.ask(each) for each in status["replicas"]} == {versions.old_answer}
    assert not causes(status)

    versions.point_at(versions.build("second"))
    reload(deployment, "switched")
    status = all_serving(deployment, 2)
    assert {deployment.ask(each) for each in status["replicas"]} == {versions.new_answer}
    assert (ready_slots(deployment, host), deployment.ranks.loads) == ([0, 2], 4)
    run_folder = Path(deployment.daemons[host].supervisor.inheritance["run_folder"])
    assert len(checkpoint_file.every(run_folder)) == 3  # the member's, and one for each copy
    assert (deployment.stop(), deployment.leftovers()) == ([0], [])


def test_copies_outlive_their_daemons_also_in_a_rollout(deploy, tiny):
    deployment = deploy(ranks=2, size=6)
    versions = StandInVersions(deployment, tiny)
    deployment.write_spec(replicas=2, **QUICK)
    before = all_serving(deployment.start(), 2)
    for hosts in ([before["leader"]], deployment.hosts):
        deployment.kill_daemons(*hosts)
        deployment.start_successors(*hosts)
        new = [each.pid for each in deployment.daemons.values()]
        after = all_serving(
            deployment, 2, lambda s, new=new: [m["pid"] for m in s["members"]] == new
        )
        assert pids(after) == pids(before)

    versions.point_at(versions.build("second"))
    deployment.ranks.holds_loads = True
    assert deployment.attempt("reload", deployment.spec, "--timeout", "1").returncode == 1
    deployment.until(lambda _: deployment.ranks.loads == 3, "the first new copy to load")
    deployment.kill_daemons(*deployment.hosts)
    deployment.start_successors(*deployment.hosts)
    deployment.ranks.holds_loads = False
    status = all_serving(deployment, 2, lambda status: status["revision"] != before["revision"])
    assert {deployment.ask(each) for each in status["replicas"]} == {versions.new_answer}
    assert (deployment.ranks.loads, deployment.incidents()) == (4, [])


def test_a_spare_takes_over_from_the_leader_with_a_timeout_that_a_reload_has_set(deploy):
    deployment = deploy(ranks=2, size=5, replicas=2, host_timeout=600).start()
    before = all_serving(deployment, 2)
    deployment.write_spec(replicas=2, host_timeout=3)
    reload(deployment, "applied")
    deployment.daemons[before["leader"]].kill()
    status = all_serving(deployment, 2, lambda status: pids(status) != pids(before))
    assert status["replicas"][1] == before["replicas"][1]
    assert status["replicas"][0]["hosts"] == [deployment.hosts[1], deployment.hosts[4]]
    (incident,) = deployment.incidents()
    assert (incident["replica"], incident["host"]) == (1, before["leader"])


def test_a_reload_that_adds_the_key_makes_the_gang_the_first_replica(deploy):
    deployment = deploy(ranks=2, size=5).start()
    before = deployment.until(lambda s: s["state"] == "serving" and len(s["members"]) == 5, "all")
    with undisturbed(deployment, before, deployment.ask(before)):
        deployment.write_spec(replicas=2)
        reload(deployment, "applied")
        all_serving(deployment, 2)
        deployment.kill_daemons(*deployment.hosts)
        deployment.start_successors(*deployment.hosts)
        status = all_serving(deployment, 2)
    assert (pids(status)[:2], deployment.ranks.loads) == (pids(before), 2)

    deployment.write_spec()
    assert finding(reload(deployment, "refused"), "reload-needs-restart")


def test_the_first_replica_is_relaunched_and_replaced_like_any_other(deploy, tiny):
    deployment = deploy(ranks=2, size=4)
    versions = StandInVersions(deployment, tiny)
    before = deployment.start().serving()
    deployment.write_spec(replicas=1, **QUICK)
    reload(deployment, "applied")
    deployment.kill_rank(before, 1)
    status = all_serving(deployment, 1, lambda status: status["generation"] == 2)
    assert [(each["replica"], each["cause"]) for each in deployment.incidents()] == [
        (1, "rank-killed")
    ]
    versions.point_at(versions.build("second"))
    reload(deployment, "switched")
    status = all_serving(deployment, 1)
    assert (deployment.ask(status), deployment.ranks.loads) == (versions.new_answer, 3)


def test_one_reload_adds_the_key_and_rolls_out_a_revision(deploy, tiny):
    deployment = deploy(ranks=2, size=4)
    versions = StandInVersions(deployment, tiny)
    deployment.start().serving()
    versions.point_at(versions.build("second"))
    deployment.write_spec(replicas=1, **QUICK)
    reload(deployment, "switched")
    status = all_serving(deployment, 1)
    assert (deployment.ask(status), status["head"]) == (versions.new_answer, deployment.hosts[2])
    assert (deployment.ranks.loads, deployment.ranks.drains, deployment.incidents()) == (2, 1, [])


def test_a_drain_whose_new_copy_keeps_failing_says_so_and_leaves_the_old_one(deploy):
    deployment = deploy(ranks=1, size=2, replicas=1).start()
    before = all_serving(deployment, 1)
    deployment.ranks.damaged_hosts = {deployment.hosts[1]}
    drain = deployment.attempt("drain", before["head"], deployment.spec, "--timeout", "40")
    assert (drain.returncode, "launches of replica 1 in a row" in drain.stderr) == (1, True)
    assert pids(before)[0] in [rank.pid for rank in deployment.ranks.running()]


def test_one_reload_changes_the_size_a_port_the_hosts_and_the_key(deploy, tiny):
    deployment = deploy(ranks=2, size=5)
    versions = StandInVersions(deployment, tiny)
    *staying, dropped = deployment.hosts
    deployment.write_spec(replicas=2, **QUICK)
    all_serving(deployment.start(), 2, lambda status: all(m["pid"] for m in status["members"]))

    versions.point_at(versions.build("smaller", tp=1))
    deployment.trtctl("keygen", "--force", deployment.folder / "cluster.key")
    port = deployment.port_base + 95
    deployment.write_spec(replicas=3, hosts=staying, http_port=port, **QUICK)
    reload(deployment, "switched")
    status = all_serving(deployment, 3)
    assert {each["endpoints"]["http"].split(":")[1] for each in status["replicas"]} == {str(port)}
    assert (len(pids(status)), deployment.ranks.loads, deployment.incidents()) == (3, 5, [])
    assert deployment.daemons[dropped].wait(waiting.TIMEOUT) == 0


def test_a_reload_that_adds_the_key_says_that_its_revision_will_interrupt(deploy, tiny):
    deployment = deploy(ranks=2, size=2)
    versions = StandInVersions(deployment, tiny)
    deployment.start().serving()
    versions.point_at(versions.build("second"))
    deployment.write_spec(replicas=1, **QUICK)
    assert finding(reload(deployment, "switched", "--dry-run"), "rollout-interrupts")
    assert finding(reload(deployment, "switched"), "rollout-interrupts")


def test_a_daemon_gives_memory_back_after_the_launch_of_any_replica(deploy, monkeypatch):
    deployment, after_loads = deploy(ranks=2, size=1), []
    monkeypatch.setattr(heap, "give_back", lambda: after_loads.append(deployment.ranks.loads))
    gpus = [f"{deployment.port_base}-{n}" for n in range(4)]
    deployment.write_spec(replicas=2, declared_gpus=gpus, **QUICK)
    status = all_serving(deployment.start(), 2)
    deployment.until(lambda _: 2 in after_loads, "the memory of the first launches")
    deployment.kill_rank(status["replicas"][1], 1)
    deployment.until(lambda _: 3 in after_loads, "the memory of the second replica's relaunch")


def test_a_daemon_gives_memory_back_after_a_reload_that_launches_nothing(deploy, monkeypatch):
    calls = []
    monkeypatch.setattr(heap, "give_back", lambda: calls.append(None))
    deployment = deploy(ranks=1).start()
    deployment.until(lambda _: calls, "the launch's memory")
    deployment.write_spec(load_timeout=999)
    reload(deployment, "applied")
    deployment.until(lambda _: len(calls) > 1, "the reload's memory")
