"""What follows a failure, by its cause: back-off, waiting, quarantine or refusal."""

import pytest

from tests.core.support import blamed, causes, serving, until_launch, until_state
from tests.simulation.job import finding
from tests.simulation.world import World
from trtd._core import events
from trtd._core.config import CLAIM_TIMEOUT, SETTLE_TIME, TEARDOWN_TIMEOUT
from trtd._findings import Finding
from trtd._spec.schema import Restarts, Timeouts


def crash_loop(failures, hosts=3, **options):
    """A model that crashes at each start, during the back-off after so many failures."""
    world = World(hosts, **options)
    world.model.crashes = True
    world.start()
    world.until(lambda: world.status("h2").failures == failures, within=3000)
    return world


def pauses(world):
    stops = [incident.when("stopped") for incident in world.incidents]
    launches = [incident.when("launched") for incident in world.incidents]
    return [launch - stop for stop, launch in zip(stops, launches, strict=True) if launch]


def test_the_first_restart_is_at_once_and_then_the_back_off_doubles_up_to_its_cap():
    world = crash_loop(9, restarts=Restarts(max_backoff=10))
    assert pauses(world) == pytest.approx([0, 0.5, 1, 2, 4, 8, 10, 10], abs=0.7)


def test_a_spent_budget_means_the_longest_back_off():
    world = crash_loop(5, restarts=Restarts(budget=3, max_backoff=100))
    assert pauses(world) == pytest.approx([0, 0.5, 1, 100], abs=0.7)
    until_state(world, "h2", "backoff")
    assert "spends the restart budget" in world.status("h2").summary


def test_the_latest_error_of_a_streak_is_shown_and_the_first_stays_visible():
    world, job = serving()
    world.model.crashes = True
    world.kill_rank(job, 1)
    world.until(lambda: world.status("h3").failures == 5)
    until_state(world, "h3", "backoff")
    status = world.status("h3")
    assert [(each.cause, each.where) for each in status.findings] == [
        *(("rank-exited", "h3"), ("rank-killed", "h2"))
    ]
    assert status.summary.endswith(
        "The latest: h3: Simulated: rank-exited. The first: h2: Simulated: rank-killed."
    )


def test_an_error_that_ends_in_a_log_line_does_not_run_into_the_next_sentence(monkeypatch):
    def quoting(cause):
        return Finding(cause=cause, message="Its log says: no good", remedy="Fix it.")

    monkeypatch.setattr("tests.simulation.job.finding", quoting)
    world = crash_loop(4)
    until_state(world, "h2", "backoff")
    assert world.status("h2").summary.endswith("Its log says: no good. The first: the same.")


@pytest.mark.parametrize("order", [events.RetryAsked(), events.RestartAsked()])
def test_an_operator_ends_a_back_off(order):
    world = crash_loop(8)
    until_state(world, "h1", "backoff")
    world.tell("h1", order)
    assert until_launch(world) < 1


def test_a_new_revision_ends_a_back_off_and_its_streak():
    world = crash_loop(8)
    for host in world.names:
        world.set(host, revision="second")
    assert until_launch(world) < 4
    world.until(lambda: world.status("h1").failures == 1)


def test_a_back_off_outlives_its_head():
    world = crash_loop(8)
    world.cut_power("h1")
    world.run(10)
    world.start("h1")
    assert until_launch(world) == pytest.approx(22, abs=1.5)
    world.until(lambda: world.status("h2").failures == 9)


def test_a_back_off_outlives_all_daemons():
    world = crash_loop(8)
    world.run(1)
    for host in world.names:
        world.kill(host)
    world.start()
    assert until_launch(world) == pytest.approx(31, abs=1.5)
    world.until(lambda: world.status("h2").failures == 9)


def test_the_clock_of_another_host_cannot_prolong_a_back_off():
    world = crash_loop(8)
    world.set("h1", skew=-86400)
    world.kill("h1")
    world.start("h1")
    assert until_launch(world) < 32 + 4


