"""Replicas in the commands that need no daemon, and in the text of a status."""

import click
import msgspec
import pytest

from tests.cli.support import as_json, trtctl
from tests.cluster.conftest import tiny  # noqa: F401
from trtd._api import daemons, waiting
from trtd._cli import status as status_command
from trtd._core.view import Endpoints, MemberView, RankView, ReplicaView, RolloutView
from trtd._daemon.protocol import Status
from trtd._demo.reference import repository


def replica(number, **changes):
    hosts = (f"gpu{2 * number - 1:03}", f"gpu{2 * number:03}")
    entry = ReplicaView(
        replica=number,
        state="serving",
        summary="Serving.",
        generation=number,
        revision="0123456789",
        head=hosts[0],
        hosts=hosts,
        endpoints=Endpoints(http=f"{hosts[0]}:8000"),
        ranks=tuple(RankView(rank=rank, host=host, pid=1) for rank, host in enumerate(hosts)),
    )
    return msgspec.structs.replace(entry, **changes)


def status_of(*replicas, rollout=None):
    roles = {h: "head" if h == each.head else "worker" for each in replicas for h in each.hosts}
    return Status(
        state="serving",
        summary="Serving.",
        deployment="m",
        spec="",
        host="gpu001",
        head="gpu001",
        leader="gpu001",
        members=tuple(MemberView(host=host, role=role) for host, role in roles.items()),
        replicas=replicas,
        wanted_replicas=len({each.replica for each in replicas}),
        ready_replicas=len({each.replica for each in replicas if each.state == "serving"}),
        rollout=rollout,
    )


def text_of(status, **options):
    return click.unstyle("\n".join(status_command.lines(status, **options))).splitlines()


def test_of_64_replicas_those_that_are_alike_share_a_row(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    entries = [
        replica(n, is_updated=n < 20, revision="new" if n < 20 else "old") for n in range(1, 65)
    ]
    entries[39] = replica(40, state="backoff", summary="Backing off.", failures=3, retry_at=1.0)
    status = status_of(*entries, rollout=RolloutView(revision="new", updated=19))
    lines = text_of(status)
    rows = [" ".join(line.split()) for line in lines]
    assert "1-19 serving new up to 19 gpu[001-038] - up to date" in rows
    assert "20-39,41-64 serving old up to 64 gpu[039-078,081-128] - to be replaced" in rows
    assert "40 backoff 0123456789 40 gpu[079-080] gpu079:8000 3 failures in a row" in rows
    assert any(line.startswith("Replica 40: Backing off. The next launch is at") for line in lines)
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 120
    assert sum(" serving " in line for line in text_of(status, every=True)) == 63


def test_a_wait_is_for_all_replicas_unless_fewer_are_asked_for():
    one_down = status_of(replica(1), replica(2, state="loading"))
    assert not waiting.serves(one_down)
    assert waiting.serves(one_down, replicas=1)
    assert not waiting.serves(one_down, replicas=1, after=1)
    whole = status_of(replica(1), replica(2))
    assert waiting.serves(whole, replicas=5, after=1)
    assert not waiting.serves(whole, after=1, of_replica=1)
    assert daemons.most_urgent([whole, one_down]) is one_down


def test_a_rollout_must_stay_stuck_to_end_a_wait():
    def look(is_stuck):
        return status_of(replica(1), rollout=RolloutView(revision="", updated=0, is_stuck=is_stuck))

    watch, long = waiting.RolloutWatch(), waiting.STUCK_SECONDS
    looks = [(True, 0), (False, 1), (True, long), (True, long + 1), (True, 2 * long)]
    verdicts = [watch.judge(look(is_stuck), now) for is_stuck, now in looks]
    assert [each and each.cause for each in verdicts] == [None] * 4 + ["rollout-held"]


@pytest.fixture
def init(tiny, tmp_path):  # noqa: F811
    models = repository.build(tiny, tmp_path, tp=2, pp=1)
    return lambda *options: trtctl(tmp_path, "init", models, "m.toml", *options)


def test_init_writes_the_count_and_plan_places_each_replica(init, tmp_path):
    assert init("--replicas", "0").returncode == 2
    assert "For 3 replicas that makes 6 GPUs." in init("--replicas", "3", "--hosts", "a,b").stdout

    def plan(gpus):
        code, planned = as_json(tmp_path, "plan", "m.toml", "--assume-gpus", gpus)
        assert code == 0
        places = [(each["endpoints"]["http"], each["gpus"]) for each in planned["replicas"]]
        is_short = any(each["cause"] == "too-few-replicas" for each in planned["findings"])
        return places, planned["room_for_a_copy"], is_short

    places = [("a:8000", [[0, 1]]), ("b:8000", [[0, 1]]), ("a:8005", [[2, 3]])]
    assert plan(4) == (places, True, False)
    assert plan(2) == (places[:2], False, True)
    shown = trtctl(tmp_path, "plan", "m.toml", "--assume-gpus", "1").stdout
    assert "1 replica of 2 ranks on 2 hosts" in shown
    assert "So a change costs a load with no service." in shown


def test_the_demo_refuses_more_hosts_than_it_has_ports_for(tmp_path):
    done = trtctl(tmp_path, "demo", "--replicas", "5")
    assert (done.returncode, "--hosts times --replicas" in done.stderr) == (2, True)
