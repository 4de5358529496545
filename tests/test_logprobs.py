"""What `logprobs` and `prompt_logprobs` report. test_models.py checks them for each family."""

import pytest

from ferrule import SamplingParams
from tests.support import VOCAB_SIZE, complete, greedy, random_prompts, scripted, start
from tests.support.oracle import TOLERANCE, adjusted, check_logprobs

(PROMPT,) = random_prompts(9)


@pytest.mark.parametrize("source", ["raw", "processed"])
@pytest.mark.parametrize("kind", ["logprobs", "logits"])
def test_the_mode_decides_what_is_reported(tiny, oracle, source, kind):
    llm = start(tiny, logprobs_mode=f"{source}_{kind}")
    params = greedy(8, temperature=0.5, logit_bias={7: 3.0}, frequency_penalty=1, logprobs=4)
    completion = complete(llm, params, PROMPT)
    answer = completion.token_ids
    rows = list(oracle.logits(PROMPT + answer)[len(PROMPT) - 1 : -1])
    if source == "processed":
        rows = [adjusted(row, params, PROMPT, answer[:i]) / 0.5 for i, row in enumerate(rows)]
    if kind == "logprobs":
        rows = [row.log_softmax(-1) for row in rows]
    check_logprobs(completion.logprobs, rows, answer, 4)


def test_a_forced_token_is_reported_with_its_raw_value_rank_and_text(llm, oracle):
    script = llm.get_tokenizer().encode(" cat sat</s>", add_special_tokens=False)
    completion = complete(llm, scripted(script, logprobs=1), PROMPT)
    rows = oracle.logits(PROMPT + script)[len(PROMPT) - 1 : -1].log_softmax(-1)
    check_logprobs(completion.logprobs, rows, script, 1)
    chosen = [entry[token_id] for entry, token_id in zip(completion.logprobs, script, strict=True)]
    assert [logprob.decoded_token for logprob in chosen] == [" cat", " sat", "</s>"]
    total = rows[range(3), script].sum().item()
    assert completion.cumulative_logprob == pytest.approx(total, abs=TOLERANCE)


def test_a_request_gets_none_unless_it_asks(llm):
    params = [greedy(logprobs=None), greedy(logprobs=3, prompt_logprobs=3)]
    output, _ = llm.generate([PROMPT] * 2, params)
    (completion,) = output.outputs
    assert (output.prompt_logprobs, completion.logprobs) == (None, None)
    assert completion.cumulative_logprob is None


def test_minus_one_reports_the_whole_vocabulary(tiny):
    llm = start(tiny, max_logprobs=-1)
    (output,) = llm.generate(PROMPT, greedy(2, logprobs=-1, prompt_logprobs=-1))
    entries = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    assert [len(entry) for entry in entries] == [VOCAB_SIZE] * 10


def test_a_long_prompt_is_scored_beside_other_requests(llm, oracle):
    params = [greedy(8), greedy(1, prompt_logprobs=2), greedy(2, prompt_logprobs=0)]
    oracle.check(llm.generate(random_prompts(3, 500, 300), params), params)


def test_several_samples_share_one_scoring_of_the_prompt(llm, oracle):
    (output,) = llm.generate(PROMPT, SamplingParams(n=3, prompt_logprobs=2))
    rows = oracle.logits(PROMPT)[:-1].log_softmax(-1)
    check_logprobs(output.prompt_logprobs[1:], rows, PROMPT[1:], 2)
