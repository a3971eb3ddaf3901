"""A one-rank deployment of the reference model on the real GPU."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.cluster.loopback import causes
from tests.gpu import cuda
from tests.gpu.conftest import nvidia_smi
from tests.hosts import waiting
from trtd._sizes import GIB, MIB

pytestmark = pytest.mark.cluster


@pytest.fixture
def deployment(deploy, gpu):
    return deploy(ranks=1, declared_gpus=None, gpus=[int(gpu["index"])])


def check(deployment):
    done = deployment.attempt("check", deployment.spec, "--json")
    return done.returncode, json.loads(done.stdout)


def waiting_for(deployment, holder):
    status = deployment.until(lambda status: "gpu-memory-held" in causes(status), "the cause")
    assert status["state"] == "waiting"
    assert f"(pid {holder.pid})" in status["summary"]
    return status


def test_the_rank_gets_its_gpu_by_uuid_and_serves(deployment, gpu):
    code, before = check(deployment)
    assert (code, before["findings"]) == (0, [])
    assert [each["memory"] // MIB for each in before["budget"]] == [int(gpu["memory.total"])]

    status = deployment.start().serving()
    (rank,) = status["ranks"]
    assert psutil.Process(rank["pid"]).environ()["CUDA_VISIBLE_DEVICES"] == gpu["uuid"]
    on_gpus = nvidia_smi("compute-apps", ("pid", "gpu_uuid"))
    assert {"pid": str(rank["pid"]), "gpu_uuid": gpu["uuid"]} in on_gpus
    assert deployment.ask(status)
    assert check(deployment) == (0, before)


def test_a_drained_daemon_closes_the_drivers_files(deployment):
    def open_files():
        paths = Path(f"/proc/{deployment.daemon(host).pid}/fd").iterdir()
        return [each for each in map(os.path.realpath, paths) if each.startswith("/dev/nvidia")]

    (host,) = deployment.hosts
    deployment.start().serving()
    waiting.until(open_files, "the watch to open the GPU")
    deployment.trtctl("drain", host, deployment.spec, "--force")
    deployment.until(lambda status: "nvml-released" in causes(status), "the note")
    waiting.until(lambda: not open_files(), "the files to be closed")
    deployment.trtctl("resume", host, deployment.spec)
    assert deployment.ask(deployment.serving(after=1))
    waiting.until(open_files, "the watch to open the GPU again")


def test_memory_that_another_process_holds_is_found_and_waited_for(deployment, hold):
    holder = hold(4 * GIB)
    code, checked = check(deployment)
    (finding,) = checked["findings"]
    assert (code, finding["cause"]) == (1, "gpu-memory-held")
    assert f"(pid {holder.pid})" in finding["message"]

    waiting_for(deployment.start(), holder)
    assert holder.poll() is None
    holder.stdin.close()
    status = deployment.serving()
    assert deployment.ask(status)
    assert (status["generation"], deployment.incidents()) == (1, [])


def test_after_a_killed_rank_the_relaunch_waits_for_the_memory(deployment, gpu, hold, tmp_path):
    """The model takes most of the GPU, as a real one does, and notes how much it found free."""
    most, found_free = int(gpu["memory.total"]) * MIB * 6 // 10, tmp_path / "free"
    with (deployment.repository / "tensorrt_llm/1/model.py").open("a") as code:
        code.write(Path(cuda.__file__).read_text())
        code.write(f"with open({str(found_free)!r}, 'a') as f: print(take({most}), file=f)\n")
    status = deployment.start().serving()
    answer = deployment.ask(status)
    os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
    status = deployment.serving(after=1)
    first, second = map(int, found_free.read_text().split())
    assert abs(first - second) < 100 * MIB
    assert (status["generation"], len(deployment.incidents())) == (2, 1)

    # The driver frees a rank's memory in a moment. A process that outlives it shows the wait.
    holder = hold(2 * GIB)
    os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
    assert waiting_for(deployment, holder)["generation"] == 2
    holder.kill()
    status = deployment.serving(after=2)
    assert (status["generation"], deployment.ask(status)) == (3, answer)
