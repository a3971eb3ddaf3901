"""Every panel's query, in a real Prometheus that has watched real servers. CI leaves this out.

`make test-dashboard` runs it. Prometheus's data stays in each test's temporary folder.
"""

import contextlib
import json
import math
import os
import re
import shutil
import time
import urllib.error
import urllib.request

import pytest

from tests.alerts import prometheus as server
from tests.alerts import shipped
from tests.cluster.conftest import deploy, tiny, triton  # noqa: F401
from tests.cluster.slow_model import FOREVER, SlowModel
from tests.cluster.test_replicas_behind_haproxy import QUICK, kill_rank
from tests.cluster.updates import Versions, reload
from tests.hosts import waiting
from tests.vllm import hosts, loopback

pytestmark = [
    pytest.mark.dashboard,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="There is no prometheus on PATH."),
]

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def watching(deployment, folder):
    members = [f"{host}:{deployment.port_base + 4}" for host in deployment.hosts]
    try:
        with server.running(folder, members) as prometheus:
            yield prometheus
    finally:
        print(deployment.evidence())  # noqa: T201 - pytest shows it at a failure


def panels(prometheus, rows, series):
    """Hold that each query of these rows gives numbers. Return each panel's series."""
    end, found, empty = time.time(), {}, []
    for query in (each for each in shipped.QUERIES if each.row in rows):
        own = prometheus.panel(query, "demo", end)
        found.setdefault(query.panel, []).extend(own)
        if not any(math.isfinite(number) for _, numbers in own for number in numbers):
            empty.append(str(query))
        named = set(re.findall(r"{{(\w+)}}", query.legend))
        assert all(set(labels) == named for labels, _ in own), query
    assert empty == []
    for name, labels in series:
        matchers = "".join(f', {label}="{value}"' for label, value in labels.items())
        assert prometheus.now(f'last_over_time({name}{{job="trtd-servers"{matchers}}}[1h])'), name
    (group,) = prometheus.api("rules")["groups"]
    assert [rule for rule in group["rules"] if rule["health"] != "ok"] == []
    return found


def highest(series):
    return max(number for _, numbers in series for number in numbers if math.isfinite(number))


def found_servers(deployment, prometheus):
    """The status, once both replicas serve and Prometheus scrapes just those, each once."""

    def is_settled(status):
        states = [each["state"] for each in status["replicas"]]
        return states == ["serving"] * 2 and not status["rollout"]

    def scraped():
        found = prometheus.now('up{job="trtd-servers"}')
        return sorted(
            (e["metric"]["replica"], e["metric"]["instance"], e["value"][1]) for e in found
        )

    status = deployment.until(is_settled, "both replicas to serve")
    wanted = [(str(e["replica"]), e["endpoints"]["metrics"], "1") for e in status["replicas"]]
    waiting.until(lambda: scraped() == wanted, f"Prometheus to scrape {wanted}")
    return status


