"""The KV cache through `LLM`: its size, prefix hits, preemption and stale contents."""

import psutil
import pytest
import torch

from ferrule.backend import AttentionBackend
from tests.kit.acme import AcmeAttention
from tests.support import (
    Oracle,
    cache_bytes,
    complete,
    greedy,
    internals,
    joined,
    random_prompts,
    start,
)
from tests.support.families import FULL, SLIDING, row_checkpoint
from tests.support.plugins import CpuPlatform

(PROMPT,) = random_prompts(40)


class Private(AttentionBackend):
    private = True


def num_cached(llm, token_ids=PROMPT, **fields):
    (output,) = llm.generate({"prompt_token_ids": token_ids, **fields}, greedy(1))
    return output.num_cached_tokens


@pytest.mark.parametrize("overlap", [False, True])
def test_a_stream_loses_and_repeats_nothing_through_preemption(tiny, oracle, any_platform, overlap):
    llm = start(
        tiny,
        platform=any_platform,
        kv_cache_memory_bytes=cache_bytes(tiny, 3 * 96),
        max_num_batched_tokens=16,
        async_scheduling=overlap,
    )
    params = greedy(64)
    oracle.check(joined(llm.stream(random_prompts(*range(20, 28)), params)), params)
    assert internals.num_preemptions(llm) > 0
    assert internals.holds_nothing(llm)


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_unwritten_slots_never_reach_the_sum(tiny, site, oracle, garbage):
    poisoned = []

    class Poisoned(AttentionBackend):
        def allocate(self, num_blocks):
            poisoned.append(tuple(part.fill_(garbage) for part in super().allocate(num_blocks)))
            return poisoned[-1]

    llm = start(tiny, platform=site.add_platform(CpuPlatform(kernels=[Poisoned])))
    oracle.check(llm.generate(random_prompts(5, 30), greedy()), greedy())
    assert poisoned


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (PROMPT, 32),
        (PROMPT[:33], 32),
        (PROMPT[:32], 16),  # the last token is computed, for its logits
        ([*PROMPT[:31], 0, *PROMPT[32:]], 16),
        ([0, *PROMPT[1:]], 0),
        (PROMPT[16:], 0),
    ],
)
def test_a_hit_covers_the_whole_blocks_of_a_common_prefix(llm, oracle, prompt, expected):
    assert num_cached(llm) == 0
    outputs = llm.generate(prompt, greedy(4))
    assert outputs[0].num_cached_tokens == expected
    oracle.check(outputs, greedy(4))


def test_an_answer_is_cached_for_the_next_turn(llm, oracle):
    answer = complete(llm, greedy(30), PROMPT).token_ids
    outputs = llm.generate([*PROMPT, *answer, 7], greedy(4))
    assert outputs[0].num_cached_tokens == 64
    oracle.check(outputs, greedy(4))


def test_only_requests_with_the_same_salt_share_blocks(llm):
    salts = [None, "ours", "theirs", "", "\ud800"]
    assert [num_cached(llm, cache_salt=salt) for salt in salts * 2] == [0] * 5 + [32] * 5


def test_prefix_caching_can_be_turned_off(tiny):
    llm = start(tiny, enable_prefix_caching=False)
    assert [num_cached(llm), num_cached(llm)] == [0, 0]


def test_the_prefix_cache_can_be_reset_even_under_a_running_request(llm, oracle):
    num_cached(llm)
    stream = llm.stream(PROMPT[:20], greedy(8))
    first = next(stream)
    assert llm.reset_prefix_cache()
    assert [num_cached(llm), num_cached(llm)] == [0, 32]
    oracle.check(joined([first, *stream]), greedy(8))
    assert internals.holds_nothing(llm)


def test_the_least_recently_used_prefix_is_evicted_first(tiny):
    llm = start(tiny, kv_cache_memory_bytes=cache_bytes(tiny, 5 * 16))
    used, unused, new = random_prompts(33, 33, 17)
    for prompt in used, unused, used, new:
        num_cached(llm, prompt)
    assert [num_cached(llm, used), num_cached(llm, unused)] == [32, 16]


