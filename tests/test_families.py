"""Checkpoints as they are published, which is not always as transformers saves them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import FerruleError
from ferrule.models.families import FAMILIES, Dense, Names
from tests.support import (
    Oracle,
    complete,
    editing,
    greedy,
    random_prompts,
    scripted,
    start,
    tiny_checkpoint,
)
from tests.support.families import NATIVE, row_checkpoint

LAYER = "model.layers.1."
PUBLISHED = {
    "deepseek_v3": ["mlp.experts.7.up_proj.weight", "mlp.gate.e_score_correction_bias"],
    "ernie4_5_moe": ["mlp.experts.7.up_proj.weight", "mlp.moe_statics.e_score_correction_bias"],
    "gpt_oss": ["mlp.experts.gate_up_proj_bias", "mlp.router.bias", "self_attn.sinks"],
    "granitemoe": ["block_sparse_moe.input_linear.weight", "block_sparse_moe.router.layer.weight"],
    "hunyuan_v1_moe": ["mlp.experts.3.down_proj.weight", "mlp.gate.wg.weight"],
    "llama4_text": ["feed_forward.experts.gate_up_proj", "feed_forward.router.weight"],
    "mixtral": ["block_sparse_moe.experts.3.w3.weight", "block_sparse_moe.gate.weight"],
    "qwen3_moe": ["mlp.experts.7.gate_proj.weight", "mlp.gate.weight"],
}


def check(llm, oracle, length=30):
    params = greedy(4, prompt_logprobs=1)
    oracle.check(llm.generate(random_prompts(length), params), params)


def rename(folder, new_name):
    tensors = load_file(folder / "model.safetensors")
    save_file({new_name(n): t.clone() for n, t in tensors.items()}, folder / "model.safetensors")


def test_every_family_is_in_the_table():
    assert {row.partition("-")[0] for row in NATIVE} == set(FAMILIES)


@pytest.mark.parametrize("row", PUBLISHED)
def test_the_tables_checkpoints_have_the_published_names_and_all_are_used(tmp_path, row, caplog):
    names = load_file(row_checkpoint(tmp_path, row) / "model.safetensors")
    assert {LAYER + name for name in PUBLISHED[row]} <= set(names)
    start(tmp_path)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("row", ["qwen3_moe", "mixtral", "granitemoe", "ernie4_5_moe"])
def test_weights_load_under_the_names_of_transformers_modules_too(tmp_path, row):
    oracle = Oracle(row_checkpoint(tmp_path, row))
    oracle.model.save_pretrained(tmp_path / "again", save_original_format=False)
    names = load_file(tmp_path / "again/model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in names)
    check(start(tmp_path / "again", skip_tokenizer_init=True), oracle)


@pytest.mark.parametrize(
    ("row", "wrapper", "new_name"),
    [
        ("gemma3_text", "gemma3", lambda name: f"language_model.{name}"),
        ("gemma3_text", "gemma3", lambda name: name.replace("model.", "model.language_model.")),
        ("llama4_text", "llama4", lambda name: f"language_model.{name}"),
    ],
)
def test_the_text_model_runs_beside_a_vision_tower(tmp_path, row, wrapper, new_name, caplog):
    oracle = Oracle(row_checkpoint(tmp_path, row))
    rename(tmp_path, new_name)
    with editing(tmp_path / "model.safetensors") as tensors:
        tensors["vision_tower.patches.weight"] = torch.ones(3)
    with editing(tmp_path / "config.json") as config:
        text = {name: config.pop(name) for name in list(config)}
        heads = [f"{wrapper.title()}ForConditionalGeneration"]
        config |= {"model_type": wrapper, "architectures": heads, "text_config": text}
    check(start(tmp_path), oracle)
    assert "no use for" not in caplog.text
    for overrides in (
        {"max_position_embeddings": 99},
        {"text_config": {"max_position_embeddings": 99}},
    ):
        assert start(tmp_path, hf_overrides=overrides).limits.max_model_len == 99
    (tmp_path / "generation_config.json").unlink()
    llm = start(tmp_path, hf_overrides={"text_config": {"eos_token_id": [2, 8]}})
    assert complete(llm, scripted([7, 8, 9])).token_ids == [7, 8]


@pytest.mark.parametrize("row", ["gpt_oss", "llama4_text", "qwen3_next"])
def test_torchs_default_dtype_changes_nothing(tmp_path, row, request):
    oracle, params = Oracle(row_checkpoint(tmp_path, row)), greedy(4, prompt_logprobs=1)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    outputs = start(tmp_path).generate(random_prompts(300), params)
    torch.set_default_dtype(torch.float32)
    oracle.check(outputs, params)


def test_gemma_3_as_first_published(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
    oracle = Oracle(row_checkpoint(tmp_path, "gemma3_text", num_hidden_layers=4, layer_types=kinds))
    with editing(tmp_path / "config.json") as config:
        del config["rope_parameters"], config["layer_types"]
        config |= {"rope_theta": 5e4, "rope_local_base_freq": 300, "sliding_window_pattern": 3}
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    check(start(tmp_path), oracle)


def test_the_layer_that_drafts_is_passed_over_in_silence(tmp_path, caplog):
    oracle = Oracle(row_checkpoint(tmp_path, "deepseek_v3"))
    with editing(tmp_path / "model.safetensors") as tensors:
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
    check(start(tmp_path, hf_overrides={"num_nextn_predict_layers": 1}), oracle)
    assert "no use for" not in caplog.text


def test_a_model_with_no_attention_needs_no_memory_for_its_length(tmp_path, any_platform):
    oracle = Oracle(row_checkpoint(tmp_path, "granitemoehybrid-dense", layer_types=["mamba"] * 2))
    oracle.model.config.use_cache = False
    options = {"kv_cache_memory_bytes": 2**16, "max_num_batched_tokens": 16}
    check(start(tmp_path, platform=any_platform, max_model_len=512, **options), oracle, 70)


def test_longrope_keeps_its_short_factors_unless_a_longer_context_is_asked_for(tmp_path, caplog):
    factors = {
        "short_factor": [1.0 + i / 8 for i in range(8)],
        "long_factor": [2.0 + i for i in range(8)],
    }
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    settings = {"original_max_position_embeddings": 64, "pad_token_id": 0}
    oracle = Oracle(tiny_checkpoint(tmp_path, "phi3", rope_parameters=rope, **settings))
    with editing(tmp_path / "config.json") as config:
        del config["rope_parameters"]
        config["rope_scaling"] = {"type": "longrope", **factors}
    check(start(tmp_path), oracle, length=60)
    assert "It is 64 now, and may be up to 512" in caplog.text
    check(start(tmp_path, max_model_len=512), oracle, length=65)


@pytest.mark.parametrize(
    ("row", "change", "cause"),
    [
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("hunyuan_v1_dense", {"use_cla": True}, "use_cla"),
        ("hunyuan_v1_moe", {"moe_topk": [1]}, "moe_topk"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
        ("deepseek_v3", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "layer_types"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
    ids=str,
)
def test_a_field_that_changes_the_mathematics_is_refused_by_name(tmp_path, row, change, cause):
    with pytest.raises(FerruleError, match=cause):
        start(row_checkpoint(tmp_path, row), hf_overrides=change)


def test_a_package_adds_a_family(folder, oracle, site):
    class Acme(Dense, kw_only=True):
        names = Names(down="mlp.exit")

    rename(folder, lambda name: name.replace("down_proj", "exit"))
    with editing(folder / "config.json") as config:
        config |= {"model_type": "acme", "architectures": ["AcmeForCausalLM"]}
    with pytest.raises(FerruleError, match="'acme' has no family"):
        start(folder)
    site.add("acme", ferrule_families=lambda: {"acme": Acme})
    check(start(folder), oracle)
