"""Starts an NPU, and gives each generation of chip its kernels."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_npu import Format, get_npu_format, npu

from ferrule.backend import GraphBackend, Kernel, Platform
from ferrule_ascend.attention import AscendAttention, WindowAttention
from ferrule_ascend.attention_310p import Attention310P
from ferrule_ascend.attention_int8 import Int8Attention
from ferrule_ascend.communicator import HcclCommunicator
from ferrule_ascend.experts import AscendExperts, Experts310P
from ferrule_ascend.graphs import DecodeGraphs, UpdatedGraphs
from ferrule_ascend.installation import require_nnal
from ferrule_ascend.latent import AscendLatent
from ferrule_ascend.linear import AscendLinear, AscendLora, Linear310P, to_nz
from ferrule_ascend.norm import AscendNorm
from ferrule_ascend.router import AscendRouter
from ferrule_ascend.sampler import AscendSampler
from ferrule_ascend.w8a8 import W8A8Experts, W8A8Linear
from ferrule_ascend.weight_only import WeightOnly310P, WeightOnlyExperts, WeightOnlyLinear


class AscendPlatform(Platform):
    """Atlas A2 and A3, which have the same operators."""

    kernels: Sequence[type[Kernel[Any]]] = (
        AscendLinear,
        W8A8Linear,
        WeightOnlyLinear,
        AscendLora,
        AscendAttention,
        WindowAttention,
        Int8Attention,
        AscendLatent,
        AscendRouter,
        AscendExperts,
        W8A8Experts,
        WeightOnlyExperts,
        AscendNorm,
        AscendSampler,
    )
    dtypes: Sequence[torch.dtype] = (torch.bfloat16, torch.float16)
    max_num_seqs = 256
    max_num_batched_tokens = 8192
    pin_memory = True
    collective_backend = "hccl"
    communicator = HcclCommunicator

    def __init__(self, chip: str, rank: int) -> None:
        super().__init__("ascend", torch.device("npu", rank))
        self.notes = [f"{npu.get_device_name(rank)}, served as {chip}"]
        self._can_capture = os.environ.get("TASK_QUEUE_ENABLE") != "2"
        if not self._can_capture:
            self.notes.append("TASK_QUEUE_ENABLE=2 rules out graphs: unset it for faster decoding")

    def vacate(self, tensor: Tensor) -> Callable[[Tensor | None], object]:
        """Storage in NZ cannot be resized, and a copy into it must come from NZ."""
        if get_npu_format(tensor) != Format.FRACTAL_NZ:
            return super().vacate(tensor)
        shape = tensor.shape
        tensor.set_()  # type: ignore[call-overload]

        def refill(data: Tensor | None) -> None:
            new = to_nz(tensor.new_empty(shape) if data is None else data.to(self.device))
            tensor.set_(new.untyped_storage(), 0, shape, new.stride())

        return refill

    def graph_backend(self) -> GraphBackend | None:
        return UpdatedGraphs() if self._can_capture else None


class Platform310P(AscendPlatform):
    kernels = (Linear310P, WeightOnly310P, Attention310P, Experts310P, AscendNorm)
    dtypes = (torch.float16,)
    max_num_seqs = 128
    max_num_batched_tokens = 2048

    def __init__(self, chip: str, rank: int) -> None:
        require_nnal()
        super().__init__(chip, rank)

    def graph_backend(self) -> GraphBackend | None:
        return DecodeGraphs() if self._can_capture else None


# By torch_npu's SoC version.
_CHIPS = {
    range(200, 220): ("310P", Platform310P),
    range(220, 240): ("A2", AscendPlatform),
    range(250, 260): ("A3", AscendPlatform),
}


def start(rank: int) -> Platform:
    npu.set_device(rank)
    version = npu.get_soc_version()
    for versions, (chip, platform) in _CHIPS.items():
        if version in versions:
            npu.set_compile_mode(jit_compile=False)  # or each new shape would be compiled
            npu.config.allow_internal_format = True  # or a cast to NZ would only warn
            return platform(chip, rank)
    raise RuntimeError(f"{npu.get_device_name(rank)} is not an Atlas A2, an Atlas A3 or a 310P")
