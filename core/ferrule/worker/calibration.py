"""Measures the scales of a quantised KV cache that the checkpoint does not give."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import AttentionBackend, Cached, Platform, Step, Weights
from ferrule.backend.formats import LARGEST
from ferrule.models.model import Model
from ferrule.worker.steps import Steps

_REQUESTS, _TOKENS = 4, 128
# Real text goes further than these few random tokens. Room costs fp8 nothing, and int8 precision.
_HEADROOM = {"fp8": 8.0, "int8": 1.5}


def calibrate(model: Model, platform: Platform) -> None:
    """In one step, in which each layer gets its scales just before it needs them."""
    if not model.unscaled:
        return
    length, generator = min(_TOKENS, model.sizes.max_length), torch.Generator().manual_seed(0)
    token_ids = torch.randint(model.sizes.vocab_size, (_REQUESTS * length,), generator=generator)
    with _other_caches(model):
        steps = Steps(model.operations(), platform, [length] * _REQUESTS)
        for operation, weights in model.unscaled.items():
            operation.run = functools.partial(_measured, operation.kernel, weights)
        counts = {str(i): length for i in range(_REQUESTS)}
        model(token_ids.int().to(platform.device), steps.next(counts))


@contextlib.contextmanager
def _other_caches(model: Model) -> Iterator[None]:
    """Stand-ins share the kernels' weights, and leave their caches where graphs expect them."""
    kept = {x: (x.kernel, x.run) for x in model.operations() if isinstance(x.kernel, Cached)}
    try:
        for operation in kept:
            operation.use(copy.copy(operation.kernel))
        yield
    finally:
        for operation, pair in kept.items():
            operation.kernel, operation.run = pair


class _Meter(AttentionBackend):
    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        pairs = k.float().unflatten(2, (2, -1)).norm(dim=2)  # RoPE can turn it to either element
        self.extremes = torch.stack([pairs.repeat(1, 1, 2), v.float().abs()]).amax(dim=1)

    def attend(self, q: Tensor, step: Step) -> Tensor:
        return q


def _measured(kernel: Any, weights: Weights, qkv: Tensor, step: Step) -> Tensor:
    meter = _Meter(dataclasses.replace(kernel.spec, cache_codes=None), kernel.platform)
    meter.load(weights)
    meter.rope, codes = kernel.rope, kernel.spec.cache_codes
    meter(qkv, step)
    # A channel that has been quiet here need not be with other text.
    extremes = meter.extremes.maximum(meter.extremes.median(dim=2, keepdim=True).values)
    scales = (extremes * _HEADROOM[codes] / LARGEST[codes]).nan_to_num(1, 1).clamp(min=2**-20)
    kernel.load({**weights, "cache_scales": scales})
    return kernel(qkv, step)
