"""The checks of a Hugging Face folder's files."""

import json
import os
import shutil
import zipfile

import pytest

from tests.huggingface.support import (
    INDEX,
    LLAMA,
    read,
    refused,
    spec_for,
    write_model,
    write_safetensors,
)
from tests.spec.support import words
from trtd._findings import ConditionError
from trtd._servers.registry import server_for

SHARD = "model-00002-of-00002.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 4976698672\n"


def causes(error):
    return [each.cause for each in error.findings]


def without_weights(folder):
    for path in folder.glob("model*"):
        path.unlink()
    return folder


@pytest.mark.parametrize("server", ["vllm", "trtllm-serve"])
def test_a_whole_folder_has_no_finding_and_is_reached_without_links(model, tmp_path, server):
    (tmp_path / "current").symlink_to(model)
    found = read(tmp_path / "current", server, tensor_parallel=4, pipeline_parallel=2)
    assert (found.findings, found.location, found.name) == ((), str(model), "current")
    assert (found.shape.kind, found.shape.world_size) == (server, 8)


def test_a_folder_that_is_absent_or_empty_is_waited_for(tmp_path):
    for _ in range(2):
        error = refused(tmp_path / "late")
        assert (type(error), causes(error)) == (ConditionError, ["model-path-missing"])
        (tmp_path / "late").mkdir(exist_ok=True)


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("adapter_config.json", "LoRA adapter"),
        ("ensemble/config.pbtxt", "use `model_repository`"),
        ("snapshots/abc/config.json", "other/snapshots/abc."),
        ("q4.gguf", "GGUF"),
    ],
)
def test_a_folder_of_another_kind_is_named_as_such(tmp_path, file, said):
    (tmp_path / "other" / file).parent.mkdir(parents=True)
    (tmp_path / "other" / file).touch()
    error = refused(tmp_path / "other")
    assert not isinstance(error, ConditionError)
    assert said in words(error.findings)


