"""A daemon ends and its successor resumes, while the ranks go on."""

import pytest

from tests.core.support import assert_undisturbed, blamed, serving, until_launch, until_state
from tests.simulation.world import World
from trtd._core import events
from trtd._core.head import state as head_state
from trtd._core.incidents import Weight
from trtd._spec.schema import Timeouts


def restart(world, *names, **how):
    for name in names:
        world.restart_daemon(name, **how)
    world.until(lambda: len(world.daemons) < len(world.names))
    world.until(lambda: len(world.daemons) == len(world.names))


def phase(world):
    daemon = world.hosts["h1"].daemon
    return daemon and daemon.node.head and type(daemon.node.head.phase)


def until_phase(world, wanted):
    end = world.now + 600
    while phase(world) is not wanted:
        assert world.now < end
        world.clock.run_next(end)


def heads(world):
    return [line.split()[1] for line in world.clock.trace if line.endswith("> leads")]


@pytest.mark.parametrize("away", [0.5, 7])
@pytest.mark.parametrize("names", ["h1", "h2", "h3", "h1 h2 h3"])
def test_a_restart_changes_nothing_and_the_head_is_ready_throughout(names, away):
    world, job = serving(3, spares=1)
    before, elected = world.status("h1"), heads(world)
    for name in names.split():
        world.restart_daemon(name, away=away)
    end = world.now + away + 5
    while world.now < end:
        world.clock.run_next(end)
        if world.hosts["h1"].daemon:
            assert (world.status("h1").state, world.status("h1").ranks) == ("serving", before.ranks)
    assert (world.status("h1"), heads(world)) == (before, elected)
    assert_undisturbed(world, job)


def test_a_new_head_shows_no_host_as_absent_that_it_has_only_yet_to_hear_from():
    world, _ = serving(3, spares=1)
    before = world.status("h1")
    world.restart_daemon("h1", away=None)
    world.start("h1")
    end = world.now + 3
    while world.now < end:
        assert world.status("h1") == world.status("h3") == before
        world.clock.run_next(end)


def test_no_checkpoint_is_written_while_nothing_changes():
    world, _ = serving(3, spares=1)
    written = [each.checkpoints_written for each in world.daemons]
    world.run(120)
    assert [each.checkpoints_written for each in world.daemons] == written


def test_a_head_writes_no_checkpoint_for_each_host_of_a_launch_or_a_reload():
    world, _ = serving(30)
    world.reload()
    world.run(3)
    assert world.hosts["h1"].daemon.checkpoints_written < len(world.names)


@pytest.mark.parametrize("name", ["h1", "h2"])
@pytest.mark.parametrize("during", [head_state.Claiming, head_state.Loading])
def test_the_first_launch_goes_on(name, during):
    world = World(3, spares=1)
    world.start()
    until_phase(world, during)
    restart(world, name, away=1)
    assert_undisturbed(world, world.serve())
    assert len(world.jobs) == 1


@pytest.mark.parametrize("name", ["h1", "h2"])
def test_a_load_outlasts_host_timeout_if_the_restart_was_announced(name):
    world = World(3, spares=1)
    world.model.load = (60, 60)
    world.start()
    world.run(5)
    restart(world, name, away=20, announced=True)
    assert_undisturbed(world, world.serve())


def test_restarts_do_not_put_off_the_timeout_of_a_load():
    world = World(2, timeouts=Timeouts(load=50))
    world.model.load = (1e6, 1e6)
    world.start()
    while not world.incidents:
        assert world.now < world.timeouts.load + 30
        world.run(10)
        restart(world, "h1")
    assert blamed(world) == [("load-timeout", None, None)]


def test_restarts_in_quick_succession_hide_no_hang():
    world, job = serving(2)
    job.hung, since = True, world.now
    while world.status("h1").state == "serving":
        assert world.now - since < 3 * world.timeouts.stall
        world.run(1.2)
        restart(world, "h1", away=0.1)


@pytest.mark.parametrize("name", ["h1", "h2"])
@pytest.mark.parametrize("during", [head_state.Unready, head_state.Draining, head_state.Stopping])
def test_a_stop_goes_on_to_its_end_with_its_requests_drained(name, during):
    world, job = serving(2)
    world.model.drain = world.model.teardown = (1, 1)
    world.stop()
    until_phase(world, during)
    world.restart_daemon(name)
    world.until(lambda: all(host.outcome for host in world.hosts.values()))
    assert {host.outcome.state for host in world.hosts.values()} == {"stopped"}
    assert (job.launches["h1"].drained, blamed(world)) == (True, [])


@pytest.mark.parametrize("away", [0.5, 6])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("cause", "weight"), [("rank-killed", Weight.KILLED), ("rank-exited", Weight.CRASH)]
)
def test_a_death_while_the_daemon_is_away_is_blamed_on_its_rank(rank, away, cause, weight):
    world, job = serving(3, spares=1)
    host = world.names[rank]
    world.restart_daemon(host, away=away)
    job.lose_rank(rank, cause, weight)
    world.run(away + 5)
    assert world.serve() is not job
    assert blamed(world) == [(cause, host, rank)]
    assert {each.status().last_incident.cause for each in world.daemons} == {cause}


@pytest.mark.parametrize("name", ["h1", "h2"])
def test_a_spare_takes_over_from_a_daemon_that_does_not_come_back(name):
    world, job = serving(3, spares=1)
    world.restart_daemon(name, away=None)
    until_launch(world)
    taken_over = world.serve()
    assert (world.hosts[name].launch, name in taken_over.hosts) == (None, False)
    assert blamed(world) == [("host-lost", name, None)]

    world.start(name)  # with a checkpoint that says that the old generation serves
    world.run(30)
    assert world.launched == [job, world.serve()] == [job, taken_over]
    assert blamed(world) == [("host-lost", name, None)]


def test_a_successor_that_cannot_resume_ends_the_generation():
    world, job = serving(2)
    world.restart_daemon("h2", away=None)
    world.start_anew("h2")
    assert world.serve() is not job
    assert blamed(world) == [("host-lost", "h2", None)]


@pytest.mark.parametrize("hosts", [1, 3])
def test_the_target_stays_when_all_restart_and_the_spec_leads_to_another_revision(hosts):
    world, job = serving(hosts, spares=hosts // 3)
    for name in world.names:
        world.set(name, revision="second", kept_revisions=("first",))
    restart(world, *world.names)
    world.kill_rank(job, 0)
    until_launch(world)
    assert world.serve().layout.revision == "first"


def test_a_trial_that_fails_goes_back_though_all_have_restarted_during_it():
    world, _ = serving(2)
    world.model.bad_revisions = ("bad",)
    world.reload("bad")
    until_phase(world, head_state.Loading)
    restart(world, *world.names)
    assert world.serve().layout.revision == "first"
    world.run(1)
    for daemon in world.daemons:
        assert [each.result for each in daemon.node.member.persistent.reloads] == ["rolled-back"]


def test_a_host_adopts_a_reload_that_the_daemon_before_it_has_staged():
    world, job = serving(2)
    world.edit(key=b"second")
    world.reload(before_commit=lambda: world.restart_daemon("h2"))
    assert_undisturbed(world, job)
    assert [each.key for each in world.daemons] == [b"second"] * 2


def test_a_drain_of_a_host_that_is_not_yet_on_disk_is_kept():
    world, _ = serving(3, spares=1)
    world.tell("h2", events.HostDrainAsked(drained=True))
    restart(world, "h2")
    until_state(world, "h1", "loading")
    assert list(world.serve().hosts) == ["h1", "h3"]
