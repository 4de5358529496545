"""transformers in float32, as the judge of ferrule's outputs."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-3


class Oracle:
    def __init__(self, model, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, attn_implementation="eager"
        )

    @torch.no_grad()
    def logits(self, token_ids):
        """Row i predicts the token after token i."""
        return self.model(torch.tensor([token_ids])).logits[0]

    def check(self, outputs, params):
        """Holds greedy results to the model's, which is fed the same tokens.

        Each token must be the likeliest, or within the tolerance of it.
        """
        each = params if isinstance(params, list) else [params] * len(outputs)
        assert outputs
        for output, asked in zip(outputs, each, strict=True):
            self._check(output, asked)

    def _check(self, output, params):
        prompt, (completion,) = output.prompt_token_ids, output.outputs
        answer = completion.token_ids
        assert (len(answer), completion.finish_reason) == (params.max_tokens, "length")
        before, after = self.logits(prompt + answer[:-1]).tensor_split([len(prompt) - 1])
        for i, token_id in enumerate(answer):
            scores = adjusted(after[i], params, prompt, answer[:i])
            assert scores[token_id] >= scores.max() - TOLERANCE, f"output token {i} is wrong"
        if params.logprobs is not None:
            check_logprobs(completion.logprobs, after.log_softmax(-1), answer, params.logprobs)
        if params.prompt_logprobs is not None:
            first, *rest = output.prompt_logprobs
            assert first is None
            check_logprobs(rest, before.log_softmax(-1), prompt[1:], params.prompt_logprobs)


def adjusted(logits, params, prompt, answer):
    """The mask, the bias and the penalties, a token at a time."""
    scores = logits.clone()
    if params.allowed_token_ids:
        scores[:] = -torch.inf
        scores[params.allowed_token_ids] = logits[params.allowed_token_ids]
    for token_id, bias in (params.logit_bias or {}).items():
        scores[token_id] += bias
    for token_id in set(prompt + answer) if params.repetition_penalty != 1 else ():
        scores[token_id] *= params.repetition_penalty ** (-1 if scores[token_id] > 0 else 1)
    if params.presence_penalty or params.frequency_penalty:
        for token_id, count in Counter(answer).items():
            scores[token_id] -= params.presence_penalty + params.frequency_penalty * count
    return scores


def check_logprobs(entries, rows, token_ids, count):
    """Each entry has the token that stands there, then the `count` likeliest, valued and ranked."""
    for entry, row, token_id in zip(entries, rows, token_ids, strict=True):
        assert next(iter(entry)) == token_id
        assert count <= len(entry) <= count + 1
        values = [logprob.logprob for logprob in entry.values()]
        assert values == pytest.approx(row[list(entry)].tolist(), abs=TOLERANCE)
        likeliest = sorted(values, reverse=True)[:count]
        assert likeliest == pytest.approx(row.topk(count).values.tolist(), abs=TOLERANCE)
        for id_, logprob in entry.items():
            assert (row > row[id_] + TOLERANCE).sum() < logprob.rank
            assert logprob.rank <= (row >= row[id_] - TOLERANCE).sum()
