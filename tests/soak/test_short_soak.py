"""A few of the soak's events, and a moment of its load.

This checks recoveries, answers, failed requests, loads, leftovers and the ceilings on what a host
holds. It is too short to find a slow leak, and only reports the times of /ready.
"""

import pytest

from tests.hosts import waiting
from tests.soak import rig
from tests.soak.kinds import step
from tests.soak.series import Episode, Moment
from tests.soak.soak import Soak

pytestmark = pytest.mark.hosts

EPISODES = [
    Episode(
        (step("fatal-xid", "worker"), step("kill-server", "head", Moment.AT_ONCE)),
        (step("status", moment=Moment.MEANWHILE),),
    ),
    Episode((step("update-broken"),), (step("kill-daemon", "leader", Moment.MEANWHILE),)),
]


def test_it_comes_through_overlapping_faults_a_bad_update_and_a_load(boot, tmp_path):
    # No load here is endless, and one that a busy machine holds up must not be begun again.
    soaked = rig.Rig(boot(rig.SIZE), load_seconds=0.3, load_margin=waiting.TIMEOUT)
    soak = Soak(soaked, tmp_path, idle_seconds=0.1)
    soak.events(EPISODES, needs_long_series=False)
    soak.load(seconds=1)
    assert soak.complaints == []
