"""Where a completion ends: stop strings, stop tokens, EOS and the limits on length."""

import pytest

from tests.support import EOS, complete, editing, greedy, joined, random_prompts, scripted, start

TEXT = "the cat sat on the mat"  # a token a word


def saying(llm, text, **params):
    return scripted(llm.get_tokenizer().encode(text, add_special_tokens=False), **params)


def ending(completion):
    return len(completion.token_ids), completion.finish_reason, completion.stop_reason


@pytest.mark.parametrize(
    ("params", "text", "num_tokens", "stop"),
    [
        ({"stop": "at sat o"}, "the c", 4, "at sat o"),
        ({"stop": " s"}, "the cat", 3, " s"),
        ({"stop": "the"}, "", 1, "the"),
        ({"stop": "mat"}, "the cat sat on the ", 6, "mat"),
        ({"stop": ["sat", "t s"]}, "the ca", 3, "t s"),
        ({"stop": ["cat sat in", "at on"]}, "the cat s", 4, "at on"),
        ({"stop": "t sa", "include_stop_str_in_output": True}, "the cat sa", 3, "t sa"),
        ({"stop": "cat sat on", "max_tokens": 3}, "the cat sat", 3, None),
        ({"stop": "cat sat in"}, TEXT, 6, None),
        ({"stop": "prompt"}, TEXT, 6, None),
        ({"stop": "the", "min_tokens": 3}, "the cat sat on ", 5, "the"),
    ],
    ids=str,
)
def test_stop_strings_streamed_and_not(llm, params, text, num_tokens, stop):
    params = saying(llm, TEXT, **params)
    (streamed,) = joined(llm.stream("prompt", params))
    for completion in streamed.outputs[0], complete(llm, params, "prompt"):
        assert completion.text == text
        assert ending(completion) == (num_tokens, "stop" if stop else "length", stop)


def test_text_is_held_only_while_it_may_begin_a_stop_string(llm):
    deltas = llm.stream("prompt", saying(llm, TEXT, stop="cat sat in"))
    texts = [delta.outputs[0].text for delta in deltas]
    assert texts == ["the", " ", "", "cat sat on", " the", " mat"]


def test_min_tokens_outlasts_an_early_stop_string(llm):
    params = saying(llm, " cat" * 30, stop="cat", min_tokens=20)
    assert ending(complete(llm, params)) == (21, "stop", "cat")


@pytest.mark.parametrize(("include", "text"), [(False, "the cat"), (True, "the cat sat")])
def test_a_stop_token_is_in_the_ids_and_in_the_text_only_on_request(llm, include, text):
    (sat,) = llm.get_tokenizer().encode(" sat", add_special_tokens=False)
    params = saying(
        llm, TEXT, stop_token_ids=[sat], ignore_eos=True, include_stop_str_in_output=include
    )
    completion = complete(llm, params)
    assert (completion.text, ending(completion)) == (text, (3, "stop", sat))


def test_one_requests_stop_token_does_not_end_another(llm):
    params = [scripted([7, 8, 9], stop_token_ids=[8]), scripted([7, 8, 9])]
    endings = [ending(output.outputs[0]) for output in llm.generate(["a", "b"], params)]
    assert endings == [(2, "stop", 8), (3, "length", None)]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("eos", [EOS, 77])
def test_every_eos_token_of_the_checkpoint_counts(folder, file, eos):
    with editing(folder / file) as config:
        config["eos_token_id"] = [EOS, 77]
    llm = start(folder)

    def eager_to_end(**params):
        return complete(llm, greedy(8, logit_bias={eos: 100}, **{"ignore_eos": False} | params))

    assert ending(eager_to_end()) == (1, "stop", None)
    assert eager_to_end().text == ""
    assert ending(eager_to_end(min_tokens=4)) == (5, "stop", None)
    assert eager_to_end(ignore_eos=True).token_ids == [eos] * 8


@pytest.mark.parametrize("overlap", [False, True])
def test_min_tokens_holds_back_a_stop_token_for_exactly_that_long(tiny, any_platform, overlap):
    llm = start(tiny, platform=any_platform, async_scheduling=overlap, max_num_batched_tokens=4)
    params = [greedy(logit_bias={7: 100}, stop_token_ids=[7], min_tokens=n) for n in (0, 1, 5, 16)]
    endings = [ending(o.outputs[0]) for o in llm.generate(random_prompts(9, 9, 9, 9), params)]
    assert endings == [(1, "stop", 7), (2, "stop", 7), (6, "stop", 7), (16, "length", None)]


@pytest.mark.parametrize(("length", "max_tokens"), [(10, None), (10, 500), (31, 5)])
def test_an_answer_ends_at_max_model_len(tiny, oracle, length, max_tokens):
    outputs = start(tiny, max_model_len=32).generate(random_prompts(length), greedy(max_tokens))
    oracle.check(outputs, greedy(32 - length))
