"""`trtctl demo`, as a user runs it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import urllib.request

import psutil
import pytest

from tests.cluster.loopback import BIN
from tests.hosts import mpi5, waiting

pytestmark = pytest.mark.cluster


@pytest.fixture
def env(tmp_path):
    with tempfile.TemporaryDirectory(prefix="trtd-run-") as runtime:
        yield {**os.environ, "TRTD_RUNTIME_DIR": runtime, "XDG_STATE_HOME": str(tmp_path / "home")}


def trtctl(env, *words, before=()):
    command = [*before, BIN / "trtctl", *words]
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=600, check=False
    )


def with_mpi5(env):
    return {**env, "PATH": f"{mpi5.prefix()}/bin:{env['PATH']}"}


@contextlib.contextmanager
def running(env, folder, *options):
    command = [BIN / "trtctl", "demo", "--tiny", "--dir", folder, *options]
    with subprocess.Popen(command, env=env) as demo:
        try:
            done = trtctl(env, "wait", folder / "demo.toml", "--json", "--timeout", "90")
            assert done.returncode == 0, done
            yield demo, json.loads(done.stdout)
        finally:
            demo.terminate()


def generate(status):
    url = f"http://{status['endpoints']['http']}/v2/models/ensemble/generate"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, b'{"text_input": "Hi", "max_tokens": 8}', waiting.TIMEOUT) as answer:
        return json.load(answer)["text_output"]


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


@pytest.mark.hub
def test_the_tour_answers_with_smollm2_before_and_after_a_killed_rank(env):
    done = trtctl(env, "demo", "--tour")
    assert done.returncode == 0, done
    before, after = done.stdout.split("Killing rank 2")
    assert "TP 3: 3 ranks on 3 hosts" in before
    assert "The capital of France is Paris" in before
    assert "[rank-killed]" in after
    assert "The capital of France is Paris" in after
    assert "To keep a cluster up" in after


def test_without_the_hub_the_tour_says_so_and_rolls_an_update_of_the_tiny_weights(env, tmp_path):
    offline = {**env, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    offline.pop("HF_HUB_CACHE", None)
    done = trtctl(offline, "demo", "--tour", "--hosts", "1", "--replicas", "2")
    assert done.returncode == 0, done
    assert "cannot be fetched from the hub" in done.stderr
    assert "made-up words" in done.stdout
    assert "asks through HAProxy" in done.stdout
    assert "1 of 2 done" in done.stdout
    assert re.search(
        r"counted 0 failed requests during the update, out of [1-9]\d*\.$", done.stdout
    )


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_it_serves_until_a_signal_and_leaves_nothing(env, tmp_path, ending):
    folder = tmp_path / "a démo's $HOME"
    with running(env, folder, "--hosts", "2", "--spares", "1") as (demo, status):
        assert [member["role"] for member in status["members"]] == ["head", "worker", "spare"]
        assert generate(status)
        assert "Another demo runs" in trtctl(env, "demo", "--tiny", "--dir", folder).stderr
        processes = psutil.Process(demo.pid).children(recursive=True)
        files = [
            name
            for name in os.listdir("/dev/shm")
            if name in " ".join(psutil.Process(status["ranks"][0]["pid"]).cmdline())
        ]
        assert files
        demo.send_signal(ending)
        assert demo.wait(waiting.TIMEOUT) == (0 if ending == signal.SIGINT else -ending)
    waiting.until(lambda: not alive(processes), "its processes to end")
    assert not set(files) & set(os.listdir("/dev/shm"))


def test_under_open_mpi_5_the_hosts_get_namespaces_and_two_replicas_pass_accept(env, tmp_path):
    options = ("--hosts", "2", "--replicas", "2")
    with running(with_mpi5(env), tmp_path / "demo", *options) as (demo, status):
        assert len(status["members"]) == 4
        assert generate(status["replicas"][1])
        names = []
        for each in psutil.Process(demo.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # a daemon's helpers come and go
                names.append(each.name())
        assert names.count("prted") >= 2

        killing = ("--kill-rank", "1", "--replica", "2")
        done = trtctl(env, "accept", *killing, "--report", tmp_path / "report.json")
        assert done.returncode == 0, done
        assert "MPI was tried over 2 links" in done.stdout
        assert "on each of 2 replicas" in done.stdout
        assert "Rank 1 of replica 2 on 127.0.0.5 was killed" in done.stdout
        logs = trtctl(env, "logs", "--replica", "2", "--generation", "1")
        assert logs.stderr == "--- generation 1 of replica 2, on 127.0.0.4\n"
        assert "Started HTTPService at 127.0.0.4" in logs.stdout


def test_under_open_mpi_5_without_namespaces_the_ranks_run_as_one_host(env):
    limit = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    # The limit is that of the new user namespace, not the machine's.
    confined = ["unshare", "--map-root-user", "sh", "-c", limit, "-"]
    done = trtctl(with_mpi5(env), "demo", "--tiny", "--tour", before=confined)
    assert done.returncode == 0, done
    assert "all ranks run as one host" in done.stdout
    assert "3 ranks on 1 host" in done.stdout


@pytest.mark.parametrize("command", [("demo", "--tiny", "--dir"), ("demo-model", "--tiny")])
def test_it_replaces_no_file_that_is_not_its_own(env, tmp_path, command):
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/mine").write_text("kept")
    done = trtctl(env, *command, tmp_path)
    assert done.returncode == 1
    assert "would replace repository" in done.stderr
    assert (tmp_path / "repository/mine").read_text() == "kept"
