"""Experts, latent attention and recurrent layers alone, as a share of an H100's limits.

    python benchmarks/operations.py [experts] [latent] [recurrent]

Several layers with weights and caches of their own run in one graph, so that none is in L2.
"""

import sys
import time

import torch

from ferrule import backend
from ferrule.discovery import Plugins
from ferrule.models.choice import Chooser
from ferrule.models.operation import Operation
from ferrule.models.rope import Rope
from ferrule.worker.steps import Steps

BYTES_A_SECOND, FLOPS = 3.35e12, 989e12
LAYERS = 6
BF16 = {"dtype": torch.bfloat16}
# width, inner, experts, top_k
MIXTURES = {
    "qwen3-30b-a3b": (2048, 768, 128, 8),
    "deepseek-v2-lite": (2048, 1408, 64, 6),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "mixtral-8x7b": (4096, 14336, 8, 2),
}
LATENT_HEADS = {"deepseek-v2-lite": 16, "deepseek-v3": 128}
RECURRENT = {
    "qwen3-next": {"heads": 32, "key_heads": 16, "value_size": 128, "delta": True},
    "granite-4.0-h-tiny": {"heads": 48, "key_heads": 1, "value_size": 64},
}
# requests, cached tokens of each, new tokens of each
LOADS = (1, 32767, 1), (8, 4095, 1), (64, 4095, 1), (1, 0, 128), (1, 0, 2048), (1, 0, 8192)


def norm(width):
    return backend.NormSpec(**BF16, width=width, eps=1e-6)


def random(*shape, std=1.0, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=PLATFORM.device).normal_(0, std)


def layers_of(interface, spec, **fields):
    layers = [Operation(interface, spec, **fields) for _ in range(LAYERS)]
    Chooser(PLATFORM).equip(layers)
    for layer in layers:
        shapes = spec.weight_shapes.items()
        made = {
            name: random(*size, std=0.02, dtype=spec.weight_dtype(name)) for name, size in shapes
        }
        layer.kernel.load({name: x + ("norm" in name) for name, x in made.items()})
    return layers


def step_of(layers, requests, cached, new):
    steps, names = (
        Steps(layers, PLATFORM, [cached + new] * requests),
        list(map(str, range(requests))),
    )
    for kernel in (layer.kernel for layer in layers):
        for tensor in getattr(kernel, "cache", None) or [kernel.blocks]:
            tensor.normal_()
    if cached:
        steps.next(dict.fromkeys(names, cached))
    return steps.next(dict.fromkeys(names, new), decode=new == 1)[-1]


def report(name, load, run, step, num_bytes, flops):
    """`run` makes a call of each layer. The bytes and the arithmetic are those of one."""
    run(step)
    graph = (PLATFORM.graph_backend() or backend.GraphBackend()).capture(run, step)
    times = []
    for _ in range(3):
        PLATFORM.module.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            graph.replay(step)
        PLATFORM.module.synchronize()
        times.append((time.perf_counter() - start) / 20 / LAYERS)
    seconds = min(times)
    read, computed = num_bytes / BYTES_A_SECOND / seconds, flops / FLOPS / seconds
    shares = f"{read:4.0%} of the bandwidth, {computed:4.0%} of the arithmetic"
    print(f"{name:20} {load:22} {seconds * 1e6:8.1f} us  {shares}", flush=True)


def experts(name, sizes, tokens):
    width, inner, count, top_k = sizes
    common = {**BF16, "width": width, "experts": count, "top_k": top_k}
    routers = layers_of(backend.Router, backend.RouterSpec(**common, norm=norm(width)))
    layers = layers_of(backend.Experts, backend.ExpertsSpec(**common, inner=inner))
    for size in tokens:
        step = step_of(attention_beside(), 1, 0, size)
        x = random(size, width, std=1e3)  # so large that the experts leave the routing as it is

        def run(step, x=x):
            for router, layer in zip(routers, layers, strict=True):
                layer(*router(x, step), x)

        hit = sum(len(router(x, step).ids.unique()) for router in routers) / LAYERS
        weights = 3 * width * inner
        report(name, f"{size} tokens", run, step, 2 * hit * weights, 2 * size * top_k * weights)


def latent(name, heads, load):
    sizes = {"latent_size": 512, "key_size": 128, "rope_size": 64, "value_size": 128}
    spec = backend.LatentSpec(**BF16, heads=heads, **sizes, scale=192**-0.5, norm=norm(512))
    layers, (requests, cached, new) = layers_of(backend.LatentAttention, spec, rope=Rope(64)), load
    step, q, kv = (
        step_of(layers, *load),
        random(requests * new, heads * 192),
        random(requests * new, 576),
    )
    pairs = heads * requests * new * (cached + new / 2)
    work = 2 * 576 * requests * (cached + new), 2 * pairs * (1088 if new == 1 else 320)
    report(name, label(load), lambda step: [layer(q, kv, step) for layer in layers], step, *work)


def recurrent(name, sizes, load):
    head_norm = norm(sizes["value_size"]) if "delta" in sizes else None
    spec = backend.RecurrentSpec(**BF16, **sizes, key_size=128, conv_size=4, norm=head_norm)
    layers, (requests, cached, new) = layers_of(backend.Recurrent, spec), load
    step = step_of(attention_beside() + layers, requests, min(cached, 1), new)
    x, state = random(requests * new, spec.in_features), spec.heads * 128 * spec.value_size
    work = 8 * requests * state + 2 * x.numel(), 4 * len(x) * state
    report(name, label(load), lambda step: [layer(x, step) for layer in layers], step, *work)


def attention_beside():
    """It lends its blocks to recurrent layers, and gives any step a cache."""
    spec = backend.AttentionSpec(**BF16, heads=16, kv_heads=2, head_size=256, scale=1)
    return layers_of(backend.AttentionBackend, spec)


def label(load):
    return "{} x ({} + {})".format(*load)


@torch.inference_mode()
def main(parts):
    for name, sizes in MIXTURES.items() if "experts" in parts else ():
        experts(name, sizes, [1, 8, 64, 128, 256, 2048, 8192])
    for part, run, models in ("latent", latent, LATENT_HEADS), ("recurrent", recurrent, RECURRENT):
        for name, sizes in models.items() if part in parts else ():
            for load in LOADS:
                run(name, sizes, load)


if __name__ == "__main__":
    PLATFORM = Plugins().start()
    main(sys.argv[1:] or ["experts", "latent", "recurrent"])
