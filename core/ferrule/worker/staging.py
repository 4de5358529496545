"""Carries a step to the device: one buffer at a fixed address, filled by one upload."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Adapters, Ints, Layout, Platform, Shape, Step
from ferrule.protocol import StepPlan
from ferrule.worker.adapters import Slots
from ferrule.worker.batch import Batch, Lane
from ferrule.worker.cache import Cache
from ferrule.worker.sampling import Needs, SamplingState, Word

_NONE = np.empty(0, np.int32)
PADDING = StepPlan(_NONE, _NONE, _NONE, 0, [], [])
"""The plan of a step that is all padding."""

_ALIGNMENT = 4  # words; vector loads want 16 bytes
_MAX_FRAMES = 4096


@dataclass(frozen=True)
class Frame:
    """The buffer, cut up for one shape of step."""

    steps: list[Step]
    """One for each view of the cache."""
    lanes: dict[Lane, Layout[Ints]]
    needs: Needs
    host: dict[Hashable, Ints]
    device: dict[Hashable, Tensor]
    end: int

    @property
    def step(self) -> Step:
        """For all that does not concern the cache."""
        return self.steps[0]

    def forget(self) -> None:
        """Lets go of what layers have shared."""
        for step in self.steps:
            step.memo.clear()


class Staging:
    """The buffer starts with each row's newest token, which the device writes and keeps.

    A step names its tokens by their places in the buffer. So one gather finds both the prompts
    just uploaded and the tokens sampled a step ago, which the host has yet to see.
    """

    def __init__(
        self,
        batch: Batch,
        sampling: SamplingState,
        cache: Cache,
        platform: Platform,
        largest: Shape,
        slots: Slots | None = None,
    ) -> None:
        self._batch, self._sampling, self._cache = batch, sampling, cache
        self._platform, self.slots = platform, slots
        self._start = _aligned(batch.spare_row + 1)
        self._host = np.zeros(self._start + self._capacity(largest), np.int32)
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
        frame.forget()
        self._batch.lay_out(plan, step.shape, frame.lanes)
        for i, (kernel, lane) in enumerate(self._cache.planners):
            kernel.plan(step.shape, frame.lanes[lane], host["plan", i])
        host["real_tokens"][0] = step.host.query_starts[len(plan.rows)]
        host["rows"][: len(rows)] = rows
        host["rows"][len(rows) :] = self._batch.spare_row
        self._sampling.write(
            host["rows"], step.host.lengths, host["sampling"][:, : len(host["rows"])]
        )
        host["last_tokens"][:] = step.host.query_starts[1:] - 1
        if self.slots:
            self.slots.write(plan, [host["adapters", name] for name in Adapters._fields])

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
        for name, size in self._parts(shape).items():
            words = slice(end, end + math.prod(size))
            host[name] = self._host[words].reshape(size)
            device[name] = self._device[words].view(size)
            end = _aligned(words.stop)

        def layout(arrays: dict[Hashable, Any], lane: Lane) -> dict[str, Any]:
            own = {name: arrays[name, lane] for name in ("slots", "block_table")}
            return {name: arrays[name] for name in ("positions", "query_starts", "lengths")} | own

        sampling = self._sampling.view(device["sampling"][:, : shape.requests], needs)
        lanes = {view.lane: Layout(**layout(host, view.lane)) for view in self._cache.views}
        adapters = None
        if self.slots:
            adapters = Adapters(*(device["adapters", name] for name in Adapters._fields))
        steps = [
            Step(
                **layout(device, view.lane),
                shape=shape,
                host=lanes[view.lane],
                plan=device["plan", view.plan],
                sampling=sampling,
                real_tokens=device["real_tokens"],
                adapters=adapters,
            )
            for view in self._cache.views
        ]
        return Frame(steps, lanes, needs, host, device, end)

    def _parts(self, shape: Shape) -> dict[Hashable, tuple[int, ...]]:
        tokens, requests = shape.tokens, shape.requests
        parts: dict[Hashable, tuple[int, ...]] = {
            "prompts": (tokens,),
            "places": (tokens,),
            "positions": (tokens,),
            "query_starts": (requests + 1,),
            "lengths": (requests,),
            "last_tokens": (requests,),
            "rows": (requests,),
            "real_tokens": (1,),
            "sampling": (len(Word), _aligned(requests)),
        }
        for lane, _ in self._cache.views:
            parts["slots", lane] = (tokens,)
            parts["block_table", lane] = (requests, self._batch.columns(lane[0], shape.context))
        for i, (kernel, _) in enumerate(self._cache.planners):
            parts["plan", i] = (kernel.plan_size(shape),)
        if self.slots:
            sizes = tokens, tokens, self.slots.number + 1
            parts |= {("adapters", x): (n,) for x, n in zip(Adapters._fields, sizes, strict=True)}
        return parts

    def _capacity(self, largest: Shape) -> int:
        """Words enough for any step that is no larger."""
        decode = largest._replace(tokens=largest.requests, decode=True)
        return max(
            sum(_aligned(math.prod(size)) for size in self._parts(shape).values())
            for shape in (largest, decode, decode._replace(shared_prefix=True))
        )


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT
