import socket
import time
from pathlib import Path

import pytest

from trtd._daemon.client import ControlClient
from trtd._findings import TrtdError


@pytest.mark.parametrize("backlog", [0, 8], ids=["full", "with-room"])
def test_a_daemon_is_called_silent_only_after_it_had_its_time(tmp_path, monkeypatch, backlog):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setattr("trtd._daemon.client._STATUS_SECONDS", 1)
    with socket.socket(socket.AF_UNIX) as frozen, socket.socket(socket.AF_UNIX) as earlier:
        frozen.bind("control")
        frozen.listen(backlog)
        earlier.connect("control")
        asked = time.monotonic()
        with pytest.raises(TrtdError, match="has not answered within 1 s"):
            ControlClient(Path("control")).status()
        assert time.monotonic() - asked > 0.9
