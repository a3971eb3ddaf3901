"""Replicas behind the real HAProxy, under clients that never pause and never try again."""

import contextlib
import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.cluster import faults
from tests.cluster.conftest import DEPLOYMENTS
from tests.cluster.loopback import causes
from tests.cluster.slow_model import FOREVER, SlowModel
from tests.cluster.updates import Versions, reload
from tests.hosts import waiting
from tests.proxy import clients, haproxy
from tests.vllm import loopback as vllm

pytestmark = pytest.mark.cluster

QUICK = {"drain_delay": 1, "min_ready_time": 1, "host_timeout": 3, "gather_timeout": 2}


class Service:
    """A deployment with HAProxy and its clients."""

    def __init__(self, deployment, stack, askers, *options):
        self.deployment = deployment
        self.proxy = stack.enter_context(haproxy.running(deployment.spec, *options))
        self.crowd = stack.enter_context(clients.Crowd(askers(self.proxy, stack)))
        self.pool = stack.enter_context(ThreadPoolExecutor(1))

    def settled(self, replicas):
        """The status once so many serve, nothing else runs, and HAProxy sends to just those."""

        def is_settled(status):
            states = [each["state"] for each in status["replicas"] if each["head"]]
            is_known = self.proxy.serving() == endpoints(status)
            return states == ["serving"] * replicas and not status["rollout"] and is_known

        status = self.deployment.until(is_settled, f"{replicas} replicas to serve")
        self.crowd.wait_for_answers()
        return status

    @contextlib.contextmanager
    def event(self, *, least, then, may_fail=()):
        """Hold that HAProxy always has `least` replicas, and that no request fails.

        Of each kind in `may_fail`, the one request that is in flight may.
        """
        before, so_far = self.proxy.serving(), len(self.proxy.changes())
        yield
        self.status = self.settled(then)
        self.changes, counts = self.proxy.changes()[so_far:], [len(before)]
        for _, is_up in self.changes:
            counts.append(counts[-1] + (1 if is_up else -1))
        assert self.crowd.take_failures() - Counter(may_fail) == {}
        assert min(counts) == least, self.changes

    def command(self, name, *words):
        return self.deployment.attempt(name, *words, self.deployment.spec)

    def run(self, name, *words):
        done = self.command(name, *words)
        assert done.returncode == 0, done
        return done


def endpoints(status):
    return {each["endpoints"]["http"] for each in status["replicas"] if each["head"]}


def launches(status):
    """What stays the same for as long as a replica is untouched, by its number.

    A pid would not do: under vLLM a rank has its server's until its worker process is found.
    """
    running = (each for each in status["replicas"] if each["head"])
    return {each["replica"]: (each["generation"], each["endpoints"]) for each in running}


def revisions(status):
    return [each["revision"] for each in status["replicas"]]


def hosts_of(replica):
    return {rank["host"] for rank in replica["ranks"]}


def kill_rank(replica, rank):
    psutil.Process(replica["ranks"][rank]["pid"]).kill()


def test_triton_serves_through_updates_a_drain_and_deaths(deploy, tiny):
    deployment = deploy(ranks=2, size=4)
    slow, versions = SlowModel(deployment, iteration=0.02), Versions(deployment, tiny)
    gpus = [f"test{deployment.port_base}-{gpu}" for gpu in range(2)]
    keys = {"declared_gpus": gpus, "ranks_per_host": 1, **QUICK}
    deployment.write_spec(**keys)
    good, bad = versions.build("good"), versions.build("bad")
    slow.install(good / "repository")
    with (bad / "repository" / faults.LLM / "1/model.py").open("a") as model:
        model.write("\nraise RuntimeError('This version cannot load.')\n")
    alone = deployment.start().serving()
    deployment.write_spec(replicas=2, **keys)

    with contextlib.ExitStack() as stack:
        service = Service(deployment, stack, clients.of_triton)
        stack.callback(slow.set, load=0)
        service.crowd.wait_for_answers()
        waiting.until(lambda: len(service.proxy.serving()) == 1, "HAProxy's first checks")
        with service.event(least=1, then=2):
            reload(deployment, "applied")
        first = service.status
        one, two = first["replicas"]
        assert (one["ranks"], hosts_of(one) & hosts_of(two)) == (alone["ranks"], set())

        with service.event(least=2, then=2):
            slow.set(load=FOREVER)
            versions.point_at(good)
            reloading = service.pool.submit(reload, deployment, "switched")
            slow.wait_for_pause("load")
            service.crowd.wait_for_answers()
            assert service.proxy.serving() == endpoints(first)
            slow.set(load=0)
            reloading.result()
        updated, whole = service.status, service.crowd.answers["http"]
        assert (first["revision"] in revisions(updated), deployment.incidents()) == (False, [])
        assert (whole[0], whole[-1]) == (versions.old_answer, versions.new_answer)

        with service.event(least=2, then=2):
            versions.point_at(bad)
            reload(deployment, "rolled-back")
            versions.point_at(good)
        assert (service.changes, launches(service.status)) == ([], launches(updated))

        with service.event(least=1, then=2, may_fail=["http stream", "grpc", "grpc stream"]):
            slow.set(load=FOREVER)
            kill_rank(updated["replicas"][0], 1)
            waiting.until(lambda: len(service.proxy.serving()) == 1, "HAProxy to see it")
            service.crowd.wait_for_answers()
            slow.set(load=0)
        assert launches(service.status)[2] == launches(updated)[2]

        host = service.status["replicas"][1]["ranks"][1]["host"]
        with service.event(least=2, then=2):
            service.run("drain", host)
        assert all(host not in hosts_of(each) for each in service.status["replicas"])
        for kind in ("http", "grpc"):
            assert set(service.crowd.answers[kind]) == {versions.old_answer, versions.new_answer}


