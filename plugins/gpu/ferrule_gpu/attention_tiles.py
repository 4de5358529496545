"""How attention is cut into programs, by rules over the step's shape and the device.

The context is at most the layer's reach. The rules for heads wider than 128 keep spills out of the
loops. Neither they nor those for a cache of codes are tuned.
"""

from typing import NamedTuple

from triton import next_power_of_2

from ferrule.backend import Shape
from ferrule_gpu.launcher import Target
from ferrule_gpu.linear_tiles import AFTER_LOOP, AFTER_WAIT, AT_START

LONG_CONTEXT = 4096
"""Beyond it, the context of a short piece of a prompt is shared out among programs."""


class Heads(NamedTuple):
    kv_heads: int
    group: int
    """Query heads for each KV head."""
    size: int
    coded: bool = False
    """The cache has one byte an element."""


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
    tall, narrow = heads.group <= 8 and target.matrix_side <= 8, heads.size <= 64
    most = 128 if heads.size <= 128 else 64
    if pairs <= sms // 8:  # so few that most of the cache can be loaded before the wait
        size = 64 if shape.decode and shape.context <= 1024 else most
        tile = DecodeTile(size, size // 16, 1, 2 * sms, early=True, tall=tall)
    elif pairs <= sms // 2:
        tile = DecodeTile(most, 4, 3, 2 * sms, early=True, tall=tall)
    elif shape.shared_prefix and pairs > (4 if narrow else 2) * sms:  # each has little to read
        warps = 1 if heads.size <= 128 and heads.group <= 16 else 2
        tile = DecodeTile(32, warps, 3, 2 * sms, release=AT_START)
    elif shape.shared_prefix:
        tile = DecodeTile(most, 4, 3, 2 * sms, release=AFTER_LOOP)
    else:
        programs = (2 if pairs > 3 * sms else 3) * sms
        tile = DecodeTile(most, 4, 5 if narrow else 3, programs, release=AT_START)
        if heads.coded and not narrow:  # four programs fit a processor, and hide the widening
            tile = tile._replace(tokens=most // 2, stages=5)
    tokens, stages = _fitted(target, heads, tile.tokens, tile.stages, 16)
    return tile._replace(tokens=tokens, stages=stages)


def prefill(target: Target, heads: Heads, shape: Shape, large_rows: int = 128) -> PrefillTile:
    """`large_rows` is for a kernel other than Triton's that takes the large tile."""
    queries = shape.tokens * heads.kv_heads * heads.group
    plenty = shape.shared_prefix or queries >= 96 * target.processors
    few = not plenty and queries <= 32 * target.processors and shape.context <= LONG_CONTEXT
    wide = heads.size > 128
    if plenty and target.shared_bytes > (200 if wide else 160) * 2**10:
        tile = PrefillTile(large_rows, 128, 8, 5)
    elif few and heads.group <= 8:
        tile = PrefillTile(16, 64 if wide else 128, 4, 3)
    else:  # before Hopper, the queries stay in registers too
        tile = PrefillTile(64, 32 if wide and not target.tensor_copies else 64, 4, 3)
    if heads.coded and tile.rows > 16 and (wide or not target.tensor_copies):
        ragged = heads.size.bit_count() > 1  # widening takes registers too, and so does a mask
        tile = tile._replace(tokens=32 if wide or ragged else 64, stages=3)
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
