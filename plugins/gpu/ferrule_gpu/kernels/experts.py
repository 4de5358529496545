"""The two products of the experts, up and down, for one token and for groups of them.

W is [experts, N, K]. Only `grouped` takes a quantised one, which has a FORM as in codes.py. Gates
and values alternate among the rows of up's. Shares are the routing's weights, and None in the
kernel that is not to apply them.

Up waits before it releases. So whatever came before it has ended when down starts, and down alone
may read the routing and the residual ahead of its wait, past L1, and fetch its weights.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels import codes
from ferrule_gpu.kernels.grouping import find_group
from ferrule_gpu.kernels.heads import padded
from ferrule_gpu.kernels.linear import load_inputs, multiply_codes, prefetch_codes, prefetch_weights
from ferrule_gpu.kernels.overlap import release_if, wait


@triton.jit
def load_weights(
    W, expert, n, k, live, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr, ONCE: tl.constexpr
):
    """W[expert, n, k], broadcast. Zero from K on, and where not `live`, which may be None."""
    if K % STEP != 0:
        live = k < K if live is None else live & (k < K)
    return tl.load(
        W + (expert.to(tl.int64) * N + n) * K + k,
        mask=live,
        other=None if live is None else 0.0,
        eviction_policy="evict_first" if ONCE else "",
    )


@triton.jit
def prefetch_expert(
    W,
    expert,
    first,
    num_bytes,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """The start of BN rows from `first` on."""
    prefetch_weights(W + expert.to(tl.int64) * N * K, first, 0, num_bytes, N, K, BN, THREADS, PDL)


@triton.jit
def load_bias(Bias, expert, n, N: tl.constexpr):
    return tl.load(Bias + expert * N + n).to(tl.float32) if Bias is not None else 0.0


@triton.jit
def activate(y, CLAMP: tl.constexpr, SLOPE: tl.constexpr):
    """[rows, 2 * n] to [rows, n]."""
    gate, value = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    if CLAMP is not None:
        gate, value = tl.minimum(gate, CLAMP), tl.clamp(value, -CLAMP, CLAMP) + 1
    return gate * tl.sigmoid(SLOPE * gate) * value


@triton.jit
def store_tile(Out, rows, live, tile, y, WIDTH: tl.constexpr):
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(Out + rows.to(tl.int64) * WIDTH + columns, y, mask=(columns < WIDTH) & live)


@triton.jit
def one_up(
    X,
    W,
    Bias,
    Shares,
    Ids,
    Out,
    N: tl.constexpr,
    K: tl.constexpr,
    CLAMP: tl.constexpr,
    SLOPE: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program multiplies BN whole rows of one expert, element by element."""
    tile, pair, k = tl.program_id(0), tl.program_id(1), tl.arange(0, padded(K))[None, :]
    n = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    wait(PDL)
    release_if(True, PDL)
    expert = tl.load(Ids + pair)
    x = load_inputs(X, k, tl.full((1, 1), True, tl.int1), K, padded(K)).to(tl.float32)
    w = load_weights(W, expert, n[:, None], k, None, N, K, padded(K), True)
    share = tl.load(Shares + pair) if Shares is not None else 1.0
    bias = load_bias(Bias, expert, n[None, :], N)
    y = tl.sum(w.to(tl.float32) * x, 1)[None, :] * share + bias
    store_tile(Out, pair, True, tile, activate(y, CLAMP, SLOPE), N // 2)


@triton.jit
def load_tiles(
    W, expert, n, k, live, N: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, COUNT: tl.constexpr
):
    """All before any is used, so that all are in flight."""
    tiles = ()
    for i in tl.static_range(COUNT):
        tiles += (load_weights(W, expert, n, k + i * BK, live, N, K, COUNT * BK, True),)
    return tiles


@triton.jit
def add_tiles(products, tiles, X, k, live, K: tl.constexpr, BK: tl.constexpr):
    inputs = ()
    for i in tl.static_range(len(tiles)):
        inputs += (load_inputs(X, k + i * BK, live, K, len(tiles) * BK),)
    for i in tl.static_range(len(tiles)):
        products += tiles[i].to(tl.float32) * inputs[i].to(tl.float32)
    return products


@triton.jit
def one_down(
    X,
    W,
    Bias,
    Shares,
    Ids,
    Out,
    scale,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program adds to BN outputs from all the experts, TILES at a time. The first come early."""
    release_if(True, PDL)
    column, pair = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, padded(TOP))
    n, k = tl.minimum(column, N - 1)[:, None, None], tl.arange(0, BK)[None, None, :]
    row = pair[None, :, None]
    live = row < TOP
    expert = tl.load(Ids + tl.minimum(row, TOP - 1), cache_modifier=".cg")
    early = load_tiles(W, expert, n, k, live, N, K, BK, TILES)
    bias = load_bias(Bias, expert, n, N)
    shares = tl.load(Shares + row, mask=live, cache_modifier=".cg") if Shares is not None else 1.0
    residual = tl.load(Out + column, mask=column < N, cache_modifier=".cg").to(tl.float32)
    wait(PDL)

    products = tl.zeros((BN, padded(TOP), BK), tl.float32)
    products = add_tiles(products, early, X + row * K, k, live, K, BK)
    for start in range(TILES * BK, K, TILES * BK):
        tiles = load_tiles(W, expert, n, k + start, live, N, K, BK, TILES)
        products = add_tiles(products, tiles, X + row * K, k + start, live, K, BK)
    y = tl.where(live, (tl.sum(products, 2, keep_dims=True) + bias) * shares, 0.0)
    tl.store(Out + column, residual + scale * tl.sum(tl.sum(y, 2), 1), mask=column < N)


@triton.jit
def multiply(
    X,
    rows,
    live,
    W,
    expert,
    n,
    N: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    TALL: tl.constexpr,
    STAGES: tl.constexpr,
):
    """X[rows] @ W[expert, n].T in float32. TALL makes W the left operand, as in linear.py."""
    inputs, k = X + tl.where(live, rows, 0).to(tl.int64)[:, None] * K, tl.arange(0, BK)[None, :]
    if TALL:
        products = tl.zeros((n.shape[0], rows.shape[0]), tl.float32)
    else:
        products = tl.zeros((rows.shape[0], n.shape[0]), tl.float32)
    for start in tl.range(0, K, BK, num_stages=STAGES):
        w = load_weights(W, expert, n[:, None], k + start, None, N, K, BK, TALL)
        x = load_inputs(inputs, k + start, live[:, None], K, BK)
        products = tl.dot(w, tl.trans(x), products) if TALL else tl.dot(x, tl.trans(w), products)
    return tl.trans(products) if TALL else products


@triton.jit(do_not_specialize=["tokens", "num_groups", "prefetch_bytes"])
def grouped(
    X,
    W,
    Bias,
    Shares,
    Scales,
    Order,
    InputScales,
    Ids,
    Out,
    Groups,
    Members,
    tokens,
    num_groups,
    prefetch_bytes,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP: tl.constexpr,
    UP: tl.constexpr,
    FORM: tl.constexpr,
    CLAMP: tl.constexpr,
    SLOPE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TALL: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Either product, with a row of Out for each pair.

    The grid is (groups of a band, tiles of W, bands), so that a band meets its X and W in L2.
    """
    group, tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.program_id(1)
    if UP:
        wait(PDL)
    release_if(True, PDL)
    if group >= num_groups:
        return
    has_pairs, expert, pairs, live = find_group(group, Ids, Groups, Members, tokens, TOP, BM)
    if not has_pairs:
        return
    if FORM is not None:
        W += expert.to(tl.int64) * N * codes.stored(K, FORM)
        Scales += expert.to(tl.int64) * N * codes.row_words(K, FORM)
    if not UP:
        if FORM is not None:
            prefetch_codes(W, Scales, tile * BN, 0, prefetch_bytes, N, K, K, BN, FORM, THREADS, PDL)
        elif TALL:  # other tiles are bound by arithmetic
            prefetch_expert(W, expert, tile * BN, prefetch_bytes, N, K, BN, THREADS, PDL)
        wait(PDL)

    n = tl.minimum(tile * BN + tl.arange(0, BN), N - 1)
    rows = pairs // TOP if UP else pairs
    if FORM is None:
        y = multiply(X, rows, live, W, expert, n, N, K, BK, TALL, STAGES)
    else:
        rows = tl.where(live, rows, 0).to(tl.int64)[:, None]
        scales = InputScales + rows if InputScales is not None else None
        order = Order + expert * K if Order is not None else None
        y, _ = multiply_codes(
            X + rows * K, scales, live[:, None], None, order, W, Scales, n, 0,
            N, K, K, BK, BK, FORM, STAGES
        )  # fmt: skip
        y = tl.trans(y)
    if Shares is not None:
        y *= tl.load(Shares + pairs, mask=live)[:, None]
    if Bias is not None:
        y += load_bias(Bias, expert, n[None, :], N)
    if UP:
        y = activate(y, CLAMP, SLOPE)
    store_tile(Out, pairs[:, None], live[:, None], tile, y, N // 2 if UP else N)


@triton.jit
def combine(
    Y, Shares, Out, scale, N: tl.constexpr, TOP: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr
):
    """Adds each token's rows of Y to its row of Out, always in the same order."""
    release_if(True, PDL)
    wait(PDL)
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    residual = tl.load(Out + token * N + n, mask=n < N)
    total = tl.zeros((BN,), tl.float32)
    for choice in tl.static_range(TOP):
        pair = token * TOP + choice
        share = tl.load(Shares + pair) if Shares is not None else 1.0
        total += share * tl.load(Y + pair * N + n, mask=n < N).to(tl.float32)
    tl.store(Out + token * N + n, residual.to(tl.float32) + scale * total, mask=n < N)
