"""How attention is cut into programs, by rules over the step's shape and the device."""

from typing import NamedTuple

from triton import next_power_of_2

from ferrule.backend import Shape
from ferrule_gpu.launcher import Target
from ferrule_gpu.linear_tiles import AFTER_LOOP, AFTER_WAIT, AT_START


class Heads(NamedTuple):
    kv_heads: int
    group: int
    """Query heads for each KV head."""
    size: int


class DecodeTile(NamedTuple):
    """kernels/decode.py says what these mean."""

    tokens: int
    warps: int
    stages: int
    programs: int
    """Long requests are split until there are about this many."""
    early: bool = False
    tall: bool = False
    release: int = AFTER_WAIT
    prefetch_tiles: int = 1


class PrefillTile(NamedTuple):
    rows: int
    tokens: int
    warps: int
    stages: int


def decode(target: Target, heads: Heads, shape: Shape) -> DecodeTile:
    pairs, sms = shape.requests * heads.kv_heads, target.processors
    tall = heads.group <= 8 and target.matrix_side <= 8
    if pairs <= sms // 8:  # so few that most of the cache can be loaded before the wait
        size = 64 if shape.context <= 1024 else 128
        tile = DecodeTile(size, size // 16, 1, 2 * sms, early=True, tall=tall)
    elif pairs <= sms // 2:
        tile = DecodeTile(128, 4, 3, 2 * sms, early=True, tall=tall)
    elif pairs <= (2 if heads.size > 64 else 4) * sms:
        tile = DecodeTile(128, 4, 3, 2 * sms, release=AFTER_LOOP)
    elif heads.size <= 64 or shape.shared_prefix:  # each program has little to read
        tile = DecodeTile(32, 2, 5, 2 * sms, release=AT_START)
    else:
        tile = DecodeTile(64, 4, 5, 2 * sms, release=AT_START)
    tokens, stages = _fitted(target, heads, tile.tokens, tile.stages, 16)
    return tile._replace(tokens=tokens, stages=stages)


def prefill(target: Target, heads: Heads, shape: Shape) -> PrefillTile:
    queries = shape.tokens * heads.kv_heads * heads.group
    plenty = shape.shared_prefix or queries >= 128 * target.processors
    large = plenty and heads.size <= 128 and target.shared_bytes > 160 * 2**10
    tile = PrefillTile(128, 128, 8, 5) if large else PrefillTile(64, 64, 4, 3)
    tokens, stages = _fitted(target, heads, tile.tokens, tile.stages, tile.rows)
    return tile._replace(tokens=tokens, stages=stages)


def _fitted(target: Target, heads: Heads, tokens: int, stages: int, rows: int) -> tuple[int, int]:
    """Fewer stages, and then smaller tiles, until they fit in shared memory."""
    row_bytes = 2 * next_power_of_2(heads.size)
    room = target.shared_bytes - rows * row_bytes - 2**11
    stages = min(stages, target.max_stages)

    def need() -> int:  # looking up the block takes every other stage
        return 2 * tokens * row_bytes * ((stages + 1) // 2)

    while need() > room and stages > 3:
        stages -= 2
    while need() > room and tokens > 16:
        tokens //= 2
    return tokens, stages
