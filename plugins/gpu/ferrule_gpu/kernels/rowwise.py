"""Kernels that stream rows through once."""

import math

import triton
import triton.language as tl

from ferrule_gpu.kernels.overlap import release_if, wait

_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def embed(
    TokenIds,
    Table,
    Out,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    # As the first of a step, it waits before it releases: later kernels read ahead of their waits.
    wait(PDL)
    release_if(True, PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(TokenIds + row).to(tl.int64)
    vector = tl.load(Table + token * WIDTH + column, mask=column < WIDTH)
    if SCALE != 1:
        vector = vector.to(tl.float32) * SCALE
    tl.store(Out + row * WIDTH + column, vector, mask=column < WIDTH)


@triton.jit
def rms_norm(
    X,
    Weight,
    Out,
    eps,
    RESIDUAL: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    release_if(True, PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = 1.0
    if Weight is not None:
        weight = tl.load(Weight + column, mask=column < WIDTH).to(tl.float32)
    wait(PDL)
    x = tl.load(X + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    if RESIDUAL:
        residual = tl.load(Out + row * WIDTH + column, mask=column < WIDTH).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    tl.store(Out + row * WIDTH + column, y + residual if RESIDUAL else y, mask=column < WIDTH)


@triton.jit
def prepare(
    X,
    Weight,
    Order,
    Out,
    Scales,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Norms a row if there is a Weight, takes it in any Order, and rounds it if it has Scales."""
    release_if(True, PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live = column < WIDTH
    source = tl.load(Order + column, mask=live, other=0) if Order is not None else column
    if Weight is not None:
        weight = tl.load(Weight + source, mask=live, other=0.0)
    wait(PDL)
    x = tl.load(X + row * WIDTH + source, mask=live, other=0.0).to(tl.float32)
    factor = 1.0
    if Weight is not None:
        factor = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= weight.to(tl.float32)
    if Scales is None:
        x *= factor
    else:
        CODES: tl.constexpr = Out.dtype.element_ty
        # gfx942 reads the bits of fp8 as half their value, those of the weights too.
        HALVED: tl.constexpr = 2 if tl.float8e4b8 == CODES else 1
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / (127 if tl.int8 == CODES else 448 // HALVED)
        tl.store(Scales + row, scale * factor * HALVED)
        x *= 1 / scale
        if tl.int8 == CODES:
            x = tl.floor(x + 0.5)
    tl.store(Out + row * WIDTH + column, x, mask=live)


@triton.jit
def norm_spans(
    X,
    Weight,
    Out,
    eps,
    EDGES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes a row's stretch from one edge to the next. The last is only copied."""
    release_if(True, PDL)
    row, span, start, end = tl.program_id(0).to(tl.int64), tl.program_id(1), 0, WIDTH
    for i in tl.static_range(len(EDGES)):
        start = tl.where(span == i + 1, EDGES[i], start)
        end = tl.where(span == i, EDGES[i], end)
    column, normed = start + tl.arange(0, BLOCK), span < len(EDGES)
    weight = tl.load(Weight + column, mask=normed & (column < end)).to(tl.float32)
    wait(PDL)
    x = tl.load(X + row * WIDTH + column, mask=column < end, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / (end - start) + eps) * weight
    tl.store(Out + row * WIDTH + column, tl.where(normed, y, x), mask=column < end)


@triton.jit
def gated(pairs, GATE: tl.constexpr):
    """[rows, 2 * n] with gates and values in turn, to [rows, n]. GATE is "silu" or "gelu"."""
    gate, value = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    if GATE == "gelu":  # its (1 + tanh(x)) / 2 is sigmoid(2 * x)
        return gate * tl.sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE) * value
    else:
        return gate * tl.sigmoid(gate) * value


@triton.jit
def gate(
    Pairs, Out, GATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    release_if(True, PDL)
    wait(PDL)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    source = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    pairs = tl.load(Pairs + row * 2 * WIDTH + source, mask=source < 2 * WIDTH).to(tl.float32)
    column = first + tl.arange(0, BLOCK)[None, :]
    tl.store(Out + row * WIDTH + column, gated(pairs, GATE), mask=column < WIDTH)
