"""Latent attention in its absorbed form, in which all heads attend to the cached latents as such.

The cache is [blocks * PAGE, L] latents and [blocks * PAGE, R] turned parts of keys.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels import heads, overlap
from ferrule_gpu.kernels.heads import NOTHING, PAGE, padded
from ferrule_gpu.kernels.overlap import release_if, wait

ITEM = tl.constexpr(8)
"""Words: request, first token, count, first position, start, end, part, parts.

The tokens have `parts` each, in a row from the first token's, or else none.
"""
_PREFETCH_RUN = tl.constexpr(16)


@triton.jit
def no_keys(ROWS: tl.constexpr, D: tl.constexpr):
    """The state of a running softmax at its start."""
    total = tl.zeros((ROWS,), tl.float32)
    return tl.zeros((ROWS, padded(D)), tl.float32), total + NOTHING, total


@triton.jit
def load_rows(pointers, D: tl.constexpr):
    d = tl.arange(0, padded(D))[None, :]
    return tl.load(pointers + d, mask=d < D, other=0.0)


@triton.jit
def store_rows(pointers, rows, live, D: tl.constexpr):
    d = tl.arange(0, padded(D))[None, :]
    tl.store(pointers + d, rows, mask=live & (d < D))


@triton.jit
def load_turned(pointers, angles, R: tl.constexpr):
    turned = heads.rotate(pointers, angles, weights=None, eps=None, D=R, NORM=None)
    return turned.to(pointers.dtype.element_ty)


@triton.jit(do_not_specialize=["num_tokens"])
def write_latents(
    KV,
    Norm,
    Rope,
    Latents,
    Turned,
    Positions,
    Slots,
    kv_stride,
    num_tokens,
    eps,
    L: tl.constexpr,
    R: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
):
    release_if(True, PDL)
    token = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    live, token = token < num_tokens, tl.minimum(token, num_tokens - 1)
    angles = heads.load_halves(Rope + tl.load(Positions + token) * R, R)
    slot, weight = tl.load(Slots + token).to(tl.int64), load_rows(Norm, L).to(tl.float32)
    wait(PDL)
    source = KV + token.to(tl.int64) * kv_stride
    x, turned = load_rows(source, L).to(tl.float32), load_turned(source + L, angles, R)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / L + eps) * weight
    store_rows(Latents + slot * L, normed, live, L)
    store_rows(Turned + slot * R, turned, live, R)


@triton.jit(do_not_specialize_on_alignment=["Tokens"])
def project(
    X,
    Weights,
    Tokens,
    Out,
    token_stride,
    head_stride,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
):
    """[tokens, HEADS, K] by [HEADS, K, N], for the listed Tokens, which begin with their number."""
    release_if(True, PDL)
    head, count = tl.program_id(1), tl.load(Tokens)
    k, n = tl.arange(0, padded(K))[:, None], tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    weights = Weights + head * STRIDES[0] + k * STRIDES[1] + n * STRIDES[2]
    w = tl.load(weights, mask=(k < K) & (n < N), other=0.0)
    for first in tl.range(tl.program_id(2) * BM, count, tl.num_programs(2) * BM, num_stages=1):
        m = first + tl.arange(0, BM)
        token = tl.load(Tokens + 1 + tl.minimum(m, count - 1)).to(tl.int64)[:, None]
        wait(PDL)
        y = tl.dot(load_rows(X + token * token_stride + head * head_stride, K), w)
        tl.store(Out + (token * HEADS + head) * N + n, y, mask=(m < count)[:, None] & (n < N))
    wait(PDL)


@triton.jit
def prefetch_block(Latents, Turned, table, start, end, L, R, THREADS: tl.constexpr):
    at = start + tl.arange(0, THREADS) * _PREFETCH_RUN
    wanted = at < tl.minimum(end, start + PAGE)
    row = heads.find_row(table, tl.where(wanted, at, 0), 0, 1).to(tl.int64)
    overlap.prefetch(Latents + row * L, tl.where(wanted, _PREFETCH_RUN * 2 * L, 0), True)
    overlap.prefetch(Turned + row * R, tl.where(wanted, _PREFETCH_RUN * 2 * R, 0), True)


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["Shares", "Items"])
def attend_latents(
    Q,
    Absorbed,
    Rope,
    Latents,
    Turned,
    Table,
    Shares,
    Items,
    Out,
    Parts,
    q_stride,
    table_width,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    L: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    BM: tl.constexpr,
    BT: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes GROUP heads of the items from Shares[i] to Shares[i + 1].

    An item is up to BM // GROUP tokens of one request, against a stretch of its cache. The
    programs of one share run side by side, so only one of them has to go beyond L2.
    """
    share, m = Shares + tl.program_id(1), tl.arange(0, BM)
    # Offsets hoisted out of this loop would take registers from the inner one.
    for index in tl.range(tl.load(share), tl.load(share + 1), disable_licm=True):
        item = Items + index * ITEM
        table, count = Table + tl.load(item) * table_width, tl.load(item + 2)
        oldest, start, end = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        head, member = tl.program_id(0) * GROUP + m % GROUP, m // GROUP
        live = (member < count) & (head < HEADS)
        head, member = tl.minimum(head, HEADS - 1), tl.minimum(member, count - 1)
        token, position = (tl.load(item + 1) + member).to(tl.int64), oldest + member
        angles = heads.load_halves(Rope + position[:, None] * R, R)
        if PDL:
            prefetch_block(Latents, Turned, table, start, end, L, R, THREADS)
        wait(PDL)
        release_if(True, PDL)
        own = ((token * HEADS + head) * L)[:, None]
        source = (Q + token * q_stride + head * (K + R) + K)[:, None]
        q, q_turned = load_rows(Absorbed + own, L), load_turned(source, angles, R)

        state = no_keys(BM, L)
        for at in tl.range(start, end, BT, num_stages=STAGES):
            row, keys = heads.find_row(table, at, 0, 1), at + tl.arange(0, BT)
            latents = heads.load_tile(Latents, row, keys < end, L)
            turned = heads.load_tile(Turned, row, keys < end, R)
            # Triton gives each warp its own rows of a product that feeds another. With so few rows,
            # half the warps would repeat the rest. Separate scales and the branch hide the feed.
            scores = tl.dot(q, tl.trans(latents)) * scale
            scores += tl.dot(q_turned, tl.trans(turned)) * scale
            if at + BT > oldest:
                scores = tl.where(keys[None, :] <= position[:, None], scores, -float("inf"))
            state = heads.absorb(state, scores, latents, 1.0, False)

        part, parts = tl.load(item + 6), tl.load(item + 7)
        if parts == 0:
            store_rows(Out + own, state[0] / state[2][:, None], live[:, None], L)
        else:
            heads.store_part(Parts, (part + member * parts) * HEADS + head, state, live, L)
    wait(PDL)
