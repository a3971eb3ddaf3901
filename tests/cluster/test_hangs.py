"""A hang: readiness ends first, only a lasting one costs a restart, and no client hides it."""

import shutil
from pathlib import Path

import pytest

from tests import repositories
from tests.cluster import clients, faults
from tests.cluster.daemon_clock import DaemonClock
from tests.cluster.slow_model import FOREVER, SlowModel
from tests.hosts import needs, waiting
from tests.stand_ins import deploy_llm_api

pytestmark = pytest.mark.cluster

WORKER = "127.0.0.3"
NEVER = 3600
QUICKLY = {"stall_timeout": 2, "hang_timeout": 4}
BLS = """backend: "python"
max_batch_size: 8
input [
  { name: "text_input" data_type: TYPE_STRING dims: [ 1 ] },
  { name: "max_tokens" data_type: TYPE_INT32 dims: [ 1 ] }
]
output [ { name: "text_output" data_type: TYPE_STRING dims: [ -1 ] } ]
instance_group [ { count: 1 kind: KIND_CPU } ]
"""


def stalled(deployment, status, clock):
    with clock.hurried():
        deployment.until(lambda status: status["state"] == "stalled", "readiness to end")
    assert not faults.is_ready(deployment, status)


def saved_state(deployment, rank):
    return deployment.trtctl("logs", deployment.spec, "--state", "--rank", rank)


def test_a_freeze_that_passes_costs_no_restart(deploy):
    deployment = deploy(ranks=2, stall_timeout=2, hang_timeout=NEVER)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    answer = deployment.ask(status)
    # A worker's server only waits for its stub, so freezing that alone would stop no token.
    for frozen in ([faults.stub(status, 1)], [faults.server(status, 1), faults.stub(status, 1)]):
        for process in frozen:
            process.suspend()
        stalled(deployment, status, clock)
        for process in reversed(frozen):
            process.resume()
        faults.assert_untouched(deployment, status, answer)
        assert faults.is_ready(deployment, status)


def test_a_lasting_freeze_is_named_and_every_rank_is_examined(deploy):
    if not shutil.which("eu-stack"):
        needs.skip_outside_ci("Stacks need eu-stack, from the package elfutils.")
    deployment = deploy(ranks=3, stall_timeout=2, hang_timeout=5)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    answer, stub = deployment.ask(status), faults.stub(status, 1)
    stub.suspend()
    with clock.hurried():  # this stall lasts for a second, which a look at the status can miss
        waiting.until(lambda: "No token comes" in deployment.log(status["head"]), "the stall")
    assert not faults.is_ready(deployment, status)
    wait_for_verdict(deployment, status, clock)
    _, incident = faults.recovery(deployment, status, answer)

    assert faults.verdict(incident) == ("inference-hang", WORKER, 1), incident
    assert "the Python process of tensorrt_llm" in incident["message"]
    states = [saved_state(deployment, rank) for rank in range(3)]
    assert f"pid {stub.pid}\nState:" in states[1]
    assert ["T (stopped)" in state for state in states] == [False, True, False]
    for rank, state in zip(status["ranks"], states, strict=True):
        assert f"== the server, pid {rank['pid']}" in state
        assert "TRITONSERVER_ServerNew" in state or rank["rank"] == 0
        assert "_PyEval_EvalFrameDefault" in state


def wait_for_verdict(deployment, status, clock):
    """The log keeps the stall before it, which a slow look at the status could miss."""
    with clock.hurried():
        waiting.until(lambda: "which has failed" in deployment.log(status["head"]), "the verdict")
    assert "No token comes" in deployment.log(status["head"])


def assert_replaced_for_a_hang(deployment, status):
    replaced = deployment.serving(after=status["generation"])
    first = min(deployment.incidents(), key=lambda incident: incident["generation"])
    assert (first["generation"], first["cause"]) == (status["generation"], "inference-hang")
    return replaced


