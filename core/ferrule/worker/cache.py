"""Lays the caches of all layers over one pool of blocks.

The layers of the first group, which see the furthest back, each allocate a cache, and a block is
the same place in all of these. Every other layer borrows one, and uses other blocks of it. So
memory goes wherever requests need it: to long contexts, to windows or to recurrent state.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, Cached, Paged, Recurrent, Spec
from ferrule.models.operation import Operation
from ferrule.models.rope import Rope
from ferrule.protocol import CacheGroup, Reach
from ferrule.worker.batch import Lane


class View(NamedTuple):
    """What sets one layer's step apart from another's."""

    lane: Lane
    plan: int


class Cache:
    def __init__(self, operations: Iterable[Operation]) -> None:
        """Sets each operation's view."""
        cached = [each for each in operations if isinstance(each.kernel, Cached)]
        self._paged = [each for each in cached if isinstance(each.kernel, Paged)]
        self._recurrent = [each for each in cached if isinstance(each.kernel, Recurrent)]
        self.block_size: int = (self._paged[0].kernel if self._paged else Paged).block_size
        self.views: list[View] = []
        self.planners: list[tuple[Cached[Any], Lane]] = []
        self._plans: dict[tuple[int, Spec], int] = {}
        self._own_words = 0

        kernels = {each.spec: each.kernel for each in self._paged}
        blocks = {spec: kernel.allocate(1) for spec, kernel in kernels.items()}
        self._members = _by_reach(self._paged, blocks)
        self._lenders = next(iter(self._members.values()), [])
        planes = [part.nbytes for each in self._lenders for part in blocks[each.spec]]
        self.block_bytes = sum(planes)
        groups: list[CacheGroup] = []
        for reach, members in self._members.items():
            lanes = self._seat(members, len(groups), len(self._lenders))
            groups.append(CacheGroup(reach, lanes=lanes))
        if self._recurrent:
            groups.append(self._state_group(len(groups), planes))
        for each in self._paged:
            if each.shares:
                each.view = self._view(each, self.views[each.shares.view].lane)
        self.groups = tuple(groups)

    def num_blocks(self, num_bytes: int, padding_blocks: int) -> int:
        """For requests, beside those of the padding."""
        limits = (most - padding_blocks for op in self._paged if (most := op.kernel.max_blocks))
        return min([num_bytes // self.block_bytes, *limits])

    def padding_blocks(self, max_tokens: int) -> int:
        """Padding has a slot for each token, but all its recurrent state is in one block."""
        return -(-max_tokens // self.block_size) if self._paged else min(max_tokens, 1)

    def allocate(self, num_blocks: int, max_context: int, max_model_len: int) -> None:
        """Gives each kernel its cache and its RoPE table."""
        caches = [each.kernel.allocate(num_blocks) for each in self._lenders]
        for members in self._members.values():
            for i, each in enumerate(members):
                each.kernel.cache = caches[i % len(caches)]
        tables: dict[Rope | None, Tensor] = {}
        for each in self._paged:
            if each.shares:
                each.kernel.cache = each.shares.kernel.cache
            if each.rope and each.rope not in tables:
                device = each.kernel.platform.device
                tables[each.rope] = each.rope.table(max_context, max_model_len, device)
            each.kernel.rope = tables.get(each.rope)
        parts = [part for cache in caches for part in cache]
        for i, each in enumerate(self._recurrent):
            if self._own_words:
                size, device = (num_blocks, self._own_words), each.kernel.platform.device
                each.kernel.blocks = torch.empty(size, dtype=torch.float32, device=device)
            else:
                each.kernel.blocks = parts[i % len(parts)].view(num_blocks, -1).view(torch.float32)

    def free(self) -> None:
        for each in self._paged:
            each.kernel.cache, each.kernel.rope = (), None
        for each in self._recurrent:
            each.kernel.blocks = None

    def _state_group(self, index: int, planes: list[int]) -> CacheGroup:
        """`planes` are the bytes of a block in each tensor of the lenders' caches."""
        count, words = len(self._recurrent), max(op.kernel.state_size for op in self._recurrent)
        if planes and _is_plain(self._lenders[0].kernel):
            lanes = self._seat(self._recurrent, index, len(planes))
            return CacheGroup(recurrent=True, lanes=lanes, depth=-(-4 * words // min(planes)))
        # With nothing to borrow, each block gets as much room again for state, or a whole one.
        depth = -(-4 * words * count // self.block_bytes) if planes else 1
        self._own_words = -(-words // depth)
        self.block_bytes += 4 * self._own_words * count
        lanes = self._seat(self._recurrent, index, count)
        return CacheGroup(recurrent=True, lanes=lanes, depth=depth)

    def _seat(self, members: list[Operation], group: int, per_lane: int) -> int:
        """Returns the number of lanes that they fill."""
        for i, each in enumerate(members):
            each.view = self._view(each, (group, i // per_lane))
        return -(-len(members) // per_lane)

    def _view(self, operation: Operation, lane: Lane) -> int:
        plan = self._plans.setdefault((lane[0], operation.spec), len(self.planners))
        if plan == len(self.planners):
            self.planners.append((operation.kernel, lane))
        if (view := View(lane, plan)) not in self.views:
            self.views.append(view)
        return self.views.index(view)


def _by_reach(
    paged: list[Operation], blocks: dict[Spec, tuple[Tensor, ...]]
) -> dict[Reach, list[Operation]]:
    """The furthest first. Layers whose caches differ cannot borrow, and so all keep every token."""
    alike = len({tuple(part.shape for part in block) for block in blocks.values()}) == 1
    members = defaultdict(list)
    for each in (each for each in paged if each.shares is None):
        reach = each.spec.reach if alike and isinstance(each.spec, AttentionSpec) else Reach()
        members[reach].append(each)
    return dict(sorted(members.items(), key=lambda item: item[0].oldest(2**31 - 2)))


def _is_plain(kernel: Paged[Any]) -> bool:
    """Whether its cache is ordinary memory, with the blocks one after another."""
    pairs = zip(kernel.allocate(1), kernel.allocate(2), strict=True)
    return not kernel.private and all(b.is_contiguous() and len(b) == 2 * len(a) for a, b in pairs)