def test_triton_through_faults_and_an_update(deploy, tiny, tmp_path):  # noqa: F811
    deployment = deploy(ranks=2, size=4)
    slow, versions = SlowModel(deployment, iteration=0.02), Versions(deployment, tiny)
    gpus = [f"test{deployment.port_base}-{gpu}" for gpu in range(2)]
    keys = {"declared_gpus": gpus, "ranks_per_host": 1, **QUICK}
    deployment.write_spec(**keys)
    with watching(deployment, tmp_path) as prometheus:

        def kill_for_long_enough(replica, serving):
            """The tiny model would be back between two scrapes, so its load waits for them."""
            slow.set(load=FOREVER)
            kill_rank(replica, 1)
            prometheus.until(f"max(max_over_time({serving}[3s])) == 0")
            slow.set(load=0)

        alone = deployment.start().serving()
        prometheus.until('count(trtd_state{state="serving"} == 1) == 4')
        kill_for_long_enough(alone, 'trtd_state{state="serving"}')
        deployment.serving(after=alone["generation"])
        prometheus.until('min(count_over_time(trtd_recovery_seconds{phase="load"}[1h])) > 2')

        deployment.write_spec(replicas=2, **keys)
        reload(deployment, "applied")
        first = found_servers(deployment, prometheus)
        serving = 'trtd_replica_state{replica="2", state="serving"}'
        kill_for_long_enough(first["replicas"][1], serving)
        recovered = 'trtd_replica_recovery_seconds{replica="2", phase="load"}'
        prometheus.until(f"count_over_time({recovered}[1h]) > 2")

        versions.point_at(versions.build("new"))
        reload(deployment, "switched", "--dry-run")
        reload(deployment, "switched")
        deployment.daemon(deployment.hosts[-1]).kill()
        moved = found_servers(deployment, prometheus)
        assert moved["replicas"][0]["endpoints"] != first["replicas"][0]["endpoints"]
        prometheus.until('ALERTS{alertname="TrtdDaemonRestarted"}')

        def has_counted_errors():
            assert deployment.ask(moved) == versions.new_answer
            with pytest.raises(urllib.error.HTTPError):
                deployment.ask(moved, max_tokens=0)
            return prometheus.now('increase(trtd_python_model{count="errors"}[1m]) > 20')

        waiting.until(has_counted_errors, "Prometheus to count errors")
        rows = {query.row for query in shipped.QUERIES} - {"vLLM"}
        found = panels(prometheus, rows, shipped.TRITON_SERIES)

    assert found["Incidents by cause"] == [({"cause": "rank-killed"}, [2])]
    assert 0 < highest(found["Time served"]) < 1
    assert all(set(numbers) == {0, 1} for labels, numbers in found["Readiness by replica"][1:])
    phases = {labels["phase"] for labels, _ in found["Recovery by phase"]}
    assert phases == {"notice", "teardown", "replan", "load"}
    revisions = {labels["revision"] for labels, _ in found["Revisions"]}
    assert revisions == {first["revision"], moved["revision"]}
    gpus_now = {labels["state"]: numbers[-1] for labels, numbers in found["GPUs"]}
    assert gpus_now == {"in-use": 4, "free": 4, "taken": 0, "quarantined": 0}
    assert all(highest(found[name]) > 0 for name in ("Requests", "Errors", "Latency"))


@pytest.mark.skipif(not hosts.installed(), reason=f"{hosts.PROGRAM_VARIABLE} names no vllm.")
def test_vllm_with_good_and_bad_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "TIMEOUT", hosts.START_SECONDS)
    (tmp_path / "options.yaml").write_text(json.dumps(hosts.OPTIONS))
    program, model = map(str, hosts.installed())
    keys = {"vllm": program, "model": model, "options_file": "options.yaml", "pipeline_parallel": 2}
    env = hosts.ON_CPUS | {"PATH": os.defpath, "HF_HOME": str(tmp_path / "huggingface")}
    with (
        loopback.started(tmp_path, size=2, env=env, **keys) as gang,
        watching(gang.deployment, tmp_path) as prometheus,
    ):
        endpoints = gang.serving()["endpoints"]
        headers = {
            "Authorization": f"Bearer {loopback.API_KEY}",
            "Content-Type": "application/json",
        }

        def ask(tokens):
            body = {"model": endpoints["model_name"], "prompt": "Once", "max_tokens": tokens}
            url, data = f"{endpoints['url']}/completions", json.dumps(body).encode()
            _OPENER.open(
                urllib.request.Request(url, data, headers), timeout=waiting.TIMEOUT
            ).close()

        def has_counted_errors():
            ask(2)
            with pytest.raises(urllib.error.HTTPError, match="400"):
                ask(-1)
            return prometheus.now('increase(http_requests_total{status="4xx"}[1m]) > 3')

        waiting.until(has_counted_errors, "Prometheus to count errors")
        found = panels(prometheus, {"vLLM"}, shipped.VLLM_SERIES)
    assert all(highest(found[name]) > 0 for name in ("Requests", "Errors", "Latency"))
