"""Quantised weights and the int8 cache on A2 and A3."""

import dataclasses

import pytest
import torch
import torch_npu
from ascend_rig.references.limits import LimitError

from ferrule.backend import (
    AttentionBackend,
    AttentionSpec,
    Clamp,
    Experts,
    ExpertsSpec,
    Format,
    Linear,
    LinearSpec,
)
from ferrule.models.choice import Chooser
from ferrule.models.rope import Rope
from ferrule.testing.numerics import Judge, error, loaded, random, random_weights
from ferrule.testing.steps import equip, on_host, operation_of, reference_for
from ferrule.worker.steps import Steps
from ferrule_ascend.attention_int8 import Int8Attention
from ferrule_ascend.linear import to_nz
from tests.ascend.on_rig.driving import zeros

FUSED = "npu::npu_fused_infer_attention_score_v2"
HALVES = torch.bfloat16, torch.float16
W8A8, INT8 = Format("int8", narrow_inputs=True), Format("int8")
INT4 = Format("int4", 64, zeros=True)
ROWS = 5


@pytest.fixture(autouse=True)
def _seeded(platform):
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def linear(form, dtype=torch.bfloat16, **changes):
    fields = {"in_features": 128, "out_features": 72, "bias": True} | changes
    return LinearSpec(dtype=dtype, format=form, **fields)


def experts(form, dtype=torch.bfloat16, **changes):
    fields = {"width": 128, "inner": 64, "experts": 3, "top_k": 2} | changes
    return ExpertsSpec(dtype=dtype, format=form, **fields)


def attention(dtype=torch.bfloat16, **changes):
    fields = {"heads": 4, "kv_heads": 2, "head_size": 64, "scale": 0.1} | changes
    return AttentionSpec(dtype=dtype, cache_codes="int8", **fields)


def interface_of(spec):
    return {LinearSpec: Linear, ExpertsSpec: Experts, AttentionSpec: AttentionBackend}[type(spec)]


def chosen(platform, spec):
    return Chooser(platform).choose("", interface_of(spec), [spec])


def inputs_for(spec):
    x = random(ROWS, 128, dtype=spec.dtype)
    if isinstance(spec, LinearSpec):
        return [x]
    ids = torch.rand(ROWS, spec.experts).topk(spec.top_k).indices.int()
    return [x, ids, torch.rand(ids.shape) + 0.2, torch.zeros_like(x)]


def check(found, spec, weights, inputs):
    expected, allowed = Judge(interface_of(spec), spec, weights)(*inputs)
    assert error(found, expected) <= allowed


CLAMPED = {"bias": True, "clamp": Clamp(1.5, 1.702)}
PRODUCTS = [
    (linear(W8A8), "W8A8Linear", "dynamic_quant quant_matmul"),
    (linear(INT8), "WeightOnlyLinear", "weight_quant_batchmatmul"),
    (linear(Format("int8", 32, zeros=True)), "WeightOnlyLinear", "weight_quant_batchmatmul"),
    (linear(INT4), "WeightOnlyLinear", "weight_quant_batchmatmul"),
    (linear(Format("int4", 96)), "WeightOnlyLinear", "weight_quant_batchmatmul"),
    (linear(Format("int4", 128)), "WeightOnlyLinear", "weight_quant_batchmatmul"),
    (linear(Format("fp8", 128)), "Linear", ""),
    (linear(Format("fp4", 32)), "Linear", ""),
    (experts(W8A8), "W8A8Experts", "dynamic_quant grouped_matmul dequant_swiglu_quant"),
    (experts(W8A8, **CLAMPED), "W8A8Experts", "dynamic_quant grouped_matmul clipped_swiglu"),
    (experts(INT8, weights_input=True), "WeightOnlyExperts", "grouped_matmul swiglu"),
    (experts(INT4, **CLAMPED), "WeightOnlyExperts", "grouped_matmul clipped_swiglu"),
]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("spec", "name", "operators"), PRODUCTS)
def test_weights_stay_packed_and_are_replaced_under_a_graph(
    platform, launches, spec, name, operators, dtype
):
    spec = dataclasses.replace(spec, dtype=dtype)
    first, second, inputs = random_weights(spec), random_weights(spec), inputs_for(spec)
    kernel = loaded(chosen(platform, spec), spec, first, platform)
    assert type(kernel).__name__ == name
    assert all(kernel.weights[x].nbytes == first[x].nbytes for x in spec.matrices)
    formats = {torch_npu.get_npu_format(kernel.weights[x]).name for x in spec.matrices}
    assert formats == {"FRACTAL_NZ" if name.startswith("W8A8") else "ND"}

    graph, given = torch.npu.NPUGraph(), [x.npu() for x in inputs]
    with torch.npu.graph(graph):
        found = kernel(*given)
    assert launches.keys() >= {f"npu::npu_{x}" for x in operators.split()}
    kernel.load({name: weight.npu() for name, weight in second.items()})
    graph.replay()
    check(found, spec, second, inputs)


