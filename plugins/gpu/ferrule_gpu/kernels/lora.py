"""The two products of LoRA, down and up, for groups of up to BM tokens that share a slot.

Down is [SLOTS, RANK, K]. The norm's weight is already in it, so the norm is a factor on each row.
K is shared out in SPLITS among programs, and up adds their sums, which spares down a second pass:
Inner is [tokens, SPLITS, RANK rounded up to the GRAIN], and Squares is [tokens, SPLITS].

Down needs nothing from the base's kernel, but reads X only after its wait: some of those kernels
release at their start, when X may be still unwritten.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels.heads import padded
from ferrule_gpu.kernels.linear import load_inputs
from ferrule_gpu.kernels.overlap import release_if, wait
from ferrule_gpu.kernels.rowwise import gated_by

GRAIN = tl.constexpr(16)
"""So many ranks of Inner are written and read together."""
STRETCH = tl.constexpr(256)
"""So many columns of Up have one entry in Spans."""


@triton.jit
def find_tokens(group, Order, Starts, tokens, SLOTS: tl.constexpr, BM: tl.constexpr):
    """Whether a group is spare, its slot, its [BM, 1] tokens, and which of those exist.

    The last groups have no adapter, reach to `tokens` in Order, and get SLOTS as their slot.
    The first is never spare, since some program must wait.
    """
    slots = tl.arange(0, padded(SLOTS + 1))
    starts = tl.load(Starts + slots, mask=slots <= SLOTS, other=tokens)
    ends = tl.load(Starts + slots + 1, mask=slots < SLOTS, other=tokens)
    counts = tl.cdiv(tl.maximum(ends - starts, 0), BM)
    within = group - (tl.cumsum(counts) - counts)
    own = (within >= 0) & (within < counts)
    slot, end = tl.min(tl.where(own, slots, SLOTS)), tl.max(tl.where(own, ends, 0))
    places = tl.max(tl.where(own, starts + within * BM, 0)) + tl.arange(0, BM)[:, None]
    rows = tl.load(Order + places, mask=places < end, other=0)
    return (end == 0) & (group > 0), slot, rows.to(tl.int64), places < end


@triton.jit
def load_ranks(W, first, end, column, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BR: tl.constexpr):
    """BR rows of a slot from `first` on. Zero from `end` on, and from column WIDTH on."""
    r = first + tl.arange(0, BR)[:, None]
    return tl.load(W + r * STRIDE + column, mask=(r < end) & (column < WIDTH), other=0.0)


@triton.jit
def inner_tile(Inner, rows, live, first, end, RANK, SPLITS: tl.constexpr, BR: tl.constexpr):
    """The first split's pointers, their mask, and how far it is to the next split's."""
    r, stride = first + tl.arange(0, BR)[None, :], (RANK + GRAIN - 1) // GRAIN * GRAIN
    return Inner + rows * (SPLITS * stride) + r, live & (r < tl.cdiv(end, GRAIN) * GRAIN), stride


@triton.jit
def multiply(
    inputs,
    live,
    weights,
    early,
    first,
    rank,
    k,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    BR: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A split's [BM, BR] sums and [BM, 1] squares. `k` is its first step, with any slices.

    The squares are the diagonal of x times its transpose. Were x also read into registers, Triton
    would give it a stage too few on Hopper, and overwrite it under a running product.
    """
    BM: tl.constexpr = live.shape[0]
    SLICES: tl.constexpr = k.shape[:-2]
    sums, gram = tl.zeros(SLICES + (BM, BR), tl.float32), tl.zeros(SLICES + (BM, BM), tl.float32)
    for offset in tl.range(0, SPAN, STEP, num_stages=STAGES):
        x = load_inputs(inputs, k + offset, live, K, SPAN)
        w = load_ranks(weights, first, rank, k + offset, K, K, BR) if early is None else early
        sums, gram = tl.dot(x, tl.trans(w), sums), tl.dot(x, tl.trans(x), gram)
    diagonal = tl.arange(0, BM)[:, None] == tl.arange(0, BM)[None, :]
    squares = tl.sum(tl.where(diagonal, gram, 0.0), -1, keep_dims=True)
    if len(SLICES) > 0:
        sums, squares = tl.sum(sums, 0), tl.sum(squares, 0)
    return sums, squares


