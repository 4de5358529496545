"""Out = or += gate(norm(X) @ W.T + Bias), for row counts at which reading W is the cost.

W is [N, K]. The norm's weight is already in it, so the norm is a factor on each row of the
product. With a GATE, gates and values alternate among W's rows. The first EARLY tiles of W are
loaded before the wait, and the next `prefetch_bytes` of each row are sent to L2.

A quantised W has a FORM and Scales, as in codes.py, and the norm's weight apart.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ferrule_gpu.kernels import codes, overlap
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
    BYTES: tl.constexpr = W.dtype.element_ty.primitive_bitwidth // 8
    if PDL and K * BYTES % 16 == 0:
        row = tl.arange(0, THREADS)
        size = tl.where(
            (row < BN) & (first + row < N), tl.minimum(num_bytes, BYTES * (K - start)), 0
        )
        overlap.prefetch(W + (first + row).to(tl.int64) * K + start, size, PDL)


@triton.jit
def prefetch_codes(
    W,
    Scales,
    first,
    start,
    num_bytes,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BN: tl.constexpr,
    FORM: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """The same for at most SPAN columns of a quantised matrix, and the scales of them all."""
    PACKED: tl.constexpr = 8 // codes.stored(8, FORM)
    WORDS: tl.constexpr = codes.row_words(K, FORM)
    COUNT: tl.constexpr = (SPAN * WORDS + K - 1) // K
    num_bytes = tl.minimum(num_bytes, SPAN if PACKED == 1 else SPAN // 2)
    prefetch_weights(W, first, start // PACKED, num_bytes, N, K // PACKED, BN, THREADS, PDL)
    word = start // codes.word_span(K, FORM)
    prefetch_weights(Scales, word, first, 4 * BN, WORDS, N, COUNT, THREADS, PDL)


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
def add_splits(pointers, STRIDE: tl.constexpr, SPLITS: tl.constexpr):
    """Always in the same order, so that results repeat."""
    total = tl.load(pointers, cache_modifier=".cg")
    for i in tl.static_range(1, SPLITS):
        total += tl.load(pointers + i * STRIDE, cache_modifier=".cg")
    return total


@triton.jit
def awaited(products):
    """Hopper's product would run on into the loop's next turn, unless something uses its result.

    Triton lets that turn overwrite an operand that is in registers, or is read into them too.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        return tl.inline_asm_elementwise("", "=f,0", [products], tl.float32, True, 1)
    else:
        return products


@triton.jit
def multiply(products, squares, w, x, NORM: tl.constexpr, TALL: tl.constexpr):
    if NORM:
        wide = x.to(tl.float32)
        squares += tl.sum(wide * wide, -1, keep_dims=True)
    products = tl.dot(w, tl.trans(x), products) if TALL else tl.dot(x, tl.trans(w), products)
    return awaited(products) if NORM else products, squares


