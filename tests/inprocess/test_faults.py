"""What the daemons make of deaths, hangs and lost hosts, with the timeouts as shipped."""

import json

import pytest

from tests.cluster import faults
from tests.cluster.loopback import causes, metrics, roles
from tests.cluster.updates import finding, refusal
from tests.hosts import waiting
from tests.inprocess.stand_in_ranks import answer_of


def test_a_host_that_fails_two_launches_is_set_aside_and_spares_are_checked(deploy):
    deployment = deploy(ranks=2, spares=1)
    head, worker, spare = deployment.hosts
    status = deployment.start().serving()
    assert [rank["host"] for rank in status["ranks"]] == [head, worker]

    deployment.ranks.damaged_hosts.add(worker)
    deployment.kill_rank(status, 1)
    status = deployment.serving(after=1)
    assert (status["generation"], roles(status)[worker]) == (4, "waiting")
    assert finding(status, "host-set-aside")["where"] == worker
    assert deployment.ask(status) == answer_of(deployment.repository.parent)
    assert refusal(deployment, "drain", spare) == {"no-spare"}

    deployment.trtctl("resume", worker, deployment.spec)
    assert "host-set-aside" not in causes(deployment.status())
    deployment.until(lambda status: roles(status)[worker] == "spare", "it to be a spare again")

    engine = deployment.repository.parent / "engine"
    engine.rename(engine.with_name("gone"))
    deployment.attempt("check", deployment.spec)  # spares are surveyed now, and not only in time
    status = deployment.until(lambda status: "spare-unfit" in causes(status), "the spare to tell")
    assert (status["state"], roles(status)[worker]) == ("serving", "waiting")
    seen = metrics(deployment, head)
    assert (seen["trtd_members", "spare"], seen["trtd_findings", "spare-unfit", "warning"]) == (
        0,
        1,
    )


def test_every_member_shows_the_same_incidents_after_a_head_returns(deploy):
    deployment = deploy(ranks=2, spares=1)
    head = deployment.hosts[0]
    status = deployment.start().serving()
    deployment.daemons[head].kill()
    deployment.kill_rank(deployment.serving(after=status["generation"]), 1)
    deployment.serving(after=2)
    before = deployment.incidents()
    assert [faults.verdict(each)[:2] for each in before] == [
        *(("host-lost", head), ("rank-killed", deployment.hosts[2]))
    ]

    def kept(host):
        files = sorted((deployment.state_folder(host) / "incidents").glob("*.json"))
        return [json.loads(path.read_text())["incident"]["fault"] for path in files]

    deployment.start(head)
    waiting.until(lambda: kept(head) == kept(deployment.hosts[1]), "it to catch up")
    assert deployment.incidents() == before


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_death_is_blamed_on_its_rank_and_not_on_those_that_end_with_it(deploy, rank):
    deployment = deploy(ranks=3).start()
    status = deployment.serving()
    answer = deployment.ask(status)
    deployment.kill_rank(status, rank)
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("rank-killed", deployment.hosts[rank], rank)


@pytest.mark.parametrize("place", [0, 1], ids=["head", "worker"])
def test_a_spare_takes_the_place_of_a_host_that_is_lost(deploy, place):
    deployment = deploy(ranks=2, spares=1).start()
    status, lost = deployment.serving(), deployment.hosts[place]
    answer = deployment.ask(status)
    deployment.daemons[lost].kill()
    status, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("host-lost", lost, None)
    assert {rank["host"] for rank in status["ranks"]} == set(deployment.hosts) - {lost}


def test_a_hang_ends_readiness_first_and_then_the_generation(deploy):
    deployment = deploy(ranks=2).start()
    status = deployment.serving()
    answer = deployment.ask(status)
    deployment.ranks.is_hung = True
    _, incident = faults.recovery(deployment, status, answer)
    assert incident["cause"] == "inference-hang"
    log = deployment.log(status["head"])
    assert log.index("No token comes") < log.index("which has failed")


def test_a_load_that_never_ends_is_tried_again(deploy):
    deployment = deploy(ranks=2, load_timeout=10)
    deployment.ranks.holds_loads = True
    deployment.start().until(lambda status: status["generation"] > 1, "a second load")
    deployment.ranks.holds_loads = False
    assert deployment.ask(deployment.serving()) == answer_of(deployment.repository.parent)
    assert {each["cause"] for each in deployment.incidents()} == {"load-timeout"}