def test_a_back_off_is_not_sat_out_again_by_a_successor_with_another_clock():
    world = crash_loop(2, restarts=Restarts(budget=1, max_backoff=100))
    world.set("h1", skew=-86400)
    world.kill("h1")
    world.until(lambda: world.status("h2").head == "h2")
    world.start("h1")
    assert until_launch(world, within=300) == pytest.approx(100, abs=2)


@pytest.mark.parametrize(
    "remove",
    [
        lambda world: world.tell("h2", events.HostDrainAsked(drained=True)),
        lambda world: world.cut_power("h1"),
        lambda world: world.fail_gpu("h2"),
    ],
    ids=["drain", "power cut", "quarantine"],
)
def test_a_back_off_ends_when_the_plan_has_other_hosts(remove):
    world = World(4, spares=1, restarts=Restarts(budget=1, max_backoff=1000))
    world.model.load, world.timeouts = (1000, 1000), Timeouts(load=5)  # a fault of no one host
    world.start()
    until_state(world, "h3", "backoff")
    remove(world)
    assert until_launch(world) < world.timeouts.gather + 4
    until_state(world, "h3", "backoff")  # those hosts have now been tried too


def test_a_lost_host_does_not_lengthen_the_back_off():
    world = crash_loop(5)
    world.model.load = (100, 100)
    for _ in range(3):
        until_launch(world)
        world.run(1)
        world.kill("h2")
        world.start("h2")
    until_launch(world)
    assert [cause for cause, _, _ in blamed(world)[5:]] == ["host-lost"] * 3
    assert pauses(world)[4:] == pytest.approx([4] * 4, abs=0.7)


@pytest.mark.parametrize(("served", "failures"), [(SETTLE_TIME - 10, 5), (SETTLE_TIME + 2, 1)])
def test_serving_long_enough_ends_a_streak(served, failures):
    world = crash_loop(4)
    world.model.crashes = False
    job = world.serve()
    world.run(served)
    world.kill_rank(job, 0)
    world.serve()
    assert world.status("h1").failures == failures


@pytest.mark.parametrize("kind", ["condition", "hidden_condition"])
def test_a_condition_of_a_host_is_waited_out_at_no_cost(kind):
    world = World()
    world.set("h2", **{kind: finding("port-in-use")})
    world.start()
    world.run(100)
    world.until(lambda: ("port-in-use", "h2") in causes(world, "h3"))
    world.set("h2", **{kind: None})
    assert until_launch(world) < 4
    assert blamed(world) == []


@pytest.mark.parametrize("host", ["h1", "h2"])
@pytest.mark.parametrize("teardown", [0.1, 5])
def test_a_spare_stands_in_for_a_host_that_cannot_prepare(host, teardown):
    world = World(4, spares=1)
    world.model.teardown = (teardown, teardown)
    world.set(host, hidden_condition=finding("port-in-use"))
    world.start()
    job = world.serve()
    assert host not in job.hosts
    assert job.generation.number == 2


@pytest.mark.parametrize("host", ["h1", "h2"])
def test_a_host_that_does_not_get_clean_in_time_is_left_out(host):
    world, job = serving(4, spares=1)
    world.set(host, stuck=True)
    world.kill_rank(job, 2)
    assert until_launch(world) == pytest.approx(TEARDOWN_TIMEOUT, abs=1.5)
    assert host not in world.serve().hosts


def test_nor_does_a_later_restart_wait_for_it():
    world, job = serving(4, spares=1)
    world.set("h2", stuck=True)
    world.kill_rank(job, 2)
    world.kill_rank(world.serve(), 2)
    assert until_launch(world) < 2


def test_a_host_that_never_answers_a_claim_is_left_out():
    world = World(3, spares=1)
    world.set("h2", prepare_time=1000, stuck=True)
    world.start()
    assert world.serve().launched_at == pytest.approx(CLAIM_TIMEOUT + TEARDOWN_TIMEOUT, abs=2)
    assert blamed(world) == []


def test_without_a_spare_its_gpus_stay_locked_until_it_is_clean():
    world, job = serving()
    world.set("h2", stuck=True)
    world.kill_rank(job, 2)
    world.run(100)
    assert "old ranks to end on h2" in world.status("h1").summary
    world.set("h2", stuck=False)
    assert until_launch(world) < 2


def test_a_failed_gpu_is_replaced_and_blamed():
    world, _ = serving(4, spares=1, gpus=2)
    world.fail_gpu("h2", 1)
    assert until_launch(world) < 1
    assert world.serve().layout.hosts == ("h1", "h3", "h4")
    assert blamed(world) == [("gpu-hardware-fault", "h2", 3)]


def test_a_quarantine_outlives_all_daemons_until_it_is_cleared():
    world, _ = serving()
    world.fail_gpu("h2")
    world.stop()
    world.until(lambda: not world.daemons)
    world.start()
    world.run(100)
    assert ("gpu-quarantined", "h2") in causes(world, "h1")
    assert len(world.launched) == 1
    world.clear_quarantine("h2")
    assert until_launch(world) < 1


def test_a_member_shows_its_own_quarantine_before_the_head_knows_of_it():
    world, _ = serving()
    world.cut(["h1"])
    world.fail_gpu("h2")
    world.run(0.1)
    status = world.status("h2")
    assert status.head == "h1"
    assert [each.host for each in status.members if each.quarantine] == ["h2"]


def test_a_spare_s_failed_gpu_restarts_nothing():
    world, job = serving(4, spares=1)
    world.fail_gpu("h4")
    world.run(10)
    assert world.serve() is job
    assert causes(world, "h1") == {("gpu-quarantined", "h4"), ("spare-unfit", "h4")}


def test_a_model_that_cannot_fit_is_refused_on_every_host():
    world = World()
    world.set("h3", gpus=())
    world.start()
    assert world.until(lambda: not world.daemons) < 2
    for host in world.hosts.values():
        assert host.outcome.state == "refused"
        assert [each.cause for each in host.outcome.findings] == ["not-enough-gpus"]


def test_a_refusal_is_not_meant_for_a_daemon_that_has_started_since():
    world = World()
    gpus = world.hosts["h3"].gpus
    world.set("h3", gpus=())
    world.start()
    while world.status("h1").state != "refused":
        world.clock.run_next(5)
        assert world.now < 5
    world.kill("h3")
    world.set("h3", gpus=gpus)
    world.start("h3")
    world.run(10)
    assert [daemon.name for daemon in world.daemons] == ["h3"]


def test_a_host_that_reads_a_wrong_model_refuses_it():
    world = World()
    world.set("h2", refusal=finding("config-invalid"))
    world.start()
    world.run(5)
    assert world.hosts["h2"].outcome.state == "refused"
    assert [daemon.name for daemon in world.daemons] == ["h1", "h3"]


@pytest.mark.parametrize("harm", [{"gpus": ()}, {"refusal": finding("config-invalid")}])
def test_a_deployment_that_has_served_waits_instead(harm):
    world, job = serving()
    gpus = world.hosts["h2"].gpus
    world.set("h2", **harm)
    world.kill_rank(job, 0)
    world.run(100)
    assert [daemon.status().state for daemon in world.daemons] == ["waiting"] * 3
    world.set("h2", gpus=gpus, refusal=None)
    assert until_launch(world) < 4


def test_a_job_ends_when_its_budget_is_spent():
    world = World(3, restarts=Restarts(budget=2))
    world.gives_up, world.model.crashes = True, True
    world.start()
    world.until(lambda: not world.daemons)
    assert len(world.launched) == 3
    for host in world.hosts.values():
        assert host.outcome.state == "failed"
        assert [each.cause for each in host.outcome.findings] == [
            *("rank-exited", "restart-budget-spent")
        ]
