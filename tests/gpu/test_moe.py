import dataclasses

import pytest
import torch

from ferrule import testing
from ferrule.backend import Clamp, Experts, Groups, Router
from ferrule.testing.moe import judge_routing
from ferrule.testing.numerics import HOST, loaded, random_weights
from ferrule.testing.report import Result
from ferrule_gpu import moe_tiles
from ferrule_gpu.linear_tiles import LinearTile
from ferrule_gpu.moe import GpuExperts, GpuRouter
from tests.gpu import rig
from tests.gpu.mixtures import GROUPED, MIXTURES, mixture, step_with
from tests.rocm import cards

BIASED = {"bias": True, "clamp": Clamp(1.5, 1.702), "scale": 0.5}
LONG = pytest.mark.long
pytestmark = pytest.mark.usefixtures("poisoned")


def real(count):
    return step_with(torch.tensor([count], dtype=torch.int32, device=rig.DEVICE))


def check_router(spec, token_counts, on):
    weights = random_weights(spec)
    kernel = loaded(GpuRouter, spec, weights, on)
    exact = loaded(Router, dataclasses.replace(spec, dtype=torch.float32), weights, HOST)
    for tokens in token_counts:
        x = rig.random(tokens, spec.width, dtype=spec.dtype, std=3)
        judge_routing(Result("router", "GpuRouter"), exact, x.cpu(), kernel(x, real(tokens)))


def check_experts(spec, token_counts, on, skew=1.0):
    """The first experts are busy, and the last may have no token."""
    kernel, exact = rig.loaded_pair(Experts, spec, on)
    assert type(kernel) is GpuExperts
    for tokens in token_counts:
        x, residual = (rig.random(tokens, spec.width, dtype=spec.dtype, std=s) for s in (1.5, 0.1))
        ranks = torch.rand(tokens, spec.experts) - torch.linspace(0, skew, spec.experts)
        ids = ranks.topk(spec.top_k).indices.int().to(rig.DEVICE)
        shares = torch.rand(ids.shape, device=rig.DEVICE) + 0.2
        expected = exact(x.float(), ids, shares, residual.float())
        found = kernel(x, ids, shares, residual.clone())
        assert rig.error(found, expected) < rig.TOLERANCE[spec.dtype], tokens
        assert not rig.ON_GPU or torch.equal(kernel(x, ids, shares, residual), found), tokens


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [
        (1, "norm_and_score choose one_up one_down"),
        (16, "norm_and_score choose grouped grouped combine"),
        (17, "rms_norm score choose sort grouped grouped combine"),
    ],
)
def test_the_number_of_tokens_decides_the_kernels(launched, tokens, kernels):
    router, experts = mixture(72, 24, 5, 2)
    check_router(router, [tokens], rig.platform())
    check_experts(experts, [tokens], rig.platform())
    assert launched[: len(kernels.split())] == kernels.split()


@pytest.mark.parametrize(
    ("count", "top_k", "features"),
    [
        (60, 4, {"bias": True, "renormalise": True}),
        (16, 1, {"sigmoid": True}),
        (60, 6, {"groups": Groups(3, 2, 1), "scale": 16.0}),
        (64, 8, GROUPED),
        (12, 6, {"correction": True, "groups": Groups(4, 2, 3)}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=LONG)])
def test_the_router_takes_every_feature(count, top_k, features, dtype):
    spec, _ = mixture(72, 8, count, top_k, features, dtype)
    check_router(spec, [1, 6, 19], rig.platform())


def test_logits_that_only_float32_tells_apart_are_ranked():
    spec, _ = mixture(16, 8, 4, 1)
    weight = torch.zeros(4, 16)
    weight[:, 0], weight[2, 1] = 8, 2**-12
    weights = {"weight": weight, "norm_weight": torch.ones(16)}
    router = loaded(GpuRouter, spec, weights, rig.platform())
    for tokens in 1, 17:
        x = torch.ones(tokens, 16, dtype=spec.dtype, device=rig.DEVICE)
        assert router(x, real(tokens)).ids.unique().tolist() == [2]


