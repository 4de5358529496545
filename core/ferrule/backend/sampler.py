"""From logits to tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backend.kernel import Kernel, Spec
from ferrule.backend.step import Adjustments, Filters, Sampling
from ferrule.config import LogprobsMode


@dataclass(frozen=True, kw_only=True)
class SamplerSpec(Spec):
    vocab_size: int
    logprobs_mode: LogprobsMode
    """Whether reports are of raw or processed logits, and whether they are normalised."""


class TopLogprobs(NamedTuple):
    """[rows, 1 + count] ids and values, the given token's first, and [rows] ranks of that token."""

    token_ids: Tensor
    values: Tensor
    ranks: Tensor


class Sampled(NamedTuple):
    token_ids: Tensor
    """int32 [rows]. -1 where a row has no finite largest logit, which fails its request."""
    logprobs: TopLogprobs | None


class Sampler(Kernel[SamplerSpec]):
    """Never waits for the device, and changes none of its arguments."""

    def __call__(self, logits: Tensor, sampling: Sampling, raw: Tensor | None = None) -> Sampled:
        """`raw` is what the model gave, if the host has edited `logits` since."""
        scores = logits.float()
        if sampling.adjustments:
            scores = self.adjust(scores, sampling.adjustments)
        token_ids, usable = scores.argmax(dim=-1).int(), scores.amax(dim=-1).isfinite()
        if not sampling.all_greedy:
            greedy = sampling.temperature == 0
            scores = scores / sampling.temperature.masked_fill(greedy, 1)[:, None]
            if sampling.filters:
                scores = self.filter(scores, sampling.filters)
            token_ids = torch.where(greedy, token_ids, self.draw(scores, sampling.uniform).int())
        token_ids = token_ids.masked_fill(~usable, -1)
        if sampling.num_logprobs is None:
            return Sampled(token_ids, None)
        if self.spec.logprobs_mode.startswith("raw"):
            scores = logits if raw is None else raw
        return Sampled(token_ids, self.report(scores, token_ids, sampling.num_logprobs))

    def restrict(self, logits: Tensor, masks: Tensor) -> Tensor:
        """A copy with minus infinity for the tokens that a grammar forbids. It precedes the call.

        Token t of row r is allowed if bit t % 32 of the int32 `masks[r, t // 32]` is set.
        """
        bits = 1 << torch.arange(32, dtype=torch.int32, device=masks.device)
        forbidden = (masks[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
        return logits.masked_fill(forbidden, -torch.inf)

    def adjust(self, scores: Tensor, by: Adjustments) -> Tensor:
        """The bias, then the penalties. Only the repetition penalty counts the prompt."""
        scores = scores + by.bias[by.rows]
        counts, repetition = by.output_counts[by.rows], by.repetition[:, None]
        penalised = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(by.in_prompt[by.rows] | (counts > 0), penalised, scores)
        return scores - by.frequency[:, None] * counts - by.presence[:, None] * (counts > 0)

    def filter(self, scores: Tensor, by: Filters) -> Tensor:
        """Sets the tokens that the filters drop to minus infinity."""
        ranked = scores.sort(dim=-1, descending=True).values
        by_min_p = ranked[:, :1] + by.min_p.log()[:, None]
        floor = torch.maximum(by_min_p, ranked.gather(1, by.top_k.long()[:, None] - 1))
        probs = ranked.masked_fill(ranked < floor, -torch.inf).softmax(dim=-1)
        top_p = by.top_p[:, None]
        needed = (probs.cumsum(dim=-1) - probs < top_p) | (top_p == 1)
        by_top_p = ranked.masked_fill(~needed, torch.inf).amin(dim=-1, keepdim=True)
        floor = torch.maximum(floor, torch.minimum(by_top_p, ranked[:, :1]))
        return scores.masked_fill(scores < floor, -torch.inf)

    def draw(self, scores: Tensor, uniform: Tensor) -> Tensor:
        """The token at which the cumulative probability, in id order, passes `uniform`."""
        cumulative = scores.softmax(dim=-1).cumsum(dim=-1)
        passed = cumulative > uniform[:, None] * cumulative[:, -1:]
        return (passed & (scores > -torch.inf)).byte().argmax(dim=-1)

    def report(self, scores: Tensor, token_ids: Tensor, count: int) -> TopLogprobs:
        """Scores one token of each row beside the `count` likeliest. Prompts come here too."""
        scores = scores.float()
        if self.spec.logprobs_mode.endswith("logprobs"):
            scores = scores.log_softmax(dim=-1)
        ids = torch.cat([token_ids.long().clamp(min=0)[:, None], scores.topk(count).indices], dim=1)
        values = scores.gather(1, ids)
        ranks = (scores > values[:, :1]).sum(dim=-1) + 1
        return TopLogprobs(ids.int(), values, ranks.int())
