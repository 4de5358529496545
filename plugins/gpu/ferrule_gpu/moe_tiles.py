"""How a mixture of experts is cut into programs, by rules over its shape and the device.

The tiles for one token were measured in a prototype, on an H100 at Qwen3-30B-A3B's sizes. The
others follow the linear layers' tiles, and are not yet measured.
"""

import functools

from triton import cdiv, next_power_of_2

from ferrule_gpu.launcher import Target
from ferrule_gpu.linear_tiles import LinearTile, fitted

FEW_TOKENS = 16
"""So many need neither a norm of their own nor a sort."""
BAND = 8
"""Groups that run side by side."""
LONGEST_WARMED = 2048
"""Start-up compiles for steps of up to so many tokens, so longer ones get the same tiles."""
_HELD = 2**14
"""Weights that a program multiplies element by element at once."""


@functools.cache
def router(target: Target, tokens: int, experts: int, width: int) -> LinearTile:
    if tokens > FEW_TOKENS:
        side = 32 if tokens <= 512 else 64
        return fitted(target, LinearTile(side, side, 2**13 // side, 4, stages=3))
    tile = _whole_rows(target, width)
    spread = next_power_of_2(cdiv(experts, target.processors))
    return tile._replace(n=min(tile.n, spread)) if tokens == 1 else tile


@functools.cache
def one_up(target: Target, width: int) -> LinearTile:
    return _whole_rows(target, width)


@functools.cache
def one_down(target: Target, width: int, inner: int, top_k: int) -> LinearTile:
    """Sixteen bytes a thread from each output's weights, and at most 24 such loads at once."""
    choices = next_power_of_2(top_k)
    depth = min(max(2048 // choices, 8), next_power_of_2(inner))
    loads = cdiv(inner, depth)
    height = 8 if loads <= 3 and width >= 8 * target.processors else 4
    at_once = cdiv(loads, cdiv(loads, 4))
    return LinearTile(1, height, depth, _warps(target, choices * depth), early=at_once)


@functools.cache
def group_size(tokens: int, experts: int, top_k: int) -> int:
    """With room for an expert that is busier than most, while reading the weights is the cost."""
    if tokens <= FEW_TOKENS:
        return FEW_TOKENS
    mean = tokens * top_k / experts
    return 128 if mean > 48 or tokens >= LONGEST_WARMED else 64 if mean > 24 else 32


@functools.cache
def grouped(target: Target, size: int, k: int) -> LinearTile:
    """A short K gets a tile of which more fit a processor, so that one's ends hide in another."""
    short = k <= 1024
    stages = 3 if short else 4
    if size <= 32:
        return fitted(target, LinearTile(size, 64, 128, 4, stages, tall=True))
    height = 128 if short or size == 64 else 256
    return fitted(target, LinearTile(size, height, 64, size // 16, stages))


def _whole_rows(target: Target, k: int) -> LinearTile:
    depth = next_power_of_2(k)
    return LinearTile(1, min(max(_HELD // depth, 2), 16), depth, _warps(target, depth))


def _warps(target: Target, elements: int) -> int:
    """For sixteen bytes a thread, and at most 256 threads."""
    return max(min(elements // 8, 256) // target.warp_size, 1)
