"""How a plugin's kernels are chosen and loaded."""

import pytest
import torch

from ferrule.backend import (
    AttentionBackend,
    Embedding,
    Linear,
    Norm,
    Sampler,
)
from tests.support import Oracle, editing, greedy, random_prompts, start, tiny_checkpoint
from tests.support.graphs import GraphPlatform
from tests.support.plugins import CpuPlatform
from tests.support.static import StaticAttention

# The tiny model's products, by their inputs and outputs.
QKV, OUT, GATE_UP, DOWN, HEAD = (
    (64, 128, "norm"),
    (64, 64, "residual"),
    (64, 128, "norm", "swiglu"),
    (128, 64, "residual"),
    (64, 320),
)
ALL = {QKV, OUT, GATE_UP, DOWN, HEAD}


def fused(**attributes):
    """A `Linear` that replaces the whole call, and notes the products that it served."""

    def call(self, x, residual=None):
        spec = self.spec
        self.served.add((spec.in_features, spec.out_features, *sorted(spec.features)))
        return Linear.__call__(self, x, residual)

    return type("Fused", (Linear,), {"__call__": call, "served": set(), **attributes})


@pytest.fixture
def run(tiny, oracle, site):
    def run(*kernels, model=None):
        llm = start(model or tiny, platform=site.add_platform(CpuPlatform(kernels=kernels)))
        outputs = llm.generate(random_prompts(5, 21), greedy())
        (Oracle(model) if model else oracle).check(outputs, greedy())

    return run


@pytest.mark.parametrize(
    ("attributes", "served"),
    [
        ({}, {HEAD}),
        ({"handles": {"residual"}}, {OUT, DOWN, HEAD}),
        ({"handles": {"norm", "bias"}}, {QKV, HEAD}),
        ({"handles": {"norm", "swiglu", "residual", "of_a_later_release"}}, ALL),
    ],
    ids=["undeclared", "residual", "norm", "all"],
)
def test_a_fused_kernel_gets_only_the_features_that_it_handles(run, attributes, served):
    run(kernel := fused(**attributes))
    assert kernel.served == served


def test_what_a_kernel_refuses_goes_to_the_next(run):
    def refuses(spec):
        return "too wide" if spec.in_features > 64 else None

    first = fused(handles={"residual"}, refuses=staticmethod(refuses))
    second = fused(handles={"residual", "norm"})
    run(first, second)
    assert (first.served, second.served) == ({OUT, HEAD}, {DOWN, QKV})


def test_another_package_can_put_kernels_before_a_platforms_own(run, site):
    own, added, elsewhere = fused(handles={"norm"}), fused(), fused()
    site.add("extras", ferrule_kernels=lambda platform: [added])
    site.add("others", ferrule_kernels=lambda platform: [elsewhere] * (platform.name == "other"))
    run(own)
    assert (added.served, own.served, elsewhere.served) == ({HEAD}, {QKV}, set())


@pytest.mark.parametrize(
    ("interface", "step"),
    [
        (Linear, "matmul"),
        (AttentionBackend, "rotate"),
        (Sampler, "__call__"),
        (Norm, "__call__"),
        (Embedding, "__call__"),
    ],
)
def test_a_kernel_that_declares_no_features_is_given_none(run, interface, step):
    features = set()

    def override(self, *arguments):
        features.add(frozenset(self.spec.features))
        return getattr(interface, step)(self, *arguments)

    run(type("Override", (interface,), {step: override}))
    assert features == {frozenset()}


def test_layers_that_share_a_block_table_share_an_attention_class(run, tmp_path):
    class Windowless(AttentionBackend):
        def attend(self, q, step):
            raise AssertionError("one layer has a window")

    kinds = ["full_attention", "sliding_attention"]
    run(
        Windowless,
        model=tiny_checkpoint(tmp_path, "ministral", sliding_window=8, layer_types=kinds),
    )


@pytest.mark.parametrize("size", [1, 5, 128])
def test_attention_chooses_the_block_size(run, size):
    widest = []

    class Blocked(AttentionBackend):
        block_size = size

        def attend(self, q, step):
            widest.append(step.block_table.shape[1])
            return super().attend(q, step)

    run(Blocked)
    assert max(widest) == -(-36 // size)


class Transposed(Linear):
    handles = frozenset({"norm", "bias", "swiglu", "residual"})

    def pack(self, weights):
        return {
            "packed" if name == "weight" else name: w.t().clone() for name, w in weights.items()
        }

    def matmul(self, x):
        return x @ self.packed + (self.bias if self.spec.bias else 0)


def test_a_kernel_may_repack_a_weight_that_the_embedding_shares(run, tmp_path):
    run(Transposed, model=tiny_checkpoint(tmp_path, "qwen2", tie_word_embeddings=True))


@pytest.mark.parametrize("base", [Linear, Transposed])
def test_weights_loaded_again_reach_the_graphs_already_captured(folder, site, base):
    heads = []

    class Remembered(base):
        handles = Transposed.handles

        def pack(self, weights):
            heads.extend([] if self.spec.features else [self])
            return super().pack(weights)

    platform = GraphPlatform(kernels=[StaticAttention, Remembered])
    llm, prompts = start(folder, platform=site.add_platform(platform)), random_prompts(5)
    llm.generate(prompts, greedy())
    captured = list(platform.graphs.captured)
    with editing(folder / "model.safetensors") as tensors, torch.inference_mode():
        tensors["lm_head.weight"] = weight = tensors["lm_head.weight"].flip(0)
        heads[0].load({"weight": weight})
    Oracle(folder).check(llm.generate(prompts, greedy()), greedy())
    assert platform.graphs.captured == captured != []