def test_a_context_that_does_not_fit_shrinks_and_says_so(tiny, caplog):
    llm = start(tiny, kv_cache_memory_bytes=cache_bytes(tiny, 64))
    assert "cache holds 64, so that is max_model_len" in caplog.text
    completion = complete(llm, greedy(None), PROMPT)
    assert (len(completion.token_ids), completion.finish_reason) == (24, "length")


def test_the_cache_is_no_larger_than_attention_can_address(tiny, site):
    class Small(AttentionBackend):
        max_blocks = 40

    llm = start(tiny, platform=site.add_platform(CpuPlatform(kernels=[Small])))
    assert internals.limits(llm).num_blocks == 40


def test_the_cache_is_sized_from_free_memory(tiny, site):
    free = 2**27
    name = site.add_platform(CpuPlatform(memory=lambda: (free, free), max_cache_bytes=None))

    def size(share):
        limits = internals.limits(start(tiny, platform=name, gpu_memory_utilization=share))
        return cache_bytes(tiny, limits.num_blocks * limits.block_size)

    assert free / 4 < size(0.5) < free / 2
    assert size(0.75) - size(0.5) == pytest.approx(free / 4, abs=cache_bytes(tiny, 16))


def test_the_default_cache_touches_memory_only_as_it_fills(tiny):
    before = psutil.Process().memory_info().rss
    llm = start(tiny)
    llm.generate(PROMPT, greedy())
    limits = internals.limits(llm)
    size = cache_bytes(tiny, limits.num_blocks * limits.block_size)
    assert psutil.Process().memory_info().rss - before < size / 4


@pytest.mark.parametrize(
    ("window", "length"), [(32, 1000), pytest.param(1024, 32_000, marks=pytest.mark.long)]
)
def test_windows_in_five_layers_of_six_hold_under_a_quarter_of_the_memory(tmp_path, window, length):
    kinds = [SLIDING] * 5 + [FULL]
    settings = {"num_hidden_layers": 6, "sliding_window": window, "max_position_embeddings": 2**15}
    llm = start(
        row_checkpoint(tmp_path, "gemma3_text", layer_types=kinds, **settings),
        kv_cache_memory_bytes=2**26,
    )
    held = [internals.blocks_held(llm) for _ in llm.stream(random_prompts(length), greedy(20))]
    block_bytes = 2**26 / internals.limits(llm).num_blocks
    assert 1 / 6 < max(held) * block_bytes / cache_bytes(tmp_path, length) < 1 / 4


def test_a_request_may_be_longer_than_the_cache_if_all_layers_have_windows(tmp_path):
    row_checkpoint(tmp_path, "mistral")
    llm = start(
        tmp_path, kv_cache_memory_bytes=cache_bytes(tmp_path, 96), max_num_batched_tokens=32
    )
    Oracle(tmp_path).check(llm.generate(random_prompts(300, 200), greedy(40)), greedy(40))
    assert internals.holds_nothing(llm)


@pytest.mark.parametrize("attention", [AttentionBackend, AcmeAttention, Private])
def test_recurrent_state_lies_in_attentions_blocks_if_their_layout_allows(
    tmp_path, site, attention
):
    name = site.add_platform(CpuPlatform(kernels=[attention], fault=None))
    llm = start(row_checkpoint(tmp_path, "granitemoehybrid"), platform=name)
    Oracle(tmp_path).check(llm.generate(random_prompts(100, 60), greedy()), greedy())
    kernels = {each.name: each.kernel for each in internals.worker(llm).model.operations()}
    cache, state = kernels["attention"].cache[0], kernels["recurrent"].blocks
    shared = cache.untyped_storage().data_ptr() == state.untyped_storage().data_ptr()
    assert shared == (attention is AttentionBackend)
