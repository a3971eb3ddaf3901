"""Chains of jobs under the real Slurm, behind the real HAProxy.

Each successor is submitted on hold, which stands in for a busy queue. A job's time limit is
shortened with scontrol to make its successor due.
"""

import json
import re

import pytest

from tests.hosts import waiting
from tests.hosts.deployment import causes
from tests.slurm.crowd import CrowdOutside
from tests.slurm.site import OWNER, Job, Model, Site
from trtd._slurm import renewal_policy, renewer

pytestmark = pytest.mark.hosts

BASE = 18000
HTTP, GRPC = "node4:8000", "node4:8001"  # on the login node
# With so long a stop, a job with ten minutes has no time left, and yet Slurm leaves it alone.
KEYS = {"renew": True, "port_base": BASE, "renew_args": ["--hold"], "stop_timeout": 600}
FLAGS = ("--time=2:00:00", "--job-name=my chat", "--gres=gpu:1")
INHERITED = ("JobName", "TimeLimit", "NumNodes", "TresPerNode", "WorkDir")


@pytest.fixture(scope="module")
def shared_site(boot_for_module):
    site = Site(boot_for_module(4))
    for node in site.nodes:
        node.set_constant(renewer, "_QUEUE_SECONDS", 0.2)
        node.set_constant(renewal_policy, "_STEADY_SECONDS", 1.0)
    return site


@pytest.fixture(scope="module")
def model(shared_site):
    return Model(shared_site, ranks=1)


@pytest.fixture
def site(shared_site):
    shared_site.reset()
    return shared_site


def start_haproxy(site, spec):
    """As the jobs' owner would, on the login node."""
    options = ("--hosts=node[1-3]", "--http=0.0.0.0:8000", "--grpc=0.0.0.0:8001")
    config = site.write("haproxy.cfg", site.run("trtctl", "proxy-config", spec, *options))
    site.login.run(
        "systemd-run", "--unit=haproxy-own", f"--uid={OWNER}", "haproxy", "-db", "-f", config
    )


def status_of(site):
    return json.loads(site.attempt("trtctl", "status", "--job=chat", "--json").stdout)


def until(site, condition, what):
    return waiting.until(lambda: (status := status_of(site)) and condition(status) and status, what)


def successor(site, *, other_than=None):
    """The job's next successor, once that is in the queue."""
    known = (None, other_than and other_than.number)
    status = until(site, lambda status: status["job"]["successor"] not in known, "a successor")
    site.jobs.append(Job(site, status["job"]["successor"]))
    return site.jobs[-1]


def make_due(job):
    job.site.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=10")
    return successor(job.site)


def hand_over(site, old, new):
    site.run("scontrol", "release", new.number)
    assert old.until_over() == "COMPLETED"
    status = status_of(site)
    assert (status["state"], status["job"]["id"]) == ("serving", new.number)
    assert (status["job"]["predecessor"], old.incidents()) == (old.number, [])
    assert f"Job {new.number} has taken over" in old.json("status", code=1)["summary"]
    return status


def queued(site):
    return site.run("squeue", "--noheader", "--format=%i").split()


