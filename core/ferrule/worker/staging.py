"""Carries a step to the device: one buffer at a fixed address, filled by one upload."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import AttentionBackend, Ints, Layout, Shape, Step
from ferrule.protocol import StepPlan
from ferrule.worker.batch import Batch
from ferrule.worker.sampling import Needs, SamplingState, Word

_NONE = np.empty(0, np.int32)
PADDING = StepPlan(_NONE, _NONE, _NONE, 0, [], [])
"""The plan of a step that is all padding."""

_ALIGNMENT = 4  # words; vector loads want 16 bytes
_MAX_FRAMES = 4096


@dataclass(frozen=True)
class Frame:
    """The buffer, cut up for one shape of step."""

    step: Step
    needs: Needs
    host: dict[str, Ints]
    device: dict[str, Tensor]
    end: int


class Staging:
    """The buffer starts with each row's newest token, which the device writes and keeps.

    A step names its tokens by their places in the buffer. So one gather finds both the prompts
    just uploaded and the tokens sampled a step ago, which the host has yet to see.
    """

    def __init__(
        self, batch: Batch, sampling: SamplingState, attention: AttentionBackend, capacity: int
    ) -> None:
        self._batch, self._sampling, self._attention = batch, sampling, attention
        self._platform = attention.platform
        self._start = _aligned(batch.spare_row + 1)
        self._host = np.zeros(self._start + capacity, np.int32)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=self._platform.device)
        self._newest = self._device[: self._start]
        self._frames: dict[tuple[Shape, Needs], Frame] = {}

    def frame(self, shape: Shape, needs: Needs) -> Frame:
        if (shape, needs) not in self._frames:
            if len(self._frames) == _MAX_FRAMES:
                self._frames.clear()
            self._frames[shape, needs] = self._cut(shape, needs)
        return self._frames[shape, needs]

    def upload(self, frame: Frame, plan: StepPlan = PADDING, rows: Ints = _NONE) -> None:
        """`rows` are those for which the plan's requests sample."""
        step, host, decodes = frame.step, frame.host, plan.num_decodes
        step.memo.clear()
        self._batch.lay_out(plan, step.shape, step.host)
        self._attention.plan(step.shape, step.host, host["plan"])
        host["rows"][: len(rows)] = rows
        host["rows"][len(rows) :] = self._batch.spare_row
        self._sampling.write(
            host["rows"], step.host.lengths, host["sampling"][:, : len(host["rows"])]
        )
        host["last_tokens"][:] = step.host.query_starts[1:] - 1

        host["places"][:decodes] = plan.rows[:decodes]
        host["places"][decodes:] = self._start + np.arange(step.shape.tokens - decodes)
        prompts = np.concatenate([_NONE, *self._batch.prompt_tokens(plan)])
        host["prompts"][: len(prompts)] = prompts
        host["prompts"][len(prompts) :] = 0

        words = torch.from_numpy(self._host[self._start : frame.end])
        if pinned := self._platform.pin_memory:
            words = words.pin_memory()  # a copy, which torch keeps until the device has read it
        self._device[self._start : frame.end].copy_(words, non_blocking=pinned)

    def token_ids(self, frame: Frame) -> Tensor:
        return self._device.index_select(0, frame.device["places"])

    def keep(self, frame: Frame, sampled: Tensor) -> None:
        self._newest.scatter_(0, frame.device["rows"], sampled)

    def _cut(self, shape: Shape, needs: Needs) -> Frame:
        host, device, end = {}, {}, self._start
        for name, size in parts(shape, self._attention).items():
            words = slice(end, end + math.prod(size))
            host[name], device[name] = (
                self._host[words].reshape(size),
                self._device[words].view(size),
            )
            end = _aligned(words.stop)

        def layout(arrays: dict[str, Any]) -> dict[str, Any]:
            return {name: arrays[name] for name in Layout.__dataclass_fields__}

        sampling = self._sampling.view(device["sampling"][:, : shape.requests], needs)
        on_host = Layout(**layout(host))
        step = Step(
            **layout(device), shape=shape, host=on_host, plan=device["plan"], sampling=sampling
        )
        return Frame(step, needs, host, device, end)


def parts(shape: Shape, attention: AttentionBackend) -> dict[str, tuple[int, ...]]:
    tokens, requests = shape.tokens, shape.requests
    return {
        "prompts": (tokens,),
        "places": (tokens,),
        "positions": (tokens,),
        "slots": (tokens,),
        "query_starts": (requests + 1,),
        "lengths": (requests,),
        "last_tokens": (requests,),
        "rows": (requests,),
        "sampling": (len(Word), _aligned(requests)),
        "block_table": (requests, -(-shape.context // attention.block_size)),
        "plan": (attention.plan_size(shape),),
    }


def capacity_for(largest: Shape, attention: AttentionBackend) -> int:
    """Words enough for any step that is no larger."""
    decode = largest._replace(tokens=largest.requests, decode=True)
    return max(
        sum(_aligned(math.prod(size)) for size in parts(shape, attention).values())
        for shape in (largest, decode, decode._replace(shared_prefix=True))
    )


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT
