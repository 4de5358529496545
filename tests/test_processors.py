"""Users' logits processors."""

import pytest
import torch

from ferrule import AdapterLogitsProcessor, FerruleError
from tests.support import cache_bytes, complete, greedy, internals, random_prompts, start

PROMPTS = random_prompts(10, 14, 12)


class Custom(AdapterLogitsProcessor):
    """Each request brings the function that makes its own processor."""

    @classmethod
    def validate_params(cls, params):
        if not callable((params.extra_args or {}).get("make", print)):
            raise ValueError("make must be callable")

    def new_req_logits_processor(self, params):
        return params.extra_args["make"]() if params.extra_args else None


def using(edit, max_tokens=8, **params):
    return greedy(max_tokens, extra_args={"make": lambda: edit}, **params)


def only(token_id, logits):
    return torch.full_like(logits, -torch.inf).index_fill(0, torch.tensor(token_id), 0)


def count_up(output_ids, logits):
    return only(100 + len(output_ids), logits)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_processor_sees_the_prompt_and_every_token_so_far(tiny, oracle, any_platform, overlap):
    llm = start(
        tiny,
        platform=any_platform,
        logits_processors=[Custom],
        async_scheduling=overlap,
        max_num_batched_tokens=8,
        kv_cache_memory_bytes=cache_bytes(tiny, 96),
    )
    seen = []

    def watch(prompt_ids, output_ids, logits):
        seen.append((list(prompt_ids), list(output_ids)))
        return logits

    params = [greedy(40), greedy(40), using(watch, 40)]
    outputs = llm.generate(PROMPTS, params)
    oracle.check(outputs, params)
    assert internals.num_preemptions(llm) > 0
    assert seen == [(PROMPTS[2], outputs[2].outputs[0].token_ids[:i]) for i in range(40)]


def test_a_processor_edits_only_its_own_request(tiny, oracle):
    llm = start(tiny, logits_processors=[Custom])
    first, edited, last = llm.generate(PROMPTS, [greedy(), using(count_up), greedy()])
    assert edited.outputs[0].token_ids == list(range(100, 108))
    oracle.check([first, last], greedy())


def test_a_processor_can_be_named(tiny):
    llm = start(tiny, logits_processors=["tests.support.driving:Script"])
    assert complete(llm, greedy(2, extra_args={"script": [7, 8]})).token_ids == [7, 8]


def test_a_plugin_can_add_a_processor(tiny, site):
    site.add("extras", ferrule_logits_processors=lambda: [Custom])
    assert complete(start(tiny), using(count_up, 2)).token_ids == [100, 101]


def fail_at_the_third_token(output_ids, logits):
    if len(output_ids) == 2:
        raise KeyError("no third token")
    return logits


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("bad", "num_tokens", "cause"),
    [
        (using(fail_at_the_third_token), 2, "no third token"),
        (using(lambda output_ids, logits: logits[:5].clone()), 0, "size"),
        (using(lambda output_ids, logits: None), 0, "None"),
        (greedy(extra_args={"make": lambda: 1 / 0}), 0, "ZeroDivisionError"),
    ],
    ids=["raises", "wrong-shape", "returns-nothing", "cannot-be-made"],
)
def test_a_failing_processor_ends_only_its_request(tiny, oracle, overlap, bad, num_tokens, cause):
    llm = start(tiny, logits_processors=[Custom], async_scheduling=overlap, max_num_seqs=2)
    failed, *others = llm.generate(PROMPTS, [bad, greedy(), greedy()])
    (completion,) = failed.outputs
    assert (len(completion.token_ids), completion.finish_reason) == (num_tokens, "error")
    assert cause in completion.stop_reason
    oracle.check(others, greedy())
    assert internals.holds_nothing(llm)


@pytest.mark.parametrize("garbage", [torch.nan, -torch.inf, torch.inf])
def test_logits_that_are_all_garbage_harm_no_other_request(tiny, oracle, garbage):
    llm = start(tiny, logits_processors=[Custom])
    bad = using(lambda _, logits: logits.fill_(garbage), temperature=1, top_p=0.5, min_tokens=1)
    failed, *others = llm.generate(PROMPTS, [bad, greedy(), greedy()])
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert "no token can be sampled" in failed.outputs[0].stop_reason
    oracle.check(others, greedy())


def test_a_processor_can_refuse_a_request_before_it_runs(tiny):
    with pytest.raises(ValueError, match="make must be callable"):
        complete(start(tiny, logits_processors=[Custom]), greedy(extra_args={"make": 3}))


@pytest.mark.parametrize(
    ("given", "message"),
    [("no_such_module:Thing", "cannot import.*no_such_module"), (dict, "must be a subclass")],
)
def test_what_is_not_a_processor_is_refused(tiny, given, message):
    with pytest.raises(FerruleError, match=message):
        start(tiny, logits_processors=[given])
