"""Every daemon is killed, under real ranks. tests/inprocess has the variants."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import faults
from tests.cluster.daemon_clock import QUICK_STOP, DaemonClock
from tests.cluster.updates import Versions, reload, undisturbed
from tests.hosts import waiting
from trtd._mesh import keys

pytestmark = pytest.mark.cluster


def kill_all(deployment):
    """Return once the status shows a new daemon on every host."""
    old = [deployment.daemon(host) for host in deployment.hosts]
    for daemon in old:
        daemon.kill()
    gone = {None, *(daemon.pid for daemon in old)}

    def are_back():
        members = deployment.status(deployment.attempt_here)["members"]
        return len(members) == len(old) and gone.isdisjoint(each["pid"] for each in members)

    waiting.until(are_back, "new daemons")


def test_successors_ignore_changed_files_and_carry_a_reload_to_its_end(deploy, tiny):
    deployment = deploy(ranks=2)
    DaemonClock(deployment, QUICK_STOP)
    versions = Versions(deployment, tiny)
    status, spec = deployment.start().serving(), deployment.spec.read_text()

    versions.point_at(versions.build("second"))
    keys.write_new(deployment.folder / "cluster.key", replace=True)
    deployment.spec.write_text("broken")
    with undisturbed(deployment, status, versions.old_answer):
        kill_all(deployment)

    deployment.spec.write_text(spec)
    begun, may_end = (faults.Switch(deployment, name) for name in ("begun", "may-end"))
    faults.before_loading(deployment, f"while not {may_end.is_on}: time.sleep(0.05)")
    faults.before_loading(deployment, f"open({str(begun.path)!r}, 'a').close()")

    def interfere():
        try:
            waiting.until(begun.path.exists, "the trial's load")
            kill_all(deployment)
        finally:
            may_end.on()

    with ThreadPoolExecutor() as pool:
        interfering = pool.submit(interfere)
        reload(deployment, "switched")
        interfering.result()
    after = deployment.serving()
    assert after["generation"] == status["generation"] + 1
    assert (deployment.ask(after), deployment.incidents()) == (versions.new_answer, [])
