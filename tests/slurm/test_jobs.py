"""Jobs of an ordinary user's, under the real Slurm. Most tests share one cluster.

Slurm applies time limits, and ends a job whose batch node is lost, only every 30 s. So those two
jobs have clusters of their own, begin before all tests, and are checked last.
"""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomli_w

from tests.cluster import faults
from tests.hosts import waiting
from tests.hosts.deployment import causes, roles
from tests.hosts.recovery import NEVER, placements
from tests.slurm.site import OTHER, OWNER, Model, Site, pieces
from tests.stand_ins import on_hosts
from tests.supervisor.support import polling

pytestmark = pytest.mark.hosts

TOKENS = 60
LONG_TIMEOUTS = {"stop_timeout": NEVER, "stall_timeout": NEVER}  # with requests that are held
TASK, DAEMON = " job -- ", " run --host="  # in their commands


@pytest.fixture(scope="module")
def shared_site(boot_for_module):
    return Site(boot_for_module(4))


@pytest.fixture(scope="module")
def model(shared_site):
    """A model of two ranks, so that the third node is a spare."""
    return Model(shared_site, ranks=2)


@pytest.fixture
def site(shared_site):
    shared_site.reset()
    return shared_site


@pytest.fixture(scope="module", autouse=True)
def _begin_what_waits_for_slurm(request):
    used = {name for item in request.session.items for name in item.fixturenames}
    for name in sorted(used & {"orphaned_job", "job_at_its_limit"}):
        request.getfixturevalue(name)


@contextlib.contextmanager
def requests_in_flight(model, job, status):
    """The block begins a stop. Requests that are under way by then must finish whole."""
    model.hold.on()
    try:
        requests = [job.request(status, TOKENS, stream=stream) for stream in (True, False)]
        waiting.until(model.is_holding.path.exists, "both requests to be under way")
        yield
        (log,) = job.files(f"g{status['generation']}/rank0.log")
        waiting.until(lambda: "Signal (15) received" in log.read_text(), "the drain")
        assert all(request.poll() is None for request in requests)
    finally:
        model.hold.off()
    streamed, (whole,) = map(pieces, requests)
    assert (len(streamed), "".join(streamed)) == (TOKENS, whole)
    model.is_holding.off()


def member(status, host):
    (found,) = [each for each in status["members"] if each["host"] == host]
    return found


def environment(site, rank):
    text = site.node(rank["host"]).run("cat", f"/proc/{rank['pid']}/environ")
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)


def test_what_cannot_serve_fails_the_job_with_the_finding_in_its_output(site, model):
    broken = Model(site, ranks=1)
    (broken.folder / "engine/rank0.engine").unlink()
    nowhere = site.write("nowhere.toml", 'model_repository = "nowhere"\n').name
    expected = {
        site.serve(broken.spec("broken")): "engine-file-missing",
        site.serve(nowhere, nodes=2): "model-path-missing",
        site.serve("unwritten.toml", nodes=1): "spec-unreadable",
        site.serve(model.spec("few"), nodes=1): "not-enough-gpus",
        site.serve(model.spec("none", declares_gpus=False), nodes=1): "not-enough-gpus",
    }
    bare = site.submit(site.script)
    for job, cause in expected.items():
        status = job.json("wait", code=1)
        assert (status["state"], cause in causes(status)) == ("refused", True), status
        assert job.output().count(f"[{cause}]") == 1
        assert (job.until_over(), job.in_slurm("ExitCode")) == ("FAILED", "78:0")
    assert (bare.until_over(), "TRTD_SPEC" in bare.output()) == ("FAILED", True)
    assert bare.json("status", code=1)["state"] == "failed"
    job.assert_ended("FAILED")
    unknown = site.attempt("trtctl", "wait", "--job=99999")
    assert (unknown.returncode, "[job-unknown]" in unknown.stderr) == (1, True)


def test_a_spent_budget_fails_the_job(site):
    crashing = Model(site, ranks=1)
    faults.before_loading(crashing, "raise RuntimeError('planted')")
    job = site.serve(crashing.spec(restart_budget=1), nodes=2)
    job.assert_ended("FAILED")
    assert re.search(r"error: .*planted", job.output())
    assert "[restart-budget-spent]" in job.output()
    assert job.json("status", code=1)["state"] == "failed"
    assert len(job.incidents()) == 2


