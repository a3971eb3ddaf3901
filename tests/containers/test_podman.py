"""The image and its unit, under Podman on two hosts with a rank each."""

import json
import re

import pytest
import tomli_w

from tests.containers import podman
from tests.containers.service import ContainerService
from tests.hosts import waiting
from tests.hosts.clients import LONG_ANSWER, LongRequest
from tests.hosts.deployment import USER, causes, finish
from tests.hosts.recovery import HOST_LOST
from tests.stand_ins import on_hosts

pytestmark = pytest.mark.hosts

SECONDS = 6  # for a unit's timeouts, where a test outlasts them


@pytest.fixture(scope="module")
def installed(boot_for_module, layers):
    return ContainerService(podman.boot_with_image(boot_for_module, layers, 2))


@pytest.fixture
def demo(installed):
    """The deployment, stopped and with no state."""
    installed.reset()
    return installed


@pytest.fixture
def serving(installed):
    """The deployment, serving. An earlier test may have started it."""
    if any(installed.status(host)["state"] != "serving" for host in installed.hosts):
        installed.reset()
        installed.start()
    installed.configure("")
    return installed


def environment(text):
    return dict(each.split("=", 1) for each in text.split("\0") if each)


def environment_of_rank(demo, host):
    return environment(host.run("cat", f"/proc/{demo.pid_on_host(host, 'tritonserver')}/environ"))


def test_systemd_finds_no_fault_in_the_unit(installed):
    done = installed.hosts[0].attempt("systemd-analyze", "verify", "--man=no", installed.unit)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_status_readiness_and_the_watchdog_reach_systemd(demo):
    head, worker = demo.hosts
    demo.configure(f"TimeoutStartSec={SECONDS}\nWatchdogSec={SECONDS}\nRestartSec=0\n")

    def age():
        return int(head.run("ps", "-o", "etimes=", str(demo.pid_on_host(head, "trtd"))))

    start = demo.begin("start", head)
    waiting.until(lambda: "Waiting for node2" in demo.status_line(head), "the status line")
    waiting.until(lambda: age() > SECONDS, "the timeouts to pass")
    assert head.properties(demo.unit, "SubState", "NRestarts") == {
        "SubState": "start",
        "NRestarts": "0",
    }

    late = demo.begin("start", worker)
    finish([start])
    demo.expected = demo.ask("node1:8000")
    finish([late])
    first = demo.one_gang()
    waiting.until(lambda: demo.status_line(head).startswith("Serving"), "the status line")

    head.run("systemctl", "daemon-reexec")  # as in an upgrade of systemd, whose socket is bound in
    demo.signal_member(worker, "STOP")
    waiting.until(lambda: worker.property(demo.unit, "NRestarts") == "1", "a new container")
    demo.assert_recovered(first, incidents=[(first["generation"], "node2", HOST_LOST)])
    assert "Watchdog timeout" in demo.journal(worker)
    # The healthy one has served for longer than the other was frozen.
    assert head.properties(demo.unit, "SubState", "NRestarts") == {
        "SubState": "running",
        "NRestarts": "0",
    }


def test_a_rank_has_the_images_environment_and_the_units_confines(serving):
    demo, host = serving, serving.hosts[1]
    rank = demo.pid_on_host(host, "tritonserver")
    assert host.processes()[rank].unit == demo.unit
    assert host.processes()[rank].command.startswith(podman.SERVER_PYTHON)

    given = environment_of_rank(demo, host)
    of_image = environment(demo.inside(host, "env", "--null"))
    assert given["PATH"] == of_image["PATH"]
    assert "/opt/trtd/" not in given["PATH"]
    assert given["PYTHONPATH"] == "/opt/server-packages"
    assert given["STAND_IN_GPUS"] == "all"
    assert "NOTIFY_SOCKET" not in given
    demo.inside(host, "test", "-w", given["HOME"])
    prefix = demo.inside(host, "python3", "-c", "import sys; print(sys.prefix)")
    assert prefix.strip() == podman.SERVER_PYTHON

    status = host.run("cat", f"/proc/{rank}/status")
    assert re.search(r"CapBnd:\s+0+\nCapAmb:\s+0+\nNoNewPrivs:\s+1", status)
    groups = host.run("id", "--groups", USER).split()
    assert len(groups) == 2
    assert re.search(r"Gid:\s+(\d+)", status)[1] == groups[0]
    assert set(re.search("Groups:(.*)", status)[1].split()) == set(groups)

    def limits(pid):
        text = host.run("cat", f"/proc/{pid}/limits")
        return [
            re.search(rf"Max {name} +\w+ +(\w+)", text)[1]
            for name in ("locked memory", "open files")
        ]

    assert limits(rank) == limits(host.property(demo.unit, "MainPID"))


def test_a_model_that_is_mounted_late_shows_in_the_container(serving):
    host, folder = serving.hosts[0], f"{podman.MODELS}/late"
    host.run("mount", "--mkdir", "--types=tmpfs", "tmpfs", folder)
    host.write(f"{folder}/config.json", "{}")
    assert serving.inside(host, "cat", f"{folder}/config.json") == "{}"


