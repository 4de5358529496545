"""The sampling settings and the token counts of the running requests, by row."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Adjustments, Filters, Ints, Sampling
from ferrule.protocol import Admission, Limits, Request, StepPlan
from ferrule.sampling_params import SamplingParams

BYTES_A_TOKEN = 9
"""In each row of the tables on the device."""


class Word(IntEnum):
    """What a step uploads for each request, in 32 bits each. All but the last two are floats."""

    UNIFORM, TEMPERATURE, MIN_P, TOP_P, REPETITION, PRESENCE, FREQUENCY, TOP_K, TABLE_ROW = range(9)


class Needs(NamedTuple):
    """The parts of sampling that some request of a step uses."""

    filters: bool = False
    adjustments: bool = False
    num_logprobs: int | None = None
    draws: bool = True


class SamplingState:
    """The row after the last is neutral, and serves padding and unfinished prompts."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._vocab_size, self._spare_row = limits.vocab_size, limits.max_num_seqs
        rows = self._spare_row + 1
        self._words = np.zeros((len(Word), rows), np.int32)
        self._seeds = np.zeros(rows, np.uint64)
        self._needs = np.zeros((len(Needs._fields), rows), np.int32)
        self._configure(self._spare_row, SamplingParams(temperature=0), biased=False)
        # Until it has its min_tokens, a request's bias forbids the tokens that would end it.
        self._min_lengths = np.zeros(rows, np.int32)
        self._held_back: dict[int, Request] = {}

        shape = (rows, self._vocab_size)
        self._bias = torch.empty(shape, dtype=torch.float32, device=device)
        self._in_prompt = torch.empty(shape, dtype=torch.bool, device=device)
        self._output_counts = torch.empty(shape, dtype=torch.int32, device=device)
        for table in self._bias, self._in_prompt, self._output_counts:
            table[-1].zero_()

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admitted:
            self._admit(admission)
        if self._held_back:
            for row in plan.rows[plan.starts + plan.counts == self._min_lengths[plan.rows]]:
                self._set_bias(row, self._held_back.pop(row), may_end=True)

    def needs(self, rows: Ints) -> Needs:
        filters, adjustments, count, draws = self._needs[:, rows].max(axis=1).tolist()
        return Needs(bool(filters), bool(adjustments), None if count < 0 else count, bool(draws))

    def write(self, rows: Ints, lengths: Ints, out: Ints) -> None:
        """Fills [Word, requests] for a step."""
        out[:] = self._words[:, rows]
        out[Word.UNIFORM] = _uniform(self._seeds[rows], lengths).view(np.int32)

    def view(self, words: Tensor, needs: Needs) -> Sampling:
        """What `write` filled, once it is on the device, as the sampler takes it."""
        floats = words.view(torch.float32)
        filters = Filters(floats[Word.MIN_P], words[Word.TOP_K], floats[Word.TOP_P])
        penalties = floats[Word.REPETITION], floats[Word.PRESENCE], floats[Word.FREQUENCY]
        tables = self._bias, self._in_prompt, self._output_counts
        return Sampling(
            floats[Word.TEMPERATURE],
            floats[Word.UNIFORM],
            filters if needs.filters else None,
            Adjustments(words[Word.TABLE_ROW], *penalties, *tables) if needs.adjustments else None,
            needs.num_logprobs,
            all_greedy=not needs.draws,
        )

    def count(self, sampling: Sampling, token_ids: Tensor) -> None:
        """Counts the new tokens on the device, so that the next step need not wait for the host."""
        if sampling.adjustments:
            self._output_counts[sampling.adjustments.rows, token_ids] += 1

    def _admit(self, admission: Admission) -> None:
        row, request, params = admission.row, admission.request, admission.request.params
        min_length = min(len(request.prompt) + params.min_tokens, request.max_length)
        may_end = len(admission.token_ids) >= min_length
        self._seeds[row], self._min_lengths[row] = request.seed, 0 if may_end else min_length
        self._held_back.pop(row, None)
        if not may_end:
            self._held_back[row] = request
        biased = params.logit_bias or params.allowed_token_ids or request.bad_words or not may_end
        if self._configure(row, params, bool(biased)):
            self._set_bias(row, request, may_end)
            prompt, output = np.split(admission.token_ids, [len(request.prompt)])
            _fill(self._in_prompt[row], False, prompt, np.ones(len(prompt), bool))
            _fill(self._output_counts[row], 0, *np.unique(output, return_counts=True))

    def _configure(self, row: int, params: SamplingParams, biased: bool) -> bool:
        """Returns whether the row needs tables of its own."""
        everything = self._vocab_size
        temperature, min_p, top_p, top_k = 0.0, 0.0, 1.0, everything
        if not params.greedy:
            temperature, min_p, top_p = params.temperature, params.min_p, params.top_p
            top_k = params.top_k if 0 < params.top_k < everything else everything
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        filtered = (min_p, top_p, top_k) != (0, 1, everything)
        adjusted = biased or penalties != (1, 0, 0)

        floats = self._words.view(np.float32)
        floats[Word.TEMPERATURE : Word.TOP_K, row] = temperature, min_p, top_p, *penalties
        self._words[Word.TOP_K :, row] = top_k, row if adjusted else self._spare_row
        count = -1 if params.logprobs is None else params.logprobs
        self._needs[:, row] = filtered, adjusted, count, not params.greedy
        return adjusted

    def _set_bias(self, row: int, request: Request, may_end: bool) -> None:
        allowed, bias = request.params.allowed_token_ids, request.params.logit_bias or {}
        values = {token: bias.get(token, 0.0) for token in allowed or bias}
        banned = {word[0] for word in request.bad_words if len(word) == 1}
        values |= dict.fromkeys(banned if may_end else banned | request.ending_token_ids, -np.inf)
        ids = np.fromiter(values, np.int32)
        _fill(self._bias[row], -np.inf if allowed else 0, ids, np.fromiter(values.values(), float))


def _fill(row: Tensor, default: float, ids: Ints, values: NDArray[np.generic]) -> None:
    index = torch.from_numpy(ids.astype(np.int64)).to(row.device, non_blocking=True)
    source = torch.from_numpy(values).to(row.dtype).to(row.device, non_blocking=True)
    row.fill_(default).scatter_(0, index, source)


def _uniform(seeds: NDArray[np.uint64], lengths: Ints) -> NDArray[np.float32]:
    """Output number `length` of the SplitMix64 generator: no state, so no batch can change it."""
    z = seeds + lengths.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (z >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)