def test_a_job_with_replicas_ends_only_when_none_can_serve(site):
    model = Model(site, ranks=1, name="replicas")
    crash = {node.name: faults.Switch(model, node.name) for node in site.nodes}
    here = f"{str(model.folder)!r} + '/' + os.uname().nodename"
    faults.before_loading(model, f"assert not os.path.exists({here}), 'planted'")
    crash["node2"].on()
    timeout = 8  # the start of the daemons counts against it too
    keys = {"restart_budget": 1, "max_backoff": 0, "host_timeout": 3, "wait_timeout": timeout}
    job = site.serve(model.spec(replicas=3, **keys))

    def once(condition, what):
        def look():
            status = json.loads(job.trtctl("status", "--json").stdout)
            assert status["state"] not in ("stopped", "failed", "refused"), status
            # None is listed before the leader answers, or if the node that is asked just leaves.
            replicas = {each["head"]: each for each in status["replicas"]}
            return replicas and condition(replicas) and status

        return waiting.until(look, what)

    def states(replicas):
        return {head: each["state"] for head, each in replicas.items()}

    once(lambda replicas: states(replicas).get("node3") == "serving", "replica 3")
    site.nodes[2].run("kill", "-TERM", *map(str, job.pids(site.nodes[2], TASK)))
    status = once(lambda replicas: states(replicas).get("node3") != "serving", "the loss")
    # It must outlast both the budget and the timeout, which the tasks count in steps.
    end = time.monotonic() + timeout + 2
    enough = 3 + max(each["failures"] for each in status["replicas"])
    status = once(
        lambda replicas: replicas["node2"]["failures"] >= enough and time.monotonic() > end,
        "a spent budget and a passed timeout",
    )
    assert (status["ready_replicas"], bool(job.ask(status))) == (1, True)

    crash["node1"].on()
    job.signal("KILL", status["ranks"][0])
    job.assert_ended("FAILED")
    assert "[restart-budget-spent]" in job.output()


def test_stand_ins_for_vllm_and_trtllm_serve_answer_again_after_a_killed_rank(site):
    folder = site.cluster.share / "stand-ins"
    specs = on_hosts.specs(folder, seen_at=folder, python="/opt/trtd")
    jobs = []
    for server, keys in specs.items():
        del keys["port_base"]  # each job finds its own
        jobs.append(site.serve(site.write(f"{server}.toml", tomli_w.dumps(keys)).name, nodes=2))
    answers = []
    for job in jobs:
        first = job.serving()
        job.until_output(first["endpoints"]["url"])
        answers.append(on_hosts.chat(site.cluster, first))
        job.signal("KILL", first["ranks"][1])
    for job, answer in zip(jobs, answers, strict=True):
        second = job.serving(after=1)
        assert on_hosts.chat(site.cluster, second) == answer
        assert job.incidents() == [("rank-killed", second["ranks"][1]["host"])]
        job.json("stop", "--no-wait")
    assert [job.until_over() for job in jobs] == ["COMPLETED"] * 2
    for job in jobs:
        job.assert_ended("COMPLETED")


def test_a_spare_takes_over_from_a_node_without_power(site, model):
    job = site.serve(model.spec(host_timeout=3))
    first = job.serving()
    assert roles(first) == {"node1": "head", "node2": "worker", "node3": "spare"}
    answer, (head, worker, spare) = job.ask(first), site.nodes

    site.cut_power(worker)
    second = job.serving(after=1)
    site.declare_down(worker)
    job.until_output("Node failure on node2")
    assert job.serving()["ranks"] == second["ranks"]
    assert (placements(second), job.ask(second)) == (["node1", "node3"], answer)
    assert job.incidents() == [("host-lost", "node2")]
    job.json("stop")
    job.assert_ended("COMPLETED", [head, spare])


