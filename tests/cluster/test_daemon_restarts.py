"""Daemons die under real ranks, which go on. Triton and the stand-in for vLLM go through the same.

Each server has one deployment of two ranks and a spare, and its tests follow one another.
"""

import concurrent.futures
import contextlib
import http.client
import json
import tempfile
from functools import partial

import psutil
import pytest

from tests.cluster import faults, test_drain
from tests.cluster.daemon_switch import DaemonSwitch
from tests.cluster.loopback import Deployment, metrics
from tests.cluster.slow_model import FOREVER, SlowModel
from tests.cluster.updates import reload, undisturbed
from tests.hosts import waiting
from tests.vllm import loopback
from trtd._demo.reference import repository
from trtd._host import gpus, locks
from trtd._planning.inventory import Gpu
from trtd._spec.reader import read_spec

pytestmark = pytest.mark.cluster

HEAD, WORKER, SPARE = "127.0.0.2", "127.0.0.3", "127.0.0.4"
KEYS = {"host_timeout": 20, "stop_timeout": 3600, "max_backoff": 0}


class Triton:
    drain_line = "Signal (15) received"
    how_daemons_fail = "crashes"

    def __init__(self, folder, runtime, triton, tiny):
        tp, pp = repository.parallelism(tiny, 2)
        models = repository.build(tiny, folder / "model", tp=tp, pp=pp)
        self.deployment = Deployment(folder, triton, models, size=3, runtime=runtime, **KEYS)
        self.serving = self.deployment.serving
        self._slow = SlowModel(self.deployment)

    def write_spec(self, **keys):
        self.deployment.write_spec(**KEYS | keys, env={"EDITION": "2"})

    @contextlib.contextmanager
    def loading(self):
        """Hold the next load. Gives a function that waits for it to begin."""
        self._slow.set(load=FOREVER)
        yield partial(self._slow.wait_for_pause, "load", self._slow.pauses("load") + 2)
        self._slow.reset()

    @contextlib.contextmanager
    def ending_the_others(self, status):
        """After the block, have mpirun abort the job, as when a rank trips over a dead one."""
        keeper, mpirun = faults.keeper(status, 0), faults.mpirun(status, 0)
        yield
        with contextlib.suppress(psutil.NoSuchProcess):  # a rank has tripped already
            mpirun.terminate()
        waiting.until(lambda: has_ended(keeper), "the head to release its ranks")

    def ask_at_length(self, status):
        """Triton cuts this one off in a drain, unless trtd's own connection stays open."""
        return test_drain.grpc(status, "ensemble", stream=True)

    @contextlib.contextmanager
    def answering(self):
        """Hold the next request. Gives a function that waits for it to begin."""
        self._slow.set(iteration=0.3)
        yield partial(waiting.until, lambda: 1 in self._slow.iterations(), "the request to run")
        self._slow.reset()


class Vllm:
    drain_line = "draining in-flight requests"
    how_daemons_fail = "hangs"  # so that only the lease can end the ranks

    def __init__(self, gang):
        self.deployment, self.serving, self._gang = gang.deployment, gang.serving, gang
        self.deployment.ask = self.ask

    def write_spec(self, **keys):
        self._gang.write_spec(**keys, server_args=["--max-model-len=2048"])

    def ask(self, status, tokens=4):
        endpoints = status["endpoints"]
        body = {"model": endpoints["model_name"], "prompt": "Count", "max_tokens": tokens}
        headers = {"Authorization": f"Bearer {loopback.API_KEY}"}
        client = http.client.HTTPConnection(endpoints["http"], timeout=waiting.TIMEOUT)
        with contextlib.closing(client):
            client.request("POST", "/v1/completions", json.dumps(body), headers)
            answer = json.load(client.getresponse())
        return answer["choices"][0]["text"] if "choices" in answer else str(answer)

    def ending_the_others(self, status):
        """Do nothing, since a server ends by itself after one of its workers."""
        return contextlib.nullcontext()

    def ask_at_length(self, status):
        return self.ask(status, 20)

    @contextlib.contextmanager
    def loading(self):
        """Hold the next load. Gives a function that waits for it to begin."""

        def has_begun(status):
            return status["state"] == "loading" and all(each["pid"] for each in status["ranks"])

        self._gang.switches.hang()
        yield partial(self.deployment.until, has_begun, "the load")
        self._gang.switches.resume()

    @contextlib.contextmanager
    def answering(self):
        """Hold the next request. Gives a function that waits for it to begin."""
        switches = self._gang.switches

        def count():
            return sum(each["body"].get("max_tokens") == 20 for each in switches.requests())

        before = count()
        switches.hang()
        yield partial(waiting.until, lambda: count() > before, "the request to come")
        switches.resume()


