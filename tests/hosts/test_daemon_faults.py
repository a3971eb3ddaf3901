"""What befalls the daemon itself under systemd: its death, a stop, a bad disk and other users."""

import json

import msgspec
import pytest

from tests.hosts import waiting
from tests.hosts.clients import LONG_ANSWER, Brake, IdleConnection, LongRequest
from tests.hosts.deployment import STATE, USER, causes, finish
from tests.hosts.recovery import HOST_LOST, NEVER, Service, placements
from trtd._core.persistent_state import PersistentState, Quarantined
from trtd._daemon import records

pytestmark = pytest.mark.hosts

UNWRITABLE = "state-unwritable"


def test_the_ranks_outlive_their_daemons_until_one_cannot_come_back(boot):
    demo = Service(boot(3))
    head, worker, spare = demo.hosts
    first = demo.start()
    with demo.no_request_fails(first):
        for hosts, signal in (([worker], "KILL"), ([head], "STOP"), (demo.hosts, "KILL")):
            demo.signal_daemons(hosts, signal)
    assert demo.assert_undisturbed(first)["failures"] == 0
    for host in demo.hosts:
        unit = host.properties(demo.unit, "ActiveState", "NRestarts")
        assert unit == {"ActiveState": "active", "NRestarts": "0"}
    warnings = head.journal(f"--unit={demo.unit}", "--priority=warning")
    assert (warnings.count("[daemon-restarted]"), "was frozen" in warnings) == (2, True)
    metrics = demo.cluster.client.run("curl", "-sSf", "node2:8004/metrics")
    assert 'trtd_daemon_restarts_total{deployment="demo",reason="killed"} 2.0' in metrics

    head.run("sh", "-c", "echo 1/0 >>$(ls /opt/trtd/lib/python3*/site-packages/trtd/_aio.py)")
    demo.override([head], Restart="no")
    head.run("systemctl", "daemon-reload")
    demo.signal(head, demo.status(head)["members"][0]["pid"], "KILL")
    incidents = [(first["generation"], "node1", HOST_LOST)]
    demo.assert_recovered(first, incidents=incidents, hosts=[worker, spare])
    waiting.until(lambda: head.property(demo.unit, "ActiveState") == "failed", "the unit to fail")
    assert (head.property(demo.unit, "ExecMainStatus"), demo.leftovers(head)) == ("1", [])
    assert "It is not started again" in demo.status_line(head)


def test_systemd_brings_back_a_supervisor_that_is_killed_or_frozen_and_the_counts_survive(boot):
    demo = Service(boot(2))
    head, worker = demo.hosts
    demo.override(WatchdogSec=5, RestartSec=0)
    status, incidents = demo.start(), []

    for host, signal in ((worker, "STOP"), (head, "KILL")):
        host.run("systemctl", "kill", "--kill-whom=main", f"--signal={signal}", demo.unit)
        waiting.until(lambda h=host: h.property(demo.unit, "NRestarts") == "1", "a new member")
        incidents.append((status["generation"], host.name, HOST_LOST))
        status = demo.assert_recovered(status, incidents=incidents)
        assert status["failures"] == len(incidents)
        assert ("Watchdog timeout" in demo.journal(host)) == (signal == "STOP")
    for host in demo.hosts:
        unit = host.properties(demo.unit, "ActiveState", "NRestarts")
        assert unit == {"ActiveState": "active", "NRestarts": "1"}


def test_the_counts_survive_on_disk_when_every_member_is_killed(boot):
    demo = Service(boot(2))
    demo.override(RestartSec=0.5)
    first = demo.start()
    demo.kill_rank(first, 1)
    incidents = [(first["generation"], "node2", "rank-killed")]
    second = demo.assert_recovered(first, incidents=incidents)

    for signal in ("STOP", "KILL"):  # so that neither sees the other die
        for host in demo.hosts:
            demo.signal_member(host, signal)
    incidents.append((second["generation"], "node1", HOST_LOST))
    assert demo.assert_recovered(second, incidents=incidents)["failures"] == 2


def test_a_stop_lets_requests_finish_and_does_not_wait_for_an_idle_connection(boot):
    demo = Service(boot(2), stop_timeout=NEVER)
    head, worker = demo.hosts
    brake = Brake(demo)
    status = demo.start()

    for host in (worker, head):
        stop_with_requests_under_way(demo, brake, host)
        demo.systemctl("start", [host])
        status = demo.assert_recovered(status, incidents=[])
        assert status["failures"] == 0


def stop_with_requests_under_way(demo, brake, stopped):
    head = demo.hosts[0]
    brake.forget(head)
    idle = IdleConnection(demo, "node1")
    brake.on()
    request = LongRequest(demo, "node1:8000", stream=False)
    stream = LongRequest(demo, "node1:8000", stream=True)
    waiting.until(lambda: brake.has_slowed(2, head), "both requests to run")
    waiting.until(stream.has_begun, "the stream's first token")

    stop = demo.begin("stop", stopped)
    waiting.until(lambda: not demo.ready([head]), "readiness to end")
    if stopped is head:  # the stop goes on under the next daemon
        demo.signal_daemons([head], "KILL")
    assert (request.is_running(), stream.is_running(), idle.is_open()) == (True, True, True)
    brake.off()
    (answer,), tokens = request.pieces(), stream.pieces()
    assert len(tokens) == LONG_ANSWER
    assert "".join(tokens) == answer
    assert answer.startswith(demo.expected)
    finish([stop])
    demo.assert_stopped_cleanly([stopped])


