"""Picks tiles for quantised weights, by rules measured on an H100 at Llama-3.1-8B's sizes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ferrule_cuda import linear_tiles
from ferrule_cuda.linear_tiles import MatmulTile
from ferrule_gpu import Target
from ferrule_gpu.linear_tiles import AFTER_LOOP, AT_START

STEP = 128
WIDTHS = 32, 48, 64, 96, 112, 128, 256
_TILE = 16
_GROUP_ROWS = 8


class WideningTile(NamedTuple):
    """csrc/gpu/quantised.cu says what these mean."""

    tiles: int
    depth: int
    warps: int
    release: int = AT_START


def built(rows: int) -> list[tuple[int, int]]:
    """The tiles and depths that the registers hold."""
    return [(1, 1), (1, 2), (2, 1)] + [(2, 2)] * (rows <= _GROUP_ROWS)


@functools.cache
def few_rows(target: Target, codes: str, rows: int, n: int, k: int) -> WideningTile:
    """The first wish that is built and divides the shape. The last one always does."""
    groups = -(-rows // _GROUP_ROWS)
    for wish in _wishes(n / _TILE / target.processors, codes == "int4", rows):
        tile = wish._replace(warps=min(wish.warps, k // (wish.depth * STEP)))
        divides = n % (tile.tiles * _TILE) == 0 and k % (tile.depth * STEP) == 0
        if divides and tile[:2] in built(rows) and tile.warps >= groups * tile.tiles:
            return tile
    raise ValueError(f"no native tile divides a weight of {n} x {k}")


def _wishes(share: float, nibbles: bool, rows: int) -> Iterator[WideningTile]:
    """`share` is the number of tiles for each processor."""
    release = AFTER_LOOP if share > 32 else AT_START
    if share > 4 and nibbles:
        yield WideningTile(2, 2, 4, release)
    elif share > 4:
        yield WideningTile(2, 2, 16, release) if rows == 1 else WideningTile(2, 1, 4, release)
    if share > 1:
        yield WideningTile(2, 1, 8 if share > 2 else 16, release)
    yield from (WideningTile(1, depth, 16) for depth in (2, 1))


@functools.lru_cache(4096)
def many_rows(target: Target, rows: int, n: int, k: int) -> MatmulTile:
    """Codes take as long as half as many 16-bit columns, both to copy and to multiply."""
    return linear_tiles.fastest(target, rows, n, k // 2, False, WIDTHS)
