import pytest
import torch

from ferrule.backend import Embedding, EmbeddingSpec, Linear, Norm, NormSpec
from ferrule_gpu import linear_tiles
from ferrule_gpu.linear_tiles import LinearTile
from tests.gpu import rig

FEATURES = ["", "norm bias", "norm swiglu", "residual", "norm bias swiglu residual"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", FEATURES)
def test_linear_matches_the_reference_at_every_size_of_step(features, dtype):
    spec = rig.linear_spec(200, 75, features, dtype)
    rig.check_linear(spec, [1, 2, 7, 16, 24, 100, 130, 600], rig.platform())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "features",
    ["norm bias geglu", "post_norm scale residual", "bias scale residual", "swiglu scale"],
)
def test_what_follows_the_product_matches_the_reference(features, dtype):
    spec = rig.linear_spec(200, 75, features, dtype)
    rig.check_linear(spec, [1, 7, 40], rig.platform())


def test_blas_is_followed_by_the_same(monkeypatch):
    monkeypatch.setattr(linear_tiles, "choose", lambda *_: None)
    rig.check_linear(rig.linear_spec(200, 75, "geglu post_norm residual"), [9], rig.platform())


def test_a_layer_may_have_one_output():
    kernel, reference = rig.loaded_pair(Linear, rig.linear_spec(2048, 1), rig.platform())
    x = rig.random(300, 2048)
    for rows in 1, 5, 24, 70, 300:
        found, expected = kernel(x[:rows]), reference(x[:rows].float())
        assert found.shape == (rows, 1)
        assert rig.error(found.T, expected.T) < rig.TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    ("rows", "tile"),
    [
        (1, LinearTile(1, 4, 256, 1, early=2, norms=True)),
        (1, LinearTile(1, 8, 256, 1, stages=3, norms=True)),
        (5, LinearTile(8, 16, 64, 4, stages=3, tall=True, slices=4, norms=True)),
        (5, LinearTile(16, 64, 128, 4, stages=3, tall=True, norms=True)),
        (9, LinearTile(16, 64, 128, 4, stages=3, tall=True, splits=4)),
        (70, LinearTile(64, 32, 128, 4, stages=3, splits=2)),
    ],
)
def test_each_way_of_cutting_a_large_layer_is_right(monkeypatch, rows, tile):
    monkeypatch.setattr(linear_tiles, "choose", lambda *_: tile)
    rig.check_linear(rig.linear_spec(1096, 40, FEATURES[-1]), [rows], rig.platform())


def test_loading_again_replaces_packed_weights_in_place():
    spec = rig.linear_spec(64, 32, "norm bias swiglu")
    kernel, reference = rig.loaded_pair(Linear, spec, rig.platform())
    address = kernel.weight.data_ptr()
    weights = {name: rig.random(*shape) for name, shape in spec.weight_shapes.items()}
    kernel.load(weights)
    reference.load(weights)
    x = rig.random(3, 64)
    assert rig.error(kernel(x), reference(x.float())) < rig.TOLERANCE[torch.bfloat16]
    assert kernel.weight.data_ptr() == address


@pytest.mark.parametrize("spans", [(), (40,), (300, 50), (512, 64)])
def test_norm_matches_the_reference(spans):
    spec = NormSpec(dtype=torch.bfloat16, width=576, eps=0.1, spans=spans)
    kernel, reference = rig.loaded_pair(Norm, spec, rig.platform())
    x = rig.random(5, 576)
    assert rig.error(kernel(x), reference(x.float())) < rig.TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("scale", [1.0, 72**0.5])
def test_embedding_matches_the_reference(scale):
    spec = EmbeddingSpec(dtype=torch.bfloat16, vocab_size=50, width=72, scale=scale)
    kernel, reference = rig.loaded_pair(Embedding, spec, rig.platform())
    token_ids = torch.tensor([49, 0, 7, 7], dtype=torch.int32, device=rig.DEVICE)
    assert torch.equal(kernel(token_ids), reference(token_ids).bfloat16())
