import numpy as np
import pytest
import torch

from ferrule.backend import Layout, Reach, Shape
from ferrule_gpu import attention_plan, attention_tiles
from ferrule_gpu.attention_tiles import Heads
from tests.gpu import rig

SPECS = {
    "grouped": rig.attention_spec(4, 2, 32, qk_norm=True),
    "odd sizes": rig.attention_spec(3, 1, 48),
    "window": rig.attention_spec(2, 1, 16, window=70),
    "ungrouped float16": rig.attention_spec(1, 1, 64, dtype=torch.float16),
    "many queries": rig.attention_spec(12, 1, 16),
}
CODED = {
    "fp8": rig.attention_spec(3, 1, 48, qk_norm=True, cache_codes="fp8"),
    "int8": rig.attention_spec(4, 2, 32, dtype=torch.float16, cache_codes="int8"),
}

# Each reach spans blocks, so that some tiles need no mask and some blocks are given back.
FEATURED = {
    "window": rig.attention_spec(2, 1, 16, True, 600, late_norm=True, soft_cap=1.5, sinks=True),
    "chunk": rig.attention_spec(2, 1, 16, chunk=700, sinks=True),
    "fp8": rig.attention_spec(
        2, 1, 16, True, 600, late_norm=True, soft_cap=1.5, sinks=True, cache_codes="fp8"
    ),
}
REACHES = [Reach(), Reach(window=1), Reach(window=300), Reach(window=5000), Reach(chunk=8200)]


@pytest.fixture(params=[*SPECS, *(pytest.param(name, marks=pytest.mark.long) for name in CODED)])
def pair(request):
    return rig.AttentionPair((SPECS | CODED)[request.param], rig.platform(), 4096)


def check(pair, counts, **options):
    assert pair.error(counts, **options) < 1.5 * rig.TOLERANCE[pair.spec.dtype]


def test_prompts_chunks_and_decodes_match_the_reference(pair):
    check(pair, {"a": 127})
    check(pair, {"a": 1, "b": 150, "c": 1})
    check(pair, {"a": 1, "c": 1, "b": 131})
    check(pair, {"a": 1, "b": 1, "c": 1}, decode=True)
    check(pair, {"b": 1}, decode=True, context=4096)
    check(pair, {"c": 1})


def test_a_request_reads_what_another_writes_in_the_same_step(pair):
    pair.reserve("writer", 140)
    pair.share("single", "writer", 1)
    pair.share("chunk", "writer", 1)
    check(pair, {"single": 1, "chunk": 9, "writer": 140})


def test_a_chunk_after_a_long_context_is_split(pair):
    check(pair, {"a": 1020, "b": 600, "c": 5}, context=4096)
    check(pair, {"a": 9}, context=16384)  # its last part starts among its own tokens
    check(pair, {"b": 1, "a": 70, "c": 3}, context=16384)


def test_shared_prefixes_give_what_separate_ones_do(pair):
    check(pair, {"a": 260, "b": 128, "alone": 130, "short": 3})
    for request, source, blocks in ("a1", "a", 2), ("a2", "a", 2), ("b1", "b", 1):
        pair.share(request, source, blocks)
    everyone = ["a1", "alone", "b", "a", "short", "b1", "a2"]
    for _ in range(2):
        check(pair, dict.fromkeys(everyone, 1), decode=True, shared_prefix=True)
    check(pair, {"alone": 1, "short": 1}, decode=True, shared_prefix=True)


@pytest.mark.parametrize("name", FEATURED)
def test_features_hold_across_splits_and_shared_prefixes(monkeypatch, name):
    for module in attention_plan, attention_tiles:
        monkeypatch.setattr(module, "LONG_CONTEXT", 256)
    monkeypatch.setattr(attention_plan, "divide", attention_plan.divide.__wrapped__)
    on = rig.platform()
    on.launcher.target = on.launcher.target._replace(processors=8)  # for fewer, larger items
    pair = rig.AttentionPair(FEATURED[name], on, 4096)
    pair.kernel.sinks += 5  # as much as hundreds of keys, so that counting it twice shows
    pair.reference.sinks.copy_(pair.kernel.sinks)
    check(pair, {"a": 1270, "short": 3}, context=4096)
    check(pair, {"a": 20, "short": 1}, context=4096)
    for request, blocks in ("b", 10), ("c", 10), ("behind", 9):
        pair.share(request, "a", blocks)
    everyone = dict.fromkeys(["b", "behind", "short", "a", "c"], 1)
    check(pair, everyone, decode=True, shared_prefix=True, context=4096)
    check(pair, everyone, decode=True, context=4096)
    check(pair, {"a": 130, "b": 1}, context=4096)  # into the next chunk


