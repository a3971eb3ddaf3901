"""What the tests of replicas wait for and look at."""

import json

from tests.cluster.loopback import metrics
from tests.hosts import waiting

QUICK = {"min_ready_time": 1}


def all_serving(deployment, count, condition=lambda _: True):
    def is_met(status):
        states = [each["state"] for each in status["replicas"]]
        return states == ["serving"] * count and not status["rollout"] and condition(status)

    return deployment.until(is_met, f"{count} replicas to serve")


def pids(status):
    return [rank["pid"] for each in status["replicas"] for rank in each["ranks"]]


def ready_slots(deployment, host):
    return [slot for slot in range(8) if deployment.get(host, f"/ready/{slot}")[0] == 200]


def trtctl_wait(deployment, *options):
    return json.loads(deployment.trtctl("wait", "--json", "--timeout", "120", *options))


def until_metric(deployment, host, *key, value):
    waiting.until(lambda: metrics(deployment, host).get(key) == value, f"{key} to be {value}")
