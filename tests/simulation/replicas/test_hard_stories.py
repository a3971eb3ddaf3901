"""Two things at once: a fault in a planned change, two faults, or two changes in one reload."""

from dataclasses import replace

import pytest

from tests.simulation.replicas.test_stories import causes, hosts_of, revisions, serving
from tests.simulation.replicas.world import World
from trtd._core import events
from trtd._core.incidents import Weight
from trtd._planning.model_facts import Shape
from trtd._spec.schema import Restarts


def last_reload(world):
    world.until(lambda: world.leader.node.trial is None)
    return world.leader.node.member.persistent.reloads[-1]


def test_two_replicas_that_each_lose_a_host_make_one_of_what_is_left():
    world = serving(4, 2)
    world.cut_power("h2")
    world.cut_power("h4")
    world.until(lambda: world.loads)
    assert (hosts_of(world.settle()), len(world.loads)) == ([("h1", "h3")], 1)
    world.start()
    assert (len(world.settle()), len(world.loads)) == (2, 2)


@pytest.mark.parametrize("away", ["h2", "h3"])
def test_a_copy_whose_only_daemon_is_away_keeps_its_turn_in_a_restart(away):
    world = serving(5, 3, ranks=1)
    world.load_time = (20, 20)
    world.restart()
    world.until(lambda: len(world.loads) == 2)
    world.interrupt_daemon(away, 4)
    world.settle()
    assert (world.least_ready, len(world.loads)) == (3, 3)


def test_a_reload_that_raises_the_count_too_loads_only_the_new_revision():
    world = serving(8, 2)
    world.reload("second", replicas=3)
    assert revisions(world.settle()) == revisions(world.loads) == ["second"] * 3
    assert world.least_ready == 2


def test_a_replica_that_goes_with_its_host_in_a_trial_comes_back_with_the_old_revision():
    world = serving(3, 2, ranks=1)
    world.load_time = (30, 30)
    world.reload("second")
    world.until(lambda: world.loads)
    world.cut_power("h2")
    world.start()
    world.until(lambda: len(world.loads) == 2)
    assert revisions(world.loads) == ["second", "first"]


@pytest.mark.parametrize("stopped", ["h1", "h2"], ids=["leader", "worker"])
@pytest.mark.parametrize("revision", ["bad", "brief"])
def test_a_revision_that_fails_while_a_host_stops_is_not_loaded_again(revision, stopped):
    world = serving(6, 2)
    world.drain_time = (25, 25)  # for so long no copy starts, since all hosts may be stopping
    world.reload(revision)
    world.until(lambda: world.loads)
    world.tell(stopped, events.StopAsked())
    world.until(lambda: not world.hosts[stopped].daemon)
    assert revisions(world.settle()) == ["first"] * 2
    assert revisions(job for job in world.loads if not job.was_cut_short) == [revision, "first"]
    assert last_reload(world).result == "rolled-back"


@pytest.mark.parametrize("change", ["restart", "reload"])
def test_a_rollout_ends_although_its_last_copy_has_lost_a_host(change):
    world = serving(4, 2)
    world.restart() if change == "restart" else world.reload("second")
    world.until(lambda: len(world.loads) == 2)
    world.cut_power("h4")
    world.run(60)
    assert (world.ready, world.status().rollout) == (world.loads[:1], None)
    assert "too-few-replicas" in causes(world)
    assert change == "restart" or last_reload(world).result == "switched"


def test_a_revision_that_is_too_large_for_all_replicas_is_not_called_untried():
    world = serving(5, 2)
    world.shapes["large"] = Shape(tp=1, pp=3, kind="other")
    world.reload("large")
    record = last_reload(world)
    assert (record.result, revisions(world.settle())) == ("rolled-back", ["first"] * 2)
    assert "for every replica" in record.findings[0].message
    assert world.least_ready == 1


@pytest.mark.parametrize("change", ["restart", "reload"])
def test_a_restart_or_a_reload_ends_the_back_off(change):
    world = World(2, 1)
    world.restarts = Restarts(max_backoff=600)
    world.hosts["h2"].fails_loads = True
    world.start()
    world.until(lambda: len(world.loads) == 9 and not world.running, within=1000)
    world.run(5)
    world.hosts["h2"].fails_loads = False
    for host in world.hosts.values():
        host.has_other_server = True
    world.restart() if change == "restart" else world.reload()
    world.settle(within=30)
    assert change == "restart" or last_reload(world).result == "switched"


