"""Which rows an expert multiplies.

A pair is one choice of one token, numbered as in Ids, which is [tokens, TOP]. A group is up to BM
pairs that have the same expert. There are as many groups as the worst case needs, so some are
empty. Down reads all this before its wait, and therefore past L1, which could be stale.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels.heads import padded
from ferrule_gpu.kernels.overlap import release_if, wait

ABSENT = tl.constexpr(1 << 30)
"""Above every pair and every expert."""


@triton.jit
def load_choices(Ids, first, tokens, TOP: tl.constexpr, BT: tl.constexpr):
    """The pairs of BT tokens from `first` on, a token to a row, and their experts."""
    token, choice = first + tl.arange(0, BT)[:, None], tl.arange(0, padded(TOP))[None, :]
    pairs, exists = token * TOP + choice, (token < tokens) & (choice < TOP)
    return pairs, tl.load(Ids + pairs, mask=exists, other=ABSENT, cache_modifier=".cg")


@triton.jit
def pairs_with(expert, Ids, first, tokens, TOP: tl.constexpr, BT: tl.constexpr):
    """For each of those tokens, its pair that has this expert, or ABSENT."""
    pairs, ids = load_choices(Ids, first, tokens, TOP, BT)
    return tl.min(tl.where(ids == expert, pairs, ABSENT), 1)


@triton.jit(do_not_specialize=["tokens", "size"])
def sort(
    Ids, Groups, Members, tokens, size, TOP: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr
):
    """A program writes one expert's Groups, as (expert, pairs left), and their `size` Members each.

    They begin at `expert + pairs of lower experts // size`. That leaves room for any count, and
    a program can work it out alone.
    """
    release_if(True, PDL)
    wait(PDL)
    expert = tl.program_id(0)
    lower, own = tl.zeros((BT, padded(TOP)), tl.int32), tl.zeros((BT, padded(TOP)), tl.int32)
    for start in range(0, tokens, BT):
        ids = load_choices(Ids, start, tokens, TOP, BT)[1]
        lower += (ids < expert).to(tl.int32)
        own += (ids == expert).to(tl.int32)
    before, count = tl.sum(lower), tl.sum(own)
    first = expert + before // size
    for group in range(first, expert + 1 + (before + count) // size):
        tl.store(Groups + 2 * group, expert)
        tl.store(Groups + 2 * group + 1, count - (group - first) * size)

    written = first * size
    for start in range(0, tokens, BT):
        pairs = pairs_with(expert, Ids, start, tokens, TOP, BT)
        found = (pairs != ABSENT).to(tl.int32)
        tl.store(Members + written + tl.cumsum(found) - 1, pairs, mask=pairs != ABSENT)
        written += tl.sum(found)


@triton.jit
def find_group(group, Ids, Groups, Members, tokens, TOP: tl.constexpr, BM: tl.constexpr):
    """Whether it has any pair, its expert, its [BM] pairs, and which of those exist.

    Up to BM tokens need no sort. Each has a row, and an expert's first pair names its group.
    """
    if Groups is None:
        expert = tl.load(Ids + group, cache_modifier=".cg")
        pairs = pairs_with(expert, Ids, 0, tokens, TOP, BM)
        return tl.min(pairs) == group, expert, pairs, pairs != ABSENT
    else:
        expert = tl.load(Groups + 2 * group, cache_modifier=".cg")
        left = tl.load(Groups + 2 * group + 1, cache_modifier=".cg")
        pairs = tl.load(Members + group * BM + tl.arange(0, BM), cache_modifier=".cg")
        return left > 0, expert, pairs, tl.arange(0, BM) < left
