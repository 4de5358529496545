"""The parameters that choose a token: penalties, masks, seeds and their defaults."""

import math

import pytest

from ferrule import SamplingParams
from tests.support import (
    cache_bytes,
    complete,
    editing,
    greedy,
    internals,
    random_prompts,
    scripted,
    start,
)

PROMPTS = random_prompts(12, 30, 5)
FEW = list(range(40, 60))
ADJUSTMENTS = [
    {"repetition_penalty": 1.8},
    {"presence_penalty": 1.5},
    {"frequency_penalty": 0.7},
    {"repetition_penalty": 0.6, "presence_penalty": -1.0, "frequency_penalty": 1.2},
    {"logit_bias": {7: 4.0, 181: -math.inf, 25: -2.0}, "repetition_penalty": 1.5},
    {"allowed_token_ids": FEW, "logit_bias": {7: 100.0, 41: 1.0}, "frequency_penalty": 2.0},
]


def tokens(outputs):
    return [completion.token_ids for output in outputs for completion in output.outputs]


@pytest.mark.parametrize("overlap", [False, True])
def test_adjustments_equal_a_plain_loop(tiny, oracle, any_platform, overlap):
    llm = start(
        tiny,
        platform=any_platform,
        async_scheduling=overlap,
        max_num_batched_tokens=16,
        kv_cache_memory_bytes=cache_bytes(tiny, 256),
    )
    params = [greedy(48, **adjustment) for adjustment in [{}, *ADJUSTMENTS]]
    outputs = llm.generate([PROMPTS[1]] * len(params), params)
    oracle.check(outputs, params)
    assert len(set(map(tuple, tokens(outputs)))) == len(params), "each must make a difference"
    assert internals.num_preemptions(llm) > 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"repetition_penalty": 2.0}, [8, 9, 7]),
        ({"presence_penalty": 2.0}, [7, 8, 9]),
        ({"frequency_penalty": 2.0}, [7, 8, 9]),
    ],
)
def test_penalties_count_the_newest_token_and_only_repetition_the_prompt(
    folder, any_platform, overlap, penalty, expected
):
    with editing(folder / "model.safetensors") as tensors:
        tensors["lm_head.weight"].zero_()
    llm = start(folder, platform=any_platform, async_scheduling=overlap)
    params = greedy(3, logit_bias={7: 3.2, 8: 3.1, 9: 3.0}, **penalty)
    assert complete(llm, params, [7]).token_ids == expected


@pytest.mark.parametrize(
    "before",
    [
        greedy(3, allowed_token_ids=FEW),
        greedy(3, logit_bias={7: 100.0}),
        greedy(3, presence_penalty=-2, repetition_penalty=0.1),
        greedy(3, bad_words=["the", "two words"], min_tokens=3, stop_token_ids=FEW),
        greedy(3, temperature=5, top_k=50),
        scripted([7, 8, 9, 10], max_tokens=3),
    ],
)
def test_a_newcomer_inherits_nothing_with_a_row(tiny, oracle, before):
    llm = start(tiny, max_num_seqs=2)
    params = [
        before,
        greedy(20, allowed_token_ids=FEW),
        greedy(6),
        greedy(6, frequency_penalty=1, repetition_penalty=1.5),
    ]
    oracle.check(llm.generate([PROMPTS[0]] * 4, params)[1:], params[1:])


@pytest.mark.parametrize(
    ("text", "bad_word", "kept"),
    [
        ("the cat sat", "cat", "the"),
        ("cat sat", "cat", ""),
        ("the cat sat on", "cat sat", "the cat"),
        ("the fox sat", "fox", "the fo"),
        ("the dog sat on", "cat sat", "the dog sat on"),
    ],
)
def test_the_last_token_of_a_bad_word_is_forbidden(llm, text, bad_word, kept):
    script, kept = (llm.get_tokenizer().encode(x, add_special_tokens=False) for x in (text, kept))
    said = complete(llm, scripted(script, bad_words=[bad_word])).token_ids
    assert said[: len(kept)] == kept
    assert kept == script or said[len(kept)] != script[len(kept)]


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-4}]
)
def test_the_narrowest_sampling_is_greedy(llm, oracle, narrow):
    params = greedy(**{"temperature": 1} | narrow)
    oracle.check(llm.generate(PROMPTS, params), params)


def test_a_seed_gives_the_same_tokens_however_the_request_is_scheduled(tiny, llm):
    params = greedy(40, temperature=1, top_k=4, seed=7)
    alone = complete(llm, params, PROMPTS[0]).token_ids
    size = cache_bytes(tiny, 96)
    crowded = start(tiny, seed=1, max_num_batched_tokens=5, kv_cache_memory_bytes=size)
    outputs = crowded.generate(PROMPTS[::-1], [greedy(40, temperature=1)] * 2 + [params])
    assert internals.num_preemptions(crowded) > 0
    assert tokens(outputs)[-1] == alone


def test_seeds_differ_and_any_integer_is_one(llm):
    params = [greedy(temperature=1, seed=seed) for seed in (0, 1, -1, 2**64, 2**200)]
    assert len(set(map(tuple, tokens(llm.generate([PROMPTS[0]] * 5, params))))) == 5


def test_the_engines_seed_decides_for_requests_without_one(tiny):
    def two_calls(seed):
        llm = start(tiny, seed=seed)
        return [complete(llm, greedy(temperature=1)).token_ids for _ in range(2)]

    first, second = two_calls(3)
    assert first != second
    assert two_calls(3) == [first, second] != two_calls(4)


def test_n_gives_distinct_samples_in_order(llm):
    params = greedy(temperature=1, n=3, seed=5)
    outputs = llm.generate(PROMPTS[:2], params)
    assert [[c.index for c in output.outputs] for output in outputs] == [[0, 1, 2]] * 2
    assert len(set(map(tuple, tokens(outputs)))) == 6
    assert tokens(llm.generate(PROMPTS[:2], params)) == tokens(outputs)


def test_changing_the_params_later_does_not_reach_a_running_request(llm):
    params = greedy(allowed_token_ids=[7])
    stream = llm.stream(PROMPTS[0], params)
    params.allowed_token_ids[0], params.max_tokens = 8, 1
    assert [token for delta in stream for token in delta.outputs[0].token_ids] == [7] * 16


SAVED = {"temperature": 0.5, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.4}


@pytest.fixture
def opinionated(folder):
    with editing(folder / "generation_config.json") as config:
        config |= SAVED | {"max_new_tokens": 9, "do_sample": True}
    return folder


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, SAVED | {"max_tokens": 9}),
        ({"override_generation_config": {"top_k": 3}}, SAVED | {"max_tokens": 9, "top_k": 3}),
        ({"generation_config": "vllm"}, {}),
        ({"generation_config": "vllm", "override_generation_config": {"top_k": 3}}, {"top_k": 3}),
    ],
)
def test_defaults_come_from_the_generation_config(opinionated, options, expected):
    assert start(opinionated, **options).get_default_sampling_params() == SamplingParams(**expected)


def test_the_defaults_serve_only_requests_without_params(opinionated, oracle):
    llm = start(opinionated)
    oracle.check(llm.generate(PROMPTS), greedy(9, repetition_penalty=1.4, logprobs=None))
    oracle.check(llm.generate(PROMPTS, greedy(30)), greedy(30))