def test_a_drain_gets_past_spares_that_only_look_fit():
    world = serving(4, 1, ranks=1)
    for name in world.names[1:-1]:
        world.hosts[name].fails_prepares = True
    assert world.drain("h1")
    world.until(lambda: not world.hosts["h1"].ranks)
    assert (hosts_of(world.settle()), world.least_ready) == ([world.names[-1:]], 1)


def test_a_fail_over_is_not_shown_as_a_rollout():
    world = serving(7, 2)
    world.restart()
    lost = world.settle()[0].layout.hosts[1]
    world.watch()
    world.cut_power(lost)
    world.until(lambda: world.status().rollout or world.loads)
    assert world.status().rollout is None


def test_a_host_that_has_missed_a_reload_brings_its_rollback_to_a_new_start():
    world = serving(2, 2, ranks=1)
    world.reload("bad")
    world.settle()
    world.run(2)
    world.cut_power("h2")
    world.run(15)
    world.reload("second", replicas=1)
    world.settle()
    world.cut_power("h1")
    world.hosts["h2"].revision = "bad"
    world.settings = world.hosts["h1"].settings = replace(world.settings, replicas=2)
    world.hosts["h2"].settings = world.settings
    world.start("h2")
    world.run(0.2)
    world.start("h1")
    world.until(lambda: world.ready)
    assert "first" not in revisions(world.loads[-2:])


def test_hosts_that_were_set_aside_for_a_bad_revision_are_cleared_by_a_good_one():
    world = World(2, 1, ranks=1)
    for host in world.hosts.values():
        host.revision = "bad"
    world.start()
    world.until(lambda: all(host.saved.set_aside for host in world.hosts.values()))
    world.reload("good")
    world.settle()
    world.run(1)
    assert (causes(world), world.would_interrupt()) == (set(), False)


def test_a_host_on_which_a_good_revision_failed_stays_set_aside():
    world = serving(3, 1, ranks=1)
    world.hosts["h1"].fails_loads = True
    world.ready[0].crash("h1", "rank-killed", Weight.KILLED)
    world.until(lambda: hosts_of(world.ready) == [("h2",)])
    for number in range(5):
        world.reload(f"good{number}")
        assert last_reload(world).result == "switched"


def test_a_spare_takes_over_from_a_host_that_cannot_prepare_its_ranks():
    world = serving(3, 1)
    world.hosts["h2"].fails_prepares = True
    world.ready[0].crash("h1", "rank-killed", Weight.KILLED)
    world.until(lambda: world.loads, within=60)
    assert hosts_of(world.settle()) == [("h1", "h3")]


@pytest.mark.parametrize("command", ["reload", "restart"])
def test_a_change_uses_a_host_that_was_repaired_just_before(command):
    world = serving(6, 2)
    world.hosts["h2"].fails_prepares = True
    world.ready[0].crash("h1", "rank-killed", Weight.KILLED)
    world.until(lambda: world.loads, within=60)
    world.settle()
    world.hosts["h2"].fails_prepares = False
    world.run(3)
    world.watch()
    world.reload("second") if command == "reload" else world.restart()
    world.settle()
    assert (len(world.loads), world.least_ready) == (2, 2)


def test_a_drain_does_not_wait_for_a_load_that_has_lost_a_host():
    world = serving(6, 3)
    world.ready[-1].crash("h5", "rank-killed", Weight.KILLED)
    world.until(lambda: world.loads)
    world.cut_power("h6")
    assert world.drain("h2")
    world.until(lambda: not world.hosts["h2"].ranks, within=60)


def lose_gpus(world, host, *indexes):
    """Have another deployment take those GPUs of the one copy, before its next launch."""
    world.hosts[host].taken = set(indexes)
    world.ready[0].crash()


def test_a_replica_takes_other_gpus_of_a_host_on_which_another_deployment_was_quicker():
    world = serving(1, 1, gpus=4)
    lose_gpus(world, "h1", 0, 1)
    (job,) = world.settle(within=60)
    assert [gpu.index for gpu in job.layout.placement("h1").gpus] == [2, 3]


def test_a_replica_keeps_no_gpu_from_another_deployment_that_has_the_rest():
    world = serving(2, 1)
    lose_gpus(world, "h2", 0)
    world.run(10)
    for _ in range(100):
        world.run(0.2)
        assert not world.hosts["h1"].daemon.node.member.locked_gpus
    world.hosts["h2"].taken = set()
    world.settle(within=60)


@pytest.mark.parametrize(
    ("hosts", "replicas", "ranks", "least"),
    [(4, 1, 3, 0), (3, 1, 1, 1), (4, 2, 3, 0), (4, 2, 2, 1)],
)
def test_a_reload_foresees_an_interruption_by_the_new_size_and_count(hosts, replicas, ranks, least):
    world = serving(hosts, replicas)
    world.shapes["second"] = Shape(tp=1, pp=ranks, kind="other")
    warnings = {each.cause for each in world.reload("second", replicas=1).findings}
    assert last_reload(world).result == "switched"
    assert (world.least_ready, "rollout-interrupts" in warnings) == (least, least == 0)


