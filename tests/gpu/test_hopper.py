"""Hopper's own kernels, at the edges that published models miss. It needs such a card."""

import pytest
import torch

from ferrule.backend import Format, Linear
from ferrule_cuda import linear_tiles, quantised_tiles
from ferrule_cuda.linear_tiles import MatmulTile
from tests.gpu import rig
from tests.gpu.models import MODELS
from tests.gpu.native_rig import checker

FEATURES = ["", "norm bias", "norm bias swiglu", "bias residual", "norm residual"]
TILES = [
    *(MatmulTile(72, width, 1, 3) for width in linear_tiles.WIDTHS),
    *(MatmulTile(24, 32, splits, 16) for splits in (1, 2, 3, 4)),
    MatmulTile(256, 64, 3, 3),
    MatmulTile(200, 112, 2, 3),
    MatmulTile(136, 160, 4, 3),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_matmul_tile_takes_every_feature(monkeypatch, tile, dtype):
    """No tile divides the layer, and at the most rows a block takes several of them."""
    monkeypatch.setattr(linear_tiles, "choose", lambda *_: tile)
    for features in FEATURES:
        spec = rig.linear_spec(1216, 2080, features, dtype)
        rig.check_linear(spec, [17, 75, 1301], rig.platform("native"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("codes", ["fp8", "int8"])
def test_each_matmul_tile_takes_codes(monkeypatch, codes, features, dtype):
    spec = rig.linear_spec(1152, 2080, features, dtype)
    check = checker(spec, Format(codes, narrow_inputs=True), 1301)
    for tile in (tile for tile in TILES if tile.width in quantised_tiles.WIDTHS):
        monkeypatch.setattr(quantised_tiles, "many_rows", lambda *_, tile=tile: tile)
        for rows in 17, 75, 1301:
            assert check(rows) == {"quantised_matmul"}


@pytest.mark.parametrize("operation", ["qkv", "out", "gate_up", "down"])
def test_published_layers_are_right_in_fp8(operation):
    spec = MODELS["llama-3.1-8b"].linears()[operation]
    check = checker(spec, Format("fp8", narrow_inputs=True), 256)
    for rows in 17, 64, 128, 256:
        assert check(rows) == {"quantised_matmul"}


def test_a_long_prompt_through_a_fused_layer_is_right():
    spec = rig.linear_spec(576, 1536, "norm swiglu")
    rig.check_linear(spec, [2049, 4321], rig.platform("native"))


@pytest.mark.parametrize("model", ["qwen3-0.6b", "llama-3.2-1b", "qwen2.5-1.5b"])
def test_short_chunks_after_a_long_context_are_right(model):
    pair = rig.AttentionPair(MODELS[model].attention(), rig.platform("native"), 2**14)
    errors = [pair.error({"long": 6000, "short": 20}, context=16384)]
    for counts in {"long": 2}, {"long": 150, "short": 1}, {"long": 31, "short": 9, "new": 40}:
        errors.append(pair.error(counts, context=16384))
    assert max(errors) < 1.5 * rig.TOLERANCE[pair.spec.dtype], errors


def test_a_split_product_repeats_exactly():
    kernel, _ = rig.loaded_pair(Linear, rig.linear_spec(8192, 2048), rig.platform("native"))
    x = rig.random(64, 8192)
    assert linear_tiles.choose(kernel.platform.launcher.target, 64, 2048, 8192, False).splits > 2
    first = kernel(x)
    assert all(torch.equal(kernel(x), first) for _ in range(200))
