"""Maintenance of a host that several deployments list, and the GPUs that they hold."""

import collections
import importlib.util
import json
import os

import pytest

from tests.cluster.loopback import causes, metrics, roles
from tests.cluster.test_check import check
from tests.inprocess.deployment import CURRENT
from trtd._api import daemons
from trtd._host import locks

A, B, C, D = (f"127.0.0.{number}" for number in range(2, 6))
SHARED = [f"of-{os.getpid()}-{gpu}" for gpu in range(2)]  # their locks hold for the whole machine


@pytest.fixture(autouse=True)
def own_locks(monkeypatch):
    """Give each daemon its own reserved locks, as if it had a process of its own."""

    def new_module():
        module = importlib.util.module_from_spec(locks.__spec__)
        locks.__spec__.loader.exec_module(module)
        return module

    def for_current_daemon(name):
        def call(*arguments, **options):
            for daemon in [each for each in list(modules) if each and each.poll() is not None]:
                modules[daemon]._reserved.clear()
            return getattr(modules[CURRENT.get()], name)(*arguments, **options)

        return call

    modules = collections.defaultdict(new_module)
    for name in ("reserve", "borrow", "release", "is_held"):
        monkeypatch.setattr(locks, name, for_current_daemon(name))
    yield
    for module in modules.values():
        module._reserved.clear()


@pytest.fixture
def pair(deploy):
    """`pair(size, gpus)` gives two deployments of one rank on the same GPUs. The first serves."""

    def pair(size, gpus):
        names = SHARED[:gpus]
        first = deploy(ranks=1, size=size, declared_gpus=names)
        other = deploy(ranks=1, size=size, declared_gpus=names, name="other")
        first.start().serving()
        return first, other

    return pair


def test_one_drain_moves_every_deployment_and_outlasts_the_host_and_the_head(pair):
    first, other = pair(4, 1)
    assert other.start().serving()["head"] == B
    first.until(lambda status: roles(status)[B] == "waiting", "the next survey of that host")

    # The other has no ranks there, and would be the first to take the GPU that comes free.
    assert first.trtctl("drain", A).count(f"{A} is drained") == 2
    assert first.serving(after=1)["head"] == C
    other.trtctl("restart", other.spec)
    assert [roles(each.status())[A] for each in (first, other)] == ["drained"] * 2

    def is_off(status):
        return status["members"][0]["pid"] is None

    first.stop(A)
    first.until(is_off, "the host to be missed")
    first.stop(C)
    status = first.serving(after=2)
    assert (status["head"], roles(status)[A], is_off(status)) == (D, "drained", True)
    assert [each["where"] for each in status["findings"] if each["cause"] == "host-absent"] == [C]
    assert metrics(first, D)["trtd_host_drained", A] == 1
    first.start(C)
    first.until(lambda status: "host-absent" not in causes(status), "the other host's return")
    assert [each for each in check(first)[1] if each[1] != "note"] == []
    first.trtctl("drain", A)

    first.start(A)
    first.until(lambda status: not is_off(status), "its return")
    assert len(json.loads(first.trtctl("resume", A, "--json"))["deployments"]) == 2
    for each in (first, other):
        each.until(lambda status: roles(status)[A] == "spare", "it to be a spare")
    assert "not among the hosts" in first.attempt("drain", "elsewhere").stderr


def test_two_deployments_that_count_on_one_spare_both_go_on_serving(deploy):
    tables = f'[host."{B}"]\ngpus = [0]\n'
    keys = {"ranks": 1, "size": 2, "declared_gpus": SHARED, "tables": tables}
    first, other = deploy(**keys), deploy(name="other", **keys)
    assert [each.start().serving()["head"] for each in (first, other)] == [A, A]

    done = first.attempt("drain", A)
    assert (done.returncode, "no-spare" in done.stderr) == (1, True)
    assert "other: " in done.stderr
    assert "demo has moved off it already" in done.stderr
    assert (first.serving(after=1)["head"], other.serving()["generation"]) == (B, 1)


def test_check_plan_and_status_know_the_gpus_that_another_deployment_holds(pair):
    first, other = pair(2, 1)
    planned = json.loads(other.trtctl("plan", other.spec, "--json"))
    assert (planned["head"], planned["spares"]) == (B, [])
    for host in (A, B):
        code, findings = check(other, "--host", host)[:2]
        assert (code, ("gpu-taken", "note", A) in findings) == (0, True)

    status = other.start().serving()
    assert (roles(status), status["members"][0]["taken_gpus"]) == ({A: "waiting", B: "head"}, [0])
    assert "GPU 0 is held by another deployment" in other.trtctl("status", other.spec)
    done = first.attempt("drain", A)
    assert (done.returncode, "Nothing has changed" in done.stderr) == (1, True)
    assert "drained" not in roles(other.status()).values()


@pytest.mark.parametrize(("replicas", "is_short"), [(2, False), (3, True)])
def test_check_warns_if_not_all_replicas_fit_beside_another_deployment(pair, replicas, is_short):
    _, other = pair(3, 1)
    other.write_spec(declared_gpus=SHARED[:1], replicas=replicas)
    code, findings = check(other, "--host", B)[:2]
    assert (code, ("too-few-replicas", "warning", "") in findings) == (0, is_short)


def test_a_drain_says_so_if_the_host_runs_a_deployment_that_cannot_be_reached(pair, monkeypatch):
    first, other = pair(3, 1)
    other.start().serving()
    here = daemons.connect(str(first.spec))
    monkeypatch.setattr(daemons, "connect_all", lambda: ([here], []))  # as on a host of only one
    done = first.attempt("drain", C)
    assert (done.returncode, "runs 2 deployments" in done.stderr) == (0, True)


def test_the_next_command_agrees_with_a_drain_or_a_resume(deploy):
    deployment = deploy(ranks=1, spares=1).start()
    deployment.serving()
    for command, is_drained in (("drain", True), ("resume", False)):
        deployment.trtctl(command, B)
        assert ("host-drained" in deployment.trtctl("check", deployment.spec)) == is_drained


def test_a_check_that_passes_names_a_host_that_cannot_take_ranks(deploy):
    deployment = deploy(ranks=1, spares=1, tables=f'[host."{B}"]\ninterface = "absent0"\n')
    deployment.start().serving()
    assert deployment.trtctl("check", deployment.spec).endswith(f". {B} cannot take ranks.\n")
