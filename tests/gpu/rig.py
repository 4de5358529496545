"""Runs ferrule-gpu's kernels beside their float32 references: on the GPU, or else interpreted."""

import dataclasses
import itertools

import numpy as np
import torch

from ferrule.backend import (
    AttentionBackend,
    AttentionSpec,
    GraphBackend,
    Layout,
    Linear,
    LinearSpec,
    NormSpec,
    Shape,
    Step,
)
from ferrule.discovery import Plugins
from ferrule.models.choice import Chooser
from ferrule.protocol import Reach
from ferrule.testing.numerics import random_weight
from ferrule.testing.steps import reference_for
from ferrule_gpu import GpuPlatform, Target
from ferrule_gpu.attention import GpuAttention

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
FP8 = torch.float8_e4m3fn
TARGETS = {
    "sm_80": Target(108, 166_912),
    "sm_86": Target(82, 101_376),
    "sm_90": Target(132, 232_448, dependent_launch=True, tensor_copies=True, fp8=FP8),
    "sm_100": Target(
        148, 232_448, dependent_launch=True, tensor_copies=True, tensor_memory=True, fp8=FP8
    ),
}
# Relative error of one operation: a few roundings to the dtype.
TOLERANCE = {torch.bfloat16: 0.008, torch.float16: 0.001}


class Interpreted(GpuPlatform):
    pin_memory = False
    max_cache_bytes = 2**24

    def graph_backend(self):
        return GraphBackend()

    def compiling(self):
        return None


def platform(target="sm_90"):
    """With the rules of that target, as far as this machine can follow them.

    "native" is the CUDA plugin as users get it. The others have only the Triton kernels.
    """
    if target == "native":
        return Plugins("cuda").start()
    wanted = TARGETS[target]
    if not ON_GPU:
        return Interpreted("gpu", DEVICE, wanted._replace(dependent_launch=False))
    card = torch.cuda.get_device_properties(DEVICE)
    fitting = wanted._replace(
        shared_bytes=min(wanted.shared_bytes, card.shared_memory_per_block_optin),
        dependent_launch=wanted.dependent_launch and card.major >= 9,
        tensor_copies=wanted.tensor_copies and card.major >= 9,
        fp8=wanted.fp8 if card.major >= 9 and not torch.version.hip else None,
    )
    return GpuPlatform("gpu", DEVICE, fitting)


def random(*shape, dtype=torch.bfloat16, mean=0.0, std=1.0):
    return torch.empty(shape, device=DEVICE).normal_(mean, std).to(dtype)


def error(found, expected):
    """The worst row's, so that one wrong row cannot hide among many. NaN counts as infinite."""
    difference = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return difference.nan_to_num(torch.inf).max().item()


def loaded_pair(interface, spec, on, reference=None):
    """The platform's kernel and its float32 reference, with the same random weights."""
    kernel, reference = Chooser(on).choose("", interface, [spec]), reference or interface
    assert kernel is not interface
    weights = {
        name: random(*shape, dtype=spec.dtype, std=shape[-1] ** -0.5 if len(shape) > 1 else 0.3)
        + ("norm" in name)
        for name, shape in spec.weight_shapes.items()
    }
    if shape := spec.weight_shapes.get("cache_scales"):
        weights["cache_scales"] = random_weight("cache_scales", shape, torch.float32).to(DEVICE)
    pair = kernel(spec, on), reference(dataclasses.replace(spec, dtype=torch.float32), on)
    pair[0].load(weights)
    pair[1].load({name: weight.float() for name, weight in weights.items()})
    return pair


def linear_spec(k, n, features="", dtype=torch.bfloat16):
    on = dict.fromkeys(features.split(), True)
    if "norm" in on:
        on["norm"] = NormSpec(dtype=dtype, width=k, eps=1e-5)
    if "post_norm" in on:
        on["post_norm"] = NormSpec(dtype=dtype, width=n, eps=1e-5)
    if "scale" in on:
        on["scale"] = 0.22
    return LinearSpec(dtype=dtype, in_features=k, out_features=n, **on)


