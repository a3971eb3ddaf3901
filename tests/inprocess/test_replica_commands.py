"""What an operator sees of replicas: the commands, the metrics and the daemons' logs."""

import json
import socket

import pytest

from tests.cluster.loopback import causes, metrics, roles
from tests.cluster.updates import finding, refusal, reload
from tests.inprocess.deployment import StandInVersions
from tests.inprocess.replicas import QUICK, trtctl_wait, until_metric
from tests.inprocess.stand_in_ranks import break_model
from trtd._api import daemons, rollouts
from trtd._api.logs import LogCursor, LogReader
from trtd._core.head import heartbeats
from trtd._daemon import protocol


def column(status, field):
    return [each[field] for each in status["replicas"]]


def kill(deployment, status, replica):
    """Kill its last rank, and return the status once it serves again."""
    before = status["replicas"][replica - 1]
    deployment.kill_rank(before, len(before["ranks"]) - 1)
    deployment.until(
        lambda now: now["replicas"][replica - 1]["generation"] > before["generation"],
        "its next generation",
    )
    return trtctl_wait(deployment)


def test_a_spec_without_replicas_lists_one_and_has_none_of_their_metrics(deploy):
    deployment = deploy(ranks=2).start()
    status = deployment.serving()
    (only,) = status["replicas"]
    shared = ("state", "generation", "revision", "head", "endpoints", "ranks")
    assert [only[field] for field in shared] == [status[field] for field in shared]
    assert (only["hosts"], status["ready_replicas"]) == (deployment.hosts, 1)
    assert "REPLICA" not in deployment.trtctl("status")
    names = {key[0] for key in metrics(deployment, status["head"])}
    assert not [name for name in names if "replica" in name or "roll" in name or "leader" in name]
    assert "log-missing" in refusal(deployment, "logs", "--replica", "2")


def test_a_fault_is_told_by_replica(deploy):
    deployment = deploy(ranks=2, size=4, replicas=2, **QUICK).start()
    status = trtctl_wait(deployment)
    assert column(status, "hosts") == [deployment.hosts[:2], deployment.hosts[2:]]
    assert column(status, "generation") == [1, 1]
    status = kill(deployment, status, 2)
    assert status["generation"] == 1  # the old fields are those of replica 1
    assert "generation 1 of replica 2: rank-killed" in deployment.trtctl("status")
    status = kill(deployment, status, 1)

    assert [(each["replica"], each["generation"]) for each in deployment.incidents()] == [
        (2, 1),
        (1, 1),
    ]
    assert deployment.trtctl("incidents", "--replica", "2").splitlines()[1].split()[:2] == [
        "2",
        "1",
    ]
    assert "replica-ambiguous" in deployment.attempt("incidents", "1").stderr
    assert "Generation 1 of replica 2 failed" in deployment.trtctl(
        "incidents", "1", "--replica", "2"
    )
    explained = deployment.attempt("explain", "--incident", "--replica", "2").stdout
    assert "generation 1 of replica 2, rank 1" in explained

    for host in deployment.hosts:
        until_metric(deployment, host, "trtd_restarts_total", "rank-killed", value=2)
        seen = metrics(deployment, host)
        assert seen["trtd_replica_restarts_total", "rank-killed", "2"] == 1
        assert seen["trtd_replica_restarts_total", "host-lost", "2"] == 0
        assert seen["trtd_replicas_wanted",] == 2
        assert seen["trtd_ready",] == (host in column(status, "head"))
        assert seen["trtd_leader",] == (host == status["leader"])
    second = status["replicas"][1]
    assert metrics(deployment, second["head"])["trtd_replica_recovery_seconds", "load", "2"] > 0
    log = deployment.log(second["head"])
    assert "Replica 2: Serving generation 1" in log
    assert f"Replica 2: Serving generation {second['generation']}" in log


def test_a_replica_that_keeps_failing_ends_a_wait_that_fails_fast_and_can_be_retried(deploy):
    deployment = deploy(ranks=1, size=2, replicas=2, restart_budget=2, **QUICK)
    deployment.ranks.damaged_hosts.add(deployment.hosts[1])
    deployment.start()
    done = deployment.attempt("wait", "--fail-fast", "--timeout", "120")
    assert (done.returncode, "launches of replica 2 in a row" in done.stderr) == (1, True), done
    deployment.trtctl("wait", "--replicas", "1")
    deployment.until(lambda status: column(status, "state") == ["serving", "backoff"], "a back-off")
    shown = deployment.trtctl("status")
    assert "Serving with 1 of 2 replicas." in shown
    assert "or now with `trtctl retry`" in shown
    until_metric(deployment, deployment.hosts[0], "trtd_replica_state", "2", "backoff", value=1)

    assert rollouts.interruption(daemons.connect(None)) == []  # a rollout would wait instead

    deployment.ranks.damaged_hosts.clear()
    assert deployment.trtctl("retry") == "The back-off of replica 2 has ended.\n"
    assert trtctl_wait(deployment, "--timeout", "20")["ready_replicas"] == 2


