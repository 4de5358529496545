"""Kernels that stream rows through once."""

import triton
import triton.language as tl

from ferrule_gpu.kernels.overlap import release_if, wait


@triton.jit
def embed(TokenIds, Table, Out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    # As the first of a step, it waits before it releases: later kernels read ahead of their waits.
    wait(PDL)
    release_if(True, PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(TokenIds + row).to(tl.int64)
    vector = tl.load(Table + token * WIDTH + column, mask=column < WIDTH)
    tl.store(Out + row * WIDTH + column, vector, mask=column < WIDTH)


@triton.jit
def rms_norm(X, Weight, Out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    release_if(True, PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = 1.0
    if Weight is not None:
        weight = tl.load(Weight + column, mask=column < WIDTH).to(tl.float32)
    wait(PDL)
    x = tl.load(X + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    tl.store(Out + row * WIDTH + column, y, mask=column < WIDTH)


@triton.jit
def gated(pairs):
    """[rows, 2 * n] with gates and values in turn, to [rows, n]."""
    gate, value = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * value


@triton.jit
def swiglu(Pairs, Out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    release_if(True, PDL)
    wait(PDL)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    source = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    pairs = tl.load(Pairs + row * 2 * WIDTH + source, mask=source < 2 * WIDTH).to(tl.float32)
    column = first + tl.arange(0, BLOCK)[None, :]
    tl.store(Out + row * WIDTH + column, gated(pairs), mask=column < WIDTH)
