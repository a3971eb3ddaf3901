"""Each release's command, the options that are refused, the installation and the port."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys

import pytest
import yaml

from tests import free_ports, stand_ins
from tests.cluster.loopback import BIN
from tests.host.support import in_loop, until
from tests.huggingface.support import read, refused, spec_for, write_model, write_spec
from tests.trtllm_serve import support
from tests.trtllm_serve.support import EARLY, LATE, STAND_IN, STRICT, WITH_METRICS
from trtd._api.plan import preview
from trtd._host import ports
from trtd._planning.names import Scratch
from trtd._servers.registry import server_for
from trtd._servers.trtllm_serve import release
from trtd._survey.surveyor import Surveyor

SERVER, HOST = "trtllm-serve", "127.0.0.2"
SIZES = {"tensor_parallel": 4, "pipeline_parallel": 2}
PROGRAMS = {"trtllm_serve": str(STAND_IN), "llmapi_launcher": str(stand_ins.LAUNCHER)}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "llama")


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """The variables under which each is installed."""
    versions = (EARLY, WITH_METRICS, STRICT, LATE)
    return {each: support.install(tmp_path_factory.mktemp("site"), each) for each in versions}


def planned(model, **keys):
    return preview(str(write_spec(model.parent, model, SERVER, **SIZES | keys)), 4)


def options(model, text):
    (model.parent / "options.yaml").write_text(text)
    return "options.yaml"


def test_a_plan_gives_every_rank_the_same_command_with_no_server_installed(tmp_path):
    model = write_model(tmp_path / "mixtral", model_type="mixtral", num_local_experts=8)
    more = ["--max_seq_len", "512", "--chat_template=two words"]
    spec = write_spec(tmp_path, model, SERVER, **SIZES, expert_parallel=2, server_args=more)
    command = [BIN / "trtctl", "plan", spec, "--assume-gpus=4", "--json"]
    done = subprocess.run(command, env={"PATH": ""}, capture_output=True, check=True)

    plan = json.loads(done.stdout)
    assert [each["host"] for each in plan["ranks"]] == ["gpu01"] * 4 + ["gpu02"] * 4
    assert plan["mpirun"][0] == "mpirun"
    for rank in plan["ranks"]:
        assert rank["argv"].pop(8).startswith("--extra_llm_api_options=/dev/shm/trtd_chat_")
        assert rank["argv"] == [
            *("trtllm-llmapi-launch", "trtllm-serve", str(model), "--host=0.0.0.0", "--port=8000"),
            *("--tp_size=4", "--pp_size=2", "--ep_size=2", "--backend=pytorch", *more),
        ]
        assert rank["env"]["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
        assert rank["env"]["TRTLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize(
    ("version", "metrics", "flags"),
    [
        (EARLY, None, ["--backend=pytorch"]),
        (WITH_METRICS, True, ["--backend=pytorch"]),
        (STRICT, True, ["--backend=pytorch"]),
        (LATE, True, ["--served_model_name=llama", "--backend=pytorch", "--num_serve_frontends=1"]),
    ],
)
def test_the_installed_release_decides_the_flags_and_the_copy(
    model, releases, version, metrics, flags
):
    text = "gpus_per_node: 8  # the plan has 4\nkv_cache_config: {dtype: fp8}\nnote: é\n"
    keys = {"options_file": options(model, text), "env": releases[version], **SIZES}
    plan = planned(model, **keys)
    argv = plan.ranks[0].argv
    assert list(argv[8:]) == flags
    assert [each.where for each in plan.findings] == [f"{model.parent}/options.yaml:1"]

    assert copy_for(model, plan, keys) == {
        "gpus_per_node": 4,
        "kv_cache_config": {"dtype": "fp8"},
        "note": "é",
        **({"return_perf_metrics": metrics} if metrics else {}),
    }
    assert (model.parent / "options.yaml").read_text() == text


def copy_for(model, plan, keys):
    """What the server would read in the file that its command names."""
    spec, named = spec_for(model, SERVER, **keys), plan.ranks[0].argv[7].partition("=")[2]
    scratch = Scratch(named.split("/")[3].removesuffix("files"))
    scratch.folder.mkdir()
    try:
        server_for(spec).write_files(read(model, SERVER, **keys), plan.layout, scratch)
        return yaml.safe_load((scratch.folder / named).read_bytes())
    finally:
        shutil.rmtree(scratch.folder)
        shutil.rmtree(scratch.temporary, ignore_errors=True)


def test_what_the_user_has_set_gets_no_default_that_might_beat_it(model, releases):
    text = "backend: _autodeploy\nnum_serve_frontends: 4\nreturn_perf_metrics: false\n"
    env = releases[LATE] | {"TRTLLM_NO_USAGE_STATS": "0"}
    keys = {"options_file": options(model, text), "env": env, **SIZES}
    plan = planned(model, **keys)
    assert plan.ranks[0].argv[8:] == ("--served_model_name=llama",)
    assert plan.ranks[0].env["TRTLLM_NO_USAGE_STATS"] == "0"
    assert copy_for(model, plan, keys) == {**yaml.safe_load(text), "gpus_per_node": 4}
    (warning,) = plan.findings
    assert (warning.severity, warning.where[-2:]) == ("warning", ":2")


@pytest.mark.parametrize("command", [None, b"def (", b"\0", b"\xff"])
def test_a_release_that_cannot_be_read_gets_only_what_all_take(tmp_path, command):
    support.install(tmp_path, LATE)
    path = tmp_path / "tensorrt_llm/commands/serve.py"
    path.write_bytes(command) if command else path.unlink()
    assert release.read(tmp_path / "tensorrt_llm") == release.Features()


@pytest.mark.parametrize(
    ("arguments", "text", "words"),
    [
        (["--tp_size", "2"], "", "`tensor_parallel` = 4"),
        (["--pipeline_parallel_size=1"], "", "`pipeline_parallel` = 2"),
        (["--set", "tensor_parallel_size=8"], "", "`tensor_parallel` = 4"),
        (["--set=moe_expert_parallel_size=2"], "", "`expert_parallel` = 1"),
        (["--cp_size=2"], "", "plans GPUs only"),
        (["--host", "hush"], "", "`listen_address`"),
        (["--port=1"], "", "`http_port`"),
        (["--config", "hush.yaml"], "", "`options_file`"),
        (["--hf_revision=hush"], "", "`model_revision`"),
        (["--served_model_name=hush"], "", "`model_name`"),
        (["--gpus_per_node=8"], "", "`ranks_per_host`"),
        (["--grpc", "--trust_remote_code"], "", "over HTTP"),
        (["--server_role=mm_encoder"], "", "over HTTP"),
        (["--max_beam_width=2"], "max_beam_width: 4", "given twice"),
        ([], "tensor_parallel_size: 8", "`tensor_parallel` = 4"),
        ([], "tensor_parallel_size: [hush]", "`tensor_parallel` = 4"),
        ([], "model: hush", "`model` in the spec"),
        ([], "orchestrator_type: ray", "with mpirun"),
        ([], "skip_tokenizer_init: true", "sends text"),
    ],
)
def test_a_refusal_has_its_place_and_quotes_no_value(model, arguments, text, words):
    file = options(model, f"max_seq_len: 64\n{text}")
    error = refused(model, SERVER, **SIZES, server_args=arguments, options_file=file)
    (finding,) = error.findings
    said = f"{finding.message} {finding.remedy}"
    assert words in said
    assert "hush" not in said
    assert finding.where.endswith("chat.toml:6" if arguments else "options.yaml:2")


def test_what_agrees_with_the_spec_passes(model):
    text = "tensor_parallel_size: 4\nmoe_expert_parallel_size: -1\norchestrator_type: null\n"
    text += "skip_tokenizer_init: false\ncontext_parallel_size: 1\n"
    arguments = ["--pp_size", "2", "--served_model_name=llama", "--set", "kv_cache_config.port=1"]
    found = read(model, SERVER, **SIZES, server_args=arguments, options_file=options(model, text))
    assert (found.findings, found.probe.fields) == ((), ())


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--max_beam_width", "3"], ""),
        (["--set=max_beam_width=3"], ""),
        ([], "max_beam_width: 3"),
        (["--max_beam_width=3"], "max_beam_width: 3"),
    ],
)
def test_the_probe_asks_for_the_configured_beam_width(model, arguments, text):
    found = read(model, SERVER, server_args=arguments, options_file=options(model, text))
    assert dict(found.probe.fields) == {"use_beam_search": True, "best_of": 3}


def installation(model, **keys):
    spec = spec_for(model, SERVER, **keys)
    server, env = server_for(spec), {"PATH": "", **spec.env}
    found = server.read_model(spec)
    return server.review_installation(spec, found, found.needs, env)


def test_a_server_in_an_environment_of_its_own_brings_its_python_and_launcher(model, releases):
    folder = model.parent / "venv/bin"
    folder.mkdir(parents=True)
    (folder / "python3").symlink_to(sys.executable)
    shutil.copy(STAND_IN, folder / "trtllm-serve")
    (model.parent / "linked").symlink_to(folder / "trtllm-serve")
    keys = {"trtllm_serve": "./linked", "env": releases[STRICT] | {"PATH": "/nowhere"}}
    (missing,) = installation(model, **keys).findings
    assert (missing.cause, "`llmapi_launcher`" in missing.remedy) == ("program-missing", True)

    shutil.copy(stand_ins.LAUNCHER, folder / "trtllm-llmapi-launch")
    found = installation(model, **keys)
    assert (found.findings, found.versions.tensorrt_llm) == ((), STRICT)
    assert {each.env["PATH"] for each in planned(model, **keys).ranks} == {f"{folder}:/nowhere"}


@pytest.mark.parametrize(
    ("version", "name", "causes"),
    [(STRICT, "chat", ["model-name-not-listed"]), (STRICT, "llama", []), (LATE, "chat", [])],
)
def test_a_name_that_the_release_cannot_list_is_noted(model, releases, version, name, causes):
    env = releases[version] | {"PATH": str(BIN)}
    found = installation(model, **PROGRAMS, env=env, model_name=name)
    assert [each.cause for each in found.findings] == causes


def test_an_option_that_the_release_lacks_is_found_before_the_load(model):
    env = support.install(model.parent / "site", STRICT) | {"PATH": str(BIN)}
    package = model.parent / "site/tensorrt_llm"
    (package / "llmapi").mkdir()
    fields = "class TorchLlmArgs(BaseModel):\n    model: str\n    max_seq_len: int\n"
    (package / "llmapi/llm_args.py").write_text(fields)
    with (package / "commands/serve.py").open("a") as file:
        file.write("settings.pop('disagg_cluster')\n")
    file = options(model, "disagg_cluster: {}\nmax_seq_length: 1\nmax_seq_len: 1\n")
    (warning,) = installation(model, **PROGRAMS, env=env, options_file=file).findings
    assert (warning.severity, warning.where[-2:]) == ("warning", ":2")
    assert "'max_seq_len'" in warning.remedy


def lone_spec(model, base, env):
    keys = {"hosts": [HOST], "declared_gpus": [f"a{base}"], "port_base": base}
    return spec_for(model, SERVER, **PROGRAMS, **keys, env=env)


async def obstacles(spec):
    survey = await Surveyor(spec, HOST).survey(())
    return [each.cause for each in survey.inventory.head_findings]


@in_loop
async def test_a_lingering_port_is_awaited_and_only_one_in_use_bars_the_head(
    model, releases, monkeypatch
):
    tries, is_unused = [], ports.is_unused
    with free_ports.reserved() as base:
        spec = lone_spec(model, base, releases[STRICT])
        with socket.create_server((HOST, base)):
            assert await obstacles(spec) == ["port-in-use"]
        with support.lingering(HOST, base):
            assert await obstacles(spec) == []
            monkeypatch.setattr(ports, "is_unused", lambda *at: tries.append(at) or is_unused(*at))
            waiting = asyncio.create_task(
                server_for(spec).wait_for_ports(spec, HOST, lambda _: None)
            )
            await until(lambda: len(tries) > 1)
            assert not waiting.done()
        await until(waiting.done)


@pytest.mark.parametrize("version", [EARLY, LATE])
@in_loop
async def test_a_release_that_reuses_its_address_does_not_wait(model, releases, version):
    with free_ports.reserved() as base, support.lingering(HOST, base):
        spec = lone_spec(model, base, releases[version])
        await until(
            asyncio.create_task(server_for(spec).wait_for_ports(spec, HOST, pytest.fail)).done
        )
        assert await obstacles(spec) == ["port-in-use"]  # even it cannot bind over those
