"""Replicas under the unit and behind HAProxy, on hosts that lose their network or their power."""

import json

import pytest

from tests.hosts import waiting
from tests.hosts.cluster import SHARE
from tests.hosts.deployment import Deployment, finish, skip_unloading
from tests.hosts.haproxy import PROXY, SteadyClient

pytestmark = pytest.mark.hosts

TIMEOUTS = {"drain_delay": 1, "min_ready_time": 1, "host_timeout": 5, "gather_timeout": 1}
SLOW_LOAD = f"""
import os, time
while os.path.exists("{SHARE}/loading"):
    time.sleep(0.1)
"""


def ranks(status):
    return {each["replica"]: each["ranks"] for each in status["replicas"]}


def test_replicas_serve_through_a_split_in_a_rollout_an_upgrade_and_a_power_cut(boot):
    cluster = boot(6)
    node1, node2, node3, proxy, node5, spare = cluster.hosts
    members = [node1, node2, node3, node5, spare]
    # With reading ahead, the replica whose hosts have read the new revision first would go first.
    demo = Deployment(cluster, ranks=2, hosts=members, replicas=2, read_ahead_rate=0, **TIMEOUTS)
    skip_unloading(members)
    demo.systemctl("start")

    def settled(hosts=members):
        def is_settled(status):
            states = [each["state"] for each in status["replicas"]]
            present = [each["host"] for each in status["members"] if each["pid"]]
            is_whole = present == [host.name for host in hosts]
            return states == ["serving"] * 2 and is_whole and not status["rollout"]

        return demo.wait_for_status(node1, is_settled, "two replicas to serve")

    def failures():
        for client in clients:
            client.wait_for_answers()
        return [client.failures() for client in clients]

    first = settled()
    ports = ("--http", "0.0.0.0:8000", "--grpc", "0.0.0.0:8001", "--user", "haproxy")
    proxy.write("/etc/haproxy/haproxy.cfg", node1.run("trtctl", "proxy-config", "demo", *ports))
    proxy.run("systemctl", "start", "haproxy")
    live = f"{PROXY}:8000/v2/health/live"
    waiting.until(lambda: not cluster.client.attempt("curl", "-f", live).returncode, "HAProxy")
    clients = [SteadyClient(demo, protocol) for protocol in ("http", "grpc")]

    # No second copy fits, so replica 1 is loading when the network splits off replica 2.
    node1.run("cp", "--archive", f"{SHARE}/demo", f"{SHARE}/second")
    with (cluster.share / "second/repository/tensorrt_llm/1/model.py").open("a") as model:
        model.write(SLOW_LOAD)
    (cluster.share / "loading").touch()
    for host in members:
        spec = host.run("cat", demo.spec_path)
        host.write(demo.spec_path, spec.replace(f"{SHARE}/demo/repo", f"{SHARE}/second/repo"))
    reloading = node1.start("trtctl", "reload", "demo")
    demo.wait_for_status(node1, lambda now: now["replicas"][0]["state"] == "loading", "a load")
    cluster.network.partition([node1, node2, spare], [node3, node5])
    apart = demo.wait_for_status(
        node3,
        lambda now: "reload-rolled-back" in json.dumps(now["findings"]),
        "its side to give the rollout up",
    )
    assert ranks(apart)[2] == ranks(first)[2]
    cluster.network.heal()
    (cluster.share / "loading").unlink()
    reloading.communicate(timeout=waiting.TIMEOUT)
    second = settled()
    revisions = {each["revision"] for each in second["replicas"]}
    assert (len(revisions), revisions == {first["revision"]}) == (1, reloading.returncode == 1)
    assert failures() == [0, 0]

    finish([node2.start("trtctl", "restart-daemon", "demo")])
    assert (ranks(settled()), failures()) == (ranks(second), [0, 0])

    lost = demo.host(second["replicas"][1]["hosts"][1])
    lost.power_off()
    third = settled([host for host in members if host is not lost])
    assert ranks(third)[1] == ranks(second)[1]
    assert all(count <= 1 for count in failures())  # the request in flight
    incidents = json.loads(node1.run("trtctl", "incidents", "list", "demo", "--json"))["incidents"]
    assert [(each["replica"], each["host"], each["cause"]) for each in incidents] == [
        (2, lost.name, "host-lost")
    ]
