"""A deployment keeps the revision that has served, until a reload or a stop of all members."""

import pytest

from tests.core.support import blamed, causes, serving, until_state
from tests.simulation.job import finding
from trtd._spec.schema import Restarts


def revisions(world):
    return [job.layout.revision for job in world.launched]


def update_beside(world):
    for host in world.names:
        world.set(host, revision="second", kept_revisions=("first",))


def until_next(world, job):
    world.until(lambda: world.agreed() not in (None, job))
    return world.agreed()


def test_a_good_reload_is_one_launch_and_no_incident():
    world, job = serving(4, spares=1)
    world.reload("second")
    until_next(world, job)
    world.run(60)
    assert revisions(world) == ["first", "second"]
    assert blamed(world) == []


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_reload_that_gives_no_token_goes_back_at_once(hosts):
    world, job = serving(hosts)
    world.model.bad_revisions = ("bad",)
    world.reload("bad")
    until_next(world, job)
    world.run(60)
    assert revisions(world) == ["first", "bad", "first"]
    assert ("reload-rolled-back", "") in causes(world, "h1")


def test_a_new_head_finishes_the_trial_of_a_lost_one():
    world, job = serving(4, spares=1)
    world.model.bad_revisions, world.model.load = ("bad",), (20, 20)
    world.reload("bad")
    world.until(lambda: len(world.launched) == 2)
    world.run(1)
    world.cut_power("h1")
    world.model.load = (1, 1)
    assert until_next(world, job).layout.hosts == ("h2", "h3", "h4")
    assert revisions(world) == ["first", "bad", "first"]


def test_a_revision_that_cannot_be_launched_after_all_goes_back():
    world, job = serving(3)
    world.reload("second")
    world.set("h2", revision="first")
    until_next(world, job)
    assert revisions(world) == ["first", "first"]
    assert {"reload-rolled-back", "revision-changed"} <= {each for each, _ in causes(world, "h3")}


def test_with_no_way_back_the_new_one_is_tried_again_until_a_reload_ends_the_back_off():
    world, job = serving(3, restarts=Restarts(budget=2, max_backoff=3000))
    world.model.bad_revisions = ("bad",)
    world.reload("bad", in_place=True)
    world.until(lambda: world.status("h1").failures == 3)
    until_state(world, "h1", "backoff")
    assert ("reload-no-way-back", "") in causes(world, "h1")
    world.model.bad_revisions = ()
    for host in world.names:
        world.set(host, has_other_server=True)  # which is no new revision
    world.reload("bad", in_place=True)
    until_next(world, job)
    assert causes(world, "h1") == set()


def test_a_revision_for_which_a_host_keeps_failing_to_prepare_goes_back():
    world, job = serving(3)
    world.reload("second")
    world.set("h2", hidden_condition=finding("shm-too-small"))
    world.until(lambda: ("reload-rolled-back", "") in causes(world, "h1"))
    world.set("h2", hidden_condition=None)
    until_next(world, job)
    assert revisions(world) == ["first", "first"]


def test_the_warning_of_no_way_back_ends_when_the_new_one_serves_after_all():
    world, job = serving(3)
    world.model.bad_revisions = ("bad",)
    world.reload("bad", in_place=True)
    world.until(lambda: ("reload-no-way-back", "") in causes(world, "h1"))
    world.model.bad_revisions = ()
    until_next(world, job)
    assert causes(world, "h1") == set()


def test_daemons_that_restart_one_by_one_keep_the_revision():
    world, job = serving(3)
    update_beside(world)
    for host in world.names:
        world.kill(host)
        world.start(host)
        job = until_next(world, job)
    assert set(revisions(world)) == {"first"}


def test_a_restart_of_all_at_once_takes_the_new_one_though_some_are_quicker():
    world, job = serving(4, spares=1)
    world.model.drain = (5, 5)
    update_beside(world)
    world.stop()

    def restart():
        world.start()
        return world.agreed() not in (None, job)

    world.until(restart)
    assert revisions(world) == ["first", "second"]


def test_a_spare_that_slept_through_a_restart_does_not_bring_the_old_one_back():
    world, job = serving(4, spares=1)
    world.freeze("h4")
    world.stop("h1", "h2", "h3")
    world.until(lambda: len(world.daemons) == 1)
    update_beside(world)
    world.start()
    world.until(lambda: len(world.launched) == 2)
    world.thaw("h4")
    until_next(world, job)
    world.run(30)
    assert revisions(world) == ["first", "second"]
    assert world.status("h4").revision == "second"


def test_a_daemon_that_starts_in_the_middle_of_an_update_waits_and_is_not_refused():
    world, _ = serving(3)
    world.kill("h2")
    world.set("h2", refusal=finding("engine-file-missing"))
    world.start("h2")
    world.run(30)
    assert world.status("h2").state == "waiting"


@pytest.mark.parametrize("slow", [{"memory_lag": 420}, {"stuck": True}], ids=str)
def test_a_reload_waits_for_the_old_ranks_and_their_memory(slow):
    world, job = serving(3)
    world.set("h2", **slow)
    world.reload("second")
    world.run(400)
    assert "not-enough-gpus" not in {cause for cause, _ in causes(world, "h1")}
    world.set("h2", stuck=False)
    until_next(world, job)
    assert revisions(world) == ["first", "second"]
    assert causes(world, "h1") == set()


