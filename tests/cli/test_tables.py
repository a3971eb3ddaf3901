"""Tables fit the terminal and lose nothing."""

import click
import pytest

from trtd._cli import output, status
from trtd._core.persistent_state import Quarantined
from trtd._core.view import GpuView, MemberView, RankView
from trtd._daemon.protocol import Status
from trtd._spec.hostlist import fold

HOSTS = fold(f"gpu{number}" for number in range(100, 1000, 6))


def table(*rows):
    return [click.unstyle(line) for line in output.table(("HOST", "ROLE", "GPUS"), rows)]


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_a_long_list_goes_on_in_further_lines(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    _, head, *spares = lines = table(["gpu1", "head", "0,2"], [HOSTS, "spare", ""])
    assert columns - 4 <= max(map(len, lines)) <= columns
    assert (head.split(), spares[0].split()[1:]) == (["gpu1", "head", "0,2"], ["spare", "-"])
    assert "".join(line.split()[0] for line in spares) == HOSTS


def test_names_and_sentences_stay_whole_for_grep(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    row = ["a" * 100, "one, two, " * 20 + "three", "0,1,2"]
    assert table(row)[1:] == ["  ".join(row)]


def test_the_status_says_which_ranks_and_gpus_it_means(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    gpus = tuple(GpuView(index=index, id=f"GPU-{index}") for index in range(2))
    faulty = Quarantined(id="GPU-2", index=2, reason="Xid 79", since=0)
    members = (
        MemberView(host="a1", role="worker", gpus=gpus, offered_gpus=(0, 1), version="0.4.0"),
        MemberView(host="a2", role="head", gpus=gpus[:1], offered_gpus=(0, 1), version="0.3.0"),
        MemberView(host="a3", role="spare", offered_gpus=(0, 1), quarantine=(faulty,)),
    )
    ranks = tuple(RankView(rank=n, host=h, pid=1) for n, h in enumerate(["a2", "a1", "a1"]))
    names = {"deployment": "m", "spec": "m.toml", "host": "a1", "head": "a2"}
    shown = status.lines(Status(state="serving", summary="", members=members, ranks=ranks, **names))
    assert shown[-3:] == [
        "a2     head    rank 0     GPU 0; GPU 1 is free                     -         0.3.0",
        "a1     worker  ranks 1-2  GPUs 0-1                                 -         0.4.0",
        "a3     spare   -          GPUs 0-1 are free; GPU 2 is quarantined  -         -",
    ]
