"""How LoRA's two products are cut into programs, by rules over their shapes and the device."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ferrule_gpu.launcher import Target

FEW_TOKENS = 256
"""Up to here the cost is latency, and beyond it the traffic of inputs and products."""
_MAX_SPLITS = 16


class DownTile(NamedTuple):
    """kernels/lora.py says what these mean."""

    m: int
    r: int
    k: int
    splits: int
    warps: int = 4
    slices: int = 1
    stages: int = 1


class UpTile(NamedTuple):
    m: int
    r: int
    n: int
    warps: int = 4


@functools.lru_cache(4096)
def down(target: Target, tokens: int, k: int, rank: int) -> DownTile:
    if tokens <= FEW_TOKENS:
        slices = 8 if k > 2048 and target.shared_bytes > 2**16 else 4
        steps = cdiv(k, 128 * slices)
        return DownTile(16, 16, 128, cdiv(steps, cdiv(steps, _MAX_SPLITS)), slices, slices)
    r = _ranks(rank)
    depth = 128 if r < 64 else 64
    splits = min(4 if tokens <= 32 * target.processors else 2, cdiv(k, 512))
    room = target.shared_bytes // 3  # for so many programs on a processor
    stages = min(max(room // (2 * (64 + r) * depth), 2), target.max_stages)
    return DownTile(64, r, depth, splits, stages=stages)


@functools.lru_cache(4096)
def up(tokens: int, rank: int) -> UpTile:
    r = _ranks(cdiv(rank, 3))  # a column has only its own projection's ranks
    return UpTile(32, r, 128) if tokens > FEW_TOKENS else UpTile(16, r, 128 if r < 64 else 64)


def across(target: Target, tile: DownTile, groups: int, rank: int) -> int:
    """Tiles of ranks in down's grid. Slots seldom need all, and idle programs take time too."""
    return min(-(-rank // tile.r), max(4, 4 * target.processors // (tile.splits * groups)))


def _ranks(wanted: int) -> int:
    return min(max(next_power_of_2(wanted), 16), 64)
