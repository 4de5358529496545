"""The router: float32 Logits from a W of [N, K], and the choice among them.

Logits is [splits, tokens, N]. Each split is the sum over a stretch of K, and `choose` adds them.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels.experts import store_tile
from ferrule_gpu.kernels.grouping import ABSENT
from ferrule_gpu.kernels.heads import padded
from ferrule_gpu.kernels.overlap import release_if, wait

MAX_SPLITS = tl.constexpr(8)
TAKEN = tl.constexpr(-(1 << 31))
"""Below the key of any number, and of NaN."""


@triton.jit
def norm_and_score(
    X,
    Gain,
    W,
    Normed,
    Logits,
    eps,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
):
    """For a few tokens. A program norms one, and multiplies it by BN rows element by element."""
    tile, token, k = tl.program_id(0), tl.program_id(1), tl.arange(0, padded(K))[None, :]
    n = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    w = tl.load(W + n[:, None] * K + k, mask=k < K, other=0.0)
    gain = tl.load(Gain + k, mask=k < K, other=0.0)
    wait(PDL)
    release_if(True, PDL)
    x = tl.load(X + token * K + k, mask=k < K, other=0.0).to(tl.float32)
    normed = (x * tl.rsqrt(tl.sum(x * x) / K + eps) * gain.to(tl.float32)).to(gain.dtype)
    tl.store(Normed + token * K + k, normed, mask=(k < K) & (tile == 0))
    tl.store(Logits + token * N + n, tl.sum(w.to(tl.float32) * normed.to(tl.float32), 1))


@triton.jit
def load_columns(Matrix, rows, start, K: tl.constexpr, BK: tl.constexpr):
    k = start + tl.arange(0, BK)[None, :]
    return tl.load(Matrix + rows.to(tl.int64)[:, None] * K + k, mask=k < K, other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def score(
    Normed,
    W,
    Logits,
    tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """The grid is (tiles of W, tiles of tokens, splits). The splits take K's tiles in turn."""
    release_if(True, PDL)
    tile, split, stride = tl.program_id(0), tl.program_id(2), tl.num_programs(2) * BK
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), tile * BN + tl.arange(0, BN)
    rows, n = tl.minimum(m, tokens - 1), tl.minimum(n, N - 1)
    early = load_columns(W, n, split * BK, K, BK)
    wait(PDL)
    y = tl.dot(load_columns(Normed, rows, split * BK, K, BK), tl.trans(early))
    for start in tl.range(split * BK + stride, K, stride, num_stages=STAGES):
        w = load_columns(W, n, start, K, BK)
        y = tl.dot(load_columns(Normed, rows, start, K, BK), tl.trans(w), y)
    store_tile(Logits, (split * tokens + m)[:, None], m[:, None] < tokens, tile, y, N)


@triton.jit
def keys_of(values, exists):
    """Integers in the order of the values. Unlike floats they always have a greatest."""
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return tl.where(exists, tl.maximum(keys, TAKEN + 1), TAKEN)


@triton.jit
def places_of(keys, COUNT: tl.constexpr):
    """From 0 on for the COUNT greatest of each row, and negative for the rest."""
    column, places = tl.arange(0, keys.shape[1])[None, :], tl.full(keys.shape, -1, tl.int32)
    for place in tl.static_range(COUNT):
        ties = keys == tl.max(keys, 1, keep_dims=True)
        best = column == tl.min(tl.where(ties, column, ABSENT), 1, keep_dims=True)
        places, keys = tl.where(best, place, places), tl.where(best, TAKEN, keys)
    return places


@triton.jit
def within_best_groups(keys, ranks, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr):
    SHAPE: tl.constexpr = (padded(GROUPS), keys.shape[1] // padded(GROUPS))
    by_group = tl.reshape(keys, SHAPE)
    worth = tl.sum(tl.where(places_of(by_group, BEST) >= 0, tl.reshape(ranks, SHAPE), 0.0), 1)
    group_keys = keys_of(worth, tl.arange(0, padded(GROUPS)) < GROUPS)
    kept = tl.trans(places_of(group_keys[None, :], KEPT)) >= 0
    return tl.reshape(tl.where(kept, by_group, TAKEN), keys.shape)


# Wide loads would lay the experts out otherwise than the scattering stores need them.
@triton.jit(
    do_not_specialize=["splits"],
    do_not_specialize_on_alignment=["Logits", "Bias", "Correction", "RealTokens"],
)
def choose(
    Logits,
    Bias,
    Correction,
    RealTokens,
    Ids,
    Shares,
    splits,
    scale,
    N: tl.constexpr,
    TOP: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BEST: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A warp takes a token. Padding takes the first token's logits, so it wakes no more experts."""
    release_if(True, PDL)
    SIZE: tl.constexpr = N // GROUPS
    token, cell = tl.program_id(0), tl.arange(0, padded(GROUPS) * padded(SIZE))[None, :]
    group, member = cell // padded(SIZE), cell % padded(SIZE)
    expert, exists = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    source = tl.where(token < tl.load(RealTokens), token, 0)
    bias = (
        tl.load(Bias + expert, mask=exists, other=0.0).to(tl.float32) if Bias is not None else 0.0
    )
    correction = tl.load(Correction + expert, mask=exists) if Correction is not None else 0
    wait(PDL)

    logits = tl.where(exists, bias, -float("inf"))
    for split in tl.static_range(MAX_SPLITS):
        row = Logits + (split * tl.num_programs(0) + source) * N
        logits += tl.load(row + expert, mask=exists & (split < splits), other=0.0)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    keys = keys_of(scores + correction, exists)
    if KEPT < GROUPS:
        keys = within_best_groups(keys, scores + correction, GROUPS, KEPT, BEST)
    places = places_of(keys, TOP)
    if RENORMALISE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20
    tl.store(Ids + token * TOP + places, expert, mask=places >= 0)
    tl.store(Shares + token * TOP + places, scores * scale, mask=places >= 0)
