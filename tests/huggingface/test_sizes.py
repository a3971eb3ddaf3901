"""How a model may be split, what it needs of a GPU, and which hosts may serve it together."""

import pytest

from tests.checks.support import gpus, host, placements, planned, summary
from tests.huggingface.support import read, refused, spec_for, write_model
from trtd._planning.checks import budget
from trtd._planning.inventory import Versions
from trtd._planning.model_facts import Needs, Shape
from trtd._sizes import GIB, KIB
from trtd._survey import offline_check

MIXTRAL = {"num_local_experts": 8}
SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 6, "intermediate_size": 6}
GROUPED = SIX_HEADS | {"num_key_value_heads": None, "multi_query_group_num": 2}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 3}


@pytest.mark.parametrize(
    ("config", "sizes", "said", "for_vllm", "for_trtllm"),
    [
        ({}, (16, 1, 1), "", None, None),  # KV heads are replicated
        ({}, (3, 1, 1), "32 attention heads", "error", "error"),
        ({"num_attention_heads": 48}, (12, 1, 1), "8 KV heads", "error", "error"),
        (LATENT, (8, 1, 1), "", None, None),
        (GROUPED, (3, 1, 1), "2 KV heads", "error", "error"),
        (SIX_HEADS | {"intermediate_size": 8}, (3, 1, 1), "intermediate size", "error", None),
        (SIX_HEADS | {"vocab_size": 32000}, (3, 1, 1), "pads to 32000", "error", None),
        (SIX_HEADS | {"vocab_size": 130}, (3, 1, 1), "", None, None),
        ({}, (1, 3, 1), "get 10 or 11", "note", "note"),
        ({"num_hidden_layers": 2}, (1, 4, 1), "only 2 layers", "error", "error"),
        (MIXTRAL, (8, 1, 8), "", None, None),
        ({}, (8, 1, 8), "no experts", "error", "warning"),
        (MIXTRAL, (16, 1, 16), "only 8 experts", "error", "error"),
        ({"n_routed_experts": 60}, (8, 1, 8), "60 experts", "note", "warning"),
    ],
)
def test_each_server_has_its_rules_for_a_split(tmp_path, config, sizes, said, for_vllm, for_trtllm):
    folder = write_model(tmp_path / "m", **config)
    keys = dict(
        zip(("tensor_parallel", "pipeline_parallel", "expert_parallel"), sizes, strict=True)
    )
    for server, severity in (("vllm", for_vllm), ("trtllm-serve", for_trtllm)):
        found = offline_check.findings(spec_for(folder, server, **keys))
        found = [each for each in found if each.cause == "model-cannot-be-split"]
        assert [each.severity for each in found] == ([severity] if severity else [])
        assert all(said in each.message for each in found)


def test_a_refused_size_comes_with_its_line_and_those_that_work(model):
    (finding,) = refused(model, tensor_parallel=3).findings
    assert finding.where == f"{model.parent}/chat.toml:4"
    assert "1, 2, 4, 8, 16 or 32" in finding.remedy
    waived = read(model, tensor_parallel=3, waive=["model-cannot-be-split"])
    assert [each.severity for each in waived.findings] == ["warning"]


def test_attention_that_is_not_split_needs_no_divisor(model):
    (model.parent / "o.yaml").write_text("enable_attention_dp: true")
    assert read(model, "trtllm-serve", tensor_parallel=3, options_file="o.yaml").findings == ()


def budget_of(found, memory):
    inventory = host(found.shape, gpus(8, memory=memory), needs=found.needs)
    result = planned(inventory)
    rows = budget.of_placement(result.layout.placements[0], inventory) if result.layout else ()
    return result, next((each for _, each in rows), None)


