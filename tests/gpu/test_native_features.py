"""The native classes give their C++ only what it computes. A stand-in takes its calls."""

import pytest
import torch.nn.functional as F

from ferrule.backend import Linear
from ferrule.models.choice import Chooser
from ferrule_cuda.attention import HopperAttention
from ferrule_cuda.linear import HopperLinear
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.native import NativeLinear
from tests.gpu import rig


@pytest.fixture
def hopper():
    def call_native(name, dtype, *arguments):
        platform.calls.append(name)
        if name in ("linear", "matmul"):
            x, weight, bias, out, _, _, _, norm, swiglu, residual = arguments[:10]
            assert not (norm or swiglu or bias is not None)
            out.copy_(F.linear(x.float(), weight.float()) + (out if residual else 0))

    platform = rig.platform()
    platform.kernels = HopperLinear, HopperAttention, NativeLinear, *platform.kernels
    platform.calls, platform.launcher.call_native = [], call_native
    return platform


@pytest.mark.parametrize("features", ["post_norm residual", "scale residual"])
def test_native_products_serve_under_a_post_norm_or_a_scale(hopper, features):
    rig.check_linear(rig.linear_spec(128, 64, features), [3, 40], hopper)
    assert hopper.calls == ["linear", "matmul"]


def test_geglu_is_left_to_triton(hopper):
    assert Chooser(hopper).choose("", Linear, [rig.linear_spec(128, 64, "geglu")]) is GpuLinear


@pytest.mark.parametrize(
    ("features", "calls"),
    [
        ({}, ["prefill", "decode"]),
        ({"window": 300}, ["decode"]),
        ({"cache_codes": "fp8"}, ["prefill", "decode"]),
        ({"cache_codes": "int8"}, []),
        ({"late_norm": True}, []),
        ({"chunk": 300}, []),
        ({"soft_cap": 1.5}, []),
        ({"sinks": True}, []),
    ],
    ids=str,
)
def test_attention_is_native_only_in_the_layers_that_it_can_compute(hopper, features, calls):
    pair = rig.AttentionPair(rig.attention_spec(2, 1, 64, True, **features), hopper, 1024)
    errors = [
        pair.error({"a": 3, "b": 2}),
        *(pair.error({"a": 1, "b": 1}, decode=True, shared_prefix=on) for on in (True, False)),
    ]
    assert type(pair.kernel) is HopperAttention
    assert hopper.calls == calls
    assert max(errors[: -1 if calls else None]) < 1.5 * rig.TOLERANCE[pair.spec.dtype]