@pytest.mark.parametrize("spec", [linear(None, out_features=64), *(row[0] for row in PRODUCTS)])
def test_weights_can_leave_the_device_and_come_back_in_a_shared_buffer(platform, spec):
    """They are row-major from then on, which the operators take as well."""
    weights, inputs = random_weights(spec), inputs_for(spec)
    kernel = loaded(chosen(platform, spec), spec, weights, platform)
    buffer = zeros(len(kernel.weights), 2**16, dtype=torch.uint8)
    for tensor, room in zip(kernel.weights.values(), buffer, strict=True):
        host, strides = tensor.to("cpu"), tensor.stride()
        tensor.set_()
        tensor.set_(room.view(host.dtype).as_strided(host.shape, strides)).copy_(host)
    check(kernel(*(x.npu() for x in inputs)), spec, weights, inputs)


def test_a_tensor_in_nz_takes_no_resize_and_no_plain_copy():
    plain = zeros(32, 32, dtype=torch.int8)
    tiled = to_nz(plain)
    with pytest.raises(RuntimeError, match="without base format"):
        tiled.untyped_storage().resize_(0)
    address = tiled.data_ptr()
    assert tiled.copy_(to_nz(plain)).data_ptr() == address
    with pytest.raises(LimitError, match="a source in NZ"):
        tiled.copy_(plain.cpu())
    assert tiled.data_ptr() != address


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (linear(W8A8, torch.float32), "Linear"),
        (linear(W8A8, out_features=65536), "Linear"),
        (linear(INT8, in_features=65536), "Linear"),
        (linear(Format("int8", 128, narrow_inputs=True)), "WeightOnlyLinear"),
        (linear(Format("int4", 16)), "Linear"),
        (linear(Format("int4"), out_features=100), "Linear"),
        (linear(Format("int4", 64, order=True)), "Linear"),
        (experts(W8A8, experts=1025), "Experts"),
        (experts(Format("int8", 64)), "Experts"),
        (experts(Format("int4", 128), inner=192), "Experts"),
        (attention(window=64), "AttentionBackend"),
        (attention(sinks=True), "AttentionBackend"),
    ],
)
def test_what_an_operator_excludes_goes_to_the_next_kernel(platform, spec, name):
    assert chosen(platform, spec).__name__ == name


class Int8Layer:
    """A layer on the device, and its references."""

    def __init__(self, platform, dtype, lengths):
        self.spec = spec = attention(dtype)
        weights = random_weights(spec)
        self.kernel = loaded(chosen(platform, spec), spec, weights, platform)
        assert type(self.kernel) is Int8Attention
        self.judge = Judge(reference_for(Int8Attention, AttentionBackend), spec, weights)
        operation = operation_of(self.kernel, rope=Rope(64, (0.1,) * 32))
        self.steps = Steps([operation], platform, lengths)
        equip(self.steps, operation, self.judge.references)

    def check(self, counts, run, **kind):
        (step,), rows = self.steps.next(counts, **kind), sum(counts.values())
        x = random(step.shape.tokens, 8 * 64, dtype=self.spec.dtype)
        expected, allowed = self.judge(x, on_host(step), rows=rows)
        assert error(run(x.npu(), step)[:rows], expected) <= allowed


@pytest.mark.parametrize("dtype", HALVES)
def test_large_steps_widen_the_blocks_of_prompts_but_not_of_decodes(platform, launches, dtype):
    layer = Int8Layer(platform, dtype, [700, 600, 10, 300, 300])
    layer.check({"a": 300, "b": 250, "c": 3}, layer.kernel)
    assert launches[FUSED] == 1
    for reader in "de":
        layer.steps.share(reader, "a", 256)
    layer.check({"c": 1, "a": 260, "d": 1, "b": 260, "e": 9}, layer.kernel)
    assert launches[FUSED] == 1 + 2
    assert {part.dtype for part in layer.kernel.cache} == {torch.int8}


