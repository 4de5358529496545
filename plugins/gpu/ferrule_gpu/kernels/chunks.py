"""A recurrent layer for requests with several new tokens, C at a time on the matrix units.

Let M be the matrix before a chunk, g[t] the decay from there through token t, and d[t, s] the
decay after token s through t. With the u that each token writes under its key,

    y[t] = g[t] M q[t] + sum of d[t, s] (q[t] . k[s]) u[s] over s <= t
    M'   = g[last] M + sum of d[last, s] u[s] k[s]'

Mamba 2 has u = b v, for a strength b. The delta rule first takes from v what the matrix holds:

    u[t] + b[t] (sum of d[t, s] (k[t] . k[s]) u[s] over s < t) = b[t] (v[t] - g[t] M k[t])

`prepare_keys` and `prepare_heads` do all that does not need M, for all chunks at once, and that
includes inverting this triangular system. `scan` then carries M through a request's chunks.
Decays are kept as logarithms and never divided, so however fast they are nothing overflows.

Programs stride through the plan, mostly in one turn. Hoisting from loops would only cost registers.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels import state
from ferrule_gpu.kernels.overlap import release_if, wait

HEADER = tl.constexpr(2)
"""Words that begin the plan: the numbers of requests and of chunks. First chunks come first."""
ITEM = tl.constexpr(4)
"""Words for a chunk: its request, first token, request's end, and first position."""
FORGOTTEN = tl.constexpr(-32.0)
"""A token's log decay is cut off here, or its size would drown those of the tokens after it."""


@triton.jit
def load_item(Plan, index):
    item = Plan + HEADER + index * ITEM
    return tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)


@triton.jit
def find_tile(Rows, stride, first, start, C: tl.constexpr, N: tl.constexpr):
    """N columns from `start`, of C tokens from `first`."""
    tile = tl.arange(0, C)[:, None] * stride + tl.arange(0, N)
    return Rows + (tl.cast(first, tl.int64) * stride + start) + tile


@triton.jit
def load_tile(Rows, stride, first, start, live, N: tl.constexpr):
    pointers = find_tile(Rows, stride, first, start, live.shape[0], N)
    return tl.load(pointers, mask=live[:, None], other=0.0)


@triton.jit
def store_tile(Rows, stride, first, start, live, tile):
    pointers = find_tile(Rows, stride, first, start, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, mask=live[:, None])


@triton.jit
def convolve(
    X, Taps, Bias, Blocks, Table, item, opens, live, start, N: tl.constexpr, S: tl.constexpr
):
    """A chunk that `opens` its request follows the history, and any other follows earlier rows."""
    request, first, _, position = item
    t, channel = tl.arange(0, live.shape[0]), start + tl.arange(0, N)
    sums = tl.zeros((live.shape[0], N), tl.float32) + state.load_bias(Bias, channel)
    if opens:
        table = Table + request * (2 * S.depth)
        for back in tl.static_range(1, tl.constexpr(S.conv)):
            sums += state.recall(Taps, Blocks, table, position, back, t[:, None], start, N, S)
    for age in tl.static_range(tl.constexpr(S.conv)):
        x = load_tile(X, S.row, first - age, start, live & (t >= tl.where(opens, age, 0)), N)
        sums += x.to(tl.float32) * state.load_tap(Taps, age, channel, S)
    return state.silu(sums)


@triton.jit
def halves(x):
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def product(a, b, sums=None):
    """float32 operands keep 16 bits, at the cost of three products."""
    if a.dtype == tl.float32:
        a, a_low = halves(a)
        b, b_low = halves(b)
        sums = tl.dot(a, b_low, tl.dot(a_low, b, sums))
    return tl.dot(a, b, sums)


@triton.jit
def decays_between(log_decays):
    """d[t, s], and zero above the diagonal."""
    t = tl.arange(0, log_decays.shape[0])
    return tl.exp2(tl.where(t[:, None] >= t, log_decays[:, None] - log_decays, -float("inf")))