def test_the_ranks_outlive_the_daemons_and_a_killed_rank_comes_back(serving):
    demo, (head, worker) = serving, serving.hosts
    first, incidents = demo.one_gang(), demo.incidents_so_far()
    invocations = [host.property(demo.unit, "InvocationID") for host in demo.hosts]
    with demo.no_request_fails(first):
        demo.signal_daemons(demo.hosts, "KILL")
    demo.assert_undisturbed(first, incidents=incidents)
    assert "daemon-restarted" in worker.journal(f"--unit={demo.unit}", "--priority=warning")

    demo.kill_rank(first, 1)
    incidents.append((first["generation"], "node2", "rank-killed"))
    demo.assert_recovered(first, incidents=incidents)
    assert [host.property(demo.unit, "InvocationID") for host in demo.hosts] == invocations

    assert "Started HTTPService" in worker.run("trtctl", "logs", demo.name)
    assert "rank-killed" in head.journal(f"--unit={demo.unit}", "--priority=warning")
    findings = json.loads(demo.inside(worker, "trtctl", "check", "demo", "--json"))["findings"]
    assert [each for each in findings if each["severity"] == "error"] == []


def test_systemctl_reload_switches_to_a_new_spec_and_fails_on_a_wrong_one(serving):
    demo, worker = serving, serving.hosts[1]
    first, incidents = demo.one_gang(), demo.incidents_so_far()
    demo.write_spec(load_timeuot=60)
    assert worker.attempt("systemctl", "reload", demo.unit).returncode != 0
    worker.run("journalctl", "--sync")
    assert "load_timeuot" in demo.journal(worker)
    demo.assert_undisturbed(first, incidents=incidents)

    demo.write_spec(env={"VARIANT": "second"})
    worker.run("systemctl", "reload", demo.unit)
    assert demo.status(worker)["generation"] > first["generation"]
    assert environment_of_rank(demo, worker)["VARIANT"] == "second"
    demo.assert_recovered(first, incidents=incidents)
    assert worker.property(demo.unit, "ActiveState") == "active"


def test_a_second_deployment_finds_the_gpu_locked(serving):
    demo, host = serving, serving.hosts[0]
    spec = host.run("cat", demo.spec_path).replace('["node1", "node2"]', '["node1"]')
    spec = spec.replace("declared_gpus = 1", "declared_gpus = 2")
    host.write("/etc/trtd/other.toml", f"port_base = 9000\n{spec}")
    host.run("cp", f"/etc/systemd/system/{demo.unit}", "/etc/systemd/system/trtd@other.service")

    def status():
        return json.loads(host.attempt("trtctl", "status", "other", "--json").stdout)

    host.run("systemctl", "start", "--no-block", "trtd@other")
    try:
        waiting.until(lambda: "gpu-taken" in causes(status()), "the other to see the lock")
    finally:
        host.run("systemctl", "stop", "trtd@other")


def test_a_stop_lets_requests_finish_and_leaves_nothing(serving):
    demo, head = serving, serving.hosts[0]
    demo.brake.on()
    stream = LongRequest(demo, "node1:8000", stream=True)
    waiting.until(stream.has_begun, "the stream's first token")

    stop = demo.begin("stop", head)
    waiting.until(lambda: not demo.ready([head]), "readiness to end")
    assert stream.is_running()
    demo.brake.off()
    assert len(stream.pieces()) == LONG_ANSWER
    finish([stop])
    demo.systemctl("stop")
    demo.assert_stopped_cleanly()


def test_stand_ins_for_vllm_and_trtllm_serve_answer_and_leave_nothing(demo):
    folder, seen_at = demo.cluster.share / "stand-ins", f"{podman.MODELS}/stand-ins"
    specs = on_hosts.specs(folder, seen_at=seen_at, python=podman.SERVER_PYTHON)
    units = [f"trtd@{server}.service" for server in specs]
    for host in demo.hosts:
        for (server, keys), unit in zip(specs.items(), units, strict=True):
            host.write(f"/etc/trtd/{server}.toml", tomli_w.dumps({"hosts": "node[1-2]", **keys}))
            host.run("cp", f"/etc/systemd/system/{demo.unit}", f"/etc/systemd/system/{unit}")
    try:
        finish([host.start("systemctl", "start", *units) for host in demo.hosts])
        for server in specs:
            status = json.loads(demo.hosts[0].run("trtctl", "status", server, "--json"))
            assert (status["generation"], bool(on_hosts.chat(demo.cluster, status))) == (1, True)
    finally:
        finish([host.start("systemctl", "stop", *units) for host in demo.hosts])
    assert [demo.leftovers(host) for host in demo.hosts] == [[], []]


def test_a_stop_is_not_lost_on_an_entrypoint_that_still_runs(demo):
    host = demo.hosts[0]
    host.write(f"{podman.MODELS}/slow", "#!/bin/sh\nexec sleep infinity\n")
    host.run("chmod", "+x", f"{podman.MODELS}/slow")
    options = f"--volume={podman.MODELS}:{podman.MODELS} --entrypoint={podman.MODELS}/slow"
    demo.configure(f'Environment="TRTD_PODMAN_OPTIONS={options}"\n')
    demo.begin("start", host)
    waiting.until(lambda: "sleep infinity" in demo.leftovers(host), "the entrypoint")
    demo.systemctl("stop", [host])
    demo.assert_stopped_cleanly([host])


def test_a_refusal_exits_78_stays_down_and_status_still_says_why(demo):
    host = demo.hosts[0]
    demo.write_spec(load_timeuot=60)
    assert demo.begin("start", host).wait(waiting.TIMEOUT) != 0
    unit = host.properties(demo.unit, "ActiveState", "ExecMainStatus", "NRestarts")
    assert unit == {"ActiveState": "failed", "ExecMainStatus": "78", "NRestarts": "0"}
    status = demo.status(host)
    assert status["state"] == "refused"
    assert "load_timeuot" in status["findings"][0]["message"]
    assert demo.leftovers(host) == []
