"""Whole models, on whichever chip the rig plays."""

import gc

import pytest
import torch
import torch_npu
from ascend_rig.references.limits import CHIP

from ferrule import SamplingParams
from ferrule.backend import Linear, LinearSpec, NormSpec
from ferrule.models.choice import Chooser
from ferrule_ascend.graphs import AclGraphs
from tests.ascend.on_rig.driving import check_mixed_batch, graph_shapes, kernels, start
from tests.support import tiny_checkpoint

if CHIP == "310P":
    DTYPE = torch.float16
    LINEAR, ATTENTION, SAMPLER = "Linear310P", "Attention310P", "Sampler"
    WINDOWS = "AttentionBackend"
    OPERATORS = {
        "npu::npu_apply_rotary_pos_emb",
        "atb::_npu_reshape_and_cache",
        "atb::_npu_paged_attention",
        "atb::_npu_paged_attention_splitfuse_v2",
    }
else:
    DTYPE = torch.bfloat16
    LINEAR, ATTENTION, SAMPLER = "AscendLinear", "AscendAttention", "AscendSampler"
    WINDOWS = "WindowAttention"
    OPERATORS = {
        "npu::npu_mrope",
        "npu::npu_scatter_pa_kv_cache",
        "npu::npu_fused_infer_attention_score_v2",
        "npu::npu_swiglu",
        "npu::npu_top_k_top_p",
    }


def test_the_chip_is_detected(platform):
    assert (platform.name, str(platform.device)) == ("ascend", "npu:0")
    assert platform.notes[0].endswith(f"served as {CHIP}")


@pytest.mark.parametrize("eager", [False, True])
def test_a_mixed_batch_is_as_accurate_as_transformers(model, launches, caplog, eager):
    llm = start(model, enforce_eager=eager)
    check_mixed_batch(llm, model, DTYPE)

    assert kernels(llm) == {
        **dict.fromkeys(["qkv", "out", "gate_up", "down", "head"], LINEAR),
        "embedding": "Embedding",
        "attention": ATTENTION,
        "norm": "AscendNorm",
        "sampler": SAMPLER,
    }
    assert launches.keys() >= OPERATORS | {"npu::npu_rms_norm", "aclnnMatmulWeightNz"}
    decodes = {shape.decode for shape in graph_shapes(llm)}
    assert decodes == (set() if eager else {True} if CHIP == "310P" else {True, False})
    assert "eagerly" not in caplog.text


def test_a_replay_launches_no_norm(model, launches):
    """Of four steps, only the one with the prompt runs eagerly, and only on a 310P."""
    llm = start(model)
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    llm.generate([[5]], params, use_tqdm=False)
    launches.clear()
    llm.generate([[6]], params, use_tqdm=False)
    norms_in_one_step = 2 * 4 + 1
    assert launches["npu::npu_rms_norm"] == (norms_in_one_step if CHIP == "310P" else 0)


@pytest.mark.parametrize(
    ("family", "settings", "attention"),
    [
        ("qwen2", {"head_dim": 64, "tie_word_embeddings": True}, ATTENTION),
        ("llama", {"head_dim": 80}, "Attention310P" if CHIP == "310P" else "AttentionBackend"),
        ("llama", {"head_dim": 192}, "AttentionBackend"),
        ("mistral", {"head_dim": 128, "sliding_window": 40}, WINDOWS),
    ],
)
def test_other_shapes_are_served_or_fall_back(tmp_path, family, settings, attention):
    llm = start(tiny_checkpoint(tmp_path, family, **settings), dtype="float16")
    assert kernels(llm)["attention"] == attention
    check_mixed_batch(llm, tmp_path, torch.float16)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}])
def test_weights_in_nz_sleep_and_wake_in_nz(model, level, options):
    llm = start(model, **options)
    tensors = list(llm._pipeline.executor.worker.model.tensors())

    def state():
        params = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
        (output,) = llm.generate([[5, 6, 7]], params, use_tqdm=False)
        return output.outputs[0].cumulative_logprob, list(map(torch_npu.get_npu_format, tensors))

    before = state()
    llm.sleep(level)
    assert not any(x.untyped_storage().nbytes() for x in tensors)
    llm.wake_up()
    assert state() == before


def test_graphs_stop_at_their_cap(model, monkeypatch, caplog):
    monkeypatch.setattr(AclGraphs, "max_graphs", 2)
    llm = start(model)
    check_mixed_batch(llm, model, DTYPE)
    assert len(graph_shapes(llm)) == 2
    assert "the platform allows no more" in caplog.text


def test_a_device_that_runs_out_of_streams_goes_on_eagerly(model, monkeypatch, caplog):
    gc.collect()  # earlier tests' graphs count too
    monkeypatch.setenv("ASCEND_RIG_GRAPHS", "2")
    llm = start(model)
    check_mixed_batch(llm, model, DTYPE)
    assert len(graph_shapes(llm)) == 2
    assert "out of streams" in caplog.text
    assert torch.npu.current_stream() == torch.npu.default_stream()


@pytest.mark.parametrize(
    ("dtype", "rows", "tiled"), [(DTYPE, 32, True), (DTYPE, 40, False), (torch.float32, 32, False)]
)
def test_whole_tiles_of_16_bit_weights_go_to_nz(platform, dtype, rows, tiled):
    spec = LinearSpec(dtype=dtype, in_features=64, out_features=rows)
    linear = Chooser(platform).build("linear", Linear, spec)
    linear.load({"weight": torch.ones(rows, 64, dtype=dtype, device="npu")})
    assert (torch_npu.get_npu_format(linear.weight) == torch_npu.Format.FRACTAL_NZ) == tiled


@pytest.mark.parametrize("feature", ["norm", "post_norm"])
def test_a_narrow_norm_is_refused(platform, feature):
    norm = NormSpec(dtype=DTYPE, width=8, eps=1e-6)
    spec = LinearSpec(dtype=DTYPE, in_features=8, out_features=8, **{feature: norm})
    assert Chooser(platform).choose("linear", Linear, [spec]) is Linear


def test_an_operator_without_a_reference_is_not_passed_over(platform):
    with pytest.raises(AssertionError, match="no reference for npu::npu_fast_gelu"):
        torch_npu.npu_fast_gelu(torch.ones(4, device="npu"))
