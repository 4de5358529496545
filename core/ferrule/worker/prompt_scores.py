"""Log-probabilities of the prompts' own tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backend import Sampler, TopLogprobs
from ferrule.models.model import Model
from ferrule.protocol import Request, StepPlan

SLICE = 256
"""Tokens whose logits exist at one time."""


class Span(NamedTuple):
    """Prompt tokens `first` to `end` are predicted by the step's tokens from `offset` on."""

    request: Request
    first: int
    end: int
    offset: int


class PromptScores:
    def __init__(self, model: Model, sampler: Sampler) -> None:
        self._model, self._sampler = model, sampler
        self._wanted: dict[int, Request] = {}

    def spans(self, plan: StepPlan) -> list[Span]:
        """What to score in this step."""
        for admission in plan.admitted:
            request = admission.request
            self._wanted.pop(admission.row, None)
            if request.scores_prompt(len(admission.token_ids)):
                self._wanted[admission.row] = request
        spans, offset = [], plan.num_decodes
        for i in range(plan.num_decodes, len(plan.rows)) if self._wanted else ():
            first, count = int(plan.starts[i]) + 1, int(plan.counts[i])
            wanted = self._wanted.get(plan.rows[i])
            if wanted and first < len(wanted.prompt):
                spans.append(Span(wanted, first, min(first + count, len(wanted.prompt)), offset))
            offset += count
        return spans

    def score(self, span: Span, hidden: Tensor) -> TopLogprobs:
        return TopLogprobs(*map(torch.cat, zip(*self._slices(span, hidden), strict=True)))

    def _slices(self, span: Span, hidden: Tensor) -> Iterator[TopLogprobs]:
        targets = torch.tensor(span.request.prompt[span.first : span.end], device=hidden.device)
        states = hidden[span.offset : span.offset + len(targets)]
        count = span.request.params.prompt_logprobs or 0
        for rows, token_ids in zip(states.split(SLICE), targets.split(SLICE), strict=True):
            yield self._sampler.report(self._model.logits(rows), token_ids, count)
