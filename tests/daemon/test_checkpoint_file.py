"""The checkpoint as a stored format. Its sample is a head's, while a reload's revision loads."""

import json
import os
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from tests.daemon.test_store import VERSION_1, holds
from trtd._core import actions, events, node
from trtd._core.checkpoint import resuming
from trtd._core.config import Config
from trtd._daemon import checkpoint_file
from trtd._findings import TrtdError

SAMPLE = VERSION_1 / "checkpoint.json"


def test_version_1_opens_whole(tmp_path):
    checkpoint_file.write(tmp_path / "again", checkpoint_file.read(SAMPLE))
    new, old = (json.loads(path.read_text()) for path in (tmp_path / "again", SAMPLE))
    assert holds(new, old)


def test_a_head_goes_on_with_the_load_of_version_1():
    saved = checkpoint_file.read(SAMPLE)
    config, now = Config.of(saved.spec, saved.host, incarnation=1, pid=1), 14210.0
    resumed = resuming.resume(saved.node, config, dict.fromkeys(saved.staged, config), now)
    assert actions.Dial(("gpu02", "gpu03")) in resuming.unfinished(resumed)

    resumed, todo = node.step(resumed, events.Tick(1.8e9), now)
    sent = {each.host: each.message for each in todo if isinstance(each, actions.Send)}
    generation, assigned = saved.node.member.grant.generation, sent["gpu02"].body.assignment
    assert (assigned.generation, assigned.step) == (generation, "launch")
    assert sent["gpu02"].incarnation == generation.incarnation
    assert (node.status(resumed, now).state, resumed.member.target.on_trial) == ("loading", True)


def test_a_path_need_not_be_utf_8(tmp_path):
    saved = checkpoint_file.read(SAMPLE)
    spec = replace(saved.spec, model_repository=Path(os.fsdecode(b"/models/\xff")))
    checkpoint_file.write(tmp_path / "file", msgspec.structs.replace(saved, spec=spec))
    assert checkpoint_file.read(tmp_path / "file").spec == spec


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"version": 99}', "version 99"),
        ('{"version": 1}', "missing"),
        ("[]", "version None"),
        ('{"vers', "Unterminated"),
    ],
)
def test_one_that_cannot_be_read_is_refused_with_the_reason(tmp_path, text, reason):
    (tmp_path / "file").write_text(text)
    with pytest.raises(TrtdError, match=reason) as caught:
        checkpoint_file.read(tmp_path / "file")
    assert caught.value.findings[0].cause == "daemon-not-resumed"
