"""The sampler: one pass over the logits, or two with top-k or top-p."""

from typing import Any

import torch
from torch import Tensor

from ferrule.backend import (
    Adjustments,
    Platform,
    Sampled,
    Sampler,
    SamplerSpec,
    Sampling,
    TopLogprobs,
)
from ferrule_gpu.kernels import sampling as kernels
from ferrule_gpu.launcher import launcher_of

_CHUNKS_A_PROGRAM = 32
_MAX_TAKEN_IN_TURN = 32


class GpuSampler(Sampler):
    def __init__(self, spec: SamplerSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch = launcher_of(platform)
        self._chunks = -(-spec.vocab_size // kernels.CHUNK.value)
        self._blocks = -(-self._chunks // _CHUNKS_A_PROGRAM)

    @classmethod
    def refuses(cls, spec: SamplerSpec) -> str | None:
        raw = spec.logprobs_mode.startswith("raw")
        return None if raw else "never writes out the processed logits that logprobs_mode asks for"

    def __call__(self, logits: Tensor, sampling: Sampling, raw: Tensor | None = None) -> Sampled:
        rows, size, temperature = logits.shape[0], self.spec.vocab_size, sampling.temperature
        scores = self.adjust(logits, sampling.adjustments) if sampling.adjustments else logits
        summaries, cutoffs = self._summarise(scores, temperature), None
        if sampling.filters:
            lists = logits.new_empty(rows, self._chunks, dtype=torch.int32)
            cutoffs = logits.new_empty(rows, dtype=torch.float32)
            arguments = scores, summaries, temperature, *sampling.filters, lists, cutoffs
            self._launch(kernels.find_cutoffs, (rows,), *arguments, V=size, BC=32, num_warps=8)
            summaries = self._summarise(scores, temperature, cutoffs)
        token_ids = logits.new_empty(rows, dtype=torch.int32)
        drawing = scores, summaries, temperature, sampling.uniform, cutoffs, token_ids
        self._launch(kernels.draw, (rows,), *drawing, V=size)
        if sampling.num_logprobs is None:
            return Sampled(token_ids, None)
        raw = logits if raw is None else raw
        return Sampled(token_ids, self.report(raw, token_ids, sampling.num_logprobs))

    def restrict(self, logits: Tensor, masks: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._elementwise(kernels.restrict, logits, masks, out)
        return out

    def adjust(self, scores: Tensor, by: Adjustments) -> Tensor:
        out = torch.empty_like(scores, dtype=torch.float32)
        self._elementwise(kernels.adjust, scores, *by, out)
        return out

    def report(self, scores: Tensor, token_ids: Tensor, count: int) -> TopLogprobs:
        if count > _MAX_TAKEN_IN_TURN:
            return super().report(scores, token_ids, count)
        rows = scores.shape[0]
        top = TopLogprobs(
            scores.new_empty(rows, count + 1, dtype=torch.int32),
            scores.new_empty(rows, count + 1, dtype=torch.float32),
            scores.new_empty(rows, dtype=torch.int32),
        )
        self._launch(
            kernels.report,
            (rows,),
            *(scores, self._summarise(scores, token_ids=token_ids), token_ids, *top, count),
            V=self.spec.vocab_size,
            NORMALISE=self.spec.logprobs_mode == "raw_logprobs",
        )
        return top

    def _elementwise(self, kernel: Any, scores: Tensor, *others: Tensor) -> None:
        grid = (scores.shape[0], -(-self.spec.vocab_size // 2048))
        self._launch(kernel, grid, scores, *others, V=self.spec.vocab_size, BLOCK=2048)

    def _summarise(
        self,
        scores: Tensor,
        temperature: Tensor | None = None,
        cutoffs: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        summaries = scores.new_empty(scores.shape[0], 3, self._chunks, dtype=torch.float32)
        self._launch(
            kernels.summarise,
            (scores.shape[0], self._blocks),
            *(scores, temperature, cutoffs, token_ids, summaries),
            V=self.spec.vocab_size,
            BC=_CHUNKS_A_PROGRAM,
        )
        return summaries
