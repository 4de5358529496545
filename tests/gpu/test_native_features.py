"""The native classes give their C++ only what it computes. A stand-in takes its calls."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from ferrule.backend import Format, Linear
from ferrule.models.choice import Chooser
from ferrule.testing import numerics
from ferrule_cuda.attention import HopperAttention
from ferrule_cuda.linear import HopperLinear
from ferrule_cuda.lora import CudaLora
from ferrule_cuda.quantised import HopperQuantisedLinear
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.native import NativeLinear
from ferrule_gpu.quantised import GpuQuantisedLinear
from tests.gpu import rig
from tests.gpu.lora_rig import LoraPair, adapters_for, spec_over


@pytest.fixture
def hopper():
    def call_native(name, dtype, *arguments):
        platform.calls.append(name)
        if name in ("linear", "matmul"):
            x, weight, bias, out, _, _, _, norm, swiglu, residual = arguments[:10]
            assert not (norm or swiglu or bias is not None)
            out.copy_(F.linear(x.float(), weight.float()) + (out if residual else 0))

    platform = rig.platform()
    own = HopperLinear, HopperQuantisedLinear, HopperAttention, NativeLinear
    platform.kernels = *own, *platform.kernels
    platform.calls, platform.launcher.call_native = [], call_native
    return platform


@pytest.mark.parametrize("features", ["post_norm residual", "scale residual"])
def test_native_products_serve_under_a_post_norm_or_a_scale(hopper, features):
    rig.check_linear(rig.linear_spec(128, 64, features), [3, 40], hopper)
    assert hopper.calls == ["linear", "matmul"]


@pytest.mark.parametrize(
    ("rows", "dtype", "ahead"),
    [(17, torch.bfloat16, True), (16, torch.bfloat16, False), (17, torch.float16, False)],
)
def test_lora_reads_ahead_only_what_the_base_has_waited_for(hopper, rows, dtype, ahead):
    """The kernel for few rows releases at its start, and float16 is normed after the base."""
    base, _ = rig.loaded_pair(Linear, rig.linear_spec(128, 64, dtype=dtype), hopper)
    spec = spec_over(rig.linear_spec(128, 64, "norm", dtype), 1, 8)
    lora, x = (
        LoraPair(spec, hopper, [[8]], kernel=CudaLora).kernel,
        rig.random(17, 128, dtype=dtype),
    )
    products, calls = [base(x), base(x[:rows])], []
    hopper.launcher.call_native = lambda name, *arguments: calls.append((name, arguments))
    lora(x[:rows], products[1], adapters_for([0] * rows, 1))
    assert [name for name, _ in calls] == ["lora_down", "lora_up"]
    assert calls[0][1][-2] is ahead


def test_geglu_is_left_to_triton(hopper):
    assert Chooser(hopper).choose("", Linear, [rig.linear_spec(128, 64, "geglu")]) is GpuLinear


@pytest.mark.parametrize(
    ("form", "calls"),
    [
        (Format("fp8", narrow_inputs=True), ["quantised_linear", "quantised_matmul"]),
        (Format("int8", narrow_inputs=True), ["quantised_linear", "quantised_matmul"]),
        (Format("fp8"), ["quantised_linear"]),
        (Format("fp8", 128, narrow_inputs=True), ["quantised_linear"]),
        (Format("int8", zeros=True, narrow_inputs=True), ["quantised_linear"]),
        (Format("int4", 128, zeros=True, order=True), ["quantised_linear"]),
        (Format("int4", 64), []),
        (Format("fp4", 32), []),
    ],
    ids=str,
)
def test_quantised_products_are_native_only_in_the_formats_that_they_know(hopper, form, calls):
    spec = dataclasses.replace(rig.linear_spec(256, 32), format=form)
    chosen = Chooser(hopper).choose("", Linear, [spec])
    kernel = numerics.loaded(chosen, spec, numerics.random_weights(spec), hopper)
    for rows in 16, 17:
        kernel(torch.ones(rows, 256, dtype=spec.dtype, device=rig.DEVICE))
    assert chosen is (HopperQuantisedLinear if calls else GpuQuantisedLinear)
    assert hopper.calls == calls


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
