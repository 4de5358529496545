"""How a product with a quantised matrix is cut into programs. No rule here is measured yet."""

import functools
import itertools

import torch
from triton import cdiv, next_power_of_2

from ferrule.backend import Format
from ferrule_gpu.launcher import Target
from ferrule_gpu.linear_tiles import AFTER_LOOP, AFTER_WAIT, LinearTile
from ferrule_gpu.moe_tiles import LONGEST_WARMED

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
    """A tall tile is for `few_rows` and another for `many_rows`. None is for BLAS."""
    rows = min(rows, LONGEST_WARMED)
    if input_codes(target, form, rows):
        return _narrow(target, form, rows, n, k)
    if rows > (512 if target.tensor_copies else 256) and n * k <= _MAX_SCRATCH:
        return None
    return _widening(target, form, rows, n, k, normed)


@functools.cache
def grouped(target: Target, form: Format, size: int) -> LinearTile:
    """For groups of so many rows of an expert."""
    if input_codes(target, form, size):
        return _fitted(target, LinearTile(size, size, _DEPTH, size // 16, 4, tall=True), 8, 8)
    return _fitted(target, _tall(form, size), 16, form.bits)


def _widening(target: Target, form: Format, rows: int, n: int, k: int, normed: bool) -> LinearTile:
    """Instructions are as scarce as bandwidth. So a processor needs several programs to keep it
    busy, and a large matrix of nibbles leaves none spare for the norm."""
    tile = _tall(form, min(max(next_power_of_2(rows), target.matrix_side), 128))
    room = target.processors * (4 if tile.m <= 16 else 2 if tile.m <= 64 else 1)
    most = min(room // (cdiv(rows, tile.m) * cdiv(n, tile.n)), k // max(2 * tile.k, 8 * tile.m))
    most = min(most, 8 if tile.m <= 64 else 4)  # adding up more of the largest tile would spill
    spare = form.bits == 8 or n * k <= 2**16 * target.processors
    norms = normed and spare and tile.m == target.matrix_side and not form.order
    tile = tile._replace(splits=next_power_of_2(max(most, 1) + 1) // 2, norms=norms)
    alone = cdiv(rows, tile.m) * cdiv(n, tile.n) <= target.processors
    if alone and target.tensor_copies:  # other cards hold the input in registers too, and spill
        tile = tile._replace(k=max(tile.k, _DEPTH))
    return _fitted(target, tile, 16, form.bits)


def _tall(form: Format, m: int) -> LinearTile:
    """Only the left operand of Hopper's matrix instruction can come from registers."""
    if m > 64:
        return LinearTile(m, 128, 64, 8, 4, tall=True)
    return LinearTile(m, 64, 256 if m <= 16 and form.bits == 4 else 128, 4, 4, tall=True)


def _narrow(target: Target, form: Format, rows: int, n: int, k: int) -> LinearTile:
    """The tile with which the busiest processor moves least through L2, which holds it up."""
    copies = target.tensor_copies and form.group is None and k % 16 == 0

    def programs(m: int, height: int, splits: int) -> int:
        return cdiv(rows, m) * cdiv(n, height) * splits

    def traffic(cut: tuple[int, int, int]) -> int:
        m, height, splits = cut
        partials = 2**15 + 2 * m * height * (1 + splits) if splits > 1 else 0
        return cdiv(programs(*cut), target.processors) * ((m + height) * k // splits + partials)

    every = itertools.product((64, 128), (64, 128), (1, 2, 4))
    cuts = [cut for cut in every if cut[2] == 1 or programs(*cut) <= target.processors]
    m, height, splits = min(cuts + [(64, 256, 1), (128, 256, 1)] * copies, key=traffic)
    if copies and splits == 1:  # the result goes through shared memory too
        stages = min((target.shared_bytes - 2**15 - 2**10) // ((m + height) * _DEPTH), 8)
        return LinearTile(m, height, _DEPTH, m // 16, stages)
    stages = 8 if programs(m, height, splits) <= target.processors else 4
    tile = LinearTile(m, height, _DEPTH, height // 16, stages, tall=True, splits=splits)
    return _fitted(target, tile, 8, 8)


def _fitted(target: Target, tile: LinearTile, input_bits: int, weight_bits: int) -> LinearTile:
    """With no more stages than shared memory holds. A program that fills it releases last."""
    stage_bytes = (tile.m * input_bits + tile.n * weight_bits) * tile.k // 8
    held = max((target.shared_bytes - 2**14) // stage_bytes, 2)
    return tile._replace(
        stages=min(tile.stages, target.max_stages, held),
        release=AFTER_LOOP if tile.n >= 128 else AFTER_WAIT,
        prefetch_bytes=2**15,
    )
