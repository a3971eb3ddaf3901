import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from trtd._daemon import protocol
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


def test_a_question_that_a_daemon_ends_without_answering_goes_to_its_successor(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as held, ThreadPoolExecutor() as pool:
        held.bind("control")
        held.listen()
        held.settimeout(60)
        answer = pool.submit(ControlClient(Path("control")).ask, protocol.HasRanks(), bool)
        for reply in (b"", b'{"body": true}\n'):
            with held.accept()[0] as connection:
                assert b"has-ranks" in connection.recv(1000)
                connection.sendall(reply)
        assert answer.result() is True
