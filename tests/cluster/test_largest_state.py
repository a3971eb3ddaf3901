"""Every command, against as much state as the limits allow. None may disturb the model."""

import json
import tarfile

import msgspec
import pytest

from tests.cluster import faults
from tests.cluster.daemon_clock import QUICK_STOP, DaemonClock
from tests.cluster.loopback import causes
from tests.cluster.updates import undisturbed
from tests.daemon.test_store import VERSION_1, numbered
from tests.hosts import waiting
from trtd._cli.trtctl import main as trtctl
from trtd._core.persistent_state import PersistentState, Quarantined
from trtd._daemon import records
from trtd._host import folders
from trtd._runtime import logs

pytestmark = pytest.mark.cluster

# Control characters take six bytes each in an answer.
LINE = "I1229 05:00:00.000000 1 http_server.cc:4580] " + "\x01" * 54 + "x" * 3996 + "\n"
MOST_GPUS = 1024
# These need no daemon, or start a cluster of their own.
WITHOUT_A_DAEMON = {
    *("completion", "demo", "demo-model", "explain", "files", "init", "install", "keygen")
}


def fill(folder):
    """A member's state folder, before its daemon starts."""
    sample = records.read(
        VERSION_1 / "incidents/7-gpu01-1a2b.json", records.IncidentRecord
    ).incident
    fault = msgspec.structs.replace(sample.fault, lines=("\x01" * 400,) * 20)
    largest = msgspec.structs.replace(sample, fault=fault)
    (folder / records.INCIDENT_FOLDER).mkdir(parents=True)
    for number in range(1, records.KEPT_INCIDENTS + 1):
        record = records.IncidentRecord(version=1, incident=numbered(largest, number))
        path = folder / records.INCIDENT_FOLDER / f"{number}-gpu01-1.json"
        path.write_bytes(msgspec.json.encode(record))
    quarantine = tuple(
        Quarantined(id=f"GPU-{index}", index=index, since=0, reason="It fell off the bus. " * 10)
        for index in range(1, MOST_GPUS)
    )
    persistent = PersistentState(highest_generation=records.KEPT_INCIDENTS, quarantine=quarantine)
    records.write(
        folder / records.STATE_FILE, records.State(version=1, incarnation=1, persistent=persistent)
    )


def test_every_command_works_and_the_model_serves_on(deploy, tiny):
    deployment = deploy(ranks=2)
    DaemonClock(deployment, QUICK_STOP)
    spec, (head, worker) = deployment.spec, deployment.hosts
    for host in deployment.hosts:
        fill(deployment.folder / "state/trtd" / folders.deployment_key(spec) / host)
    status = deployment.start().serving()
    lines = logs.MAX_BYTES // len(LINE) - 16  # room for what the rank itself has written
    for rank, host in enumerate(deployment.hosts):
        log = deployment.state_folder(host) / f"logs/g{status['generation']}/rank{rank}.log"
        logs.older_part(log).write_text(LINE * lines)
        with log.open("a") as file:
            file.write(LINE * lines)
    ran = set()

    def run(*words, fails=False):
        ran.add(words[0])
        done = deployment.attempt(*words)
        assert (done.returncode, "Traceback" in done.stderr) == (int(fails), False), done.stderr
        return done.stdout

    known = deployment.incidents()
    assert len(known) == records.KEPT_INCIDENTS
    with undisturbed(deployment, status, faults.expected_answer(tiny), incidents=known):
        assert run("logs", spec, "--rank", 0, "--json").count("http_server.cc:4580") == 2 * lines
        assert run("logs", spec, "--rank", 1, "-n", 3).count("http_server.cc:4580") == 3
        assert len(run("incidents", spec).splitlines()) == 1 + records.KEPT_INCIDENTS
        assert "Last lines" in run("incidents", "show", spec)
        listed = json.loads(run("quarantine", "list", spec, "--json"))["quarantine"]
        assert len(listed) == 2 * (MOST_GPUS - 1)
        for command in ("status", "wait", "plan", "check", "reload", "retry", "restart-daemon"):
            run(command, spec)
        run("accept", spec, "--report", deployment.folder / "report.json")
        run("bundle", spec, "--output", deployment.folder / "bundle.tar.gz")
        with tarfile.open(deployment.folder / "bundle.tar.gz") as bundle:
            log = f"demo-bundle/hosts/{worker}/logs/g{status['generation']}/rank1.log"
            assert bundle.extractfile(log).read().endswith(LINE.encode())
        run("proxy-config", spec, "--http", ":8000")
        run("rollback", spec, fails=True)
        run("drain", worker, spec, fails=True)
        run("resume", worker, spec)
        assert deployment.get(head, "/metrics")[0] == 200
    run("restart", spec)
    assert "internal-error" not in causes(deployment.status())
    assert [daemon.poll() for daemon in deployment.daemons.values()] == [None, None]

    run("stop", spec)
    assert [daemon.wait(waiting.TIMEOUT) for daemon in deployment.daemons.values()] == [0, 0]
    assert ran == set(trtctl.commands) - WITHOUT_A_DAEMON - {"gateway"}  # it asks only `status`