def test_a_file_is_not_a_model(model):
    assert "names a file" in str(refused(model / "config.json"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{\n"a": 1\n"b": 2}', "config.json:3: This is not valid JSON"),
        ("\ufeff{}", "byte-order mark"),
        ("[]", "JSON object"),
        ("[" * 100_000, "JSON"),
        ('{"num_attention_heads": "32"}', 'num_attention_heads is "32"'),
        ('{"pretrained_config": {}}', "prebuilt TensorRT-LLM engine"),
        (POINTER, "git lfs pull"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_a_bad_config_is_refused(model, text, said):
    (model / "config.json").write_text(text, encoding="utf-8")
    error = refused(model)
    assert not isinstance(error, ConditionError)
    assert said in words(error.findings)


@pytest.mark.parametrize(
    "config",
    [
        {"text_config": LLAMA, "vision_config": {"num_attention_heads": 7}},
        {"thinker_config": {"text_config": LLAMA}},
        {"n_head": 32, "n_layer": 32, "time_step_limit": [0.0, float("inf")]},
    ],
)
def test_the_sizes_are_those_of_the_language_model_by_any_name(model, config):
    (model / "config.json").write_text(json.dumps(config))
    found = read(model).config
    assert (found.heads, found.layers) == (32, 32)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_known_from_the_index_or_from_the_names(model, has_index):
    (model / SHARD).unlink()
    if not has_index:
        (model / INDEX).unlink()
    error = refused(model)
    assert (type(error), causes(error)) == (ConditionError, ["model-file-missing"])
    assert f"2 shards, and the folder lacks 1, such as '{SHARD}'" in str(error)


@pytest.mark.parametrize(
    "temporary", [f".{SHARD}.Xa3b9Z", f"{SHARD}.part", ".cache/huggingface/download/a.incomplete"]
)
def test_a_copy_under_way_is_named(model, temporary):
    (model / temporary).parent.mkdir(parents=True, exist_ok=True)
    (model / SHARD).rename(model / temporary)
    error = refused(model)
    assert (type(error), causes(error)) == (ConditionError, ["model-being-copied"])
    assert temporary in str(error)


def test_a_copy_over_a_whole_model_stops_only_a_reload(model):
    shutil.copy(model / SHARD, model / f".{SHARD}.Xa3b9Z")
    (finding,) = server_for(spec_for(model)).review_copy(read(model))
    assert (finding.cause, finding.severity) == ("model-being-copied", "error")


def test_a_shard_is_refused_at_every_length_but_its_own(model):
    whole = (model / SHARD).read_bytes()
    for size in (0, 3, 8, 20, len(whole) - 64, len(whole) - 1, len(whole) + 1):
        (model / SHARD).write_bytes((whole + b"\0")[:size])
        error = refused(model)
        assert (type(error), causes(error)) == (ConditionError, ["model-file-damaged"])
        assert error.findings[0].where == str(model / SHARD)


@pytest.mark.parametrize("content", [bytes(200), b"<html>" * 30, b"\2\0\0\0\0\0\0\0[]"])
def test_a_shard_of_something_else_is_refused(model, content):
    (model / SHARD).write_bytes(content)
    assert "does not start with a safetensors header" in str(refused(model))


def test_a_clone_without_git_lfs_gives_a_short_refusal(tmp_path):
    folder = write_model(tmp_path / "clone", shards=30)
    for path in folder.glob("*.safetensors"):
        path.write_text(POINTER)
    error = refused(folder)
    assert not isinstance(error, ConditionError)
    assert ["Git LFS pointer" in each.message for each in error.findings] == [True] * 5


def test_a_pytorch_checkpoint_is_judged_by_its_zip(model):
    path = without_weights(model) / "pytorch_model.bin"
    (model / "training_args.bin").write_text("no weights")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", bytes(100))
    assert "training_args.bin" not in read(model).files
    os.truncate(path, 100)
    assert "cut short" in str(refused(model))


def test_each_server_is_checked_for_the_weights_that_it_would_choose(model):
    write_safetensors(model / "consolidated.safetensors")
    (model / "pytorch_model.bin").write_text(POINTER)
    assert SHARD not in read(model, "vllm").files
    assert SHARD in read(model, "vllm", server_args=["--load-format", "hf"]).files
    assert "consolidated.safetensors" not in read(model, "trtllm-serve").files


def test_random_weights_need_no_files(model):
    assert causes(refused(without_weights(model))) == ["model-file-missing"]
    assert read(model, server_args=["--load-format=dummy"]).findings == ()


def test_the_tokenizer_must_be_whole_unless_another_is_named(model):
    os.truncate(model / "tokenizer.json", 20)
    assert causes(refused(model)) == ["model-file-damaged"]
    (model / "tokenizer.json").unlink()
    assert causes(refused(model)) == ["tokenizer-load-failed"]
    assert read(model, server_args=["--tokenizer", "/other"]).findings == ()


def test_no_chat_template_is_a_warning(model):
    (model / "tokenizer_config.json").write_text('{"chat_template": null}')
    (finding,) = read(model).findings
    assert (finding.cause, finding.severity) == ("chat-template-missing", "warning")
    (model.parent / "chat.yaml").write_text("chat-template: /t.jinja")
    assert read(model, options_file="chat.yaml").findings == ()
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert read(model).findings == ()


def test_all_faults_come_at_once(model):
    (model / SHARD).unlink()
    (model / "tokenizer.json").unlink()
    (model.parent / "chat.yaml").write_text("- a list")
    assert set(causes(refused(model, tensor_parallel=3, options_file="chat.yaml"))) == {
        *("model-file-missing", "tokenizer-load-failed"),
        *("model-cannot-be-split", "model-config-invalid"),
    }


@pytest.mark.parametrize("name", ["config.json", SHARD, "tokenizer.json"])
def test_a_snapshot_that_was_copied_without_its_blobs_is_named(model, name):
    (model / name).unlink()
    (model / name).symlink_to("../../blobs/4d7a")
    (finding,) = refused(model).findings
    assert (f"leads nowhere: {name!r}" in finding.message, "cp -rL" in finding.remedy) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("config", "file", "said"),
    [
        ({"is_encoder_decoder": True}, "README.md", "an encoder and a decoder"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "README.md", "Classification"),
        ({}, "modules.json", "embedding model"),
    ],
)
def test_a_model_that_continues_no_text_gets_a_warning(tmp_path, config, file, said):
    model = write_model(tmp_path / "m", **config)
    (model / file).write_text("[]")
    (finding,) = read(model).findings
    assert (finding.cause, finding.severity) == ("probe-unsupported", "warning")
    assert said in finding.message
    assert read(model, server_args=["--runner=generate"]).findings == ()