def test_but_not_for_ranks_that_have_been_stuck_since_an_earlier_generation():
    world, job = serving(3, spares=1)
    world.set("h2", stuck=True)
    world.kill_rank(job, 0)
    job = world.serve()
    world.reload("second")
    world.set("h3", revision="first")
    assert until_next(world, job).layout.revision == "first"


def test_a_revision_that_was_never_launched_is_not_blamed():
    world, job = serving(3)
    world.reload("second")
    world.set("h2", revision="first")
    until_next(world, job)
    (verdict,) = [f for f in world.status("h1").findings if f.cause == "reload-rolled-back"]
    assert "never tried" in verdict.message
    assert "no token" not in verdict.message


def restart_all(world):
    world.stop()
    world.until(lambda: not world.daemons)
    world.start()
    return world.serve().layout.revision


def after_a_failed_reload(hosts):
    world, job = serving(hosts)
    world.model.bad_revisions = ("bad",)
    world.reload("bad")
    until_next(world, job)
    return world


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_rollback_outlives_all_daemons_until_a_reload_asks_for_that_revision(hosts):
    world = after_a_failed_reload(hosts)
    assert [restart_all(world), restart_all(world)] == ["first", "first"]
    assert revisions(world).count("bad") == 1
    assert ("reload-rolled-back", "") in causes(world, "h1")
    job, world.model.bad_revisions = world.serve(), ()
    world.reload("bad")
    assert until_next(world, job).layout.revision == "bad"
    assert (restart_all(world), causes(world, "h1")) == ("bad", set())


@pytest.mark.parametrize("first_up", [["h1"], ["h4"], ["h1", "h2", "h3", "h4"]])
@pytest.mark.parametrize("revision", ["bad", "third"])
def test_a_rollback_that_ended_while_a_host_was_down_does_not_come_back_with_it(first_up, revision):
    world, job = serving(4, spares=1)
    world.model.bad_revisions = ("bad",)
    world.reload("bad")
    job = until_next(world, job)
    world.run(1)
    world.stop("h4")
    world.model.bad_revisions = ()
    world.reload(revision)
    world.set("h4", revision="bad")
    until_next(world, job)
    world.stop()
    world.until(lambda: not world.daemons)
    world.start(*first_up)
    world.run(3)
    world.start()
    assert world.serve().layout.revision == revision
    assert "reload-rolled-back" not in {cause for cause, _ in causes(world, "h1")}
    assert world.roll_back() == "first"


def test_a_head_that_missed_a_revision_rolls_back_to_it_all_the_same():
    world, job = serving(3, spares=1)
    world.stop("h1")
    job = until_next(world, job)
    for revision in ("second", "third"):
        world.reload(revision)
        job = until_next(world, job)
    world.start("h1")
    world.run(3)
    world.kill_rank(job, 0)
    assert world.serve().generation.head == "h1"
    assert world.roll_back() == "second"


def test_a_start_with_a_third_revision_ends_a_rollback():
    world = after_a_failed_reload(3)
    update_beside(world)
    assert (restart_all(world), causes(world, "h1")) == ("second", set())


def test_each_rollback_goes_one_revision_further_back_and_stays():
    world, job = serving(4, spares=1)
    assert world.roll_back() is None
    for revision in ("second", "third"):
        world.reload(revision)
        job = until_next(world, job)
    assert restart_all(world) == "third"
    for expected in ("second", "first"):
        job = world.serve()
        assert world.roll_back() == expected
        assert until_next(world, job).layout.revision == expected
        assert restart_all(world) == expected
        assert causes(world, "h4") == {("revision-rolled-back", "")}
    assert world.roll_back() is None
    assert blamed(world) == []


def test_the_summary_tells_a_rollback_from_a_reload():
    world, job = serving(3)
    for command, order in (
        ("reload", lambda: world.reload("second")),
        ("rollback", world.roll_back),
    ):
        order()
        until_state(world, "h1", "stopping")
        assert world.status("h1").summary.endswith(f", since a {command} replaces it.")
        job = until_next(world, job)
        world.run(3)


def test_a_rollback_ends_the_load_of_a_reload():
    world, job = serving(3)
    world.model.load = (1000, 1000)
    world.reload("second")
    world.until(lambda: len(world.launched) == 2)
    world.run(5)
    world.model.load = (1, 1)
    assert world.roll_back() == "first"
    assert until_next(world, job).layout.revision == "first"
    assert blamed(world) == []


def test_a_rollback_ends_the_crash_loop_of_a_revision_that_a_start_has_brought_up():
    world, _ = serving(3)
    update_beside(world)
    world.model.bad_revisions = ("second",)
    world.stop()
    world.until(lambda: not world.daemons)
    world.start()
    world.until(lambda: world.status("h1").failures == 8, within=200)
    assert world.roll_back() == "first"
    assert world.serve(within=10).layout.revision == "first"


def test_a_rollback_that_gives_no_token_brings_the_later_revision_back():
    world, job = serving(3)
    world.reload("second")
    job = until_next(world, job)
    world.model.bad_revisions = ("first",)
    world.roll_back()
    until_next(world, job)
    assert revisions(world) == ["first", "second", "first", "second"]
