"""Sampling without a sort.

One pass over the logits leaves a summary of each CHUNK of a row: its peak, and its mass relative
to that peak. Everything after it reads the summaries, and only those chunks that they point to.
Summaries are [rows, 3, CHUNKS]; the third line counts the logits above a given token's.
"""

import triton
import triton.language as tl

from ferrule_gpu.kernels.heads import padded
from ferrule_gpu.kernels.overlap import release_if, wait

CHUNK = tl.constexpr(128)
INF = tl.constexpr(float("inf"))
UNDERFLOW = tl.constexpr(100.0)
"""In float32, exp of anything further below zero is nothing."""


@triton.constexpr_function
def chunks_in(vocab_size):
    return -(-vocab_size // CHUNK.value)


@triton.jit
def load_logits(Logits, ids, V: tl.constexpr):
    """Of the row of this program."""
    row = Logits + tl.program_id(0).to(tl.int64) * V
    return tl.load(row + ids, mask=ids < V, other=-INF).to(tl.float32)


@triton.jit
def load_summary(Summaries, line, otherwise, V: tl.constexpr):
    chunk = tl.arange(0, padded(chunks_in(V)))
    pointers = Summaries + (tl.program_id(0) * 3 + line) * chunks_in(V) + chunk
    return tl.load(pointers, mask=chunk < chunks_in(V), other=otherwise)


@triton.jit
def load_temperature(Temperature):
    """One for a greedy row, which has no use for it."""
    temperature = tl.load(Temperature + tl.program_id(0))
    return tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def mass(logits, peak, temperature):
    return tl.where(logits > -INF, tl.exp((logits - peak) * (1 / temperature)), 0.0)


@triton.jit
def restrict(Logits, Masks, Out, V: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    release_if(True, PDL)
    wait(PDL)
    row, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(Masks + row * ((V + 31) // 32) + ids // 32, mask=ids < V)
    x = tl.where((words >> (ids % 32)) & 1 != 0, load_logits(Logits, ids, V), -INF)
    tl.store(Out + row.to(tl.int64) * V + ids, x, mask=ids < V)


@triton.jit
def adjust(
    Logits,
    Rows,
    Repetition,
    Presence,
    Frequency,
    Bias,
    InPrompt,
    Counts,
    Out,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    release_if(True, PDL)
    wait(PDL)
    row, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    entries, live = tl.load(Rows + row).to(tl.int64) * V + ids, ids < V
    x = load_logits(Logits, ids, V) + tl.load(Bias + entries, mask=live)
    counts, repetition = tl.load(Counts + entries, mask=live), tl.load(Repetition + row)
    seen = tl.load(InPrompt + entries, mask=live) | (counts > 0)
    x = tl.where(seen, tl.where(x > 0, x / repetition, x * repetition), x)
    x -= tl.load(Frequency + row) * counts + tl.where(counts > 0, tl.load(Presence + row), 0.0)
    tl.store(Out + row.to(tl.int64) * V + ids, x, mask=live)


@triton.jit
def summarise(
    Logits,
    Temperature,
    Cutoffs,
    TokenIds,
    Summaries,
    V: tl.constexpr,
    BC: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes BC chunks of a row. Logits under the row's cutoff count for nothing."""
    release_if(True, PDL)
    wait(PDL)
    row, chunk = tl.program_id(0), tl.program_id(1) * BC + tl.arange(0, BC)
    x = load_logits(Logits, chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], V)
    if Cutoffs is not None:
        x = tl.where(x >= tl.load(Cutoffs + row), x, -INF)
    peaks, live = tl.max(x, 1), chunk < chunks_in(V)
    temperature = 1.0 if Temperature is None else load_temperature(Temperature)
    out = Summaries + row * 3 * chunks_in(V) + chunk
    tl.store(out, peaks, mask=live)
    tl.store(out + chunks_in(V), tl.sum(mass(x, peaks[:, None], temperature), 1), mask=live)
    if TokenIds is not None:
        above = x > load_logits(Logits, tl.maximum(tl.load(TokenIds + row), 0), V)
        tl.store(out + 2 * chunks_in(V), tl.sum(above.to(tl.float32), 1), mask=live)


@triton.jit
def weigh(row, level, V: tl.constexpr, BC: tl.constexpr, BY_MASS: tl.constexpr):
    """The count or mass of the logits at or above `level`, and the nearest logit on each side."""
    Logits, List, peaks, peak, temperature = row
    reach = (peaks >= level) & (peaks > -INF)
    num_listed = tl.sum(reach.to(tl.int32))
    tl.debug_barrier()
    tl.store(List + tl.cumsum(reach.to(tl.int32)) - 1, tl.arange(0, peaks.shape[0]), mask=reach)
    tl.debug_barrier()
    weights = tl.zeros((BC, CHUNK), tl.float32)
    above, below = weights + INF, weights - INF
    for first in range(0, num_listed, BC):
        i = first + tl.arange(0, BC)[:, None]
        chunk = tl.load(List + i, mask=i < num_listed, other=chunks_in(V))
        x = load_logits(Logits, chunk * CHUNK + tl.arange(0, CHUNK)[None, :], V)
        weights += tl.where(x >= level, mass(x, peak, temperature) if BY_MASS else 1.0, 0.0)
        above = tl.where(x >= level, tl.minimum(above, x), above)
        below = tl.where(x < level, tl.maximum(below, x), below)
    unlisted = tl.max(tl.where(reach, -INF, peaks))
    return tl.sum(weights), tl.min(above), tl.maximum(tl.max(below), unlisted)


@triton.jit
def bisect(row, low, goal, V: tl.constexpr, BC: tl.constexpr, BY_MASS: tl.constexpr):
    """The highest level, from `low` up, at or above which the logits weigh at least `goal`.

    Both bounds jump to logits that exist, so it ends after about log2 of their number of rounds.
    """
    peaks, high = row[2], row[3]
    peak_weights = mass(peaks, high, row[4]) if BY_MASS else 1.0
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        if tl.sum(tl.where(peaks >= middle, peak_weights, 0.0)) >= goal:
            low = middle  # the peaks alone are enough, and no logit need be read
        else:
            weight, above, below = weigh(row, middle, V, BC, BY_MASS)
            low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit
def find_cutoffs(
    Logits,
    Summaries,
    Temperature,
    MinP,
    TopK,
    TopP,
    Lists,
    Cutoffs,
    V: tl.constexpr,
    BC: tl.constexpr,
    PDL: tl.constexpr,
):
    """The lowest logit of each row that min-p, top-k and top-p keep."""
    release_if(True, PDL)
    index, temperature = tl.program_id(0), load_temperature(Temperature)
    min_p, top_k, top_p = tl.load(MinP + index), tl.load(TopK + index), tl.load(TopP + index)
    wait(PDL)
    peaks = load_summary(Summaries, 0, -INF, V)
    peak = tl.max(peaks)
    row = (Logits, Lists + index * chunks_in(V), peaks, peak, temperature)
    cutoff = peak + temperature * tl.maximum(tl.log(min_p), -UNDERFLOW)
    if top_k < V:
        cutoff = bisect(row, cutoff, top_k.to(tl.float32), V, BC, False)
    if top_p < 1:
        if (top_k < V) | (min_p > 0):
            total, _, _ = weigh(row, cutoff, V, BC, True)
        else:
            total = tl.sum(load_summary(Summaries, 1, 0.0, V) * mass(peaks, peak, temperature))
        # All the tokens under this level together have less mass than top-p leaves out.
        negligible = peak + temperature * tl.log((1 - top_p) * total / V)
        cutoff = bisect(row, tl.maximum(cutoff, negligible), top_p * total, V, BC, True)
    tl.store(Cutoffs + index, tl.minimum(cutoff, peak))


@triton.jit
def locate(weights, fraction):
    """Where the running sum passes that fraction of the total, and how far into that weight."""
    index, running = tl.arange(0, weights.shape[0]), tl.cumsum(weights)
    goal = fraction * tl.sum(weights)
    last = tl.max(tl.where(weights > 0, index, 0))  # in case rounding leaves the goal unreached
    found = tl.min(tl.where((running > goal) & (weights > 0), index, last))
    return found, tl.sum(tl.where(index == found, 1 - (running - goal) / weights, 0.0))


@triton.jit
def draw(Logits, Summaries, Temperature, Uniform, Cutoffs, Out, V: tl.constexpr, PDL: tl.constexpr):
    """Picks a chunk by its mass, and then a token within it, with the one random number."""
    row, temperature = tl.program_id(0), load_temperature(Temperature)
    greedy, fraction = tl.load(Temperature + row) == 0, tl.load(Uniform + row)
    wait(PDL)
    peaks = load_summary(Summaries, 0, -INF, V)
    if greedy:
        chunk = tl.argmax(peaks, 0)
    else:
        masses = load_summary(Summaries, 1, 0.0, V) * mass(peaks, tl.max(peaks), temperature)
        chunk, fraction = locate(masses, fraction)
    x = load_logits(Logits, chunk * CHUNK + tl.arange(0, CHUNK), V)
    if Cutoffs is not None:
        x = tl.where(x >= tl.load(Cutoffs + row), x, -INF)
    if greedy:
        offset = tl.argmax(x, 0)
    else:
        offset, _ = locate(mass(x, tl.max(x), temperature), fraction)
    usable = tl.abs(tl.max(peaks)) < INF
    tl.store(Out + row, tl.where(usable, tl.minimum(chunk * CHUNK + offset, V - 1), -1))


@triton.jit(do_not_specialize=["count"])
def report(
    Logits,
    Summaries,
    TokenIds,
    Ids,
    Values,
    Ranks,
    count,
    V: tl.constexpr,
    NORMALISE: tl.constexpr,
    PDL: tl.constexpr,
):
    """The given token of each row, then the `count` likeliest, taken one at a time."""
    wait(PDL)
    row, peaks = tl.program_id(0), load_summary(Summaries, 0, -INF, V)
    peak, shift = tl.max(peaks), 0.0
    if NORMALISE:
        shift = peak + tl.log(tl.sum(load_summary(Summaries, 1, 0.0, V) * mass(peaks, peak, 1.0)))
    Ids, Values, token = (
        Ids + row * (count + 1),
        Values + row * (count + 1),
        tl.load(TokenIds + row),
    )
    tl.store(Ids, token)
    tl.store(Values, load_logits(Logits, tl.maximum(token, 0), V) - shift)
    tl.store(Ranks + row, tl.sum(load_summary(Summaries, 2, 0.0, V)).to(tl.int32) + 1)
    last_value, last_id = INF, -1
    for rank in range(1, count + 1):
        chunk = tl.argmax(peaks, 0)
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = load_logits(Logits, ids, V)
        x = tl.where((x < last_value) | ((x == last_value) & (ids > last_id)), x, -INF)
        last_value, offset = tl.max(x, 0, return_indices=True)
        last_id = chunk * CHUNK + offset
        tl.store(Ids + rank, tl.minimum(last_id, V - 1))
        tl.store(Values + rank, last_value - shift)
        runner_up = tl.max(tl.where(ids == last_id, -INF, x))
        peaks = tl.where(tl.arange(0, peaks.shape[0]) == chunk, runner_up, peaks)
