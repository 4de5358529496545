import pytest
import torch

from ferrule import LLM, testing
from ferrule.backend import Lora
from ferrule.discovery import Plugins
from ferrule.models.choice import Chooser
from ferrule_gpu import lora_tiles
from ferrule_gpu.lora import GpuLora
from tests.gpu import rig
from tests.gpu.lora_rig import (
    LoraPair,
    adapters_for,
    empty_weights,
    mixed,
    random_adapter,
    spec_over,
)
from tests.rocm.cards import TARGETS
from tests.support import accuracy, greedy, internals, random_prompts, tiny_checkpoint
from tests.support.adapters import adapter

FEATURES = ["", "scale", "norm swiglu", "norm geglu scale residual", "swiglu post_norm residual"]
MANY = lora_tiles.FEW_TOKENS + 1

pytestmark = pytest.mark.usefixtures("poisoned")


def lora_spec(k, n, features, slots, rank, dtype=torch.bfloat16):
    return spec_over(rig.linear_spec(k, n, features, dtype), slots, rank)


def check(pair, *mixes):
    for slots in mixes:
        assert pair.error(slots) < rig.TOLERANCE[pair.spec.dtype], slots


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", FEATURES)
def test_lora_matches_the_reference(launched, features, dtype):
    spec, on = lora_spec(200, 75, features, 3, 20, dtype), rig.platform()
    assert Chooser(on).choose("", Lora, [spec]) is GpuLora
    check(LoraPair(spec, on, [[20], [0], [3]]), [2], [-1], [1, 0, -1, 2] + [0] * 16)
    assert [name for name in launched if name != "rms_norm"] == ["project_down", "project_up"] * 3


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(("k", "tokens"), [(2100, 5), (17000, 2), (1100, MANY)])
def test_each_way_of_cutting_a_large_layer_is_right(monkeypatch, target, k, tokens):
    rule, rules_of = lora_tiles.down, (rig.TARGETS | TARGETS)[target]
    monkeypatch.setattr(lora_tiles, "down", lambda _, *sizes: rule(rules_of, *sizes))
    pair = LoraPair(lora_spec(k, 136, "norm residual", 2, 24), rig.platform(), [[24], [8]])
    check(pair, [0, *mixed(tokens - 1, 2)])


@pytest.mark.parametrize(
    ("features", "widths"), [("norm", (512, 256, 100)), ("norm swiglu", (300, 300))]
)
def test_projections_that_share_a_layer_may_differ_in_rank(features, widths):
    ranks = [own[: len(widths)] for own in [(8, 0, 8), (0, 40, 1), (20, 20, 20)]]
    spec = lora_spec(64, widths[0] if "swiglu" in features else sum(widths), features, 3, 60)
    check(LoraPair(spec, rig.platform(), ranks, widths), [0, 1, 2, -1, 1])


def test_only_the_ranks_that_a_column_uses_are_read():
    pair = LoraPair(lora_spec(64, 256, "swiglu", 2, 48), rig.platform(), [[16, 5]], (256, 256))
    down, up = pair.kernel.down, pair.kernel.up
    with torch.inference_mode():
        for unused in down[0, 21:], up[0, 16:, :256], up[0, :16, 256:], up[0, 21:], down[1], up[1]:
            unused.fill_(torch.nan)
    check(pair, [0, 1, -1])


@pytest.mark.parametrize("tokens", [3, MANY])
def test_a_grid_goes_round_again_for_the_highest_ranks(monkeypatch, tokens):
    monkeypatch.setattr(lora_tiles, "across", lambda *_: 4)
    pair = LoraPair(lora_spec(72, 40, "norm", 2, 512), rig.platform(), [[512], [300]])
    check(pair, [0, 1, *mixed(tokens - 2, 2)])


@pytest.mark.parametrize("slots", [1, 64])
def test_every_slot_may_be_in_use(slots):
    pair = LoraPair(lora_spec(32, 32, "residual", slots, 4), rig.platform(), [[4]] * slots)
    check(pair, [*range(slots), -1] + [slots - 1] * 16)


def test_a_row_of_nan_spoils_no_other():
    pair = LoraPair(lora_spec(64, 32, "norm swiglu", 1, 8), rig.platform(), [[8]])
    (x, product), adapters = pair.inputs(3), adapters_for([0] * 3, 1)
    expected = pair.kernel(x, product, adapters)
    x[1] = product[1] = torch.nan
    assert torch.equal(pair.kernel(x, product, adapters)[::2], expected[::2])


def test_loading_again_empties_the_slots_in_place():
    spec = lora_spec(64, 32, "norm post_norm scale", 2, 8)
    pair, weights = LoraPair(spec, rig.platform(), [[8], [8]]), empty_weights(spec)
    addresses = [each.data_ptr() for each in pair.kernel.weights.values()]
    pair.kernel.load(weights)
    pair.reference.load(weights)
    pair.fill(1, *random_adapter(spec, [5], [32]))
    check(pair, [0, 1])
    assert addresses == [each.data_ptr() for each in pair.kernel.weights.values()]


@pytest.mark.long
def test_the_platform_passes_the_conformance_suite():
    report = testing.check(rig.platform(), only=["lora"], timed=False)
    assert report.failure is None
    assert [result.kernel for result in report.results] == ["ferrule_gpu.lora.GpuLora"]


@pytest.mark.long
def test_a_mixed_batch_is_as_accurate_as_peft(tmp_path, monkeypatch):
    monkeypatch.setattr(Plugins, "start", lambda _: rig.platform())
    model, dtype = tiny_checkpoint(tmp_path / "model", "qwen2"), torch.bfloat16
    loras = [
        adapter(tmp_path / "all", model, r=16),
        adapter(tmp_path / "few", model, 1, r=3, target_modules=["v_proj", "up_proj"]),
        None,
    ]
    llm = LLM(model, dtype=dtype, enable_lora=True, kv_cache_memory_bytes=2**23)
    params = greedy(3, prompt_logprobs=5)
    outputs = llm.generate(random_prompts(21, 30, 25), params, lora_request=loras, use_tqdm=False)

    assert GpuLora in [choice.kernel for choice in internals.worker(llm).chooser.choices]
    for output, lora in zip(outputs, loras, strict=True):
        ours, theirs = accuracy.errors(lora.path if lora else model, [output], dtype, rig.DEVICE)
        assert ours < 1.5 * theirs
