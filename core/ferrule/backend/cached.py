"""What the kernels that remember earlier tokens have in common."""

from collections import defaultdict
from collections.abc import Iterable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ferrule.backend.kernel import Kernel, S
from ferrule.backend.step import Ints, Layout, Shape, Step
from ferrule.protocol import Reach


class Cached(Kernel[S]):
    """Keeps what it needs of each request in blocks, which `step.block_table` lists."""

    capturable = False

    def plan_size(self, shape: Shape) -> int:
        """How many integers `plan` writes for a step of this shape."""
        return 0

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        """Works out, once a step, what all layers with this spec need. It becomes `step.plan`.

        Their tables may differ in the blocks' numbers, so a plan names a block by its place.
        """


class Paged(Cached[S]):
    """Keeps something for each token. One class serves all such layers of a model."""

    block_size: ClassVar[int] = 16
    private: ClassVar[bool] = False
    """Keeps recurrent layers from borrowing the cache, and leaving other kinds of number in it."""

    rope: Tensor
    """float32 [positions, width that RoPE turns]: cosines, then sines."""
    cache: tuple[Tensor, ...]
    """What `allocate` gave, for this layer or for another that uses other blocks of it."""

    @property
    def max_blocks(self) -> int | None:
        """The most that its kernels can address."""
        return None

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        """A new cache, in any layout. A slot holds garbage, perhaps NaN, until it is written.

        Recurrent layers borrow it if each tensor holds its blocks one after another.
        """
        raise NotImplementedError

    def _turn(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self.rope.index_select(0, positions)[:, None].chunk(2, dim=-1)
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    def _batches(self, step: Step, reach: Reach) -> list[list[Tensor]]:
        """For requests that are alike: their tokens, their keys' slots, and who sees which key."""
        if reach not in step.memo:
            step.memo[reach] = [self._batch(step.host, each, reach) for each in _alike(step.host)]
        return step.memo[reach]

    def _batch(self, host: Layout[Ints], requests: list[int], reach: Reach) -> list[Tensor]:
        count = host.query_starts[requests[0] + 1] - host.query_starts[requests[0]]
        tokens = host.query_starts[requests, None] + np.arange(count)
        positions = host.positions[tokens]
        oldest, newest = reach.oldest(positions), positions[:, -1:]
        keys = oldest[:, :1] + np.arange((newest - oldest[:, :1]).max() + 1)
        visible = (oldest[..., None] <= keys[:, None]) & (keys[:, None] <= positions[..., None])
        # A shorter request repeats its last key, since a mask would not cancel NaN beyond it.
        index, offset = np.divmod(np.minimum(keys, newest), self.block_size)
        blocks = host.block_table[np.array(requests)[:, None], index]
        arrays = tokens, blocks * self.block_size + offset, visible[:, None]
        return [torch.from_numpy(array).to(self.platform.device) for array in arrays]

    @staticmethod
    def _gather(x: Tensor, rows: Tensor) -> Tensor:
        """[requests, n] rows of [*, heads, size], as [requests, heads, n, size]."""
        return x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:]).transpose(1, 2)


def _alike(host: Layout[Ints]) -> Iterable[list[int]]:
    """Requests that can be one batch: as many new tokens, and lengths within a factor of two."""
    groups, counts = defaultdict(list), np.diff(host.query_starts).tolist()
    for request, length in enumerate(host.lengths.tolist()):
        groups[counts[request], length.bit_length()].append(request)
    return groups.values()
