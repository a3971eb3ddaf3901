"""`trtctl check` where no daemon runs. GPUs and tensorrt_llm are stand-ins."""

import contextlib
import json
import os
import socket
import subprocess

import pytest

from tests.checks import tensorrt_llm_stand_in
from tests.checks.support import sized_repository
from tests.cli.support import as_json, trtctl
from tests.cluster.conftest import deploy, tiny, triton  # noqa: F401
from tests.cluster.loopback import BIN, Deployment
from tests.nvml_stand_in import Machine
from trtd._host import locks
from trtd._planning.names import member_prefix
from trtd._sizes import GIB

FAR_AWAY = ["203.0.113.1", "203.0.113.2"]  # for documentation. Nothing is sent to them.


@pytest.fixture
def machine(tmp_path):
    made = Machine(tmp_path / "gpus.json", 2)
    made.change_all(memory=16 * GIB)
    return made


@pytest.fixture
def site(triton, machine, tmp_path):  # noqa: F811
    """`site(engine, **spec_keys)` is a TP 2 engine for one host with two GPUs of 16 GiB."""
    with contextlib.ExitStack() as stack:

        def site(engine=None, *, size=1, installed="0.19.0", waive=(), **keys):
            made = Deployment(
                tmp_path,
                triton,
                sized_repository(tmp_path, **{"tp": 2, **(engine or {})}),
                size=size,
                runtime=tmp_path / "run",
                env=tensorrt_llm_stand_in.install(tmp_path / "site", installed),
                declared_gpus=None,
                waive=list(waive) or None,
                **keys,
            )
            made.env |= machine.env
            made.env.pop("CUDA_VISIBLE_DEVICES", None)
            stack.callback(made.close)
            return made

        yield site


def check(deployment, *options):
    done = deployment.attempt("check", deployment.spec, "--json", *options)
    assert not done.stderr, done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == any(each["severity"] == "error" for each in result["findings"])
    assert all(each["message"] and each["remedy"] for each in result["findings"])
    # The advice on /dev/shm is about the machine that runs the tests.
    result["findings"] = [each for each in result["findings"] if "NCCL, MPI" not in each["message"]]
    return result


def kinds(result):
    return [(each["cause"], each["severity"]) for each in result["findings"]]


def test_the_reference_model_has_nothing_to_report_even_beside_another_tensorrt_llm(
    deploy,  # noqa: F811
    tmp_path,
):
    deployment = deploy(spares=1, env=tensorrt_llm_stand_in.install(tmp_path / "site", "1.4.0"))
    result = check(deployment)
    assert (result["findings"], result["budget"]) == ([], [])
    assert result["hosts"] == {"checked": deployment.hosts, "unseen": []}


def test_two_16_gb_gpus_hold_an_engine_that_is_loaded_once(site):
    """Public failure 2. Without an instance_group, Triton would load 20 GiB on each."""
    deployment = site({"weights": 10 * GIB, "instance_group": ""})
    result = check(deployment)
    assert kinds(result) == [("engine-loaded-twice", "warning")]
    assert [(each["gpu"], each["weights"]) for each in result["budget"]] == [
        (0, 10 * GIB),
        (1, 10 * GIB),
    ]
    row = deployment.trtctl("check", deployment.spec).splitlines()[1]
    assert " ".join(row.split()) == (
        "127.0.0.2 0-1 NVIDIA Stand-in 16 GiB 10 GiB 128 MiB about 1 GiB 4.4 GiB, 17971 tokens"
    )


def test_two_16_gb_gpus_are_refused_an_engine_that_no_kv_setting_fits(site):
    """Public failure 2."""
    parameters = {"kv_cache_free_gpu_mem_fraction": "0.01"}
    result = check(site({"weights": 17 * GIB, "parameters": parameters}))
    assert kinds(result) == [("gpu-out-of-memory", "error")]
    assert "No KV setting helps" in result["findings"][0]["remedy"]
    assert [each["kv_tokens"] for each in result["budget"]] == [0, 0]


def test_an_engine_of_another_release_and_custom_all_reduce_without_peers(site, machine):
    """Public failure 5, both halves in one pass."""
    machine.change(1, island=1)
    engine = {"version": "0.9.0", "custom_all_reduce": True}
    result = check(site(engine, installed="0.10.0"))
    assert kinds(result) == [
        ("engine-version-mismatch", "error"),
        ("peer-access-unsupported", "error"),
    ]
    assert "TensorRT-LLM 0.9.0" in result["findings"][0]["message"]

    waived = check(site(engine, installed="0.10.0", waive=[cause for cause, _ in kinds(result)]))
    assert kinds(waived) == [(cause, "note") for cause, _ in kinds(result)]
    assert all("waived" in each["message"] for each in waived["findings"])


def test_all_that_is_wrong_shows_in_one_pass_and_once(site, machine):
    machine.hold(0, 5 * GIB, os.getpid())
    engine = {"tp": 4, "weights": 20 * GIB}
    deployment = site(engine, size=2, installed="0.20.0", tritonserver="absent-server")
    (deployment.folder / "cluster.key").unlink()
    with socket.create_server(("127.0.0.2", deployment.port_base + 3)):
        result = check(deployment)
    errors = [(f["cause"], f["where"]) for f in result["findings"] if f["severity"] == "error"]
    assert sorted(errors) == [
        ("engine-version-mismatch", "127.0.0.[2-3]"),
        ("gpu-memory-held", "127.0.0.[2-3]"),
        ("gpu-out-of-memory", "127.0.0.[2-3]"),
        ("key-unusable", str(deployment.folder / "cluster.key")),
        ("port-in-use", "127.0.0.2"),
        ("program-missing", "127.0.0.[2-3]"),
    ]


def test_a_model_that_cannot_be_read_hides_no_fault_of_the_host(site, machine):
    machine.set_driver(loaded=False)
    deployment = site(waive=["engine-file-missing"])
    (deployment.folder / "engine/rank1.engine").unlink()
    result = check(deployment)
    assert kinds(result) == [("engine-file-missing", "error"), ("gpu-driver-not-ready", "error")]
    assert "`waive` cannot lift" in result["findings"][0]["remedy"]


def test_offline_says_nothing_of_this_host(site, machine):
    machine.set_hung(hung=True)
    engine = {"instance_group": "", "parameters": {"gpu_device_ids": "0,1"}}
    deployment = site(engine, tritonserver="absent-server", waive=["rank-gpu-mapping"])
    assert kinds(check(deployment, "--offline")) == [
        ("engine-loaded-twice", "warning"),
        ("rank-gpu-mapping", "note"),
    ]


def test_a_machine_that_is_no_host_checks_none_unless_it_is_told_which(site):
    deployment = site(hosts=FAR_AWAY, interface="lo")
    (deployment.folder / "cluster.key").unlink()  # with it, their daemons would be asked
    result = check(deployment)
    assert kinds(result) == [("host-not-seen", "note")]
    assert result["hosts"] == {"checked": [], "unseen": FAR_AWAY}
    assert kinds(check(deployment, "--host", "elsewhere")) == [("host-not-listed", "error")]


def test_the_hosts_that_were_not_seen_are_named(site):
    result = check(site({"pp": 2}, size=3), "--host", "127.0.0.3")
    assert [(each["cause"], each["where"]) for each in result["findings"]] == [
        ("host-not-seen", "127.0.0.[2,4]")
    ]
    assert {each["host"] for each in result["budget"]} == {"127.0.0.3"}


def test_a_daemon_that_cannot_be_asked_is_not_taken_for_a_stranger(site):
    deployment = site()
    with (
        locks.acquire(member_prefix(deployment.spec, "127.0.0.2")),
        socket.create_server(("127.0.0.2", deployment.port_base)),
    ):
        assert kinds(check(deployment)) == [("host-not-seen", "warning")]


def test_secrets_that_are_closed_to_this_user_refuse_nothing(site, tmp_path):
    (tmp_path / "secrets").write_text("HF_TOKEN=x\n")
    deployment = site(size=2, env_file="secrets")
    for name in ("secrets", "cluster.key"):
        (tmp_path / name).chmod(0)
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    command = [*as_user, BIN / "trtctl", "check", deployment.spec]
    done = subprocess.run(command, env=deployment.env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("may not read this file")) == (0, 2), done


def test_deep_compares_the_plan_with_the_servers_mapping(site):
    result = check(site({"pp": 2}, size=2), "--deep")
    assert kinds(result) == [("deep-check-passed", "note")]
    assert "TP 2 x PP 2 with gpus_per_node 2" in result["findings"][0]["message"]


def test_a_spec_that_cannot_be_read_is_a_finding(tmp_path):
    code, result = as_json(tmp_path, "check", "./absent.toml")
    assert (code, kinds(result)) == (1, [("spec-unreadable", "error")])


@pytest.mark.parametrize("option", ["--deep", "--collective", "--host=a"])
def test_offline_goes_with_nothing_that_looks_at_a_host(tmp_path, option):
    assert trtctl(tmp_path, "check", "./a.toml", "--offline", option).returncode == 2
