"""Steps are padded to a bounded set of shapes, and replayed with the results of eager mode."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.backend import AttentionBackend, Layout, Shape
from ferrule.worker.batch import MIN_SHARING_TOKENS
from ferrule.worker.shapes import Shapes
from tests.support import (
    Oracle,
    cache_bytes,
    greedy,
    internals,
    random_prompts,
    scripted,
    start,
    tiny_checkpoint,
)
from tests.support.graphs import GraphPlatform, TapedGraphs

NUM_BLOCKS, BLOCK_SIZE = 24, AttentionBackend.block_size


class CheckedGraphs(TapedGraphs):
    """Holds every step to what `ferrule.backend.step` promises a plugin."""

    def __init__(self):
        super().__init__()
        self.addresses, self.num_dummies = {}, []

    def capture(self, run, step):
        assert is_dummy(step).all()
        check_layout(step)
        return super().capture(run, step)

    @contextlib.contextmanager
    def watch(self, step):
        check_layout(step)
        self.num_dummies.append(is_dummy(step).sum())
        tensors = [getattr(step, name) for name in Layout.__dataclass_fields__]
        tensors += [step.plan, step.sampling.temperature, step.sampling.uniform]
        assert all(t.is_contiguous() and t.dtype in (torch.int32, torch.float32) for t in tensors)
        addresses = [tensor.data_ptr() for tensor in tensors]
        assert self.addresses.setdefault(step.shape, addresses) == addresses
        before = [tensor.clone() for tensor in tensors]
        yield
        assert all(map(torch.equal, before, tensors)), "the step was written to while it ran"


def is_dummy(step):
    return step.host.block_table[:, 0] >= NUM_BLOCKS


def check_layout(step):
    shape, host = step.shape, step.host
    for name in Layout.__dataclass_fields__:
        assert np.array_equal(getattr(step, name), getattr(host, name))
    assert (host.query_starts[0], host.query_starts[-1]) == (0, shape.tokens)
    assert len(host.lengths) == shape.requests
    assert len(set(host.slots)) == shape.tokens
    assert host.block_table.min() >= 0

    for i, dummy in enumerate(is_dummy(step)):
        first, end = host.query_starts[i : i + 2]
        length = host.lengths[i]
        assert 1 <= end - first <= length <= shape.context
        assert list(host.positions[first:end]) == list(range(length - (end - first), length))
        slots = (host.block_table[i, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:length]
        assert list(host.slots[first:end]) == list(slots[host.positions[first:end]])
        assert ((slots >= NUM_BLOCKS * BLOCK_SIZE) == dummy).all()
        if shape.decode:
            assert end - first == 1
            assert dummy or set(slots[:-1]).isdisjoint(host.slots)


@pytest.fixture
def graphs():
    return CheckedGraphs()


@pytest.fixture
def start_taped(tiny, site, graphs):
    name = site.add_platform(GraphPlatform(graphs))
    size = cache_bytes(tiny, NUM_BLOCKS * BLOCK_SIZE)
    return lambda **options: start(
        tiny, **{"platform": name, "kv_cache_memory_bytes": size, "max_model_len": 128} | options
    )


def test_a_batch_of_five_reuses_the_graph_of_eight(start_taped, graphs, oracle):
    llm, params = start_taped(), greedy()
    for count in 8, 5:
        prompts = random_prompts(*range(3, 3 + count), seed=count)
        oracle.check(llm.generate(prompts, params), params)
        assert (graphs.replayed[-1].requests, graphs.num_dummies[-1]) == (8, 8 - count)
    assert [shape.requests for shape in graphs.captured if shape.decode] == [8]


@pytest.mark.parametrize(
    ("lengths", "budget"),
    [((1,), 64), ((1, 1, 1), 64), ((17,), 16), ((1, 17, 2), 8), ((33, 1, 9, 20), 11)],
)
def test_a_prefill_of_one_token_is_not_taken_for_a_decode(
    start_taped, graphs, oracle, lengths, budget
):
    llm, params = start_taped(max_num_batched_tokens=budget), greedy(6)
    for seed in 0, 1:  # the second time, the rows hold the tokens that the first sampled
        oracle.check(llm.generate(random_prompts(*lengths, seed=seed), params), params)
    assert {shape.decode for shape in graphs.replayed} == {False, True}


@pytest.mark.parametrize("overlap", [False, True])
def test_a_busy_mix_gives_the_tokens_of_eager_mode(start_taped, graphs, overlap):
    kinds = [
        {"logprobs": None},
        {"temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 1, "allowed_token_ids": [50, 60, 70, 80]},
        {"frequency_penalty": 1, "repetition_penalty": 1.3, "min_tokens": 5},
        {"logprobs": 40},
        {"prompt_logprobs": 1},
    ]
    params = [greedy(30 + 5 * i, seed=i, **kind) for i, kind in enumerate(kinds * 2)]
    params.append(scripted([7, 8, 9]))
    (prefix,) = random_prompts(20, seed=1)
    prompts = [prefix + rest for rest in random_prompts(*range(len(params)))]

    def run(**options):
        llm = start_taped(max_num_batched_tokens=40, max_logprobs=40, **options)
        outputs = llm.generate(prompts, params)
        assert internals.num_preemptions(llm) > 0
        return [output.outputs[0].token_ids for output in outputs]

    assert run(async_scheduling=overlap) == run(platform="reference")
    assert max(graphs.num_dummies) > 0
    assert len(graphs.replayed) > 2 * len(graphs.captured)


def test_a_request_moves_to_the_graph_of_a_longer_context(tmp_path, site):
    model, platform = tiny_checkpoint(tmp_path, max_position_embeddings=1100), GraphPlatform()
    llm, params = start(model, platform=site.add_platform(platform)), greedy(12)
    Oracle(model).check(llm.generate(random_prompts(1018), params), params)
    assert len({shape.context for shape in platform.graphs.replayed}) == 2


def run_many_shapes(llm, oracle):
    params = [greedy(2 * count) for count in range(1, 7)]
    oracle.check(llm.generate(random_prompts(*[5] * 6), params), params)


def test_a_failed_capture_keeps_the_earlier_graphs(start_taped, graphs, oracle, caplog):
    def capture(run, step):
        if len(graphs.captured) == 2:
            raise RuntimeError("no streams are left")
        return CheckedGraphs.capture(graphs, run, step)

    graphs.capture = capture
    run_many_shapes(start_taped(), oracle)
    assert set(graphs.replayed) == set(graphs.captured)
    assert caplog.text.count("Keeping 2 graphs") == 1
    assert "no streams are left" in caplog.text


def test_a_plugin_caps_the_number_of_graphs(start_taped, graphs, oracle, caplog):
    graphs.max_graphs = 2
    run_many_shapes(start_taped(), oracle)
    assert len(graphs.captured) == 2
    assert "Keeping 2 graphs" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("max_tokens", 4, lambda shape: shape.tokens <= 4),
        ("takes", lambda shape: shape.decode, lambda shape: shape.decode),
    ],
)
def test_a_plugin_limits_the_shapes(start_taped, graphs, oracle, name, value, allowed):
    setattr(graphs, name, value)
    run_many_shapes(start_taped(), oracle)
    assert graphs.replayed
    assert all(map(allowed, graphs.captured))


def test_enforce_eager_captures_nothing(start_taped, graphs, oracle):
    run_many_shapes(start_taped(enforce_eager=True), oracle)
    assert not graphs.captured


def test_one_kernel_that_cannot_be_captured_turns_graphs_off(tiny, site, oracle):
    platform = GraphPlatform(kernels=())
    run_many_shapes(start(tiny, platform=site.add_platform(platform)), oracle)
    assert not platform.graphs.captured


def test_references_survive_the_steps_that_compile_a_plugins_kernels(tiny, site, oracle):
    """Whatever the plugin leaves to the references really runs in that context."""
    entered = []

    @contextlib.contextmanager
    def compiling():
        entered.append(True)
        yield

    platform = GraphPlatform(compiling=compiling)
    llm = start(tiny, platform=site.add_platform(platform), max_model_len=64, max_num_seqs=8)
    assert entered
    run_many_shapes(llm, oracle)


def test_a_fixed_set_serves_every_step_and_never_grows(start_taped, graphs):
    kinds = [{}, {"temperature": 1}, {"temperature": 1, "top_k": 5}, {"frequency_penalty": 1}]
    params = [greedy(9 + 7 * i, seed=i, logprobs=None, **k) for i, k in enumerate(kinds[::-1] * 2)]
    prompts = random_prompts(*range(1, 24, 3))
    llm = start_taped(max_num_batched_tokens=24, max_num_seqs=6)
    internals.capture_all(llm)
    captured = len(graphs.captured)

    def tokens(llm):
        return [output.outputs[0].token_ids for output in llm.generate(prompts, params)]

    assert tokens(llm) == tokens(start_taped(platform="reference"))
    assert len(graphs.captured) == captured
    assert {shape.decode for shape in graphs.replayed} == {False, True}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.integers(1, 700), st.integers(2, 300_000))
def test_a_step_is_padded_to_a_shape_of_the_set_that_holds_it(data, max_requests, max_model_len):
    shapes, decode = Shapes(2048, max_requests, max_model_len), data.draw(st.booleans())
    requests = data.draw(st.integers(1, max_requests))
    tokens = requests if decode else data.draw(st.integers(requests, 2100))
    context = data.draw(st.integers(1, max_model_len))
    shared = decode and requests > 1 and requests * context >= MIN_SHARING_TOKENS
    if padded := shapes.pad(Shape(tokens, requests, context, decode, shared)):
        assert padded in shapes.every()
        dummies, spare_tokens = padded.requests - requests, padded.tokens - tokens
        assert 0 <= dummies <= spare_tokens and (dummies or not spare_tokens)
        assert context <= padded.context
        assert padded.requests <= shapes.largest(2048).requests
    else:
        assert tokens > 1700
