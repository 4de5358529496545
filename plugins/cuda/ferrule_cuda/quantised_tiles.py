"""Picks tiles for quantised weights, after the rules that were measured for 16-bit ones."""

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
    prefetch_rounds: int = 1


def built(codes: str, rows: int) -> list[tuple[int, int]]:
    """The tiles and depths that the registers hold. Nibbles leave room, and so do fewer rows."""
    room = (codes == "int4") + (rows <= _GROUP_ROWS)
    return [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (4, 1)][: 3 + 2 * room]


@functools.cache
def few_rows(target: Target, codes: str, rows: int, n: int, k: int) -> WideningTile:
    """The first wish that is built and divides the shape. The last one always does."""
    groups = -(-rows // _GROUP_ROWS)
    for wish in _wishes(n / _TILE / target.processors):
        tile = wish._replace(warps=min(wish.warps, k // (wish.depth * STEP)))
        divides = n % (tile.tiles * _TILE) == 0 and k % (tile.depth * STEP) == 0
        if divides and tile[:2] in built(codes, rows) and tile.warps >= groups * tile.tiles:
            return tile
    raise ValueError(f"no native tile divides a weight of {n} x {k}")


def _wishes(share: float) -> Iterator[WideningTile]:
    """`share` is the number of tiles for each processor. A taller block reads x less often."""
    if share > 4:  # several small blocks to a processor
        release = AFTER_LOOP if share > 32 else AT_START
        for tiles, depth, warps in (4, 1, 4), (2, 2, 8), (2, 1, 8):
            yield WideningTile(tiles, depth, warps, release)
    for tiles in range(1, 5):  # one wave
        if share <= tiles:
            yield from (WideningTile(tiles, depth, 16) for depth in (2, 1))
    yield from (WideningTile(2, depth, 8) for depth in (2, 1))
    yield WideningTile(1, 1, 16)


@functools.lru_cache(4096)
def many_rows(target: Target, rows: int, n: int, k: int) -> MatmulTile:
    """Codes take as long as half as many 16-bit columns, both to copy and to multiply."""
    return linear_tiles.fastest(target, rows, n, k // 2, False, WIDTHS)
