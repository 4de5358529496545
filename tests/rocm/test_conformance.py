"""The kernels under AMD's tile rules, in Triton's interpreter."""

import itertools

import pytest

from ferrule import testing
from ferrule.worker.shapes import Shapes
from ferrule_gpu import attention_plan, attention_tiles, linear_tiles
from tests.gpu import rig
from tests.gpu.models import ATTENTIONS, MODELS
from tests.rocm.cards import TARGETS

SHAPES = list(Shapes(2048, 512, 32768).every())
CASES = list(itertools.product(TARGETS.values(), MODELS.values(), SHAPES))
PLAIN = rig.attention_spec(3, 1, 32, qk_norm=True)
FEATURED = rig.attention_spec(3, 1, 32, True, 270, late_norm=True, soft_cap=1.5, sinks=True)


def platform(name="gfx942"):
    return rig.Interpreted("rocm", rig.DEVICE, TARGETS[name])


def picked_for_linear():
    """Every tile that the rules pick for some card, model and step."""
    tiles = {
        linear_tiles.choose(target, shape.tokens, *spec.weight_shapes["weight"], bool(spec.norm))
        for target, model, shape in CASES
        for spec in model.linears().values()
    }
    return sorted(tiles - {None})


def picked_for_attention(rule):
    layers = *(model.attention() for model in MODELS.values()), *ATTENTIONS.values()
    heads = {
        attention_tiles.Heads(x.kv_heads, x.heads // x.kv_heads, x.head_size, bool(x.cache_codes))
        for x in layers
    }
    return set(itertools.starmap(rule, itertools.product(TARGETS.values(), heads, SHAPES)))


def label(tile):
    return "-".join(str(int(field)) for field in tile)


@pytest.fixture
def pair_with(monkeypatch):
    def pair_with(rule, tile, spec=PLAIN):
        monkeypatch.setattr(attention_tiles, rule, lambda *_: tile)
        monkeypatch.setattr(attention_plan, "divide", attention_plan.divide.__wrapped__)
        return rig.AttentionPair(spec, platform(), 2048)

    return pair_with


def check(pair, counts, **options):
    assert pair.error(counts, **options) < 1.5 * rig.TOLERANCE[pair.spec.dtype]


@pytest.mark.parametrize("tile", picked_for_linear(), ids=label)
def test_each_linear_tile_matches_the_reference(monkeypatch, tile):
    """On a layer that is a little more than the tile in every direction."""
    monkeypatch.setattr(linear_tiles, "choose", lambda *_: tile)
    k = (tile.early + 1) * tile.k * tile.slices * tile.splits + 8
    spec = rig.linear_spec(k, tile.n // 2 + 19, "norm bias swiglu residual")
    rig.check_linear(spec, [1 if tile.m == 1 else tile.m + 3], platform())


@pytest.mark.parametrize(
    "tile",
    sorted({t._replace(programs=2) for t in picked_for_attention(attention_tiles.decode)}),
    ids=label,
)
def test_each_decode_tile_matches_the_reference(pair_with, tile):
    """With so few programs that each loops over several tiles."""
    pair = pair_with("decode", tile)
    check(pair, {"a": 300, "b": 5})
    check(pair, {"a": 1, "b": 1}, decode=True)


@pytest.mark.parametrize("tile", sorted(picked_for_attention(attention_tiles.prefill)), ids=label)
def test_each_prefill_tile_matches_the_reference(pair_with, tile):
    pair = pair_with("prefill", tile)
    check(pair, {"a": 140})
    pair.share("b", "a", 1)
    check(pair, {"a": 50, "b": 2})
    check(pair, {"a": 1, "b": 1}, decode=True, shared_prefix=True)


@pytest.mark.long
@pytest.mark.parametrize("tile", sorted(picked_for_attention(attention_tiles.prefill)), ids=label)
def test_each_prefill_tile_takes_every_feature(pair_with, tile):
    pair = pair_with("prefill", tile, FEATURED)
    check(pair, {"a": 520})
    pair.share("b", "a", 4)
    check(pair, {"a": 1, "b": 1}, decode=True, shared_prefix=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(("gfx942", part) for part in testing.PARTS if part != "communicator"),  # that is RCCL
        *itertools.product(["gfx90a", "gfx950"], ["linear", "attention"]),  # the rest is the same
    ],
)
def test_the_platform_passes_the_conformance_suite(name, part):
    report = testing.check(platform(name), only=[part], timed=False)
    assert report.failure is None
    assert any(r.status == "passed" and "Gpu" in r.kernel + r.note for r in report.results)
    if part in (
        "embedding",
        "norm",
        "linear",
        "lora",
        "attention",
    ):  # no case is left to the reference
        assert all("Gpu" in result.kernel for result in report.results)
