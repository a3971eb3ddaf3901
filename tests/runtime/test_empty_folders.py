"""The folders that killed Triton servers leave in /tmp. The servers here are `sleep` by name."""

import os
import shutil
import time

import psutil

from tests.host.support import until
from tests.runtime.rig import released
from trtd._core import actions
from trtd._runtime import launch
from trtd._servers.triton import empty_folders


def test_only_an_empty_folder_from_between_the_times_is_removed(tmp_path):
    made = {"python_env_early0": 99, "python_env_ended0": 150, "python_env_later0": 200}
    made |= {"python_env_filled": 150, "python_env_of_a_user": 150}
    (tmp_path / "python_env_filled/0").mkdir(parents=True)
    for name, at in made.items():
        (tmp_path / name).mkdir(exist_ok=True)
        os.utime(tmp_path / name, (at, at))
    empty_folders.remove_between(tmp_path, 100, 200)
    assert made.keys() - os.listdir(tmp_path) == {"python_env_ended0"}


@released
async def test_after_a_load_those_go_that_are_older_than_every_server(rig, monkeypatch):
    asked = []
    monkeypatch.setattr(launch, "_TIDY_DELAY", 0)
    monkeypatch.setattr(empty_folders, "remove_between", lambda *each: asked.append(each))
    (program := rig.folder / "tritonserver").symlink_to(shutil.which("sleep"))
    server = psutil.Process(await rig.start(f"exec {program} 300"))
    await until(lambda: server.name() == "tritonserver")
    monkeypatch.setattr(time, "time", lambda: server.create_time() + 100)
    rig.launch.perform(actions.Loaded())
    ((parent, since, before),) = await until(lambda: asked)
    assert (str(parent), since) == ("/tmp", psutil.Process().create_time())
    assert before < server.create_time()
