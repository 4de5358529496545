"""Shares out a step's attention among programs: lists of items, made on the host once a step."""

import functools
from typing import NamedTuple

import numpy as np

from ferrule.backend import Ints, Layout, Reach, Shape
from ferrule_gpu import attention_tiles
from ferrule_gpu.attention_tiles import LONG_CONTEXT, DecodeTile, Heads, PrefillTile
from ferrule_gpu.kernels import decode, prefill
from ferrule_gpu.kernels.heads import PAGE
from ferrule_gpu.launcher import Target

BLOCK_SIZE: int = PAGE.value
MAX_PREFIX_PARTS = 8
_MAX_SPLITS = 64
_MIN_PROMPT_BLOCKS = 4
_UNBOUNDED = Reach()


def narrowed(shape: Shape, reach: Reach) -> Shape:
    """The step as the tile rules should see it. A reach of a block or two is not shared."""
    if (tokens := reach.window or reach.chunk) is None:
        return shape
    shared = shape.shared_prefix and tokens > 2 * BLOCK_SIZE
    return shape._replace(context=min(shape.context, tokens), shared_prefix=shared)


class Division(NamedTuple):
    """What follows from a step's shape alone: tiles, grids, and the places of the plan's lists."""

    reach: Reach
    shared_prefix: bool
    decode: DecodeTile
    prefill: PrefillTile
    piece: int
    """Tokens in a prefill item."""
    max_splits: int
    prompt_programs: int
    """Pieces of prompts are split until there are about this many items. Zero if they never are."""
    num_decodes: int
    num_merges: int
    num_prefills: int
    """Items that the grid takes at once. Programs come back for any more."""
    num_parts: int
    decodes: slice
    merges: slice
    members: slice
    prefills: slice


