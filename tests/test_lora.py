"""LoRA adapters through `LLM`, against PEFT."""

import dataclasses
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import FerruleError
from ferrule.lora.request import LoRARequest
from tests.support import editing, greedy, internals, random_prompts, start, tiny_checkpoint
from tests.support.adapters import adapted_oracle, adapter
from tests.support.families import row_checkpoint
from tests.support.quantised import quantised_checkpoint, source_checkpoint

PARAMS = greedy(6)
KINDS = {
    "all": {"r": 16, "lora_alpha": 32},
    "few": {"r": 3, "target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]},
    "patterned": {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 2, r"layers\.0\.mlp\.down_proj": 12},
        "alpha_pattern": {"o_proj": 20},
    },
}


@pytest.fixture(scope="module")
def loras(tiny, tmp_path_factory):
    return [
        adapter(tmp_path_factory.mktemp(name), tiny, seed, **settings)
        for seed, (name, settings) in enumerate(KINDS.items())
    ]


@pytest.fixture
def own(loras, tmp_path):
    """A copy of the first, to be altered."""
    return LoRARequest("own", 9, shutil.copytree(loras[0].path, tmp_path / "own"))


def check(llm, model, loras, lengths=(21, 3, 34, 9), params=PARAMS):
    """Each adapter and the base model have each prompt, all in one call."""
    each = [None, *loras]
    prompts = [prompt for prompt in random_prompts(*lengths) for _ in each]
    outputs = llm.generate(prompts, params, lora_request=each * len(lengths), use_tqdm=False)
    for i, lora in enumerate(each):
        adapted_oracle(model, lora).check(outputs[i :: len(each)], params)
        assert outputs[i].lora_request is lora
    assert len({answer(output) for output in outputs[: len(each)]}) == len(each)
    assert internals.holds_nothing(llm)


def answer(output):
    return round(output.outputs[0].cumulative_logprob, 3)


def ask(llm, lora, **more):
    prompt = {"prompt_token_ids": random_prompts(64)[0], **more}
    return llm.generate(prompt, PARAMS, lora_request=lora, use_tqdm=False)[0]


@pytest.mark.parametrize("max_loras", [1, 2, 8])
def test_a_batch_mixes_three_adapters_and_the_base_model(tiny, loras, any_platform, max_loras):
    options = {"platform": any_platform, "max_num_batched_tokens": 40, "max_loras": max_loras}
    check(start(tiny, enable_lora=True, **options), tiny, loras)


def test_adapters_score_prompts_and_survive_preemption(tiny, loras):
    llm = start(tiny, enable_lora=True, max_loras=2, max_num_batched_tokens=9)
    internals.leave_room(llm, requests=2, length=32)
    params = greedy(30, prompt_logprobs=1)
    outputs = llm.generate(random_prompts(14, 15, 13), params, lora_request=loras)
    assert internals.num_preemptions(llm) > 0
    for output, lora in zip(outputs, loras, strict=True):
        adapted_oracle(tiny, lora).check([output], params)


_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize(
    ("row", "targets"),
    [
        ("gemma2", "all-linear"),
        ("granite", "all-linear"),
        ("phi3", "all-linear"),
        ("glm4", ["k_proj", "gate_up_proj", "down_proj"]),
        ("qwen3_moe", _ATTENTION),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("qwen3_next", [*_ATTENTION, "in_proj_qkvz", "out_proj"]),
    ],
)
def test_families_whose_layers_are_fused_or_reordered(tmp_path, row, targets):
    model = row_checkpoint(tmp_path / "model", row)
    lora = adapter(tmp_path / "lora", model, target_modules=targets)
    check(start(model, enable_lora=True), model, [lora], lengths=(12,))


@pytest.mark.parametrize("name", ["awq", "fp8-block"])
def test_a_quantised_base(tmp_path, name):
    source = source_checkpoint(tmp_path / "source", "qwen2")
    quantised, twin = quantised_checkpoint(tmp_path, name, source)
    lora = adapter(tmp_path / "lora", twin)
    check(start(quantised, enable_lora=True), twin, [lora], lengths=(12,))


def test_the_prefix_cache_goes_by_an_adapter_s_weights(tiny, loras, own):
    """F02"""
    cold = [answer(ask(start(tiny, enable_lora=True), lora)) for lora in (None, *loras[:2])]
    llm = start(tiny, enable_lora=True)
    outputs = [ask(llm, lora) for lora in (None, own, loras[1])]
    assert [(answer(x), x.num_cached_tokens) for x in outputs] == [(x, 0) for x in cold]
    shutil.copytree(loras[1].path, own.path, dirs_exist_ok=True)
    assert (answer(again := ask(llm, own)), again.num_cached_tokens) == (cold[2], 48)
    assert ask(llm, None, cache_salt=own.name).num_cached_tokens == 0


def test_the_least_recently_used_slot_is_taken(tiny, loras, monkeypatch):
    llm, filled = start(tiny, enable_lora=True, max_loras=2), []
    kernel = internals.worker(llm).model.adapted[0].kernel
    monkeypatch.setattr(kernel, "fill", lambda slot, *_: filled.append(slot))
    for i in 0, 1, 0, 2, 0, 1:
        ask(llm, loras[i])
    assert filled == [0, 1, 1, 1]


def test_an_adapter_is_read_once_while_it_is_among_the_latest(tiny, loras, own):
    llm = start(tiny, enable_lora=True, max_cpu_loras=2)
    first = answer(ask(llm, own))
    shutil.rmtree(own.path)
    ask(llm, loras[1])
    assert answer(ask(llm, own)) == first
    with pytest.raises(FerruleError, match="must be a folder with"):
        ask(llm, dataclasses.replace(own, load_inplace=True))
    ask(llm, loras[1]), ask(llm, loras[2])
    with pytest.raises(FerruleError, match=r"adapter_config\.json cannot be read"):
        ask(llm, own)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"r": 17}, "rank 17: raise max_lora_rank from 16"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, settings, message):
    llm = start(tiny, enable_lora=True)
    with pytest.raises(FerruleError, match=message):
        ask(llm, adapter(tmp_path, tiny, **settings))
    assert internals.holds_nothing(llm)


def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, own):
    llm, file = start(tiny, enable_lora=True), own.lora_path / "adapter_model.safetensors"
    other = tiny_checkpoint(tmp_path / "other", intermediate_size=48)
    with pytest.raises(FerruleError, match="made for another model"):
        ask(llm, adapter(tmp_path / "lora", other))
    save_file({name: x * torch.inf for name, x in load_file(file).items()}, file)
    with pytest.raises(FerruleError, match="not finite"):
        ask(llm, own)
    with editing(own.lora_path / "adapter_config.json") as config:
        config["r"] = 4
    with pytest.raises(FerruleError, match="not of the rank 4"):
        ask(llm, own)
    file.write_bytes(b"version https://git-lfs")
    with pytest.raises(FerruleError, match="damaged"):
        ask(llm, own)
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(FerruleError, match="must be a folder with"):
        ask(llm, own)


def test_an_adapter_needs_the_option(llm, own):
    with pytest.raises(FerruleError, match="needs enable_lora=True"):
        ask(llm, own)
