"""Faults and states of a GPU. One host reads the stand-in for NVML, and the rest declare GPUs."""

import os
import threading

import pytest

from tests.cluster import faults
from tests.cluster.loopback import causes
from tests.cluster.test_check import check
from tests.cluster.test_gpu_faults import HEAD, SPARE, WORKER, assert_replanned, quarantine
from tests.hosts import waiting
from tests.inprocess.deployment import CURRENT
from tests.nvml_stand_in import VARIABLE, Machine
from tests.nvml_stand_in import pynvml as nvml_stand_in
from trtd._host import gpu_readings, gpu_watch
from trtd._sizes import GIB, MIB


@pytest.fixture
def machine(clock, tmp_path, monkeypatch):
    """One GPU. Ask for it before `deploy`, so that it outlasts the daemons."""
    machine = Machine(tmp_path / "gpus.json", 1)
    monkeypatch.setenv(VARIABLE, str(machine.path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for module in (gpu_readings, gpu_watch):
        monkeypatch.setattr(module, "pynvml", nvml_stand_in)
    monkeypatch.setattr(gpu_readings, "_driver", gpu_readings._Driver())
    monkeypatch.setattr(nvml_stand_in, "time", clock)
    monkeypatch.setattr(nvml_stand_in, "_POLL", 0.2)
    earlier = set(threading.enumerate())
    yield machine
    machine.set_hung(hung=False)
    for thread in set(threading.enumerate()) - earlier:
        thread.join()


@pytest.fixture
def served(machine, deploy, monkeypatch):
    """A serving deployment with a spare, the worker's machine, and the model's answer."""

    def set_paused(*, paused, inner=gpu_readings.set_paused):  # which holds for a whole process
        if CURRENT.get().host == WORKER:
            inner(paused=paused)

    monkeypatch.setattr(gpu_readings, "set_paused", set_paused)
    deployment = deploy(ranks=2, spares=1)
    declared = f'declared_gpus = ["test{deployment.port_base}"]\n'
    tables = "".join(f'[host."{host}"]\n{declared}' for host in (HEAD, SPARE))
    deployment.write_spec(declared_gpus=None, tables=tables)
    answer = deployment.ask(deployment.start().serving())
    waiting.until(machine.watched, "the worker to watch its GPU")
    return deployment, machine, answer


def test_only_a_fatal_xid_quarantines_and_only_an_operator_ends_that(served):
    deployment, machine, answer = served
    for xid in (13, 31, 43, 45, 94, 79):  # they are read in order, and only the last is fatal
        machine.xid(0, xid)
    assert "Xid 79" in assert_replanned(deployment, machine, answer)["message"]
    assert f'uuid="{machine.uuids[0]}"}} 0.0' in deployment.get(WORKER, "/metrics")[1]
    waiting.until(lambda: machine.sessions()[1] == 0, "NVML to be closed, so that a reset works")

    deployment.stop(WORKER, SPARE)
    deployment.start(WORKER)
    status = deployment.until(
        lambda status: status["state"] == "waiting" and "quarantine" in status["summary"],
        "the wait",
    )
    unheard = deployment.attempt("quarantine", "clear", "--host", SPARE)
    assert "gpu-quarantined" in causes(status)
    assert (unheard.returncode, "host-absent" in unheard.stderr) == (1, True)
    assert "back in use" in deployment.trtctl("quarantine", "clear", "--host", WORKER, "--gpu", "0")
    assert deployment.ask(deployment.serving(after=2)) == answer
    assert quarantine(deployment) == []


def test_a_call_that_hangs_quarantines_only_once_the_model_hangs_too(served):
    deployment, machine, answer = served
    machine.set_hung(hung=True)
    slow = deployment.until(lambda status: "gpu-driver-not-ready" in causes(status), "a warning")
    faults.assert_untouched(deployment, slow, answer)
    assert (slow["generation"], quarantine(deployment)) == (1, [])

    deployment.ranks.is_hung = True
    assert "NVML" in assert_replanned(deployment, machine, answer)["message"]
    assert deployment.get(WORKER, "/live")[0] == 200
    assert deployment.stop(WORKER) == [0]

    machine.set_hung(hung=False)
    deployment.start(WORKER)
    deployment.until(lambda status: status["members"][1]["offered_gpus"], "the quarantine to end")
    assert quarantine(deployment) == []


def test_held_memory_is_waited_for_at_the_start_and_after_a_killed_rank(machine, deploy):
    """The holder is this process, so a signal to it would end the tests."""
    machine.hold(0, 8 * GIB, os.getpid())
    deployment = deploy(ranks=1, declared_gpus=None)
    deployment.start()
    status = deployment.until(lambda status: "gpu-memory-held" in causes(status), "the cause")
    assert (status["state"], f"(pid {os.getpid()})" in status["summary"]) == ("waiting", True)
    assert check(deployment)[:2] == (1, [("gpu-memory-held", "error", HEAD)])
    machine.hold(0, 0)
    status = deployment.serving()
    assert (status["generation"], deployment.incidents()) == (1, [])

    machine.hold(0, 70 * GIB, status["ranks"][0]["pid"])
    deployment.kill_rank(status, 0)
    status = deployment.until(lambda status: "gpu-memory-held" in causes(status), "the cause")
    assert (status["state"], status["generation"]) == ("waiting", 1)
    machine.hold(0, 0)
    assert deployment.serving(after=1)["generation"] == 2
    assert len(deployment.incidents()) == 1


def test_a_model_that_cannot_fit_is_refused_unless_that_is_waived(machine, deploy):
    machine.change(0, memory=64 * MIB)
    deployment = deploy(ranks=1, declared_gpus=None).start()
    assert deployment.daemons[HEAD].wait(waiting.TIMEOUT) == os.EX_CONFIG
    assert causes(deployment.status()) == {"gpu-out-of-memory"}

    deployment.write_spec(declared_gpus=None, waive=["gpu-out-of-memory"])
    assert deployment.ask(deployment.start().serving())
    assert check(deployment)[:2] == (0, [("gpu-out-of-memory", "note", HEAD)])


def test_a_host_without_a_driver_says_so_and_serves_once_it_has_one(machine, deploy):
    machine.set_driver(loaded=False)
    deployment = deploy(ranks=1, declared_gpus=None)
    deployment.start()
    status = deployment.until(lambda status: "gpu-driver-not-ready" in causes(status), "the cause")
    assert "driver" in status["summary"]
    machine.set_driver(loaded=True)
    assert deployment.serving()["generation"] == 1


def test_a_replica_leaves_a_gpu_in_quarantine_and_another_gets_it_once_it_is_cleared(
    machine, deploy
):
    deployment = deploy(ranks=1, size=3)
    declared = f'declared_gpus = ["test{deployment.port_base}"]\n'
    tables = "".join(f'[host."{host}"]\n{declared}' for host in (HEAD, SPARE))
    deployment.write_spec(declared_gpus=None, tables=tables, replicas=2)

    def serves_on(*heads):
        def is_so(status):
            return [e["head"] for e in status["replicas"] if e["state"] == "serving"] == [*heads]

        return deployment.until(is_so, f"replicas on {heads}")

    deployment.start()
    first = serves_on(HEAD, WORKER)["replicas"][0]
    waiting.until(machine.watched, "the second replica's host to watch its GPU")
    machine.xid(0, 79)
    assert serves_on(HEAD, SPARE)["replicas"][0] == first
    assert quarantine(deployment) == [(WORKER, machine.uuids[0])]
    assert [(e["replica"], e["cause"]) for e in deployment.incidents()] == [
        (2, "gpu-hardware-fault")
    ]

    deployment.write_spec(declared_gpus=None, tables=tables, replicas=3)
    assert "too-few-replicas" in deployment.attempt("reload").stderr
    deployment.trtctl("quarantine", "clear")
    serves_on(HEAD, SPARE, WORKER)
