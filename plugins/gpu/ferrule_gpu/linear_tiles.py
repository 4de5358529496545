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
    small = n * k <= 2**16 * target.processors  # the registers hold half of it, or more
    if rows == 1:
        return _one_row(target, n, k)
    if rows <= 16 and small and k <= 3072 and not (rows > 8 and normed):
        return _sliced(target, max(target.matrix_side, next_power_of_2(rows)), n, k)
    if rows <= 32:
        return fitted(target, _tall(target, max(16, next_power_of_2(rows)), n, k, normed))
    if rows <= (256 if small else 128):
        return fitted(target, _square(target, next_power_of_2(rows), n, k))
    return None


def _one_row(target: Target, n: int, k: int) -> LinearTile:
    """Sixteen bytes a thread from each weight row, and sixteen such loads before the wait."""
    depth = min(512 if k <= 1024 else 1024 if k <= 3072 or n > 4096 else 2048, next_power_of_2(k))
    height = 16 if k <= 1024 and n >= 24 * target.processors else 4
    early = min(16 // height, cdiv(k, depth))
    warps = max(1, depth // (8 * target.warp_size))
    return LinearTile(1, height, depth, warps, early=early, norms=True)


def _sliced(target: Target, m: int, n: int, k: int) -> LinearTile:
    """All the weights are loaded before the wait."""
    slices, height = 4 if k <= 1024 else 8, 32 if n > 32 * target.processors else 16
    early = cdiv(k, 128 * slices)
    if 2 * (early * height + m) * slices * 128 > target.shared_bytes:
        return fitted(target, _tall(target, 16, n, k, False))
    tile = LinearTile(m, height, 128, slices, early=early, tall=True, slices=slices, norms=True)
    return tile._replace(release=AT_START)


def _tall(target: Target, m: int, n: int, k: int, normed: bool) -> LinearTile:
    height = 128 if n >= 96 * target.processors else 64
    norms, splits = normed and m == 16, 1
    while not norms and splits < 4 and cdiv(n, height) * splits * 2 <= target.processors:
        splits *= 2
    splits = splits if k >= 2048 else 1
    stages = 4 if height == 128 else 5
    depth = 256 if height == 64 and k >= 4096 else 128
    return LinearTile(m, height, depth, 4, stages, tall=True, splits=splits, norms=norms)


def _square(target: Target, rows: int, n: int, k: int) -> LinearTile:
    """The smallest tile of which one wave is enough."""
    ladder = [
        (64, 16),
        (64, 32),
        (64, 64),
        *([(128, 64), (128, 128)] if rows > 64 else [(64, 128)]),
    ]
    splits = 2 if k >= 8192 and rows * n <= 2**11 * target.processors else 1

    def programs(tile: tuple[int, int]) -> int:
        return cdiv(rows, tile[0]) * cdiv(n, tile[1]) * splits

    m, height = next((tile for tile in ladder if programs(tile) <= target.processors), ladder[-1])
    if k >= 3072 and 2 * programs((m, height)) <= target.processors:
        splits *= 2
    return LinearTile(m, height, 64 if m == 128 else 128, m // 16, 6, splits=splits)


def fitted(target: Target, tile: LinearTile) -> LinearTile:
    """With no more stages than shared memory holds. A program that fills it releases last."""
    room, stage_bytes = target.shared_bytes - 2**13, 2 * (tile.m + tile.n) * tile.k
    if 2 * stage_bytes > room:
        return fitted(target, tile._replace(k=tile.k // 2))
    return tile._replace(
        stages=min(tile.stages, target.max_stages, room // stage_bytes),
        release=AFTER_LOOP if tile.n >= 128 else AFTER_WAIT,
        prefetch_bytes=2**15,
    )
