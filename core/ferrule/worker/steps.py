"""Steps without a scheduler: the caller says what each request adds, and the worker lays it out."""

import random
from collections.abc import Iterable, Mapping

import numpy as np

from ferrule.backend import Platform, Step
from ferrule.models.operation import Operation
from ferrule.protocol import Admission, Grant, Limits, Request, StepPlan
from ferrule.sampling_params import SamplingParams
from ferrule.worker.batch import Batch
from ferrule.worker.cache import Cache
from ferrule.worker.sampling import Needs, SamplingState
from ferrule.worker.shapes import Shapes
from ferrule.worker.staging import Staging

_MAX_PADDED = 256


class Steps:
    """Gives the operations a cache for requests of these lengths, in shuffled blocks."""

    def __init__(self, operations: Iterable[Operation], platform: Platform, lengths: Iterable[int]):
        self.cache = cache = Cache(operations)
        size, sizes = cache.block_size, [-(-length // cache.block_size) for length in lengths]
        entries = {False: sum(sizes), True: 4 * len(sizes)}
        self._num_blocks = 1 + sum(entries[g.recurrent] * g.width for g in cache.groups)
        self.total_blocks = self._num_blocks + cache.padding_blocks(_MAX_PADDED)
        self.context = max(max(sizes) * size, _MAX_PADDED)
        cache.allocate(self.total_blocks, self.context, 0)

        rows, tokens = max(len(sizes), self._num_blocks), max(sum(sizes), self._num_blocks) * size
        limits = Limits(1, self.context, rows, tokens, size, self._num_blocks, cache.groups)
        self._shapes = Shapes(_MAX_PADDED, rows, self.context)
        self._batch = Batch(limits, self.context, self.total_blocks - self._num_blocks)
        state = SamplingState(limits, platform.device)
        self._staging = Staging(self._batch, state, cache, platform, self._shapes.largest(tokens))
        self.clear()

    @property
    def num_free(self) -> int:
        return len(self._free)

    def clear(self) -> None:
        """Frees every block. Block 0, where stray writes tend to land, goes to the next request."""
        self._free = [*random.Random(0).sample(range(1, self._num_blocks), self._num_blocks - 1), 0]
        self._blocks: dict[tuple[str, int], list[int]] = {}
        self._lengths: dict[str, int] = {}

    def share(self, request: str, source: str, length: int) -> None:
        """Starts a request on whole blocks of another, which may have yet to fill them.

        A recurrent state must stand at that length, and only one of the two may go on in place.
        """
        for i, group in enumerate(self.cache.groups):
            count = group.width * (1 if group.recurrent else length // self.cache.block_size)
            self._blocks[request, i] = self._reserve(source, i, count)[:count]
        self._lengths[request] = length

    def next(
        self,
        counts: Mapping[str, int],
        *,
        decode: bool = False,
        shared_prefix: bool = False,
        padded: bool = False,
        moved: Iterable[str] = (),
    ) -> list[Step]:
        """Adds `counts[request]` tokens to each request. The steps last until the next ones.

        The recurrent state of the `moved` requests is written to new blocks.
        """
        starts, admitted, grants = [self._lengths.get(request, 0) for request in counts], [], []
        for row, (request, count) in enumerate(counts.items()):
            self._lengths[request] = length = starts[row] + count
            tokens = np.zeros(length, np.int32)
            admitted.append(
                Admission(row, Request(row, tokens, SamplingParams(), 0, length), tokens)
            )
            for i in range(len(self.cache.groups)):
                grants.append(
                    Grant(row, i, 0, self._table(request, i, starts[row], request in moved))
                )
        columns = range(len(counts)), starts, list(counts.values())
        rows, firsts, sizes = (np.array(column, np.int32) for column in columns)
        plan = StepPlan(rows, firsts, sizes, len(rows) * decode, admitted, grants)

        self._batch.update(plan)
        shape = self._batch.shape(plan)._replace(shared_prefix=shared_prefix)
        frame = self._staging.frame((padded and self._shapes.pad(shape)) or shape, Needs())
        self._staging.upload(frame, plan)
        return frame.steps

    def _table(self, request: str, index: int, start: int, moved: bool) -> list[int]:
        group, size = self.cache.groups[index], self.cache.block_size
        if group.recurrent:
            old = self._reserve(request, index, group.width)
            if moved:
                del self._blocks[request, index]
            return old + self._reserve(request, index, group.width)
        blocks = self._reserve(request, index, -(-self._lengths[request] // size) * group.width)
        gone = group.reach.oldest(start) // size * group.width  # as if another had them by now
        return self._free[:1] * gone + blocks[gone:]

    def _reserve(self, request: str, group: int, count: int) -> list[int]:
        blocks = self._blocks.setdefault((request, group), [])
        blocks += [self._free.pop() for _ in range(len(blocks), count)]
        return blocks