@pytest.mark.parametrize("seed", range(100))
def test_a_prompt_plan_covers_each_context_once(seed):
    draw, reach = np.random.default_rng(seed), REACHES[seed % 5]
    heads = Heads(int(draw.choice([1, 3, 8, 40])), int(draw.choice([1, 4, 7, 64])), 128)
    counts = draw.integers(2, draw.choice([3, 40, 200]), draw.choice([1, 2, 20]))
    lengths = counts + (60000 * draw.random(len(counts)) ** draw.choice([1, 8])).astype(int)
    positions = np.concatenate([np.arange(n - c, n) for c, n in zip(counts, lengths, strict=True)])
    shape = Shape(len(positions), len(counts), 65536, False)
    host = Layout(positions, positions, np.r_[0, counts.cumsum()], lengths, None)
    division = attention_plan.divide(rig.TARGETS["sm_90"], heads, shape, reach=reach)
    plan = np.ones(division.prefills.stop, np.int32)
    attention_plan.plan(division, heads, shape, host, plan)

    spans, listed = {token: [] for token in range(shape.tokens)}, plan[division.prefills]
    oldest = reach.oldest(positions)
    for _, first, count, start, end, part, parts in listed[1:].reshape(-1, 7)[: listed[0]]:
        assert start > oldest[first] - division.prefill.tokens
        assert start % division.prefill.tokens == 0
        for index in range(count):
            spans[first + index].append((start, end, part + index * parts if parts else -1))
    merges = {t: range(a, a + n) for t, a, n in plan[division.merges].reshape(-1, 3) if n}
    for token, found in spans.items():
        starts, ends, parts = zip(*sorted(found), strict=True)
        assert starts[0] <= oldest[token]
        assert starts[1:] == ends[:-1]
        assert ends[-1] > positions[token]
        assert list(parts) == list(merges.get(token, [-1]))
    taken = [part for parts in merges.values() for part in parts]
    assert len(set(taken) & set(range(division.num_parts))) == len(taken)


@pytest.mark.parametrize("seed", range(200))
def test_a_decode_plan_covers_each_cached_token_once(seed):
    draw, reach = np.random.default_rng(seed), REACHES[seed % 5]
    count, context = int(draw.choice([1, 2, 8, 24, 256])), int(draw.choice([1024, 65536]))
    heads = Heads(int(draw.choice([1, 3, 8, 40])), int(draw.choice([1, 4, 7, 64])), 128)
    lengths = (1 + (context - 1) * draw.random(count) ** draw.choice([0, 1, 8])).astype(np.int32)
    table = np.arange(count * context // 128, dtype=np.int32).reshape(count, -1)
    for request in range(1, count):
        common = draw.integers(table.shape[1])
        table[request, :common] = table[draw.integers(request), :common]
    # The plan is made from a table whose stale entries are all alike, and serves one whose differ.
    oldest = reach.oldest(lengths - 1)
    stale = np.arange(table.shape[1]) < oldest[:, None] // 128
    given, table = np.where(stale, table[0], table), np.where(stale, -1, table)
    shape = Shape(count, count, context, True, bool(seed % 2))
    host = Layout(lengths - 1, lengths, np.arange(count + 1, dtype=np.int32), lengths, given)
    division = attention_plan.divide(rig.TARGETS["sm_90"], heads, shape, reach=reach)
    plan = np.zeros(division.prefills.stop, np.int32)
    attention_plan.plan(division, heads, shape, host, plan)

    spans = {token: [] for token in range(count)}
    for request, token, _, start, end, part in plan[division.decodes].reshape(-1, 6):
        if request >= 0:
            spans[token].append((start, end, part))
    listed, members = plan[division.prefills], plan[division.members].reshape(-1, 2)
    for leader, first, size, start, end, part, _ in listed[1:].reshape(-1, 7)[: listed[0]]:
        for token, first_part in members[first : first + size]:
            own, read = table[[token, leader], start // 128 : end // 128]
            assert (own == read).all()
            assert (read >= 0).all()
            spans[token].append((start, end, first_part + part))
    merges = {t: range(a, a + n) for t, a, n in plan[division.merges].reshape(-1, 3) if n}
    for token, found in spans.items():
        starts, ends, parts = zip(*sorted(found), strict=True)
        assert oldest[token] // 128 * 128 <= starts[0] <= oldest[token]
        assert (*starts[1:], lengths[token] - 1) == ends
        assert list(parts) == list(merges.get(token, [-1]))
        assert max(parts) < division.num_parts


def test_a_window_far_into_a_context_is_planned_as_a_short_context_is():
    def items(length, context, reach):
        heads, shape = Heads(4, 2, 128), Shape(1, 1, context, True)
        division = attention_plan.divide(rig.TARGETS["sm_90"], heads, shape, reach=reach)
        plan, lengths = np.zeros(division.prefills.stop, np.int32), np.array([length], np.int32)
        host = Layout(lengths - 1, lengths, np.arange(2), lengths, None)
        attention_plan.plan(division, heads, shape, host, plan)
        return (plan[division.decodes].reshape(-1, 6)[:, 3:5] - (length - 1024)).tolist()

    assert items(32000, 65536, Reach(window=1024)) == items(1024, 1024, Reach())
