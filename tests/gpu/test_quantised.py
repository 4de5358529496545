import dataclasses
import itertools

import pytest
import torch

from ferrule import testing
from ferrule.backend import Clamp, Experts, ExpertsSpec, Format, Linear, Quantised
from ferrule.models.choice import Chooser
from ferrule.testing import numerics
from ferrule.testing.rowwise import FORMATS
from ferrule_gpu import quantised_tiles
from ferrule_gpu.linear_tiles import LinearTile
from ferrule_gpu.moe import GpuExperts
from ferrule_gpu.quantised import GpuQuantisedLinear
from tests.gpu import rig
from tests.gpu.mixtures import mixture
from tests.gpu.quantised import FP4, FP8, FP8_GROUPS, INT4, INT8, ORDERED, PUBLISHED, ROWS
from tests.rocm import cards

pytestmark = pytest.mark.usefixtures("poisoned")
SECOND_FP8 = "sm_100" if rig.ON_GPU else "gfx942"
TARGETS = "sm_90", "sm_80", SECOND_FP8
DTYPES = torch.bfloat16, torch.float16
EVERYTHING = "norm bias swiglu residual"


def platform(name="sm_90"):
    if name in cards.TARGETS:
        return rig.Interpreted("rocm", rig.DEVICE, cards.TARGETS[name])
    return rig.platform(name)


def linear(form, k, n, features="", dtype=torch.bfloat16):
    return dataclasses.replace(rig.linear_spec(k, n, features, dtype), format=form)


def label(value):
    if isinstance(value, Format):
        return "-".join([*sorted(value.features), str(value.group), str(value.narrow_inputs)])
    return "x".join(map(str, value[:3])) if isinstance(value, LinearTile) else None


def inputs_for(spec, rows):
    def random(width, std):
        return numerics.random(rows, width, dtype=spec.dtype, std=std)

    if isinstance(spec, ExpertsSpec):
        ids = torch.rand(rows, spec.experts).topk(spec.top_k).indices.int()
        return random(spec.width, 1.5), ids, torch.rand(ids.shape) + 0.2, random(spec.width, 0.1)
    x = random(spec.in_features, 3 if spec.norm else 1)
    return (x, random(spec.out_features, 0.1)) if spec.residual else (x,)


def check(spec, row_counts, on):
    """The kernel has had other weights before, and must keep its tensors."""
    sparse = isinstance(spec, ExpertsSpec)
    interface, ours = (Experts, GpuExperts) if sparse else (Linear, GpuQuantisedLinear)
    assert Chooser(on).choose("", interface, [spec]) is ours
    weights, inputs = numerics.random_weights(spec), inputs_for(spec, max(16, *row_counts))
    kernel = numerics.loaded(ours, spec, {name: 0 * x for name, x in weights.items()}, on)
    kernel.load({name: x.to(on.device) for name, x in weights.items()})
    expected, allowed = numerics.Judge(interface, spec, weights)(*inputs)
    for rows in row_counts:
        found = kernel(*(x[:rows].to(on.device, copy=True) for x in inputs))
        assert numerics.error(found, expected[:rows]) < allowed, rows
    assert not on.launcher.counters.any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "form", [FP8, FP4, INT4, Format("int4", 32), Format("int8", 64, zeros=True)], ids=label
)
def test_every_code_is_widened_exactly(form, target, dtype):
    """The scales are powers of two, so nothing is rounded."""
    spec = linear(form, 288, 8, dtype=dtype)
    outline = form.outline(spec.matrices["weight"])
    codes = torch.randperm(outline.codes.numel()).view(outline.codes.shape).to(outline.codes.dtype)
    if form.codes == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    exponents, zeros = (torch.randint(n, outline.scales.shape) for n in (6, 17))
    scales = (124 + exponents).byte() if form is FP4 else 2.0 ** (exponents - 3)
    matrix = Quantised(codes, scales, zeros.to(torch.int8) if form.zeros else None)
    kernel = numerics.loaded(
        GpuQuantisedLinear, spec, matrix.as_weights("weight"), platform(target)
    )
    assert torch.equal(kernel._wide_weight().cpu().float(), form.widen(matrix))


