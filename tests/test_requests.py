"""The forms that a request may take. A bad one is refused before it can harm another."""

import numpy as np
import pytest

from ferrule import FerruleError
from tests.support import BOS, EOS, VOCAB_SIZE, complete, greedy, internals, joined, start

TEXT = "the cat"


def test_every_form_of_a_prompt_means_the_same(llm, oracle):
    ids = llm.get_tokenizer().encode(TEXT)
    forms = [TEXT, {"prompt": TEXT}, ids, np.array(ids), {"prompt_token_ids": ids}]
    outputs = llm.generate(forms, greedy(4)) + [llm.generate(x, greedy(4))[0] for x in forms]
    assert [output.prompt for output in outputs] == [TEXT, TEXT, None, None, None] * 2
    assert all(output.prompt_token_ids == ids and output.finished for output in outputs)
    assert len({output.request_id for output in outputs}) == 10
    oracle.check(outputs, greedy(4))


def test_no_prompts_give_no_results(llm):
    assert llm.generate([]) == list(llm.stream([])) == []


def test_tokenization_can_be_adjusted(llm):
    options = {"add_special_tokens": False, "truncation": True, "max_length": 3}
    (output,) = llm.generate(" cat" * 600, greedy(1), tokenization_kwargs=options)
    assert len(output.prompt_token_ids) == 3
    assert BOS not in output.prompt_token_ids


@pytest.mark.parametrize(("count", "kept"), [(2, 2), (-1, 511)])
def test_truncation_keeps_the_end_of_text_and_of_token_ids(llm, count, kept):
    text = " cat" * 9000 + " dog"
    token_ids = llm.get_tokenizer().encode(text)
    options = {"truncate_prompt_tokens": count}
    for output in llm.generate([text, token_ids], greedy(1), tokenization_kwargs=options):
        assert output.prompt_token_ids == token_ids[-kept:]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("the", {"padding": True}, "no option 'padding'"),
        (b"the", {}, "not bytes"),
        ({"role": "user", "content": "the"}, {}, r"chat\(\)"),
    ],
)
def test_a_prompt_that_would_be_misread_is_refused(llm, prompt, options, message):
    with pytest.raises(FerruleError, match=message):
        llm.generate(prompt, tokenization_kwargs=options)


def test_priorities_order_the_answers(tiny):
    llm = start(tiny, scheduling_policy="priority", max_num_seqs=1)
    deltas = llm.stream(["last", "first", "second"], greedy(1), priority=[2, -1, 0])
    assert [delta.prompt for delta in deltas] == ["first", "second", "last"]


OUTSIDE = [
    (*request, f"{name} has token id {id_}.*0 to {VOCAB_SIZE - 1}")
    for id_ in (-1, VOCAB_SIZE)
    for name, *request in [
        ("the prompt", [5, id_], {}),
        ("logit_bias", TEXT, {"logit_bias": {id_: 1.0}}),
        ("stop_token_ids", TEXT, {"stop_token_ids": [id_]}),
        ("allowed_token_ids", TEXT, {"allowed_token_ids": [5, id_]}),
    ]
]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        *OUTSIDE,
        ([], {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ([5] * 512, {}, "512 tokens.*max_model_len=512: shorten"),
        (" cat" * 600, {}, "601 tokens.*max_model_len=512: shorten"),
        ("x" * 10**6, {}, "max_model_len=512: shorten"),
        ([5, 2**32 + 5], {}, "token id 4294967301"),
        ([5, 2**70], {}, "token ids"),
        ([5, 1.5], {}, "token ids"),
        (3.5, {}, "text or a list of token ids"),
        (None, {}, "needs text or prompt_token_ids"),
        ("\ud800", {}, "surrogate|tokenised"),
        ({"prompt": TEXT, "images": [1]}, {}, "cannot have 'images'"),
        ({"prompt": TEXT, "cache_salt": 5}, {}, "cache_salt"),
        (TEXT, {"logprobs": 21}, "logprobs=21.*max_logprobs=20"),
        (TEXT, {"prompt_logprobs": -1}, "prompt_logprobs=-1.*max_logprobs=20"),
        (TEXT, {"bad_words": [" "]}, "white space"),
        (TEXT, {"allowed_token_ids": [EOS], "min_tokens": 1}, "forbid every token"),
        (TEXT, {"allowed_token_ids": [5], "logit_bias": {5: -np.inf}}, "forbid every token"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_is_refused_and_harms_no_other(llm, oracle, prompt, params, message):
    running = llm.stream(TEXT, greedy(4))
    first = next(running)
    with pytest.raises(ValueError, match=f"^prompt 1: .*({message})"):
        llm.generate([TEXT, prompt], [greedy(), greedy(**params)])
    oracle.check(joined([first, *running]), greedy(4))
    assert internals.holds_nothing(llm)


def test_the_bound_on_ids_is_the_models_vocabulary_not_the_tokenizers(llm):
    last = VOCAB_SIZE - 1
    assert last >= len(llm.get_tokenizer())
    params = greedy(allowed_token_ids=[last], logit_bias={last: 1.0}, stop_token_ids=[last])
    assert complete(llm, params, [last]).token_ids == [last]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampling_params": [greedy()]}, "2 prompts, but sampling_params has 1"),
        ({"sampling_params": {"temperature": 0}}, "expected ferrule.SamplingParams, not dict"),
        ({"priority": [0]}, "2 prompts, but priority has 1"),
        ({"priority": [0, 1]}, "scheduling_policy='priority'"),
    ],
)
def test_a_bad_argument_is_refused(llm, arguments, message):
    with pytest.raises(FerruleError, match=message):
        llm.generate([TEXT, TEXT], **arguments)


def test_params_that_were_changed_are_checked_again(llm):
    params = greedy()
    params.top_p = 7
    with pytest.raises(FerruleError, match="top_p=7"):
        llm.generate(TEXT, params)
