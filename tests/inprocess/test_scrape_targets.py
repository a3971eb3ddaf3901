"""/targets, by which Prometheus finds the servers, and the metrics of revisions and GPUs."""

import json

import pytest

from tests.cluster.loopback import metrics
from tests.hosts import waiting
from tests.inprocess.replicas import QUICK, trtctl_wait, until_metric
from trtd._core.view import Endpoints, View
from trtd._daemon import scrape_targets


def listed(deployment):
    """What all members answer, as (member, labels, targets)."""
    answers = {host: json.loads(deployment.get(host, "/targets")[1]) for host in deployment.hosts}
    found = [(host, e["labels"], e["targets"]) for host, own in answers.items() for e in own]
    return sorted(found, key=lambda each: each[1]["replica"])


def wait_until_listed(deployment, status):
    wanted = [
        (
            e["head"],
            {"deployment": "demo", "replica": str(e["replica"])},
            [e["endpoints"]["metrics"]],
        )
        for e in status["replicas"]
    ]
    waiting.until(lambda: listed(deployment) == wanted, f"the members to list {wanted}")


def test_each_server_is_listed_by_its_head_alone_wherever_it_moves(deploy):
    deployment = deploy(ranks=1, size=3, **QUICK).start()
    alone = deployment.serving()
    wait_until_listed(deployment, alone)
    assert metrics(deployment, alone["head"])["trtd_revision_info", alone["revision"]] == 1
    until_metric(deployment, alone["head"], "trtd_gpus", "free", value=2)

    deployment.kill_rank(alone, 0)
    deployment.serving(after=alone["generation"])
    until_metric(deployment, alone["head"], "trtd_restarts_total", "rank-killed", value=1)

    deployment.write_spec(replicas=2, **QUICK)
    deployment.trtctl("reload")
    both = trtctl_wait(deployment)
    wait_until_listed(deployment, both)
    for host in (each["head"] for each in both["replicas"]):  # the metrics follow the reload
        until_metric(deployment, host, "trtd_replicas_ready", value=2)
        until_metric(deployment, host, "trtd_ready", value=1)
    assert metrics(deployment, alone["head"])["trtd_restarts_total", "rank-killed"] == 1

    deployment.trtctl("drain", alone["head"])
    moved = trtctl_wait(deployment)
    assert alone["head"] not in [each["head"] for each in moved["replicas"]]
    wait_until_listed(deployment, moved)
    for state, number in (("in-use", 2), ("free", 0), ("taken", 0), ("quarantined", 0)):
        until_metric(deployment, moved["leader"], "trtd_gpus", state, value=number)


@pytest.mark.parametrize(
    ("state", "endpoint", "count"),
    [("stalled", "a:8002", 1), ("loading", "a:8002", 0), ("serving", None, 0)],
    ids=["stalled", "its port is not open yet", "it has no metrics, as trtllm-serve"],
)
def test_a_server_is_listed_only_if_it_can_be_scraped(state, endpoint, count):
    endpoints = Endpoints(http="a:8000", metrics=endpoint)
    view = View(state=state, summary="", head="a", endpoints=endpoints)
    assert len(scrape_targets.groups("demo", "a", [(1, view)])) == count
