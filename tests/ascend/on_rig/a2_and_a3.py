"""The sampler, the graph updates and the operators' limits on A2 and A3."""

import pytest
import torch
import torch_npu
from ascend_rig.references.limits import LimitError

from ferrule.backend import AttentionSpec, Filters, Sampler, SamplerSpec, Sampling, Shape
from ferrule_ascend import attention, fused, graphs
from ferrule_ascend.paged import causal_mask
from ferrule_ascend.sampler import AscendSampler
from tests.ascend.on_rig.driving import check_mixed_batch, graph_shapes, start, zeros

pytestmark = pytest.mark.usefixtures("platform")
FUSED = "npu::npu_fused_infer_attention_score_v2"


def test_the_sampler_keeps_what_the_reference_keeps_and_never_waits(platform):
    vocab_size = 3000
    spec = SamplerSpec(dtype=torch.float32, vocab_size=vocab_size, logprobs_mode="processed_logits")
    min_p, top_k, top_p = torch.cartesian_prod(
        torch.tensor([0, 0.02]),
        torch.tensor([1.0, 7, 1024, 1025, 2500, vocab_size]),
        torch.tensor([1e-6, 0.5, 0.93, 1]),
    ).T.contiguous()
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(len(top_k), vocab_size, generator=generator) * 16).round() / 8  # ties
    logits[:, :2] = torch.tensor([-torch.inf, -200])
    uniform = torch.rand(len(top_k), generator=generator)

    def arguments(device):
        filters = Filters(min_p.to(device), top_k.int().to(device), top_p.to(device))
        temperature = torch.ones(len(top_k), device=device)
        return logits.to(device), Sampling(temperature, uniform.to(device), filters)

    reference, sampler = Sampler(spec, platform), AscendSampler(spec, platform)
    on_device, sampling = arguments("npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):  # in which any wait is an error
        kept, sampled = sampler.filter(on_device, sampling.filters), sampler(on_device, sampling)
    graph.replay()
    _, sampling = arguments("cpu")
    assert torch.equal(kept.cpu(), reference.filter(logits, sampling.filters))
    assert torch.equal(sampled.token_ids.cpu(), reference(logits, sampling).token_ids)


def test_steps_with_prompts_leave_graphs_for_decoding(model, monkeypatch):
    monkeypatch.setattr(graphs.UpdatedGraphs, "max_mixed_shapes", 1)
    llm = start(model)
    check_mixed_batch(llm, model, torch.bfloat16)
    assert len({shape for shape in graph_shapes(llm) if not shape.decode}) == 1
    assert any(shape.decode for shape in graph_shapes(llm))


@pytest.mark.parametrize(
    ("requests", "context", "taken"), [(4096, 262144, True), (4097, 1, False), (1, 262145, False)]
)
def test_a_step_past_the_limits_gets_no_graph(platform, requests, context, taken):
    assert platform.graph_backend().takes(Shape(requests, requests, context, True)) == taken


def test_the_reference_takes_over_a_step_past_the_limits(model, monkeypatch, launches):
    monkeypatch.setattr(fused, "within_limits", lambda shape: shape.requests <= 2)
    check_mixed_batch(start(model, enforce_eager=True), model, torch.bfloat16)
    assert 0 < launches[FUSED] < launches["npu::npu_scatter_pa_kv_cache"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": torch.float32}, "bfloat16 or float16"),
        ({"head_size": 256}, "head size"),
        ({"sinks": True}, "bfloat16 for sinks"),
        ({"heads": 65}, "at most 64"),
        ({"heads": 264, "kv_heads": 8}, "at most 256"),
    ],
)
def test_attention_refuses_what_the_operator_excludes(change, reason):
    usual = {"dtype": torch.float16, "heads": 8, "kv_heads": 1, "head_size": 128, "scale": 1}
    assert reason in attention.AscendAttention.refuses(AttentionSpec(**usual | change))


