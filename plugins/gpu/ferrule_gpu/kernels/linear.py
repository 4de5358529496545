"""Out = or += gate(norm(X) @ W.T + Bias), for row counts at which reading W is the cost.

W is [N, K]. The norm's weight is already in it, so the norm is a factor on each row of the
product. With a GATE, gates and values alternate among W's rows. The first EARLY tiles of W are
loaded before the wait, and the next `prefetch_bytes` of each row are sent to L2.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels import overlap
from ferrule_gpu.kernels.overlap import release_if, wait
from ferrule_gpu.kernels.rowwise import gated


@triton.jit
def load_weights(pointers, k, K: tl.constexpr, STEP: tl.constexpr):
    if K % STEP == 0:
        return tl.load(pointers + k, eviction_policy="evict_first")
    else:
        return tl.load(pointers + k, mask=k < K, other=0.0, eviction_policy="evict_first")


@triton.jit
def load_inputs(pointers, k, live, K: tl.constexpr, STEP: tl.constexpr):
    """Spare rows are masked. Were they to repeat a real one, every program would queue for it."""
    if K % STEP != 0:
        live = live & (k < K)
    return tl.load(pointers + k, mask=live, other=0.0)


@triton.jit
def prefetch_weights(
    W,
    first,
    start,
    num_bytes,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """From column `start` on, in BN rows from `first` on."""
    if PDL and K % 8 == 0:
        row = tl.arange(0, THREADS)
        size = tl.where((row < BN) & (first + row < N), tl.minimum(num_bytes, 2 * (K - start)), 0)
        overlap.prefetch(W + (first + row).to(tl.int64) * K + start, size, PDL)


@triton.jit
def output_tile(Out, rows, M, tile, N: tl.constexpr, BN: tl.constexpr, GATE: tl.constexpr):
    """The pointers and the mask for a program's part of the output."""
    FOLD: tl.constexpr = 1 if GATE is None else 2
    columns = tile * (BN // FOLD) + tl.arange(0, BN // FOLD)[None, :]
    return Out + rows * (N // FOLD) + columns, (rows < M) & (columns < N // FOLD)


@triton.jit
def finish(
    y, squares, bias, residual, eps, K: tl.constexpr, NORM: tl.constexpr, GATE: tl.constexpr
):
    if NORM:
        y *= tl.rsqrt(squares / K + eps)
    y += bias
    if GATE is not None:
        return gated(y, GATE) + residual
    else:
        return y + residual


@triton.jit(do_not_specialize=["release", "prefetch_bytes"])
def one_row(
    X,
    W,
    Bias,
    Out,
    eps,
    release,
    prefetch_bytes,
    N: tl.constexpr,
    K: tl.constexpr,
    NORM: tl.constexpr,
    GATE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    EARLY: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Multiplies element by element: a matrix instruction would only add a trip through memory."""
    release_if(release == overlap.AT_START, PDL)
    tile, k = tl.program_id(0), tl.arange(0, BK)[None, :]
    n = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    weights = W + n.to(tl.int64)[:, None] * K
    early = ()
    for i in tl.static_range(EARLY):
        early += (load_weights(weights, k + i * BK, K, BK),)
    if EARLY * BK < K:
        prefetch_weights(W, tile * BN, EARLY * BK, prefetch_bytes, N, K, BN, THREADS, PDL)
    bias = tl.load(Bias + n)[None, :].to(tl.float32) if Bias is not None else 0.0
    wait(PDL)
    release_if(release == overlap.AFTER_WAIT, PDL)

    live = tl.full((1, 1), True, tl.int1)
    out, in_range = output_tile(Out, 0, 1, tile, N, BN, GATE)
    residual = tl.load(out, mask=in_range).to(tl.float32) if RESIDUAL else 0.0
    inputs = ()
    for i in tl.static_range(EARLY):
        inputs += (load_inputs(X, k + i * BK, live, K, BK).to(tl.float32),)
    products, squares = tl.zeros((BN, BK), tl.float32), tl.zeros((1, BK), tl.float32)
    for i in tl.static_range(EARLY):
        products += early[i].to(tl.float32) * inputs[i]
        squares += inputs[i] * inputs[i]
    for start in tl.range(EARLY * BK, K, BK, num_stages=STAGES):
        w = load_weights(weights, k + start, K, BK)
        x = load_inputs(X, k + start, live, K, BK).to(tl.float32)
        products += w.to(tl.float32) * x
        squares += x * x
    release_if(release == overlap.AFTER_LOOP, PDL)

    y = finish(tl.sum(products, 1)[None, :], tl.sum(squares), bias, residual, eps, K, NORM, GATE)
    tl.store(out, y, mask=in_range)


@triton.jit
def multiply(products, squares, w, x, NORM: tl.constexpr, TALL: tl.constexpr):
    if NORM:
        wide = x.to(tl.float32)
        squares += tl.sum(wide * wide, -1, keep_dims=True)
    if TALL:
        return tl.dot(w, tl.trans(x), products), squares
    else:
        return tl.dot(x, tl.trans(w), products), squares


@triton.jit(do_not_specialize=["M", "release", "prefetch_bytes"])
def few_rows(
    X,
    W,
    Bias,
    Out,
    Partials,
    Counters,
    M,
    eps,
    release,
    prefetch_bytes,
    N: tl.constexpr,
    K: tl.constexpr,
    NORM: tl.constexpr,
    GATE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TALL: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A small W has too few tiles to fill the device, so K is shared out too: in SLICES among
    the warps of a program, or in SPLITS among programs.

    TALL makes W the left operand, whose side of the matrix instruction is the long one.
    """
    tl.static_assert(SPLITS == 1 or not NORM)
    release_if(release == overlap.AT_START, PDL)
    STEP: tl.constexpr = SLICES * BK
    SPAN: tl.constexpr = (K + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    row_tiles = tl.cdiv(M, BM)  # they come first in the grid, so that they meet their W in L2
    tile, split = tl.program_id(0) // row_tiles, tl.program_id(1)
    m = tl.program_id(0) % row_tiles * BM + tl.arange(0, BM)[:, None]
    n = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    k = split * SPAN + tl.arange(0, BK)[None, :]
    if SLICES > 1:
        k = k[None] + BK * tl.arange(0, SLICES)[:, None, None]
    weights, inputs = W + n.to(tl.int64)[:, None] * K, X + m * K
    early = ()
    for i in tl.static_range(EARLY):
        early += (load_weights(weights, k + i * STEP, K, SPLITS * STEP),)
    if EARLY * STEP < SPAN:
        num_bytes = tl.minimum(prefetch_bytes, 2 * (SPAN - EARLY * STEP))
        start = split * SPAN + EARLY * STEP
        prefetch_weights(W, tile * BN, start, num_bytes, N, K, BN, THREADS, PDL)
    bias = tl.load(Bias + n)[None, :].to(tl.float32) if Bias is not None else 0.0
    wait(PDL)
    release_if(release == overlap.AFTER_WAIT, PDL)

    out, in_range = output_tile(Out, m, M, tile, N, BN, GATE)
    residual = tl.load(out, mask=in_range) if RESIDUAL else 0.0
    LEFT: tl.constexpr = BN if TALL else BM
    RIGHT: tl.constexpr = BM if TALL else BN
    if SLICES > 1:
        products = tl.zeros((SLICES, LEFT, RIGHT), tl.float32)
        squares = tl.zeros((SLICES, BM, 1), tl.float32)
    else:
        products, squares = tl.zeros((LEFT, RIGHT), tl.float32), tl.zeros((BM, 1), tl.float32)
    first = ()
    for i in tl.static_range(EARLY):
        first += (load_inputs(inputs, k + i * STEP, m < M, K, SPLITS * STEP),)
    for i in tl.static_range(EARLY):
        products, squares = multiply(products, squares, early[i], first[i], NORM, TALL)
    for offset in tl.range(EARLY * STEP, SPAN, STEP, num_stages=STAGES):
        w = load_weights(weights, k + offset, K, SPLITS * STEP)
        x = load_inputs(inputs, k + offset, m < M, K, SPLITS * STEP)
        products, squares = multiply(products, squares, w, x, NORM, TALL)
    release_if(release == overlap.AFTER_LOOP, PDL)

    if SLICES > 1:
        products, squares = tl.sum(products, 0), tl.sum(squares, 0)
    y = tl.trans(products) if TALL else products
    whole = True
    if SPLITS > 1:
        cell = tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)[None, :]
        partials = Partials + tl.program_id(0) * (SPLITS * BM * BN) + cell
        tl.store(partials + split * (BM * BN), y)
        whole = overlap.is_last_to_arrive(Counters + tl.program_id(0), SPLITS)
    if whole:
        if SPLITS > 1:  # always in the same order, so that results repeat
            y = tl.load(partials, cache_modifier=".cg")
            for i in tl.static_range(1, SPLITS):
                y += tl.load(partials + i * (BM * BN), cache_modifier=".cg")
        added = residual.to(tl.float32) if RESIDUAL else 0.0
        tl.store(out, finish(y, squares, bias, added, eps, K, NORM, GATE), mask=in_range)
