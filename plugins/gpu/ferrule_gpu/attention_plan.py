"""Shares out a step's attention among programs: lists of items, made on the host once a step."""

import functools
from typing import NamedTuple

import numpy as np

from ferrule.backend import Ints, Layout, Shape
from ferrule_gpu import attention_tiles
from ferrule_gpu.attention_tiles import LONG_CONTEXT, DecodeTile, Heads, PrefillTile
from ferrule_gpu.kernels import decode, prefill
from ferrule_gpu.kernels.heads import PAGE
from ferrule_gpu.launcher import Target

BLOCK_SIZE: int = PAGE.value
MAX_PREFIX_PARTS = 8
_MAX_SPLITS = 64
_MIN_PROMPT_BLOCKS = 4


class Division(NamedTuple):
    """What follows from a step's shape alone: tiles, grids, and the places of the plan's lists."""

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
def divide(target: Target, heads: Heads, shape: Shape, large_rows: int = 128) -> Division:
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
    return Division(
        single, many, piece, max_splits, spread, decodes, merges, prefills, parts, *places
    )


def plan(division: Division, heads: Heads, shape: Shape, host: Layout[Ints], out: Ints) -> None:
    shared = prefix_parts = np.zeros(shape.requests, np.int32)
    singles, items = np.arange(shape.requests, dtype=np.int32), np.empty(0, np.int32)
    merges = out[division.merges].reshape(-1, decode.MERGE.value)
    merges[:, 2] = 0
    if shape.shared_prefix:
        groups = _groups(host)
        shared, prefix_parts, items = _plan_prefixes(division, groups, shape.requests)
    elif not shape.decode:
        counts = np.diff(host.query_starts)
        apart = (counts == 1) & (division.num_decodes > 0)
        singles, items = singles[apart], _plan_prompts(division, host, counts * ~apart)
        if division.prompt_programs:
            items = _split_prompts(division, items, merges)
    listed = out[division.prefills]
    listed[0] = len(items)
    listed[1 : 1 + items.size] = items.ravel()
    if division.num_decodes:
        first_parts = _plan_singles(division, heads, host, singles, shared, prefix_parts, out)
        if shape.shared_prefix and groups:
            members = np.concatenate([group.members for group in groups])
            table = out[division.members].reshape(-1, prefill.MEMBER.value)[: len(members)]
            table[:, 0], table[:, 1] = members, first_parts[members]


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` items of each owner i: every item's owner, and its index within it."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]


def _plan_prompts(division: Division, host: Layout[Ints], counts: Ints) -> Ints:
    requests, index = _spread(-(-counts // division.piece))
    first = host.query_starts[requests] + index * division.piece
    count = np.minimum(division.piece, host.query_starts[requests + 1] - first)
    end, zero = host.positions[first] + count, np.zeros_like(first)
    longest_first = np.argsort(-end, kind="stable")
    return np.array([requests, first, count, zero, end, zero, zero]).T[longest_first]


def _split_prompts(division: Division, items: Ints, merges: Ints) -> Ints:
    """Shares out the long contexts of a few pieces. They take the last parts and merges."""
    _, first, count, _, end, _, _ = items.T
    blocks = -(-end // BLOCK_SIZE)
    share = max(_MIN_PROMPT_BLOCKS, -(-int(blocks.sum()) // division.prompt_programs))
    splits, spans = _split(blocks, share, _MAX_SPLITS)
    parts = np.where(splits > 1, splits, 0)
    first_parts = division.num_parts - (parts * count).cumsum()

    owner, index = _spread(count * (parts > 0))
    merged = first[owner] + index, first_parts[owner] + index * parts[owner], parts[owner]
    merges[len(merges) - len(owner) :] = np.array(merged).T

    owner, index = _spread(splits)
    starts = index * spans[owner] * BLOCK_SIZE
    ends = np.minimum(starts + spans[owner] * BLOCK_SIZE, end[owner])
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
    shared: Ints,
    prefix_parts: Ints,
    out: Ints,
) -> Ints:
    """Splits by tokens rather than by request, so that one long request holds up no step.

    Returns the first part of each request.
    """
    size = division.decode.tokens
    tokens, positions = host.query_starts[requests], host.lengths[requests] - 1
    shared, prefix_parts = shared[requests], prefix_parts[requests]
    tiles = np.maximum(1, (positions - shared + (size - 1)) // size)
    share = max(1, -(-int(tiles.sum()) // max(1, division.decode.programs // heads.kv_heads)))
    splits, spans = _split(tiles, share, division.max_splits)
    parts = splits + prefix_parts
    parts[parts == 1] = 0
    first_parts = parts.cumsum() - parts

    owner, index = _spread(splits)
    starts = shared[owner] + index * spans[owner] * size
    ends = np.minimum(starts + spans[owner] * size, positions[owner])
    part = np.where(parts > 0, first_parts + prefix_parts, -1)[owner] + index
    items = np.array([requests[owner], tokens[owner], positions[owner], starts, ends, part]).T
    table = out[division.decodes].reshape(-1, decode.ITEM.value)
    table[: len(items)] = items[np.argsort(starts - ends, kind="stable")]  # the longest first
    table[len(items) :, 0] = -1

    merged = np.array([tokens, first_parts, parts]).T[parts > 0]
    out[division.merges][: merged.size] = merged.ravel()
    return first_parts


class _Group(NamedTuple):
    members: Ints
    blocks: int
    """How many leading blocks they all have in common, and have filled."""


def _groups(host: Layout[Ints]) -> list[_Group]:
    """The requests that begin with the same block."""
    filled = (host.lengths - 1) // BLOCK_SIZE
    firsts = np.where(filled > 0, host.block_table[:, 0], -1)
    blocks, counts = np.unique(firsts, return_counts=True)
    groups = []
    for block in blocks[(counts > 1) & (blocks >= 0)]:
        members = (firsts == block).nonzero()[0]
        table = host.block_table[members, : filled[members].min()]
        groups.append(_Group(members, int((table == table[0]).all(axis=0).cumprod().sum())))
    return groups


def _plan_prefixes(
    division: Division, groups: list[_Group], num_requests: int
) -> tuple[Ints, Ints, Ints]:
    """Returns each request's shared tokens, the number of parts that they leave, and the items."""
    shared, parts = np.zeros((2, num_requests), np.int32)
    work = sum(-(-len(group.members) // division.piece) * group.blocks for group in groups)
    share = -(-work // max(1, division.num_prefills - 1))
    items, first = [], 0
    for members, blocks in groups:
        span = -(-blocks // min(-(-blocks // share), MAX_PREFIX_PARTS)) * BLOCK_SIZE
        starts = range(0, blocks * BLOCK_SIZE, span)
        shared[members], parts[members] = starts.stop, len(starts)
        for offset in range(0, len(members), division.piece):
            count = min(division.piece, len(members) - offset)
            for part, start in enumerate(starts):
                end = min(start + span, starts.stop)
                items.append((members[0], first + offset, count, start, end, part, 0))
        first += len(members)
    return shared, parts, np.array(items, np.int32)
