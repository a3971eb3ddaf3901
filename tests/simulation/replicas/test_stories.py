"""What each event costs a deployment with replicas, in loads and in replicas that are ready."""

from dataclasses import replace

import pytest
from msgspec import structs

from tests.simulation.job import finding
from tests.simulation.replicas.world import World
from trtd._core import describe_replicas, events
from trtd._core.incidents import Weight
from trtd._core.replicas.copies import CopyState, Stage


def serving(hosts, replicas, **options):
    world = World(hosts, replicas, **options)
    world.start()
    world.settle()
    world.run(3)
    world.watch()
    return world


def hosts_of(jobs):
    return [job.layout.hosts for job in jobs]


def revisions(jobs):
    return [job.layout.revision for job in jobs]


def causes(world):
    return {finding.cause for finding in world.leader.status().findings}


def results(world):
    return {each.node.member.persistent.reloads[-1].result for each in world.daemons}


def test_replicas_go_to_different_hosts_first_and_then_share_them():
    world = serving(2, 3, gpus=4)
    assert hosts_of(world.settle()) == [("h1",), ("h2",), ("h1",)]
    assert [job.copy.slot for job in world.settle()] == [0, 0, 1]


def test_those_that_fit_serve_with_a_warning_and_can_be_updated():
    world = serving(5, 3)
    assert (len(world.ready), causes(world)) == (2, {"too-few-replicas"})
    assert [each.state for each in world.status().replicas] == ["serving", "serving", "waiting"]
    world.reload("second")
    assert (revisions(world.settle()), world.least_ready) == (["second"] * 2, 1)


def test_a_model_that_fits_nowhere_is_refused():
    world = World(1, 2)
    world.start()
    world.until(lambda: not world.daemons)
    assert world.hosts["h1"].outcome.state == "refused"


@pytest.mark.parametrize(
    ("hosts", "replicas", "least"), [(6, 2, 2), (4, 1, 1), (4, 2, 1), (2, 1, 0)]
)
def test_an_update_a_rollback_and_a_restart_each_cost_one_load_a_replica(hosts, replicas, least):
    world = serving(hosts, replicas)
    assert world.would_interrupt() == (least == 0)
    changes = (lambda: world.reload("second"), "second"), (world.roll_back, "first")
    for change, revision in (*changes, (world.restart, "first")):
        world.watch()
        change()
        assert revisions(world.settle()) == revisions(world.loads) == [revision] * replicas
        assert (world.least_ready, results(world)) == (least, {"switched"})
    assert not world.incidents


@pytest.mark.parametrize("revision", ["bad", "brief"])
@pytest.mark.parametrize(("hosts", "loads", "least"), [(6, 1, 2), (4, 2, 1)])
def test_a_revision_that_fails_gets_one_launch_and_goes_back(revision, hosts, loads, least):
    world = serving(hosts, 2)
    world.reload(revision)
    assert revisions(world.settle()) == ["first"] * 2
    world.run(1)
    spent = [job for job in world.loads if not job.was_cut_short]
    assert (len(spent), world.least_ready, results(world)) == (loads, least, {"rolled-back"})


def test_a_revision_that_fails_late_in_its_rollout_goes_back_on_every_replica():
    world = serving(8, 3)
    world.reload("second")
    world.until(lambda: revisions(world.ready).count("second") == 2)
    next(job for job in world.ready if job.layout.revision == "second").crash()
    world.run(2)
    assert revisions(world.settle()) == ["first"] * 3
    assert world.least_ready >= 2


@pytest.mark.parametrize(("hosts", "least"), [(6, 2), (5, 1), (4, 1)])
def test_a_drain_moves_only_the_replica_on_that_host(hosts, least):
    world = serving(hosts, 2)
    other = world.settle()[1]
    assert world.drain("h2")
    assert other in world.settle()
    assert (world.hosts["h2"].ranks, world.least_ready) == ([], least)


def test_a_copy_whose_head_has_ended_is_shown_as_stopping():
    world = serving(2, 1)
    daemon = world.hosts["h2"].daemon
    (hosted,) = daemon.node.member.copies
    ending = structs.replace(hosted, is_retiring=True, state=CopyState(stage=Stage.STOPPING))
    member = replace(daemon.node.member, copies=(ending,))
    (shown,) = describe_replicas.hosted(member, daemon.node.config)
    assert (shown.state, shown.summary) == ("stopping", "Stopping.")


def test_the_last_replica_is_not_drained_away():
    world = serving(4, 2)
    assert world.drain("h1")
    world.settle()
    assert (world.drain("h3"), world.drain("h4")) == (True, False)


def test_a_dead_rank_costs_a_load_of_its_own_replica_on_the_same_hosts():
    world = serving(6, 2)
    first, second = world.settle()
    first.crash("h2", "rank-killed", Weight.KILLED)
    world.run(1)
    assert world.settle()[1] is second
    assert hosts_of(world.loads) == [("h1", "h2")]
    assert [(key[0], each.fault.finding.cause) for key, each in world.incidents.items()] == [
        (1, "rank-killed")
    ]