@pytest.mark.parametrize("features", [{}, GROUPED | {"groups": Groups(3, 2, 2)}])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, 0.0])
def test_a_row_with_no_order_gets_distinct_experts(features, value):
    spec, _ = mixture(16, 8, 9, 6, features)
    router = loaded(GpuRouter, spec, random_weights(spec), rig.platform())
    ids = router(rig.random(1, 16).fill_(value), real(1)).ids
    assert len(set(ids[0].tolist()) & set(range(9))) == 6


@pytest.mark.parametrize("tokens", [8, 24])
def test_padding_wakes_no_expert_and_spoils_no_token(tokens):
    on, (router_spec, experts_spec) = rig.platform(), mixture(64, 32, 16, 2)
    router = loaded(GpuRouter, router_spec, random_weights(router_spec), on)
    experts, exact = rig.loaded_pair(Experts, experts_spec, on)
    x = rig.random(tokens, 64)
    x[3:5] = torch.nan
    routing = router(x, real(3))
    assert (routing.ids[3:] == routing.ids[0]).all()
    normed, ids, shares = (each[:3] for each in routing)
    expected = exact(normed.float(), ids, shares, x[:3].float())
    assert rig.error(experts(*routing, x)[:3], expected) < rig.TOLERANCE[x.dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", [{}, BIASED, BIASED | {"weights_input": True}])
def test_the_experts_take_every_feature(features, dtype):
    _, spec = mixture(136, 40, 5, 3, dtype=dtype, **features)
    check_experts(spec, [1, 5, 20], rig.platform())


def test_one_token_loops_over_what_it_cannot_load_early(monkeypatch):
    monkeypatch.setattr(moe_tiles, "one_down", lambda *_: LinearTile(1, 4, 16, 1, early=2))
    check_experts(mixture(18, 80, 4, 3, **BIASED)[1], [1], rig.platform())


@pytest.mark.parametrize("tokens", [31, 32, 33, 64])
def test_experts_that_all_tokens_take_fill_whole_groups(tokens):
    check_experts(mixture(16, 8, 12, 3)[1], [tokens], rig.platform(), skew=100)


def test_a_sort_goes_on_from_one_block_of_tokens_to_the_next():
    check_experts(mixture(16, 8, 10, 9)[1], [260], rig.platform())


def picked():
    targets = (rig.TARGETS | cards.TARGETS).values()
    cases = [(size, k) for size in (16, 32, 64, 128) for k in (512, 2048)]
    return sorted(
        {moe_tiles.grouped(t, *case)._replace(stages=2) for t in targets for case in cases}
    )


@pytest.mark.parametrize("tile", picked(), ids=lambda tile: "x".join(map(str, tile[:3])))
def test_each_tile_is_right_on_a_little_more_than_itself(monkeypatch, tile):
    monkeypatch.setattr(moe_tiles, "group_size", lambda *_: tile.m)
    monkeypatch.setattr(moe_tiles, "grouped", lambda *_: tile)
    _, spec = mixture(max(tile.n, tile.k) + 8, max(tile.n // 2, tile.k) + 8, 2, 1, **BIASED)
    check_experts(spec, [tile.m + 3 * (tile.m > moe_tiles.FEW_TOKENS)], rig.platform(), skew=3)


@LONG
@pytest.mark.parametrize("part", ["router", "experts"])
def test_the_conformance_suite_passes(part):
    report = testing.check(rig.platform(), only=[part], timed=False)
    assert report.failure is None
    assert [(r.kernel.split(".")[-1], r.status) for r in report.results] == [
        (f"Gpu{part.title()}", "passed")
    ]


@pytest.mark.parametrize("model", MIXTURES if rig.ON_GPU else ["granite-3.1-1b-a400m"])
@pytest.mark.parametrize("target", ["sm_90", "sm_86"] if rig.ON_GPU else ["sm_90"])
@LONG
def test_published_sizes_are_right(model, target):
    """With no more experts than leave room for the reference's copies."""
    router, experts = MIXTURES[model]
    count = min(experts.experts, 2**30 // (3 * experts.width * experts.inner))
    sizes = [1, 2, 8, 16, 24, 64, 256, 640, 2048, 8192] if rig.ON_GPU else [1]
    check_router(router, sizes, rig.platform(target))
    check_experts(dataclasses.replace(experts, experts=count), sizes, rig.platform(target))
