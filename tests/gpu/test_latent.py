import random

import numpy as np
import pytest
import torch

from ferrule import LLM, SamplingParams, testing
from ferrule.backend import Layout, Shape
from ferrule.discovery import Plugins
from ferrule.worker.shapes import Shapes
from ferrule_gpu import latent_plan
from ferrule_gpu.latent import GpuLatent
from tests.gpu import rig
from tests.gpu.compile_for import TARGETS
from tests.gpu.latent_rig import PUBLISHED, LatentPair, latent_spec
from tests.support import accuracy, tiny_checkpoint
from tests.support.families import LATENT

ABSORBED = {"write_latents", "project", "attend_latents", "merge"}
EXPANDED = {"expand", "attend_expanded"}
SMALL = latent_spec(3, 48, 32, 16, 16)
on_a_card = pytest.mark.skipif(not rig.ON_GPU, reason="too large to interpret")
long = pytest.mark.long


def platform(target, processors=None):
    """A card cannot follow another vendor's rules, so there it has its own in their place."""
    if rig.ON_GPU or target in rig.TARGETS:
        on = rig.platform(target if target in rig.TARGETS else "sm_90")
    else:
        on = rig.Interpreted("rocm", rig.DEVICE, TARGETS[target])
    rules = on.launcher.target
    on.launcher.target = rules._replace(processors=processors or rules.processors)
    return on


def check(pair, counts, **options):
    assert pair.error(counts, **options) < 1.5 * rig.TOLERANCE[pair.spec.dtype]


@pytest.mark.parametrize(
    ("target", "spec"),
    [
        ("sm_90", SMALL),
        ("gfx942", latent_spec(2, 32, 16, 48, 48, torch.float16)),
        *(pytest.param(target, SMALL, marks=long) for target in TARGETS if target != "sm_90"),
    ],
)
def test_prompts_chunks_and_decodes_match_the_reference(target, spec, launched):
    """With so few processors that each has several items, of several tiles."""
    pair = LatentPair(spec, platform(target, processors=3), 2048)
    check(pair, {"a": 127})
    assert set(launched) == ABSORBED
    check(pair, {"a": 1, "b": 150, "c": 1})
    assert set(launched) == ABSORBED | EXPANDED
    check(pair, {"a": 1, "c": 20, "b": 131})
    check(pair, {"a": 1, "b": 1, "c": 1}, decode=True)
    check(pair, {"b": 1}, decode=True, context=4096)
    check(pair, {"b": 9})


def test_heads_beyond_one_tile_are_shared_among_programs():
    pair = LatentPair(latent_spec(67, 16, 16, 16, 16), platform("sm_90", processors=4), 512)
    check(pair, {"a": 3, "b": 1})
    check(pair, {"a": 1, "b": 1}, decode=True)


def test_a_request_reads_what_another_writes_in_the_same_step():
    pair = LatentPair(SMALL, platform("sm_90", processors=3), 1024)
    pair.reserve("writer", 140)
    for reader in "single", "chunk", "prompt":
        pair.share(reader, "writer", 1)
    check(pair, {"single": 1, "chunk": 9, "prompt": 128, "writer": 140})


@pytest.mark.parametrize(
    ("cached", "new", "turns", "absorbed"),
    [(200, 380, 2, 0), (400, 130, 3, 0), (1100, 130, 3, 130)],
)
def test_heads_are_expanded_in_turns_until_a_context_no_longer_fits(
    cached, new, turns, absorbed, launched
):
    pair = LatentPair(SMALL, platform("sm_90", processors=1), 4096)
    pair.invent({"a": cached + 1, "twin": cached + 1})
    context = (cached + new) // 128 * 128 + 128
    check(pair, {"a": new}, context=context)
    assert launched.count("expand") == turns
    assert pair.step({"twin": new}, context=context).plan[0] == absorbed


def test_one_long_request_among_short_ones_fills_the_device():
    on = platform("sm_90", processors=40)
    pair = LatentPair(SMALL, on, 8192)
    pair.invent({"short": 70, "long": 4850})
    check(pair, {"short": 1, "long": 1}, decode=True, context=8192)
    step = pair.step({"short": 1, "long": 1}, decode=True, context=8192)
    lists = latent_plan.divide(on.launcher.target, SMALL, step.shape).lists
    assert np.count_nonzero(np.diff(step.plan[lists.shares].cpu())) == 40


@long
def test_a_model_is_as_accurate_as_transformers(tmp_path, monkeypatch, launched):
    monkeypatch.setattr(Plugins, "start", lambda _: platform("sm_90", processors=4))
    settings = LATENT | {"q_lora_rank": None, "first_k_dense_replace": 99}
    folder = tiny_checkpoint(tmp_path, "deepseek_v2", **settings)
    llm = LLM(folder, dtype="bfloat16", max_num_batched_tokens=160, kv_cache_memory_bytes=2**20)
    tokens = random.Random(0).choices(range(3, 300), k=200)
    prompts = [tokens[:190], tokens[:128] + tokens[150:160], tokens[-1:]]
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=5)
    outputs = llm.generate(prompts, params, use_tqdm=False)

    assert set(launched) > ABSORBED | EXPANDED
    assert len(llm._pipeline.executor.runner.graphs) > 2
    ours, theirs = accuracy.errors(folder, outputs, torch.bfloat16, rig.DEVICE)
    assert ours < 1.5 * theirs