def check_linear(spec, row_counts, on):
    """The kernel may be half again as far from float32 as plain torch is in the same dtype."""
    kernel, exact = loaded_pair(Linear, spec, on)
    plain = Linear(spec, on)
    plain.load({name: getattr(exact, name).to(spec.dtype) for name in spec.weight_shapes})
    x = random(max(64, *row_counts), spec.in_features, dtype=spec.dtype, std=3 if spec.norm else 1)
    residual = random(len(x), spec.out_features, dtype=spec.dtype)

    def run(layer, rows):
        dtype = layer.spec.dtype
        return layer(
            x[:rows].to(dtype), residual[:rows].to(dtype, copy=True) if spec.residual else None
        )

    expected = run(exact, len(x))
    allowed = 1.5 * error(run(plain, len(x)), expected)
    errors = {rows: error(run(kernel, rows), expected[:rows]) for rows in row_counts}
    assert max(errors.values()) < allowed, (errors, allowed)
    assert not on.launcher.counters.any()


def attention_spec(heads, kv_heads, size, qk_norm=False, window=None, dtype=torch.bfloat16, **more):
    norm = NormSpec(dtype=dtype, width=size, eps=1e-6) if qk_norm else None
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": size, **more}
    return AttentionSpec(dtype=dtype, **sizes, scale=size**-0.5, qk_norm=norm, window=window)


class AttentionPair:
    """Requests in shuffled blocks of a cache that starts full of NaN."""

    def __init__(self, spec, on, num_tokens):
        self.spec, self.size = spec, GpuAttention.block_size
        reference = reference_for(GpuAttention, AttentionBackend)
        self.kernel, self.reference = loaded_pair(AttentionBackend, spec, on, reference)
        self.free = np.random.default_rng(0).permutation(num_tokens // self.size).tolist()
        angles = (
            torch.arange(num_tokens, device=DEVICE)[:, None] * random(spec.head_size // 2).float()
        )
        for layer in self.kernel, self.reference:
            layer.rope = torch.cat([angles.cos(), angles.sin()], dim=1)
            layer.cache = layer.allocate(len(self.free))
            for part in layer.cache:
                part.view(torch.uint8).fill_(255)  # NaN at every width
        self.blocks, self.lengths, self.reach = {}, {}, Reach(spec.window, spec.chunk)

    def share(self, request, source, num_blocks):
        self.blocks[request] = self.blocks[source][:num_blocks]
        self.lengths[request] = num_blocks * self.size

    def reserve(self, request, length):
        blocks = self.blocks.setdefault(request, [])
        blocks += [self.free.pop() for _ in range(len(blocks), -(-length // self.size))]

    def step(self, counts, decode=False, shared_prefix=False, context=1024):
        """Adds `counts[request]` tokens to each request."""
        positions = {r: self.lengths.get(r, 0) + np.arange(n) for r, n in counts.items()}
        for request, new in positions.items():
            self.lengths[request] = new[-1] + 1
            self.reserve(request, new[-1] + 1)
        table = np.zeros((len(counts), context // self.size))
        for row, request in zip(table, counts, strict=True):
            row[: len(self.blocks[request])] = self.blocks[request]
            # What is out of reach has been given back. The first free block is never written.
            row[: self.reach.oldest(positions[request][0]) // self.size] = self.free[0]
        slots = [
            row[new // self.size] * self.size + new % self.size
            for row, new in zip(table, positions.values(), strict=True)
        ]
        arrays = (
            np.concatenate(list(positions.values())),
            np.concatenate(slots),
            [0, *itertools.accumulate(counts.values())],
            [self.lengths[request] for request in counts],
            table,
        )
        host = Layout(*(np.array(array, np.int32) for array in arrays))
        shape = Shape(sum(counts.values()), len(counts), context, decode, shared_prefix)
        plan = np.full(self.kernel.plan_size(shape), 2**30, np.int32)
        self.kernel.plan(shape, host, plan)
        *layout, plan = (torch.tensor(a, device=DEVICE) for a in (*vars(host).values(), plan))
        return Step(*layout, shape, host, plan, sampling=None, real_tokens=None)

    def error(self, counts, **options):
        step, spec = self.step(counts, **options), self.spec
        width = (spec.heads + 2 * spec.kv_heads) * spec.head_size
        qkv = random(step.shape.tokens, width, dtype=spec.dtype)
        return error(self.kernel(qkv, step), self.reference(qkv.float(), step))