@pytest.mark.parametrize("has_counter", [True, False], ids=["counter", "no-counter"])
def test_requests_that_keep_arriving_do_not_hide_a_frozen_rank(deploy, has_counter):
    """The Python backend counts each as a success, once it has handed it to the hung model."""
    deployment = deploy(ranks=2, **QUICKLY)
    if not has_counter:
        faults.drop_iteration_counter(deployment)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    answer = deployment.ask(status)
    with clients.crowd(status, clients.text(1), clients.ids(1)):
        faults.server(status, 1).suspend()
        faults.stub(status, 1).suspend()
        wait_for_verdict(deployment, status, clock)
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("inference-hang", WORKER, 1), incident
    assert "the server of rank 1 is stopped" in incident["message"]


@pytest.mark.parametrize(
    ("fault", "requests"),
    [
        ({"postprocessing": FOREVER}, [clients.text(4), clients.ids(4)]),
        ({"postprocessing": FOREVER}, [clients.ids(20)]),
        ({"spins": True}, [clients.text(4), clients.ids(4)]),
    ],
    ids=["postprocessing", "postprocessing-unused", "spinning"],
)
def test_iterations_do_not_hide_a_hang(deploy, fault, requests):
    deployment = deploy(ranks=1, **QUICKLY)
    slow, clock = SlowModel(deployment), DaemonClock(deployment)
    status = deployment.start().serving()
    with clients.crowd(status, *requests) as answers:
        waiting.until(lambda: answers, "an answer")
        slow.set(**fault)
        with clock.hurried():
            waiting.until(lambda: probe_latency(deployment, status) > 1, "the latency to grow")
        wait_for_verdict(deployment, status, clock)
        waiting.until(lambda: slow.loads() > 1, "the next load")
    slow.reset()
    assert_replaced_for_a_hang(deployment, status)


def probe_latency(deployment, status):
    lines = deployment.get(status["head"], "/metrics")[1].splitlines()
    name = "trtd_probe_latency_seconds"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.mark.parametrize(
    ("decoupled", "has_cache"),
    [(False, True), (False, False), (True, False)],
    ids=["cache", "plain", "decoupled"],
)
def test_neither_arrivals_nor_cached_answers_hide_a_hang_of_the_llm_api(
    deploy, triton, decoupled, has_cache
):
    caches = Path(pytest.importorskip("pytriton").__file__).parent / "tritonserver/caches"
    cache = ["--cache-config=local,size=1048576", f"--cache-directory={caches}"] * has_cache
    deployment = deploy_llm_api(
        deploy, decoupled=decoupled, server_args=[*triton.args, *cache], **QUICKLY
    )
    with (deployment.repository / faults.LLM / "config.pbtxt").open("a") as config:
        config.write("response_cache { enable: true }\n" * has_cache)
    clock = DaemonClock(deployment)
    status = deployment.start().serving()
    request = clients.llm_api(2, stream=decoupled)
    expected = clients.ask(status, request)
    deployment.switches.hang(1)
    with clients.crowd(status, request) as answers:
        waiting.until(lambda: deployment.switches.is_hanging(1), "the hang")
        answers.clear()
        wait_for_verdict(deployment, status, clock)
    assert (expected in answers) == has_cache
    assert clients.ask(assert_replaced_for_a_hang(deployment, status), request) == expected


@pytest.mark.parametrize("probed", [faults.LLM, "ensemble", "bls"])
def test_tokens_for_the_probe_do_not_hide_a_hang_on_the_route_of_a_bls(deploy, probed):
    deployment = deploy(ranks=1)
    hang = faults.Switch(deployment, "bls-hangs")
    env = {"BLS_HANGS": str(hang.path)}
    deployment.write_spec(stall_timeout=2, hang_timeout=NEVER, probe_model=probed, env=env)
    version = repositories.add_model(deployment.repository, "bls", BLS) / "1"
    shutil.copy(Path(__file__).with_name("python_models") / "bls.py", version / "model.py")
    if probed != "ensemble":
        shutil.rmtree(deployment.repository / "ensemble")
    slow, clock = SlowModel(deployment), DaemonClock(deployment)
    status = deployment.start().serving()
    request = "/v2/models/bls/generate", {"text_input": "Hi", "max_tokens": 4}
    assert "text_output" in clients.ask(status, request)
    for begin, end in [(lambda: slow.set(postprocessing=FOREVER), slow.reset), (hang.on, hang.off)]:
        with clients.crowd(status, request):
            begin()
            stalled(deployment, status, clock)
        end()
        assert deployment.serving()["generation"] == status["generation"]