@functools.lru_cache(4096)
def divide(
    target: Target, heads: Heads, shape: Shape, large_rows: int = 128, reach: Reach = _UNBOUNDED
) -> Division:
    shape = narrowed(shape, reach)
    single = attention_tiles.decode(target, heads, shape)
    many = attention_tiles.prefill(target, heads, shape, large_rows)
    piece, requests = many.rows // heads.group, shape.requests
    extra = max(1, single.programs // heads.kv_heads)
    max_splits = min(_MAX_SPLITS, extra, -(-shape.context // single.tokens))
    decodes = min(requests + extra, requests * max_splits) if shape.decode or requests > 1 else 0
    merges = min(requests, extra, decodes) if max_splits > 1 else 0
    parts, members, prefills, listed, spread = 2 * extra, 0, 0, 0, 0
    if shape.shared_prefix:
        merges, members, parts = requests, requests, decodes + requests * MAX_PREFIX_PARTS
        # Where kernels can overlap, the requests' own tokens get half of the processors.
        processors = target.processors // (2 if target.dependent_launch else 1)
        prefills, listed = processors // heads.kv_heads + 1, requests * MAX_PREFIX_PARTS
    elif not shape.decode:
        if many.rows < large_rows and shape.context > LONG_CONTEXT:
            spread = max(1, 2 * target.processors // heads.kv_heads)
            merges += min(shape.tokens, spread * piece)
            parts += min(shape.tokens * _MAX_SPLITS, 2 * spread * piece)
        listed = shape.tokens // piece + requests + spread
        prefills = shape.tokens // piece + min(requests, 16) + spread
    sizes = [
        decodes * decode.ITEM.value,
        merges * decode.MERGE.value,
        members * prefill.MEMBER.value,
        1 + listed * prefill.ITEM.value,
    ]
    ends = np.cumsum([0, *sizes]).tolist()
    places = map(slice, ends, ends[1:])
    counts = piece, max_splits, spread, decodes, merges, prefills, parts
    return Division(reach, shape.shared_prefix, single, many, *counts, *places)


def plan(division: Division, heads: Heads, shape: Shape, host: Layout[Ints], out: Ints) -> None:
    singles, items = np.arange(shape.requests, dtype=np.int32), np.empty(0, np.int32)
    merges = out[division.merges].reshape(-1, decode.MERGE.value)
    merges[:, 2] = 0
    if not shape.decode:
        counts = host.query_starts[1:] - host.query_starts[:-1]
        apart = (counts == 1) & (division.num_decodes > 0)
        singles, items = singles[apart], _plan_prompts(division, host, counts * ~apart)
        if division.prompt_programs:
            items = _split_prompts(division, items, merges)
    if division.num_decodes:
        oldest = division.reach.oldest(host.lengths - 1)
        prefix_parts = np.zeros(shape.requests, np.int32)
        groups = _groups(host, oldest // BLOCK_SIZE) if division.shared_prefix else []
        if groups:
            items = _plan_prefixes(division, groups, oldest, prefix_parts)
        first_parts = _plan_singles(division, heads, host, singles, oldest, prefix_parts, out)
        if groups:
            members = np.concatenate([group.members for group in groups])
            table = out[division.members].reshape(-1, prefill.MEMBER.value)[: len(members)]
            table[:, 0], table[:, 1] = members, first_parts[members]
    listed = out[division.prefills]
    listed[0] = len(items)
    listed[1 : 1 + items.size] = items.ravel()


def spread_out(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` items of each owner i: every item's owner, and its index within it."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]


def pieces_of(host: Layout[Ints], counts: Ints, size: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Each piece's request, first token, number of tokens and first position."""
    requests, index = spread_out(-(-counts // size))
    first = host.query_starts[requests] + index * size
    return requests, first, np.minimum(size, counts[requests] - index * size), host.positions[first]


def _plan_prompts(division: Division, host: Layout[Ints], counts: Ints) -> Ints:
    requests, first, count, position = pieces_of(host, counts, division.piece)
    size = division.prefill.tokens
    start, end = division.reach.oldest(position) // size * size, position + count
    zero = np.zeros(len(first), np.int32)
    longest_first = (start - end).argsort(kind="stable")
    return np.array([requests, first, count, start, end, zero, zero]).T[longest_first]


def _split_prompts(division: Division, items: Ints, merges: Ints) -> Ints:
    """Shares out the long contexts of a few pieces. They take the last parts and merges."""
    _, first, count, start, end, _, _ = items.T
    blocks = -((start - end) // BLOCK_SIZE)
    share = max(_MIN_PROMPT_BLOCKS, -(-int(blocks.sum()) // division.prompt_programs))
    splits, spans = _split(blocks, share, _MAX_SPLITS)
    parts = np.where(splits > 1, splits, 0)
    first_parts = division.num_parts - (parts * count).cumsum()

    owner, index = spread_out(count * (parts > 0))
    merged = first[owner] + index, first_parts[owner] + index * parts[owner], parts[owner]
    merges[len(merges) - len(owner) :] = np.array(merged).T

    owner, index = spread_out(splits)
    span = spans[owner] * BLOCK_SIZE
    starts = start[owner] + index * span
    ends = np.minimum(starts + span, end[owner])
    return np.array([*items[owner, :3].T, starts, ends, first_parts[owner] + index, parts[owner]]).T


def _split(sizes: Ints, share: int, most: int) -> tuple[Ints, Ints]:
    """Into how many spans each size is cut, of about `share` at most, and how long they are."""
    spans = -(-sizes // np.minimum(-(-sizes // share), most))
    return -(-sizes // spans), spans


def _plan_singles(
    division: Division,
    heads: Heads,
    host: Layout[Ints],
    requests: Ints,
    oldest: Ints,
    prefix_parts: Ints,
    out: Ints,
) -> Ints:
    """Splits by tokens rather than by request, so that one long request holds up no step.

    Each has the tiles from that of its `oldest` token on. Returns the first part of each.
    """
    size = division.decode.tokens
    tokens, positions = host.query_starts[requests], host.lengths[requests] - 1
    origins, prefix_parts = oldest[requests] // size * size, prefix_parts[requests]
    tiles = np.maximum(1, (positions - origins + (size - 1)) // size)
    share = max(1, -(-int(tiles.sum()) // max(1, division.decode.programs // heads.kv_heads)))
    splits, spans = _split(tiles, share, division.max_splits)
    parts = splits + prefix_parts
    parts[parts == 1] = 0
    first_parts, parted = parts.cumsum() - parts, parts > 0

    owner, index = spread_out(splits)
    span, position = spans[owner] * size, positions[owner]
    starts = origins[owner] + index * span
    ends = np.minimum(starts + span, position)
    part = np.where(parted, first_parts + prefix_parts, -1)[owner] + index
    items = np.array([requests[owner], tokens[owner], position, starts, ends, part]).T
    table = out[division.decodes].reshape(-1, decode.ITEM.value)
    table[: len(items)] = items[(starts - ends).argsort(kind="stable")]  # the longest first
    table[len(items) :, 0] = -1

    merged = np.array([tokens, first_parts, parts]).T[parted]
    out[division.merges][: merged.size] = merged.ravel()
    return first_parts


class _Group(NamedTuple):
    members: Ints
    oldest: int
    blocks: int
    """How many blocks from the oldest on they all have in common, and have filled."""


def _groups(host: Layout[Ints], oldest: Ints) -> list[_Group]:
    """The requests whose reach begins in the same block.

    Earlier entries say nothing: they may be equal in this table, and differ in another layer's.
    """
    filled = (host.lengths - 1) // BLOCK_SIZE
    firsts = np.where(filled > oldest, host.block_table[np.arange(len(oldest)), oldest], -1)
    blocks, counts = np.unique(firsts, return_counts=True)
    groups = []
    for block in blocks[(counts > 1) & (blocks >= 0)]:
        members = (firsts == block).nonzero()[0]
        first = int(oldest[members[0]])
        table = host.block_table[members, first : filled[members].min()]
        groups.append(_Group(members, first, int((table == table[0]).all(axis=0).cumprod().sum())))
    return groups


def _plan_prefixes(division: Division, groups: list[_Group], own: Ints, parts: Ints) -> Ints:
    """Sets where each member's own tokens start, and how many parts the shared ones leave."""
    work = sum(-(-len(group.members) // division.piece) * group.blocks for group in groups)
    share = -(-work // max(1, division.num_prefills - 1))
    items, first = [], 0
    for members, oldest, blocks in groups:
        span = -(-blocks // min(-(-blocks // share), MAX_PREFIX_PARTS)) * BLOCK_SIZE
        starts = range(oldest * BLOCK_SIZE, (oldest + blocks) * BLOCK_SIZE, span)
        own[members], parts[members] = starts.stop, len(starts)
        for offset in range(0, len(members), division.piece):
            count = min(division.piece, len(members) - offset)
            for part, start in enumerate(starts):
                end = min(start + span, starts.stop)
                items.append((members[0], first + offset, count, start, end, part, 0))
        first += len(members)
    return np.array(items, np.int32)