@pytest.mark.parametrize("spares", [0, 1])
def test_the_commands_follow_a_rollout_to_its_end(deploy, tiny, spares):
    deployment = deploy(ranks=1, size=2 + spares)
    versions = StandInVersions(deployment, tiny)
    deployment.write_spec(replicas=2, **QUICK)
    first = trtctl_wait(deployment.start())

    versions.point_at(versions.build("second", tp=1))
    assert "one at a time" in deployment.trtctl("reload", "--dry-run")
    done = deployment.attempt("reload")
    assert (done.returncode, done.stderr) == (0, "")
    assert "0 of 2 done" in done.stdout
    assert "1 of 2 done" in done.stdout
    second = deployment.status()
    assert [deployment.ask(each) for each in second["replicas"]] == [versions.new_answer] * 2

    assert "Replacing the replicas: 1 of 2 done" in deployment.trtctl("restart")
    third = deployment.status()
    assert (third["rollout"], column(third, "state")) == (None, ["serving"] * 2)
    assert min(column(third, "generation")) > max(column(second, "generation"))

    break_model((broken := versions.build("broken", tp=1)) / "repository", "no good")
    versions.point_at(broken)
    done = deployment.attempt("reload")
    assert (done.returncode, "the rollout has gone back" in done.stderr) == (1, True), done
    assert column(deployment.status(), "revision") == column(second, "revision")
    assert spares or f"Going back to revision {second['revision']}" in done.stdout
    assert "no good" in deployment.trtctl("incidents", "show")
    until_metric(deployment, deployment.hosts[-1], "trtd_rolled_back", value=1)

    assert "Going back" not in deployment.trtctl("restart")

    assert f"Going back to revision {first['revision']}: 1 of 2 done" in deployment.trtctl(
        "rollback"
    )
    assert column(deployment.status(), "revision") == column(first, "revision")
    until_metric(deployment, deployment.hosts[-1], "trtd_rollout_state", "none", value=1)


def test_a_restart_whose_launch_fails_leaves_the_replicas_and_shows_as_stuck(deploy):
    deployment = deploy(ranks=1, size=3, replicas=2, **QUICK).start()
    before = trtctl_wait(deployment)
    deployment.ranks.damaged_hosts.update(deployment.hosts)
    done = deployment.attempt("restart")
    assert (done.returncode, "The launch of replica 1 has failed" in done.stderr) == (1, True), done
    until_metric(deployment, before["leader"], "trtd_rollout_state", "stuck", value=1)
    assert "rollout-held" in refusal(deployment, "wait", "--rollout")

    deployment.ranks.damaged_hosts.clear()
    deployment.until(lambda status: status["rollout"] is None, "the rollout to go on and end")
    assert min(column(trtctl_wait(deployment), "generation")) > 1


def test_a_change_says_first_that_it_will_interrupt_the_only_replica(deploy, tiny):
    deployment = deploy(ranks=1, size=2)
    versions = StandInVersions(deployment, tiny)
    deployment.write_spec(replicas=1, **QUICK)
    trtctl_wait(deployment.start())
    assert deployment.attempt("restart").stderr == ""

    (spare,) = [each["host"] for each in deployment.status()["members"] if each["role"] == "spare"]
    deployment.trtctl("drain", spare)
    assert "rollout-interrupts" in causes(json.loads(deployment.trtctl("restart", "--json")))
    assert reload(deployment, "unchanged")["findings"] == []
    versions.point_at(versions.build("second", tp=1))
    assert finding(reload(deployment, "switched", "--dry-run"), "rollout-interrupts")
    assert deployment.attempt("reload").stderr.startswith("warning: Only one replica serves")


def test_a_spare_that_has_become_unfit_unnoticed_is_no_reason_to_give_no_warning(deploy):
    deployment = deploy(ranks=1, size=2, replicas=1, **QUICK).start()
    trtctl_wait(deployment)
    spare = deployment.hosts[1]
    deployment.until(lambda status: roles(status)[spare] == "spare", "a spare")
    with socket.create_server((spare, deployment.port_base)):
        assert "rollout-interrupts" in deployment.attempt("restart", "--no-wait").stderr


