"""Whole models through the GPU kernels and their graphs."""

import random

import pytest
import torch

from ferrule import LLM, SamplingParams
from ferrule.discovery import Plugins
from tests.gpu import rig
from tests.support import accuracy, internals, tiny_checkpoint
from tests.support.families import ROWS, row_checkpoint

BF16, FP16 = torch.bfloat16, torch.float16
# The interpreter is slow, so it takes those that between them have every operation and feature.
INTERPRETED = {
    **dict.fromkeys(["gemma2", "gemma3_text", "granite", "hunyuan_v1_dense", "phi3", "gpt2"], BF16),
    **dict.fromkeys(
        ["glm4", "granitemoe", "olmoe", "qwen2_moe", "gpt_oss", "llama4_text", "phimoe"], FP16
    ),
}


def check(folder, dtype, trim=0.0):
    llm = LLM(folder, dtype=dtype, max_num_batched_tokens=96, kv_cache_memory_bytes=2**23)
    tokens = random.Random(0).choices(range(3, 300), k=200)
    prompts = [tokens[:140], tokens[:128] + tokens[150:160], tokens[-1:], tokens[100:130]]
    extras = [{}, {"top_k": 5}, {"repetition_penalty": 1.3}, {"prompt_logprobs": 2}]
    params = [
        SamplingParams(max_tokens=4 + i, ignore_eos=True, logprobs=5, **extra)
        for i, extra in enumerate(extras)
    ]
    outputs = llm.generate(prompts, params, use_tqdm=False)

    kernels = [choice.kernel for choice in internals.worker(llm).chooser.choices]
    assert all(kernel.__module__.startswith(("ferrule_gpu", "ferrule_cuda")) for kernel in kernels)
    assert (
        len(llm._pipeline.executor.runner.graphs) > 2 or not internals.worker(llm).model.capturable
    )
    assert outputs[1].num_cached_tokens == 128 or llm.limits.groups[-1].recurrent
    # Eager, since transformers' default attention ignores a soft cap.
    ours, theirs = accuracy.errors(folder, outputs, dtype, rig.DEVICE, "eager", trim)
    assert ours < 1.5 * theirs


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("qwen3", BF16, {"tie_word_embeddings": True}),
        ("qwen2", FP16, {}),
        ("mistral", BF16, {"sliding_window": 40}),
    ],
)
def test_a_mixed_batch_is_as_accurate_as_transformers(
    tmp_path, monkeypatch, family, dtype, settings
):
    monkeypatch.setattr(Plugins, "start", lambda _: rig.platform())
    check(tiny_checkpoint(tmp_path, family, **settings), dtype)


@pytest.mark.long
@pytest.mark.parametrize("row", ROWS if rig.ON_GPU else INTERPRETED)
def test_the_family_table(tmp_path, monkeypatch, row):
    """On a card it is all of it, through the CUDA plugin as users get it."""
    if not rig.ON_GPU:
        monkeypatch.setattr(Plugins, "start", lambda _: rig.platform())
    # On either side, rounding sends the odd token to other experts.
    has_experts = any("expert" in name and value for name, value in ROWS[row].items())
    check(row_checkpoint(tmp_path, row), INTERPRETED.get(row, FP16), trim=0.1 * has_experts)