def test_two_handovers_fail_no_request_and_a_cancel_ends_the_chain(site, model):
    """The first two jobs have two replicas, and the third has none."""
    link = site.home / "current"
    spec = site.home / model.spec("chat", replicas=2, drain_delay=1, **KEYS)
    link.symlink_to(model.repository)
    spec.write_text(re.sub("(?m)^(model_repository =).*", rf'\1 "{link}"', spec.read_text()))
    first = site.serve(spec, *FLAGS, nodes=2)
    start_haproxy(site, spec)
    site.run("trtctl", "wait", "--job=chat", f"--timeout={waiting.TIMEOUT}")
    before = until(site, lambda status: status["job"]["successor_due_at"], "the time to renew")
    assert before["job"]["successor_due_at"] < before["job"]["ends_at"] - 900
    assert (before["job"]["health_port"], queued(site)) == (BASE + 4, [str(first.number)])
    shown = site.run("trtctl", "status", "--job=chat")
    assert ("Time left:     1 h 5" in shown, f"Health port:   {BASE + 4}" in shown) == (True, True)
    asked = {field: first.in_slurm(field) for field in INHERITED}
    live = f"{HTTP}/v2/health/live"
    waiting.until(lambda: not site.cluster.client.attempt("curl", "-f", live).returncode, "HAProxy")
    crowd = CrowdOutside(site.cluster, HTTP, GRPC)

    # The link now leads to a copy that has only begun, and nobody has asked for a reload.
    (site.home / "next").mkdir()
    link.unlink()
    link.symlink_to(site.home / "next")
    cancelled = make_due(first)
    until(site, lambda status: "successor-late" in causes(status), "the warning")
    assert "JobHeldUser" in site.run("trtctl", "status", "--job=chat")
    site.run("scancel", cancelled.number)
    second = successor(site, other_than=cancelled)
    assert "successor-failed" in causes(status_of(site))
    assert {field: second.in_slurm(field).split("-")[0] for field in INHERITED} == asked

    site.run("scontrol", "update", f"JobId={second.number}", "ReqNodeList=node[1-2]")
    same_nodes = hand_over(site, first, second)
    assert [(each["state"], each["endpoints"]["http"]) for each in same_nodes["replicas"]] == [
        ("serving", f"node{number}:{BASE + 100}") for number in (1, 2)
    ]
    assert same_nodes["job"]["health_port"] == BASE + 104
    second.until_output(f"Endpoints of replica 2: http://node2:{BASE + 100}")

    spec.write_text(spec.read_text().replace("replicas = 2\n", ""))
    third = make_due(second)
    site.run("scontrol", "update", f"JobId={third.number}", "ReqNodeList=node[2-3]")
    other_nodes = hand_over(site, second, third)
    assert (other_nodes["head"], other_nodes["job"]["health_port"]) == ("node2", BASE + 4)
    assert before["revision"] == same_nodes["revision"] == other_nodes["revision"]
    assert not any(cause.startswith("successor") for cause in causes(other_nodes))
    outcome = crowd.leave()
    assert (outcome["failures"], outcome["answers"]) == ([], [third.ask(other_nodes)])

    pending = make_due(third)
    site.run("scancel", third.number)
    third.until_over()
    for node in site.nodes[:2]:  # a job leaves these where another server of its user runs
        node.run("find", "/tmp", "-maxdepth", "1", "-name", "python_env_*", "-empty", "-delete")
    third.assert_ended("CANCELLED")
    assert (pending.in_slurm("JobState"), queued(site)) == ("CANCELLED", [])
    assert status_of(site)["state"] == "stopped"


def test_a_refusal_ends_the_chain_until_a_retry_and_a_stop_takes_the_successor_along(site, model):
    path = site.home / model.spec("chat", **{**KEYS, "renew_args": []})
    job, text = site.serve(path, "--time=2:00:00", nodes=1), path.read_text()
    job.serving()
    path.write_text(f"no_such_key = 1\n{text}")
    site.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=10")
    status = until(site, lambda status: "successor-failed" in causes(status), "the refusal")
    assert {"successor-failed", "spec-invalid"} <= causes(status)
    assert (status["state"], status["job"]["successor_due_at"]) == ("serving", None)
    assert queued(site) == [str(job.number)]

    path.write_text(text.replace("renew_args = []", 'renew_args = ["--hold"]'))
    assert "successor" in site.run("trtctl", "retry", "--job=chat")
    pending = successor(site)
    site.run("trtctl", "stop", "--job=chat")
    job.assert_ended("COMPLETED")
    assert (pending.in_slurm("JobState"), queued(site)) == ("CANCELLED", [])
