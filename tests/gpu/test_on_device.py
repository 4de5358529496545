"""A configuration can compile, pass in the interpreter and still be wrong on a card."""

import random

import pytest
import torch
import triton

from ferrule import LLM, SamplingParams, StructuredOutputsParams
from ferrule.worker.shapes import round_up
from tests.gpu import lora_rig, rig
from tests.gpu.models import ATTENTIONS, LINEARS, MODELS
from tests.support import accuracy, internals, tiny_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SIZES = sorted({round_up(rows) for rows in range(1, 513)})
every_case = pytest.mark.parametrize(
    ("model", "target"),
    [(model, target) for model in MODELS for target in ("sm_90", "native")]
    + [("qwen3-0.6b", "sm_86"), ("llama-3.1-8b", "sm_80")],
)


@every_case
@pytest.mark.parametrize("operation", ["qkv", "out", "gate_up", "down", "head"])
def test_every_linear_configuration_is_right(model, target, operation):
    spec = MODELS[model].linears()[operation]
    rig.check_linear(spec, [*SIZES, 3, 13, 100, 2048], rig.platform(target))


@pytest.mark.parametrize("layer", [name for name in LINEARS if LINEARS[name].out_features > 1])
def test_linear_layers_with_other_features_are_right(layer):
    rig.check_linear(LINEARS[layer], [*SIZES, 3, 13, 100, 2048], rig.platform("native"))


@every_case
def test_every_attention_configuration_is_right(model, target):
    check_attention(MODELS[model].attention(), target)


@pytest.mark.parametrize("layer", ATTENTIONS)
def test_attention_with_other_features_is_right(layer):
    check_attention(ATTENTIONS[layer], "native")


@pytest.mark.parametrize(("slots", "rank"), [(8, 16), (64, 32), (2, 512)])
@pytest.mark.parametrize("model", ["llama-3.1-8b", "smollm2-135m"])
def test_every_lora_configuration_is_right(model, slots, rank):
    for linear, widths in lora_rig.operations(MODELS[model]).values():
        ranks = [[rank >> slot % 3] * len(widths) for slot in range(slots)]
        spec = lora_rig.spec_over(linear, slots, rank * len(widths))
        pair = lora_rig.LoraPair(spec, rig.platform(), ranks, widths)
        for mix in [0], *(lora_rig.mixed(tokens, slots) for tokens in (64, 2048, 8192)):
            assert pair.error(mix) < rig.TOLERANCE[spec.dtype], (spec, len(mix))


def check_attention(spec, target):
    pair = rig.AttentionPair(spec, rig.platform(target), 2**17)
    errors = {
        "short prompt": pair.error({0: 300}),
        "prompt": pair.error({"long": 5000}, context=16384),
    }
    errors["mixed"] = pair.error(
        {0: 1, "long": 1} | {i: 3 * i for i in range(1, 128)}, context=16384
    )
    for size in 1, 2, 4, 8, 16, 32, 64, 128:
        short = dict.fromkeys(range(size), 1)
        errors[size, "short"] = pair.error(short, decode=True)
        errors[size, "chunk"] = pair.error(short | {0: 40})
        uneven = dict.fromkeys(["long", *range(1, size)], 1)
        errors[size, "uneven"] = pair.error(uneven, decode=True, context=16384)
    for size in 2, 8, 128:
        sharers = dict.fromkeys([(size, i) for i in range(size)], 1)
        for request in sharers:
            pair.share(request, "long", 39)
        errors[size, "shared"] = pair.error(sharers, decode=True, shared_prefix=True, context=16384)
    assert max(errors.values()) < 1.5 * rig.TOLERANCE[pair.spec.dtype], errors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", ["", "norm bias", "norm bias swiglu", "bias residual"])