def test_commands_right_after_the_leaders_death_go_to_the_next_leader(deploy):
    deployment = deploy(ranks=1, size=5, replicas=1, **QUICK).start()
    trtctl_wait(deployment)
    last = deployment.hosts[-1]
    for host in deployment.hosts[2::-1]:  # so that the replica is where no leader will die
        deployment.trtctl("drain", host)
    for command in (["restart"], ["reload"], ["drain", last]):
        leader = trtctl_wait(deployment, "--rollout")["leader"]
        deployment.daemons[leader].kill()
        deployment.trtctl(*command)
        assert deployment.status()["leader"] not in (None, leader)
    assert column(trtctl_wait(deployment, "--rollout"), "hosts") == [[deployment.hosts[-2]]]


def test_a_reload_waits_for_a_new_count(deploy):
    deployment = deploy(ranks=1, size=3, replicas=1, **QUICK).start()
    (kept,) = trtctl_wait(deployment)["replicas"]
    deployment.write_spec(replicas=4, **QUICK)
    assert finding(reload(deployment, "applied"), "too-few-replicas")
    assert column(deployment.status(), "state") == ["serving"] * 3 + ["waiting"]
    done = deployment.attempt("wait", "--timeout", "1", "--json")
    assert (done.returncode, done.stderr.count("only 3 of 4 replicas. This waits until")) == (1, 1)
    assert "give `--replicas 3`" in done.stderr
    assert deployment.attempt("wait", "--replicas", "3").stderr == ""

    deployment.write_spec(replicas=1, **QUICK)
    reload(deployment, "applied")
    assert deployment.status()["replicas"] == [kept]
    assert len(deployment.leftovers()) == 1


def test_logs_are_read_by_replica_and_followed_through_a_replacement(deploy):
    deployment = deploy(ranks=1, size=3, replicas=2, **QUICK).start()

    def say(entry, line):
        folder = deployment.ranks.find(entry, 0).launch.log_folder
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "rank0.log").open("a") as log:
            print(line, file=log)

    first, old = trtctl_wait(deployment)["replicas"]
    say(first, "one")
    say(old, "two")
    assert deployment.trtctl("logs") == "one\n"
    line = json.loads(deployment.trtctl("logs", "--replica", "2", "--json"))
    assert (line["replica"], line["host"], line["line"]) == (2, old["head"], "two")
    assert "log-missing" in refusal(deployment, "logs", "--replica", "3")

    reader = LogReader(str(deployment.spec), "output", 0, None, 2)
    assert reader.read() == ["two"]
    news = filter(None, reader.follow())
    deployment.ranks.holds_loads = True
    deployment.trtctl("drain", old["head"], "--no-wait")
    status = deployment.until(
        lambda now: len(now["replicas"]) == 3 and now["replicas"][2]["ranks"][0]["pid"], "its load"
    )
    new = status["replicas"][2]
    say(new, "loading")
    assert next(news) == LogCursor(new["head"], new["generation"])
    assert next(news) == ["loading"]
    say(old, "still serving")
    assert (next(news).host, next(news)) == (old["head"], ["still serving"])

    deployment.ranks.holds_loads = False
    trtctl_wait(deployment, "--rollout")
    assert deployment.trtctl("logs", "--replica", "2") == "loading\n"
    assert deployment.trtctl("logs", "--replica", "2", "-g", "1") == "two\nstill serving\n"


def test_a_member_with_only_an_outline_shows_all_and_exports_nothing_false(deploy, monkeypatch):
    monkeypatch.setattr(heartbeats, "FEW_HOSTS", 1)
    deployment = deploy(ranks=1, size=3, replicas=2, **QUICK).start()
    status = kill(deployment, trtctl_wait(deployment), 2)
    leader, head, spare = deployment.hosts
    assert (status["leader"], column(status, "head")) == (leader, [leader, head])

    told = daemons.connect(None).client.ask(protocol.GetStatus(), protocol.Status, spare)
    assert (told.host, len(told.replicas), len(told.members)) == (spare, 2, 3)
    for host, known in ((leader, {"1", "2"}), (head, {"2"}), (spare, set())):
        until_metric(deployment, host, "trtd_replicas_ready", value=2)
        seen = metrics(deployment, host)
        assert {key[1] for key in seen if key[0] == "trtd_replica_state"} == known
        assert seen.get(("trtd_members", "absent")) == (0 if host == leader else None)
        assert seen["trtd_restarts_total", "rank-killed"] == 1
        assert seen["trtd_ready",] == (host != spare)
