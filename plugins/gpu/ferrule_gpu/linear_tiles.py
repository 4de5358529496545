"""How a linear layer is cut into programs, by rules over its shape and the device."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ferrule_gpu.launcher import Target

AT_START, AFTER_WAIT, AFTER_LOOP = range(3)


class LinearTile(NamedTuple):
    """kernels/linear.py says what these mean."""

    m: int
    n: int
    k: int
    warps: int
    stages: int = 1
    early: int = 0
    tall: bool = False
    slices: int = 1
    splits: int = 1
    norms: bool = False
    """Whether the kernel works out the norm's factor itself."""
    release: int = AFTER_WAIT
    prefetch_bytes: int = 0


@functools.cache
def choose(target: Target, rows: int, n: int, k: int, normed: bool) -> LinearTile | None:
    """For `rows` times the transpose of [n, k]. None where the BLAS library is faster."""
    if rows == 1:
        return _one_row(target, n, k)
    if rows <= 16:
        return _few_rows(target, max(8, next_power_of_2(rows)), n, k, normed)
    if rows <= 128:
        return _many_rows(target, next_power_of_2(rows), n, k)
    return None


def _one_row(target: Target, n: int, k: int) -> LinearTile:
    width = min(512 if k <= 1024 else 1024 if k <= 3072 or n > 4096 else 2048, next_power_of_2(k))
    warps = max(1, width // (8 * target.warp_size))
    height = 16 if k <= 1024 and n >= 24 * target.processors else 4
    early = min(16 // height, cdiv(k, width))
    return LinearTile(1, height, width, warps, early=early, norms=True)


def _few_rows(target: Target, m: int, n: int, k: int, normed: bool) -> LinearTile:
    if n * k <= 2**16 * target.processors and k <= 3072:
        slices = 4 if k <= 1024 else 8
        height = 32 if n > 32 * target.processors else 16
        early = cdiv(k, 128 * slices)
        return LinearTile(
            m, height, 128, slices, 1, early, True, slices, norms=True, release=AT_START
        )
    splits = 1 if normed else _splits(target, cdiv(n, 64), k)
    tile = LinearTile(16, 64, 128 if normed else 256, 4, 5, 0, True, 1, splits, norms=normed)
    return _fitted(target, tile._replace(prefetch_bytes=2**15))


def _many_rows(target: Target, m: int, n: int, k: int) -> LinearTile:
    m = min(m, 64 if n < 48 * target.processors else 128)
    height = 128 if n >= 96 * target.processors else 64 if n >= 36 * target.processors else 32
    if m < 64:
        height = max(height, 64)
    splits = _splits(target, cdiv(n, height), k)
    depth = 64 if m * height > 2**13 else 128
    tile = LinearTile(m, height, depth, 8 if m == 128 else 4, 4, 0, m < 64, 1, splits)
    return _fitted(target, tile._replace(prefetch_bytes=2**15))


def _splits(target: Target, tiles: int, k: int) -> int:
    splits = 1
    while tiles * splits * 2 <= target.processors and splits < 4 and k >= 1024 * splits:
        splits *= 2
    return splits


def _fitted(target: Target, tile: LinearTile) -> LinearTile:
    """With no more stages than shared memory holds."""
    stage_bytes = 2 * (tile.m + tile.n) * tile.k
    if 2 * stage_bytes > target.shared_bytes - 2**13:
        return _fitted(target, tile._replace(k=tile.k // 2))
    return tile._replace(stages=min(tile.stages, (target.shared_bytes - 2**13) // stage_bytes))
