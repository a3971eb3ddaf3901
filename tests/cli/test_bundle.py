"""`trtctl bundle` with bad input and hosts that never answer, and what it takes for a secret."""

import socket

import msgspec
import pytest

from tests import free_ports
from tests.cli.support import as_json, trtctl
from trtd._api import bundle
from trtd._api.polling import Deadline
from trtd._mesh.keys import write_new
from trtd._spec import redaction


def test_it_ends_although_no_host_answers(tmp_path):
    write_new(tmp_path / "cluster.key")
    with free_ports.reserved() as base, socket.create_server(("127.0.0.2", base + 3)):
        keys = f'model_repository = "m"\nhosts = "127.0.0.[2-3]"\nport_base = {base}\n'
        (tmp_path / "m.toml").write_text(keys)
        # Even the reading of the spec gets only half of the time that is left.
        code, report = as_json(tmp_path, "bundle", "m.toml", "-o", "b.tgz", "--timeout", 6)
    assert (code, "spec.toml" in report["files"]) == (0, True)
    assert {"127.0.0.2", "127.0.0.3"} <= {each["host"] for each in report["missing"]}


@pytest.mark.parametrize(("timeout", "seconds"), [(30, 5), (600, 100)])
def test_a_longer_timeout_gives_a_slow_host_longer_to_answer(timeout, seconds):
    assert bundle._answer_seconds(Deadline(timeout)) == pytest.approx(seconds)


def test_a_wrong_spec_is_bundled_and_a_wrong_path_is_refused(tmp_path):
    (tmp_path / "m.toml").write_text('hots = "a"')
    code, report = as_json(tmp_path, "bundle", "m.toml", "-o", "b.tgz")
    assert (code, {"spec.toml", "checks.json"} <= set(report["files"])) == (0, True)
    assert "spec-unreadable" in trtctl(tmp_path, "bundle", "typo.toml", "-o", "c.tgz").stderr
    assert not (tmp_path / "c.tgz").exists()
    assert "No space left" in trtctl(tmp_path, "bundle", "m.toml", "-o", "/dev/full").stderr


def test_a_spec_keeps_its_settings_and_loses_its_secrets(tmp_path):
    (tmp_path / "m.toml").write_text(
        """key_file = "a.key"  # hush1
        server_args = ["--api-key", "hush2", "hush3", "--hf-token=hush4", "--max-num-tokens=8192",
            "--tokenizer", "/models/t", '--config={"api_key": "hush555"}',
            "--http-restricted-api", "health,model-config:pin=hush6"]
        [env]
        VLLM_API_KEY = "hush7"
        PROXY = "http://me:hush8@proxy"
        OTHER = "hf_hush9hush9hush9hush9"
        NCCL_DEBUG = "INFO"
        [host."a[1-2]"]
        gpus = [0, 1]
        """
    )
    text = redaction.spec_file(tmp_path / "m.toml")[0]
    assert "hush" not in text
    kept = msgspec.toml.decode(text)
    assert (kept["key_file"], kept["host"]) == ("a.key", {"a[1-2]": {"gpus": [0, 1]}})
    assert kept["env"]["NCCL_DEBUG"] == "INFO"
    assert {"--max-num-tokens=8192", "/models/t"} <= set(kept["server_args"])


@pytest.mark.parametrize(
    "line",
    [
        "non-default args: {'api_key': ['hushhush'], 'port': 8000}",
        "vllm serve --api-key hushhush",
        "Authorization: Bearer hushhush",
        "HF_TOKEN=hushhush",
        "trtd-key-v1 hushhush",
    ],
)
def test_what_looks_like_a_secret_is_hidden_in_a_log(line):
    hidden = redaction.scrub(line, {})
    assert hidden == line.replace("hushhush", "[redacted]") == redaction.scrub(hidden, {})


def test_a_models_tokens_are_no_secret():
    line = "The first token: after 12 s, max_tokens=1048576, --max-num-tokens 1048576"
    assert redaction.scrub(line, {}) == line
