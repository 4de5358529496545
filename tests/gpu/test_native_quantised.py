"""The CUDA kernels for quantised weights, in every tile. It needs an NVIDIA card."""

import pytest
import torch

from ferrule.backend import Format
from ferrule_cuda import quantised_tiles
from ferrule_cuda.quantised_tiles import WideningTile
from tests.gpu import rig
from tests.gpu.models import MODELS
from tests.gpu.native_rig import checker

INT4 = Format("int4", 128, zeros=True)
FORMATS = [
    Format("fp8"),
    Format("fp8", 128),
    Format("int8"),
    Format("int8", 128, zeros=True),
    Format("int4"),
    INT4,
    Format("int4", 512, order=True),
]
FEATURES = ["", "norm bias swiglu", "norm bias scale residual"]
DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_each_widening_tile_takes_every_feature(monkeypatch, form, features, dtype):
    """The warps have unequal numbers of rounds."""
    check = checker(rig.linear_spec(2816, 192, features, dtype), form, 16)
    for rows in 1, 8, 11, 16:
        for tiles, depth in quantised_tiles.built(rows):
            tile = WideningTile(tiles, depth, 2 * tiles + 1)
            monkeypatch.setattr(quantised_tiles, "few_rows", lambda *_, tile=tile: tile)
            assert check(rows) == {"quantised_linear"}


@pytest.mark.parametrize("form", [Format("fp8"), INT4], ids=str)
@pytest.mark.parametrize("model", ["qwen3-0.6b", "llama-3.1-8b"])
@pytest.mark.parametrize("operation", ["qkv", "out", "gate_up", "down"])
def test_published_layers_are_right_in_a_few_rows(model, operation, form):
    check = checker(MODELS[model].linears()[operation], form, 16)
    for rows in 1, 5, 16:
        assert check(rows) == {"quantised_linear"}
