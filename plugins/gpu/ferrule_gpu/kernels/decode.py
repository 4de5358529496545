"""Attention for requests with one new token, bound by reading the cache.

A program takes one KV head of one item: a stretch of one request's cached tokens. A request with
several items, or with a shared prefix, leaves parts for `merge`.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels import heads, overlap
from ferrule_gpu.kernels.cache_codes import as_queries, narrow, widen
from ferrule_gpu.kernels.heads import NOTHING, padded
from ferrule_gpu.kernels.overlap import release_if, wait

ITEM = tl.constexpr(6)
"""Words: request (negative for no item), token, position, start, end, part (negative for none)."""
MERGE = tl.constexpr(3)
"""Words: token, first part, number of parts (zero for no item)."""


@triton.jit
def load_tokens(
    caches, table, head, start, end, KV_HEADS: tl.constexpr, D: tl.constexpr, BT: tl.constexpr
):
    row = heads.find_row(table, start, head, KV_HEADS)
    live = start + tl.arange(0, BT) < end
    return heads.load_tile(caches[0], row, live, D), heads.load_tile(caches[1], row, live, D)


@triton.jit
def attend(state, q, k, v, start, oldest, end, scale, SLOPE: tl.constexpr, TALL: tl.constexpr):
    k, v = widen(k), widen(v)
    scores = tl.trans(tl.dot(k, tl.trans(q))) if TALL else tl.dot(q, tl.trans(k))
    at = start + tl.arange(0, k.shape[0])[None, :]
    scores = tl.where((at >= oldest) & (at < end), heads.capped(scores, SLOPE), -float("inf"))
    return heads.absorb(state, scores, v, scale, TALL)


@triton.jit(
    do_not_specialize=["table_width", "window", "beside", "release", "prefetch_tiles"],
    do_not_specialize_on_alignment=["Items"],
)
def decode(
    QKV,
    QNorm,
    KNorm,
    Sinks,
    Scales,
    Rope,
    Keys,
    Values,
    Table,
    Items,
    Out,
    Parts,
    table_width,
    window,
    scale,
    eps,
    beside,
    release,
    prefetch_tiles,
    CHUNK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    NORM: tl.constexpr,
    SLOPE: tl.constexpr,
    BT: tl.constexpr,
    TALL: tl.constexpr,
    EARLY: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """The norms, RoPE and the cache write too. The item that reaches the new token stores it.

    TALL makes K and V the left operands. EARLY loads the first tile before the wait.

    `beside` says that the previous kernel is `prefill`, whose output this one does not read, and
    which let it start only once QKV was ready. So the two run side by side.
    """
    head, item = tl.program_id(0) % KV_HEADS, Items + tl.program_id(0) // KV_HEADS * ITEM
    request, token, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    start, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if request < 0:
        if tl.program_id(0) == 0:
            wait(PDL)
        return
    release_if(release == overlap.AT_START, PDL)
    caches, table = (Keys, Values), Table + request * table_width
    oldest = tl.maximum(position + 1 - window, 0) if CHUNK is None else position // CHUNK * CHUNK
    start = tl.multiple_of(tl.maximum(start, oldest // BT * BT), BT)
    if EARLY:
        early_k, early_v = load_tokens(caches, table, head, start, end, KV_HEADS, D, BT)
    if PDL:
        ROW_BYTES: tl.constexpr = D * Keys.dtype.element_ty.primitive_bitwidth // 8
        at = start + (EARLY + tl.arange(0, THREADS)) * BT
        wanted = (at < end) & (tl.arange(0, THREADS) < prefetch_tiles)
        row = heads.find_row(table, tl.where(wanted, at, 0), head, KV_HEADS)
        num_bytes = tl.where(wanted, tl.minimum(end - at, BT) * ROW_BYTES, 0)
        overlap.prefetch(Keys + row.to(tl.int64) * D, num_bytes, PDL)
        overlap.prefetch(Values + row.to(tl.int64) * D, num_bytes, PDL)
    angles = heads.load_halves(Rope + position * D, D)
    q_norm, k_norm = heads.load_norm(QNorm, D), heads.load_norm(KNorm, D)
    k_scales = heads.load_scales(Scales, head, D)
    v_scales = heads.load_scales(Scales, KV_HEADS + head, D)
    new_row = heads.find_row(table, position, head, KV_HEADS)
    ROWS: tl.constexpr = max(padded(GROUP), 8 if TALL else 16)
    if Sinks is not None:
        sinks = tl.load(Sinks + head * GROUP + tl.minimum(tl.arange(0, ROWS), GROUP - 1))
    if beside == 0:
        wait(PDL)
    release_if(release == overlap.AFTER_WAIT, PDL)

    g, d = tl.arange(0, ROWS), tl.arange(0, padded(D))[None, :]
    query_head = head * GROUP + tl.minimum(g, GROUP - 1)
    source = QKV + token.to(tl.int64) * ((GROUP + 2) * KV_HEADS * D)
    key = source + (GROUP * KV_HEADS + head) * D
    new_v = tl.load(key + KV_HEADS * D + d, mask=d < D, other=0.0, cache_modifier=".cg")
    q = heads.rotate(source + query_head[:, None] * D, angles, q_norm, eps, D, NORM)
    q = as_queries(q, k_scales, Keys)
    new_k = narrow(heads.rotate(key, angles, k_norm, eps, D, NORM), k_scales, Keys)
    new_v = narrow(new_v, v_scales, Values)
    newest = end == position
    tl.store(Keys + new_row.to(tl.int64) * D + d, new_k, mask=newest & (d < D))
    tl.store(Values + new_row.to(tl.int64) * D + d, new_v, mask=newest & (d < D))

    # The softmax starts from the new token, which so needs no trip through the cache.
    new_k, new_v = widen(new_k), widen(new_v)
    own_score = heads.capped(tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1), SLOPE) * scale
    total = tl.zeros((ROWS,), tl.float32) + newest.to(tl.float32)
    state = (total[:, None] * new_v.to(tl.float32), tl.where(newest, own_score, NOTHING), total)
    if EARLY:
        state = attend(state, q, early_k, early_v, start, oldest, end, scale, SLOPE, TALL)
    for first in tl.range(start + EARLY * BT, end, BT, num_stages=STAGES):
        k, v = load_tokens(caches, table, head, first, end, KV_HEADS, D, BT)
        state = attend(state, q, k, v, first, oldest, end, scale, SLOPE, TALL)
    release_if(release == overlap.AFTER_LOOP, PDL)

    state = (state[0] * v_scales, state[1], state[2])
    if Sinks is not None:
        state = heads.absorb_sinks(state, sinks, newest)
    if part < 0:
        out = Out + (token.to(tl.int64) * (KV_HEADS * GROUP) + query_head[:, None]) * D + d
        tl.store(out, state[0] / state[2][:, None], mask=(g < GROUP)[:, None] & (d < D))
    else:
        heads.store_part(Parts, part * (KV_HEADS * GROUP) + query_head, state, g < GROUP, D)
    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit(do_not_specialize_on_alignment=["Items"])
def merge(
    Parts,
    Items,
    Out,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Joins a token's parts for RUNS runs of RUN elements of its output, one run to a thread."""
    release_if(True, PDL)
    item = Items + tl.program_id(0) * MERGE
    token, first, count = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    start = (tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]) * RUN
    head, element = start // D, start + tl.arange(0, RUN)[None, :]
    sums, total = tl.zeros((RUNS, RUN), tl.float32), tl.zeros((RUNS, 1), tl.float32)
    live, peak = head < HEADS, total + NOTHING
    wait(PDL)
    for done in range(0, count, AT_ONCE):
        logs, means, new_peak = (), (), peak
        for i in tl.static_range(AT_ONCE):
            part = Parts + (first + done + i).to(tl.int64) * (HEADS * (D + 16)) + head * 16
            wanted = live & (done + i < count)
            logs += (tl.load(part + (head + 1) * D, mask=wanted, other=NOTHING),)
            means += (tl.load(part + element, mask=wanted, other=0.0),)
        for i in tl.static_range(AT_ONCE):
            new_peak = tl.maximum(new_peak, logs[i])
        decay, peak = tl.exp2(peak - new_peak), new_peak
        sums, total = sums * decay, total * decay
        for i in tl.static_range(AT_ONCE):
            weight = tl.exp2(logs[i] - peak)
            sums, total = sums + weight * means[i], total + weight
    tl.store(
        Out + token.to(tl.int64) * (HEADS * D) + element, sums / total, mask=live & (count > 0)
    )
