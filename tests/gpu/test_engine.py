"""Whole models through the GPU kernels and their graphs."""

import random

import pytest
import torch

from ferrule import LLM, SamplingParams
from ferrule.discovery import Plugins
from tests.gpu import rig
from tests.support import accuracy, tiny_checkpoint
from tests.support.families import ROWS


def long_row(family, dtype):
    return pytest.param(family, dtype, ROWS[family], marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("qwen3", torch.bfloat16, {"tie_word_embeddings": True}),
        ("qwen2", torch.float16, {}),
        ("mistral", torch.bfloat16, {"sliding_window": 40}),
        pytest.param("mixtral", torch.float16, {"num_local_experts": 4}, marks=pytest.mark.long),
        long_row("gemma2", torch.bfloat16),
        long_row("gemma3_text", torch.bfloat16),
        long_row("glm4", torch.float16),
        long_row("granite", torch.bfloat16),
        long_row("granite", torch.float16),
        long_row("hunyuan_v1_dense", torch.bfloat16),
        long_row("phi3", torch.bfloat16),
    ],
)
def test_a_mixed_batch_is_as_accurate_as_transformers(
    tmp_path, monkeypatch, family, dtype, settings
):
    monkeypatch.setattr(Plugins, "start", lambda _: rig.platform())
    folder = tiny_checkpoint(tmp_path, family, **settings)
    llm = LLM(folder, dtype=dtype, max_num_batched_tokens=96, kv_cache_memory_bytes=2**20)
    tokens = random.Random(0).choices(range(3, 300), k=200)
    prompts = [tokens[:140], tokens[:128] + tokens[150:160], tokens[-1:], tokens[100:130]]
    extras = [{}, {"top_k": 5}, {"repetition_penalty": 1.3}, {"prompt_logprobs": 2}]
    params = [
        SamplingParams(max_tokens=4 + i, ignore_eos=True, logprobs=5, **extra)
        for i, extra in enumerate(extras)
    ]
    outputs = llm.generate(prompts, params, use_tqdm=False)

    executor = llm._pipeline.executor
    assert all(c.kernel.__name__.startswith("Gpu") for c in executor.worker.chooser.choices)
    assert len(executor.runner.graphs) > 2
    assert outputs[1].num_cached_tokens == 128
    attention = "eager" if family == "gemma2" else None  # the default ignores the soft cap
    ours, theirs = accuracy.errors(folder, outputs, dtype, rig.DEVICE, attention)
    assert ours < 1.5 * theirs