@pytest.mark.parametrize(("lost", "ranks"), [("h1", 2), ("h2", 2), ("h3", 2), ("h1", 1), ("h2", 1)])
def test_a_shared_spare_takes_over_from_any_host(lost, ranks):
    world = serving(2 * ranks + 1, 2, ranks=ranks)
    (other,) = (job for job in world.ready if lost not in job.layout.hosts)
    world.cut_power(lost)
    took = world.until(lambda: len(world.loads) == 1)
    assert other in world.settle()
    assert took < world.settings.timeouts.host + 3
    (incident,) = world.incidents.values()
    assert (incident.fault.finding.cause, incident.fault.host) == ("host-lost", lost)
    assert (incident.recovered_by, len(world.loads)) == (world.loads[0].generation.number, 1)


@pytest.mark.parametrize("host", ["h1", "h2"])
def test_a_gpu_that_fails_is_left_for_a_spare_and_is_the_incidents_cause(host):
    world = serving(5, 2)
    daemon = world.hosts[host].daemon
    for shell in (daemon, *daemon.copies.values()):
        shell.emit(events.GpuFailed(daemon.host.gpus[0], finding("gpu-hardware-fault")))
    world.until(lambda: world.loads and len(world.ready) == 2)
    (load,), (incident,) = world.loads, world.incidents.values()
    assert host not in load.layout.hosts
    assert (incident.fault.finding.cause, incident.recovered_by) == ("gpu-hardware-fault", 2)


def test_a_host_on_which_launches_keep_failing_is_set_aside():
    world = serving(5, 2)
    world.hosts["h2"].fails_loads = True
    world.ready[0].crash("h1", "rank-killed", Weight.KILLED)
    world.until(lambda: len(world.ready) == 2)
    assert hosts_of(world.loads) == [("h1", "h2"), ("h1", "h2"), ("h1", "h5")]
    assert "host-set-aside" in causes(world)


@pytest.mark.parametrize("lost", ["h3", "h4"])
def test_a_fault_in_a_rollout_brings_back_the_old_revision(lost):
    world = serving(7, 2)
    world.load_time = (30, 30)
    world.reload("second")
    world.until(lambda: world.loads)
    world.cut_power(lost)
    assert revisions(world.settle()) == ["second"] * 2
    assert revisions(world.loads)[:2] == ["second", "first"]


def test_a_rollout_outlives_its_leader():
    world = serving(7, 2)
    assert world.drain("h1")
    world.settle()
    world.watch()
    world.reload("second")
    world.until(lambda: world.loads)
    world.cut_power(world.leader.name)
    assert revisions(world.settle()) == revisions(world.loads) == ["second"] * 2
    assert world.least_ready == 2


def test_no_side_of_a_split_takes_its_only_replica_down():
    world = serving(4, 2)
    world.split(["h1", "h2"])
    world.run(5)
    world.restart()
    world.run(60)
    assert (world.least_ready, world.loads) == (2, [])
    assert "rollout-held" in causes(world)
    assert world.status().rollout.is_stuck
    world.heal()
    world.settle()
    assert (world.least_ready, len(world.loads)) == (1, 2)


def test_a_change_of_the_count_leaves_the_other_replicas_alone():
    world = serving(8, 2)
    before = world.settle()
    assert world.reload(replicas=4).result == "applied"
    assert (world.settle()[:2], len(world.loads)) == (before, 2)
    world.reload(replicas=1)
    assert (world.settle(), len(world.loads)) == (before[:1], 2)


def test_stopping_all_hosts_loads_nothing():
    world = serving(6, 2)
    for name in world.names:
        world.tell(name, events.StopAsked())
        world.run(0.3)
    world.until(lambda: not world.daemons)
    assert (world.loads, world.running, world.incidents) == ([], [], {})


@pytest.mark.parametrize("ranks_too", [True, False])
def test_a_copy_whose_hosts_hear_the_leader_but_not_each_other_moves_unless_it_serves(ranks_too):
    world = serving(6, 2)
    kept, cut = world.settle()
    head, worker = cut.layout.hosts
    world.network.cut([head], [worker], ranks_too=ranks_too)
    world.network.cut([worker], [head], ranks_too=ranks_too)
    world.run(120)
    first, second = world.settle()
    assert (first, worker in second.layout.hosts) == (kept, not ranks_too)
    assert len(world.loads) == ranks_too


@pytest.mark.parametrize("name", ["h1", "h5", "h7"], ids=["leader", "loading", "spare"])
def test_a_host_that_is_cut_off_in_a_rollout_does_not_undo_it_when_it_returns(name):
    world = serving(7, 2)
    world.reload("second")
    world.until(lambda: world.loads)
    world.split([name])
    world.run(20)
    world.heal()
    assert revisions(world.settle()) == ["second"] * 2
