"""Shares out a step's latent attention among programs, on the host, once a step.

A long stretch of a prompt is expanded if its request fits in the workspace. All else is absorbed.
"""

import functools
from typing import NamedTuple

import numpy as np

from ferrule.backend import Ints, LatentSpec, Layout, Shape
from ferrule_gpu import latent_tiles
from ferrule_gpu.attention_plan import BLOCK_SIZE, pieces_of, spread_out
from ferrule_gpu.kernels import decode, expanded, latent
from ferrule_gpu.latent_tiles import Tile
from ferrule_gpu.launcher import Target

MIN_EXPANDED = 128
"""With about so many new tokens, a request saves as much as expanding its context costs."""


class Absorption(NamedTuple):
    tile: Tile
    group: int
    """Heads in a program."""
    piece: int
    """Tokens in an item."""
    num_shares: int
    num_merges: int
    num_parts: int


class Expansion(NamedTuple):
    tile: Tile
    heads: int
    """That are expanded at once."""
    capacity: int
    """Of the workspace, in tokens. Zero if nothing is expanded."""
    num_items: int


class Lists(NamedTuple):
    """Their places in the plan."""

    tokens: slice
    shares: slice
    absorbed: slice
    merges: slice
    blocks: slice
    expanded: slice


class Division(NamedTuple):
    """What follows from a step's shape alone."""

    absorption: Absorption
    expansion: Expansion
    lists: Lists


@functools.lru_cache(4096)
def divide(target: Target, spec: LatentSpec, shape: Shape) -> Division:
    absorption, expansion = _absorption(target, spec, shape), _expansion(target, spec, shape)
    pieces = min(shape.tokens, shape.tokens // absorption.piece + shape.requests)
    sizes = [
        1 + shape.tokens,
        1 + absorption.num_shares,
        (pieces + absorption.num_shares) * latent.ITEM.value,
        absorption.num_merges * decode.MERGE.value,
        1 + expansion.capacity // BLOCK_SIZE * expanded.BLOCK.value,
        expansion.num_items * expanded.ITEM.value,
    ]
    ends = np.cumsum([0, *sizes]).tolist()
    return Division(absorption, expansion, Lists(*map(slice, ends, ends[1:])))


def _absorption(target: Target, spec: LatentSpec, shape: Shape) -> Absorption:
    tile = latent_tiles.absorbed(target, spec.heads, shape)
    groups = -(-spec.heads // tile.rows)
    group, shares = -(-spec.heads // groups), max(1, target.processors // groups)
    piece = 1 if shape.decode else tile.rows // group
    cut = shares * piece  # tokens, since each share's end may cut one piece in two
    return Absorption(tile, group, piece, shares, min(shape.tokens, cut), 2 * cut)


def _expansion(target: Target, spec: LatentSpec, shape: Shape) -> Expansion:
    """A long context takes the heads in turns, as long as each turn still fills the device."""
    tile = latent_tiles.expanded(target)
    if shape.decode or shape.tokens < MIN_EXPANDED:
        return Expansion(tile, 0, 0, 0)
    # The worker reserves four absorbed queries for each token and head. Three become workspace.
    numbers = 3 * shape.tokens * spec.heads * (spec.latent_size + spec.rope_size)
    blocks = numbers // (spec.key_size + spec.rope_size + spec.value_size) // BLOCK_SIZE
    fewest = min(max(1, 2 * target.processors * tile.rows // shape.tokens), spec.heads)
    wanted = (shape.context + 2 * shape.tokens) // BLOCK_SIZE
    room = max(1, blocks // spec.heads, min(wanted, blocks // fewest))
    turns = -(-spec.heads // max(1, blocks // room))
    items = shape.tokens // tile.rows + min(shape.requests, shape.tokens // MIN_EXPANDED)
    return Expansion(tile, -(-spec.heads // turns), room * BLOCK_SIZE, items)


def plan(division: Division, host: Layout[Ints], out: Ints) -> None:
    counts = np.diff(host.query_starts)
    if division.expansion.capacity:
        counts -= _plan_expanded(division, host, counts, out)
    tokens = np.flatnonzero(counts.repeat(np.diff(host.query_starts))).astype(np.int32)
    _write_counted(out[division.lists.tokens], tokens)
    _plan_absorbed(division, host, counts, out)


def _write(place: Ints, *columns: Ints) -> None:
    rows = np.array(columns).T.ravel()
    place[: rows.size], place[rows.size :] = rows, 0


def _write_counted(place: Ints, *columns: Ints) -> None:
    place[0] = len(columns[0])
    _write(place[1:], *columns)


def _plan_expanded(division: Division, host: Layout[Ints], counts: Ints, out: Ints) -> Ints:
    """Returns the counts that it takes: first the largest, since those requests gain the most."""
    expansion, lists = division.expansion, division.lists
    blocks, room = -(-host.lengths // BLOCK_SIZE), expansion.capacity // BLOCK_SIZE
    order = np.argsort(-counts, kind="stable")
    order = order[(counts[order] >= MIN_EXPANDED) & (blocks[order] <= room)]
    taken = np.isin(np.arange(len(counts)), order[blocks[order].cumsum() <= room])
    blocks, counts = blocks * taken, counts * taken
    owner, index = spread_out(blocks)
    _write_counted(out[lists.blocks], owner, index, host.lengths[owner] - index * BLOCK_SIZE)

    requests, first, count, position = pieces_of(host, counts, expansion.tile.rows)
    items = np.array([(blocks.cumsum() - blocks)[requests] * BLOCK_SIZE, first, count, position])
    _write(out[lists.expanded], *items[:, np.argsort(-position, kind="stable")])  # longest first
    return counts


def _line_up(tiles: Ints, overhead: int, num_shares: int) -> tuple[Ints, int]:
    """Lays all pieces' tiles in one line. Returns where each begins, and the length of a share.

    A processor holds only one program, so whole pieces would leave it idle in the last wave. But
    a program's reads stall between two pieces, so each begins a share if that costs a tile at most.
    """
    ends = (tiles + overhead).cumsum()
    shortest = max(2 * overhead, -(-int(ends.max(initial=0)) // num_shares))
    for span in shortest, shortest + 1:
        shares = -(-tiles // span)
        if shares.sum() <= num_shares:
            return (shares.cumsum() - shares) * span, span
    return ends - tiles, shortest


def _plan_absorbed(division: Division, host: Layout[Ints], counts: Ints, out: Ints) -> None:
    absorption, lists = division.absorption, division.lists
    requests, first, count, position = pieces_of(host, counts, absorption.piece)
    size, tiles = absorption.tile.tokens, -(-(position + count) // absorption.tile.tokens)
    overhead = -(-2 * absorption.tile.rows // size)  # for a piece's queries and results
    begins, span = _line_up(tiles, overhead, absorption.num_shares)
    splits = (begins + tiles - 1) // span - begins // span + 1
    parts = np.where(splits > 1, splits, 0)
    first_parts = (parts * count).cumsum() - parts * count

    owner, index = spread_out(splits)
    shares = begins[owner] // span + index
    offset = (shares * span - begins[owner]) * size
    pieces = np.array([requests, first, count, position])[:, owner]
    stretches = np.maximum(offset, 0), np.minimum(offset + span * size, pieces[2] + pieces[3])
    _write(out[lists.absorbed], *pieces, *stretches, first_parts[owner] + index, parts[owner])
    out[lists.shares] = shares.searchsorted(np.arange(absorption.num_shares + 1))

    owner, index = spread_out(count * (parts > 0))
    merged = first[owner] + index, first_parts[owner] + index * parts[owner], parts[owner]
    _write(out[lists.merges], *merged)