@long
def test_it_passes_the_conformance_suite():
    report = testing.check(platform("sm_90", processors=4), only=["latent"], timed=False)
    assert report.failure is None
    assert [(r.kernel.rpartition(".")[2], r.status) for r in report.results] == [
        ("GpuLatent", "passed")
    ]


@on_a_card
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize("model", PUBLISHED)
def test_every_configuration_is_right_at_published_sizes(model, target):
    pair = LatentPair(PUBLISHED[model], platform(target), 2**16)
    for count in 2048, 2048, 700, 130, 40:
        check(pair, {"long": count}, context=16384)
    check(pair, {"long": 1} | {i: 1 + 3 * i for i in range(64)}, context=16384)
    for size in 1, 2, 8, 24, 64:
        uneven = dict.fromkeys(["long", *range(1, size)], 1)
        check(pair, uneven, decode=True, context=16384)
        check(pair, uneven | {0: 40}, context=16384)


@pytest.mark.parametrize("sizes", [(16, 1024), (16, 512, 192), (16, 512, 128, 8)])
def test_sizes_that_no_tile_fits_are_refused(sizes):
    assert "multiple of 16, up to" in GpuLatent.refuses(latent_spec(*sizes))


@pytest.mark.parametrize("seed", range(100))
def test_a_plan_covers_each_context_once_in_equal_shares(seed):
    draw = np.random.default_rng(seed)
    spec, target = latent_spec(int(draw.choice([1, 16, 20, 128]))), list(TARGETS.values())[seed % 7]
    counts = draw.integers(1, draw.choice([2, 40, 400]), draw.choice([1, 2, 20]))
    lengths = counts + (30000 * draw.random(len(counts)) ** draw.choice([0, 1, 8])).astype(int)
    positions = np.concatenate([np.arange(n - c, n) for c, n in zip(counts, lengths, strict=True)])
    shape = Shape(len(positions), len(counts), 32768, bool(counts.max() == 1))
    host = Layout(positions, positions, np.r_[0, counts.cumsum()], lengths, None)
    absorption, expansion, lists = division = latent_plan.divide(target, spec, shape)
    plan = np.full(lists[-1].stop, 2**30, np.int32)
    latent_plan.plan(division, host, plan)

    owners, spans = np.arange(len(counts)).repeat(counts), {}
    items, shares = plan[lists.absorbed].reshape(-1, 8), plan[lists.shares]
    for request, first, count, position, start, end, part, parts in items[: shares[-1]]:
        for i in range(count):
            assert (owners[first + i], positions[first + i]) == (request, position + i)
            spans.setdefault(first + i, []).append((start, end, part + i * parts if parts else -1))
    merges = {t: range(a, a + n) for t, a, n in plan[lists.merges].reshape(-1, 3) if n}
    for token, found in spans.items():
        starts, ends, parts = zip(*found, strict=True)
        assert starts == (0, *ends[:-1])
        assert positions[token] < ends[-1] <= lengths[owners[token]]
        assert list(parts) == list(merges.get(token, [-1]))
    taken = [part for parts in merges.values() for part in parts]
    assert len(set(taken) & set(range(absorption.num_parts))) == len(taken)
    work = np.r_[0, (items[:, 5] - items[:, 4]).cumsum()][shares]
    assert np.diff(work).max() <= (work[-1] + 160 * shares[-1]) / absorption.num_shares + 256

    assert plan[lists.tokens][1 : 1 + plan[0]].tolist() == list(spans)
    blocks, done = plan[lists.blocks][1:].reshape(-1, 3), list(spans)
    for base, first, count, position in plan[lists.expanded].reshape(-1, 4):
        done += range(first, first + count)
        for at in range(0, position + count, 128):
            wanted = [owners[first], at // 128, lengths[owners[first]] - at]
            assert blocks[(base + at) // 128].tolist() == wanted
    assert sorted(done) == list(range(shape.tokens))
    assert expansion.heads * expansion.capacity * 320 <= 3 * shape.tokens * spec.heads * 576


@pytest.mark.parametrize("model", PUBLISHED)
def test_no_plan_is_larger_than_the_worker_makes_room_for(model):
    shapes, spec = Shapes(2048, 512, 163840), PUBLISHED[model]
    largest = shapes.largest(8192)
    eager = [largest._replace(tokens=tokens) for tokens in range(2049, 8192, 97)]
    sizes = [
        latent_plan.divide(TARGETS["sm_90"], spec, shape).lists[-1].stop
        for shape in (largest, *eager, *shapes.every())
    ]
    assert max(sizes) == sizes[0]