@pytest.fixture(scope="module", params=["triton", "vllm"])
def gang(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-run-"))
        if request.param == "triton":
            made = Triton(folder, runtime, *map(request.getfixturevalue, ("triton", "tiny")))
        else:
            inner = loopback.LoopbackGang(folder, runtime, size=3, tensor_parallel=2, **KEYS)
            stack.callback(inner.client.close)
            made = Vllm(inner)
        stack.callback(made.deployment.close)
        made.switch = DaemonSwitch(made.deployment)
        yield made


def restarts(deployment, host):
    counts = metrics(deployment, host)
    return [counts["trtd_daemon_restarts_total", reason] for reason in ("killed", "frozen")]


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_load_goes_on_to_its_end(gang):
    with gang.loading() as wait_for_load:
        deployment = gang.deployment.start()
        wait_for_load()
        faults.replace_daemons(deployment, [HEAD, WORKER])
    assert (gang.serving()["generation"], deployment.incidents()) == (1, [])


def test_killed_and_frozen_daemons_cost_no_request_and_no_readiness(gang):
    deployment, status = gang.deployment, gang.serving()
    with undisturbed(deployment, status, deployment.ask(status)):
        for hosts in ([WORKER], [HEAD], deployment.hosts):
            faults.replace_daemons(deployment, hosts)
        faults.replace_daemons(deployment, [HEAD, WORKER], psutil.Process.suspend)
    assert [restarts(deployment, host) for host in deployment.hosts] == [[3, 1], [3, 1], [1, 0]]
    assert deployment.log(HEAD).count("It is started again") == 4
    assert deployment.status()["failures"] == 0


def test_a_rank_that_dies_while_its_daemon_is_away_is_named_and_replaced(gang):
    deployment, status = gang.deployment, gang.serving()
    answer, victim = deployment.ask(status), faults.server(status, 1)
    parent = victim.parent()
    with gang.switch.away(WORKER):
        with gang.ending_the_others(status):
            victim.kill()
            waiting.until(lambda: has_ended(victim), "the rank's end")
        waiting.until(lambda: has_ended(parent), "its parent's end")
    deployment.until(lambda now: (now["last_incident"] or {}).get("rank") == 1, "the blame")
    waiting.until(lambda: not deployment.leftovers(status["generation"]), "the release")
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("rank-killed", WORKER, 1), incident


def test_a_keeper_that_is_killed_under_a_successor_leaves_nothing(gang):
    deployment, status = gang.deployment, gang.serving()
    answer, keeper = deployment.ask(status), faults.keeper(status, 0)
    faults.replace_daemons(deployment, [HEAD])
    descendants = keeper.children(recursive=True)
    descendants[0].suspend()  # so that it cannot end by itself
    keeper.kill()
    _, incident = faults.recovery(deployment, status, answer)
    assert faults.verdict(incident) == ("keeper-dead", HEAD, None), incident
    assert [each for each in descendants if each.is_running()] == []


def test_a_reload_goes_on_to_its_end(gang):
    deployment, before = gang.deployment, gang.serving()
    incidents = deployment.incidents()
    gang.write_spec()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with gang.loading() as wait_for_load:
            reloading = pool.submit(reload, deployment, "switched")
            deployment.until(lambda now: now["generation"] > before["generation"], "the trial")
            wait_for_load()
            faults.replace_daemons(deployment, deployment.hosts)
        reloading.result()
    after = gang.serving()
    assert (after["generation"], deployment.incidents()) == (before["generation"] + 1, incidents)
    assert after["revision"] != before["revision"]


def test_a_spare_takes_over_from_a_daemon_that_cannot_come_back(gang):
    deployment, status = gang.deployment, gang.serving()
    answer, keeper = deployment.ask(status), faults.keeper(status, 0)
    settings = read_spec(deployment.spec).hosts[HEAD]
    lock = gpus.lock_name(HEAD, settings, Gpu(id=settings.declared_gpus[0], index=0))
    gang.write_spec(host_timeout=6)
    reload(deployment, "applied")

    def is_ready():
        with contextlib.suppress(OSError):
            return faults.is_ready(deployment, status)
        return False

    assert (is_ready(), locks.is_held(lock)) == (True, True)
    with gang.switch.away(HEAD, how=gang.how_daemons_fail):
        waiting.until(lambda: not is_ready(), "/ready to fall")
        waiting.until(lambda: has_ended(keeper), "the keeper's end")
        assert not locks.is_held(lock)
        waiting.until(lambda: deployment.get(WORKER, "/ready")[0] == 200, "a new head to serve")
        assert not is_ready()
        deployment.daemons[HEAD].kill()
        deployment.daemons[HEAD].wait()
    after, incident = faults.recovery(deployment, status, answer)
    assert [each["host"] for each in after["ranks"]] == [WORKER, SPARE]
    assert faults.verdict(incident) == ("host-lost", HEAD, None), incident


def test_a_drain_goes_on_to_its_end(gang):
    deployment, status, hosts = gang.deployment, gang.serving(), [WORKER, SPARE]
    expected, incidents = gang.ask_at_length(status), deployment.incidents()
    log = deployment.state_folder(WORKER) / f"logs/g{status['generation']}/rank0.log"
    with concurrent.futures.ThreadPoolExecutor(1) as pool, contextlib.closing(deployment):
        with gang.answering() as wait_for_request:
            request = pool.submit(gang.ask_at_length, status)
            wait_for_request()
            for host in hosts:
                deployment.daemons[host].terminate()
            waiting.until(lambda: gang.drain_line in log.read_text(), "the drain")
            faults.replace_daemons(deployment, hosts)
            assert not request.done()
        assert request.result(waiting.TIMEOUT) == expected
        assert [deployment.daemons[host].wait(waiting.TIMEOUT) for host in hosts] == [0, 0]
        assert (deployment.leftovers(), deployment.incidents()) == ([], incidents)
    assert log.read_text().count(gang.drain_line) == 1
