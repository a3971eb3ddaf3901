"""The stand-in for trtllm-serve serves the reference model on two hosts, under the real mpirun."""

import contextlib
import tempfile

import pytest

from tests.cluster import faults
from tests.cluster.loopback import PROMPT, causes
from tests.cluster.test_kinds import listens, node, rank_log
from tests.cluster.updates import undisturbed
from tests.hosts import waiting
from tests.trtllm_serve import support
from tests.trtllm_serve.deployment import TrtllmServeDeployment
from trtd._demo.reference import weights

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def tiny():
    return weights.tiny()


@pytest.fixture(scope="module")
def answer(tiny):
    return faults.expected_answer(tiny)


@pytest.fixture
def deploy(tiny, tmp_path):
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-run-"))

        def deploy(version, **keys):
            model = support.save(tiny, tmp_path / "models/tiny llama")
            made = TrtllmServeDeployment(tmp_path, model, version, runtime=runtime, **keys)
            stack.callback(made.close)
            stack.callback(lambda: print(made.evidence()))  # noqa: T201 - a failure shows it
            return made

        yield deploy


def test_it_recovers_from_a_killed_rank_an_exception_and_a_hang(deploy, answer):
    keys = {"model_name": "chat", "stall_timeout": 3, "hang_timeout": 6, "expert_parallel": 2}
    deployment = deploy(support.LATE, env={"STAND_IN_YEAR": "2026"}, **keys).start()
    head, worker = deployment.hosts
    status = deployment.serving()
    assert status["endpoints"]["url"] == f"http://{head}:{deployment.port_base}/v1"
    with deployment.client(status) as client:
        assert [each.id for each in client.models.list()] == ["chat"]
    assert deployment.ask(status) == answer
    assert "('moe_expert_parallel_size', 2)" in rank_log(deployment, head, 0)

    with undisturbed(deployment, status, answer):  # all that follows is seen by successors
        faults.replace_daemons(deployment, deployment.hosts)

    node(deployment, status, "worker").kill()
    status, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("python-stub-dead", worker, 1)

    deployment.switches.fail(1, "The sampler is broken.")
    status, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("executor-crashed", worker, 1)
    assert "The sampler is broken." in incident["message"]

    deployment.switches.hang(1)
    status, incident = faults.recovery(deployment, status, answer)
    assert incident["cause"] == "inference-hang"

    report = deployment.accept("--kill-rank", "0")
    assert report["passed"], report["steps"]
    assert report["incidents"][-1]["finding"]["cause"] == "rank-killed"
    assert [each for each in deployment.http.requests() if "read" in each["body"]] == []


def test_it_waits_for_its_port_probes_with_beams_and_finishes_a_stream(deploy, tmp_path, answer):
    (tmp_path / "options.yaml").write_text("max_beam_width: 2\ngpus_per_node: 8\n")
    keys = {"tensor_parallel": 1, "pipeline_parallel": 2, "options_file": "options.yaml"}
    deployment = deploy(support.STRICT, **keys)
    head = deployment.hosts[0]
    with support.lingering(head, deployment.port_base):
        deployment.start().until(lambda status: "port-in-use" in causes(status), "the wait")
        shown = deployment.attempt("status", deployment.spec).stdout
        assert f"waits for port {deployment.port_base}" in " ".join(shown.split())
    status = deployment.serving()
    assert (status["generation"], status["head"]) == (1, head)
    assert "port-in-use" not in causes(status)
    assert "('return_perf_metrics', True)" in rank_log(deployment, head, 0)

    with deployment.client(status) as client:
        deployment.http.slow(0.5)  # so that the stream is still open at the hang
        stream = client.chat.completions.create(
            model="tiny llama",
            messages=[{"role": "user", "content": PROMPT}],
            stream=True,
            extra_body={"use_beam_search": True, "best_of": 2},
        )
        pieces = [next(stream)]
        deployment.http.hang()
        server = faults.server(status, 0)
        for daemon in deployment.daemons.values():
            daemon.terminate()
        waiting.until(lambda: not listens(server), "the server to close its port")
        deployment.http.slow(0.05)
        deployment.http.resume()
        pieces += stream
    assert "".join(each.choices[0].delta.content for each in pieces) == answer
    assert [each.wait(waiting.TIMEOUT) for each in deployment.daemons.values()] == [0, 0]
    assert (deployment.leftovers(), deployment.incidents()) == ([], [])
