"""What the attention kernels share: the cache's layout, RoPE, and the running softmax.

Keys and values are each [blocks, KV_HEADS, PAGE, D]. RoPE leaves the two elements of each pair
side by side, in queries and keys alike, which changes no dot product.
"""

import math

import triton
import triton.language as tl

from ferrule_gpu.kernels.cache_codes import narrow
from ferrule_gpu.kernels.overlap import release_if, wait

PAGE = tl.constexpr(128)
NOTHING = tl.constexpr(-1e30)
"""The running maximum before any score. Minus infinity would give NaN when subtracted."""
CACHED = tl.constexpr("")
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.constexpr_function
def padded(size):
    return triton.next_power_of_2(size)


@triton.jit
def cache_row(block, head, offset, KV_HEADS: tl.constexpr):
    return (block * KV_HEADS + head) * PAGE + offset


@triton.jit
def find_row(table, position, head, KV_HEADS: tl.constexpr):
    index = position // PAGE
    return cache_row(tl.load(table + index), head, position - index * PAGE, KV_HEADS)


@triton.jit
def load_tile(Cache, row, live, D: tl.constexpr):
    """The tokens from `row` on, and zeros where not `live`: the cache may hold NaN there."""
    token, d = tl.arange(0, live.shape[0])[:, None], tl.arange(0, padded(D))[None, :]
    pointers = Cache + row.to(tl.int64) * D + (token * D + d)
    return tl.load(pointers, mask=live[:, None] & (d < D), other=0.0)


@triton.jit
def load_halves(pointers, D: tl.constexpr, CACHE: tl.constexpr = CACHED):
    """[rows, 1] pointers to the two [rows, D / 2] halves of what they point at, in float32."""
    i = tl.arange(0, padded(D) // 2)[None, :]
    first = tl.load(pointers + i, mask=i < D // 2, other=0.0, cache_modifier=CACHE)
    second = tl.load(pointers + D // 2 + i, mask=i < D // 2, other=0.0, cache_modifier=CACHE)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def load_norm(Weight, D: tl.constexpr):
    if Weight is None:
        return 1.0, 1.0
    else:
        return load_halves(Weight, D)


@triton.jit
def load_scales(Scales, head, D: tl.constexpr):
    """Of one head of the cache. The values' follow those of all the keys."""
    if Scales is None:
        return 1.0
    else:
        d = tl.arange(0, padded(D))[None, :]
        return tl.load(Scales + head * D + d, mask=d < D, other=1.0)


@triton.jit
def normed(a, b, weights, eps, D: tl.constexpr):
    factor = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / D + eps)
    return a * factor * weights[0], b * factor * weights[1]


@triton.jit
def rotate(pointers, angles, weights, eps, D: tl.constexpr, NORM: tl.constexpr):
    """Loads heads and applies RoPE, in float32. NORM is "before" that, "after" it, or None."""
    a, b = load_halves(pointers, D, ".cg")  # past L1, which only a wait is sure to refresh
    if NORM == "before":
        a, b = normed(a, b, weights, eps, D)
    cos, sin = angles
    a, b = a * cos - b * sin, b * cos + a * sin
    if NORM == "after":
        a, b = normed(a, b, weights, eps, D)
    return tl.reshape(tl.join(a, b), (a.shape[0], padded(D)))


@triton.jit
def capped(scores, SLOPE: tl.constexpr):
    """tanh(SLOPE * scores) under a soft cap, whose height is then the softmax's scale."""
    if SLOPE is None:
        return scores
    else:
        root = tl.rsqrt(1 + tl.exp2(scores * (2 * LOG2_E * SLOPE)))  # cheaper than a division
        return 1 - 2 * root * root


@triton.jit
def absorb(state, scores, v, scale, TALL: tl.constexpr):
    """Adds a tile of unscaled scores and their values to a running softmax, in base 2."""
    sums, peak, total = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    sums *= decay[:, None]
    if TALL:
        sums = tl.trans(tl.dot(tl.trans(v), tl.trans(weights.to(v.dtype)), tl.trans(sums)))
    else:
        sums = tl.dot(weights.to(v.dtype), v, sums)
    return sums, new_peak, total


@triton.jit
def absorb_sinks(state, sinks, wanted):
    """Adds a score with no value to each row. Only the part with its own token wants it."""
    sums, peak, total = state
    scores = tl.where(wanted, sinks.to(tl.float32) * LOG2_E, -float("inf"))
    new_peak = tl.maximum(peak, scores)
    decay = tl.exp2(peak - new_peak)
    return sums * decay[:, None], new_peak, total * decay + tl.exp2(scores - new_peak)


@triton.jit
def store_part(Parts, row, state, live, D: tl.constexpr):
    """A softmax over some of the keys, for `merge`: each row's mean value and its log-sum-exp."""
    sums, peak, total = state
    total = tl.maximum(total, 1e-30)  # all its keys may be out of the row's reach
    d, pointers = tl.arange(0, padded(D))[None, :], Parts + row.to(tl.int64) * (D + 16)
    tl.store(pointers[:, None] + d, sums / total[:, None], mask=live[:, None] & (d < D))
    tl.store(pointers + D, peak + tl.log2(total), mask=live)


@triton.jit(do_not_specialize=["num_tokens"])
def write_cache(
    QKV,
    KNorm,
    Scales,
    Rope,
    Keys,
    Values,
    Positions,
    Slots,
    num_tokens,
    eps,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    NORM: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
):
    release_if(True, PDL)
    head, d = tl.program_id(0) % KV_HEADS, tl.arange(0, padded(D))[None, :]
    token = tl.program_id(0) // KV_HEADS * BT + tl.arange(0, BT)[:, None]
    live = (token < num_tokens) & (d < D)
    token = tl.minimum(token, num_tokens - 1)
    angles, slot = load_halves(Rope + tl.load(Positions + token) * D, D), tl.load(Slots + token)
    weights = load_norm(KNorm, D)
    k_scales, v_scales = load_scales(Scales, head, D), load_scales(Scales, KV_HEADS + head, D)
    wait(PDL)
    key = QKV + token.to(tl.int64) * ((GROUP + 2) * KV_HEADS * D) + (GROUP * KV_HEADS + head) * D
    k = narrow(rotate(key, angles, weights, eps, D, NORM), k_scales, Keys)
    v = narrow(tl.load(key + KV_HEADS * D + d, mask=live), v_scales, Values)
    place = cache_row(slot // PAGE, head, slot % PAGE, KV_HEADS).to(tl.int64) * D + d
    tl.store(Keys + place, k, mask=live)
    tl.store(Values + place, v, mask=live)
