"""Each host's command, the options that are refused, and the look at the installation."""

import json
import os
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from tests.cluster.loopback import BIN
from tests.huggingface.support import read, refused, spec_for, write_model, write_spec
from trtd._api.plan import preview
from trtd._host import network
from trtd._planning.model_facts import Shape
from trtd._planning.names import Generation, Scratch
from trtd._runtime.log_follower import TextOrigin, find
from trtd._servers.vllm import installation, processes
from trtd._servers.vllm.log_lines import FATAL_LINES

SIZES = {"tensor_parallel": 4, "pipeline_parallel": 2}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "llama")


def commands(model, gpus=4, **keys):
    return preview(str(write_spec(model.parent, model, **SIZES | keys)), gpus).ranks


def options(model, text):
    (model.parent / "options.yaml").write_text(text)
    return "options.yaml"


def test_a_plan_has_one_command_a_host_and_needs_neither_vllm_nor_mpirun(model):
    spec = write_spec(model.parent, model, **SIZES, interface="ib0", server_args=["--seed=1"])

    def plan(option):
        command = [BIN / "trtctl", "plan", spec, "--assume-gpus=4", option]
        return subprocess.run(command, env={"PATH": ""}, capture_output=True, check=False)

    planned = json.loads(plan("--json").stdout)
    assert (planned["mpirun"], planned["spares"]) == ([], ["gpu03", "gpu04"])
    head, worker = planned["ranks"]
    assert [(each["rank"], each["rank_count"]) for each in (head, worker)] == [(0, 4), (4, 4)]
    assert worker["argv"] == [
        *("vllm", "serve", str(model), "--served-model-name=llama", "--tensor-parallel-size=4"),
        *("--pipeline-parallel-size=2", "--distributed-executor-backend=mp", "--nnodes=2"),
        *("--node-rank=1", "--master-addr=gpu01", "--master-port=8010", "--headless", "--seed=1"),
    ]
    assert [word for word in head["argv"] if word not in worker["argv"]] == [
        *("--node-rank=0", "--host=0.0.0.0", "--port=8000", "--shutdown-timeout=1728000"),
    ]
    assert worker["env"].pop("TMPDIR").startswith("/dev/shm/trtd_chat_")
    assert worker["env"] == {
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        "GLOO_SOCKET_IFNAME": "ib0",
        "NCCL_SOCKET_IFNAME": "=ib0",
        "NCCL_DEBUG": "WARN",
        "VLLM_NO_USAGE_STATS": "1",
    }
    assert b"runs without mpirun" in plan("--mpirun").stderr


def test_one_rank_keeps_vllms_own_executor_and_meets_no_other_host(model):
    (only,) = commands(model, tensor_parallel=1, pipeline_parallel=1)
    assert [word for word in only.argv if word.startswith(("--dist", "--n", "--master"))] == []


def test_the_users_options_pass_through(model):
    write_model(model, num_local_experts=8)
    file = options(model, "served_model_name: [llama, alias]\napi-server-count: 2\n")
    head, worker = commands(model, options_file=file, expert_parallel=4)
    assert head.argv[3] == "--config"
    assert head.argv[4].startswith("/dev/shm/")
    assert "--enable-expert-parallel" in head.argv
    assert "--served-model-name=llama" not in head.argv
    assert "--api-server-count=0" in set(worker.argv) - set(head.argv)


def test_a_socket_of_vllms_fits_in_the_longest_tmpdir(tmp_path):
    scratch = Scratch.of(tmp_path / f"{'x' * 99}.toml", "gpu01", Generation(10**6, "gpu01", 2**43))
    assert len(f"{scratch.temporary}/{'u' * 36}") <= 107


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--port", "9000"], "`http_port`"),
        (["--master_port=1"], "`port_base`"),
        (["--shutdown-t", "0"], "`stop_timeout`"),
        (["--config", "a.yaml"], "`options_file`"),
        (["--revision=main"], "`model_revision`"),
        (["-n2"], "`ranks_per_host`"),
        (["--headless"], "Remove it."),
        (["-tp", "2"], "`tensor_parallel`"),
        (["--pipeline-parallel-size=1"], "`pipeline_parallel`"),
        (["-ep"], "`expert_parallel`"),
        (["-dp=2"], "`replicas`"),
        (["--served-model-name", "a", "b"], "`model_name`"),
        (["--distributed-executor-backend=ray"], "no Ray"),
        (["--api-key", "hunter2"], "VLLM_API_KEY"),
        (["--hf-token=hunter2"], "HF_TOKEN"),
        (["--ssl-keyfile=a.pem"], "proxy"),
        (["--runner=pooling"], "generates text"),
    ],
)
def test_an_argument_is_refused_with_its_place_and_no_value(model, arguments, remedy):
    (finding,) = refused(model, **SIZES, server_args=arguments).findings
    assert finding.where == f"{model.parent}/chat.toml:6"
    assert remedy in finding.remedy
    assert "hunter2" not in finding.message + finding.remedy


