"""Hosts read the model ahead while it serves, and an update waits for that."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.updates import reload
from tests.hosts import waiting
from tests.inprocess.deployment import StandInVersions
from trtd._host import page_cache


def warmth(status):
    return [member["warm_percent"] for member in status["members"]]


@pytest.fixture
def may_read(monkeypatch):
    """While it is clear, the file system does not answer a host that reads ahead."""
    event, load = threading.Event(), page_cache.load
    monkeypatch.setattr(page_cache, "load", lambda *given: event.wait() and load(*given))
    event.set()
    yield event
    event.set()


def test_the_status_shows_how_warm_a_spare_is_and_the_rate_0_turns_it_off(deploy):
    deployment = deploy(ranks=2, spares=1).start()
    deployment.until(lambda status: warmth(status) == [100] * 3, "all hosts to be warm")
    rows = deployment.attempt("status", deployment.spec).stdout.splitlines()
    assert [row.split()[1] for row in rows if row.endswith("100%")] == ["spare"]
    deployment.write_spec(read_ahead_rate=0)
    reload(deployment, "applied")
    deployment.until(lambda status: warmth(status) == [None] * 3, "all hosts to stop reading")


@pytest.mark.parametrize("keys", [{}, {"replicas": 1, "min_ready_time": 0}])
def test_the_old_revision_serves_until_the_new_one_is_read(deploy, tiny, may_read, clock, keys):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    deployment.write_spec(**keys)
    before = deployment.start().until(lambda status: warmth(status) == [100] * 2, "warm hosts")
    may_read.clear()
    versions.point_at(versions.build("second"))
    supervisor = deployment.daemons[before["host"]].supervisor
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(reload, deployment, "switched")
        try:
            # Each command takes over sys.stdout, so the one that ends last must begin first.
            waiting.until(lambda: supervisor.is_reloading, "the reload to begin")
            deployment.until(lambda status: warmth(status) == [0] * 2, "the reading to begin")
            clock.sleep(30)  # longer than a trial may make no progress
            assert deployment.ask(before) == versions.old_answer
            # So `systemctl reload` waits too, though the model serves.
            assert supervisor.is_reloading
        finally:
            may_read.set()
        reloading.result()
    assert (deployment.ask(deployment.serving()), deployment.ranks.loads) == (
        versions.new_answer,
        2,
    )


def test_a_file_system_that_hangs_holds_an_update_up_only_for_the_load_timeout(
    deploy, tiny, may_read
):
    deployment = deploy(ranks=2)
    versions = StandInVersions(deployment, tiny)
    deployment.write_spec(load_timeout=15)
    deployment.start().serving()
    may_read.clear()
    versions.point_at(versions.build("second"))
    done = deployment.attempt("reload", deployment.spec)
    assert done.returncode == 0
    assert "to read the new revision ahead" in done.stdout + done.stderr