def test_two_jobs_of_one_spec_share_the_nodes_and_a_cancel_is_no_incident(site, model):
    spec = model.spec(hosts="elsewhere[1-2]", key_file="missing.key")
    jobs = [site.serve(spec, "--hold", nodes=2) for _ in range(2)]
    pending = jobs[0].json("status", code=1)
    assert (pending["state"], "JobHeldUser" in pending["summary"]) == ("waiting", True)
    assert causes(jobs[0].json("stop", code=1)) == {"not-launched"}
    for job in jobs:
        site.run("scontrol", "update", f"JobId={job.number}", "ReqNodeList=node[1-2]")
    site.run("scontrol", "release", ",".join(str(job.number) for job in jobs))
    cancelled, kept = jobs
    one, other = (job.serving() for job in jobs)
    assert placements(one) == placements(other) == ["node1", "node2"]
    assert one["endpoints"] != other["endpoints"]
    assert len({job.files("*.key")[0].read_text() for job in jobs}) == 2
    answer = cancelled.ask(one)

    site.run("scancel", cancelled.number)  # proctrack/linuxproc signals the ranks too
    assert cancelled.until_over() == "CANCELLED"
    assert (kept.serving()["ranks"], kept.ask(other)) == (other["ranks"], answer)
    site.run("scancel", kept.number)
    for job in reversed(jobs):
        job.assert_ended("CANCELLED")
        assert (job.incidents(), job.files("g2")) == ([], [])
        assert job.json("status", code=1)["state"] == "stopped"


def test_a_cancel_drains_where_slurm_signals_the_task_alone(site, model):
    site.track_processes_by("pgid")  # as proctrack/cgroup does, which these hosts cannot run
    try:
        job = site.serve(model.spec(**LONG_TIMEOUTS))
        with requests_in_flight(model, job, job.serving()):
            site.run("scancel", job.number)
        job.assert_ended("CANCELLED")
        assert job.incidents() == []
    finally:
        site.track_processes_by("linuxproc")


def test_three_nodes_serve_through_a_killed_rank_and_killed_daemons_and_stop_under_load(site):
    model = Model(site, ranks=3)
    spec = model.spec("a $b %j", **LONG_TIMEOUTS)
    flags = json.loads(site.run("trtctl", "plan", spec, "--json"))["sbatch"]
    job = site.submit(*flags, site.script, env={"TRTD_SPEC": spec})
    first = job.serving()
    answer = job.ask(first)
    assert (placements(first), first["deployment"]) == (["node1", "node2", "node3"], "a $b %j")
    job.until_output(f"http://{first['endpoints']['http']}")
    job.assert_private()
    inherited = environment(site, first["ranks"][1])
    assert [name for name in inherited if name.startswith(("SLURM_", "PMI_"))] == []
    assert job.json("check")["hosts"] == {"checked": placements(first), "unseen": []}
    accepted = job.json("accept", "--report=/dev/null")
    assert (accepted["passed"], accepted["steps"][-1]["name"]) == (True, "tokens")
    assert "none of the job's nodes" in json.dumps(accepted["steps"][1])
    foreign = job.json("status", user=OTHER, code=1)
    assert causes(foreign) == {"permission-denied"}
    assert OWNER in foreign["findings"][0]["remedy"]

    job.signal("KILL", first["ranks"][2])
    second = job.serving(after=1)
    assert job.ask(second) == answer
    with polling(lambda: job.ask(second), pause=0.1) as answers:
        for host in ("node1", "node3"):
            job.signal("KILL", member(second, host))
            job.until_output(f"{host} has a new daemon.")
        restarted = job.json("restart-daemon")["members"]
    assert [each["result"] for each in restarted] == ["restarted"] * 3
    third = job.serving()
    assert (set(answers), third["generation"], third["ranks"]) == ({answer}, 2, second["ranks"])
    incidents = [("rank-killed", "node3")]
    assert job.incidents() == incidents
    assert (job.in_slurm("JobState"), job.in_slurm("Restarts")) == ("RUNNING", "0")
    live_log = job.trtctl("logs", "--rank=2", "--generation=1").stdout
    assert "tensorrt_llm" in live_log

    assert job.json("reload")["result"] == "unchanged"

    with requests_in_flight(model, job, third):
        job.json("stop", "--no-wait")
    assert job.json("stop")["state"] == "stopped"
    job.assert_ended("COMPLETED")
    assert "trtctl stop" in job.json("status", code=1)["summary"]
    assert job.incidents() == incidents
    assert job.trtctl("logs", "--rank=2", "--generation=1").stdout == live_log


