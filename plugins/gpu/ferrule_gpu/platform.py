"""A GPU as a ferrule platform."""

import contextlib

import torch

from ferrule.backend import GraphBackend, Platform
from ferrule_gpu.attention import GpuAttention
from ferrule_gpu.graphs import StreamGraphs
from ferrule_gpu.launcher import Launcher, Target
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.rowwise import GpuEmbedding, GpuNorm
from ferrule_gpu.sampler import GpuSampler


class GpuPlatform(Platform):
    kernels = (GpuEmbedding, GpuLinear, GpuAttention, GpuNorm, GpuSampler)
    dtypes = (torch.bfloat16, torch.float16)
    pin_memory = True
    collective_backend = "nccl"

    def __init__(self, name: str, device: torch.device, target: Target) -> None:
        super().__init__(name, device)
        self.launcher = Launcher(target, self.device)

    def graph_backend(self) -> GraphBackend | None:
        return StreamGraphs(self.device)

    def compiling(self) -> contextlib.AbstractContextManager[None] | None:
        return self.launcher.compiling()
