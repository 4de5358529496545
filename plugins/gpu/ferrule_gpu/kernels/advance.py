"""A recurrent layer for requests with one new token, bound by reading and writing their states."""

import triton
import triton.language as tl

from ferrule_gpu.kernels import state
from ferrule_gpu.kernels.heads import padded
from ferrule_gpu.kernels.overlap import is_last_to_arrive, release_if, wait


@triton.jit
def load_past(Taps, Bias, Blocks, table, position, start, N: tl.constexpr, S: tl.constexpr):
    """All that a convolution needs but the new token."""
    back, channel = 1 + tl.arange(0, padded(S.conv))[:, None], start + tl.arange(0, N)
    terms = state.recall(Taps, Blocks, table, position, back, 0, start, N, S)
    return terms, state.load_bias(Bias, channel), state.load_tap(Taps, 0, channel, S)


@triton.jit
def convolve(past, new):
    """Summed as a tile, its work is shared among the warps instead of being repeated by each."""
    terms, bias, tap = past
    y = state.silu(tl.sum(terms, 0, keep_dims=True) + bias + tap * new)
    return tl.reshape(y, new.shape)  # which keeps the tile's layout from spreading to the matrix


@triton.jit(do_not_specialize=["beside"])
def advance(
    X,
    Taps,
    Bias,
    Rate,
    TimeBias,
    Skip,
    NormWeight,
    Blocks,
    Table,
    Starts,
    Lengths,
    RealTokens,
    Counters,
    Raw,
    Out,
    eps,
    beside,
    S: tl.constexpr,
    BV: tl.constexpr,
    PDL: tl.constexpr,
):
    """The whole layer for one part of one request. Longer requests and padding are passed over.

    `beside` says that the previous kernel is `scan`, which has other requests, and which let this
    one start only once X was ready. So the two run side by side.
    """
    PARTS: tl.constexpr = S.heads * S.value_size // BV
    request, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    token, end = tl.load(Starts + request), tl.load(Starts + request + 1)
    position, table = tl.load(Lengths + request) - 1, Table + request * (2 * S.depth)
    source = state.find_matrix(Blocks, table, part, BV, S)
    target = state.find_matrix(Blocks, table + S.depth, part, BV, S)
    if (end > token + 1) | (end > tl.load(RealTokens)):
        if tl.program_id(0) == 0:
            wait(PDL)
        return
    release_if(True, PDL)
    matrix = tl.load(source, mask=position > 0, other=0.0)
    head = part // (S.value_size // BV)
    query, key, value = state.find_channels(part, BV, S)
    past_q = load_past(Taps, Bias, Blocks, table, position, query, S.key_size, S)
    past_k = load_past(Taps, Bias, Blocks, table, position, key, S.key_size, S)
    past_v = load_past(Taps, Bias, Blocks, table, position, value, BV, S)
    rate, time_bias = tl.load(Rate + head), tl.load(TimeBias + head)
    if not S.delta:
        skip = tl.load(Skip + head).to(tl.float32)
    if beside == 0:
        wait(PDL)

    token, column = token.to(tl.int64), part * BV + tl.arange(0, BV)
    row, place = X + token * S.row, token * (S.heads * S.value_size) + column
    q = state.load_input(row + query + tl.arange(0, S.key_size))
    k = state.load_input(row + key + tl.arange(0, S.key_size))
    v = state.load_input(row + value + tl.arange(0, BV))
    gate = state.load_input(row + S.channels + column)
    log_decay, strength = state.load_pace(row, head, rate, time_bias, S)
    state.store_history(row, Blocks, table, position + 1, 1, part, BV, S)
    q, k = state.normalise(convolve(past_q, q), S), state.normalise(convolve(past_k, k), S)
    v = convolve(past_v, v)
    matrix *= tl.exp2(log_decay)
    news = v - tl.sum(matrix * k, 1) if S.delta else v
    matrix += news[:, None] * (strength * k)
    y = tl.sum(matrix * q, 1)
    if not S.delta:
        y += skip * v
    if NormWeight is None or S.value_size == BV:
        tl.store(target, matrix)
        tl.store(Out + place, state.finish(y, gate, NormWeight, eps, S))
    else:
        tl.store(Raw + place, y)
        last = is_last_to_arrive(Counters + request * S.heads + head, S.value_size // BV)
        tl.store(target, matrix)  # only now, or arriving would wait for it
        if last:
            state.finish_head(X, Raw, NormWeight, Out, token, True, head, eps, S)
    if tl.program_id(0) == 0:
        wait(PDL)