@pytest.mark.parametrize(
    ("counts", "decode"),
    [([{"a": 5, "b": 11}, {"b": 2, "a": 14}], False), ([{"a": 1, "b": 1}] * 3, True)],
)
def test_steps_over_an_int8_cache_are_replayed(platform, launches, counts, decode):
    layer, backend = Int8Layer(platform, torch.bfloat16, [200, 200]), platform.graph_backend()
    layer.check({"a": 127, "b": 20}, layer.kernel)
    graphs, given = {}, zeros(sum(counts[0].values()), 8 * 64, dtype=torch.bfloat16)

    def replay(x, step):
        given.copy_(x)
        if not graphs:
            graphs[step.shape] = backend.capture(lambda step: layer.kernel(given, step), step)
            launches.clear()
        return graphs[step.shape].replay(step)

    for each in counts:
        layer.check(each, replay, decode=decode, padded=True)
    assert (launches["npu::npu_quantize"], launches[FUSED]) == (0, len(counts))  # updates only


def codes(*shape):
    return zeros(*shape, dtype=torch.int8)


def multiply(inputs=32, scales=torch.float32, **more):
    operands = codes(1, inputs), codes(inputs, 16), zeros(16, dtype=scales)
    more |= {"pertoken_scale": zeros(1, dtype=torch.float32), "output_dtype": torch.float16}
    torch_npu.npu_quant_matmul(*operands, **more)


def widen(weight, dtype=torch.float16, **more):
    torch_npu.npu_weight_quant_batchmatmul(zeros(1, 32), weight, zeros(1, 32, dtype=dtype), **more)


def multiply_groups(x, **more):
    ends = zeros(1, dtype=torch.int64) + 1
    lists = {name: [tensor] for name, tensor in more.items()}
    dtype = torch.bfloat16 if x.dtype == torch.int8 else None
    torch_npu.npu_grouped_matmul(
        [x],
        [codes(1, 64, 16)],
        group_list=ends,
        group_type=0,
        split_item=2,
        output_dtype=dtype,
        **lists,
    )


def attend(query, layout, dtype=torch.float16):
    cache, scales = codes(1, 128, 64), zeros(1, 1, 64, dtype=dtype)
    torch_npu.npu_fused_infer_attention_score_v2(
        *(query, cache, cache),
        input_layout=layout,
        num_key_value_heads=1,
        block_table=zeros(1, 1, dtype=torch.int32),
        block_size=128,
        actual_seq_kvlen=[2],
        dequant_scale_key=scales,
        dequant_scale_value=scales,
    )


def wide(*shape):
    return zeros(*shape, dtype=torch.float32)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: zeros(4).to(torch.float8_e4m3fn), "has no fp8"),
        (lambda: torch_npu.npu_dynamic_quant(wide(1, 32)), "float16 or bfloat16"),
        (lambda: torch_npu.npu_quantize(zeros(1, 8), zeros(8), None, torch.qint8), "float32 or"),
        (lambda: multiply(65536), "at most 65535"),
        (lambda: multiply(scales=torch.bfloat16), "float32 scales"),
        (lambda: multiply(bias=zeros(16)), "a float32 or bfloat16 bias"),
        (lambda: widen(to_nz(codes(32, 32))), "the ND format"),
        (lambda: widen(codes(32, 32), torch.bfloat16), "the input's 16-bit dtype"),
        (lambda: widen(codes(32, 32), bias=wide(32)), "a float16 bias"),
        (
            lambda: multiply_groups(codes(1, 64), scale=wide(1, 16), per_token_scale=wide(1)),
            "bfloat16 for bfloat16",
        ),
        (lambda: multiply_groups(zeros(1, 64), antiquant_scale=zeros(1, 16)), "scales and offsets"),
        (
            lambda: multiply_groups(
                zeros(1, 64), antiquant_scale=zeros(1, 2, 16), antiquant_offset=zeros(1, 2, 16)
            ),
            "int4, for scales by groups",
        ),
        (lambda: attend(zeros(1, 1, 64), "TND"), "lone queries outside TND"),
        (lambda: attend(zeros(1, 2, 1, 64), "BSND"), "lone queries outside TND"),
        (lambda: attend(zeros(1, 1, 1, 64), "BSND", torch.float32), "the query's dtype"),
    ],
)
def test_the_rig_holds_operators_to_their_limits(call, rule):
    with pytest.raises(LimitError, match=rule):
        call()