def fill(demo):
    """Fill the disks while the ranks' logs are open. Returns the command that repairs a host."""
    for host in demo.hosts:
        assert "No space left" in host.attempt("cp", "/dev/zero", f"{STATE}/ballast").stderr
    return ("rm", f"{STATE}/ballast")


def make_read_only(demo):
    """Make the whole file system read-only, as a disk's error does, and not just this mount."""
    demo.systemctl("stop")  # the kernel refuses while a file is open
    for host in demo.hosts:
        host.run("mount", "-o", "remount,ro", STATE)
        host.run("mount", "-o", "remount,bind,rw", STATE)
    demo.systemctl("start")
    return ("mount", "-o", "remount,rw", STATE)


@pytest.mark.parametrize("spoil", [fill, make_read_only])
def test_it_goes_on_serving_with_a_warning_when_its_state_cannot_be_saved(boot, spoil):
    demo = Service(boot(2))
    head, worker = demo.hosts
    for host in demo.hosts:
        host.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=4m,mode=755", "tmpfs", STATE)
    assert UNWRITABLE not in causes(demo.start())

    repair = spoil(demo)
    first = demo.assert_undisturbed(demo.one_gang())
    demo.kill_rank(first, 1)
    incidents = [(first["generation"], "node2", "rank-killed")]
    second = demo.assert_recovered(first, incidents=incidents)
    for host in demo.hosts:
        status = demo.wait_for_status(host, lambda s: UNWRITABLE in causes(s), "the warning")
        assert {f["severity"] for f in status["findings"] if f["cause"] == UNWRITABLE} == {
            "warning"
        }
        waiting.until(lambda host=host: UNWRITABLE in demo.journal(host), "its journal")
        assert UNWRITABLE in demo.cluster.client.run("curl", "-sSf", f"{host.name}:8004/metrics")
        assert host.property(demo.unit, "NRestarts") == "0"

    demo.systemctl("restart", [worker])
    third = demo.assert_recovered(second, incidents=incidents)

    for host in demo.hosts:
        host.run(*repair)
    head.run("trtctl", "restart")  # logs return to the disk with the next launch
    demo.wait_for_status(head, lambda s: UNWRITABLE not in causes(s), "the warning to go")
    demo.systemctl("stop")
    demo.systemctl("start")
    demo.assert_recovered(third, incidents=incidents)


def add_user(host, name, *options):
    """Add a user, and return the command that runs trtctl as that user."""
    host.run("useradd", "--create-home", *options, name)
    identity = (f"--reuid={name}", f"--regid={name}", "--init-groups", "--reset-env")
    return ("setpriv", *identity, "trtctl")


def quarantine_a_gpu(demo, host):
    """Write the state that an earlier daemon would have left."""
    gpu = Quarantined(id="GPU-faulty", index=1, since=0, reason="It fell off the bus.")
    state = records.State(version=1, incarnation=1, persistent=PersistentState(quarantine=(gpu,)))
    path = f"{STATE}/{demo.name}/{host.name}/{records.STATE_FILE}"
    host.write(path, msgspec.json.encode(state).decode())


def test_any_user_may_look_and_only_the_group_may_change_things_or_read_logs(boot):
    demo = Service(boot(3))
    head, worker, spare = demo.hosts
    quarantine_a_gpu(demo, spare)
    first = demo.start()
    demo.kill_rank(first, 0)
    incidents = [(first["generation"], "node1", "rank-killed")]
    second = demo.assert_recovered(first, incidents=incidents)

    def quarantined():
        return [gpu["id"] for each in demo.status(head)["members"] for gpu in each["quarantine"]]

    def last_lines(host, trtctl):
        (incident,) = json.loads(host.run(*trtctl, "incidents", "--json"))["incidents"]
        return incident["lines"]

    # The head answers most of these itself, and a worker passes them on.
    for host in (head, worker):
        visitor = add_user(host, "visitor")
        assert host.run(*visitor, "status").startswith("demo: serving\n")
        assert last_lines(host, visitor) == []  # they may hold prompts
        for command in ("restart", "drain node2", "logs", "quarantine clear"):
            refused = host.attempt(*visitor, *command.split())
            assert (refused.returncode, refused.stdout) == (1, ""), command
            assert "permission-denied" in refused.stderr, command
    assert demo.assert_undisturbed(second, incidents=incidents)["members"] == second["members"]
    assert quarantined() == ["GPU-faulty"]

    admin = add_user(worker, "admin", f"--groups={USER}")
    assert last_lines(worker, admin)
    assert "Started HTTPService" in worker.run(*admin, "logs")
    worker.run(*admin, "quarantine", "clear")
    waiting.until(lambda: not quarantined(), "the quarantine to end")
    worker.run(*admin, "restart")
    third = demo.assert_recovered(second, incidents=incidents)
    worker.run(*admin, "drain", "node2")
    assert placements(demo.assert_recovered(third, incidents=incidents)) == ["node1", "node3"]
