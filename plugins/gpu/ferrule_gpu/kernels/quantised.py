"""A quantised linear layer at row counts at which arithmetic is the cost."""

import triton
import triton.language as tl

from ferrule_gpu.kernels import codes
from ferrule_gpu.kernels.linear import finish, output_tile, prefetch_weights
from ferrule_gpu.kernels.overlap import release_if, wait

_BAND = tl.constexpr(16)


@triton.jit
def widen_matrix(
    W,
    Scales,
    Out,
    N: tl.constexpr,
    K: tl.constexpr,
    FORM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
):
    release_if(True, PDL)
    tiles = tl.cdiv(K, BK)
    start, rows = tl.program_id(0) % tiles * BK, tl.program_id(0) // tiles * BN + tl.arange(0, BN)
    n, k = tl.minimum(rows, N - 1), start + tl.arange(0, BK)[None, :]
    tile = codes.load_codes(W, n, start, K, BK, BK, FORM)
    words = codes.load_scales(Scales, n, start, N, K, BK, FORM, 1)
    DTYPE: tl.constexpr = Out.dtype.element_ty
    weights = codes.widen(tile, words, start, DTYPE, FORM).to(tl.float32)
    weights *= codes.shortfall(DTYPE, FORM)
    wait(PDL)
    tl.store(Out + rows.to(tl.int64)[:, None] * K + k, weights, mask=(rows < N)[:, None] & (k < K))


@triton.jit(do_not_specialize=["M"])
def many_rows(
    X,
    W,
    Codes,
    InputScales,
    Scales,
    Bias,
    Out,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    GATE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """X and W are tensor descriptors of 8-bit codes, with a scale for each row. Codes is W too.

    A program takes tile after tile, and fetches for the next while it stores one. Tiles count
    down a band of X's rows first, so that programs meet their X and W in L2.

    Hopper sums fp8 in fewer bits than float32 has. To add each part in float32 would take twice
    the registers, and gain less than the input has lost in rounding.
    """
    first_rows, first = _place(tl.program_id(0), tl.cdiv(M, BM), tl.cdiv(N, BN))
    num_bytes = tl.where(first_rows == 0, 2**15 // BN, 0)
    prefetch_weights(Codes, first * BN, 0, num_bytes, N, K, BN, THREADS, PDL)
    wait(PDL)
    release_if(True, PDL)
    SUM: tl.constexpr = tl.int32 if X.dtype == tl.int8 else tl.float32
    tiles = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    ending = tl.program_id(0) - tl.num_programs(0)  # its own count, or the loops would not fuse
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row_tile, tile = _place(index, tl.cdiv(M, BM), tl.cdiv(N, BN))
        sums = tl.zeros((BM, BN), SUM)
        for i in range(tl.cdiv(K, BK)):
            x, w = X.load([row_tile * BM, i * BK]), W.load([tile * BN, i * BK])
            sums = tl.dot(x, tl.trans(w), sums, out_dtype=SUM)

        ending += tl.num_programs(0)
        row_tile, tile = _place(ending, tl.cdiv(M, BM), tl.cdiv(N, BN))
        m = (row_tile * BM + tl.arange(0, BM)[:, None]).to(tl.int64)
        n = tile * BN + tl.arange(0, BN)
        y = sums.to(tl.float32) * tl.load(InputScales + m, mask=m < M)
        y *= tl.load(Scales + n, mask=n < N).to(tl.float32, bitcast=True)[None, :]
        bias = tl.load(Bias + n, mask=n < N).to(tl.float32)[None, :] if Bias is not None else 0.0
        y = finish(y, None, bias, 0.0, None, K, False, GATE).to(Out.dtype.element_ty)
        out, in_range = output_tile(Out, m, M, tile, N, BN, GATE)
        if RESIDUAL:
            y = y.to(tl.float32) + tl.load(out, mask=in_range).to(tl.float32)
        tl.store(out, y, mask=in_range)


@triton.jit
def _place(index, row_tiles, tiles):
    first = index // (_BAND * tiles) * _BAND
    within, height = index - first * tiles, tl.minimum(row_tiles - first, _BAND)
    return first + within % height, within // height
