"""A real vLLM on loopback, from where the hub can be reached. `make test-vllm` runs this."""

import contextlib
import json
import os

import pytest

from tests.hosts import waiting
from tests.vllm import hosts, loopback

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not hosts.installed(), reason=f"{hosts.PROGRAM_VARIABLE} names no vllm."),
]

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "TIMEOUT", hosts.START_SECONDS)
    (tmp_path / "options.yaml").write_text(json.dumps(hosts.OPTIONS))
    env = hosts.ON_CPUS | {"PATH": os.defpath, "HF_HOME": str(tmp_path / "huggingface")}
    own = {"vllm": str(hosts.installed()[0]), "options_file": "options.yaml", "env": env}
    with contextlib.ExitStack() as stack:

        def start(**keys):
            gang = stack.enter_context(loopback.started(tmp_path, size=2, **own | keys))
            stack.callback(lambda: print(gang.deployment.evidence()))  # noqa: T201 - on a failure
            return gang

        yield start


def test_a_model_from_the_hub_is_downloaded_and_served(start, tmp_path):
    gang = start(model=HUB_MODEL, pipeline_parallel=2)
    status = gang.serving()
    assert (status["generation"], status["endpoints"]["model_name"]) == (1, HUB_MODEL)
    assert "Paris" in gang.client.answer(status["endpoints"])
    (weights,) = tmp_path.glob("huggingface/hub/*/snapshots/*/model.safetensors")
    assert "revision-changed" not in gang.trtctl("check")
    assert str(weights.parent) in gang.stop()


def test_a_stop_lets_a_stream_of_one_of_several_api_servers_finish(start):
    model = str(hosts.installed()[1])
    keys = {"pipeline_parallel": 2, "server_args": ["--api-server-count=2"], "stop_timeout": 300}
    gang = start(model=model, **keys)
    gang.client.begin(gang.serving()["endpoints"], tokens=120)
    gang.stop()
    assert gang.client.finish()[1] == "length"
