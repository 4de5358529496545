"""Experts, latent attention, windows and sinks on A2 and A3."""

import numpy as np
import pytest
import torch
import torch_npu
from ascend_rig.references.limits import LimitError

from ferrule import SamplingParams
from ferrule.backend import ExpertsSpec, Groups, LatentSpec, Layout, NormSpec, RouterSpec, Shape
from ferrule.testing.numerics import loaded, random_weights
from ferrule_ascend import fused
from ferrule_ascend.experts import AscendExperts
from ferrule_ascend.latent import AscendLatent
from ferrule_ascend.router import AscendRouter
from tests.ascend.on_rig.driving import (
    check_mixed_batch,
    graph_shapes,
    kernels,
    start,
    untied,
    zeros,
)

pytestmark = pytest.mark.usefixtures("platform")

FUSED = "npu::npu_fused_infer_attention_score_v2"
EXPERTS = {"moe_init_routing_v2", "grouped_matmul", "moe_token_unpermute"}
QWEN, GPT_OSS = ({"experts": count, "head_dim": 64} for count in (8, 4))
DEEPSEEK = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "experts": 8,
    "topk_group": 4,
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 3),  # no power of two
}
NORM = NormSpec(dtype=torch.float16, width=512, eps=1e-6)
USUAL = {
    AscendRouter: (RouterSpec, {"width": 512, "experts": 64, "top_k": 2, "norm": NORM}),
    AscendExperts: (ExpertsSpec, {"width": 512, "inner": 64, "experts": 64, "top_k": 2}),
    AscendLatent: (
        LatentSpec,
        {"heads": 16, "latent_size": 512, "rope_size": 64, "scale": 1, "norm": NORM}
        | {"key_size": 128, "value_size": 128},
    ),
}


def spec_for(kernel, **changes):
    kind, fields = USUAL[kernel]
    return kind(**{"dtype": torch.float16} | fields | changes)


