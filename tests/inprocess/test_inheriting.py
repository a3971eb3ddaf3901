"""Members that start with the state which a Slurm job passes to its successor."""

import shutil

import pytest

from tests.cluster.loopback import causes
from tests.cluster.updates import reload
from tests.inprocess.deployment import StandInVersions
from trtd._daemon import records
from trtd._slurm.chain import Served
from trtd._spec.reader import read_spec


def hand_over(deployment):
    """Stop all members, and start them with nothing but what the first has passed on."""
    assert set(deployment.stop()) == {0}
    files = {host: deployment.state_folder(host) / records.STATE_FILE for host in deployment.hosts}
    served = Served.of(records.read(files[deployment.hosts[0]], records.State), load_seconds=1)
    for host, path in files.items():
        shutil.rmtree(path.parent)
        records.write(path, served.first_state(read_spec(deployment.spec), host))
    return deployment.start().serving()


@pytest.mark.parametrize("replicas", [None, 1])
def test_only_a_reload_or_a_rollback_changes_the_revision(deploy, tiny, replicas):
    deployment = deploy(ranks=2, replicas=replicas, min_ready_time=0)
    versions = StandInVersions(deployment, tiny)
    first = deployment.start().serving()
    versions.point_at(versions.build("second"))
    assert deployment.ask(hand_over(deployment)) == versions.old_answer

    reload(deployment, "switched")
    assert deployment.ask(hand_over(deployment)) == versions.new_answer

    deployment.trtctl("rollback", deployment.spec)
    for _ in range(2):
        status = hand_over(deployment)
        assert status["revision"] == first["revision"]
        assert "revision-rolled-back" in causes(status)
