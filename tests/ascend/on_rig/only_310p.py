"""What a 310P lacks."""

import ctypes

import pytest
import torch
import torch_npu
from ascend_rig.references.limits import LimitError

from ferrule import FerruleError
from tests.ascend.on_rig.driving import (
    check_mixed_batch,
    graph_shapes,
    kernels,
    start,
    untied,
    zeros,
)
from tests.support.families import row_checkpoint

pytestmark = pytest.mark.usefixtures("platform")


def test_bfloat16_is_refused(model):
    with pytest.raises(FerruleError, match="this device has no bfloat16"):
        start(model, dtype="bfloat16")


def test_float32_goes_to_the_reference_attention(model):
    assert kernels(start(model, dtype="float32"))["attention"] == "AttentionBackend"


def test_experts_are_captured_with_the_reference_router(tmp_path, launches):
    llm = start(untied(tmp_path, "qwen3_moe", 8))
    check_mixed_batch(llm, tmp_path, torch.float16)
    assert (kernels(llm)["router"], kernels(llm)["experts"]) == ("Router", "Experts310P")
    assert launches.keys() >= {"npu::npu_moe_init_routing_v2", "npu::npu_grouped_matmul"}
    assert {shape.decode for shape in graph_shapes(llm)} == {True}


def test_recurrent_state_is_kept_out_of_the_cache_which_is_in_nz(tmp_path):
    llm = start(row_checkpoint(tmp_path, "granitemoehybrid-dense"))
    operations = llm._pipeline.executor.worker.model.operations()
    by_name = {each.name: each.kernel for each in operations}
    state, keys = by_name["recurrent"].blocks, by_name["attention"].cache[0]
    assert state.data_ptr() != keys.data_ptr()
    assert [torch_npu.get_npu_format(x).name for x in (state, keys)] == ["ND", "FRACTAL_NZ"]
    with pytest.raises(LimitError, match="NZ is read as int8 or 16-bit numbers only"):
        keys.view(torch.float32).zero_()


def test_a_missing_nnal_is_an_error(model, monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(name.replace("libatb", "libabsent")))
    with pytest.raises(FerruleError, match=r"NNAL package is missing .*atb/set_env\.sh"):
        start(model)


def decode(size=64, acl_format=29, lengths="npu"):
    cache = torch_npu.empty_with_format(
        (1, size // 16, 128, 16), dtype=torch.float16, device="npu", acl_format=acl_format
    )
    query, table = zeros(1, 1, size), zeros(1, 1, dtype=torch.int32)
    lengths = torch.ones(1, dtype=torch.int32, device=lengths)
    torch_npu._npu_paged_attention(query, cache, cache, 1, 1, 1.0, table, lengths, query.clone())


def rotate(size):
    torch_npu.npu_apply_rotary_pos_emb(*(zeros(1, 1, size) for _ in range(4)), layout="TND")


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: decode(size=256), "at most 16384"),
        (lambda: decode(acl_format=2), "cache in NZ"),
        (lambda: decode(lengths="cpu"), "lengths on the device"),
        (lambda: rotate(80), "64 or 128"),
        (lambda: torch_npu.npu_rms_norm(zeros(1, 8), zeros(8)), "at least 32 bytes"),
        (lambda: torch_npu.npu_swiglu(zeros(1, 64)), "the chip A2 or A3"),
        (lambda: torch_npu.npu_moe_gating_top_k_softmax(zeros(1, 8)), "the chip A2 or A3"),
        (lambda: zeros(4, dtype=torch.bfloat16), "has no bfloat16"),
    ],
)
def test_the_rig_holds_operators_to_their_limits(call, rule):
    with pytest.raises(LimitError, match=rule):
        call()