@pytest.mark.parametrize(
    ("row", "settings", "dtype", "attention", "operators"),
    [
        ("qwen3_moe", QWEN, "float16", "AscendAttention", "moe_gating_top_k_softmax swiglu"),
        ("deepseek_v3", DEEPSEEK, "bfloat16", "AscendLatent", "moe_gating_top_k swiglu"),
        ("gpt_oss", GPT_OSS, "bfloat16", "WindowAttention", "clipped_swiglu"),
    ],
)
def test_every_kind_of_step_is_captured(
    tmp_path, launches, caplog, row, settings, dtype, attention, operators
):
    llm = start(untied(tmp_path, row, **settings), dtype=dtype)
    check_mixed_batch(llm, tmp_path, getattr(torch, dtype))

    chosen = [kernels(llm)[name] for name in ("attention", "router", "experts")]
    assert chosen == [attention, "AscendRouter", "AscendExperts"]
    assert launches.keys() >= {FUSED, *(f"npu::npu_{x}" for x in EXPERTS | {*operators.split()})}
    assert {shape.decode for shape in graph_shapes(llm)} == {True, False}
    assert "eagerly" not in caplog.text

    for token in 5, 6:
        launches.clear()
        llm.generate([[token] * 20], SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
    assert (launches["npu::npu_grouped_matmul"], launches[FUSED]) == (0, 2 * 3)  # updates only


@torch.inference_mode()
def test_a_replay_follows_a_new_choice_of_experts(platform):
    torch.manual_seed(0)
    features = {"sigmoid": True, "correction": True, "renormalise": True, "groups": Groups(8, 4, 2)}
    specs = spec_for(AscendRouter, **features), spec_for(AscendExperts, bias=True)
    router, experts = (
        loaded(kernel, spec, random_weights(spec), platform)
        for kernel, spec in zip((AscendRouter, AscendExperts), specs, strict=True)
    )
    x, graph = zeros(9, 512), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        routing = router(x, None)
        replayed = experts(*routing, x.clone())
    for _ in range(2):
        x.copy_(torch.randn(x.shape).half())
        graph.replay()
        assert torch.equal(replayed.cpu(), experts(*router(x, None), x.clone()).cpu())
        assert len(routing.ids.cpu().unique()) > 2


def test_the_reference_takes_over_a_step_of_too_many_pieces(tmp_path, monkeypatch, launches):
    monkeypatch.setattr(fused, "within_limits", lambda shape: shape.requests <= 5)
    folder = untied(tmp_path, "deepseek_v3", **DEEPSEEK)
    check_mixed_batch(start(folder, dtype="float16", enforce_eager=True), folder, torch.float16)
    assert 0 < launches[FUSED] < launches["npu::npu_scatter_pa_kv_cache"]


def test_all_steps_of_a_shape_are_cut_into_as_many_short_pieces(platform):
    kernel, random = AscendLatent(spec_for(AscendLatent), platform), np.random.default_rng(0)
    for tokens in range(1, 300):
        shape = Shape(tokens, int(random.integers(1, min(tokens, 9) + 1)), 512, False)
        cuts = random.choice(np.arange(1, tokens), shape.requests - 1, replace=False)
        starts = np.array([0, *sorted(cuts), tokens], np.int32)
        host, owners = (
            Layout(None, None, starts, None, None),
            np.empty(kernel.plan_size(shape), int),
        )
        kernel.plan(shape, host, owners)
        counts = np.diff(kernel._ends(shape, host), prepend=0)
        assert 1 <= counts.min() <= counts.max() <= 16
        assert np.array_equal(
            owners.repeat(counts), np.arange(len(cuts) + 1).repeat(np.diff(starts))
        )


@pytest.mark.parametrize(
    ("kernel", "change", "reason"),
    [
        (AscendRouter, {"sigmoid": True}, "always renormalises"),
        (AscendRouter, {"groups": Groups(32, 4, 1)}, "at least 3 experts"),
        (AscendRouter, {"groups": Groups(8, 4, 3)}, "best 1 or 2"),
        (AscendRouter, {"experts": 260, "groups": Groups(65, 4, 1)}, "rounded up to 32"),
        (AscendExperts, {"experts": 1025}, "at most 1024 experts"),
        (AscendExperts, {"inner": 32768}, "under 65536"),
        (AscendLatent, {"dtype": torch.float32}, "bfloat16 or float16"),
        (AscendLatent, {"rope_size": 32}, "a latent of 512"),
        (AscendLatent, {"heads": 129}, "at most 128"),
    ],
)
def test_kernels_refuse_what_their_operators_exclude(kernel, change, reason):
    assert kernel.refuses(spec_for(kernel)) is None
    assert reason in kernel.refuses(spec_for(kernel, **change))


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="npu")


def sort(*ids):
    torch_npu.npu_moe_init_routing_v2(
        zeros(1, 16), ints(ids), expert_num=4, expert_tokens_num_flag=True
    )


def multiply(*ends, **more):
    operands = [zeros(4, 16)], [zeros(len(ends), 16, 16)]
    ends = ints(*ends, dtype=torch.int64)
    torch_npu.npu_grouped_matmul(*operands, group_list=ends, group_type=0, split_item=2, **more)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: torch_npu.npu_moe_gating_top_k_softmax(zeros(1, 8) / 0), "finite logits"),
        (lambda: torch_npu.npu_moe_gating_top_k(zeros(1, 8), 1, group_count=4), "more than 2"),
        (lambda: torch_npu.npu_moe_gating_top_k(zeros(1, 8), 5, group_count=2), "the kept groups"),
        (lambda: sort(0, 4), "ids of experts"),
        (lambda: multiply(1, 3), "rise to the last row"),
        (lambda: multiply(*[4] * 1025), "at most 1024 groups"),
        (lambda: multiply(1, 4, bias=[zeros(2, 16)]), "no bias"),
        (lambda: torch_npu.npu_moe_token_unpermute(zeros(2, 8), ints(1, 1), zeros(1, 2)), "once"),
    ],
)
@torch.inference_mode()
def test_the_rig_holds_operators_to_their_limits(call, rule):
    with pytest.raises(LimitError, match=rule):
        call()