def test_the_cache_is_held_to_what_the_operator_can_address(platform):
    spec = AttentionSpec(dtype=torch.float16, heads=8, kv_heads=8, head_size=128, scale=1)
    assert attention.AscendAttention(spec, platform).max_blocks == 16383


def test_the_rig_shows_a_stale_length(model, monkeypatch):
    first, lengths = {}, fused.Fused.lengths
    monkeypatch.setattr(
        fused.Fused, "lengths", lambda self, step: first.setdefault(step.shape, lengths(self, step))
    )
    with pytest.raises(AssertionError, match=r"< \(1.5 \*"):
        check_mixed_batch(start(model), model, torch.bfloat16)


def attend(size=128, block_size=128, heads=2, tokens=1, **changes):
    cache = zeros(1, block_size, size)
    arguments = {
        "input_layout": "TND",
        "num_query_heads": heads,
        "num_key_value_heads": 1,
        "block_table": zeros(1, 1, dtype=torch.int32),
        "block_size": block_size,
        "sparse_mode": 3,
        "atten_mask": causal_mask(1, torch.int8, cache.device),
        "actual_seq_qlen": [1],
        "actual_seq_kvlen": [1],
    }
    query = zeros(tokens, heads, size)
    return torch_npu.npu_fused_infer_attention_score_v2(query, cache, cache, **arguments | changes)


def attend_latent(heads=2, tokens=2):
    rope = {"query_rope": zeros(tokens, heads, 64), "key_rope": zeros(1, 128, 64)}
    attend(512, 128, heads, tokens, actual_seq_qlen=[tokens], actual_seq_kvlen=[tokens], **rope)


def test_the_rig_shows_an_update_that_may_reach_an_earlier_replay():
    graph, table = torch.npu.NPUGraph(), zeros(1, 1, dtype=torch.int32)
    attend()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        attend(block_table=table)
    graph.replay()
    with pytest.raises(RuntimeError, match="would hang"):
        torch.npu.synchronize()
    graph.update([{}])
    with pytest.raises(RuntimeError, match="an earlier replay may still run"):
        graph.update([{}])


def write(*slots):
    new, cache = zeros(len(slots), 1, 64), zeros(1, 128, 1, 64)
    slots = torch.tensor(slots, device="npu")
    torch_npu.npu_scatter_pa_kv_cache(new, new, cache, cache, slots, cache_mode="Norm")


def rotate(size):
    x = zeros(1, size)
    torch_npu.npu_mrope(zeros(1, dtype=torch.int32), x, x, x, size)


def top_k(k):
    torch_npu.npu_top_k_top_p(zeros(1, 2048), p=None, k=zeros(1, dtype=torch.int32) + k)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: attend(size=80), "a head size"),
        (lambda: attend(block_size=16), "a block size"),
        (lambda: attend(heads=65), "at most 64 heads"),
        (lambda: attend(tokens=2), "cover the tokens"),
        (lambda: attend(actual_seq_kvlen=[129]), "the whole of each length"),
        (lambda: attend(atten_mask=zeros(2048, 2048, dtype=torch.int8)), "above the diagonal"),
        (lambda: attend(sparse_mode=4, pre_tokens=8, next_tokens=0), "several queries, to heed"),
        (lambda: attend(learnable_sink=zeros(2)), "a bfloat16 sink"),
        (lambda: attend_latent(heads=3), "a power of two"),
        (lambda: attend_latent(tokens=17), "at most 16 queries"),
        (lambda: attend_latent(tokens=1), "a mask just for several queries"),
        (lambda: write(3, 3), "a distinct slot"),
        (lambda: write(-1), "within the cache"),
        (lambda: rotate(80), "multiple of 64 bytes"),
        (lambda: top_k(1025), "k from 1 to 1024"),
        (lambda: torch_npu.npu_swiglu(zeros(2, 64)[:, :32]), "a contiguous input"),
    ],
)
def test_the_rig_holds_operators_to_their_limits(call, rule):
    with pytest.raises(LimitError, match=rule):
        call()
