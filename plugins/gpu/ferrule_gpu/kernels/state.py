"""What the recurrent kernels share: the state's layout, and all that is done to a single token.

A state is a [value, key] matrix for each head, and then a ring of the convolution's inputs, in
which a position has the row `position % conv`. That is one row more than the next token reads, so
a program can store that token while others still read the history.

`S` is the layer's `Sizes`. A part is BV adjacent values of a head, with their rows of its matrix.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ferrule_gpu.kernels.heads import padded


class Sizes(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv: int
    delta: bool
    channels: int
    """Of the convolution: queries, keys and values."""
    row: int
    """Of the input."""
    words: int
    """In a block."""
    depth: int
    """Blocks in a state."""


@triton.jit
def find(Blocks, table, start, offsets, ONE_BLOCK: tl.constexpr, S: tl.constexpr):
    """Words of a state. Unless they are known to lie in one block, each is looked up."""
    if S.depth > 1 and not ONE_BLOCK:
        start, offsets = start + offsets, 0
    index = tl.minimum(start // S.words, S.depth - 1)
    return Blocks + (tl.load(table + index) - index).to(tl.int64) * S.words + start + offsets


@triton.jit
def find_matrix(Blocks, table, part, BV: tl.constexpr, S: tl.constexpr):
    tile = tl.arange(0, BV)[:, None] * S.key_size + tl.arange(0, S.key_size)
    return find(Blocks, table, part * BV * S.key_size, tile, S.words % (BV * S.key_size) == 0, S)


@triton.jit
def find_history(Blocks, table, position, start, N: tl.constexpr, S: tl.constexpr):
    """N channels from `start`. If N divides their total, it divides `start` too."""
    RING: tl.constexpr = S.heads * S.value_size * S.key_size
    start += RING + tl.maximum(position, 0) % S.conv * S.channels
    return find(Blocks, table, start, tl.arange(0, N), (RING | S.channels | S.words) % N == 0, S)


@triton.jit
def find_channels(part, BV: tl.constexpr, S: tl.constexpr):
    """Where a part's queries, keys and values begin."""
    query = part // (S.heads // S.key_heads * S.value_size // BV) * S.key_size
    return query, query + S.key_heads * S.key_size, 2 * S.key_heads * S.key_size + part * BV


@triton.jit
def load_input(pointers):
    """Past L1, which only a wait is sure to refresh."""
    return tl.load(pointers, cache_modifier=".cg").to(tl.float32)


@triton.jit
def load_tap(Taps, age, channel, S: tl.constexpr):
    """The convolution's weights for the input of `age` tokens ago."""
    return tl.load(Taps + age * S.channels + channel).to(tl.float32)


@triton.jit
def load_bias(Bias, channel):
    if Bias is None:
        return tl.zeros(channel.shape, tl.float32)
    else:
        return tl.load(Bias + channel).to(tl.float32)


@triton.jit
def recall(Taps, Blocks, table, position, back, t, start, N: tl.constexpr, S: tl.constexpr):
    """What the input at `position - back` gives to the convolution at `position + t`."""
    place = find_history(Blocks, table, position - back, start, N, S)
    old = tl.load(place, mask=(back <= position) & (back < S.conv), other=0.0)
    taps = Taps + (t + back) * S.channels + start + tl.arange(0, N)
    return old * tl.load(taps, mask=t + back < S.conv, other=0.0).to(tl.float32)


@triton.jit
def store_history(last, Blocks, table, length, count, part, BV: tl.constexpr, S: tl.constexpr):
    """A part's share of the ring, after `count` new rows of input, of which `last` is the last."""
    SHARE: tl.constexpr = padded((S.channels * BV - 1) // (S.heads * S.value_size) + 1)
    back, channel = tl.arange(0, padded(S.conv))[:, None], part * SHARE + tl.arange(0, SHARE)
    source = find_history(Blocks, table, length - 1 - back, part * SHARE, SHARE, S)
    target = find_history(Blocks, table + S.depth, length - 1 - back, part * SHARE, SHARE, S)
    live = (back < tl.minimum(length, S.conv - 1)) & (channel < S.channels)
    is_new = live & (back < count)
    moves = live & (back >= count) & (source.to(tl.int64) != target.to(tl.int64))
    new = tl.load(last - back * S.row + channel, mask=is_new, cache_modifier=".cg")
    old = tl.load(source, mask=moves)
    tl.store(target, tl.where(is_new, new.to(tl.float32), old), mask=is_new | moves)


@triton.jit
def silu(x):
    """Without `tl.sigmoid`, whose care for subnormal numbers doubles the instructions."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return x * root * root


@triton.jit
def normalise(x, S: tl.constexpr):
    """Queries or keys. The queries' further scale is left to `finish`."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6) if S.delta else x


@triton.jit
def load_pace(rows, head, rate, time_bias, S: tl.constexpr):
    """The base-2 logarithm of a token's decay, and the strength with which the token is written."""
    place = rows + S.channels + S.heads * S.value_size + head
    x = load_input(place) + time_bias
    if S.delta:
        strength = tl.sigmoid(load_input(place + S.heads))
    small = tl.exp(-tl.abs(x))  # softplus, without the loss of adding a tiny number to one
    time = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return rate * time, strength if S.delta else time


@triton.jit
def finish(y, gate, NormWeight, eps, S: tl.constexpr):
    """With a norm, the last axis is a whole head."""
    if S.delta:
        y *= S.key_size**-0.5
    if NormWeight is not None:
        weight = tl.load(NormWeight + tl.arange(0, y.shape[-1])).to(tl.float32)
        y *= tl.rsqrt(tl.sum(y * y, -1, keep_dims=True) / y.shape[-1] + eps) * weight
    return y * silu(gate.to(tl.float32))


@triton.jit
def finish_head(X, Raw, NormWeight, Out, token, live, head, eps, S: tl.constexpr):
    """For a head whose norm had to wait until all its parts were in `Raw`."""
    column = head * S.value_size + tl.arange(0, S.value_size)
    place = token * (S.heads * S.value_size) + column
    y, gate = load_input(Raw + place), load_input(X + token * S.row + S.channels + column)
    tl.store(Out + place, finish(y, gate, NormWeight, eps, S), mask=live)
