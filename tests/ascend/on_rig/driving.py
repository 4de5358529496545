"""What the tests on the rig share."""

import random

import torch

from ferrule import LLM, SamplingParams
from tests.support import accuracy
from tests.support.families import row_checkpoint


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device="npu")


def untied(folder, row, experts, **settings):
    """Every token takes all the experts, so that rounding cannot change its choice."""
    return row_checkpoint(folder, row, num_experts_per_tok=experts, **settings)


def start(folder, **options):
    """With no word of the platform."""
    return LLM(folder, max_num_batched_tokens=96, kv_cache_memory_bytes=2**23, **options)


def kernels(llm):
    choices = llm._pipeline.executor.worker.chooser.choices
    return {choice.operation: choice.kernel.__name__ for choice in choices}


def graph_shapes(llm):
    return [shape for shape, _ in llm._pipeline.executor.runner.graphs._graphs]


def mixed_batch(llm, **more):
    """Chunked prompts, a prefix hit, and decodes beside them that cross into a new block."""
    tokens = random.Random(0).choices(range(3, 300), k=330)
    prompts = [tokens[-1:], tokens[:250], tokens[:128] + tokens[260:270], tokens[280:], tokens[:3]]
    extras = [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"repetition_penalty": 1.3}, {}]
    params = [
        SamplingParams(max_tokens=8 + 2 * i, ignore_eos=True, logprobs=5, **extra)
        for i, extra in enumerate(extras)
    ]
    outputs = llm.generate(prompts, params, use_tqdm=False, **more)
    assert outputs[2].num_cached_tokens == 128
    return outputs


def check_mixed_batch(llm, folder, dtype):
    ours, theirs = accuracy.errors(folder, mixed_batch(llm), dtype)
    assert ours < 1.5 * theirs
