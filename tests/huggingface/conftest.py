"""A model's folder, and a mock of the hub that has it."""

import os

import pytest

from tests.hosts import waiting
from tests.huggingface.mock_hub import MockHub
from tests.huggingface.support import write_model
from trtd._servers.huggingface import hub as downloads


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "llama")


@pytest.fixture
def hub(model, monkeypatch):
    """A mock hub that has the model. Every download of this process goes there."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(downloads, "_ATTEMPTS", {})
    mock = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    mock.first = mock.push(model)
    yield mock
    for attempts in downloads._ATTEMPTS.values():
        attempts.latest.cancel()
        attempts.latest.wait(waiting.TIMEOUT)
    mock.close()
