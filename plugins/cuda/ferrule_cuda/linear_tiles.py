"""Picks a tile for csrc/gpu/matmul.cu, by an estimate of its time."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ferrule_gpu import Target

SLAB = 64
WIDTHS = 32, 48, 64, 96, 112, 128, 160, 192, 256
_MAX_STAGES = 16
_TEAM_ROWS = 64
_BAND = 8


class MatmulTile(NamedTuple):
    """csrc/gpu/matmul.cu says what these mean."""

    height: int
    width: int
    splits: int
    stages: int

    def blocks(self, rows: int, n: int) -> int:
        return _cdiv(rows, self.height) * _cdiv(n, self.width) * self.splits

    def norms(self, k: int) -> bool:
        """Whether adding up the squares beside its products costs less than a kernel would."""
        return self.width >= 128 or (self.width >= 96 and k <= 1024 * self.splits)


@functools.lru_cache(4096)
def choose(target: Target, rows: int, n: int, k: int, fuses: bool) -> MatmulTile | None:
    """For `rows` times the transpose of [n, k]. None where cuBLAS is faster.

    `fuses` says that cuBLAS would need a kernel beside it, for a norm or a gate.
    """
    if rows > 512 and not (fuses and k <= 2048):  # fusion saves less, the longer the product
        return None
    tile = fastest(target, rows, n, k, fuses, WIDTHS)
    return tile if fuses or rows <= 128 or tile.blocks(rows, n) <= target.processors else None


def fastest(
    target: Target, rows: int, n: int, k: int, fuses: bool, widths: tuple[int, ...]
) -> MatmulTile:
    widest = MatmulTile(128, 256, 1, 4)
    if rows > 2048 and widest.blocks(rows, n) >= 3 * target.processors:
        return widest  # power is the limit, and this takes the least
    tiles = _candidates(target, rows, n, k, widths)
    return min(tiles, key=lambda tile: _microseconds(target, tile, rows, n, k, fuses))


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)  # Triton's own takes twenty times as long


def _candidates(
    target: Target, rows: int, n: int, k: int, widths: tuple[int, ...]
) -> Iterator[MatmulTile]:
    heights = {_BAND * _cdiv(rows, _BAND * _cdiv(rows, most)) for most in (64, 128, 192, 256)}
    for height, width, splits in itertools.product(sorted(heights), widths, (1, 2, 3, 4)):
        teams = _cdiv(height, _TEAM_ROWS)
        if teams > (4 if width <= 128 else 3 if width <= 160 else 2) or height > 4 * width:
            continue
        letters = _cdiv(height // _BAND, splits) * (splits - 1)
        overhang = 2 * SLAB * (teams * _TEAM_ROWS - height - width)
        room = target.shared_bytes - 2**11 - max(letters * (32 * width + 128), overhang)
        stages = min(_MAX_STAGES, room // (2 * SLAB * (height + width)))
        tile = MatmulTile(height, width, splits, stages)
        # A cluster lies within one group of processors, so larger ones cannot use them all.
        wave = target.processors * (1 if splits == 2 else 0.85)
        shares = width <= 160 and k >= 2 * SLAB * splits and tile.blocks(rows, n) <= wave
        if stages >= 3 and (splits == 1 or shares):
            yield tile


def _microseconds(
    target: Target, tile: MatmulTile, rows: int, n: int, k: int, fuses: bool
) -> float:
    """But for what all tiles have in common. The constants were fitted on an H100."""
    height, width, splits, _ = tile
    blocks, slabs = tile.blocks(rows, n), _cdiv(k // SLAB, splits)
    copy = (height + width) / 800
    products = _cdiv(height, _TEAM_ROWS) * max(width, 32 + width / 2) / 830 + 0.16
    loop = _cdiv(blocks, target.processors) * slabs * max(copy, products)
    memory = n * k / 1.5e6
    contention = blocks * slabs * copy / 2700
    ends = width / 22 + height * width * (1 - 1 / splits) / 2700
    # So short a kernel gains more if half the processors are left for the next one to start on.
    crowding = 2.5 if k <= 1024 and rows <= 128 and 2 * blocks > target.processors else 0
    norm = 0.6 if fuses and not tile.norms(k) else 0
    return float((loop**4 + memory**4) ** 0.25 + contention + ends + crowding + norm)