@triton.jit
def multiply_codes(
    inputs,
    input_scales,
    live,
    NormWeight,
    Order,
    W,
    Scales,
    n,
    first,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    BK: tl.constexpr,
    FORM: tl.constexpr,
    STAGES: tl.constexpr,
):
    """W[n] @ X.T over SPAN columns from `first` on, and with a NormWeight the squares of X.

    `inputs` point at X's rows. If those are codes too, they come with pointers to their scales,
    and a tile lies within one group. Otherwise the weights are widened. Their scales come LATE,
    on the products, for such inputs and for fp8 with few rows.
    """
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    NARROW: tl.constexpr = input_scales is not None
    FEW: tl.constexpr = inputs.shape[0] <= 32
    LATE: tl.constexpr = NARROW or (FEW and FORM.codes == "fp8" and (FORM.group or BK) >= BK)
    DEALT: tl.constexpr = inputs.shape[0] == 8 and W.dtype.element_ty == tl.int32
    PART: tl.constexpr = tl.int32 if tl.int8 == DTYPE else tl.float32
    SUM: tl.constexpr = PART if FORM.group is None else tl.float32
    products = tl.zeros((n.shape[0], inputs.shape[0]), SUM)
    squares = tl.zeros((inputs.shape[0], BK), tl.float32)
    columns = codes.dealt_columns(BK) if DEALT else tl.arange(0, BK)[None, :]
    if FORM.group is None:
        row_words = codes.load_scales(Scales, n, 0, N, K, BK, FORM, 1)
    if NARROW:
        factors = tl.load(input_scales, mask=live, other=0.0)
    for offset in tl.range(0, SPAN, BK, num_stages=STAGES):
        start = first + offset
        w, k = codes.load_codes(W, n, start, K, BK, STEP, FORM), start + columns
        if FORM.group is None:
            words = row_words
        else:  # with fewer words than threads, Triton 3.6 would copy one for each widened register
            words = codes.load_scales(Scales, n, start, N, K, BK, FORM, 1 if LATE else 2)
        if Order is not None:
            k = tl.load(Order + k, mask=k < K, other=K)
        x = load_inputs(inputs, k, live, K, STEP)
        if NormWeight is not None:
            wide = x.to(tl.float32)
            squares += wide * wide
            x = (wide * tl.load(NormWeight + k, mask=k < K, other=0.0).to(tl.float32)).to(DTYPE)
        if not LATE:
            w = codes.widen(w, words, start, DTYPE, FORM)
        elif not NARROW:
            w = codes.widen_bytes(w, 1.0, None).to(DTYPE)
        if DEALT:
            w = codes.deal(w)
        if LATE and FORM.group is not None:
            part = tl.dot(w, tl.trans(x), out_dtype=PART).to(tl.float32)
            products += part * words.to(tl.float32, bitcast=True)
        else:
            products = tl.dot(w, tl.trans(x), products, out_dtype=PART)
            if not NARROW:
                products = awaited(products)
    y = products.to(tl.float32) * codes.shortfall(DTYPE, FORM)
    if LATE and FORM.group is None:
        y *= row_words.to(tl.float32, bitcast=True)
    if NARROW:
        y *= tl.trans(factors)
    return y, tl.sum(squares, 1, keep_dims=True)


@triton.jit(do_not_specialize=["M", "release", "prefetch_bytes"])
def few_rows(
    X,
    W,
    Bias,
    Out,
    Scales,
    InputScales,
    NormWeight,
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
    FORM: tl.constexpr,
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
    tl.static_assert(FORM is None or (TALL and SLICES == 1 and EARLY == 0))
    release_if(release == overlap.AT_START, PDL)
    STEP: tl.constexpr = SLICES * BK
    SPAN: tl.constexpr = (K + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    row_tiles = tl.cdiv(M, BM)  # they come first in the grid, so that they meet their W in L2
    tile, split = tl.program_id(0) // row_tiles, tl.program_id(1)
    m = tl.program_id(0) % row_tiles * BM + tl.arange(0, BM)[:, None]
    if FORM is not None:  # which has steps of any length
        m = m.to(tl.int64)
    n = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    k = split * SPAN + tl.arange(0, BK)[None, :]
    if SLICES > 1:
        k = k[None] + BK * tl.arange(0, SLICES)[:, None, None]
    weights, inputs = W + n.to(tl.int64)[:, None] * K, X + m * K
    early = ()
    for i in tl.static_range(EARLY):
        early += (load_weights(weights, k + i * STEP, K, SPLITS * STEP),)
    if FORM is not None:
        start = split * SPAN
        prefetch_codes(
            W, Scales, tile * BN, start, prefetch_bytes, N, K, SPAN, BN, FORM, THREADS, PDL
        )
    elif EARLY * STEP < SPAN:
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
    if FORM is not None:
        scales = InputScales + m if InputScales is not None else None
        products, squares = multiply_codes(
            inputs, scales, m < M, NormWeight, None, W, Scales, n, start,
            N, K, SPAN, SPLITS * STEP, BK, FORM, STAGES
        )  # fmt: skip
    else:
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
        if NORM:  # the squares follow all the products
            sums = Partials + (tl.num_programs(0) * BN + tl.program_id(0)) * (SPLITS * BM)
            sums += tl.arange(0, BM)[:, None]
            tl.store(sums + split * BM, squares)
        whole = overlap.is_last_to_arrive(Counters + tl.program_id(0), SPLITS)
    if whole:
        if SPLITS > 1:
            y = add_splits(partials, BM * BN, SPLITS)
            if NORM:
                squares = add_splits(sums, BM, SPLITS)
        added = residual.to(tl.float32) if RESIDUAL else 0.0
        tl.store(out, finish(y, squares, bias, added, eps, K, NORM, GATE), mask=in_range)