@pytest.mark.parametrize(
    ("form", "target", "rows", "kernels"),
    [
        (FP8, "sm_90", 1, "few_rows"),
        (FP8, "sm_90", 33, "prepare few_rows"),
        (FP8, "sm_90", 129, "prepare many_rows"),
        (INT8, "sm_90", 129, "prepare many_rows"),
        (INT8, "sm_80", 129, "prepare few_rows"),
        (FP8_GROUPS, SECOND_FP8, 33, "prepare few_rows"),
        (FP8, "sm_80", 257, "prepare widen_matrix gate"),
        (ORDERED, "sm_90", 1, "prepare few_rows"),
    ],
    ids=label,
)
def test_the_format_the_card_and_the_rows_decide_the_kernels(launched, form, target, rows, kernels):
    check(linear(form, 144, 21, EVERYTHING), [rows], platform(target))
    assert launched == kernels.split()


@pytest.mark.parametrize(("form", "dtype"), [*zip(FORMATS, itertools.cycle(DTYPES))], ids=label)
def test_a_linear_layer_takes_every_format(form, dtype):
    check(linear(form, 296, 37, EVERYTHING, dtype), [3], platform())


@pytest.mark.parametrize("form", [FP8, INT4, FP4], ids=label)
@pytest.mark.parametrize(
    "features", ["norm geglu scale", "post_norm scale residual", "bias scale residual"]
)
def test_what_follows_the_product_matches_the_reference(form, features):
    check(linear(form, 160, 40, features), [2], platform())


@pytest.mark.parametrize(
    ("form", "rows", "tile"),
    [
        (INT4, 5, LinearTile(8, 64, 256, 4, 3, tall=True, splits=4, norms=True)),
        (FP4, 20, LinearTile(32, 64, 64, 4, 3, tall=True, splits=2)),
        (FP8_GROUPS, 70, LinearTile(64, 64, 128, 4, 3, tall=True, splits=2)),
        (INT8, 33, LinearTile(64, 64, 128, 4, 3, tall=True, splits=2)),
    ],
    ids=label,
)
def test_programs_may_share_the_columns(monkeypatch, form, rows, tile):
    monkeypatch.setattr(quantised_tiles, "choose", lambda *_: tile)
    check(linear(form, 608, 40, EVERYTHING), [rows], platform())


@pytest.mark.long
def test_a_program_goes_on_from_tile_to_tile_and_from_band_to_band(monkeypatch, launched):
    monkeypatch.setattr(quantised_tiles, "choose", lambda *_: LinearTile(64, 32, 128, 4, 3))
    on = platform()
    on.launcher.target = on.launcher.target._replace(processors=5)
    check(linear(FP8, 144, 40, "bias residual"), [17 * 64 + 3], on)
    assert launched == ["prepare", "many_rows"]


@pytest.mark.parametrize(
    ("form", "target", "tokens", "kernels"),
    [
        (INT4, "sm_90", 1, "grouped grouped combine"),
        (FP4, "sm_90", 9, "grouped grouped combine"),
        (ORDERED, "sm_90", 17, "sort grouped grouped combine"),
        (FP8_GROUPS, "sm_80", 2, "grouped grouped combine"),
        (FP8_GROUPS, SECOND_FP8, 40, "sort prepare grouped prepare grouped combine"),
    ],
    ids=label,
)
def test_the_experts_take_formats(launched, form, target, tokens, kernels):
    _, spec = mixture(160, 40, 3, 2, bias=True, clamp=Clamp(1.5, 1.702), format=form)
    check(spec, [tokens], platform(target))
    assert launched == kernels.split()


@pytest.mark.parametrize(
    ("form", "k"),
    [
        (FP8, 100),
        (Format("int4", 96), 192),
        (Format("fp4", 16), 64),
        (Format("fp8", zeros=True), 64),
    ],
    ids=label,
)
def test_other_formats_go_to_the_reference(form, k):
    assert Chooser(platform()).choose("", Linear, [linear(form, k, 8)]) is Linear


@pytest.mark.long
@pytest.mark.parametrize("part", ["quantised-linear", "quantised-experts"])
def test_the_conformance_suite_passes(part):
    report = testing.check(rig.platform(), only=[part], timed=False)
    assert report.failure is None
    passed = [r.kernel.split(".")[-1] for r in report.results if r.status != "unchecked"]
    assert passed == ["GpuQuantisedLinear" if "linear" in part else "GpuExperts"]


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLISHED if rig.ON_GPU else ["fp4-experts"])
def test_published_sizes_are_right(name):
    """With few experts, as the reference runs on the host."""
    for spec in PUBLISHED[name]:
        few = {"experts": 2, "top_k": 1} if isinstance(spec, ExpertsSpec) else {}
        check(dataclasses.replace(spec, **few), ROWS if rig.ON_GPU else [1], platform())
