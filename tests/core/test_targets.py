"""Which target counts, and which snapshots a member keeps for it."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from trtd._core import targets
from trtd._core.targets import LaunchConfig, Target
from trtd._daemon.snapshot_cache import SnapshotCache
from trtd._spec.schema import HostSettings, Spec

OLD = LaunchConfig(key="old", revision="old")


def launch_config(revision):
    return LaunchConfig(key=revision, revision=revision)


@pytest.mark.parametrize("third", ["a", "z"])
def test_a_switch_beats_the_end_of_the_trial_during_which_it_was_checked(third):
    trial = targets.switched(Target(launch_config=OLD, after=1), launch_config("m"), OLD, 1)
    settled = targets.settled(trial, trial.launch_config, 2)
    switch = targets.switched(trial, launch_config(third), OLD, 2)
    assert targets.newer(settled, switch) == targets.newer(switch, settled) == switch


def test_many_reloads_that_fail_do_not_push_the_way_back_off_the_snapshots():
    target = targets.switched(Target(launch_config=OLD, after=1), launch_config("new"), OLD, 1)
    snapshots = SnapshotCache("h1", lambda: targets.needed(target))
    spec = Spec(name="m", path=Path("m.toml"), hosts={"h1": HostSettings()}, key_file=Path("key"))
    keys = ["old", target.launch_config.key, *"abcdef"]
    for key in keys:
        snapshots.put(key, SimpleNamespace(spec=spec))
    assert [key for key in keys if snapshots.get(key)] == [
        "old",
        target.launch_config.key,
        "e",
        "f",
    ]
