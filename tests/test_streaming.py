"""`LLM.stream`: deltas, slow readers, aborts, and several readers of one engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferrule import SamplingParams
from tests.support import EOS, complete, greedy, internals, joined, random_prompts, start

PROMPTS = random_prompts(20, 7, 33)


def test_each_delta_has_the_next_token_and_only_the_last_is_finished(llm, oracle):
    deltas = list(llm.stream(PROMPTS[0], greedy(5)))
    assert [len(delta.outputs[0].token_ids) for delta in deltas] == [1] * 5
    assert [delta.finished for delta in deltas] == [False] * 4 + [True]
    oracle.check(joined(deltas), greedy(5))


@pytest.fixture
def three_samples(llm):
    """Letters at random, with about one chance in nine of ending at each step."""
    letters = llm.get_tokenizer().convert_tokens_to_ids(list("xyz"))
    bias = dict.fromkeys(letters, 0.0) | {EOS: -100.0}
    return SamplingParams(
        n=3, seed=3, temperature=100, max_tokens=99, allowed_token_ids=list(bias), logit_bias=bias
    )


@pytest.mark.parametrize("lag", [0, 3, 50], ids="{} steps behind".format)
def test_samples_that_end_apart_each_get_their_text_and_one_finish_reason(llm, three_samples, lag):
    (whole,) = llm.generate("the", three_samples)
    assert len({len(completion.text) for completion in whole.outputs}) == 3
    deltas = []
    for delta in llm.stream("the", three_samples):
        deltas.append(delta)
        if lag:
            complete(llm, greedy(lag))  # another caller drives the engine meanwhile
    assert joined(deltas)[0].outputs == whole.outputs
    assert [delta.finished for delta in deltas].count(True) == 1
    assert (max(len(new.token_ids) for delta in deltas for new in delta.outputs) > 1) == bool(lag)


def test_closing_a_stream_ends_all_its_samples(llm):
    stream = llm.stream("the", greedy(99, n=3, temperature=1))
    assert len(next(stream).outputs) == 3
    assert not internals.holds_nothing(llm)
    stream.close()
    assert internals.holds_nothing(llm)


@pytest.mark.parametrize("overlap", [False, True])
def test_aborts_in_every_state_leave_no_trace(tiny, oracle, any_platform, overlap):
    """When the first has answered, the second is between chunks and the third is queued."""
    options = {"max_num_batched_tokens": 8, "max_num_seqs": 3, "async_scheduling": overlap}
    llm = start(tiny, platform=any_platform, **options)
    prompts, params = random_prompts(3, 50, 9), greedy(12, frequency_penalty=1)
    survivor = llm.stream(prompts[1][:4], greedy(40))
    deltas = [next(survivor)]
    for count in 1, 2, 5, 9:
        doomed = llm.stream(prompts, params)
        for _ in range(count):
            next(doomed)
        doomed.close()
    oracle.check(joined([*deltas, *survivor]), greedy(40))
    assert internals.holds_nothing(llm)
    oracle.check(llm.generate(prompts, params), params)


def test_threads_share_one_llm(llm, oracle):
    barrier = threading.Barrier(2)

    def work(call):
        outputs = []
        for _ in range(5):
            barrier.wait(timeout=60)
            outputs += joined(call(PROMPTS, greedy(24)))
        return outputs

    with ThreadPoolExecutor(2) as pool:
        for outputs in pool.map(work, [llm.generate, llm.stream]):
            assert [output.prompt_token_ids for output in outputs] == PROMPTS * 5
            oracle.check(outputs, greedy(24))
    assert internals.holds_nothing(llm)
