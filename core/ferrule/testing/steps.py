"""Steps without a scheduler: the caller says what each request adds, and the worker lays it out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ferrule.backend import AttentionBackend, Layout, Step
from ferrule.models.rope import Rope
from ferrule.protocol import Admission, Limits, Request, StepPlan
from ferrule.sampling_params import SamplingParams
from ferrule.worker.batch import Batch
from ferrule.worker.sampling import Needs, SamplingState
from ferrule.worker.shapes import Shapes
from ferrule.worker.staging import Staging, capacity_for

_MAX_PADDED = 256


class Steps:
    """Gives the layers a cache of `num_blocks`, and hands its blocks out in a shuffled order."""

    def __init__(self, layers: Sequence[AttentionBackend], rope: Rope, num_blocks: int) -> None:
        attention, self._size = layers[0], layers[0].block_size
        self._rope, self._num_blocks = rope, num_blocks
        self._padding_blocks = -(-_MAX_PADDED // self._size)
        self._context = max(num_blocks * self._size, _MAX_PADDED)
        self.equip(layers)

        limits = Limits(1, self._context, num_blocks, self._context, self._size, num_blocks)
        self._shapes = Shapes(_MAX_PADDED, num_blocks, self._context)
        self._batch = Batch(limits, self._context, self._padding_blocks)
        largest = self._shapes.largest(self._context)
        state = SamplingState(limits, attention.platform.device)
        self._staging = Staging(self._batch, state, attention, capacity_for(largest, attention))
        self.clear()

    def equip(self, layers: Sequence[AttentionBackend]) -> None:
        table = self._rope.table(self._context, layers[0].platform.device)
        for layer in layers:
            layer.rope = table
            layer.allocate(self._num_blocks + self._padding_blocks)

    def clear(self) -> None:
        """Frees every block. Block 0, where stray writes tend to land, goes to the next request."""
        self._free = [*(torch.randperm(self._num_blocks - 1) + 1).tolist(), 0]
        self._blocks: dict[str, list[int]] = {}
        self._lengths: dict[str, int] = {}

    def share(self, request: str, source: str, length: int) -> None:
        """Starts a request on whole blocks of another, which may have yet to fill them."""
        self._blocks[request] = self._reserve(source, length)[: length // self._size]
        self._lengths[request] = length

    def next(
        self,
        counts: Mapping[str, int],
        *,
        decode: bool = False,
        shared_prefix: bool = False,
        padded: bool = False,
    ) -> Step:
        """Adds `counts[request]` tokens to each request. The step lasts until the next one."""
        starts, admitted = [self._lengths.get(request, 0) for request in counts], []
        for row, (request, count) in enumerate(counts.items()):
            self._lengths[request] = length = starts[row] + count
            tokens = np.zeros(length, np.int32)
            details = Request(row, tokens, SamplingParams(), 0, length)
            admitted.append(Admission(row, details, tokens, self._reserve(request, length)))
        columns = range(len(counts)), starts, list(counts.values())
        rows, firsts, sizes = (np.array(column, np.int32) for column in columns)
        plan = StepPlan(rows, firsts, sizes, len(rows) * decode, admitted, [])

        self._batch.update(plan)
        shape = self._batch.shape(plan)._replace(shared_prefix=shared_prefix)
        frame = self._staging.frame((padded and self._shapes.pad(shape)) or shape, Needs())
        self._staging.upload(frame, plan)
        return frame.step

    def _reserve(self, request: str, length: int) -> list[int]:
        blocks = self._blocks.setdefault(request, [])
        blocks += [self._free.pop() for _ in range(len(blocks), -(-length // self._size))]
        return blocks


def on_host(step: Step) -> Step:
    """A lasting copy, for the reference to read."""
    arrays = {name: array.copy() for name, array in vars(step.host).items()}
    tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return dataclasses.replace(step, host=Layout(**arrays), memo={}, **tensors)


def reference_for(kernel: type[AttentionBackend]) -> type[AttentionBackend]:
    """The reference, with the kernel's block size so that they can share steps."""

    class Reference(AttentionBackend):
        block_size = kernel.block_size

    return Reference
