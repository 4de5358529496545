"""Triton kernels and stream graphs for any GPU that torch drives through `torch.cuda`."""

from ferrule_gpu.launcher import Target
from ferrule_gpu.native import load_native
from ferrule_gpu.platform import GpuPlatform

__all__ = ["GpuPlatform", "Target", "load_native"]