def test_a_daemon_that_freezes_and_keeps_dying_is_left_out_and_a_requeue_starts_afresh(site, model):
    # The spare is without a daemon for longer than wait_timeout, which must not end the job.
    job, spare = site.serve(model.spec(host_timeout=3, wait_timeout=6)), site.nodes[2]
    first = job.serving()
    job.signal("STOP", member(first, "node3"))
    job.until_output("node3 has a new daemon.")
    supervisor = member(first, "node3")["supervisor_pid"]

    def is_left_out():
        for daemon in set(job.pids(spare, DAEMON)) - {supervisor}:
            spare.attempt("kill", "-KILL", str(daemon))
        return "status 1. The job goes on without this node" in job.output()

    waiting.until(is_left_out, "its supervisor to give up")
    assert job.pids(spare, DAEMON) == []

    spare.run("kill", "-TERM", *map(str, job.pids(spare, TASK)))  # it takes the key with it
    waiting.until(lambda: site.leftovers(spare) == [], "that node's task to end")
    assert job.serving()["ranks"] == first["ranks"]
    assert job.json("restart")["generation"] == 2

    site.login.run("scontrol", "requeue", str(job.number))
    waiting.until(lambda: job.in_slurm("JobState") == "PENDING", "the requeue")
    assert job.json("status", code=1)["state"] == "waiting"
    assert job.files("*.key") == []
    # Slurm refuses a credential from the same second in which it revoked the last one.
    revoked = int(time.time())
    waiting.until(lambda: int(time.time()) > revoked, "the next second")
    site.login.run("scontrol", "update", f"JobId={job.number}", "StartTime=now")
    again = job.serving()
    assert (again["generation"], again["spec"] != first["spec"]) == (1, True)
    waiting.until(lambda: job.output().count("Endpoints: ") > 1, "the task to see it serve")
    job.json("stop")
    job.assert_ended("COMPLETED")
    assert job.output().count("Endpoints: ") == 2


@pytest.fixture(scope="module")
def orphaned_job(boot_for_module):
    """A job that has lost its batch node, served on, and then lost one node too many."""
    site = Site(boot_for_module(4))
    job = site.serve(Model(site, ranks=2).spec(host_timeout=3, wait_timeout=6))
    answer, (batch_node, _, spare) = job.ask(job.serving()), site.nodes
    assert job.in_slurm("BatchHost") == batch_node.name

    site.cut_power(batch_node)
    site.declare_down(batch_node)
    second = job.serving(after=1)
    assert (placements(second), job.ask(second)) == (["node2", "node3"], answer)

    # As at a shutdown, the task of one node alone is told to stop.
    spare.run("kill", "-TERM", *map(str, job.pids(spare, TASK)))
    return job


def test_a_job_outlives_its_batch_node_and_ends_once_too_few_nodes_are_left(orphaned_job):
    job = orphaned_job
    job.assert_ended("CANCELLED", job.site.nodes[1:])  # no script is left that could fail
    status = job.json("status", code=1)
    assert (status["state"], status["findings"][-1]["cause"]) == ("failed", "job-wait-timeout")


@pytest.fixture(scope="module")
def job_at_its_limit(boot_for_module):
    """A job on two of a node's three GPUs, and the future of its requests at the time limit."""
    site = Site(boot_for_module(2))
    model, (machine, env) = Model(site, ranks=2), site.gpu_environment()
    site.submit("--gpus-per-node=1", "--wrap=sleep infinity")
    spec = model.spec(declares_gpus=False, **LONG_TIMEOUTS)
    flags = json.loads(site.run("trtctl", "plan", spec, "--assume-gpus=3", "--json"))["sbatch"]
    assert flags == ["--nodes=1", "--gpus-per-node=2"]
    job = site.submit(*flags, "--time=10", site.script, spec, env=env)
    status = job.serving()
    assert [gpu["index"] for gpu in member(status, "node1")["gpus"]] == [1, 2]
    visible = environment(site, status["ranks"][0])["CUDA_VISIBLE_DEVICES"]
    assert visible == ",".join(machine.uuids[1:])

    def reach_the_limit():
        with requests_in_flight(model, job, status):
            site.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=1")

    with ThreadPoolExecutor(1) as pool:
        yield job, pool.submit(reach_the_limit)


def test_one_node_serves_on_the_gpus_that_slurm_gave_until_its_time_limit_drains_it(
    job_at_its_limit,
):
    job, requests = job_at_its_limit
    requests.result()
    job.site.run("scancel", "--name=wrap")
    job.site.until_idle()
    job.assert_ended("COMPLETED")
    assert "time limit" in job.json("status", code=1)["summary"]
    assert job.incidents() == []
