"""How a mixture of experts is cut into programs, by rules over its shape and the device.

They were chosen among their neighbours on an H100, at Qwen3-30B-A3B's sizes.
"""

import functools

from triton import cdiv, next_power_of_2

from ferrule_gpu.kernels.routing import MAX_SPLITS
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
        return _split_router(target, tokens, experts, width)
    tile = _whole_rows(target, width)
    spread = next_power_of_2(cdiv(experts, target.processors))
    return tile._replace(n=min(tile.n, spread)) if tokens == 1 else tile


@functools.cache
def one_up(target: Target, width: int) -> LinearTile:
    return _whole_rows(target, width)


@functools.cache
def one_down(target: Target, inner: int, top_k: int) -> LinearTile:
    """Sixteen bytes a thread from each output's weights, and at most 24 such loads at once."""
    choices = next_power_of_2(top_k)
    depth = min(max(2048 // choices, 8), next_power_of_2(inner))
    loads = cdiv(inner, depth)
    at_once = cdiv(loads, cdiv(loads, 4))
    return LinearTile(1, 4, depth, _warps(target, choices * depth), early=at_once)


@functools.cache
def group_size(tokens: int, experts: int, top_k: int) -> int:
    """With room for an expert that is busier than most, while reading the weights is the cost."""
    if tokens <= FEW_TOKENS:
        return FEW_TOKENS
    mean = tokens * top_k / experts
    return 128 if mean > 48 or tokens >= LONGEST_WARMED else 64 if mean > 24 else 32


@functools.cache
def grouped(target: Target, size: int) -> LinearTile:
    if size <= 32:
        return fitted(target, LinearTile(size, 64, 128, 4, stages=4, tall=True))
    return fitted(target, LinearTile(size, 2 * size, 64, size // 16, stages=4))


def _split_router(target: Target, tokens: int, experts: int, width: int) -> LinearTile:
    """Its few outputs would leave most processors idle, and the rest in a long loop over K."""
    wanted = 32 if tokens <= 256 else 64 if tokens < LONGEST_WARMED else 128
    height = min(wanted, max(32, next_power_of_2(experts)))
    depth = 256 if height == 32 and width % 256 == 0 else 128  # or its masks would spill
    tile = fitted(target, LinearTile(64, height, depth, 4, stages=3))
    spare = target.processors // (cdiv(tokens, tile.m) * cdiv(experts, tile.n))
    return tile._replace(splits=max(1, min(spare, cdiv(width, tile.k), MAX_SPLITS.value)))


def _whole_rows(target: Target, k: int) -> LinearTile:
    depth = next_power_of_2(k)
    return LinearTile(1, min(max(_HELD // depth, 2), 16), depth, _warps(target, depth))


def _warps(target: Target, elements: int) -> int:
    """For sixteen bytes a thread, and at most 256 threads."""
    return max(min(elements // 8, 256) // target.warp_size, 1)
