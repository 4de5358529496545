"""The mixtures of experts of published models."""

import torch

from ferrule.backend import Clamp, ExpertsSpec, Groups, NormSpec, RouterSpec, Step


def mixture(width, inner, experts, top_k, router=(), dtype=torch.bfloat16, **features):
    """The router's spec and the experts'."""
    common = {"dtype": dtype, "width": width, "experts": experts, "top_k": top_k}
    norm = NormSpec(dtype=dtype, width=width, eps=1e-6)
    router_spec = RouterSpec(**common, norm=norm, **dict(router))
    return router_spec, ExpertsSpec(**common, inner=inner, **features)


def step_with(real_tokens):
    """A router reads nothing else of it."""
    return Step(**dict.fromkeys(Step.__dataclass_fields__) | {"real_tokens": real_tokens})


RENORMALISED = {"renormalise": True}
GROUPED = RENORMALISED | {"sigmoid": True, "correction": True, "groups": Groups(8, 4, 2)}
MIXTURES = {
    "qwen3-30b-a3b": mixture(2048, 768, 128, 8, RENORMALISED),
    "granite-3.1-1b-a400m": mixture(1024, 512, 32, 8, RENORMALISED, scale=0.22),
    "olmoe-1b-7b": mixture(2048, 1024, 64, 8),
    "deepseek-v2-lite": mixture(2048, 1408, 64, 6),
    "gpt-oss-20b": mixture(
        2880, 2880, 32, 4, RENORMALISED | {"bias": True}, bias=True, clamp=Clamp(7.0, 1.702)
    ),
    "qwen3-next-80b-a3b": mixture(2048, 512, 512, 10, RENORMALISED),
    "mixtral-8x7b": mixture(4096, 14336, 8, 2, RENORMALISED),
    "llama-4-scout": mixture(5120, 8192, 16, 1, {"sigmoid": True}, weights_input=True),
    "deepseek-v3": mixture(7168, 2048, 256, 8, GROUPED | {"scale": 2.5}),
}
