"""Daemons that download their model, and change their server."""

import shutil

import pytest

from tests.cluster.updates import finding, reload, undisturbed
from tests.hosts import waiting
from tests.huggingface.conftest import hub, model  # noqa: F401
from tests.huggingface.mock_hub import NAME
from trtd._api import daemons
from trtd._api.reload import ReloadFollower
from trtd._servers.huggingface import hub as downloads
from trtd._servers.huggingface.hub_download import Download

pytestmark = pytest.mark.usefixtures("hub")


def write_vllm_spec(deployment, **keys):
    deployment.write_spec(
        **dict.fromkeys(("model_repository", "tritonserver", "server_args")),
        server="vllm",
        vllm="stand-in-server",
        model=NAME,
        pipeline_parallel=2,
        env={"HF_HOME": str(deployment.folder / "cache")},
        **keys,
    )


def test_the_status_shows_the_download_and_the_launch_follows_it(deploy, hub):  # noqa: F811
    deployment = deploy(ranks=2)
    write_vllm_spec(deployment)
    hub.lets_weights_through.clear()
    line = f"127.0.0.[2-3], {NAME}: Downloading commit {hub.first[:7]}: "
    status = deployment.start().until(lambda status: line in status["summary"], "the progress")
    assert (status["state"], deployment.ranks.loads) == ("waiting", 0)
    assert finding(status, "model-downloading")["severity"] == "note"

    hub.lets_weights_through.set()
    status = deployment.serving()
    assert deployment.ask(status)
    assert (status["repository"], deployment.ranks.loads) == (f"{NAME}@{hub.first}", 1)


def test_a_check_tells_a_changed_spec_from_a_cache_that_has_another_commit(deploy, hub):  # noqa: F811
    deployment = deploy(ranks=2)
    write_vllm_spec(deployment)
    deployment.start().serving()
    (cached,) = deployment.folder.glob("cache/hub/models--*")
    shutil.copytree(cached / "snapshots" / hub.first, cached / "snapshots" / ("0" * 40))
    (cached / "refs/main").write_text("0" * 40)

    def warns():
        return "revision-changed" in deployment.attempt("check", deployment.spec).stdout

    assert not warns()
    for change in ({"model_name": "other"}, {"model_revision": "1" * 40}):
        write_vllm_spec(deployment, **change)
        assert warns()


def test_triton_serves_until_vllms_model_has_come_and_again_after_a_rollback(
    deploy,
    hub,  # noqa: F811
    loop,
    monkeypatch,
):
    monkeypatch.setattr(Download, "wait", loop.unhurried(Download.wait))
    monkeypatch.setattr(downloads, "_RELOAD_WAIT", 0)
    deployment = deploy(ranks=2)
    before = deployment.start().serving()
    of_triton = deployment.ask(before)
    write_vllm_spec(deployment)
    hub.lets_weights_through.clear()
    with undisturbed(deployment, before, of_triton):
        assert finding(reload(deployment, "refused", "--timeout=1"), "model-downloading")
    assert deployment.status()["last_reload"] is None

    def say(sentence):
        if f"127.0.0.[2-3], {NAME}: Downloading commit {hub.first[:7]}: " in sentence:
            monkeypatch.setattr(downloads, "_RELOAD_WAIT", waiting.TIMEOUT)
            hub.lets_weights_through.set()

    monkeypatch.setenv("TRTD_RUNTIME_DIR", deployment.env["TRTD_RUNTIME_DIR"])
    follower = ReloadFollower(daemons.connect(str(deployment.spec)), waiting.TIMEOUT, say=say)
    assert follower.run().result == "switched"
    assert deployment.ask(deployment.serving()) != of_triton
    assert "was refused" not in deployment.log(before["head"])
    reload(deployment, "unchanged")

    deployment.trtctl("rollback", deployment.spec)
    after = deployment.serving()
    assert (after["revision"], deployment.ask(after)) == (before["revision"], of_triton)
    assert after["endpoints"] == before["endpoints"]
