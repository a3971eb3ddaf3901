"""trtctl's commands and the HTTP routes, against a running deployment."""

import json
import subprocess
import tarfile

import psutil
import pytest

from tests.cluster.daemon_clock import QUICK_STOP, DaemonClock
from tests.cluster.loopback import BIN, metrics
from tests.hosts import waiting
from trtd._daemon import last_lines

pytestmark = pytest.mark.cluster


def lines_until(process, wanted):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if wanted(line):
            return seen
    raise AssertionError(f"It ended after {seen}")


@pytest.fixture
def background():
    """Commands that go on until they are ended. `timeout` turns a missing line into a failure."""
    started = []

    def start(deployment, *words):
        command = ["timeout", str(waiting.TIMEOUT), BIN / "trtctl", *words]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, env=deployment.env, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.terminate()


def test_an_incident_shows_in_every_command_route_and_metric(deploy, background):
    deployment = deploy(ranks=2, spares=1, host_timeout=3)
    DaemonClock(deployment, QUICK_STOP)
    head, worker, spare = deployment.hosts
    assert deployment.attempt("wait", deployment.spec, "--timeout", "0").returncode == 1
    deployment.start().trtctl("wait", deployment.spec)
    status = deployment.status()
    assert [deployment.get(host, "/ready")[0] for host in deployment.hosts] == [200, 503, 503]
    assert [deployment.get(host, "/live")[0] for host in deployment.hosts] == [200, 200, 200]
    assert deployment.get(head, "/other")[0] == 404
    assert metrics(deployment, head)["trtd_probe_latency_seconds",] > 0

    watch = background(deployment, "status", "--watch", "--json")
    follow = background(deployment, "logs", "--rank", "1", "--follow", "--json")
    assert json.loads(watch.stdout.readline())["generation"] == 1
    assert json.loads(follow.stdout.readline())["host"] == worker
    psutil.Process(status["ranks"][1]["pid"]).kill()
    deployment.trtctl("wait", deployment.spec, "--after", "1")
    lines_until(watch, lambda line: json.loads(line)["generation"] == 2)
    lines_until(follow, lambda line: '"generation": 2' in line and "Rank 1 is using GPU" in line)

    incident = json.loads(deployment.trtctl("incidents", "show", "1", "--json"))
    assert [incident[key] for key in ("cause", "host", "rank", "recovered_by")] == [
        "rank-killed",
        worker,
        1,
        2,
    ]
    milestones = [moment["milestone"] for moment in incident["timeline"]]
    assert milestones == ["fault", "noticed", "stopped", "launched", "token"]
    assert incident["lines"][-1] in deployment.trtctl("logs", "-r", "1", "-g", "1", "-n", "1")
    assert "rank-killed" in deployment.trtctl("incidents", deployment.spec)
    assert "first token" in deployment.trtctl("incidents", "show", deployment.spec)
    assert "no incident of generation 7" in deployment.attempt("incidents", "show", "7").stderr
    assert "rank 5" in deployment.attempt("logs", "--rank", "5").stderr

    waiting.until(lambda: metrics(deployment, spare)["trtd_state", "serving"], "the spare to hear")
    seen = metrics(deployment, spare)
    assert seen["trtd_generation",] == 2
    assert seen["trtd_ready",] == 0
    assert seen["trtd_restarts_total", "rank-killed"] == 1
    assert seen["trtd_restarts_total", "host-lost"] == 0
    assert seen["trtd_recovery_seconds", "load"] == incident["phases"]["load"]
    assert [seen["trtd_members", role] for role in ("head", "worker", "spare", "absent")] == [
        1,
        1,
        1,
        0,
    ]

    holder = deployment.state_folder(head)
    (host,) = {rank["host"] for rank in deployment.status()["ranks"]} - {head}
    waiting.until(
        lambda: any(
            each.generation.number == 2 and each.host == host and "rank 1: " in each.lines[-1]
            for each in last_lines.read(holder)
        ),
        "the worker's lines to reach the head",
    )
    (other,) = set(deployment.hosts) - {head, host}
    deployment.daemons[host].kill()
    deployment.daemons[host].wait()
    deployment.serving(after=2)
    lost = deployment.incidents()[-1]
    assert (lost["cause"], lost["host"]) == ("host-lost", host)
    assert any(line.startswith("rank 1: ") for line in lost["lines"])

    deployment.env["TRTD_RUNTIME_DIR"] += "/elsewhere"  # where there is no control socket
    deployment.trtctl("bundle", deployment.spec, "-o", deployment.folder / "b.tgz", "--timeout", 4)
    with tarfile.open(deployment.folder / "b.tgz") as bundle:
        log = bundle.extractfile(f"demo-bundle/hosts/{worker}/logs/g1/rank1.log").read().decode()
        assert "Rank 1 is using GPU" in log
        log = bundle.extractfile(f"demo-bundle/hosts/{head}/daemon.log").read().decode()
        assert log.splitlines()[0] in deployment.log(head)
    deployment.trtctl("stop", deployment.spec)
    assert [deployment.daemons[each].wait(waiting.TIMEOUT) for each in (head, other)] == [0, 0]
    assert deployment.status()["state"] == "stopped"
    assert deployment.incidents()[1:] == [lost]
