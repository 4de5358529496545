"""How a product with a quantised matrix is cut into programs. No rule here is measured yet."""

import functools

import torch
from triton import cdiv, next_power_of_2

from ferrule.backend import Format
from ferrule_gpu.launcher import Target
from ferrule_gpu.linear_tiles import AFTER_LOOP, AFTER_WAIT, LinearTile

WIDENED_ROWS = 32
"""Up to so many rows, widening the weights costs less than a kernel that rounds the input."""
_MAX_SCRATCH = 2**28
"""Weights that may be widened for BLAS. A large vocabulary has more."""
_DEPTH = 128


def input_codes(target: Target, form: Format, rows: int) -> torch.dtype | None:
    """What the input is rounded to, if anything. A tile of it must lie within one group."""
    if rows <= WIDENED_ROWS or not form.narrow_inputs or form.zeros or (form.group or 0) % _DEPTH:
        return None
    return {"fp8": target.fp8, "int8": torch.int8}.get(form.codes)


@functools.cache
def choose(
    target: Target, form: Format, rows: int, n: int, k: int, normed: bool
) -> LinearTile | None:
    """None where it is faster to widen the matrix for BLAS. A tile that is not tall is one of
    `many_rows`."""
    if not input_codes(target, form, rows):
        scratch = rows > (512 if target.tensor_copies else 256) and n * k <= _MAX_SCRATCH
        return None if scratch else _widening(target, form, rows, n, k, normed)
    if rows > 128 and target.tensor_copies and form.group is None and k % 16 == 0:
        return _copied(target, rows, n)
    m = min(next_power_of_2(rows), 128)
    height = 128 if cdiv(rows, m) * cdiv(n, 128) >= target.processors else 64
    tile = LinearTile(m, height, _DEPTH, height // 16, tall=True)
    return _spread(target, form, tile, rows, n, k, narrow=True)


@functools.cache
def grouped(target: Target, form: Format, size: int) -> LinearTile:
    """For groups of so many rows of an expert."""
    if input_codes(target, form, size):
        tile = LinearTile(size, size, _DEPTH, size // 16, 4, tall=True)
        return _fitted(target, form, tile, narrow=True)
    return _fitted(target, form, _tall(form, size), narrow=False)


def _widening(target: Target, form: Format, rows: int, n: int, k: int, normed: bool) -> LinearTile:
    """A norm in the loop takes instructions, of which a large matrix of nibbles has none spare."""
    m = min(max(next_power_of_2(rows), target.matrix_side), 128)
    spare = _bits(form) == 8 or n * k <= 2**16 * target.processors
    tile = _tall(form, m)._replace(
        norms=normed and spare and m == target.matrix_side and not form.order
    )
    return _spread(target, form, tile, rows, n, k, narrow=False)


def _tall(form: Format, m: int) -> LinearTile:
    """Only the left operand of Hopper's matrix instruction can come from registers."""
    if m > 64:
        return LinearTile(m, 128, 64, 8, 4, tall=True)
    return LinearTile(m, 64, 256 if m <= 16 and _bits(form) == 4 else 128, 4, 4, tall=True)


def _spread(
    target: Target, form: Format, tile: LinearTile, rows: int, n: int, k: int, narrow: bool
) -> LinearTile:
    """A program that widens waits for each product, so a processor needs several of them."""
    programs = cdiv(rows, tile.m) * cdiv(n, tile.n)
    room = target.processors * (1 if narrow or tile.warps > 4 else 4 if tile.m <= 16 else 2)
    splits = 1
    while (
        splits < 8
        and 2 * splits * programs <= room
        and 2 * splits * max(2 * tile.k, 8 * tile.m) <= k
    ):
        splits *= 2
    stages = 8 if narrow and splits * programs <= target.processors else 4
    return _fitted(target, form, tile._replace(splits=splits, stages=stages), narrow)


def _copied(target: Target, rows: int, n: int) -> LinearTile:
    """The tile with which the busiest processor fetches least, which is what holds it up."""

    def fetched(sides: tuple[int, int]) -> int:
        return cdiv(cdiv(rows, sides[0]) * cdiv(n, sides[1]), target.processors) * sum(sides)

    ladder = [(128, 256), *([(128, 128), (128, 64), (64, 64)] if rows < 2048 else [])]
    m, height = min(ladder, key=fetched)
    stages = min((target.shared_bytes - 2**15 - 2**10) // ((m + height) * _DEPTH), 8)
    return LinearTile(m, height, _DEPTH, m // 16, stages)


def _fitted(target: Target, form: Format, tile: LinearTile, narrow: bool) -> LinearTile:
    """With no more stages than shared memory holds beside a widened tile or the result."""
    stage_bytes = (tile.m * (8 if narrow else 16) + tile.n * _bits(form)) * tile.k // 8
    room = target.shared_bytes - 2**14
    return tile._replace(
        stages=min(tile.stages, target.max_stages, max(room // stage_bytes, 2)),
        release=AFTER_LOOP if tile.n >= 128 else AFTER_WAIT,
        prefetch_bytes=2**15,
    )


def _bits(form: Format) -> int:
    return 4 if form.codes in ("int4", "fp4") else 8