def test_vllm_keeps_weights_and_cache_within_its_share(tmp_path):
    folder = write_model(tmp_path / "m", shard_bytes=8 * GIB)
    found = read(folder, tensor_parallel=2, server_args=["--gpu-memory-utilization", "0.5"])
    result, each = budget_of(found, 80 * GIB)
    assert found.needs.token_bytes == 64 * KIB  # half of Llama 3 8B's 128 KiB
    assert (summary(result), each.pools, round(each.weights / GIB)) == ([], 0, 8)
    assert each.kv_cache == pytest.approx((40 - 8.5) * GIB, rel=1e-4)


def test_trtllm_serve_takes_a_fraction_of_what_is_free(tmp_path):
    folder = write_model(tmp_path / "m", shard_bytes=8 * GIB)
    (tmp_path / "o.yaml").write_text("kv_cache_config: {free_gpu_memory_fraction: 0.5, dtype: fp8}")
    found = read(folder, "trtllm-serve", pipeline_parallel=2, options_file="o.yaml")
    assert found.needs.token_bytes == 32 * KIB
    assert budget_of(found, 80 * GIB)[1].kv_cache == pytest.approx(71.5 / 2 * GIB, rel=1e-4)


def test_weights_that_cannot_fit_are_refused_unless_the_load_may_shrink_them(tmp_path):
    folder = write_model(tmp_path / "m", shard_bytes=10 * GIB)
    result, _ = budget_of(read(folder), 16 * GIB)
    assert summary(result) == [("gpu-out-of-memory", "error", "gpu1")]
    result, _ = budget_of(read(folder, server_args=["--quantization=fp8"]), 16 * GIB)
    assert summary(result) == [("gpu-out-of-memory", "warning", "gpu1")]


def test_a_cache_that_cannot_hold_the_longest_sequence_is_a_warning(tmp_path):
    folder = write_model(tmp_path / "m", shard_bytes=8 * GIB, max_position_embeddings=131072)
    (finding,) = budget_of(read(folder), 24 * GIB)[0].findings
    assert (finding.cause, "--max-model-len" in finding.remedy) == ("kv-cache-small", True)
    assert budget_of(read(folder, server_args=["--max-model-len=8192"]), 24 * GIB)[0].findings == ()


@pytest.mark.parametrize(
    ("config", "token_bytes"), [(LATENT, 32 * 576 * 2), ({"sliding_window": 4096}, 0)]
)
def test_other_kinds_of_attention(tmp_path, config, token_bytes):
    folder = write_model(tmp_path / "m", **config)
    assert read(folder, tensor_parallel=8).needs.token_bytes == token_bytes


@pytest.mark.parametrize("kind", ["vllm", "trtllm-serve"])
def test_hosts_get_equal_numbers_of_gpus(kind):
    shape = Shape(kind=kind, tp=2, pp=3)
    hosts = [host(shape, gpus(number), needs=Needs()) for number in (4, 2, 2)]
    assert placements(planned(*hosts)) == {"gpu1": [0, 1], "gpu2": [0, 1], "gpu3": [0, 1]}
    assert "`pipeline_parallel`" in planned(*hosts[:2]).findings[0].remedy


@pytest.mark.parametrize(("kind", "field"), [("vllm", "vllm"), ("trtllm-serve", "tensorrt_llm")])
def test_hosts_with_different_releases_never_serve_together(kind, field):
    cause, shape = f"{field.replace('_', '-')}-version-mismatch", Shape(kind=kind, tp=1, pp=2)

    def plan_of(*releases, waived=()):
        versions = (Versions(**{field: each}) for each in releases)
        return planned(
            *(host(shape, gpus(1), needs=Needs(), versions=v, waived=waived) for v in versions)
        )

    assert (cause, "error", "gpu2") in summary(plan_of("1.1.0", "1.2.0"))
    assert list(placements(plan_of("1.1.0", "1.2.0", "1.2.0"))) == ["gpu2", "gpu3"]
    assert summary(plan_of("1.2.0+cu129", "1.2.0")) == [(cause, "warning", "gpu2")]
    assert plan_of("", "1.2.0").layout
    assert plan_of("1.1.0", "1.2.0", waived=(cause,)).layout
