"""Each family gives transformers' greedy tokens and log-probabilities, however it is scheduled."""

from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from tests.support import (
    SMOL,
    Oracle,
    cache_bytes,
    greedy,
    internals,
    random_prompts,
    start,
    tiny_checkpoint,
)

TINY = {
    "llama": ("llama", {"rms_norm_eps": 0.01}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rms_norm_eps": 0.01}),
    "qwen3-biased": ("qwen3", {"attention_bias": True, "num_key_value_heads": 1}),
}
REAL = [SMOL, pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.long)]
STORY = (
    "The ferry left the harbour at six, an hour before the fog lifted. On deck a girl counted "
    "gulls while her grandfather read the tide tables aloud, as if they were poems. By noon they "
    "could see the island: a lighthouse, four white houses and a great many sheep. Nobody came to "
    "meet them, so they carried the boxes up the hill themselves and lit the stove."
)
LENGTHS = 37, 1, 16, 15


class Case(NamedTuple):
    model: object
    oracle: Oracle
    prompts: list


@pytest.fixture(scope="module", params=[*TINY, *REAL])
def case(request, tmp_path_factory):
    if request.param in TINY:
        family, overrides = TINY[request.param]
        model = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **overrides)
        return Case(model, Oracle(model), random_prompts(*LENGTHS))
    story = iter(AutoTokenizer.from_pretrained(request.param).encode(STORY))
    prompts = [[next(story) for _ in range(length)] for length in LENGTHS]
    return Case(request.param, Oracle(request.param), prompts)


def test_alone(case):
    params = greedy(prompt_logprobs=3)
    case.oracle.check(start(case.model).generate(case.prompts[0], params), params)


@pytest.mark.parametrize("budget", [None, 7], ids=["whole", "chunked"])
def test_batched(case, budget):
    llm = start(case.model, max_num_batched_tokens=budget)
    params = [
        greedy(6, prompt_logprobs=0),
        greedy(12, prompt_logprobs=1, logprobs=5),
        greedy(3, logprobs=None),
        greedy(9, prompt_logprobs=2, logprobs=0),
    ]
    case.oracle.check(llm.generate(case.prompts, params), params)


def test_after_a_prefix_hit(case):
    llm, prompt = start(case.model), case.prompts[0]
    llm.generate(prompt, greedy(1))
    params = [greedy(8), greedy(8), greedy(8, prompt_logprobs=1)]
    outputs = llm.generate([prompt, prompt[:20] + case.prompts[2], prompt], params)
    assert [output.num_cached_tokens for output in outputs[:2]] == [32, 16]
    case.oracle.check(outputs, params)


def test_after_preemption(case):
    llm = start(case.model, kv_cache_memory_bytes=cache_bytes(case.model, 64))
    params = greedy(24, prompt_logprobs=1)
    outputs = llm.generate(case.prompts[2:], params)
    assert internals.num_preemptions(llm) > 0
    case.oracle.check(outputs, params)
