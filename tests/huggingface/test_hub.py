"""Downloads by the real huggingface_hub, from a mock hub on loopback."""

import collections
import shutil
import sys

import psutil
import pytest

from tests.hosts import waiting
from tests.huggingface.mock_hub import NAME
from tests.huggingface.support import write_model, write_spec
from tests.spec.support import words, write
from trtd._findings import ConditionError, TrtdError
from trtd._servers.huggingface import hub as downloads
from trtd._servers.huggingface import hub_download
from trtd._servers.huggingface.hub_cache import HubModel
from trtd._spec.reader import read_spec
from trtd._survey import offline_check, snapshots


@pytest.fixture
def spec_on(tmp_path, monkeypatch):
    """Gives the spec as a host reads it, and makes this process that host."""

    def spec_on(host, name=NAME, **keys):
        monkeypatch.setenv("HF_HOME", str(tmp_path / host))
        return read_spec(write_spec(tmp_path, name, **keys))

    return spec_on


def outcome(call, unless=("model-downloading",)):
    """Survey as a daemon does, until there is a snapshot or another error."""
    results = collections.deque(maxlen=1)

    def has_ended():
        try:
            results.append(call())
        except TrtdError as error:
            results.append(error)
            return error.findings[0].cause not in unless
        return True

    waiting.until(has_ended, "the download to end")
    return results[0]


def fetched(spec):
    return outcome(lambda: snapshots.fetch(spec))


def progress(spec):
    with pytest.raises(ConditionError) as caught:
        snapshots.fetch(spec)
    return str(caught.value)


def test_a_check_asks_the_hub_nothing(hub, spec_on):
    spec = spec_on("a")
    found = [(each.cause, each.severity) for each in offline_check.findings(spec)]
    assert found == [("model-not-cached", "note")]
    snapshot = snapshots.read(spec)
    assert (snapshot.is_whole, snapshot.model.location, hub.requests) == (False, NAME, [])
    assert downloads._ATTEMPTS == {}


def test_a_gated_model_comes_in_the_background_and_then_needs_no_hub(hub, spec_on, tmp_path):
    folder = write_model(tmp_path / "large", shard_bytes=1 << 20)
    for name in ("pytorch_model.bin", "original/consolidated.00.pth", "onnx/config.json"):
        write(folder / name, "not needed")
    commit, hub.token = hub.push(folder), "hf_secret"
    write(tmp_path / "chat.env", "HF_TOKEN=hf_secret").chmod(0o600)
    spec = spec_on("a", env_file="chat.env")
    hub.lets_weights_through.clear()
    half = f"Downloading commit {commit[:7]}: 50% of 2 MiB."
    waiting.until(lambda: half in progress(spec), "the first shard")
    assert all("hf_secret" not in str(each.cmdline()) for each in psutil.Process().children())
    hub.lets_weights_through.set()
    snapshot = fetched(spec)
    assert snapshot.model.folder == tmp_path / "a/hub/models--acme--llama/snapshots" / commit
    assert (snapshot.model.name, snapshot.model.findings) == (NAME, ())
    assert hub.fetched()[0] == "config.json"
    assert sorted(hub.fetched()) == sorted(snapshot.model.files)
    assert len(hub.fetched()) == 6

    hub.requests.clear()
    assert snapshots.read(spec).revision == snapshot.revision
    offline = spec_on("a", env={"HF_HUB_OFFLINE": 1})
    assert (snapshots.fetch(offline).model.commit, hub.requests) == (commit, [])


def test_a_late_host_gets_the_commit_in_use_and_only_a_reload_moves_on(hub, spec_on, tmp_path):
    in_use = fetched(spec_on("a"))
    newer = hub.push(write_model(tmp_path / "newer", shard_bytes=65))
    late = spec_on("b")
    found = outcome(lambda: snapshots.find(late, in_use.launch_config()))
    assert (found.revision, found.model.commit) == (in_use.revision, hub.first)
    assert snapshots.for_launch(late, found, "gpu01") == late
    assert not any(newer in path for _, path in hub.requests)
    spec = spec_on("a")
    assert outcome(lambda: snapshots.fetch(spec, for_reload=True)).model.commit == newer
    assert snapshots.find(spec, in_use.launch_config()).model.commit == hub.first


def test_a_wrong_size_is_refused_before_the_weights_have_come(hub, spec_on):
    hub.lets_weights_through.clear()
    error = fetched(spec_on("a", tensor_parallel=3))
    assert (type(error), error.findings[0].cause) == (TrtdError, "model-cannot-be-split")


def test_an_outage_is_waited_out_or_served_from_the_cache(hub, spec_on, monkeypatch):
    hub.outage, spec = 503, spec_on("a")
    error = fetched(spec)
    assert (type(error), "it has answered 503" in str(error)) == (ConditionError, True)
    hub.outage = None
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "_RETRY_AFTER", 0)
        outcome(lambda: snapshots.fetch(spec), unless=("hub-unreachable", "model-downloading"))
    assert fetched(spec).model.commit == hub.first
    hub.outage = 503
    (warning,) = outcome(lambda: snapshots.fetch(spec, for_reload=True)).model.findings
    assert (warning.cause, warning.severity) == ("hub-unreachable", "warning")


@pytest.mark.parametrize(
    ("keys", "said"),
    [({"name": "acme/lama"}, "no such model"), ({"model_revision": "v9"}, "'v9'"), ({}, "gated")],
)
def test_what_the_hub_denies_is_refused(hub, spec_on, keys, said):
    hub.token = "hf_secret"
    error = fetched(spec_on("a", **keys))
    assert (type(error), error.findings[0].cause) == (TrtdError, "hub-refused")
    assert said in str(error)


def test_offline_an_empty_cache_is_waited_for(hub, spec_on):
    assert "HF_HUB_OFFLINE is set" in progress(spec_on("a", env={"HF_HUB_OFFLINE": "true"}))
    assert downloads._ATTEMPTS == {}


def test_a_disk_that_is_too_small_gets_no_file(hub, spec_on, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "HF_HOME" in words(fetched(spec_on("a")).findings)
    assert hub.fetched() == []


def test_a_download_of_unknown_size_counts_files_and_ends_with_its_daemon(hub, spec_on):
    hub.lets_weights_through.clear()
    hub.gives_sizes, spec = False, spec_on("a")
    waiting.until(lambda: "5 of 6 files" in progress(spec), "all but the last shard")
    waiting.until(lambda: len(hub.fetched()) == 6, "the last shard to be asked for")
    download = downloads._ATTEMPTS[HubModel.of(spec)].latest
    download._process.stdin.close()  # as the kernel does at a death
    waiting.until(lambda: download.ended_at, "the download to end")
    assert list(HubModel.of(spec).folder.glob("blobs/*.incomplete")) == []


def test_without_the_client_the_servers_python_downloads(tmp_path, monkeypatch):
    for name in ("vllm", "python3"):
        write(tmp_path / "venv/bin" / name, "").chmod(0o755)
    (tmp_path / "vllm").symlink_to("venv/bin/vllm")
    env = {"PATH": str(tmp_path)}
    assert hub_download.python_for("vllm", env) == sys.executable
    monkeypatch.setattr(hub_download.importlib.util, "find_spec", lambda _: None)
    assert hub_download.python_for("vllm", env) == str(tmp_path / "venv/bin/python3")