def test_native_linear_layers_take_every_feature(features, dtype):
    on = rig.platform("native")
    assert on.launcher.native, on.notes
    rig.check_linear(
        rig.linear_spec(832, 2064, features, dtype), [1, 5, 9, 16, 40, 130, 256, 700], on
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(8, 1, 64), (7, 1, 128), (4, 4, 128)])
@pytest.mark.parametrize("codes", [None, "fp8"])
def test_native_attention_is_right_at_the_edges_of_blocks(sizes, dtype, codes):
    spec = rig.attention_spec(*sizes, qk_norm=True, dtype=dtype, cache_codes=codes)
    pair = rig.AttentionPair(spec, rig.platform("native"), 2**15)
    lengths = dict(enumerate([1, 14, 126, 127, 128, 257, 900]))
    errors = [pair.error(lengths | {"filler": 4000}, context=4096)]
    errors += [pair.error(dict.fromkeys(lengths, 1), decode=True) for _ in range(3)]
    errors += [pair.error({"filler": 4321, 2: 127, 3: 2}, context=16384)]
    assert max(errors) < 1.5 * rig.TOLERANCE[dtype], errors


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_real_weights_are_as_accurate_as_transformers(batch):
    llm = LLM(SMOL, platform="cuda", dtype="bfloat16", kv_cache_memory_bytes=2**30)
    story = "The lighthouse keeper counted the ships that passed the northern cape. " * 50
    chats = [
        [{"role": "user", "content": f"{story}Write about the number {n}."}] for n in range(batch)
    ]
    params = SamplingParams(temperature=0.8, max_tokens=64, ignore_eos=True, logprobs=5)
    outputs = llm.chat(chats, params, use_tqdm=False)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = llm.chat(question, SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].text
    ours, theirs = accuracy.errors(SMOL, outputs, torch.bfloat16, rig.DEVICE)
    print(f"batch {batch}: error {ours:.4f}, transformers {theirs:.4f}; {answer!r}")
    assert len(llm._pipeline.executor.runner.graphs) > 2
    assert "Paris" in answer
    assert ours < 1.5 * theirs


def test_a_fixed_set_of_graphs_compiles_and_captures_nothing_more(monkeypatch):
    llm = LLM(SMOL, platform="cuda", dtype="bfloat16", kv_cache_memory_bytes=2**33)
    internals.capture_all(llm)
    graphs, compiled = llm._pipeline.executor.runner.graphs, []
    captured = len(graphs)
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    digits = StructuredOutputsParams(regex="[0-9]{30}")
    kinds = [{}, {"temperature": 0}, {"top_p": 0.9}, {"logprobs": 3, "frequency_penalty": 1}]
    kinds += [{"prompt_logprobs": 1}, {"structured_outputs": digits}]
    rng, outputs = random.Random(0), []
    for count, longest in (1, 7000), (3, 50), (20, 3000), (90, 400), (600, 60):
        for mix in [*([kind] for kind in kinds), kinds]:
            prompts = [rng.choices(range(9, 9000), k=rng.randint(1, longest)) for _ in range(count)]
            params = [
                SamplingParams(max_tokens=rng.randint(1, 30), seed=0, **rng.choice(mix))
                for _ in prompts
            ]
            outputs += zip(params, llm.generate(prompts, params, use_tqdm=False), strict=True)
    assert (len(graphs), compiled) == (captured, [])
    for params, output in outputs:
        assert output.outputs[0].finish_reason != "error"
        assert not params.structured_outputs or output.outputs[0].text.isdecimal()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in llm.chat(question, SamplingParams(temperature=0))[0].outputs[0].text


def test_dropping_an_engine_gives_the_memory_back(tmp_path):
    held = []
    for _ in range(3):
        llm = LLM(tiny_checkpoint(tmp_path), platform="cuda", kv_cache_memory_bytes=2**30)
        llm.generate("the cat", use_tqdm=False)
        del llm
        held.append(torch.cuda.memory_reserved())
    assert held[2] <= held[0] < 2**29
