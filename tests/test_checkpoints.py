"""Loading weights: shards, tied heads, dtypes, dummies, and checkpoints that are damaged."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import FerruleError
from tests.support import Oracle, complete, editing, greedy, random_prompts, start, tiny_checkpoint

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
PROMPTS = random_prompts(20)


def check(model, oracle, **options):
    oracle.check(start(model, **options).generate(PROMPTS, greedy(8)), greedy(8))


@pytest.fixture
def shards(folder):
    """Deals the tensors out in turn, so that those which are fused lie in different files."""
    tensors = load_file(folder / WEIGHTS)
    paths = [folder / f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    homes = {name: paths[i % 3].name for i, name in enumerate(sorted(tensors))}
    for path in paths:
        save_file({name: tensors[name] for name in homes if homes[name] == path.name}, path)
    (folder / WEIGHTS).unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return paths


def test_shards_load(folder, shards, oracle):
    check(folder, oracle)


def test_only_what_the_index_assigns_is_loaded(folder, shards, oracle):
    stale = {name: 0 * tensor for path in shards for name, tensor in load_file(path).items()}
    for stray in WEIGHTS, "consolidated.safetensors":
        save_file(stale, folder / stray)
    for path in shards:
        with editing(path) as tensors:
            tensors |= stale | tensors
    check(folder, oracle)


def test_a_missing_shard_is_named(folder, shards):
    shards[1].unlink()
    with pytest.raises(FerruleError, match=f"lacks {shards[1].name}: fetch"):
        start(folder)


def test_a_tensor_missing_from_its_shard_is_named(folder, shards):
    with editing(shards[2]) as tensors:
        name, _ = tensors.popitem()
    with pytest.raises(FerruleError, match=f"{shards[2].name} lacks {name}"):
        start(folder)


@pytest.mark.parametrize("saved", [[EMBEDDING], [EMBEDDING, HEAD], [HEAD]], ids=str)
def test_a_tied_head_loads_under_either_name_or_both(tmp_path, saved):
    oracle = Oracle(tiny_checkpoint(tmp_path / "whole", tie_word_embeddings=True))
    folder = tiny_checkpoint(tmp_path / "edited", tie_word_embeddings=True)
    with editing(folder / WEIGHTS) as tensors:
        weight = tensors.pop(EMBEDDING)
        tensors |= {name: weight.clone() for name in saved}
    check(folder, oracle)


def test_a_tied_head_that_differs_is_reported_with_a_remedy_that_works(folder, oracle):
    with editing(folder / "config.json") as config:
        config["tie_word_embeddings"] = True
    with pytest.raises(FerruleError, match=f"{HEAD} differs.*hf_overrides"):
        start(folder)
    check(folder, oracle, hf_overrides={"tie_word_embeddings": False})


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_no_tensor_can_be_left_out(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, num_hidden_layers=1)
    for name in list(load_file(folder / WEIGHTS)):
        with editing(folder / WEIGHTS) as tensors:
            taken = tensors.pop(name)
        with pytest.raises(FerruleError, match=f"has no tensor {name}"):
            start(folder, skip_tokenizer_init=True)
        with editing(folder / WEIGHTS) as tensors:
            tensors[name] = taken


def test_a_tensor_that_the_model_does_not_use_is_mentioned(folder, caplog):
    with editing(folder / WEIGHTS) as tensors:
        tensors["model.layers.0.self_attn.q_proj.bias"] = torch.ones(64)
    start(folder)
    assert "q_proj.bias" in caplog.text


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(63), r"\(63,\).*calls for \(64,\)"),
        (torch.ones(()), "calls for"),
        (torch.ones(64, dtype=torch.int8), "int8.*unquantised"),
        (torch.ones(64, dtype=torch.float8_e4m3fn), "float8.*unquantised"),
    ],
)
def test_a_tensor_of_the_wrong_kind_is_named(folder, tensor, message):
    with editing(folder / WEIGHTS) as tensors:
        tensors[NORM] = tensor
    with pytest.raises(FerruleError, match=f"{NORM}.*{message}"):
        start(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", None, "has no config.json: give"),
        ("config.json", lambda data: data[:50], "config.json cannot be read.*mend"),
        ("config.json", lambda data: b"[]", "config.json does not hold a JSON object"),
        ("generation_config.json", lambda data: b"{", "generation_config.json cannot be read"),
        ("generation_config.json", lambda data: b'{"top_p": 7}', "generation config, top_p=7"),
        (WEIGHTS, None, f"lacks {WEIGHTS}: fetch"),
        (WEIGHTS, lambda data: data[:-100], f"{WEIGHTS} is damaged.*fetch"),
        (WEIGHTS, lambda data: b"", f"{WEIGHTS} is damaged.*fetch"),
        ("tokenizer.json", None, "tokenizer.*skip_tokenizer_init"),
        ("tokenizer.json", lambda data: data[:50], "tokenizer.*skip_tokenizer_init"),
    ],
)
def test_a_missing_or_damaged_file_is_named_with_a_remedy(folder, name, damage, message):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(FerruleError, match=message):
        start(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "no tensor transformer.h.0"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 96}, "gate_proj.*use the config that these weights had"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run_is_refused_by_name(folder, settings, message):
    with editing(folder / "config.json") as config:
        config |= settings
    with pytest.raises(FerruleError, match=message):
        start(folder)


def test_a_path_that_is_no_folder_is_refused(folder):
    for path in folder / "absent", folder / WEIGHTS:
        with pytest.raises(FerruleError, match=f"{path.name} is not a folder: give"):
            start(path)


def test_a_download_that_fails_gives_its_cause(monkeypatch):
    def offline(*args, **options):
        raise ConnectionError("the cable is out")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(
        FerruleError, match=r"cannot fetch 'acme/model'.*cable is out.*local folder"
    ):
        start("acme/model")


def test_dummy_weights_need_only_a_config_and_are_the_same_each_time(folder):
    (folder / WEIGHTS).unlink()
    first, second = (complete(start(folder, load_format="dummy"), greedy()) for _ in range(2))
    assert math.isfinite(first.cumulative_logprob)
    assert first == second


@pytest.mark.parametrize(
    ("asked", "saved", "used"),
    [
        ("auto", "bfloat16", torch.bfloat16),
        ("half", "float32", torch.float16),
        (torch.bfloat16, "float32", torch.bfloat16),
    ],
)
def test_sixteen_bits_err_about_as_much_as_in_transformers(folder, oracle, asked, saved, used):
    with editing(folder / "config.json") as config:
        config["dtype"] = saved
    (prompt,) = random_prompts(400)
    (output,) = start(folder, dtype=asked).generate(prompt, greedy(1, prompt_logprobs=0))
    ours = [
        entry[t].logprob for entry, t in zip(output.prompt_logprobs, prompt, strict=True) if entry
    ]
    exact, theirs = (
        judge.logits(prompt).float().log_softmax(-1)[range(399), prompt[1:]]
        for judge in (oracle, Oracle(folder, used))
    )
    ratio = (torch.tensor(ours) - exact).abs().mean() / (theirs - exact).abs().mean()
    assert 0.3 < ratio < 1.5
