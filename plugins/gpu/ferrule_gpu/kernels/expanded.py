"""Latent attention in its expanded form, which takes far less arithmetic for each query and key.

A launch takes some of the heads. Their keys and values are [heads, capacity, K or V] in a
workspace, where each request has whole blocks side by side, and zeros beyond its length.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels import heads
from ferrule_gpu.kernels.heads import PAGE, padded
from ferrule_gpu.kernels.latent import load_rows, load_turned, no_keys, store_rows
from ferrule_gpu.kernels.overlap import release_if, wait
from ferrule_gpu.kernels.prefill import load_whole

BLOCK = tl.constexpr(3)
"""Words: request, place in its table, tokens from there to its end."""
ITEM = tl.constexpr(4)
"""Words: the request's first row in the workspace, first token, count, first position."""


@triton.jit
def expanded(latents, live, Up, L: tl.constexpr, N: tl.constexpr, BK: tl.constexpr):
    """[PAGE, 1] pointers to latents, by N rows of Up."""
    n, sums = tl.arange(0, padded(N))[:, None], tl.zeros((PAGE, padded(N)), tl.float32)
    for first in range(0, L, BK):
        k = first + tl.arange(0, BK)[None, :]
        x = tl.load(latents + k, mask=live & (k < L), other=0.0)
        w = tl.load(Up + n * L + k, mask=(n < N) & (k < L), other=0.0)
        sums = tl.dot(x, tl.trans(w), sums)
    return sums


@triton.jit(
    do_not_specialize=["table_width", "capacity", "first_head"],
    do_not_specialize_on_alignment=["Blocks"],
)
def expand(
    Latents,
    Turned,
    Up,
    Table,
    Blocks,
    Keys,
    KeysTurned,
    Values,
    table_width,
    capacity,
    first_head,
    L: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Fills the workspace with the listed Blocks, which begin with their number."""
    head, token = tl.program_id(0), tl.arange(0, PAGE)[:, None]
    up, num_blocks = Up + (first_head + head) * ((K + V) * L), tl.load(Blocks)
    wait(PDL)
    release_if(True, PDL)
    for index in range(tl.program_id(1), num_blocks, tl.num_programs(1)):
        listed = Blocks + 1 + index * BLOCK
        block = tl.load(Table + tl.load(listed) * table_width + tl.load(listed + 1))
        live, latents = token < tl.load(listed + 2), Latents + block.to(tl.int64) * (PAGE * L)
        latents, row = latents + token * L, (head * capacity + index * PAGE + token).to(tl.int64)
        store_rows(Keys + row * K, expanded(latents, live, up, L, K, BK), True, K)
        store_rows(Values + row * V, expanded(latents, live, up + K * L, L, V, BK), True, V)
        if first_head + head == 0:  # the same for all heads
            turned = heads.load_tile(Turned, block * PAGE, tl.reshape(live, (PAGE,)), R)
            store_rows(KeysTurned + row * R, turned, True, R)


@triton.jit(do_not_specialize=["capacity", "first_head"], do_not_specialize_on_alignment=["Items"])
def attend_expanded(
    Q,
    Rope,
    Keys,
    KeysTurned,
    Values,
    KeyCopier,
    TurnedCopier,
    ValueCopier,
    Items,
    Out,
    q_stride,
    capacity,
    first_head,
    scale,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    V: tl.constexpr,
    BM: tl.constexpr,
    BT: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes one head of one item: up to BM tokens of a prompt, or none."""
    item, m = Items + tl.program_id(1) * ITEM, tl.arange(0, BM)[:, None]
    base, count, oldest = tl.load(item), tl.load(item + 2), tl.load(item + 3)
    wait(PDL)
    release_if(True, PDL)
    if count == 0:
        return
    head, own_base = first_head + tl.program_id(0), tl.program_id(0) * capacity + base
    member = tl.minimum(m, count - 1)
    token, position = (tl.load(item + 1) + member).to(tl.int64), oldest + member
    source, angles = (
        Q + token * q_stride + head * (K + R),
        heads.load_halves(Rope + position * R, R),
    )
    q, q_turned = load_rows(source, K), load_turned(source + K, angles, R)

    # Up to the edge every query sees every key. Beyond it, scores need masks.
    state, edges = no_keys(BM, V), (0, (oldest + 1) // BT * BT, oldest + count)
    for masked in tl.static_range(2):
        for at in tl.range(edges[masked], edges[masked + 1], BT, num_stages=STAGES):
            k = load_whole(Keys, KeyCopier, own_base + at, K, BT)
            turned = load_whole(KeysTurned, TurnedCopier, base + at, R, BT)
            v = load_whole(Values, ValueCopier, own_base + at, V, BT)
            scores = tl.dot(q, tl.trans(k), tl.dot(q_turned, tl.trans(turned)))
            if masked:
                scores = tl.where(at + tl.arange(0, BT)[None, :] <= position, scores, -float("inf"))
            state = heads.absorb(state, scores, v, scale, False)
    store_rows(Out + (token * HEADS + head) * V, state[0] / state[2][:, None], m < count, V)
