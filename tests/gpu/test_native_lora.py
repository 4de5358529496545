"""The CUDA kernels for LoRA in small steps. It needs an NVIDIA card."""

from unittest import mock

import pytest
import torch

from ferrule.backend import Linear
from ferrule_cuda import lora
from tests.gpu import rig
from tests.gpu.lora_rig import LoraPair, adapters_for, mixed, operations, spec_over
from tests.gpu.models import MODELS

FEATURES = ["", "norm scale residual", "norm swiglu", "geglu scale", "norm post_norm residual"]

pytestmark = pytest.mark.usefixtures("poisoned")


def pair_for(linear, ranks, widths=None):
    spec = spec_over(linear, len(ranks), max(map(sum, ranks)))
    return LoraPair(spec, rig.platform("native"), ranks, widths, lora.CudaLora)


def check(pair, *mixes):
    launch = pair.kernel.platform.launcher
    with mock.patch.object(launch, "call_native", wraps=launch.call_native) as spy:
        for slots in mixes:
            assert pair.error(slots) < rig.TOLERANCE[pair.spec.dtype], slots
    assert [call.args[0] for call in spy.call_args_list] == ["lora_down", "lora_up"] * len(mixes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", FEATURES)
def test_every_feature_is_right(features, dtype):
    pair = pair_for(rig.linear_spec(1152, 72, features, dtype), [[20], [0], [3]])
    check(pair, [2], [-1], [1, 0, -1, 2] + [0] * 16, [-1] * 9 + [2])


@pytest.mark.parametrize("rounds", [1, 2, 4])
@pytest.mark.parametrize(
    ("features", "widths"), [("norm", (512, 256, 104)), ("norm swiglu", (328, 328))]
)
def test_projections_that_share_a_layer_may_differ_in_rank(monkeypatch, features, widths, rounds):
    monkeypatch.setattr(lora, "choose", lambda *_: lora.LoraTile(1, False, 2, rounds, 0))
    ranks = [own[: len(widths)] for own in [(8, 0, 8), (0, 40, 1), (20, 20, 20)]]
    linear = rig.linear_spec(128, widths[0] if "swiglu" in features else sum(widths), features)
    check(pair_for(linear, ranks, widths), [0, 1, 2, -1, 1])


@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize("features", ["norm residual", "norm swiglu"])
def test_a_long_row_is_split(monkeypatch, features, passes):
    monkeypatch.setattr(lora, "choose", lambda *_: lora.LoraTile(passes, False, 4, 1, 0))
    check(pair_for(rig.linear_spec(14336, 16, features), [[24], [8]]), [0, 1, 0])


@pytest.mark.parametrize("slots", [1, 31, 32, 64])
def test_every_slot_may_be_in_use(slots):
    pair = pair_for(rig.linear_spec(128, 32, "residual"), [[4]] * slots)
    check(pair, [*range(slots), -1] + [slots - 1] * 16, [slots - 1, -1])


def test_a_row_of_nan_spoils_no_other():
    pair = pair_for(rig.linear_spec(128, 32, "norm swiglu"), [[8]])
    (x, product), adapters = pair.inputs(3), adapters_for([0] * 3, 1)
    expected = pair.kernel(x, product, adapters)
    x[1] = product[1] = torch.nan
    assert torch.equal(pair.kernel(x, product, adapters)[::2], expected[::2])


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-0.6b"])
def test_published_layers_are_right(model):
    for linear, widths in operations(MODELS[model]).values():
        pair = pair_for(linear, [[32 >> slot % 3] * len(widths) for slot in range(8)], widths)
        check(pair, [0], mixed(64, 8), mixed(lora.MAX_TOKENS, 8))


@pytest.mark.parametrize("tokens", [3, 64])
def test_layers_in_a_graph_give_what_they_give_one_at_a_time(tokens):
    layer = pair_for(rig.linear_spec(2048, 2048, "norm residual"), [[16]] * 8).kernel
    base, _ = rig.loaded_pair(Linear, rig.linear_spec(2048, 2048, "norm"), layer.platform)
    first, adapters = rig.random(tokens, 2048), adapters_for(mixed(tokens, 8), 8)

    def run(pause=lambda: None):
        x = first.clone()
        for _ in range(8):
            product = base(x)
            pause()
            x = layer(x, product, adapters, x)
            pause()
        return x

    expected, graph = run(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    graph.replay()
    assert torch.equal(found, expected)