def test_the_only_replica_runs_on_if_the_spare_is_lost_during_a_change_that_gave_no_warning():
    world = serving(2, 1, ranks=1)
    for change in (world.restart, lambda: world.reload("second")):
        change()
        world.until(lambda: len(world.status().replicas) == 2)
        world.cut_power("h2")
        world.run(120)
        assert (world.least_ready, "rollout-held" in causes(world)) == (1, True)
        assert world.would_interrupt()
        change()
        world.settle()
        assert world.least_ready == 0
        world.start("h2")
        world.run(90)
        world.watch()


@pytest.mark.parametrize("first", ["h2", "h3", "h4", "h5", "h6"])
def test_a_leader_that_was_cut_off_waits_for_all_links_to_heal(first):
    world = serving(6, 2)
    world.split(["h1"])
    world.until(lambda: world.loads, within=60)
    world.run(30)
    before = list(world.ready)
    assert len(before) == 2
    world.watch()
    world.heal()
    late = [name for name in world.names if name not in ("h1", first)]
    world.network.cut(["h1"], late, ranks_too=True)
    world.network.cut(late, ["h1"], ranks_too=True)
    world.run(3)
    world.heal()
    assert (world.settle(), world.loads, world.least_ready) == (before, [], 2)


@pytest.mark.parametrize("heals_after", [0.1, 0.2, 0.4])
def test_a_copy_that_returns_without_its_ranks_does_not_displace_one_that_loads(heals_after):
    world = serving(4, 1)
    world.load_time = (30, 30)
    world.split(["h1"])
    world.until(lambda: world.loads, within=40)
    world.run(heals_after)
    world.heal()
    world.settle()
    assert len(world.loads) == 1


@pytest.mark.parametrize("side", [["h1", "h3"], ["h1", "h4"], ["h2", "h3"], ["h2", "h4"]])
def test_the_sides_of_a_split_through_both_replicas_start_different_ones(side):
    world = serving(5, 2)
    world.load_time = (30, 30)
    world.split(side)
    world.until(lambda: len(world.loads) == 2, within=40)
    world.heal()
    assert set(world.settle()) == set(world.loads)


@pytest.mark.parametrize("late", ["h2", "h3"])
def test_a_copy_that_loads_beyond_a_split_is_kept_while_the_links_heal(late):
    world = serving(5, 2)
    world.load_time = (30, 30)
    world.split(["h2", "h3"])
    world.until(lambda: len(world.loads) == 2, within=40)
    world.heal()
    world.network.cut(["h1"], [late], ranks_too=True)
    world.network.cut([late], ["h1"], ranks_too=True)
    world.run(3)
    world.heal()
    assert set(world.settle()) == set(world.loads)


def test_a_drain_uses_a_host_that_was_repaired_just_before():
    world = serving(2, 1, ranks=1)
    world.hosts["h1"].fails_prepares = True
    world.ready[0].crash("h1", "rank-killed", Weight.KILLED)
    world.until(lambda: world.loads, within=60)
    assert hosts_of(world.settle()) == [("h2",)]
    world.hosts["h1"].fails_prepares = False
    world.run(3)
    world.watch()
    assert not world.would_interrupt()
    assert world.drain("h2")
    world.until(lambda: not world.hosts["h2"].ranks)
    assert (hosts_of(world.settle()), world.least_ready) == ([("h1",)], 1)


@pytest.mark.parametrize("unheard", ["h3", "h4"])
def test_a_copy_finishes_its_requests_though_the_leader_does_not_hear_all_its_hosts(unheard):
    world = serving(6, 2)
    old = world.ready[1]
    assert old.layout.hosts == ("h3", "h4")
    world.network.cut([unheard], ["h1"], ranks_too=True)
    world.run(30)
    world.restart()
    world.until(lambda: old not in world.running)
    assert old.copy.id not in world.aborted


@pytest.mark.parametrize("side", [["h3", "h4"], ["h5", "h6"]])
def test_a_replica_that_served_beyond_a_split_is_not_retired_by_a_late_order(side):
    world = serving(8, 3)
    world.load_time = (30, 30)
    before = set(world.ready)
    world.split(side)
    world.until(lambda: world.loads, within=40)
    world.run(3)
    world.heal()
    assert (set(world.settle()), world.least_ready) == (before, 3)