@triton.jit(do_not_specialize_on_alignment=["Order", "Starts"])
def project_down(
    X,
    Down,
    Ranks,
    Inner,
    Squares,
    Order,
    Starts,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    AGAIN: tl.constexpr,
    BM: tl.constexpr,
    BR: tl.constexpr,
    BK: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """The grid is (tiles of ranks, SPLITS, groups), and goes round AGAIN if it has too few tiles.

    The warps share out a step of K in SLICES. If a split is one step, its weights come early.
    """
    release_if(True, PDL)
    STEP: tl.constexpr = SLICES * BK
    SPAN: tl.constexpr = (K + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    tl.static_assert((SPLITS - 1) * SPAN < K)
    lowest, split = tl.program_id(0) * BR, tl.program_id(1)
    slots = tl.arange(0, padded(SLOTS + 1))
    ranks = tl.load(Ranks + slots, mask=slots < SLOTS, other=0)  # all, to save a round trip
    spare, slot, rows, live = find_tokens(tl.program_id(2), Order, Starts, 0, SLOTS, BM)
    rank = tl.max(tl.where(slots == slot, ranks, 0))
    if spare | (lowest >= tl.maximum(rank, 1)):
        return
    k = split * SPAN + tl.arange(0, BK)[None, :]
    if SLICES > 1:
        k = k[None] + BK * tl.arange(0, SLICES)[:, None, None]
    inputs, weights = X + rows * K, Down + slot.to(tl.int64) * (RANK * K)
    early = load_ranks(weights, lowest, rank, k, K, K, BR) if SPAN == STEP else None
    wait(PDL)

    if rank == 0:
        return
    sums, squares = multiply(
        inputs, live, weights, early, lowest, rank, k, K, SPAN, STEP, BR, STAGES
    )
    inner, wanted, apart = inner_tile(Inner, rows, live, lowest, rank, RANK, SPLITS, BR)
    tl.store(inner + split * apart, sums, mask=wanted)
    if Squares is not None:
        tl.store(Squares + rows * SPLITS + split, squares, mask=live & (lowest == 0))
    if AGAIN:
        stride = tl.num_programs(0) * BR
        for first in tl.range(lowest + stride, rank, stride, num_stages=1):
            sums, squares = multiply(
                inputs, live, weights, None, first, rank, k, K, SPAN, STEP, BR, STAGES
            )
            inner, wanted, apart = inner_tile(Inner, rows, live, first, rank, RANK, SPLITS, BR)
            tl.store(inner + split * apart, sums, mask=wanted)


@triton.jit
def add_splits(pointers, wanted, apart, SPLITS: tl.constexpr):
    """Always in the same order, so that results repeat."""
    total = tl.load(pointers, mask=wanted, other=0.0)
    for i in tl.static_range(1, SPLITS):
        total += tl.load(pointers + i * apart, mask=wanted, other=0.0)
    return total


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["Order", "Starts"])
def project_up(
    Product,
    Up,
    Spans,
    Out,
    Inner,
    Squares,
    Order,
    Starts,
    tokens,
    eps,
    scale,
    N: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    GATE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BM: tl.constexpr,
    BR: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
):
    """Out = or += scale * gate(Product + Inner @ Up), N wide. The grid is (tiles of N, groups).

    Where projections share a layer, most of Up is zero. Spans is [SLOTS + 1, halves, stretches, 2]:
    the first and the end of the ranks that are not. BR of them come early.
    """
    tl.static_assert(STRETCH % BN == 0)
    release_if(True, PDL)
    HALVES: tl.constexpr = 1 if GATE is None else 2
    WIDTH: tl.constexpr = HALVES * N
    spare, slot, rows, live = find_tokens(tl.program_id(1), Order, Starts, tokens, SLOTS, BM)
    if spare:
        return
    n = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    weights = Up + slot.to(tl.int64) * (RANK * WIDTH)
    firsts, ends, early = (), (), ()
    for h in tl.static_range(HALVES):
        stretch = (slot * HALVES + h) * tl.cdiv(N, STRETCH) + tl.program_id(0) * BN // STRETCH
        firsts += (tl.load(Spans + 2 * stretch) // GRAIN * GRAIN,)
        ends += (tl.load(Spans + 2 * stretch + 1),)
    for h in tl.static_range(HALVES):
        early += (load_ranks(weights + h * N, firsts[h], ends[h], n, WIDTH, N, BR),)
    wait(PDL)

    out, in_range = Out + rows * N + n, live & (n < N)
    residual = tl.load(out, mask=in_range) if RESIDUAL else 0.0
    products, inners, halves = (), (), ()
    for h in tl.static_range(HALVES):
        products += (tl.load(Product + rows * WIDTH + h * N + n, mask=in_range),)
    for h in tl.static_range(HALVES):
        tile = inner_tile(Inner, rows, live, firsts[h], ends[h], RANK, SPLITS, BR)
        inners += (add_splits(*tile, SPLITS),)
    written, factor = live & (ends[0] + ends[HALVES - 1] > 0), 1.0
    if Squares is not None:
        factor = tl.rsqrt(add_splits(Squares + rows * SPLITS, written, 1, SPLITS) / K + eps)
    # Also without a norm, or Triton takes each split through shared memory before loading the next.
    factor = tl.where(written, factor, 0.0)
    for h in tl.static_range(HALVES):
        y = tl.dot((inners[h] * factor).to(early[h].dtype), early[h], products[h].to(tl.float32))
        for first in tl.range(firsts[h] + BR, ends[h], BR, num_stages=1):
            w = load_ranks(weights + h * N, first, ends[h], n, WIDTH, N, BR)
            tile = inner_tile(Inner, rows, live, first, ends[h], RANK, SPLITS, BR)
            y = tl.dot((add_splits(*tile, SPLITS) * factor).to(w.dtype), w, y)
        halves += (y,)
    y = halves[0] if GATE is None else gated_by(halves[0], halves[1], GATE)
    tl.store(out, y * scale + residual, mask=in_range)
