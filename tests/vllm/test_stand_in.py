"""Real daemons serve with the stand-in for vLLM, on hosts that have no mpirun."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.updates import reload
from tests.hosts import waiting
from tests.vllm import loopback
from tests.vllm.scenarios import Scenarios

pytestmark = pytest.mark.cluster


class TestTwoStagesOfTwoRanksOnTwoHosts(Scenarios):
    @pytest.fixture(scope="class")
    @classmethod
    def gang(cls, tmp_path_factory):
        sizes = {"size": 3, "gpus": 2, "tensor_parallel": 2, "pipeline_parallel": 2}
        timeouts = {"stall_timeout": 2, "hang_timeout": 4, "host_timeout": 3}
        with loopback.started(tmp_path_factory.mktemp("vllm"), **sizes, **timeouts) as gang:
            yield gang

    def test_a_stop_lets_an_open_stream_finish(self, gang):
        status = gang.serving()
        logs = gang.deployment.state_folder(status["head"]) / "logs"
        log = logs / f"g{status['generation']}/rank0.log"

        def hurry_in_the_drain():
            waiting.until(lambda: "draining in-flight requests" in log.read_text(), "the drain")
            gang.switches.slow(0.03)

        gang.switches.slow(0.2)  # so that the stream outlasts all that comes before the signal
        with ThreadPoolExecutor(1) as pool:
            hurrying = pool.submit(hurry_in_the_drain)
            super().test_a_stop_lets_an_open_stream_finish(gang)
        hurrying.result()


class TestThreeRanksOnThreeHosts:
    @pytest.fixture(scope="class")
    @classmethod
    def gang(cls, tmp_path_factory):
        with loopback.started(tmp_path_factory.mktemp("vllm"), size=3, tensor_parallel=3) as gang:
            yield gang

    def test_acceptance_blames_the_killed_rank_skips_mpi_and_shows_no_key(self, gang):
        gang.serving()
        saved = gang.deployment.folder / "report.json"
        report = gang.trtctl("accept", "--kill-rank=1", f"--report={saved}") + saved.read_text()
        assert "collective-skipped" in report
        (incident,) = gang.incidents()
        assert (incident["cause"], incident["rank"]) == ("rank-killed", 1)
        assert loopback.API_KEY not in report + json.dumps(incident) + gang.deployment.evidence()

    def test_a_reload_takes_new_options_and_a_rollback_outlasts_their_edit(self, gang):
        old = gang.client.answer(gang.serving()["endpoints"])
        options = gang.deployment.folder / "options.yaml"
        options.write_text("seed: 1\n")
        gang.write_spec(options_file="options.yaml")
        reload(gang.deployment, "switched")
        new = gang.client.answer(gang.serving()["endpoints"])
        assert new != old

        options.write_text("max_model_len: 100000\n")
        reload(gang.deployment, "rolled-back")
        assert gang.incidents()[-1]["cause"] == "model-load-failed"
        assert gang.client.answer(gang.serving()["endpoints"]) == new