@pytest.fixture
def openai(tmp_path, request):
    """`openai(*proxy_options, **keys)` serves the stand-in for vLLM, with one rank a replica."""
    with contextlib.ExitStack() as stack:

        def start(*options, **keys):
            gang = stack.enter_context(vllm.started(tmp_path, **QUICK, **keys))
            request.node.stash[DEPLOYMENTS] = [gang.deployment]
            gang.trtctl("wait")

            def askers(proxy, stack):
                return clients.of_openai(proxy, stack, model="llama", key=vllm.API_KEY)

            return gang, Service(gang.deployment, stack, askers, *options)

        yield start


def test_an_openai_server_with_no_free_gpu_and_with_a_changing_count(openai):
    gang, service = openai("--hold", 80, size=1, gpus=2, replicas=2)
    first = service.settled(2)
    assert {each["slot"] for each in first["replicas"]} == {0, 1}

    with service.event(least=1, then=2):
        assert "rollout-interrupts" not in service.run("restart").stderr
    restarted = launches(service.status)
    assert all(restarted[number] != each for number, each in launches(first).items())

    with service.event(least=2, then=2):
        gang.write_spec(replicas=3)
        service.run("reload")
        gang.deployment.until(lambda status: "too-few-replicas" in causes(status), "the warning")
    assert launches(service.status) == restarted

    with service.event(least=1, then=1):
        gang.write_spec(replicas=1)
        service.run("reload")
    assert launches(service.status) == {1: restarted[1]}

    with service.event(least=1, then=1):
        gang.write_spec(replicas=1, server_args=["--seed=1"])
        service.run("reload")
        assert revisions(service.settled(1)) != [first["revision"]]
        service.run("rollback")
    assert revisions(service.status) == [first["revision"]]

    # With no room for a second copy, HAProxy holds the requests through the load.
    with service.event(least=0, then=1):
        gang.write_spec(replicas=1, gpus=[0])
        service.run("reload")
        service.settled(1)
        assert "rollout-interrupts" in service.run("restart").stderr
    assert gang.incidents() == []


def test_an_openai_server_whose_new_revision_dies_and_whose_hosts_die(openai):
    gang, service = openai(size=4, replicas=2)
    deployment, first = gang.deployment, service.settled(2)

    def new_copy(status):
        serving = (each for each in status["replicas"] if each["state"] == "serving")
        return next((each for each in serving if each["revision"] != first["revision"]), None)

    def begin_reload(seed, *, min_ready_time):
        gang.write_spec(server_args=[f"--seed={seed}"], min_ready_time=min_ready_time)
        reloading = service.pool.submit(service.command, "reload", "--json")
        status = deployment.until(new_copy, "the new revision's first token")
        waiting.until(lambda: len(service.proxy.serving()) == 3, "HAProxy to see the new copy")
        return reloading, status

    with service.event(least=2, then=2, may_fail=["http stream"]):
        reloading, status = begin_reload(1, min_ready_time=3600)
        kill_rank(new_copy(status), 0)
        done = reloading.result()
    assert (done.returncode, json.loads(done.stdout)["result"]) == (1, "rolled-back")
    assert launches(service.status) == launches(first)

    # The leader has ranks of a replica, so that replica is lost with it.
    with service.event(least=2, then=2, may_fail=["http stream"]):
        reloading, status = begin_reload(2, min_ready_time=5)
        deployment.daemons[status["leader"]].send_signal(signal.SIGKILL)
        reloading.result()
    assert len(set(revisions(service.status))) == 1

    lost, kept = service.status["replicas"]
    before = launches(service.status)
    with service.event(least=1, then=2, may_fail=["http stream"]):
        gang.lose(lost["head"])
        deployment.until(lambda status: status["ready_replicas"] == 1, "the loss to be noticed")
    assert launches(service.status)[kept["replica"]] == before[kept["replica"]]
