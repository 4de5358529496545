"""Attention for many queries over the same cached tokens, bound by arithmetic.

A program takes one KV head of one item: up to BM // GROUP tokens, with all their query heads,
against a stretch of one request's blocks. The tokens are a piece of that request's prompt, or
else the new tokens of several requests that share the blocks.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels import heads
from ferrule_gpu.kernels.cache_codes import as_queries, widen
from ferrule_gpu.kernels.heads import NOTHING, padded
from ferrule_gpu.kernels.overlap import release_if, wait

ITEM = tl.constexpr(7)
"""Words: request, first token or member, count, start, end, part, parts.

A member's `part` counts from its own first. A prompt's tokens have `parts` each, in a row from
the first token's, or else none.
"""
MEMBER = tl.constexpr(2)
"""Words: token, first part."""


@triton.jit
def load_whole(Cache, Copier, row, D: tl.constexpr, BT: tl.constexpr):
    if Copier is None:
        return heads.load_tile(Cache, row, tl.full((BT,), True, tl.int1), D)
    else:
        return Copier.load([row, 0])


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["Items", "Members"])
def prefill(
    QKV,
    QNorm,
    Sinks,
    Scales,
    Rope,
    Keys,
    Values,
    KeyCopier,
    ValueCopier,
    Table,
    Positions,
    Items,
    Members,
    Out,
    Parts,
    table_width,
    scale,
    eps,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    NORM: tl.constexpr,
    SLOPE: tl.constexpr,
    BM: tl.constexpr,
    BT: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Items begins with their number. None starts in a block that its request has given back."""
    BOUNDED: tl.constexpr = WINDOW is not None or CHUNK is not None
    head, num_items = tl.program_id(0) % KV_HEADS, tl.load(Items)
    if (tl.program_id(0) == 0) & (num_items == 0):
        wait(PDL)
    for index in range(tl.program_id(0) // KV_HEADS, num_items, tl.num_programs(0) // KV_HEADS):
        item = Items + 1 + index * ITEM
        table, first, count = (
            Table + tl.load(item) * table_width,
            tl.load(item + 1),
            tl.load(item + 2),
        )
        start, end = tl.load(item + 3), tl.load(item + 4)
        m, d = tl.arange(0, BM), tl.arange(0, padded(D))[None, :]
        live, query_head = m < count * GROUP, head * GROUP + m % GROUP
        member = first + tl.minimum(m // GROUP, count - 1)
        token = member if Members is None else tl.load(Members + member * MEMBER)
        position = tl.load(Positions + token)
        source = QKV + token.to(tl.int64) * ((GROUP + 2) * KV_HEADS * D) + query_head * D
        angles = heads.load_halves(Rope + position[:, None] * D, D)
        weights = heads.load_norm(QNorm, D)
        k_scales = heads.load_scales(Scales, head, D)
        wait(PDL)
        # No sooner, since the decode kernel reads the cache ahead of its own wait.
        release_if(True, PDL)
        q = as_queries(heads.rotate(source[:, None], angles, weights, eps, D, NORM), k_scales, Keys)

        state = (
            tl.zeros((BM, padded(D)), tl.float32),
            tl.full((BM,), NOTHING, tl.float32),
            tl.zeros((BM,), tl.float32),
        )
        # From `inner` to `edge` every query sees every key. The tiles on either side need masks.
        edge = tl.maximum(start, (end - count + 1) // BT * BT) if Members is None else end
        inner = start
        if BOUNDED:
            oldest = position // CHUNK * CHUNK if WINDOW is None else position + 1 - WINDOW
            inner = tl.minimum(tl.cdiv(tl.maximum(tl.max(oldest), start), BT) * BT, edge)
        for at in tl.range(inner, edge, BT, num_stages=STAGES):
            row = heads.find_row(table, at, head, KV_HEADS)
            k = load_whole(Keys, KeyCopier, row, D, BT)
            v = load_whole(Values, ValueCopier, row, D, BT)
            scores = heads.capped(tl.dot(q, tl.trans(widen(k))), SLOPE)
            state = heads.absorb(state, scores, widen(v), scale, False)
        if Members is None or BOUNDED:
            for i in tl.range(edge - (inner - start), end, BT, num_stages=STAGES if BOUNDED else 1):
                at = tl.where(i < edge, i - (edge - inner), i) if BOUNDED else i
                row = heads.find_row(table, at, head, KV_HEADS)
                keys = at + tl.arange(0, BT)
                k = heads.load_tile(Keys, row, keys < end, D)
                v = heads.load_tile(Values, row, keys < end, D)
                seen = keys[None, :] <= position[:, None]
                if BOUNDED:
                    seen &= keys[None, :] >= oldest[:, None]
                scores = heads.capped(tl.dot(q, tl.trans(widen(k))), SLOPE)
                scores = tl.where(seen, scores, -float("inf"))
                state = heads.absorb(state, scores, widen(v), scale, False)

        state = (state[0] * heads.load_scales(Scales, KV_HEADS + head, D), state[1], state[2])
        if Sinks is not None:
            last = (start <= position) & (position < end)
            state = heads.absorb_sinks(state, tl.load(Sinks + query_head), last)
        part, parts = tl.load(item + 5), tl.load(item + 6)
        if Members is None and parts == 0:
            out = Out + ((token.to(tl.int64) * (KV_HEADS * GROUP) + query_head) * D)[:, None] + d
            tl.store(out, state[0] / state[2][:, None], mask=live[:, None] & (d < D))
        else:
            if Members is None:
                own = part + (member - first) * parts
            else:
                own = part + tl.load(Members + member * MEMBER + 1)
            heads.store_part(Parts, own * (KV_HEADS * GROUP) + query_head, state, live, D)
