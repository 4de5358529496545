"""Sampled tokens follow the exact distribution. Every seed is fixed, so no run can be unlucky."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ferrule import SamplingParams
from tests.support import VOCAB_SIZE, complete, editing, start, tiny_checkpoint

DRAWS, SIGNIFICANCE = 3000, 1e-3
PROMPT = [5, 80, 201]  # no token after it has a probability over 0.12
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.8},
    {"top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.1},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.7, "min_p": 0.02},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.3},
]


def exact(logits, temperature=1.0, min_p=0.0, top_k=VOCAB_SIZE, top_p=1.0):
    scores = logits.double()[None] / temperature
    for warp in MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p):
        scores = warp(None, scores)
    return scores.softmax(-1)[0].numpy()


def check_fit(token_ids, probabilities):
    observed = np.bincount(token_ids, minlength=len(probabilities))
    expected = probabilities * len(token_ids)
    assert not observed[expected == 0].any(), "a token that the filters drop was drawn"
    common = expected >= 5
    observed, expected = ([*x[common], x[~common].sum()] for x in (observed, expected))
    if not expected[-1]:
        del observed[-1], expected[-1]
    assert stats.chisquare(observed, expected).pvalue > SIGNIFICANCE


def check_independent(first, second):
    table = stats.contingency.crosstab(first, second).count
    assert stats.chi2_contingency(table).pvalue > SIGNIFICANCE


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A model whose logits are all zero, so that `logit_bias` is the same at every position."""
    folder = tiny_checkpoint(
        tmp_path_factory.mktemp("flat"),
        num_hidden_layers=1,
        max_position_embeddings=DRAWS + len(PROMPT),
    )
    with editing(folder / "model.safetensors") as tensors:
        tensors["lm_head.weight"].zero_()
    return start(folder)


def long_run(flat, **params):
    params = SamplingParams(max_tokens=DRAWS, ignore_eos=True, **params)
    return complete(flat, params, PROMPT).token_ids


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_across_seeds(llm, oracle, setting):
    params = [SamplingParams(seed=seed, max_tokens=1, **setting) for seed in range(DRAWS)]
    drawn = [output.outputs[0].token_ids[0] for output in llm.generate([PROMPT] * DRAWS, params)]
    check_fit(drawn, exact(oracle.logits(PROMPT)[-1], **setting))


@pytest.mark.parametrize("seed", [None, 0])
def test_across_the_samples_of_one_request(llm, oracle, seed):
    (output,) = llm.generate(PROMPT, SamplingParams(n=DRAWS, seed=seed, max_tokens=1))
    drawn = [completion.token_ids[0] for completion in output.outputs]
    check_fit(drawn, exact(oracle.logits(PROMPT)[-1]))


@pytest.mark.parametrize("setting", [SETTINGS[0], SETTINGS[-2]], ids=str)
def test_across_positions(flat, setting):
    logits = 2 * torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    drawn = long_run(flat, seed=1, logit_bias=dict(enumerate(logits.tolist())), **setting)
    check_fit(drawn, exact(logits, **setting))


def test_neighbouring_positions_and_seeds_are_independent(flat):
    one, other = (long_run(flat, seed=seed, allowed_token_ids=[3, 4, 5, 6]) for seed in (1, 2))
    check_independent(one[1:], one[:-1])
    check_independent(one, other)
    check_independent(one[1:], other[:-1])
    check_independent(one[:-1], other[1:])


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_processed_logprobs_are_the_distribution_itself(tiny, oracle, setting):
    llm = start(tiny, logprobs_mode="processed_logprobs", max_logprobs=-1)
    (entry,) = complete(llm, SamplingParams(max_tokens=1, logprobs=-1, **setting), PROMPT).logprobs
    reported = np.exp([entry[token_id].logprob for token_id in range(VOCAB_SIZE)])
    assert reported == pytest.approx(exact(oracle.logits(PROMPT)[-1], **setting), rel=1e-3)