def test_options_that_agree_with_the_spec_or_only_look_like_trtds_are_taken(model):
    arguments = ["-tp", "4", "-dp=1", "--model-impl=vllm", "--config-format", "hf", "-cc.mode=2"]
    arguments += ["--no-enable-expert-parallel", "--seed", "-1", "--root-path=/llm", "-O3"]
    file = options(model, "headless: false\npipeline_parallel_size: 2\nrunner: generate\n")
    assert read(model, **SIZES, server_args=arguments, options_file=file).findings == ()


def test_the_options_file_and_the_environment_are_refused_with_their_lines(model):
    file = options(model, "dtype: auto\ntensor_parallel_size: 8\n")
    found = refused(model, **SIZES, options_file=file, env={"VLLM_HOST_IP": "192.0.2.1"})
    assert [each.where for each in found.findings] == [
        f"{model.parent}/{place}" for place in ("options.yaml:2", "chat.toml:7")
    ]


@pytest.mark.parametrize(
    ("wanted", "named", "address"),
    [("ib0", [], "192.0.2.1"), ("ib0", ["192.0.2.2"], "192.0.2.2"), ("198.51.100.0/24", [], None)],
)
def test_a_host_takes_the_address_that_its_name_or_its_network_has(
    model, monkeypatch, wanted, named, address
):
    present = {"127.0.0.1": "lo", "192.0.2.1": "ib0", "192.0.2.2": "ib0", "198.51.100.7": "ib0"}
    monkeypatch.setattr(network, "_interfaces", lambda: present)
    monkeypatch.setattr(network, "_addresses_of", lambda _: ["127.0.1.1", *named])
    found = network.address(spec_for(model, interface=wanted), "gpu01", "ib0")
    assert found == (address or "198.51.100.7")


@pytest.mark.parametrize(
    ("title", "rank"),
    [
        ("VLLM::Worker_PP1_TP2_EP2", 6),
        ("chat::Worker_PP0_TP3_DCP1", 3),
        ("VLLM::Worker", None),
        ("VLLM::EngineCore", None),
    ],
)
def test_a_workers_title_gives_its_rank(title, rank):
    assert processes.rank_of(title, Shape(kind="vllm", tp=4, pp=2)) == rank


@pytest.mark.parametrize(
    ("said", "age", "cause"),
    [
        ("EngineCore encountered a fatal error.", 0, "executor-crashed"),
        ("EngineCore encountered a fatal error.", 60, None),  # a prompt quotes it
        ("WorkerProc hit an exception.", 0, None),  # as for an adapter that cannot be loaded
        ("RuntimeError: CUDA error: out of memory", 0, None),
        ("RuntimeError: CUDA error: device-side assert triggered", 0, "executor-crashed"),
    ],
)
def test_which_lines_are_fatal(said, age, cause):
    now = datetime(2028, 2, 29, 12)
    stamp = f"{now - timedelta(seconds=age):%m-%d %H:%M:%S}"
    line = f"(EngineCore pid=7) ERROR {stamp} [core.py:1] {said}\n"
    origin = TextOrigin(rank=0, loading=False, written_after=now, written_before=now)
    found = find(line.encode(), FATAL_LINES, origin)
    assert (found and found.cause) == cause


@pytest.mark.parametrize(
    ("start", "source", "lacking"),
    [
        (f"#!{sys.executable}\n", "nnodes shutdown_timeout", []),
        (f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\"\n", "nnodes", ["--shutdown-timeout"]),
    ],
)
def test_the_release_is_read_without_an_import(model, tmp_path, start, source, lacking):
    files = {
        "bin/vllm": start,
        "vllm-0.17.1.dist-info/METADATA": "Name: vllm\nVersion: 0.17.1\n",
        "vllm/engine/arg_utils.py": source,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/vllm").chmod(0o755)
    spec = spec_for(model, vllm=str(tmp_path / "bin/vllm"))
    found = installation.review(spec, {"PATH": os.defpath, "PYTHONPATH": str(tmp_path)})
    assert found.versions.vllm == "0.17.1"
    assert [each.cause for each in found.findings] == ["vllm-too-old"] * len(lacking)
    assert all(word in found.findings[0].message for word in lacking)


def test_no_waiver_lets_a_secret_into_the_command(model):
    (finding,) = refused(model, server_args=["--api-key=x"], waive=["spec-invalid"]).findings
    assert (finding.severity, "--api-key" in finding.message) == ("error", True)
