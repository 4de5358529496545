"""How latent attention is cut into programs.

The largest tiles were measured on an H100 at DeepSeek's sizes. The others are what fits in less
shared memory at LARGEST.
"""

from typing import NamedTuple

from triton import next_power_of_2

from ferrule.backend import Shape
from ferrule_gpu.launcher import Target

LARGEST = {"latent_size": 512, "key_size": 128, "rope_size": 64, "value_size": 128}


class Tile(NamedTuple):
    rows: int
    """Queries: tokens times heads."""
    tokens: int
    warps: int
    stages: int


class Projection(NamedTuple):
    rows: int
    columns: int


def absorbed(target: Target, heads: int, shape: Shape) -> Tile:
    """Each fills a processor. Looking up the block takes every other stage."""
    warps, kib = 256 // target.warp_size, target.shared_bytes // 2**10
    if shape.decode and heads <= 16:
        tile = Tile(16, 64, 8, 5) if kib > 200 else Tile(16, 32, 4, 5)
    elif kib > 200 and not target.tensor_memory:
        tile = Tile(64, 64, warps, 3)
    else:
        tile = Tile(64, 32, warps, 5) if kib > 160 else Tile(32, 32, warps, 3)
    return tile._replace(stages=min(tile.stages, target.max_stages))


def expanded(target: Target) -> Tile:
    tokens = 64 if target.shared_bytes > 150 * 2**10 else 32
    return Tile(128, tokens, 256 // target.warp_size, min(3, target.max_stages))


def projection(tokens: int, k: int, n: int) -> Projection:
    """A program holds its weights, 32 KiB at most, from before its wait."""
    columns = min(next_power_of_2(n), 128, 2**14 // next_power_of_2(k))
    return Projection(16 if tokens <= 16 else 32, columns)
