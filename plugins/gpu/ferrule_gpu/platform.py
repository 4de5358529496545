"""A GPU as a ferrule platform."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ferrule.backend import GraphBackend, Kernel, Platform
from ferrule_gpu.attention import GpuAttention
from ferrule_gpu.graphs import StreamGraphs
from ferrule_gpu.latent import GpuLatent
from ferrule_gpu.launcher import Launcher, Target
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.lora import GpuLora
from ferrule_gpu.moe import GpuExperts, GpuRouter
from ferrule_gpu.native import NativeLinear
from ferrule_gpu.quantised import GpuQuantisedLinear
from ferrule_gpu.recurrent import GpuRecurrent
from ferrule_gpu.rowwise import GpuEmbedding, GpuNorm
from ferrule_gpu.sampler import GpuSampler


class GpuPlatform(Platform):
    kernels: Sequence[type[Kernel[Any]]] = (
        GpuEmbedding,
        GpuLinear,
        GpuQuantisedLinear,
        GpuLora,
        GpuAttention,
        GpuLatent,
        GpuRecurrent,
        GpuRouter,
        GpuExperts,
        GpuNorm,
        GpuSampler,
    )
    dtypes = (torch.bfloat16, torch.float16)
    pin_memory = True
    collective_backend = "nccl"

    def __init__(self, name: str, device: torch.device, target: Target, native: Any = None) -> None:
        """`native` is the vendor's build of csrc/gpu, as `load_native` gives it."""
        super().__init__(name, device)
        self.launcher = Launcher(target, self.device, native)
        if native is not None:
            self.kernels = (NativeLinear, *self.kernels)

    def graph_backend(self) -> GraphBackend | None:
        return StreamGraphs(self.device)

    def compiling(self) -> contextlib.AbstractContextManager[None] | None:
        return self.launcher.compiling()