@triton.jit
def invert(below, dtype: tl.constexpr):
    """Of the identity plus what is below the diagonal, in diagonal blocks that double in size.

    The inverse of [[A, 0], [B, D]] has -inv(D) B inv(A) in its corner. This is substitution by
    blocks, and stays accurate where keys repeat, which a series in powers does not.
    """
    C: tl.constexpr = below.shape[0]
    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    below = tl.where(t > s, below, 0.0)
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, -below, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < C:
            corners, blocks = tl.where((t ^ s) >> level == 1, -below, 0.0), inverse.to(dtype)
            inverse = product(product(blocks, corners.to(dtype)).to(dtype), blocks, inverse)
    return inverse


@triton.jit
def prepare_keys(
    X, Taps, Bias, Blocks, Table, Plan, Mixed, S: tl.constexpr, C: tl.constexpr, PDL: tl.constexpr
):
    """One head of the queries, or of the keys."""
    release_if(True, PDL)
    start, requests, chunks = tl.program_id(0) * S.key_size, tl.load(Plan), tl.load(Plan + 1)
    wait(PDL)
    offset, stride = tl.program_id(1), tl.num_programs(1)
    for index in tl.range(offset, chunks, stride, num_stages=1, disable_licm=True):
        item = load_item(Plan, index)
        first, end = item[1], item[2]
        live, opens = tl.arange(0, C) < end - first, index < requests
        x = convolve(X, Taps, Bias, Blocks, Table, item, opens, live, start, S.key_size, S)
        store_tile(Mixed, S.channels, first, start, live, state.normalise(x, S))


@triton.jit(do_not_specialize=["num_tokens"])
def prepare_heads(
    X,
    Taps,
    Bias,
    Rate,
    TimeBias,
    Blocks,
    Table,
    Plan,
    Mixed,
    Paces,
    Solvers,
    num_tokens,
    S: tl.constexpr,
    C: tl.constexpr,
    BV: tl.constexpr,
    PDL: tl.constexpr,
):
    """A head's values, decays and strengths, and the delta rule's map from v - g M k to u."""
    release_if(True, PDL)
    head, requests, chunks = tl.program_id(0), tl.load(Plan), tl.load(Plan + 1)
    _, key, value = state.find_channels(head, S.value_size, S)
    rate, time_bias = tl.load(Rate + head), tl.load(TimeBias + head)
    paces, t = Paces + 2 * head * num_tokens, tl.arange(0, C)
    wait(PDL)
    offset, stride = tl.program_id(1), tl.num_programs(1)
    for index in tl.range(offset, chunks, stride, num_stages=1, disable_licm=True):
        item = load_item(Plan, index)
        first, end = item[1], item[2]
        live, opens = t < end - first, index < requests
        rows = X + tl.minimum(first + t, end - 1).to(tl.int64) * S.row
        log_decay, strength = state.load_pace(rows, head, rate, time_bias, S)
        log_decays = tl.cumsum(tl.maximum(log_decay, FORGOTTEN), 0)
        tl.store(paces + first + t, log_decays, mask=live)
        tl.store(paces + num_tokens + first + t, strength, mask=live)
        for done in range(0, S.value_size, BV):
            start = value + done
            v = convolve(X, Taps, Bias, Blocks, Table, item, opens, live, start, BV, S)
            store_tile(Mixed, S.channels, first, start, live, v)
        if S.delta:
            k = load_tile(Mixed, S.channels, first, key, live, S.key_size)
            below = product(k, tl.trans(k)) * decays_between(log_decays) * strength[:, None]
            solver = invert(below, k.dtype) * strength
            store_tile(Solvers, S.heads * C, first, head * C, live, solver)


