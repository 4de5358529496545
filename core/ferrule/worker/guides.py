"""Follows each request through its thought and its grammar, and masks what may not come next."""

import functools
from collections.abc import Iterable
from enum import Enum

import llguidance
import llguidance.numpy
import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Ints, Platform
from ferrule.protocol import Admission, Finish, StepPlan

Stage = Enum("Stage", "BEFORE_THOUGHT THOUGHT AFTER_THOUGHT ANSWER")


class Guide:
    def __init__(self, admission: Admission) -> None:
        request = admission.request
        self.request_id, self._thinking, self._eos = (
            request.id,
            request.thinking,
            request.eos_token_ids,
        )
        self.matcher = request.grammar.matcher.deep_copy() if request.grammar else None
        self.output_ids: list[int] = admission.token_ids[len(request.prompt) :].tolist()
        """Those that it has yet to follow."""
        self.stage, self._thought_length = Stage.ANSWER, 0
        if request.thinking:
            self.stage = Stage.THOUGHT if request.thinking.is_open else Stage.BEFORE_THOUGHT

    def catch_up(self) -> None:
        for token_id in self.output_ids:
            if self._answers_with(token_id):
                self.stage = Stage.ANSWER
                if self.matcher and not self.matcher.is_stopped():
                    self.matcher.consume_token(token_id)
        self.output_ids.clear()

    def amend(self, mask: Ints) -> None:
        """Turns what the grammar allows into what the thought does."""
        if (thinking := self._thinking) is None or self.stage is Stage.ANSWER:
            return
        if self.stage is Stage.BEFORE_THOUGHT:
            _set_bits(mask, [thinking.start_id])
        elif self.stage is Stage.AFTER_THOUGHT:
            _set_bits(mask, thinking.gap_ids)
        else:
            mask[:] = 0
            if thinking.budget is not None and self._thought_length >= thinking.budget:
                _set_bits(mask, [thinking.end_id])
            else:  # anything but an end that would leave the grammar's answer unwritten
                _set_bits(mask, self._eos if self.matcher else ())
                np.invert(mask, out=mask)

    def _answers_with(self, token_id: int) -> bool:
        """If not, the token belongs to the thought, and moves it on."""
        if (thinking := self._thinking) is None or self.stage is Stage.ANSWER:
            return True
        if self.stage is Stage.THOUGHT:
            self._thought_length += 1
            if token_id == thinking.end_id:
                self.stage = Stage.AFTER_THOUGHT
        elif self.stage is Stage.AFTER_THOUGHT:
            self.stage = Stage.ANSWER
            return token_id not in thinking.gap_ids
        elif token_id == thinking.start_id:
            self.stage = Stage.THOUGHT
        else:
            return self.matcher is not None or token_id not in thinking.gap_ids
        return False


class Guides:
    def __init__(self, vocab_size: int, platform: Platform) -> None:
        self._words, self._platform = -(-vocab_size // 32), platform
        self._by_row: dict[int, Guide] = {}

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admitted:
            self._by_row.pop(admission.row, None)
            if admission.request.grammar or admission.request.thinking:
                self._by_row[admission.row] = Guide(admission)

    def among(self, rows: Ints) -> dict[int, Guide]:
        """By index in the step. Without a grammar, an answer needs no guide."""
        guides = map(self._by_row.get, rows.tolist() if self._by_row else ())
        return {i: g for i, g in enumerate(guides) if g and (g.matcher or g.stage != Stage.ANSWER)}

    def masks(self, guides: dict[int, Guide], num_rows: int, errors: dict[int, Finish]) -> Tensor:
        """As `Sampler.restrict` takes them. A grammar that fails does so for its request alone."""
        device, pinned = self._platform.device, self._platform.pin_memory
        uploaded = torch.empty(len(guides), self._words, dtype=torch.int32, pin_memory=pinned)
        self._fill(list(guides.values()), uploaded.numpy())
        for guide in guides.values():
            if guide.matcher and guide.matcher.is_error():
                cause = guide.matcher.get_error().partition("\n")[0]
                errors[guide.request_id] = Finish(
                    "error", f"structured_outputs has failed: {cause}", "structured_outputs"
                )
        indices = torch.tensor(list(guides), pin_memory=pinned).to(device, non_blocking=pinned)
        masks = torch.full((num_rows, self._words), -1, dtype=torch.int32, device=device)
        return masks.index_copy_(0, indices, uploaded.to(device, non_blocking=pinned))

    def _fill(self, guides: list[Guide], masks: Ints) -> None:
        work = []
        for i, guide in enumerate(guides):
            guide.catch_up()
            if guide.matcher and guide.stage is not Stage.THOUGHT:
                work.append((guide.matcher, i))
            else:
                masks[i] = -1
        if work:
            llguidance.numpy.fill_next_token_bitmask_par(self._threads, work, masks)
        for guide, mask in zip(guides, masks, strict=True):
            guide.amend(mask)

    @functools.cached_property
    def _threads(self) -> llguidance.LLExecutor:
        return llguidance.LLExecutor()


def _set_bits(mask: Ints, token_ids: Iterable[int]) -> None:
    for token_id in token_ids:
        mask.view(np.uint32)[token_id // 32] |= 1 << token_id % 32