@triton.jit(do_not_specialize=["num_tokens"])
def scan(
    X,
    Skip,
    NormWeight,
    Blocks,
    Table,
    Plan,
    Mixed,
    Paces,
    Solvers,
    Raw,
    Out,
    num_tokens,
    eps,
    S: tl.constexpr,
    C: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """One part of one request. Tokens are columns, so all that follows from M is a left operand.

    It can then stay in registers. The history is stored here, when nothing reads it any more.
    """
    dtype: tl.constexpr = Mixed.dtype.element_ty
    OUT: tl.constexpr = S.heads * S.value_size
    part, requests = tl.program_id(0), tl.load(Plan)
    head, t = part // (S.value_size // BV), tl.arange(0, C)
    query, key, value = state.find_channels(part, BV, S)
    paces = Paces + 2 * head * num_tokens
    if not S.delta:
        skip = tl.load(Skip + head).to(tl.float32)
    wait(PDL)
    release_if(True, PDL)
    offset, stride = tl.program_id(1), tl.num_programs(1)
    for index in tl.range(offset, requests, stride, num_stages=1, disable_licm=True):
        request, start, end, position = load_item(Plan, index)
        table, last = Table + request * (2 * S.depth), X + (end - 1).to(tl.int64) * S.row
        state.store_history(last, Blocks, table, position + end - start, end - start, part, BV, S)
        matrix = tl.load(state.find_matrix(Blocks, table, part, BV, S), position > 0, other=0.0)
        for first in tl.range(start, end, C, num_stages=STAGES, disable_licm=True):
            live = t < end - first
            q = load_tile(Mixed, S.channels, first, query, live, S.key_size)
            k = load_tile(Mixed, S.channels, first, key, live, S.key_size)
            v = tl.trans(load_tile(Mixed, S.channels, first, value, live, BV))
            log_decays = tl.load(paces + tl.minimum(first + t, end - 1))
            whole = tl.load(paces + tl.minimum(first + C, end) - 1)
            decays, remaining = tl.exp2(log_decays), tl.exp2(whole - log_decays)
            scores = product(q, tl.trans(k)) * decays_between(log_decays)
            before = matrix.to(dtype)
            if S.delta:
                solver = tl.trans(load_tile(Solvers, S.heads * C, first, head * C, live, C))
                held = product(before, tl.trans(k)) * -decays
                news = product(held.to(dtype), solver, product(v, solver))
            else:  # the strengths go with the factors of v, which is then used as it was loaded
                strength = tl.load(paces + num_tokens + first + t, mask=live, other=0.0)
                scores = scores * strength + tl.where(t[:, None] == t, skip, 0.0)
                news, remaining = v, remaining * strength
            y = product(before, tl.trans(q)) * decays
            y = tl.trans(product(news.to(dtype), tl.trans(scores.to(dtype)), y))
            matrix = product((news * remaining).to(dtype), k, matrix * tl.exp2(whole))
            if NormWeight is None or S.value_size == BV:
                gate = load_tile(X, S.row, first, S.channels + part * BV, live, BV)
                y = state.finish(y, gate, NormWeight, eps, S)
                store_tile(Out, OUT, first, part * BV, live, y)
            else:
                store_tile(Raw, OUT, first, part * BV, live, y)
        tl.store(state.find_matrix(Blocks, table + S.depth, part, BV, S), matrix)


@triton.jit
def finish_heads(
    X, NormWeight, Plan, Raw, Out, eps, S: tl.constexpr, C: tl.constexpr, PDL: tl.constexpr
):
    """The norm and the gate, where the scan has cut heads into parts."""
    release_if(True, PDL)
    head, chunks = tl.program_id(0), tl.load(Plan + 1)
    wait(PDL)
    offset, stride = tl.program_id(1), tl.num_programs(1)
    for index in tl.range(offset, chunks, stride, num_stages=1, disable_licm=True):
        _, first, end, _ = load_item(Plan, index)
        token = first + tl.arange(0, C)[:, None]
        rows = tl.minimum(token, end - 1).to(tl.int64)
        state.finish_head(X, Raw, NormWeight, Out, rows, token < end, head, eps, S)
